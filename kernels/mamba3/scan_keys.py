"""The scans whose result is as wide as the state: dq forward in time, and dk backward."""

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.scan_states import load_entering_state
from hydralm.kernels.mamba3.tiles import V_UP, Place, Source, Tables


@triton.jit
def _sum_ranks(per_row: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.sum(per_row.reshape(plan.chunk, plan.rank), 1)


@triton.jit
def _store_half(
    gradient: tl.tensor,
    own: tl.tensor,
    per_head: Source,
    d_phases: tl.tensor,
    tables: Tables,
    at: Place,
    token: tl.tensor,
    half: tl.constexpr,
    plan: tl.constexpr,
    backward: tl.constexpr,
) -> None:
    """Take a half of the gradient back through the rotation."""
    rounded = gradient.to(own.dtype)
    if half * plan.half < plan.turning:
        # From the unrounded gradient: what q and k add for a pair of tokens cancels outside the pair.
        d_phase = tiles.cross(own.to(tl.float32), gradient)
        d_phase = tl.sum(d_phase.reshape(plan.chunk, plan.rank, plan.half // 2), 1)
        first = ((at.lane * at.padded_length + token) * plan.turning + half * plan.half) // 2
        pointers = d_phases + first + tiles.grid(plan.chunk, plan.half // 2, plan.turning // 2)
        if backward:
            # One addition to what the dq scan stored, so the result is deterministic.
            tl.atomic_add(pointers, d_phase, sem="relaxed")
        else:
            tl.store(pointers, d_phase)
        rounded = tiles.rotate(rounded, tiles.load_turns(tables, at, token, half, plan), back=True)
    corner = (at.lane, token * plan.rank, half * plan.half)
    tiles.store_sheet(per_head, corner, (at.padded_length * plan.rank, 2 * plan.half), rounded)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_key_gradients(
    own: Source,
    own_bias: tl.tensor,
    other: Source,
    other_bias: tl.tensor,
    readers: Source,
    writers: Source,
    gains: tl.tensor,
    tables: Tables,
    states: tl.tensor,
    per_head: Source,
    d_phases: tl.tensor,
    products: tl.tensor,
    same_token: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
    backward: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Each head's gradient of `own`, with what the gradients of the rates need.

    For dq: `other` is k, `readers` do and `writers` v. For dk, `backward`: q, v and do.
    `products` gets own · gradient for each token, and `same_token` the token's own share of dk's.
    """
    at, segment = tiles.segment_of_program(length, plan)
    low = load_entering_state(states, tables, at, segment, 0, plan, backward)
    high = load_entering_state(states, tables, at, segment, 1, plan, backward)
    v_up = tiles.load_gain(gains, at, V_UP, plan)
    token_of_row = tl.arange(0, plan.rows) // plan.rank

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + (chunks - 1 - step if backward else step) * plan.chunk
        reads, writes, decay = tiles.load_edge_weights(tables, at, token, plan, backward)
        reader = tiles.load_values(readers, v_up, at, token, plan, not backward).trans()
        writer = tiles.load_values(writers, v_up, at, token, plan, backward)
        scores = tiles.mix(tiles.dot(reader, writer), tables, at, token, plan, not backward)

        other_low = tiles.load_keys(other, other_bias, tables, at, token, 0, plan)
        own_low = tiles.load_keys(own, own_bias, tables, at, token, 0, plan)
        gradient = tiles.dot(scores, other_low, tiles.dot(reader, low.to(reader.dtype)) * reads[:, None])
        product = tl.sum(own_low.to(tl.float32) * gradient, 1)
        _store_half(gradient, own_low, per_head, d_phases, tables, at, token, 0, plan, backward)
        low = tiles.absorb(low, decay, writer, writes, other_low)

        other_high = tiles.load_keys(other, other_bias, tables, at, token, 1, plan)
        own_high = tiles.load_keys(own, own_bias, tables, at, token, 1, plan)
        gradient = tiles.dot(scores, other_high, tiles.dot(reader, high.to(reader.dtype)) * reads[:, None])
        product += tl.sum(own_high.to(tl.float32) * gradient, 1)
        _store_half(gradient, own_high, per_head, d_phases, tables, at, token, 1, plan, backward)
        high = tiles.absorb(high, decay, writer, writes, other_high)

        of_tokens = at.lane * at.padded_length + token + tl.arange(0, plan.chunk)
        tl.store(products + of_tokens, _sum_ranks(product, plan))
        if backward:
            matches = tiles.dot(own_high, other_high.trans(), tiles.dot(own_low, other_low.trans()))
            shares = tl.where(token_of_row[:, None] == token_of_row[None, :], matches * scores, 0.0)
            tl.store(same_token + of_tokens, _sum_ranks(tl.sum(shares, 1), plan))


@triton.jit(do_not_specialize=["length"])
def mamba3_sum_heads(
    per_head: tl.tensor,
    gradient: tl.tensor,
    d_bias: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Read a block of every head's gradient once, and sum it over the heads and over its tokens."""
    rows: tl.constexpr = plan.block * plan.rank
    members: tl.constexpr = plan.heads // plan.groups
    blocks = tl.cdiv(length, plan.block)
    half, stretch, group = tl.program_id(0) % 2, tl.program_id(0) // 2, tl.program_id(1)
    batch, row = stretch // blocks, stretch % blocks * rows

    total = tl.zeros((rows, plan.half), tl.float32)
    for member in tl.range(members, num_stages=3):
        head = group * members + member
        first = ((batch * plan.heads + head).to(tl.int64) * blocks * rows + row) * 2 + half
        tile = tl.load(per_head + first * plan.half + tiles.grid(rows, plan.half, 2 * plan.half)).to(
            tl.float32
        )
        total += tile
        first = (stretch.to(tl.int64) * plan.heads + head) * plan.rank * 2 + half
        of_ranks = d_bias + first * plan.half + tiles.grid(plan.rank, plan.half, 2 * plan.half)
        tl.store(of_ranks, tl.sum(tile.reshape(plan.block, plan.rank, plan.half), 0))

    corner = (batch, row, (2 * group + half) * plan.half)
    tiles.store_sheet(gradient, corner, (length * plan.rank, plan.groups * 2 * plan.half), total)
