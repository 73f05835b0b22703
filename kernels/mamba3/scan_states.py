"""The only kernel that walks a whole row: it leaves the state, or its gradient, at each segment's edge."""

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.tiles import V_UP, Place, Source, Tables


@triton.jit
def _walk(
    keys: Source,
    bias: tl.tensor,
    values: Source,
    gains: tl.tensor,
    tables: Tables,
    initial: tl.tensor,
    kept: tl.tensor,
    final: tl.tensor,
    at: Place,
    half: tl.constexpr,
    plan: tl.constexpr,
    backward: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    turns: tl.constexpr = half * plan.half < plan.turning
    v_up = tiles.load_gain(gains, at, V_UP, plan)
    if initial is None:
        state = tl.zeros((plan.width, plan.half), tl.float32)
    else:
        state = tl.load(initial + tiles.state_offsets(at.lane, half, plan))

    segments = tl.cdiv(at.length, plan.segment)
    for done in range(segments):
        segment = segments - 1 - done if backward else done
        tl.store(kept + tiles.kept_state_offsets(at, segment + backward, half, plan), state)
        if turns and backward:
            state = tiles.rotate(state, tiles.load_segment_turns(tables, at, segment, half, plan))
        chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
        for step in tl.range(chunks, num_stages=num_stages):
            token = segment * plan.segment + (chunks - 1 - step if backward else step) * plan.chunk
            _, writes, decay = tiles.load_edge_weights(tables, at, token, plan, backward)
            v = tiles.load_values(values, v_up, at, token, plan, backward)
            state = tiles.absorb(
                state, decay, v, writes, tiles.load_keys(keys, bias, tables, at, token, half, plan)
            )
        if turns and not backward:
            state = tiles.rotate(state, tiles.load_segment_turns(tables, at, segment, half, plan), back=True)

    if not backward:
        tl.store(kept + tiles.kept_state_offsets(at, segments, half, plan), state)
    tl.store(final + tiles.state_offsets(at.lane, half, plan), state)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_states(
    keys: Source,
    bias: tl.tensor,
    values: Source,
    gains: tl.tensor,
    tables: Tables,
    initial: tl.tensor,
    kept: tl.tensor,
    final: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
    backward: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Sum v·kᵀ from the row's start or, if `backward`, do·qᵀ from its end.

    Phases start from 0 in each segment, so the state is turned back by the phase that the segment
    gained. No phase grows with the length of the row.
    """
    at = tiles.place_of(tl.program_id(0) // 2, length, plan)
    if tl.program_id(0) % 2 == 0:
        _walk(keys, bias, values, gains, tables, initial, kept, final, at, 0, plan, backward, num_stages)
    else:
        _walk(keys, bias, values, gains, tables, initial, kept, final, at, 1, plan, backward, num_stages)


@triton.jit
def load_entering_state(
    kept: tl.tensor,
    tables: Tables,
    at: Place,
    segment: tl.tensor,
    half: tl.constexpr,
    plan: tl.constexpr,
    backward: tl.constexpr,
) -> tl.tensor:
    """A half of the state at a segment's start or, if `backward`, of its gradient at the end."""
    state = tl.load(kept + tiles.kept_state_offsets(at, segment + backward, half, plan)).to(tl.float32)
    if backward and half * plan.half < plan.turning:
        state = tiles.rotate(state, tiles.load_segment_turns(tables, at, segment, half, plan))
    return state
