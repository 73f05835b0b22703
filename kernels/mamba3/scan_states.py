"""The states between segments, or their gradients: each segment's own sum, then one walk along the row.

`kept` is [B, H, segments + 1, P, N]. Phases start from 0 in each segment, so the state is turned
back by the phase that a segment gained. No phase grows with the length of the row.
"""

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.plan import WALKED_ROWS
from hydralm.kernels.mamba3.tiles import FROM_SEGMENT_START, TO_SEGMENT_END, V_UP, Place, Source, Tables

ROWS = tl.constexpr(WALKED_ROWS)


@triton.jit
def kept_state(kept: tl.tensor, at: Place, edge: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return kept + (at.lane * (tl.cdiv(at.length, plan.segment) + 1) + edge) * plan.width * 2 * plan.half


@triton.jit
def _kept_half(
    kept: tl.tensor, at: Place, edge: tl.tensor, half: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    return (
        kept_state(kept, at, edge, plan) + half * plan.half + tiles.grid(plan.width, plan.half, 2 * plan.half)
    )


@triton.jit
def _segment_turns(
    segment_turns: tl.tensor, at: Place, segment: tl.tensor, column: tl.tensor, plan: tl.constexpr
) -> tl.tensor:
    first = segment_turns + (at.lane * tl.cdiv(at.length, plan.segment) + segment) * plan.turning
    return tl.load(first + column, column < plan.turning, 1 - column % 2)[None, :]


@triton.jit(do_not_specialize=["length"])
def mamba3_sum_segments(
    keys: Source, bias: tl.tensor, gains: tl.tensor,
    turns: Source, mixing: Source, edges: tl.tensor, segment_turns: tl.tensor,
    values: Source, kept: tl.tensor, backward: tl.constexpr,
    length: tl.tensor, plan: tl.constexpr, num_stages: tl.constexpr,
) -> None:  # fmt: skip
    """What a segment's v·kᵀ add at its end or, if `backward`, what its do·qᵀ add at its start."""
    tables = Tables(turns, mixing, edges, segment_turns)
    at, segment = tiles.segment_of_program(length, plan)
    low_bias, high_bias = tiles.load_bias(bias, at, 0, plan), tiles.load_bias(bias, at, 1, plan)
    v_up = None if backward else tiles.load_gain(gains, at, V_UP, plan)
    low, high = tl.zeros((plan.width, plan.half), tl.float32), tl.zeros((plan.width, plan.half), tl.float32)

    for step in tl.range(tiles.tokens_in_segment(at, segment, plan) // plan.chunk, num_stages=num_stages):
        token = segment * plan.segment + step * plan.chunk
        weights = tiles.edge_pointer(edges, at, FROM_SEGMENT_START if backward else TO_SEGMENT_END, token)
        chunk = tiles.load_values(values, at, token, plan, backward)
        written = tiles.as_rows(chunk, v_up, tl.load(weights + tl.arange(0, plan.chunk)))
        low = tiles.dot(written, tiles.load_keys(keys, low_bias, tables, at, token, 0, plan), low)
        high = tiles.dot(written, tiles.load_keys(keys, high_bias, tables, at, token, 1, plan), high)

    edge = segment if backward else segment + 1
    tl.store(_kept_half(kept, at, edge, 0, plan), low)
    tl.store(_kept_half(kept, at, edge, 1, plan), high)


@triton.jit(do_not_specialize=["length"])
def mamba3_walk_segments(
    edges: tl.tensor, segment_turns: tl.tensor, initial: tl.tensor, kept: tl.tensor, final: tl.tensor,
    backward: tl.constexpr, length: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """Replace the segments' own sums in `kept` by running ones. A program takes a few rows of a state."""
    at = tiles.place_of(tl.program_id(0), length, plan)
    cells = tl.program_id(1) * ROWS * 2 * plan.half + tiles.grid(ROWS, 2 * plan.half, 2 * plan.half)
    of_lane = at.lane * plan.width * 2 * plan.half + cells
    state = tl.zeros(cells.shape, tl.float32) if initial is None else tl.load(initial + of_lane)
    segments = tl.cdiv(length, plan.segment)
    tl.store(kept_state(kept, at, segments if backward else 0, plan) + cells, state)

    for done in tl.range(segments, num_stages=4):
        segment = segments - 1 - done if backward else done
        last_token = segment * plan.segment + tiles.tokens_in_segment(at, segment, plan) - 1
        decay = tl.load(tiles.edge_pointer(edges, at, FROM_SEGMENT_START, last_token))
        turns = _segment_turns(segment_turns, at, segment, tl.arange(0, 2 * plan.half), plan)
        slot = kept_state(kept, at, segment if backward else segment + 1, plan) + cells
        if backward:
            state = tiles.rotate(state, turns) * decay + tl.load(slot)
        else:
            state = tiles.rotate(state * decay + tl.load(slot), turns, back=True)
        tl.store(slot, state)
    tl.store(final + of_lane, state)


@triton.jit
def load_entering_state(
    kept: tl.tensor, tables: Tables, at: Place, segment: tl.tensor,
    half: tl.constexpr, plan: tl.constexpr, backward: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A half of the state at a segment's start or, if `backward`, of its gradient at the end."""
    state = tl.load(_kept_half(kept, at, segment + 1 if backward else segment, half, plan)).to(tl.float32)
    if backward and half * plan.half < plan.turning:
        column = half * plan.half + tl.arange(0, plan.half)
        state = tiles.rotate(state, _segment_turns(tables.segment_turns, at, segment, column, plan))
    return state
