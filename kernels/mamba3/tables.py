"""The kernels on either side of the scans: Δ, decay, phase and documents to `Tables`, and back.

Running sums are products with a triangular mask that also ends at each document's edge. So a
document's results do not depend on its neighbours, not even in the last bit.
"""

import math

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.scan_states import kept_state
from hydralm.kernels.mamba3.tiles import ADT, DT, RATES, TRAP, Place, Source

PI = tl.constexpr(math.pi)
LOG2_E = tl.constexpr(math.log2(math.e))
# A stronger decay leaves nothing either, and would cost the sums of logarithms their precision.
LOWEST_LOG_DECAY = tl.constexpr(-30.0)
# What gets past a token with a lower log decay is far less than the rounding of bf16, and of fp32.
SEVERING, SEVERING_IF_EXACT = tl.constexpr(-10.0), tl.constexpr(-16.0)
TINY = tl.constexpr(1e-36)


@triton.jit
def _start(starts: tl.tensor, at: Place, t: tl.tensor) -> tl.tensor:
    """Where the document of token t begins. The first one begins at −1, before the carry."""
    start = tl.load(starts + at.batch.to(tl.int64) * at.length + tl.minimum(t, at.length - 1))
    return tl.where(start == 0, -1, start)


@triton.jit
def _rate(rates: tl.tensor, at: Place, slot: tl.constexpr, t: tl.tensor) -> tl.tensor:
    return tl.load(rates + (at.lane * RATES + slot) * at.length + t, t < at.length, 0.0)


@triton.jit
def _sigmoid(x: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    """Good to the last bit or two either way; the second form skips the care for subnormals."""
    if plan.exact:
        return tl.sigmoid(x)
    else:
        return tiles.approximate("rcp.approx.ftz.f32 $0, $1;", 1 + tl.exp2(-LOG2_E * x))


@triton.jit
def _entry_weights(
    rates: tl.tensor, starts: tl.tensor, at: Place, t: tl.tensor, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """γ_t, with which token t reaches itself, and γ_t + δ_{t+1}, with which it reaches later ones."""
    gamma = _sigmoid(_rate(rates, at, TRAP, t), plan) * _rate(rates, at, DT, t)
    delta = _sigmoid(-_rate(rates, at, TRAP, t + 1), plan) * _rate(rates, at, DT, t + 1)
    return gamma, gamma + tl.where(_start(starts, at, t + 1) <= t, delta, 0.0)


@triton.jit
def _angle_tanh(angles: Source, at: Place, token: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    corner, extent = (at.batch, at.head, token, 0), (at.length, plan.angles)
    raw = tiles.load(angles, corner, (plan.block, plan.turning // 2), extent)
    return 2 * _sigmoid(2 * raw.to(tl.float32), plan) - 1


@triton.jit
def _masked_sums(mask: tl.tensor, x: tl.tensor) -> tl.tensor:
    """mask @ x to fp32's precision, as two products of the 11 bits that the matrix units keep."""
    high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    ones = tl.where(mask, 1.0, 0.0)
    return tl.dot(ones, high, tl.dot(ones, x - high, input_precision="tf32"), input_precision="tf32")


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x + 0.5)


@triton.jit
def _cos_and_sin(revolutions: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    phase = 2 * PI * revolutions
    if plan.exact:
        return tl.interleave(tl.cos(phase), tl.sin(phase))
    else:
        cos = tiles.approximate("cos.approx.ftz.f32 $0, $1;", phase)
        return tl.interleave(cos, tiles.approximate("sin.approx.ftz.f32 $0, $1;", phase))


@triton.jit
def _row(x: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == index, x, 0.0), 0, keep_dims=True)


@triton.jit
def _add_unless_cut(before: tl.tensor, cut_before: tl.tensor, x: tl.tensor, cut: tl.tensor) -> tl.tuple:
    return tl.where(cut, x, before + x), cut_before | cut


@triton.jit
def _flat(x: tl.tensor) -> tl.tensor:
    return x.reshape(1, x.shape[0] * x.shape[1])


@triton.jit
def _store_edges(
    edges: tl.tensor,
    slot: tl.constexpr,
    at: Place,
    t: tl.tensor,
    start: tl.tensor,
    log_decay: tl.tensor,
    entry: tl.tensor,
) -> None:
    """Each row of t is a stretch of tokens. Fill `slot` from its start, and the next slot to its end."""
    from_start = tl.where(start < tl.min(t, 1, keep_dims=True), tl.exp2(tl.cumsum(log_decay, 1)), 0.0)
    after = tl.exp2(tl.cumsum(log_decay, 1, reverse=True) - log_decay)
    to_end = tl.where(start == tl.max(start, 1, keep_dims=True), after * entry, 0.0)
    tl.store(tiles.edge_pointer(edges, at, slot, t), from_start, t < at.padded_length)
    tl.store(tiles.edge_pointer(edges, at, slot + 1, t), to_end, t < at.padded_length)


@triton.jit(do_not_specialize=["length"])
def mamba3_tabulate_decay(
    rates: tl.tensor,
    starts: tl.tensor,
    mixing: tl.tensor,
    edges: tl.tensor,
    length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Fill one segment of `mixing` and `edges`."""
    at, segment = tiles.segment_of_program(length, plan)
    chunks: tl.constexpr = plan.segment // plan.chunk
    chunk_start = segment * plan.segment + tl.arange(0, chunks)[:, None] * plan.chunk
    within = tl.arange(0, plan.chunk)[None, :]
    t = chunk_start + within
    start = _start(starts, at, t)
    gamma, entry = _entry_weights(rates, starts, at, t, plan)
    log_decay = LOG2_E * tl.maximum(_rate(rates, at, ADT, t), LOWEST_LOG_DECAY)
    _store_edges(edges, tiles.FROM_CHUNK_START, at, t, start, log_decay, entry)
    _store_edges(edges, tiles.FROM_SEGMENT_START, at, _flat(t), _flat(start), _flat(log_decay), _flat(entry))

    sums, _ = tl.associative_scan((log_decay, start == t), 1, _add_unless_cut)
    later, earlier = within[:, :, None], within[:, None, :]
    linked = (earlier < later) & (earlier >= (start - chunk_start)[:, :, None])
    reach = tl.exp2(tl.where(linked, sums[:, :, None] - sums[:, None, :], -math.inf)) * entry[:, None, :]
    mixing += (at.lane * at.padded_length + segment * plan.segment) * plan.chunk
    cells = (t[:, :, None] - segment * plan.segment) * plan.chunk + earlier
    tl.store(
        mixing + cells, tl.where(earlier == later, gamma[:, :, None], reach), t[:, :, None] < at.padded_length
    )


@triton.jit(do_not_specialize=["length"])
def mamba3_tabulate_phase(
    rates: tl.tensor, angles: Source, starts: tl.tensor, turns: tl.tensor, segment_turns: tl.tensor,
    length: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """Fill one segment of `turns`. Phases count revolutions here, where dropping whole ones is exact."""
    at, segment = tiles.segment_of_program(length, plan)
    later, earlier = tl.arange(0, plan.block)[:, None], tl.arange(0, plan.block)[None, :]
    so_far = tl.zeros((1, plan.turning // 2), tl.float32)
    for step in range(0, tiles.tokens_in_segment(at, segment, plan), plan.block):
        token = segment * plan.segment + step
        start = _start(starts, at, token + later) - token
        turned = _fraction(0.5 * _rate(rates, at, DT, token + later) * _angle_tanh(angles, at, token, plan))
        phase = _masked_sums((earlier >= start) & (earlier <= later), turned)
        phase = _fraction(phase + tl.where(start < 0, so_far, 0.0))
        first = turns + (at.lane * at.padded_length + token) * plan.turning
        tl.store(first + tiles.grid(plan.block, plan.turning, plan.turning), _cos_and_sin(phase, plan))
        so_far = _row(phase, plan.block - 1)

    first = segment_turns + (at.lane * tl.cdiv(length, plan.segment) + segment) * plan.turning
    tl.store(first + tiles.grid(1, plan.turning, 0), _cos_and_sin(so_far, plan))


@triton.jit
def _load_at_end(
    kept: tl.tensor, at: Place, segment: tl.tensor, columns: tl.constexpr, plan: tl.constexpr
) -> tl.tensor:
    first = kept_state(kept, at, segment + 1, plan)
    return tl.load(first + tiles.grid(plan.width, columns, 2 * plan.half)).to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def mamba3_angle_gradients(
    rates: tl.tensor, angles: Source, starts: tl.tensor, states: tl.tensor, d_states: tl.tensor,
    d_phases: tl.tensor, d_angles: Source, d_rates: tl.tensor, length: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of the angles, and the part of Δ's that comes through the phase.

    A step of the phase turns all later tokens, so its gradient is a sum from the end. The state and
    its gradient give the sum past each segment afresh: rounding errors, which do not decay as the
    true terms do, would otherwise pile up along the whole row. For the same reason the sum stops at
    a token that forgets everything.
    """
    at, segment = tiles.segment_of_program(length, plan)
    state = _load_at_end(states, at, segment, plan.turning, plan)
    past = -tl.sum(
        tiles.cross(state, _load_at_end(d_states, at, segment, plan.turning, plan)), 0, keep_dims=True
    )
    within, angle_count = tl.arange(0, plan.block), plan.turning // 2
    tokens = tiles.tokens_in_segment(at, segment, plan)
    for step in range(0, tokens, plan.block):
        token = segment * plan.segment + tokens - plan.block - step
        t = token + within
        severs = (_rate(rates, at, ADT, t) < (SEVERING_IF_EXACT if plan.exact else SEVERING)).to(tl.int32)
        severed_ahead = tl.cumsum(severs, reverse=True)
        turned_by = (t[:, None] <= t[None, :]) & (t[:, None] > _start(starts, at, t)[None, :])
        turned_by &= severed_ahead[:, None] == (severed_ahead - severs)[None, :]
        first = d_phases + (at.lane * at.padded_length + token) * angle_count
        d_step = _masked_sums(
            turned_by, tl.load(first + tiles.grid(plan.block, plan.turning // 2, angle_count))
        )
        reaches_past = (t > _start(starts, at, token + plan.block - 1)) & (severed_ahead == 0)
        d_step += tl.where(reaches_past[:, None], past, 0.0)
        past = _row(d_step, 0)

        tanh = _angle_tanh(angles, at, token, plan)
        d_angle = PI * _rate(rates, at, DT, t)[:, None] * (1 - tanh * tanh) * d_step
        tiles.store(d_angles, (at.batch, at.head, token, 0), d_angle, (length, plan.angles))
        tl.store(d_rates + (at.lane * RATES + DT) * length + t, tl.sum(tanh * d_step, 1) * PI, t < length)


@triton.jit(do_not_specialize=["length"])
def mamba3_rate_gradients(
    rates: tl.tensor, starts: tl.tensor, states: tl.tensor, d_states: tl.tensor,
    q_products: tl.tensor, k_products: tl.tensor, same_token: tl.tensor, d_rates: tl.tensor,
    length: tl.tensor, plan: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of A·Δ, a sum from the end like the angles', of the trapezoid, and the rest of Δ's."""
    at, segment = tiles.segment_of_program(length, plan)
    state = _load_at_end(states, at, segment, 2 * plan.half, plan)
    past = tl.sum(state * _load_at_end(d_states, at, segment, 2 * plan.half, plan))
    last = (segment + 1) * plan.segment - 1
    t = last - tl.arange(0, plan.segment)
    of_tokens, inside = at.lane * at.padded_length + t, t < length
    continues = _start(starts, at, t) < t

    k_product, own = (
        tl.load(k_products + of_tokens, inside, 0.0),
        tl.load(same_token + of_tokens, inside, 0.0),
    )
    d_sums = tl.load(q_products + of_tokens, inside, 0.0) - k_product + tl.where(t == last, past, 0.0)
    d_adt, _ = tl.associative_scan((d_sums, _start(starts, at, t + 1) > t), 0, _add_unless_cut)
    d_adt = tl.where(continues & (_rate(rates, at, ADT, t) > LOWEST_LOG_DECAY), d_adt, 0.0)

    # The products are gradients of logarithms: `own` of γ_t's, and the rest of γ_t + δ_{t+1}'s.
    gamma, entry = _entry_weights(rates, starts, at, t, plan)
    d_log_gamma = own + (k_product - own) * (gamma / tl.maximum(entry, TINY))
    follows = inside & continues & (t > 0)
    _, entry_before = _entry_weights(rates, starts, at, tl.maximum(t - 1, 0), plan)
    rest_before = tl.load(k_products + of_tokens - 1, follows, 0.0) - tl.load(
        same_token + of_tokens - 1, follows, 0.0
    )
    dt, trap = _rate(rates, at, DT, t), _rate(rates, at, TRAP, t)
    d_log_delta = tl.where(
        follows, rest_before * (_sigmoid(-trap, plan) * dt / tl.maximum(entry_before, TINY)), 0.0
    )

    d_rates += at.lane * RATES * length + t
    d_dt = tl.load(d_rates + DT * length, inside) + (d_log_gamma + d_log_delta) / tl.maximum(dt, TINY)
    tl.store(d_rates + ADT * length, d_adt, inside)
    tl.store(d_rates + DT * length, d_dt, inside)
    tl.store(
        d_rates + TRAP * length,
        d_log_gamma * _sigmoid(-trap, plan) - d_log_delta * _sigmoid(trap, plan),
        inside,
    )
