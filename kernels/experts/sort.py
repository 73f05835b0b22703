"""A stable counting sort of the slots by expert, in two launches. Each program takes a chunk of slots."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_CHUNKS = 256
CELLS = 8192  # slots × experts that a program compares at a time


class Segments(NamedTuple):
    """Expert e has rows starts[e] to starts[e + 1]. Slots with an id out of range have no row."""

    order: Tensor  # int32 [slots]: the slot of each row
    starts: Tensor  # int32 [experts + 1]
    gates: Tensor | None  # [slots]: the routing weight of each row


@triton.jit
def _chunk_of(slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    length = tl.cdiv(slots, tl.num_programs(0))
    first = tl.program_id(0) * length
    return first, tl.minimum(first + length, slots)


@triton.jit
def _one_hot(
    ids: tl.tensor, slot: tl.tensor, end: tl.tensor, EXPERTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    expert = tl.load(ids + slot, slot < end, -1)
    expert = tl.where((expert >= 0) & (expert < EXPERTS), expert, -1).to(tl.int32)
    return (expert[:, None] == tl.arange(0, COLUMNS)).to(tl.int32)


@triton.jit(do_not_specialize=["slots"])
def count_slots(
    ids: tl.tensor,
    counts: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, end = _chunk_of(slots)
    found = tl.zeros((COLUMNS,), tl.int32)
    for start in range(first, end, BLOCK):
        found += tl.sum(_one_hot(ids, start + tl.arange(0, BLOCK), end, EXPERTS, COLUMNS), 0)
    tl.store(counts + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), found)


@triton.jit(do_not_specialize=["slots"])
def place_slots(
    ids: tl.tensor,
    gates: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    sorted_gates: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    each = tl.arange(0, COLUMNS)
    totals, earlier = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, tl.num_programs(0), BLOCK):
        chunk = start + tl.arange(0, BLOCK)[:, None]
        found = tl.load(counts + chunk * COLUMNS + each, chunk < tl.num_programs(0), 0)
        totals += tl.sum(found, 0)
        earlier += tl.sum(tl.where(chunk < tl.program_id(0), found, 0), 0)
    ends = tl.cumsum(totals)
    if tl.program_id(0) == 0:
        tl.store(starts, 0)
        tl.store(starts + 1 + each, ends, each < EXPERTS)

    taken = ends - totals + earlier
    first, end = _chunk_of(slots)
    for start in range(first, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        chosen = _one_hot(ids, slot, end, EXPERTS, COLUMNS)
        row = tl.sum(chosen * (taken + tl.cumsum(chosen, 0)), 1) - 1
        tl.store(order + row, slot, row >= 0)
        if gates is not None:
            tl.store(sorted_gates + row, tl.load(gates + slot, row >= 0), row >= 0)
        taken += tl.sum(chosen, 0)


def sort_slots(expert_ids: Tensor, experts: int, gates: Tensor | None = None) -> Segments:
    slots, columns = expert_ids.numel(), triton.next_power_of_2(experts)
    block = max(min(CELLS // columns, 256), 1)
    chunks = min(triton.cdiv(slots, block), MOST_CHUNKS)
    sizes = ((chunks, columns), slots, experts + 1)
    counts, order, starts = (expert_ids.new_empty(size, dtype=torch.int32) for size in sizes)
    segments = Segments(order, starts, None if gates is None else gates.new_empty(slots))
    count_slots[(chunks,)](expert_ids, counts, slots, experts, columns, block)
    place_slots[(chunks,)](expert_ids, gates, counts, *segments, slots, experts, columns, block, num_warps=8)
    return segments
