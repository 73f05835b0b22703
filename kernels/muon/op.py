"""Joins Muon's reference and its GPU code, and cuts the work into batches of bounded size."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.muon import reference
from hydralm.kernels.muon.reference import Part, Rule, Scalars

# The most weights that go through the iteration together, unless one matrix has more.
BATCH_ELEMENTS = 2**26


def select_backend(requested: str, device: torch.device) -> Choice:
    return choose("muon", requested, device, {})


def prepare(parts: Sequence[Part], rule: Rule, backend: str = "auto") -> list[Callable[[Scalars], None]]:
    """A function for each batch, which updates its parts in place and never waits for the GPU."""
    parts = [part for part in parts if part.weight.numel()]
    if not parts:
        return []
    select_backend(backend, parts[0].weight.device)
    alike = defaultdict(list)
    for part in parts:
        alike[part.weight.shape[1:], part.weight_decay].append(part)
    return [
        functools.partial(reference.update, batch, rule)
        for group in alike.values()
        for batch in _batches(group, lambda rows, columns: rows * columns)
    ]


def _batches(parts: Iterable[Part], elements: Callable[[int, int], int]) -> Iterator[list[Part]]:
    """`elements(rows, columns)` is the room that a matrix takes. A bank may span several batches."""
    batch: list[Part] = []
    room = BATCH_ELEMENTS
    for part in parts:
        size, start = elements(*part.weight.shape[1:]), 0
        while start < len(part.weight):
            if batch and size > room:
                yield batch
                batch, room = [], BATCH_ELEMENTS
            count = min(max(1, room // size), len(part.weight) - start)
            batch.append(part.select(slice(start, start + count)))
            start, room = start + count, room - count * size
    if batch:
        yield batch
