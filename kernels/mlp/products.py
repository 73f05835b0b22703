"""The two matrix products that have the activation, or its slope, as their epilogue."""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hydralm.kernels.hardware import gpu_of

# A pointer to a contiguous matrix, or its TMA descriptor. Triton rejects unions as annotations.
Matrix: TypeAlias = tl.core.base_value


class Tiles(NamedTuple):
    rows: int
    columns: int
    step_bytes: int  # of the summed axis, in each step of a tile's product
    warps: int
    stages: int
    resident: int = 0  # persistent programs per multiprocessor, or 0 for one program per tile
    halves: bool = False  # store a tile in two parts, which needs less shared memory
    preload: bool = True  # read h into registers before the product, and not by TMA after it


HOPPER_FORWARD = Tiles(128, 256, 128, warps=8, stages=4, resident=1, halves=True)
HOPPER_BACKWARD = Tiles(128, 128, 128, warps=4, stages=3, preload=False)
PLAIN = Tiles(128, 128, 64, warps=8, stages=3)


def fused_product(left: Tensor, weight: Tensor, h: Tensor | None, out: Tensor) -> None:
    """Fill `out` with relu(left @ weight.T)² or, given h, with (left @ weight) · 2√h. All are contiguous."""
    if not len(left):
        return
    aligned = all(x.data_ptr() % 16 == 0 for x in (left, weight, h, out) if x is not None)
    tma = aligned and left.dtype == torch.bfloat16 and gpu_of(left.device).capability == (9, 0)
    tiles = (HOPPER_FORWARD if h is None else HOPPER_BACKWARD) if tma else PLAIN
    launch(left, weight, h, out, tiles, tma)


def launch(left: Tensor, weight: Tensor, h: Tensor | None, out: Tensor, tiles: Tiles, tma: bool) -> None:
    (tokens, width), hidden = left.shape, out.shape[1]
    rows, columns, step = tiles.rows, tiles.columns, tiles.step_bytes // left.element_size()
    matrices: list[Any] = [left, weight, h, out]
    if tma:
        describe = TensorDescriptor.from_tensor
        matrices = [
            describe(left, [rows, step]),
            describe(weight, [columns, step] if h is None else [step, columns]),
            h if h is None or tiles.preload else describe(h, [rows, columns]),
            describe(out, [rows, columns // 2 if tiles.halves else columns]),
        ]
    programs = triton.cdiv(tokens, rows) * triton.cdiv(hidden, columns)
    if tiles.resident:
        programs = min(programs, tiles.resident * gpu_of(left.device).multiprocessors)
    relu2_product[(programs,)](
        *matrices, tokens, width, hidden, rows, columns, step, tiles.resident > 0, tiles.halves,
        tiles.preload, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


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
    matrix: Matrix, row: tl.tensor, column: tl.tensor, height: tl.tensor,
    LENGTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        offsets, inside = _places(row, column, height, LENGTH, ROWS, COLUMNS)
        return tl.load(matrix + offsets, inside, 0.0)


@triton.jit
def _tile(
    index: tl.tensor, left: Matrix, weight: Matrix, h: Matrix, out: Matrix, tokens: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    HALVES: tl.constexpr, PRELOAD: tl.constexpr,
) -> None:  # fmt: skip
    # Neighbouring tiles share their tokens, which are then read once. The weight stays in the L2 cache.
    ACROSS: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    row, column = index // ACROSS * ROWS, index % ACROSS * COLUMNS
    if h is not None and PRELOAD:
        squares = _load(h, row, column, tokens, HIDDEN, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, STEP):
        block = _load(left, row, start, tokens, WIDTH, ROWS, STEP)
        if h is None:
            weights = _load(weight, column, start, HIDDEN, WIDTH, COLUMNS, STEP).trans()
        else:
            weights = _load(weight, start, column, WIDTH, HIDDEN, STEP, COLUMNS)
        total = tl.dot(block, weights, total, input_precision="ieee")

    if h is None:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
        total *= total
    else:
        if not PRELOAD:
            squares = _load(h, row, column, tokens, HIDDEN, ROWS, COLUMNS)
        total *= 2 * tl.sqrt(squares.to(tl.float32))

    if not isinstance(out, tl.tensor_descriptor):
        offsets, inside = _places(row, column, tokens, HIDDEN, ROWS, COLUMNS)
        tl.store(out + offsets, total, inside)
    elif HALVES:
        first, second = total.to(out.dtype).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        out.store([row, column], first)
        out.store([row, column + COLUMNS // 2], second)
    else:
        out.store([row, column], total.to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def relu2_product(
    left: Matrix, weight: Matrix, h: Matrix, out: Matrix, tokens: tl.tensor,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    PERSISTENT: tl.constexpr, HALVES: tl.constexpr, PRELOAD: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0)
    if PERSISTENT:
        # Flattening lets a tile's first loads run during the epilogue of the one before.
        tiles = tl.cdiv(tokens, ROWS) * tl.cdiv(HIDDEN, COLUMNS)
        for index in tl.range(first, tiles, tl.num_programs(0), flatten=True):
            _tile(index, left, weight, h, out, tokens, WIDTH, HIDDEN, ROWS, COLUMNS, STEP, HALVES, PRELOAD)
    else:
        _tile(first, left, weight, h, out, tokens, WIDTH, HIDDEN, ROWS, COLUMNS, STEP, HALVES, PRELOAD)
