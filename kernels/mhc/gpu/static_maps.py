"""The weights of static streams: row 0 of Sinkhorn(log_alpha), repeated for every token.

Repeating them costs a few bytes a token, and lets both kinds of streams share the other kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mhc.gpu.rows import load_wide
from hydralm.kernels.mhc.gpu.sinkhorn import sinkhorn, sinkhorn_gradient
from hydralm.kernels.mhc.operands import EPS

BLOCK_T = 256


@triton.jit
def _matrix_indices(N: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    i, j = tl.arange(0, BLOCK_N)[None, :, None], tl.arange(0, BLOCK_N)[None, None, :]
    return i * N + j, (i < N) & (j < N), i == 0


@triton.jit
def _weight_indices(
    tokens: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    stream = tl.arange(0, BLOCK_N)[None, None, :]
    return token * N + stream, (token < tokens) & (stream < N)


@triton.jit(do_not_specialize=["tokens"])
def static_maps_forward_kernel(
    log_alpha: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    ITERATIONS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    entry, real, first_row = _matrix_indices(N, BLOCK_N)
    offsets, live = _weight_indices(tokens, N, BLOCK_N, BLOCK_T)
    matrix = sinkhorn(load_wide(log_alpha + entry, real), eps, N, ITERATIONS)
    tl.store(weights + offsets, tl.sum(tl.where(first_row, matrix, 0.0), 1, keep_dims=True), live)


@triton.jit(do_not_specialize=["tokens"])
def static_maps_backward_kernel(
    log_alpha: tl.tensor,
    d_pre: tl.tensor,
    d_post: tl.tensor,
    d_log_alpha: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    ITERATIONS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    entry, real, first_row = _matrix_indices(N, BLOCK_N)
    offsets, live = _weight_indices(tokens, N, BLOCK_N, BLOCK_T)
    logits = load_wide(log_alpha + entry, real)
    d_row = tl.sum(load_wide(d_pre + offsets, live) + load_wide(d_post + offsets, live), 0, keep_dims=True)
    d_logits = sinkhorn_gradient(logits, tl.where(first_row, d_row, 0.0), eps, N, ITERATIONS)
    tl.store(d_log_alpha + tl.program_id(0) * N * N + entry, d_logits, real)


def static_maps_forward(log_alpha: Tensor, batch: int, length: int, iterations: int) -> Tensor:
    n, tokens = len(log_alpha), batch * length
    weights = log_alpha.new_empty(batch, length, n, dtype=torch.float32)
    static_maps_forward_kernel[(triton.cdiv(tokens, BLOCK_T),)](
        log_alpha, weights, tokens, EPS, n, iterations, triton.next_power_of_2(n), BLOCK_T, num_warps=1
    )
    return weights


def static_maps_backward(d_pre: Tensor, d_post: Tensor, log_alpha: Tensor, iterations: int) -> Tensor:
    """Partial sums of log_alpha's gradient."""
    batch, length, n = d_pre.shape
    partials = d_pre.new_empty(triton.cdiv(batch * length, BLOCK_T), n * n)
    static_maps_backward_kernel[(len(partials),)](
        log_alpha,
        d_pre,
        d_post,
        partials,
        batch * length,
        EPS,
        n,
        iterations,
        triton.next_power_of_2(n),
        BLOCK_T,
        num_warps=1,
    )
    return partials
