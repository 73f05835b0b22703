"""One token in one kernel, for decoding: a program reads a head's state once and writes it once."""

import math

import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mamba3 import operands
from hydralm.kernels.mamba3.operands import Mamba3Inputs, Mamba3State, Mamba3Weights

PI = tl.constexpr(math.pi)
NORM_EPS = tl.constexpr(operands.NORM_EPS)


@triton.jit
def _load(base: tl.tensor, row: tl.tensor, index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(base + row * size + index, index < size, 0.0).to(tl.float32)


@triton.jit
def _scaled(x: tl.tensor, gain: tl.tensor, row: tl.tensor, p: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if gain is not None:
        x *= _load(gain, row, p, P)
    return x


@triton.jit
def _biased(
    keys: tl.tensor, row: tl.tensor, bias: tl.tensor, bias_row: tl.tensor, n: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    return _load(keys, row, n, N) + _load(bias, bias_row, n, N)


@triton.jit
def mamba3_step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, adt: tl.tensor, dt: tl.tensor, trap: tl.tensor,
    angles: tl.tensor, z: tl.tensor,
    q_bias: tl.tensor, k_bias: tl.tensor, skip: tl.tensor, v_up: tl.tensor, z_up: tl.tensor,
    down: tl.tensor, norm: tl.tensor,
    old_phase: tl.tensor, old_h: tl.tensor, old_k: tl.tensor, old_v: tl.tensor,
    y: tl.tensor, new_phase: tl.tensor, new_h: tl.tensor, new_k: tl.tensor,
    R: tl.constexpr, G: tl.constexpr, N: tl.constexpr, H: tl.constexpr, P: tl.constexpr, S: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_P: tl.constexpr, SHARED_ANGLES: tl.constexpr, ADJACENT: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    batch, head = lane // H, lane % H
    n, p = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P)
    if ADJACENT:
        angle, leads, partner = n // 2, n % 2 == 0, n ^ 1
    else:
        angle, leads, partner = n % (N // 2), n < N // 2, (n + N // 2) % N

    step_size, logit = tl.load(dt + lane).to(tl.float32), tl.load(trap + lane).to(tl.float32)
    alpha = tl.exp(tl.load(adt + lane).to(tl.float32))
    gamma, delta = step_size * tl.sigmoid(logit), step_size * tl.sigmoid(-logit)
    tanh = 2 * tl.sigmoid(2 * _load(angles, batch if SHARED_ANGLES else lane, angle, S)) - 1
    phase = _load(old_phase, lane, angle, S) + PI * tanh * step_size
    phase -= 2 * PI * tl.floor(phase / (2 * PI))
    tl.store(new_phase + lane * S + angle, phase, leads & (angle < S) & (n < N))
    cos = tl.where(n < N, tl.cos(phase), 0.0)
    sin = tl.where(n < N, tl.where(leads, -tl.sin(phase), tl.sin(phase)), 0.0)

    cells, inside = (lane * P + p[:, None]) * N + n[None, :], (p[:, None] < P) & (n[None, :] < N)
    h = alpha * tl.load(old_h + cells, inside, 0.0).to(tl.float32)
    value, old_value = _load(v, lane, p, P), _load(old_v, lane, p, P)
    for r in tl.static_range(R):
        own, shared = head * R + r, (batch * R + r) * G + head // (H // G)
        key = _biased(k, shared, k_bias, own, n, N) * cos + _biased(k, shared, k_bias, own, partner, N) * sin
        kept = (batch * R + r) * H + head
        h += _scaled(alpha * delta * old_value, v_up, own, p, P)[:, None] * _load(old_k, kept, n, N)[None, :]
        h += _scaled(gamma * value, v_up, own, p, P)[:, None] * key[None, :]
        tl.store(new_k + kept * N + n, key, n < N)
    tl.store(new_h + cells, h, inside)

    total = tl.zeros((BLOCK_P,), tl.float32)
    for r in tl.static_range(R):
        own, shared = head * R + r, (batch * R + r) * G + head // (H // G)
        query = (
            _biased(q, shared, q_bias, own, n, N) * cos + _biased(q, shared, q_bias, own, partner, N) * sin
        )
        o = tl.sum(h * query[None, :], 1)
        if skip is not None:
            o += tl.load(skip + head).to(tl.float32) * _scaled(value, v_up, own, p, P)
        if norm is not None:
            o *= tl.rsqrt(tl.sum(o * o) / P + NORM_EPS) * _load(norm, head, p, P)
        if z is not None:
            gate = _scaled(_load(z, lane, p, P), z_up, own, p, P)
            o *= gate * tl.sigmoid(gate)
        total += _scaled(o, down, own, p, P)
    tl.store(y + lane * P + p, total, p < P)


def launch_step(
    x: Mamba3Inputs, weights: Mamba3Weights, pairing: str, state: Mamba3State, outputs: list[Tensor]
) -> None:
    """Fill `outputs`: y, and the new state's phase, h and k."""
    (B, _, R, G, N), (H, P), S = x.q.shape, x.v.shape[2:], x.angles.shape[3]
    tensors = (None if tensor is None else tensor.contiguous() for tensor in (*x, *weights, *state))
    blocks = triton.next_power_of_2(N), triton.next_power_of_2(P)
    mamba3_step[(B * H,)](
        *tensors, *outputs, R, G, N, H, P, S, *blocks, x.angles.shape[2] == 1, pairing == "adjacent"
    )
