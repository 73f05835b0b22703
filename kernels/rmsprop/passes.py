"""The two kernels. The first reads the whole gradient, and the second only the rows that are not zero."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def row_norms(
    grad: tl.tensor, norms: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    squares = tl.zeros((ROWS, STEP), tl.float32)
    for start in range(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        values = tl.load(grad + row[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH), 0.0)
        squares += values * values
    tl.store(norms + row, tl.sqrt(tl.sum(squares, 1)), row < rows)


@triton.jit(do_not_specialize=["rows"])
def descend(
    weight: tl.tensor, grad: tl.tensor, norms: tl.tensor, variances: tl.tensor,
    lr: tl.tensor, correction: tl.tensor, grad_scale: tl.tensor, found_inf: tl.tensor,
    beta: tl.tensor, eps: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(found_inf) != 0:
        return
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    scale = tl.load(grad_scale)
    norm = tl.load(norms + row, live, 0.0) / scale
    variance = beta * tl.load(variances + row, live, 0.0) + (1 - beta) * (norm * norm / WIDTH)
    tl.debug_barrier()  # several warps read each variance, and all must do so before one writes it
    tl.store(variances + row, variance, live)
    rate = tl.load(lr) / scale / (tl.sqrt(variance / tl.load(correction)) + eps)
    for start in range(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        at, touched = row[:, None] * WIDTH + column, (norm > 0)[:, None] & (column < WIDTH)
        step = rate[:, None] * tl.load(grad + at, touched, 0.0)
        tl.store(weight + at, tl.load(weight + at, touched, 0.0) - step, touched)
