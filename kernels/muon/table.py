"""The table through which one launch reaches matrices of every shape, with a row for each matrix.

The iteration works on copies: each matrix lies in a flat stack as [short, long], transposed if it has more
rows than columns, and its Gram matrix lies in another. Both sides are padded with zeros to whole blocks.
Zero rows and columns stay zero, and change nothing else.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.muon.reference import Part

BLOCK = tl.constexpr(64)
# Four addresses; sizes and row strides, in elements; and where the copies start, in blocks.
WEIGHT, GRAD, MOMENTUM, VARIANCE, ROWS, COLUMNS, STRIDE, VARIANCE_STRIDE, STACK, GRAM, FIELDS = map(
    tl.constexpr, range(11)
)


def blocks(size: int) -> int:
    return -(-size // BLOCK.value)


def tabulate(parts: Sequence[Part]) -> tuple[Tensor, int, int]:
    """The table, and the elements that the stack and the Gram matrices take."""
    table, stack, gram = [], 0, 0
    for weight, grad, momentum, variance, _ in parts:
        count, rows, columns = weight.shape
        views = weight, grad, momentum, weight if variance is None else variance
        for index in range(count):
            addresses = (view.data_ptr() + index * view.stride(0) * view.itemsize for view in views)
            table.append([*addresses, rows, columns, weight.stride(1), views[3].stride(1), stack, gram])
            stack += blocks(rows) * blocks(columns)
            gram += blocks(min(rows, columns)) ** 2
    area = BLOCK.value**2
    return torch.tensor(table, dtype=torch.int64, device=parts[0].weight.device), stack * area, gram * area


@triton.jit
def job(jobs: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, and which tile of it, down and across."""
    mine = jobs + tl.program_id(0).to(tl.int64) * 3
    return tl.load(mine).to(tl.int64), tl.load(mine + 1), tl.load(mine + 2)


@triton.jit
def sizes(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(entry + ROWS).to(tl.int32), tl.load(entry + COLUMNS).to(tl.int32)


@triton.jit
def padded_sizes(entry: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The short side and the long one."""
    rows, columns = sizes(entry)
    return tl.cdiv(tl.minimum(rows, columns), BLOCK) * BLOCK, tl.cdiv(
        tl.maximum(rows, columns), BLOCK
    ) * BLOCK


@triton.jit
def start(field: tl.tensor) -> tl.tensor:
    """Where a copy starts. Multiplying here shows the compiler that it is aligned."""
    return tl.load(field) * (BLOCK * BLOCK)
