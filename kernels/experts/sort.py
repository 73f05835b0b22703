"""A stable counting sort of the slots by expert, in two launches."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
MOST_CHUNKS = 64


class Segments(NamedTuple):
    """Expert e has rows starts[e] to starts[e + 1]. Slots with an id out of range have no row."""

    order: Tensor  # int32 [slots]: the slot of each row
    starts: Tensor  # int32 [experts + 1]
    gates: Tensor | None  # [slots]: the routing weight of each row


@triton.jit
def _chunk_of(slots: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    length = tl.cdiv(slots, tl.num_programs(1))
    first = tl.program_id(1) * length
    return first, tl.minimum(first + length, slots)


@triton.jit(do_not_specialize=["slots"])
def count_slots(ids: tl.tensor, counts: tl.tensor, slots: tl.tensor, BLOCK: tl.constexpr) -> None:
    expert = tl.program_id(0)
    first, end = _chunk_of(slots)
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        found += (tl.load(ids + slot, slot < end, -1) == expert).to(tl.int32)
    tl.store(counts + expert * tl.num_programs(1) + tl.program_id(1), tl.sum(found))


@triton.jit(do_not_specialize=["slots"])
def place_slots(
    ids: tl.tensor,
    gates: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    sorted_gates: tl.tensor,
    slots: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    expert, chunk = tl.program_id(0), tl.program_id(1)
    predecessors = expert * tl.num_programs(1) + chunk
    row = 0
    for start in range(0, predecessors, BLOCK):
        index = start + tl.arange(0, BLOCK)
        row += tl.sum(tl.load(counts + index, index < predecessors, 0))
    tl.store(starts, 0, predecessors == 0)

    first, end = _chunk_of(slots)
    for start in range(first, end, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        mine = tl.load(ids + slot, slot < end, -1) == expert
        rows = row + tl.cumsum(mine.to(tl.int32)) - 1
        tl.store(order + rows, slot, mine)
        if gates is not None:
            tl.store(sorted_gates + rows, tl.load(gates + slot, mine), mine)
        row += tl.sum(mine.to(tl.int32))
    tl.store(starts + expert + 1, row, chunk == tl.num_programs(1) - 1)


def sort_slots(expert_ids: Tensor, experts: int, gates: Tensor | None = None) -> Segments:
    slots = expert_ids.numel()
    grid = (experts, min(slots // BLOCK + 1, MOST_CHUNKS))
    counts, order, starts = (expert_ids.new_empty(n, dtype=torch.int32) for n in (grid, slots, experts + 1))
    segments = Segments(order, starts, None if gates is None else gates.new_empty(slots))
    count_slots[grid](expert_ids, counts, slots, BLOCK)
    place_slots[grid](expert_ids, gates, counts, *segments, slots, BLOCK)
    return segments
