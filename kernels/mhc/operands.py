"""The groups of arguments that every mHC backend takes."""

from typing import NamedTuple

from torch import Tensor

EPS = 1e-6
NORM_EPS = 1e-6


class Normalization(NamedTuple):
    """The norm applied to what is read: a LayerNorm if there is a bias, otherwise an RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class Projection(NamedTuple):
    """How a token's streams become logits: scale · (fn @ rms(streams)) + base.

    For a read the rows are pre (n), post (n) and comb (n²), with a scale each. A collapse has only pre.
    """

    fn: Tensor  # [rows, n·d]
    base: Tensor  # [rows]
    scale: Tensor  # [3], or [1] for a collapse
    eps: float = EPS  # added to pre, and to Sinkhorn's sums
    norm_eps: float = NORM_EPS


class Carry(NamedTuple):
    """What a read hands to its write.

    `maps` is (pre, post) for static streams and (pre, post, comb) for dynamic ones, in fp32. pre and
    post are [B,T,n]. comb[b,t,i,j] is the share of stream i in the new stream j. pre is only for
    inspection, and carries no gradient.
    """

    streams: Tensor
    maps: tuple[Tensor, ...]


class PendingWrite(NamedTuple):
    """A write that is left to the next read, which can do both in one pass. See `Carry` for `maps`.

    Unlike a carry's, these streams have their true gradient, so anything may use them.
    """

    streams: Tensor
    update: Tensor
    maps: tuple[Tensor, ...]
