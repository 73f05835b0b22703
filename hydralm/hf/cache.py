"""The mixers' decoding states, as the cache that `generate` carries from step to step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hydralm.inference.decoder import CACHE_MULTIPLE, chunks
from hydralm.model.stack import HydraLM, Trunk


class RecurrentCache:
    """It knows nothing of what a state holds, so it serves any mixer.

    Only a mixer could enlarge its own state. So the cache keeps the tokens, and when they outgrow
    the states it reads them again into states with twice the room.
    """

    is_compileable = False

    def __init__(self, model: HydraLM, batch_size: int) -> None:
        self._tokens = torch.zeros(batch_size, 0, dtype=torch.int64, device=model.device)
        self._doc_ids = self._tokens.int()
        self._room = 0
        self._state: list[Any] = []
        self._batch_axes = _batch_axes(model)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._tokens.shape[1]

    @torch.no_grad()
    def advance(self, model: HydraLM, tokens: Tensor, doc_ids: Tensor | None) -> Trunk:
        """Read `tokens`, and return their streams. Without `doc_ids` they continue the last document."""
        seen = self.get_seq_length()
        if doc_ids is None:
            last = self._doc_ids[:, -1:] if seen else self._doc_ids.new_ones(len(tokens), 1)
            doc_ids = last.expand_as(tokens)
        self._tokens = torch.cat([self._tokens, tokens], dim=1)
        self._doc_ids = torch.cat([self._doc_ids, doc_ids], dim=1)
        length = self.get_seq_length()
        if length > self._room:
            self._room = 2 * length + -2 * length % CACHE_MULTIPLE
            self._state = model.new_state(len(tokens), self._room)
            for _ in self._read(model, slice(seen)):
                pass
        trunks = list(self._read(model, slice(seen, None)))
        return trunks[-1]._replace(streams=torch.cat([trunk.streams for trunk in trunks], dim=1))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i goes on from what was row `beam_idx[i]`."""
        self._tokens, self._doc_ids = self._tokens[beam_idx], self._doc_ids[beam_idx]
        for tensor, axis in zip(_tensors(self._state), self._batch_axes, strict=True):
            if axis is not None:
                rows = tensor.unflatten(axis, (len(beam_idx), -1))  # the axis may be batch × heads
                rows.copy_(rows.index_select(axis, beam_idx))

    def _read(self, model: HydraLM, span: slice) -> Iterator[Trunk]:
        tokens, doc_ids = self._tokens[:, span], self._doc_ids[:, span]
        starts = (doc_ids[:, 1:] != doc_ids[:, :-1]).any(0).nonzero().flatten() + 1
        for chunk in chunks(tokens.shape[1], avoiding=starts.tolist()):
            yield model.trunk(tokens[:, chunk], doc_ids[:, chunk].contiguous(), self._state)


def _batch_axes(model: HydraLM) -> list[int | None]:
    """For each tensor of a state, the axis that grows with the batch, or None if the rows share it."""
    one, two = (_tensors(model.new_state(batch_size, 1)) for batch_size in (1, 2))
    return [
        next((axis for axis in range(small.ndim) if small.shape[axis] != large.shape[axis]), None)
        for small, large in zip(one, two, strict=True)
    ]


def _tensors(state: Any) -> Iterator[Tensor]:
    """Those among its items and its attributes. A state may have both."""
    if isinstance(state, Tensor):
        yield state
        return
    items = state.values() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else ()
    attributes = [*getattr(state, "__dict__", ()), *getattr(state, "__slots__", ())]
    for part in (*items, *(getattr(state, name) for name in attributes)):
        yield from _tensors(part)
