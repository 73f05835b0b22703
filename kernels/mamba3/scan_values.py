"""The scans whose result is as wide as a head: o forward in time, and the gradient of v backward.

Tiles here are transposed, [P, rows]. The state is then the left operand of its products and stays
in registers, and sums over the rank stay within a thread or two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import operands, tiles
from hydralm.kernels.mamba3.scan_states import load_entering_state
from hydralm.kernels.mamba3.tiles import DOWN, SKIP, V_UP, Z_UP, Source, Tables

NORM_EPS = tl.constexpr(operands.NORM_EPS)


class Scan(NamedTuple):
    """What stays the same over a segment. Forward, q reads the state and k writes it; backward, they swap."""

    readers: Any
    reader_biases: Any  # one for each half
    writers: Any
    writer_biases: Any
    skip: Any
    tables: Any
    at: Any
    key_layout: Any
    value_layout: Any


@triton.jit
def _begin(
    readers: Source, reader_bias: tl.tensor, writers: Source, writer_bias: tl.tensor, gains: tl.tensor,
    tables: Tables, states: tl.tensor, length: tl.tensor, plan: tl.constexpr, backward: tl.constexpr,
) -> tuple[Scan, tl.tensor, tl.tuple]:  # fmt: skip
    """The program's scan, its segment, and both halves of the state with which it starts."""
    at, segment = tiles.segment_of_program(length, plan)
    reader_biases = tiles.load_bias(reader_bias, at, 0, plan), tiles.load_bias(reader_bias, at, 1, plan)
    writer_biases = tiles.load_bias(writer_bias, at, 0, plan), tiles.load_bias(writer_bias, at, 1, plan)
    skip = tl.load(gains + (at.head * tiles.GAINS + SKIP) * plan.rank * plan.width)
    low = load_entering_state(states, tables, at, segment, 0, plan, backward)
    high = load_entering_state(states, tables, at, segment, 1, plan, backward)
    layouts = tiles.product_layout(plan.rows, plan.half), tiles.product_layout(plan.width, plan.rows)
    scan = Scan(readers, reader_biases, writers, writer_biases, skip, tables, at, *layouts)
    return scan, segment, (low, high)


@triton.jit
def _advance(
    scan: Scan,
    state: tl.tuple,
    chunk: tl.tensor,
    v_up: tl.tensor,
    token: tl.tensor,
    plan: tl.constexpr,
    backward: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """One chunk's result, [P, chunk, R], and the state after it."""
    reads, writes, decay = tiles.load_edges(scan.tables, scan.at, token, plan, backward)
    written = tiles.as_rows(chunk, v_up, writes)
    scores = tl.zeros((plan.rows, plan.rows), tl.float32)
    o = tl.zeros((plan.width, plan.rows), tl.float32)
    after = ()  # type: tuple[tl.tensor, ...]
    for half in tl.static_range(2):
        q = tiles.load_keys(scan.readers, scan.reader_biases[half], scan.tables, scan.at, token, half, plan)
        k = tiles.load_keys(scan.writers, scan.writer_biases[half], scan.tables, scan.at, token, half, plan)
        k = tiles.laid_out_as(k, scan.key_layout)
        scores = tiles.dot(k, q.trans(), scores)
        o = tiles.dot(state[half].to(q.dtype), q.trans(), o)
        after += (tiles.dot(written, k, state[half] * decay),)
    values = tiles.as_rows(chunk, v_up)
    o = tiles.as_rows(o.reshape(plan.width, plan.chunk, plan.rank), None, reads) + scan.skip * values.to(
        tl.float32
    )
    o = tiles.dot(values, tiles.mix(scores, scan.tables, scan.at, token, plan, backward), o)
    return o.reshape(plan.width, plan.chunk, plan.rank), after


@triton.jit
def _silu(half_x: tl.tensor, plan: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """silu(x) and its slope in x / 2, through tanh(x / 2): that is one instruction."""
    if plan.exact:
        tanh = 2 * tl.sigmoid(2 * half_x) - 1
    else:
        tanh = tiles.approximate("tanh.approx.f32 $0, $1;", half_x)
    silu = half_x * tanh + half_x
    return silu, (1 - silu) * tanh + silu + 1


@triton.jit
def _mean_over_head(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True) / plan.head_dim


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_outputs(
    q: Source, q_bias: tl.tensor, k: Source, k_bias: tl.tensor, gains: tl.tensor,
    turns: Source, mixing: Source, edges: tl.tensor, segment_turns: tl.tensor,
    states: tl.tensor, v: Source, z: Source, y: Source,
    length: tl.tensor, plan: tl.constexpr, num_stages: tl.constexpr,
) -> None:  # fmt: skip
    tables = Tables(turns, mixing, edges, segment_turns)
    scan, segment, state = _begin(q, q_bias, k, k_bias, gains, tables, states, length, plan, False)
    at = scan.at
    v_up, down = tiles.load_gain(gains, at, V_UP, plan), tiles.load_gain(gains, at, DOWN, plan)
    half_z_up = 0.5 * tiles.load_gain(gains, at, Z_UP, plan)

    for step in tl.range(tiles.tokens_in_segment(at, segment, plan) // plan.chunk, num_stages=num_stages):
        token = segment * plan.segment + step * plan.chunk
        o, state = _advance(scan, state, tiles.load_tokens(v, at, token, plan), v_up, token, plan, False)
        if plan.normalize:
            o *= tl.rsqrt(_mean_over_head(o * o, plan) + NORM_EPS)
        if z is not None:
            o *= _silu(tiles.load_tokens(z, at, token, plan).to(tl.float32) * half_z_up, plan)[0]
        tiles.store_tokens(y, at, token, tl.sum(o * down, 2), plan)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_gate_gradients(
    q: Source, q_bias: tl.tensor, k: Source, k_bias: tl.tensor, gains: tl.tensor,
    turns: Source, mixing: Source, edges: tl.tensor, segment_turns: tl.tensor,
    states: tl.tensor, v: Source, z: Source, d_y: Source, d_o: Source, d_z: Source, d_gains: tl.tensor,
    length: tl.tensor, plan: tl.constexpr, num_stages: tl.constexpr,
) -> None:  # fmt: skip
    """Compute o again, and take dy back through the sum over ranks, the gate and the norm."""
    tables = Tables(turns, mixing, edges, segment_turns)
    scan, segment, state = _begin(q, q_bias, k, k_bias, gains, tables, states, length, plan, False)
    at = scan.at
    v_up, down = tiles.load_gain(gains, at, V_UP, plan), tiles.load_gain(gains, at, DOWN, plan)
    half_z_up = 0.5 * tiles.load_gain(gains, at, Z_UP, plan)
    d_z_up = tl.zeros((plan.width, plan.rank), tl.float32)
    d_down = tl.zeros((plan.width, plan.rank), tl.float32)

    for step in tl.range(tiles.tokens_in_segment(at, segment, plan) // plan.chunk, num_stages=num_stages):
        token = segment * plan.segment + step * plan.chunk
        o, state = _advance(scan, state, tiles.load_tokens(v, at, token, plan), v_up, token, plan, False)
        if plan.normalize:
            inverse_rms = tl.rsqrt(_mean_over_head(o * o, plan) + NORM_EPS)
            o *= inverse_rms
        gradient = tiles.load_tokens(d_y, at, token, plan).to(tl.float32)
        d_scale = gradient * o
        if z is not None:
            gate = tiles.load_tokens(z, at, token, plan).to(tl.float32)
            silu, slope = _silu(gate * half_z_up, plan)
            d_gate = d_scale * slope
            tiles.store_tokens(d_z, at, token, tl.sum(d_gate * (down * half_z_up), 2), plan)
            d_z_up += tl.sum(d_gate * gate, 1)
            gradient *= silu
            d_scale *= silu
        d_down += tl.sum(d_scale, 1)
        gradient *= down
        if plan.normalize:
            gradient = inverse_rms * (gradient - o * _mean_over_head(gradient * o, plan))
        rounded = gradient.reshape(plan.width, plan.rows).to(states.dtype.element_ty)
        tiles.store(d_o, tiles.d_o_corner(at, token, plan), tiles.laid_out_as(rounded, scan.value_layout))

    d_z_up *= 0.5 * down.reshape(plan.width, plan.rank)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), Z_UP, plan), d_z_up)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), DOWN, plan), d_down)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_value_gradients(
    q: Source, q_bias: tl.tensor, k: Source, k_bias: tl.tensor, gains: tl.tensor,
    turns: Source, mixing: Source, edges: tl.tensor, segment_turns: tl.tensor,
    d_states: tl.tensor, v: Source, d_o: Source, d_v: Source, d_gains: tl.tensor,
    length: tl.tensor, plan: tl.constexpr, num_stages: tl.constexpr,
) -> None:  # fmt: skip
    """The forward scan run backward in time, with q and k swapped and do in the place of v."""
    tables = Tables(turns, mixing, edges, segment_turns)
    scan, segment, state = _begin(k, k_bias, q, q_bias, gains, tables, d_states, length, plan, True)
    at = scan.at
    v_up = tiles.load_gain(gains, at, V_UP, plan)
    d_v_up = tl.zeros((plan.width, plan.rank), tl.float32)
    d_skip = tl.zeros((plan.width, plan.rank), tl.float32)

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + (chunks - 1 - step) * plan.chunk
        loaded = tiles.as_rows(tiles.load_values(d_o, at, token, plan, True), None)
        values = tiles.laid_out_as(loaded, scan.value_layout).reshape(plan.width, plan.chunk, plan.rank)
        gradient, state = _advance(scan, state, values, None, token, plan, True)
        raw_v = tiles.load_tokens(v, at, token, plan).to(tl.float32)
        tiles.store_tokens(d_v, at, token, tl.sum(gradient * v_up, 2), plan)
        d_v_up += tl.sum(gradient * raw_v, 1)
        d_skip += tl.sum(values.to(tl.float32) * raw_v, 1)

    d_skip *= v_up.reshape(plan.width, plan.rank)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), V_UP, plan), d_v_up)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), SKIP, plan), d_skip)
