"""Sum several tables of partial sums down their rows, in one launch and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
# A table has either few rows of many columns, or many rows of few.
WIDE_TABLE = 8192


@triton.jit
def _sum_table(
    table: tl.tensor,
    total: tl.tensor,
    block: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    column = block * BLOCK_C + tl.arange(0, BLOCK_C)
    sums = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for first in range(0, height, BLOCK_R):
        rows = (first + tl.arange(0, BLOCK_R)[:, None]).to(tl.int64)
        sums += tl.load(
            table + rows * WIDTH + column[None, :], (rows < height) & (column[None, :] < WIDTH), other=0.0
        )
    tl.store(total + column, tl.sum(sums, 0), column < WIDTH)


@triton.jit
def totals_kernel(
    tables: tl.tuple,
    totals: tl.tuple,
    heights: tl.tuple,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    for t in tl.static_range(len(tables)):
        blocks = (WIDTHS[t] + BLOCKS[t] - 1) // BLOCKS[t]
        if (block >= 0) & (block < blocks):
            _sum_table(
                tables[t], totals[t], block, heights[t] // 2 - 1, WIDTHS[t], BLOCKS[t], TILE // BLOCKS[t]
            )
        block -= blocks


def totals(*tables: Tensor) -> list[Tensor]:
    widths = tuple(table.shape[1] for table in tables)
    blocks = tuple(256 if width > WIDE_TABLE else 8 for width in widths)
    sums = [table.new_empty(width) for table, width in zip(tables, widths, strict=True)]
    heights = tuple(2 * len(table) + 3 for table in tables)
    totals_kernel[(sum(map(triton.cdiv, widths, blocks)),)](
        tables, tuple(sums), heights, widths, blocks, TILE
    )
    return sums
