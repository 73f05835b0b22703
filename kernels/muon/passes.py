"""The kernels before and after the iteration, which read and write the parameters in place.

A skipped step does the same work, and writes back what it read.
"""

import triton
import triton.language as tl

from hydralm.kernels.muon import reference
from hydralm.kernels.muon.table import (
    BLOCK,
    FIELDS,
    GRAD,
    MOMENTUM,
    STACK,
    STRIDE,
    VARIANCE,
    VARIANCE_STRIDE,
    WEIGHT,
    job,
    padded_sizes,
    sizes,
    start,
)

UPDATE_RMS = tl.constexpr(reference.UPDATE_RMS)
VARIANCE_FLOOR = tl.constexpr(reference.VARIANCE_FLOOR)
SQUARES_FLOOR = tl.constexpr(reference.SQUARES_FLOOR)


@triton.jit
def _span(block: tl.tensor) -> tl.tensor:
    return block * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _block_of(
    entry: tl.tensor, FIELD: tl.constexpr, down: tl.tensor, across: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and a mask. Rows start and end at multiples of VECTOR elements, which the rounding shows."""
    rows, columns = sizes(entry)
    base = tl.multiple_of(tl.load(entry + FIELD).to(tl.pointer_type(tl.float32)), 4 * VECTOR)
    stride = tl.load(entry + STRIDE) // VECTOR * VECTOR
    row, column = _span(down)[:, None], _span(across)[None, :]
    return base + row * stride + column, (row < rows) & (column < columns // VECTOR * VECTOR)


@triton.jit
def _variance_of(entry: tl.tensor, down: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows, _ = sizes(entry)
    base = tl.load(entry + VARIANCE).to(tl.pointer_type(tl.float32))
    return base + _span(down) * tl.load(entry + VARIANCE_STRIDE), _span(down) < rows


@triton.jit
def _stacked(stack: tl.tensor, entry: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Pointers to a block of the copy, counted along its own short and long sides."""
    _, long = padded_sizes(entry)
    return stack + start(entry + STACK) + _span(down)[:, None].to(tl.int64) * long + _span(across)[None, :]


@triton.jit
def _load_stacked(stack: tl.tensor, entry: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    """A block of the copy, turned as the parameter is."""
    rows, columns = sizes(entry)
    tall = rows > columns
    block = tl.load(_stacked(stack, entry, tl.where(tall, across, down), tl.where(tall, down, across)))
    if tall:
        block = tl.trans(block)
    return block.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["momentum", "grad_scale", "found_inf"])
def nesterov(
    table: tl.tensor,
    jobs: tl.tensor,
    stack: tl.tensor,
    squares: tl.tensor,
    momentum: tl.tensor,
    grad_scale: tl.tensor,
    found_inf: tl.tensor,
    VECTOR: tl.constexpr,
) -> None:
    """Advance a block's momentum, and write its blend with the gradient and that blend's sum of squares."""
    matrix, down, across = job(jobs)
    entry = table + matrix * FIELDS
    rows, columns = sizes(entry)
    healthy, beta, unscale = tl.load(found_inf) == 0, tl.load(momentum), 1 / tl.load(grad_scale)
    grads, inside = _block_of(entry, GRAD, down, across, VECTOR)
    momenta, _ = _block_of(entry, MOMENTUM, down, across, VECTOR)
    grad, old = tl.load(grads, inside, 0.0), tl.load(momenta, inside, 0.0)

    grad = tl.where(healthy, grad * unscale, 0.0)
    new = tl.where(healthy, old + (1 - beta) * (grad - old), old)
    tl.store(momenta, new, inside)
    blend = grad + beta * (new - grad)
    rounded = blend.to(stack.dtype.element_ty)
    if rows > columns:
        tl.store(_stacked(stack, entry, across, down), tl.trans(rounded))
    else:
        tl.store(_stacked(stack, entry, down, across), rounded)
    tl.store(squares + tl.program_id(0), tl.sum(tl.sum(blend * blend, 1), 0))


@triton.jit
def sum_segments(values: tl.tensor, bounds: tl.tensor, sums: tl.tensor, STEP: tl.constexpr) -> None:
    """In a fixed order, unlike atomic additions, so that replicas and resumed runs get the same bits."""
    segment = tl.program_id(0)
    end = tl.load(bounds + segment + 1)
    total = tl.zeros((STEP,), tl.float32)
    for first in range(tl.load(bounds + segment), end, STEP):
        index = first + tl.arange(0, STEP)
        total += tl.load(values + index, index < end, 0.0)
    tl.store(sums + segment, tl.sum(total, 0))


@triton.jit(do_not_specialize_on_alignment=["found_inf"])
def advance_variance(
    table: tl.tensor,
    jobs: tl.tensor,
    stack: tl.tensor,
    bounds: tl.tensor,
    squares: tl.tensor,
    forgetting: tl.tensor,
    found_inf: tl.tensor,
) -> None:
    """For a strip of rows. Each matrix has two segments of `squares`: before the division, and after it."""
    matrix, down, _ = job(jobs)
    entry = table + matrix * FIELDS
    columns = sizes(entry)[1]
    variances, inside = _variance_of(entry, down)
    old = tl.load(variances, inside, 0.0)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for across in range(tl.cdiv(columns, BLOCK)):
        block = _load_stacked(stack, entry, down, across)
        total += block * block
    mean = tl.sum(total, 1) / columns

    new = tl.where(tl.load(found_inf) == 0, old + forgetting * (mean - old), old)
    tl.debug_barrier()  # several warps read each variance, and all must do so before one writes it
    tl.store(variances, new, inside)
    divided = mean / tl.maximum(new, VARIANCE_FLOOR)
    tl.store(squares + tl.load(bounds + 2 * matrix) + down, tl.sum(mean, 0))
    tl.store(squares + tl.load(bounds + 2 * matrix + 1) + down, tl.sum(divided, 0))


@triton.jit(do_not_specialize_on_alignment=["lr", "decay_scale", "found_inf"])
def descend(
    table: tl.tensor,
    jobs: tl.tensor,
    stack: tl.tensor,
    sums: tl.tensor | None,
    weight_decays: tl.tensor,
    lr: tl.tensor,
    decay_scale: tl.tensor,
    found_inf: tl.tensor,
    CAUTIOUS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Decay a block of weights and subtract its step. NorMuon gives the `sums` of its segments."""
    matrix, down, across = job(jobs)
    entry = table + matrix * FIELDS
    rows, columns = sizes(entry)
    healthy, rate = tl.load(found_inf) == 0, tl.load(lr)
    kept = 1 - rate * tl.load(weight_decays + matrix) * tl.load(decay_scale)
    weights, inside = _block_of(entry, WEIGHT, down, across, VECTOR)
    weight = tl.load(weights, inside, 0.0)
    scale = UPDATE_RMS * tl.sqrt(tl.maximum(rows, columns).to(tl.float32))
    if sums is not None:
        variances, row_inside = _variance_of(entry, down)
        variance = tl.maximum(tl.load(variances, row_inside, 0.0), VARIANCE_FLOOR)
        before, after = tl.load(sums + 2 * matrix), tl.load(sums + 2 * matrix + 1)
        scale = (scale * tl.sqrt(before / tl.maximum(after, SQUARES_FLOOR)) * tl.rsqrt(variance))[:, None]

    step = _load_stacked(stack, entry, down, across) * scale
    decayed = kept * weight
    if CAUTIOUS:
        decayed = tl.where(step * weight >= 0, decayed, weight)
    tl.store(weights, tl.where(healthy, decayed - rate * step, weight), inside)
