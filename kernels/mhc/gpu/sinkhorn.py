"""Sinkhorn and its gradient on a register tile [matrices, BLOCK_N, BLOCK_N].

Rows and columns past N form a block of their own, which zeros keep apart from the real one.
"""

import triton
import triton.language as tl


@triton.jit
def _start(logits: tl.tensor, eps: tl.tensor, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    real = tl.arange(0, logits.shape[2]) < N
    same_block = real[None, :, None] == real[None, None, :]
    logits = tl.where(same_block, logits, -float("inf"))
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    softmax = powers * (1 / tl.sum(powers, 2, keep_dims=True))
    return softmax, tl.where(same_block, softmax + eps, 0.0)


@triton.jit
def _normalize(matrix: tl.tensor, eps: tl.tensor, ITERATIONS: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """Columns first and last, rows in between. Also returns each step's divisors."""
    divisors = ()
    for step in tl.static_range(2 * ITERATIONS - 1):
        divisor = tl.sum(matrix, 1 + step % 2, keep_dims=True) + eps
        matrix *= 1 / divisor
        divisors += (divisor,)
    return matrix, divisors


@triton.jit
def sinkhorn(logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, ITERATIONS: tl.constexpr) -> tl.tensor:
    return _normalize(_start(logits, eps, N)[1], eps, ITERATIONS)[0]


@triton.jit
def sinkhorn_gradient(
    logits: tl.tensor, d_matrix: tl.tensor, eps: tl.tensor, N: tl.constexpr, ITERATIONS: tl.constexpr
) -> tl.tensor:
    """Runs the steps again, then undoes them one by one, so that only their divisors are kept."""
    softmax, first = _start(logits, eps, N)
    matrix, divisors = _normalize(first, eps, ITERATIONS)
    # The gradient of the matrix's logarithm passes through a step without a division.
    d_log = d_matrix * matrix
    for step in tl.static_range(2 * ITERATIONS - 2, -1, -1):
        d_log -= matrix * tl.sum(d_log, 1 + step % 2, keep_dims=True)
        matrix *= divisors[step]
    d_log *= softmax / tl.where(first > 0, first, 1.0)
    return d_log - softmax * tl.sum(d_log, 2, keep_dims=True)
