"""Two figures that tell whether the streams are stable, and whether they are doing anything."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class StreamHealth(NamedTuple):
    """fp32 scalars on the streams' device."""

    # The most that stacked mixing matrices amplify any token's signal or gradient. 1 is ideal, and is
    # what static streams always have, since they are never remixed.
    gain: Tensor
    # The mean cosine between two streams of a token. At 1 they are copies, and mHC does nothing.
    similarity: Tensor


@torch.no_grad()
def stream_health(streams: Tensor, maps: Sequence[tuple[Tensor, ...]]) -> StreamHealth:
    """From the last streams [B,T,n,d] and each sublayer's `carry.maps`, in order. Never waits for the GPU."""
    combs = [layer[2] for layer in maps if len(layer) == 3]
    one = streams.new_ones((), dtype=torch.float32)
    gains = [*_gains([comb.mT for comb in combs]), *_gains(combs[::-1])]
    return StreamHealth(
        gain=torch.stack(gains).amax() if gains else one,
        similarity=_similarity(streams) if streams.shape[2] > 1 else one,
    )


def _gains(matrices: list[Tensor]) -> list[Tensor]:
    """The row sums of each running product. No entry is negative, so they bound its gain."""
    sums = [matrix.sum(-1) for matrix in matrices[:1]]
    for matrix in matrices[1:]:
        sums.append((matrix * sums[-1][..., None, :]).sum(-1))
    return sums


def _similarity(streams: Tensor) -> Tensor:
    n = streams.shape[2]
    # ‖Σ x_i‖² of unit vectors is n plus the cosines of all n(n − 1) ordered pairs.
    total = F.normalize(streams.float(), dim=-1).sum(2)
    return (total.square().sum(-1).mean() - n) / (n * (n - 1))
