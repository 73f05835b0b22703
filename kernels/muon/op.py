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


def select_backend(requested: str, device: torch.device, dtype: torch.dtype) -> Choice:
    """`dtype` is that of the iteration. Triton's interpreter takes fp32 too."""
    takes_dtype = dtype == torch.bfloat16 or (device.type == "cpu" and dtype == torch.float32)
    return choose("muon", requested, device, {"triton": None if takes_dtype else "needs bf16"})


def prepare(parts: Sequence[Part], rule: Rule, backend: str = "auto") -> list[Callable[[Scalars], None]]:
    """A function for each batch, which updates its parts in place and never waits for the GPU."""
    parts = [part for part in parts if part.weight.numel()]
    if not parts:
        return []
    for part in parts:
        _check(part, rule, parts[0].weight.device)
    if select_backend(backend, parts[0].weight.device, rule.dtype).backend == "triton":
        from hydralm.kernels.muon.batch import Batch, padded_elements

        if others := {part.weight.dtype for part in parts} - {torch.float32}:
            raise ValueError(f"Muon's triton backend needs fp32 weights, not {others.pop()}")
        return [Batch(batch, rule) for batch in _batches(parts, padded_elements)]
    alike = defaultdict(list)
    for part in parts:
        alike[part.weight.shape[1:], part.weight_decay].append(part)
    return [
        functools.partial(reference.update, batch, rule)
        for group in alike.values()
        for batch in _batches(group, lambda rows, columns: rows * columns)
    ]


def _check(part: Part, rule: Rule, device: torch.device) -> None:
    """The kernels get bare addresses, so nothing after this would notice a wrong layout."""
    weight, variance = part.weight, part.variance
    shape = tuple(weight.shape)
    if (None if variance is None else variance.shape) != (None if rule.beta2 is None else (*shape[:2], 1)):
        raise ValueError(f"Muon's {shape} part needs a variance for each row with beta2, and none without")
    views = weight, part.grad, part.momentum
    if {(t.device, t.dtype) for t in (*views, variance) if t is not None} != {(device, weight.dtype)}:
        raise ValueError(f"Muon's {shape} part, its gradient and its state must share a dtype, on {device}")
    if any(view.shape != shape or view.stride()[1:] != (weight.stride(1), 1) for view in views):
        raise ValueError(f"Muon's {shape} part needs contiguous rows, laid out as in its gradient")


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
