"""The kernels on either side of the scans: Δ, decay, phase and documents to `Tables`, and back.

Running sums are products with a triangular mask that also ends at each document's edge. So a
document's results do not depend on its neighbours, not even in the last bit.
"""

import math

import triton
import triton.language as tl

from hydralm.kernels.mamba3 import tiles
from hydralm.kernels.mamba3.tiles import ADT, DT, RATES, TRAP, Place, Strided, Tables

PI = tl.constexpr(math.pi)
# A stronger decay leaves nothing either, and would cost the sums of logarithms their precision.
LOWEST_LOG_DECAY = tl.constexpr(-30.0)
TINY = tl.constexpr(1e-36)


@triton.jit
def _docs(docs: tl.tensor, at: Place, t: tl.tensor) -> tl.tensor:
    """Tokens before the row belong to its first document, and tokens after it to its last."""
    return tl.load(docs + at.batch.to(tl.int64) * at.length + tl.minimum(tl.maximum(t, 0), at.length - 1))


@triton.jit
def _rate_offsets(at: Place, slot: tl.constexpr, t: tl.tensor) -> tl.tensor:
    return (at.lane * RATES + slot) * at.length + t


@triton.jit
def _rate(rates: tl.tensor, at: Place, slot: tl.constexpr, t: tl.tensor) -> tl.tensor:
    return tl.load(rates + _rate_offsets(at, slot, t), (t >= 0) & (t < at.length), 0.0)


@triton.jit
def _entry_weights(rates: tl.tensor, docs: tl.tensor, at: Place, t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """γ_t, with which token t reaches itself, and γ_t + δ_{t+1}, with which it reaches later ones."""
    gamma = tl.sigmoid(_rate(rates, at, TRAP, t)) * _rate(rates, at, DT, t)
    delta = tl.sigmoid(-_rate(rates, at, TRAP, t + 1)) * _rate(rates, at, DT, t + 1)
    return gamma, gamma + tl.where(_docs(docs, at, t + 1) == _docs(docs, at, t), delta, 0.0)


@triton.jit
def _angle_tanh(angles: Strided, at: Place, token: tl.tensor, plan: tl.constexpr) -> tl.tensor:
    pointers, inside = tiles.token_pointers(angles, at, token, plan.block, plan.turning // 2, plan.angles)
    return 2 * tl.sigmoid(2 * tl.load(pointers, inside, 0.0).to(tl.float32)) - 1


@triton.jit
def _fraction(x: tl.tensor) -> tl.tensor:
    return x - tl.floor(x + 0.5)


@triton.jit
def _cos_and_sin(revolutions: tl.tensor, exact: tl.constexpr) -> tl.tensor:
    phase = 2 * PI * revolutions
    if exact:
        return tl.interleave(tl.cos(phase), tl.sin(phase))
    else:
        cos = tiles.approximate("cos.approx.ftz.f32 $0, $1;", phase)
        return tl.interleave(cos, tiles.approximate("sin.approx.ftz.f32 $0, $1;", phase))


@triton.jit
def _row(x: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == index, x, 0.0), 0, keep_dims=True)


@triton.jit
def _tabulate_decay(
    rates: tl.tensor, docs: tl.tensor, tables: Tables, at: Place, token: tl.tensor, plan: tl.constexpr
) -> None:
    chunks: tl.constexpr = plan.block // plan.chunk
    t = token + tiles.grid(chunks, plan.chunk, plan.chunk)
    chunk_start = token + tl.arange(0, chunks)[:, None] * plan.chunk
    doc = _docs(docs, at, t)
    log_decay = tl.maximum(_rate(rates, at, ADT, t), LOWEST_LOG_DECAY)
    gamma, entry = _entry_weights(rates, docs, at, t)

    later, earlier = tl.arange(0, plan.chunk)[None, :, None], tl.arange(0, plan.chunk)[None, None, :]
    linked = (earlier <= later) & (doc[:, :, None] == doc[:, None, :])
    sums = tl.sum(tl.where(linked, log_decay[:, None, :], 0.0), 2)
    reach = tl.exp(tl.where(linked, sums[:, :, None] - sums[:, None, :], -math.inf)) * entry[:, None, :]

    first = at.lane * at.padded_length
    mixing = tl.where(earlier == later, gamma[:, None, :], reach)
    tl.store(tables.mixing + (first + t[:, :, None]) * plan.chunk + earlier, mixing)
    tl.store(tables.reads + first + t, tl.where(doc == _docs(docs, at, chunk_start - 1), tl.exp(sums), 0.0))
    tl.store(tables.writes + first + t, tl.sum(tl.where(later == plan.chunk - 1, reach, 0.0), 1))


@triton.jit(do_not_specialize=["length"])
def mamba3_tabulate(
    rates: tl.tensor, angles: Strided, docs: tl.tensor, tables: Tables, length: tl.tensor, plan: tl.constexpr
) -> None:
    """Fill one segment of `tables`."""
    at, segment = tiles.segment_of_program(length, plan)
    within = tl.arange(0, plan.block)
    # Phases are counted in revolutions, where dropping the whole ones is exact.
    so_far = tl.zeros((1, plan.turning // 2), tl.float32)
    for step in range(0, tiles.tokens_in_segment(at, segment, plan), plan.block):
        token = segment * plan.segment + step
        _tabulate_decay(rates, docs, tables, at, token, plan)

        doc = _docs(docs, at, token + within)
        linked = (within[None, :] <= within[:, None]) & (doc[None, :] == doc[:, None])
        turned = 0.5 * _angle_tanh(angles, at, token, plan) * _rate(rates, at, DT, token + within)[:, None]
        inherited = tl.where((doc == _docs(docs, at, token - 1))[:, None], so_far, 0.0)
        phase = _fraction(tiles.dot(linked.to(tl.float32), _fraction(turned)) + inherited)
        first = (at.lane * at.padded_length + token) * plan.turning
        turns = tables.turns + first + tiles.grid(plan.block, plan.turning, plan.turning)
        tl.store(turns, _cos_and_sin(phase, plan.exact))
        so_far = _row(phase, plan.block - 1)

    first = (at.lane * tl.cdiv(length, plan.segment) + segment) * plan.turning
    tl.store(tables.segment_turns + first + tiles.grid(1, plan.turning, 0), _cos_and_sin(so_far, plan.exact))


@triton.jit
def _gradients_at_edge(
    states: tl.tensor, d_states: tl.tensor, at: Place, edge: tl.tensor, plan: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What all tokens past a segment's end add to the gradients of its phases and its log decay."""
    first = (at.lane * (tl.cdiv(at.length, plan.segment) + 1) + edge) * plan.width * 2 * plan.half
    turning = first + tiles.grid(plan.width, plan.turning, 2 * plan.half)
    state, d_state = tl.load(states + turning).to(tl.float32), tl.load(d_states + turning).to(tl.float32)
    d_phase = -tl.sum(tiles.cross(state, d_state), 0, keep_dims=True)
    products = state * d_state
    if plan.turning == plan.half:
        fixed = turning + plan.half
        products += tl.load(states + fixed).to(tl.float32) * tl.load(d_states + fixed).to(tl.float32)
    return d_phase, tl.sum(products)


@triton.jit(do_not_specialize=["length"])
def mamba3_rate_gradients(
    rates: tl.tensor,
    angles: Strided,
    docs: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_phases: tl.tensor,
    q_products: tl.tensor,
    k_products: tl.tensor,
    same_token: tl.tensor,
    d_rates: tl.tensor,
    d_angles: Strided,
    length: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Turn the key scans' by-products into the gradients of A·Δ, Δ, the trapezoid and the angles.

    A token's decay and phase step act on all later tokens, so these are sums from the end. Each
    segment starts its sums afresh from the state and its gradient: rounding errors, which do not
    decay as the true terms do, would otherwise pile up along the whole row.
    """
    at, segment = tiles.segment_of_program(length, plan)
    d_phase_later, d_decay_later = _gradients_at_edge(states, d_states, at, segment + 1, plan)
    within, first = tl.arange(0, plan.block), at.lane * at.padded_length
    tokens = tiles.tokens_in_segment(at, segment, plan)
    for step in range(0, tokens, plan.block):
        token = segment * plan.segment + tokens - plan.block - step
        t = token + within
        doc, dt = _docs(docs, at, t), _rate(rates, at, DT, t)
        continues = doc == _docs(docs, at, t - 1)
        reaches_end = continues & (doc == _docs(docs, at, token + plan.block - 1))
        linked = (within[None, :] >= within[:, None]) & (doc[None, :] == doc[:, None]) & continues[:, None]

        k_product, own = tl.load(k_products + first + t), tl.load(same_token + first + t)
        d_decay = tl.sum(tl.where(linked, (tl.load(q_products + first + t) - k_product)[None, :], 0.0), 1)
        d_decay += tl.where(reaches_end, d_decay_later, 0.0)
        d_decay_later = tl.sum(tl.where(within == 0, d_decay, 0.0))

        angle_grid = tiles.grid(plan.block, plan.turning // 2, plan.turning // 2)
        d_phase = tl.load(d_phases + (first + token) * (plan.turning // 2) + angle_grid)
        d_phase = tiles.dot(linked.to(tl.float32), d_phase) + tl.where(
            reaches_end[:, None], d_phase_later, 0.0
        )
        d_phase_later = _row(d_phase, 0)
        tanh = _angle_tanh(angles, at, token, plan)
        pointers, inside = tiles.token_pointers(
            d_angles, at, token, plan.block, plan.turning // 2, plan.angles
        )
        tl.store(pointers, PI * dt[:, None] * (1 - tanh * tanh) * d_phase, inside)

        # The products are gradients of logarithms: `own` of γ_t's, the rest of γ_t + δ_{t+1}'s.
        gamma, entry = _entry_weights(rates, docs, at, t)
        _, entry_before = _entry_weights(rates, docs, at, t - 1)
        before = first + tl.maximum(t - 1, 0)
        d_log_entry_before = tl.load(k_products + before) - tl.load(same_token + before)
        trap = _rate(rates, at, TRAP, t)
        d_log_gamma = own + (k_product - own) * (gamma / tl.maximum(entry, TINY))
        share = tl.sigmoid(-trap) * dt / tl.maximum(entry_before, TINY)
        d_log_delta = tl.where(continues & (t > 0), d_log_entry_before * share, 0.0)

        d_dt = (d_log_gamma + d_log_delta) / tl.maximum(dt, TINY) + PI * tl.sum(tanh * d_phase, 1)
        d_trap = d_log_gamma * tl.sigmoid(-trap) - d_log_delta * tl.sigmoid(trap)
        d_adt = tl.where(_rate(rates, at, ADT, t) > LOWEST_LOG_DECAY, d_decay, 0.0)
        tl.store(d_rates + _rate_offsets(at, ADT, t), d_adt, t < length)
        tl.store(d_rates + _rate_offsets(at, DT, t), d_dt, t < length)
        tl.store(d_rates + _rate_offsets(at, TRAP, t), d_trap, t < length)
