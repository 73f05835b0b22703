"""The scans whose result is as wide as a head: o forward in time, and the gradient of v backward.

Tiles here are transposed, [P, rows]. The state is then the left operand of its products and stays
in registers, and sums over the rank stay within a thread or two.
"""

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import operands, tiles
from hydralm.kernels.mamba3.scan_states import load_entering_state
from hydralm.kernels.mamba3.tiles import DOWN, SKIP, V_UP, Z_UP, Place, Source, Strided, Tables

NORM_EPS = tl.constexpr(operands.NORM_EPS)


@triton.jit
def _scan_chunk(
    readers: Source,
    reader_bias: tl.tensor,
    writers: Source,
    writer_bias: tl.tensor,
    values: tl.tensor,
    skip: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    tables: Tables,
    at: Place,
    token: tl.tensor,
    plan: tl.constexpr,
    backward: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One chunk's result, [P, chunk, R], and both halves of the state after it."""
    reads, writes, decay = tiles.load_edge_weights(tables, at, token, plan, backward)
    q_low = tiles.load_keys(readers, reader_bias, tables, at, token, 0, plan).trans()
    q_high = tiles.load_keys(readers, reader_bias, tables, at, token, 1, plan).trans()
    k_low = tiles.pinned(tiles.load_keys(writers, writer_bias, tables, at, token, 0, plan))
    k_high = tiles.pinned(tiles.load_keys(writers, writer_bias, tables, at, token, 1, plan))

    scores = tiles.mix(tiles.dot(k_high, q_high, tiles.dot(k_low, q_low)), tables, at, token, plan, backward)
    o = tiles.dot(high.to(values.dtype), q_high, tiles.dot(low.to(values.dtype), q_low))
    o = tiles.dot(values, scores, o * reads[None, :] + skip * values.to(tl.float32))
    low = tiles.absorb(low, decay, values, writes, k_low)
    high = tiles.absorb(high, decay, values, writes, k_high)
    return o.reshape(plan.width, plan.chunk, plan.rank), low, high


@triton.jit
def _sigmoid(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    if plan.exact:
        return tl.sigmoid(x)
    else:
        return 0.5 * tiles.approximate("tanh.approx.f32 $0, $1;", 0.5 * x) + 0.5


@triton.jit
def _inverse_rms(o: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(o * o, 0, keep_dims=True) / plan.head_dim + NORM_EPS)


@triton.jit
def _load_skip(gains: tl.tensor, at: Place, plan: tl.constexpr) -> tl.tensor:
    return tl.load(gains + (at.head * tiles.GAINS + SKIP) * plan.rank * plan.width)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_outputs(
    q: Source,
    k: Source,
    v: Strided,
    z: Strided,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    gains: tl.tensor,
    tables: Tables,
    states: tl.tensor,
    y: Strided,
    length: tl.tensor,
    plan: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    at, segment = tiles.segment_of_program(length, plan)
    low = load_entering_state(states, tables, at, segment, 0, plan, False)
    high = load_entering_state(states, tables, at, segment, 1, plan, False)
    skip, v_up = _load_skip(gains, at, plan), tiles.load_gain(gains, at, V_UP, plan)
    z_up, down = tiles.load_gain(gains, at, Z_UP, plan), tiles.load_gain(gains, at, DOWN, plan)

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + step * plan.chunk
        values = tiles.load_values(v, v_up, at, token, plan, False)
        o, low, high = _scan_chunk(
            q, q_bias, k, k_bias, values, skip, low, high, tables, at, token, plan, False
        )
        if plan.normalize:
            o *= _inverse_rms(o, plan)
        if z is not None:
            gate = tiles.load_tokens(z, at, token, plan).to(tl.float32) * z_up
            o *= gate * _sigmoid(gate, plan)
        tiles.store_tokens(y, at, token, tl.sum(o * down, 2), plan)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_gate_gradients(
    q: Source,
    k: Source,
    v: Strided,
    z: Strided,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    gains: tl.tensor,
    tables: Tables,
    states: tl.tensor,
    d_y: Strided,
    d_o: Source,
    d_z: Strided,
    d_gains: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """Compute o again, and take dy back through the sum over ranks, the gate and the norm."""
    at, segment = tiles.segment_of_program(length, plan)
    low = load_entering_state(states, tables, at, segment, 0, plan, False)
    high = load_entering_state(states, tables, at, segment, 1, plan, False)
    skip, v_up = _load_skip(gains, at, plan), tiles.load_gain(gains, at, V_UP, plan)
    z_up, down = tiles.load_gain(gains, at, Z_UP, plan), tiles.load_gain(gains, at, DOWN, plan)
    d_z_up = tl.zeros((plan.width, plan.rank), tl.float32)
    d_down = tl.zeros((plan.width, plan.rank), tl.float32)

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + step * plan.chunk
        values = tiles.load_values(v, v_up, at, token, plan, False)
        o, low, high = _scan_chunk(
            q, q_bias, k, k_bias, values, skip, low, high, tables, at, token, plan, False
        )
        if plan.normalize:
            inverse_rms = _inverse_rms(o, plan)
            o *= inverse_rms
        gradient = tiles.load_tokens(d_y, at, token, plan).to(tl.float32)
        if z is not None:
            raw_gate = tiles.load_tokens(z, at, token, plan).to(tl.float32)
            sigmoid = _sigmoid(raw_gate * z_up, plan)
            silu = raw_gate * z_up * sigmoid
            d_gate = gradient * o * (sigmoid + silu * (1 - sigmoid))
            tiles.store_tokens(d_z, at, token, tl.sum(d_gate * (down * z_up), 2), plan)
            d_z_up += tl.sum(d_gate * raw_gate, 1)
            gradient *= silu
        d_down += tl.sum(gradient * o, 1)
        gradient *= down
        if plan.normalize:
            gradient = inverse_rms * (
                gradient - o * (tl.sum(gradient * o, 0, keep_dims=True) / plan.head_dim)
            )
        corner, sheet_shape = tiles.output_gradient_corner(at, token, plan)
        tiles.store_sheet(d_o, corner, sheet_shape, gradient.reshape(plan.width, plan.rows).to(values.dtype))

    d_z_up *= down.reshape(plan.width, plan.rank)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), Z_UP, plan), d_z_up)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), DOWN, plan), d_down)


@triton.jit(do_not_specialize=["length"])
def mamba3_scan_value_gradients(
    q: Source,
    k: Source,
    v: Strided,
    q_bias: tl.tensor,
    k_bias: tl.tensor,
    gains: tl.tensor,
    tables: Tables,
    d_states: tl.tensor,
    d_o: Source,
    d_v: Strided,
    d_gains: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
    num_stages: tl.constexpr,
) -> None:
    """The forward scan run backward in time, with q and k swapped and do in the place of v."""
    at, segment = tiles.segment_of_program(length, plan)
    low = load_entering_state(d_states, tables, at, segment, 0, plan, True)
    high = load_entering_state(d_states, tables, at, segment, 1, plan, True)
    skip, v_up = _load_skip(gains, at, plan), tiles.load_gain(gains, at, V_UP, plan)
    d_v_up = tl.zeros((plan.width, plan.rank), tl.float32)
    d_skip = tl.zeros((plan.width, plan.rank), tl.float32)

    chunks = tiles.tokens_in_segment(at, segment, plan) // plan.chunk
    for step in tl.range(chunks, num_stages=num_stages):
        token = segment * plan.segment + (chunks - 1 - step) * plan.chunk
        values = tiles.load_values(d_o, v_up, at, token, plan, True)
        gradient, low, high = _scan_chunk(
            k, k_bias, q, q_bias, values, skip, low, high, tables, at, token, plan, True
        )
        raw_v = tiles.load_tokens(v, at, token, plan).to(tl.float32)
        tiles.store_tokens(d_v, at, token, tl.sum(gradient * v_up, 2), plan)
        d_v_up += tl.sum(gradient * raw_v, 1)
        d_skip += tl.sum(values.reshape(plan.width, plan.chunk, plan.rank).to(tl.float32) * raw_v, 1)

    d_skip *= v_up.reshape(plan.width, plan.rank)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), V_UP, plan), d_v_up)
    tl.store(d_gains + tiles.gain_offsets(tl.program_id(0), SKIP, plan), d_skip)
