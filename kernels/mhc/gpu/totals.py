"""Sum up to three tables of partial sums down their rows, in one launch and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
MAX_TABLES = 3
# A table has either many rows of few columns, or few rows of more than this.
WIDE_TABLE = 8192


# Triton specialises on the integers in a tuple whatever it is told, so the heights come one by one.
@triton.jit(do_not_specialize=["height_0", "height_1", "height_2"])
def totals_kernel(
    tables: tl.tuple,
    sums: tl.tuple,
    height_0: tl.tensor,
    height_1: tl.tensor,
    height_2: tl.tensor,
    WIDTHS: tl.constexpr,
    BLOCKS_C: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    heights = height_0, height_1, height_2
    block = tl.program_id(0)
    for t in tl.static_range(len(tables)):
        blocks = (WIDTHS[t] + BLOCKS_C[t] - 1) // BLOCKS_C[t]
        if (block >= 0) & (block < blocks):
            _sum_columns(tables[t], sums[t], block, heights[t], WIDTHS[t], TILE // BLOCKS_C[t], BLOCKS_C[t])
        block -= blocks


@triton.jit
def _sum_columns(
    table: tl.tensor,
    sums: tl.tensor,
    block: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    column = block * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    running = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for first in range(0, height, BLOCK_R):
        rows = (first + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
        running += tl.load(table + rows * WIDTH + column, (rows < height) & (column < WIDTH), other=0.0)
    tl.store(sums + column, tl.sum(running, 0, keep_dims=True), column < WIDTH)


def totals(*tables: Tensor) -> list[Tensor]:
    widths = tuple(table.shape[1] for table in tables)
    blocks_c = tuple(256 if width > WIDE_TABLE else 8 for width in widths)
    heights = [len(table) for table in tables] + [0] * (MAX_TABLES - len(tables))
    sums = [table.new_empty(table.shape[1]) for table in tables]
    programs = sum(map(triton.cdiv, widths, blocks_c))
    totals_kernel[(programs,)](tables, tuple(sums), *heights, widths, blocks_c, TILE)
    return sums
