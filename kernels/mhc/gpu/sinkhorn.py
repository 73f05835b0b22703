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
def _normalize(matrix: tl.tensor, eps: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    divisor = tl.sum(matrix, AXIS, keep_dims=True) + eps
    # These kernels are one long chain of such steps, and a division takes several times the instructions.
    root = tl.rsqrt(divisor)
    return matrix * (root * root), divisor


@triton.jit
def sinkhorn(logits: tl.tensor, eps: tl.tensor, N: tl.constexpr, ITERATIONS: tl.constexpr) -> tl.tensor:
    matrix = _normalize(_start(logits, eps, N)[1], eps, 1)[0]
    for _ in range(ITERATIONS - 1):
        matrix = _normalize(_normalize(matrix, eps, 2)[0], eps, 1)[0]
    return matrix


@triton.jit
def sinkhorn_gradient(
    logits: tl.tensor, d_matrix: tl.tensor, eps: tl.tensor, N: tl.constexpr, ITERATIONS: tl.constexpr
) -> tl.tensor:
    """Runs the steps again, then undoes them one by one, so that only their divisors are kept."""
    softmax, first = _start(logits, eps, N)
    matrix = first
    divisors: tl.tuple = ()
    for step in tl.static_range(2 * ITERATIONS - 1):
        matrix, divisor = _normalize(matrix, eps, 1 + step % 2)
        divisors += (divisor,)
    # The gradient of the matrix's logarithm passes through a step without a division.
    d_log = d_matrix * matrix
    for step in tl.static_range(2 * ITERATIONS - 2, -1, -1):
        d_log -= matrix * tl.sum(d_log, 1 + step % 2, keep_dims=True)
        matrix *= divisors[step]
    d_log *= softmax / tl.where(first > 0, first, 1.0)
    return d_log - softmax * tl.sum(d_log, 2, keep_dims=True)
