"""In Triton, the two matrix products that have the activation, or its slope, as their epilogue."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 128
STEP_BYTES = 64  # of the summed axis, in each step of a tile's product


def fused_product(left: Tensor, weight: Tensor, h: Tensor | None, out: Tensor) -> None:
    """All the tensors are contiguous."""
    (tokens, width), hidden = left.shape, out.shape[1]
    if not tokens:
        return
    programs = triton.cdiv(tokens, TILE) * triton.cdiv(hidden, TILE)
    step = STEP_BYTES // left.element_size()
    relu2_product[(programs,)](
        left, weight, h, out, tokens, width, hidden, TILE, step, num_warps=8, num_stages=3
    )


@triton.jit
def _places(
    row: tl.tensor, column: tl.tensor, height: tl.tensor,
    LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """A block's offsets in a matrix [height, LENGTH], and which of them are inside it."""
    down, across = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    inside = down < height
    if LENGTH % COLUMNS:
        inside &= across < LENGTH
    return down.to(tl.int64) * LENGTH + across, inside


@triton.jit
def _load(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, height: tl.tensor,
    LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    offsets, inside = _places(row, column, height, LENGTH, ROWS, COLUMNS)
    return tl.load(matrix + offsets, inside, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def relu2_product(
    left: tl.tensor, weight: tl.tensor, h: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring tiles share their tokens, which are then read once. The weight stays in the L2 cache.
    ACROSS: tl.constexpr = (HIDDEN + TILE - 1) // TILE
    row, column = tl.program_id(0) // ACROSS * TILE, tl.program_id(0) % ACROSS * TILE
    if h is not None:
        squares = _load(h, row, column, tokens, HIDDEN, TILE, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, WIDTH, STEP):
        block = _load(left, row, start, tokens, WIDTH, TILE, STEP)
        if h is None:
            weights = _load(weight, column, start, HIDDEN, WIDTH, TILE, STEP).trans()
        else:
            weights = _load(weight, start, column, WIDTH, HIDDEN, STEP, TILE)
        total = tl.dot(block, weights, total, input_precision="ieee")

    if h is None:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
        total *= total
    else:
        total *= 2 * tl.sqrt(squares.to(tl.float32))
    offsets, inside = _places(row, column, tokens, HIDDEN, TILE, TILE)
    tl.store(out + offsets, total, inside)
