"""Triton kernels between the layer's input projection and the scans' operands.

A program takes BLOCK tokens, and one task: a row of k or q, or after those the rates and the angles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mamba3.projection import Layout


@triton.jit
def _rates(raw: tl.tensor, dt_bias: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr) -> Any:
    """Δ, its slope, −A before its floor, and that one's slope."""
    x = tl.load(raw, mask, 0).to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(x))
    dt = tl.maximum(x, 0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    a = tl.load(raw + HEADS, mask, 0).to(tl.float32)
    below = 1 / (1 - tl.minimum(a, 0))
    return dt, tl.where(x < 0, small, 1) / (1 + small), tl.where(a >= 0, 1 + a, below), below * below


@triton.jit(do_not_specialize=["tokens", "length"])
def mamba3_make_operands(
    projected: tl.tensor, k_norm: tl.tensor, q_norm: tl.tensor, dt_bias: tl.tensor,
    keys: tl.tensor, rates: tl.tensor, angles: tl.tensor,
    tokens: int, length: int, min_decay_rate: float, eps: float,
    COLUMNS: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, ANGLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    TASKS: tl.constexpr = 2 * ROWS + 1
    task = tl.program_id(0) % TASKS
    token = (tl.program_id(0) // TASKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    present = token < tokens
    projected += token * COLUMNS + FIRST + task * N
    if task < 2 * ROWS:
        column = tl.arange(0, N)[None, :]
        x = tl.load(projected + column, present, 0).to(tl.float32)
        weight = tl.where(task < ROWS, tl.load(k_norm + column), tl.load(q_norm + column))
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps)
        tl.store(keys + (token * 2 * ROWS + task) * N + column, x * weight, present)
    else:
        head, angle = tl.arange(0, PADDED_HEADS)[None, :], tl.arange(0, ANGLES)[None, :]
        mask = present & (head < HEADS)
        trap = tl.load(projected + 2 * HEADS + head, mask)
        copied = tl.load(projected + 3 * HEADS + angle, present)
        dt, _, rate, _ = _rates(projected + head, tl.load(dt_bias + head, head < HEADS, 0), mask, HEADS)
        to = rates + (token // length * HEADS + head) * 3 * length + token % length
        tl.store(to, -tl.maximum(rate, min_decay_rate, tl.PropagateNan.ALL) * dt, mask)
        tl.store(to + length, dt, mask)
        tl.store(to + 2 * length, trap, mask)
        tl.store(angles + token * ANGLES + angle, copied, present)


@triton.jit(do_not_specialize=["tokens", "length"])
def mamba3_projection_gradient(
    projected: tl.tensor, k_norm: tl.tensor, q_norm: tl.tensor, dt_bias: tl.tensor,
    d_k: tl.tensor, d_q: tl.tensor, d_rates: tl.tensor, d_angles: tl.tensor,
    d_projected: tl.tensor, sums: tl.tensor,
    tokens: int, length: int, min_decay_rate: float, eps: float,
    COLUMNS: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, ANGLES: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """All columns but z's and v's. `sums` gets each block's share for the norms and `dt_bias`."""
    TASKS: tl.constexpr = 2 * ROWS + 1
    task, block = tl.program_id(0) % TASKS, (tl.program_id(0) // TASKS).to(tl.int64)
    token = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    present = token < tokens
    projected += token * COLUMNS + FIRST + task * N
    d_projected += token * COLUMNS + FIRST + task * N
    sums += block * (2 * ROWS * N + HEADS) + task * N
    if task < 2 * ROWS:
        column = tl.arange(0, N)[None, :]
        x = tl.load(projected + column, present, 0).to(tl.float32)
        if task >= ROWS:
            d_k, k_norm = d_q, q_norm
        d_x = tl.load(d_k + (token * ROWS + task % ROWS) * N + column, present, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps)
        x *= scale
        tl.store(sums + column, tl.sum(d_x * x, 0, keep_dims=True))
        d_x *= tl.load(k_norm + column)
        tl.store(d_projected + column, (d_x - x * tl.sum(d_x * x, 1, keep_dims=True) / N) * scale, present)
    else:
        head, angle = tl.arange(0, PADDED_HEADS)[None, :], tl.arange(0, ANGLES)[None, :]
        mask = present & (head < HEADS)
        d_shared = tl.zeros((BLOCK, ANGLES), tl.float32)
        for other in tl.range(HEADS, loop_unroll_factor=8):
            d_shared += tl.load(d_angles + (token * HEADS + other) * ANGLES + angle, present, 0)
        first_rate = d_rates + (token // length * HEADS + head) * 3 * length + token % length
        d_adt, d_dt = tl.load(first_rate, mask, 0), tl.load(first_rate + length, mask, 0)
        d_trap = tl.load(first_rate + 2 * length, mask, 0)
        bias = tl.load(dt_bias + head, head < HEADS, 0)
        dt, dt_slope, rate, rate_slope = _rates(projected + head, bias, mask, HEADS)
        d_dt = (d_dt - d_adt * tl.maximum(rate, min_decay_rate)) * dt_slope
        tl.store(sums + head, tl.sum(d_dt, 0, keep_dims=True), head < HEADS)
        tl.store(d_projected + head, d_dt, mask)
        tl.store(
            d_projected + HEADS + head, tl.where(rate >= min_decay_rate, -d_adt * dt * rate_slope, 0), mask
        )
        tl.store(d_projected + 2 * HEADS + head, d_trap, mask)
        tl.store(d_projected + 3 * HEADS + angle, d_shared, present)
        for first in tl.static_range(3 * HEADS + ANGLES, COLUMNS - FIRST - 2 * ROWS * N, ANGLES):
            tl.store(
                d_projected + first + angle, 0, present & (first + angle < COLUMNS - FIRST - 2 * ROWS * N)
            )


def _block(layout: Layout) -> int:
    """With many heads, the sum of their angles' gradients is the longest task, so it gets fewer tokens."""
    return 16 if layout.heads > 16 else 32


def empty_sums(projected: Tensor, layout: Layout) -> Tensor:
    blocks = triton.cdiv(projected.shape[0] * projected.shape[1], _block(layout))
    return projected.new_empty(blocks, 2 * layout.key_width + layout.heads, dtype=torch.float32)


def launch(kernel: Any, layout: Layout, projected: Tensor, *tensors: Tensor) -> None:
    batch, length, columns = projected.shape
    rows, block = layout.rank * layout.groups, _block(layout)
    kernel[(triton.cdiv(batch * length, block) * (2 * rows + 1),)](
        *(x.contiguous() for x in (projected, *tensors)),
        batch * length, length, layout.min_decay_rate, layout.eps,
        columns, 2 * layout.heads * layout.head_dim, rows, layout.state_size,
        layout.heads, triton.next_power_of_2(layout.heads), layout.angles, block,
    )  # fmt: skip
