"""Rebuilding the streams in the backward pass, in place of keeping every sublayer's copy.

A write is cheap to repeat, and its other inputs, the update and the maps, are kept anyway. So of L
sublayers only every √L-th keeps its streams, and about 2√L copies are alive at once.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hydralm.kernels.mhc import Carry
from hydralm.model.forward_only import saving_activations

Write = Callable[[Carry, Tensor], Tensor]


def layers_between_kept_streams(layers: int) -> int:
    return math.ceil(math.sqrt(layers))


class _Written:
    """The streams after one write: the means to rebuild them, and then the result.

    Only the next write and the next layer's saved tensors refer to it, so it is freed as soon as the
    backward pass has left that layer.
    """

    def __init__(
        self, before: "Tensor | _Written", write: Write, maps: tuple[Tensor, ...], update: Tensor
    ) -> None:
        self._before, self._write, self._maps, self._update = before, write, maps, update
        self._streams: Tensor | None = None

    def rebuild(self) -> Tensor:
        if self._streams is None:
            before = self._before if isinstance(self._before, Tensor) else self._before.rebuild()
            with torch.no_grad():
                self._streams = self._write(Carry(before, self._maps), self._update).contiguous()
        return self._streams


class _Dropped(NamedTuple):
    """Stands in for a saved view of the streams."""

    source: _Written
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class StreamRecomputation:
    """Drives one forward pass over `layers` sublayers, and does nothing unless `enabled`.

    recomputation = StreamRecomputation(len(layers), enabled=True)
    for layer in layers:
        with recomputation.entering(streams):
            streams, update, maps = layer(streams)
        recomputation.record(connection.write, maps, update)
    """

    def __init__(self, layers: int, *, enabled: bool) -> None:
        self._enabled = enabled and saving_activations()
        self._span = layers_between_kept_streams(layers)
        self._entered = 0
        self._source: Tensor | _Written | None = None

    def entering(self, streams: Tensor) -> AbstractContextManager[None]:
        """Within this, autograd saves a recipe wherever it would have saved `streams`."""
        if not self._enabled:
            return nullcontext()
        keep = self._entered % self._span == 0 or not streams.is_contiguous()
        self._entered += 1
        if keep or not isinstance(self._source, _Written):
            self._source = streams.detach()
            return nullcontext()
        return _saving_recipe_for(streams, self._source)

    def record(self, write: Write, maps: tuple[Tensor, ...], update: Tensor) -> None:
        """Note how the layer that was just entered made its streams."""
        if self._source is not None:
            self._source = _Written(self._source, write, tuple(m.detach() for m in maps), update.detach())


def _saving_recipe_for(streams: Tensor, source: _Written) -> AbstractContextManager[None]:
    # Autograd keeps the hooks alive, so they must not hold the streams.
    storage, dtype = StorageWeakRef(streams.untyped_storage()), streams.dtype
    start = int(streams.storage_offset())
    end = start + streams.numel()

    def pack(saved: Tensor) -> Tensor | _Dropped:
        offset = int(saved.storage_offset())
        if (
            StorageWeakRef(saved.untyped_storage()) == storage
            and saved.dtype == dtype
            and start <= offset < end
        ):
            return _Dropped(source, saved.shape, saved.stride(), offset - start)
        return saved.detach()

    def unpack(packed: Tensor | _Dropped) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return packed.source.rebuild().as_strided(packed.shape, packed.strides, packed.offset)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
