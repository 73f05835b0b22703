"""The activation memory of one micro-batch, put together from the cost of each unit of the model."""

from collections.abc import Sequence
from typing import NamedTuple

from hydralm.kernels.description import Work
from hydralm.model.streams.recompute import layers_between_kept_streams
from hydralm.parallel.capacity import HEADROOM
from hydralm.planning.graphs import Kernel, Schedule
from hydralm.planning.tracing import Cost

# Expert parallelism's rows over those of even routing, early in a run, when the routers are least even.
PEAK_PADDING = 3


class Activations(NamedTuple):
    kept: list[int]  # the bytes that each unit holds from its forward pass to its backward pass
    peak: int  # of the live tensors
    working: int  # the most that one unit's backward pass takes beyond what it kept
    forward_peak: int  # of a forward pass that keeps nothing, as in validation


def checkpointed(cost: Cost) -> Cost:
    """With activation checkpointing: only the streams are kept, and the forward pass runs again."""
    peak = max(cost.backward.peak, 2 * cost.streams + cost.forward.peak)
    return cost._replace(
        backward=Schedule(cost.kernels, peak), saves_streams=True, saved=0, rewrite=cost.results
    )


def with_expert_parallelism(cost: Cost, ep: int) -> Cost:
    """Each routed row is copied out and back. The experts keep their rows, and all they keep is padded."""
    padding, copies = min(ep, PEAK_PADDING), [Kernel(Work(), int(2 * HEADROOM * cost.routed))] * 2
    added = int(padding * cost.routed + (padding - 1) * cost.routed_hidden)
    forward, backward = (
        Schedule(half.kernels + copies, half.peak + added + int(2 * padding * cost.routed))
        for half in (cost.forward, cost.backward)
    )
    return cost._replace(forward=forward, backward=backward, saved=cost.saved + added)


def activations_of(units: Sequence[Cost], rebuild_streams: bool) -> Activations:
    """`units` are the embedding, the layers and the head. See `StreamRecomputation` for `rebuild_streams`."""
    layers = range(1, len(units) - 1)
    span = layers_between_kept_streams(len(layers))
    kept: list[int] = []
    peak = working = 0
    for index, unit in enumerate(units):
        own, rebuilt = unit.saved + unit.streams * unit.saves_streams, 0
        if index == 0:
            own += unit.rewrite  # what the embedding hands to later units beside the streams
        elif rebuild_streams and index in layers:
            writes_since_kept = (index - 1) % span
            own = unit.saved + unit.rewrite + (0 if writes_since_kept else unit.streams)
            rebuilt = max(0, writes_since_kept - 1) * unit.streams
        peak = max(peak, sum(kept) + max(unit.streams + unit.forward.peak, rebuilt + unit.backward.peak))
        working = max(working, rebuilt + unit.backward.peak - own)
        kept.append(own)
    return Activations(kept, peak, working, max(unit.streams + unit.forward.peak for unit in units))
