"""Flash attention in Triton, for any GPU and head width. Scores are in units of log 2.

A program owns one tile of a head's queries, or of its keys, and steps through the tiles on the other
side that it can see. Each gradient has one owner, so nothing is added atomically and results repeat.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.hardware import gpu_of

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a query with no visible key in a tile subtracts no infinity from another.
LOWEST = tl.constexpr(-1e30)
SECTION_WAVES = 4


class Tiles(NamedTuple):
    owned: int  # rows that a program owns
    step: int  # rows of the other side in each step
    warps: int
    stages: int


class Heads(NamedTuple):
    """[batch, heads, seq, dim] in memory, with adjacent columns."""

    data: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int


def _tiles(q: Tensor) -> tuple[Tiles, Tiles, Tiles]:
    """For the outputs, the queries' gradient, and the keys' and values'."""
    row_bytes = triton.next_power_of_2(q.shape[-1]) * q.element_size()
    if q.dtype == torch.float32:  # which has no matrix units, and keeps its operands in registers
        return (Tiles(32 if row_bytes <= 512 else 16, 16, 8, 1),) * 3
    if row_bytes > 256:
        return Tiles(64, 32, 8, 2), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)
    if gpu_of(q.device).capability == (9, 0):
        return Tiles(128, 64, 8, 3), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 3)
    return Tiles(128, 32, 8, 2), Tiles(64, 32, 4, 2), Tiles(64, 32, 8, 2)


def _launch(kernel: triton.JITFunction, tiles: Tiles, owner: Tensor, group: int, *tensors: Tensor) -> None:
    batch, heads, length, dim = owner.shape
    arguments = [Heads(x, *x.stride()[:3]) if x.dim() == 4 else x for x in tensors]
    count = triton.cdiv(length, tiles.owned)
    section = triton.cdiv(SECTION_WAVES * gpu_of(owner.device).multiprocessors, count)
    kernel[(batch * heads * count,)](
        *arguments, length, section, heads, group, dim, triton.next_power_of_2(dim), tiles.owned, tiles.step,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor, log_sums: Tensor) -> None:
    _launch(attend, _tiles(q)[0], q, q.shape[1] // k.shape[1], q, k, v, out, starts, log_sums)


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor, log_sums: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor,
) -> None:  # fmt: skip
    _, for_queries, for_keys = _tiles(q)
    group, deltas = q.shape[1] // k.shape[1], torch.empty_like(log_sums)
    _launch(query_gradients, for_queries, q, group, q, k, v, out, d_out, dq, starts, log_sums, deltas)
    keys = torch.arange(q.shape[2], device=q.device, dtype=starts.dtype).repeat(len(starts), 1)
    ends = torch.searchsorted(starts, keys, right=True, out_int32=True)  # the first query past each key
    _launch(key_gradients, for_keys, k, group, q, k, v, d_out, dk, dv, ends, log_sums, deltas)


@triton.jit
def _place(
    length: tl.tensor, section: tl.tensor, HEADS: tl.constexpr, OWNED: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tl.tuple:
    """This program's batch row, head and first token.

    A `section` of heads runs together, so that they stay in L2. Its tiles with the most work start first.
    """
    tiles = tl.cdiv(length, OWNED)
    left = tl.num_programs(0) - 1 - tl.program_id(0)
    before = left // (section * tiles) * section
    place, size = left - before * tiles, tl.minimum(section, tl.num_programs(0) // tiles - before)
    sequence, rank = (before + place % size).to(tl.int64), place // size
    return sequence // HEADS, sequence % HEADS, (rank if LAST_FIRST else tiles - 1 - rank) * OWNED


@triton.jit
def _cells(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, length: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The addresses of some rows of a head, and which of them exist."""
    columns = tl.arange(0, PADDED)[None, :]
    first = x.data + batch * x.batch_stride + head * x.head_stride
    inside = rows[:, None] < length
    if DIM < PADDED:
        inside &= columns < DIM
    return first + rows[:, None].to(tl.int64) * x.row_stride + columns, inside


@triton.jit
def _load(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, length: tl.tensor,
    DIM: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    addresses, inside = _cells(x, batch, head, rows, length, DIM, PADDED)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def _store(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, rows: tl.tensor, length: tl.tensor, tile: tl.tensor,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
    addresses, inside = _cells(x, batch, head, rows, length, DIM, tile.shape[1])
    tl.store(addresses, tile, inside)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")


@triton.jit
def _hide(scores: tl.tensor, columns: tl.tensor, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Keep each row's columns from `first` to `last`."""
    visible = (first[:, None] <= columns[None, :]) & (columns[None, :] <= last[:, None])
    return tl.where(visible, scores, -math.inf)


@triton.jit(do_not_specialize=["length", "section"])
def attend(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, starts: tl.tensor, log_sums: tl.tensor,
    length: tl.tensor, section: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    SCALE: tl.constexpr = LOG2_E * DIM**-0.5
    batch, head, first = _place(length, section, HEADS, OWNED, True)
    rows = first + tl.arange(0, OWNED)
    own_starts = tl.maximum(tl.load(starts + batch * length + tl.minimum(rows, length - 1)), 0)
    latest_start = tl.max(own_starts)
    queries = _load(q, batch, head, rows, length, DIM, PADDED)
    largest, total = tl.full((OWNED,), LOWEST, tl.float32), tl.zeros((OWNED,), tl.float32)
    sums = tl.zeros((OWNED, PADDED), tl.float32)
    for key in range(tl.min(own_starts) // STEP * STEP, tl.minimum(first + OWNED, length), STEP):
        columns = key + tl.arange(0, STEP)
        scores = _product(queries, _load(k, batch, head // GROUP, columns, length, DIM, PADDED).trans())
        if (key < latest_start) | (key + STEP > first):
            scores = _hide(scores, columns, own_starts, rows)
        previous, largest = largest, tl.maximum(largest, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - largest[:, None]), tl.exp2(previous - largest)
        total = total * decay + tl.sum(weights, 1)
        values = _load(v, batch, head // GROUP, columns, length, DIM, PADDED)
        sums = _product(weights, values, sums * decay[:, None])
    _store(out, batch, head, rows, length, sums * (1 / total)[:, None], DIM)
    tl.store(log_sums + (batch * HEADS + head) * length + rows, largest + tl.log2(total), rows < length)


@triton.jit(do_not_specialize=["length", "section"])
def query_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, d_out: tl.tuple, dq: tl.tuple,
    starts: tl.tensor, log_sums: tl.tensor, deltas: tl.tensor,
    length: tl.tensor, section: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes `deltas`, the dot product of each output with its gradient."""
    SCALE: tl.constexpr = LOG2_E * DIM**-0.5
    batch, head, first = _place(length, section, HEADS, OWNED, True)
    rows = first + tl.arange(0, OWNED)
    own_starts = tl.maximum(tl.load(starts + batch * length + tl.minimum(rows, length - 1)), 0)
    latest_start = tl.max(own_starts)
    queries = _load(q, batch, head, rows, length, DIM, PADDED)
    upstream = _load(d_out, batch, head, rows, length, DIM, PADDED)
    delta = tl.sum(upstream.to(tl.float32) * _load(out, batch, head, rows, length, DIM, PADDED), 1)
    places = (batch * HEADS + head) * length + rows
    tl.store(deltas + places, delta, rows < length)
    log_sum = tl.load(log_sums + places, rows < length, 0.0)
    sums = tl.zeros((OWNED, PADDED), tl.float32)
    for key in range(tl.min(own_starts) // STEP * STEP, tl.minimum(first + OWNED, length), STEP):
        columns = key + tl.arange(0, STEP)
        keys = _load(k, batch, head // GROUP, columns, length, DIM, PADDED)
        scores = _product(queries, keys.trans())
        if (key < latest_start) | (key + STEP > first):
            scores = _hide(scores, columns, own_starts, rows)
        d_weights = _product(upstream, _load(v, batch, head // GROUP, columns, length, DIM, PADDED).trans())
        d_scores = tl.exp2(scores * SCALE - log_sum[:, None]) * (d_weights - delta[:, None])
        sums = _product(d_scores, keys, sums)
    _store(dq, batch, head, rows, length, sums * DIM**-0.5, DIM)


@triton.jit(do_not_specialize=["length", "section"])
def key_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, d_out: tl.tuple, dk: tl.tuple, dv: tl.tuple,
    ends: tl.tensor, log_sums: tl.tensor, deltas: tl.tensor,
    length: tl.tensor, section: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    PADDED: tl.constexpr, OWNED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Of keys and values, summed over the query heads that share them. Scores are transposed here."""
    SCALE: tl.constexpr = LOG2_E * DIM**-0.5
    batch, head, first = _place(length, section, HEADS, OWNED, False)
    rows = first + tl.arange(0, OWNED)
    own_ends = tl.load(ends + batch * length + tl.minimum(rows, length - 1))
    earliest_end, steps = tl.min(own_ends), tl.cdiv(tl.max(own_ends) - first, STEP)
    keys = _load(k, batch, head, rows, length, DIM, PADDED)
    values = _load(v, batch, head, rows, length, DIM, PADDED)
    key_sums, value_sums = tl.zeros((OWNED, PADDED), tl.float32), tl.zeros((OWNED, PADDED), tl.float32)
    for index in range(steps * GROUP):
        query, query_head = first + index // GROUP * STEP, head * GROUP + index % GROUP
        columns = query + tl.arange(0, STEP)
        places = (batch * HEADS * GROUP + query_head) * length + columns
        queries = _load(q, batch, query_head, columns, length, DIM, PADDED)
        upstream = _load(d_out, batch, query_head, columns, length, DIM, PADDED)
        scores = _product(keys, queries.trans())
        if (query < first + OWNED) | (query + STEP > earliest_end):
            scores = _hide(scores, columns, rows, own_ends - 1)
        weights = tl.exp2(scores * SCALE - tl.load(log_sums + places, columns < length, 0.0)[None, :])
        value_sums = _product(weights, upstream, value_sums)
        delta = tl.load(deltas + places, columns < length, 0.0)
        d_scores = weights * (_product(values, upstream.trans()) - delta[None, :])
        key_sums = _product(d_scores, queries, key_sums)
    _store(dk, batch, head, rows, length, key_sums * DIM**-0.5, DIM)
    _store(dv, batch, head, rows, length, value_sums, DIM)
