"""The scans whose result is as wide as the state: dq forward in time, and dk backward.

The columns of N are independent here, so a launch takes one half. That keeps the state and the
gradient in registers, and halves the buffer that holds every head's gradient until it is summed.
"""

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.scan_states import load_entering_state
from hydralm.kernels.mamba3.tiles import V_UP, Source, Tables


@triton.jit
def _contribute(pointers: tl.tensor, share: tl.tensor, first: tl.constexpr) -> None:
    """Each launch adds to an address once, and launches run in order: the sum is deterministic."""
    if first:
        tl.store(pointers, share)
    else:
        tl.atomic_add(pointers, share, sem="relaxed")


@triton.jit
def _sum_by_token(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(x, 1).reshape(plan.chunk, plan.rank), 1)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_key_gradients(
    own: Source, own_bias: tl.tensor, other: Source, other_bias: tl.tensor, gains: tl.tensor,
    turns: Source, mixing: Source, edges: tl.tensor, segment_turns: tl.tensor,
    states: tl.tensor, readers: Source, writers: Source,
    per_head: Source, d_phases: tl.tensor, products: tl.tensor, same_token: tl.tensor,
    half: tl.constexpr, backward: tl.constexpr,
    length: tl.tensor, plan: tl.constexpr, num_stages: tl.constexpr,
) -> None:  # fmt: skip
    """Each head's gradient of `own`, and what the gradients of the rates and angles need.

    For dq: `other` is k, `readers` do and `writers` v. For dk, `backward`: q, v and do.
    `products` gets own · gradient for each token, and `same_token` the part of dk's that a token
    owes to itself. These and `d_phases` come from the unrounded gradient, because the shares of q
    and k for a pair of tokens must cancel outside the pair.
    """
    tables = Tables(turns, mixing, edges, segment_turns)
    at, segment = tiles.segment_of_program(length, plan)
    state = load_entering_state(states, tables, at, segment, half, plan, backward)
    own_bias, other_bias = (
        tiles.load_bias(own_bias, at, half, plan),
        tiles.load_bias(other_bias, at, half, plan),
    )
    v_up = tiles.load_gain(gains, at, V_UP, plan)
    reader_up = v_up if backward else None
    writer_up = None if backward else v_up
    key_layout = tiles.product_layout(plan.rows, plan.half)
    reader_layout = tiles.product_layout(plan.rows, plan.width)
    writer_layout = tiles.product_layout(plan.width, plan.rows)
    token_of_row = tl.arange(0, plan.rows) // plan.rank

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + (chunks - 1 - step if backward else step) * plan.chunk
        first = at.lane * at.padded_length + token
        reads, writes, decay = tiles.load_edges(tables, at, token, plan, backward)
        reader = tiles.as_rows(tiles.load_values(readers, at, token, plan, not backward), reader_up).trans()
        writer = tiles.as_rows(tiles.load_values(writers, at, token, plan, backward), writer_up)
        if not backward:
            reader = tiles.laid_out_as(reader, reader_layout)
            writer = tiles.laid_out_as(writer, writer_layout)
        keys = tiles.load_keys(other, other_bias, tables, at, token, half, plan)
        # Before the first product, so that it cannot take over an operand's place in shared memory:
        # ptxas 12.8 emits bad addresses when two operands of unequal width have the same one.
        rounded_state = state.to(reader.dtype)

        # Both scans round v and the edge weights alike, so that more of their errors cancel.
        reads = reads.to(keys.dtype).to(tl.float32)
        written = tiles.as_rows(writer.reshape(plan.width, plan.chunk, plan.rank), None, writes)
        scores = tiles.mix(tiles.dot(reader, writer), tables, at, token, plan, not backward)
        earlier = tiles.dot(reader, rounded_state).reshape(plan.chunk, plan.rank, plan.half)
        gradient = tiles.dot(scores, keys, (earlier * reads[:, None, None]).reshape(plan.rows, plan.half))
        state = tiles.dot(written, keys, state * decay)

        embedded = tiles.laid_out_as(
            tiles.load_keys(own, own_bias, tables, at, token, half, plan), key_layout
        )
        of_tokens = first + tl.arange(0, plan.chunk)
        if backward:
            diagonal = tl.where(token_of_row[:, None] == token_of_row[None, :], scores, 0.0)
            shares = tiles.dot(embedded, keys.trans()) * diagonal
            _contribute(same_token + of_tokens, _sum_by_token(shares, plan), half == 0)
        _contribute(products + of_tokens, _sum_by_token(embedded * gradient, plan), half == 0)

        rounded = gradient.to(keys.dtype)
        if half * plan.half < plan.turning:
            d_phase = tiles.cross(embedded.to(tl.float32), gradient)
            d_phase = tl.sum(d_phase.reshape(plan.chunk, plan.rank, plan.half // 2), 1)
            of_angles = d_phases + (first * plan.turning + half * plan.half) // 2
            _contribute(
                of_angles + tiles.grid(plan.chunk, plan.half // 2, plan.turning // 2), d_phase, not backward
            )
            rounded = tiles.rotate(rounded, tiles.load_turns(tables, at, token, half, plan), back=True)
        tiles.store(per_head, (at.batch, at.head, token * plan.rank, 0), rounded)


@triton.jit(do_not_specialize=["length"])
def mamba3_sum_heads(
    per_head: Source,
    gradient: Source,
    d_bias: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Read a few tokens of every head's half once, and sum them over the heads and over the tokens."""
    rows: tl.constexpr = plan.summed_tokens * plan.rank
    members: tl.constexpr = plan.heads // plan.groups
    stretch, group, stretches = tl.program_id(0), tl.program_id(1), tl.cdiv(length, plan.summed_tokens)
    batch, row = stretch // stretches, stretch % stretches * rows
    # The matrix units sum over tokens much faster than a reduction across warps does.
    ranks = tl.arange(0, 16)[None, :]
    has_rank = tl.where(tl.arange(0, rows)[:, None] % plan.rank == ranks, 1.0, 0.0)

    total = tl.zeros((rows, plan.half), tl.float32)
    for member in tl.range(members, num_stages=num_stages):
        head = group * members + member
        tile = tiles.load(per_head, (batch, head, row, 0), (rows, plan.half))
        total += tile
        first = d_bias + ((stretch.to(tl.int64) * plan.heads + head) * plan.rank + ranks) * 2 * plan.half
        by_rank = tiles.dot(tile.trans(), has_rank.to(tile.dtype))
        tl.store(first + tl.arange(0, plan.half)[:, None], by_rank, ranks < plan.rank)
    tiles.store(gradient, (batch, group, row, 0), total, (length * plan.rank, plan.half))
