"""The three products of an iteration, each for all matrices in one launch.

With A = X·Xᵀ and B = b·A + c·A², the iteration is X ← a·X + B·X. The first one also divides X by its norm.
"""

import triton
import triton.language as tl

from hydralm.kernels.muon import reference
from hydralm.kernels.muon.table import BLOCK, FIELDS, GRAM, STACK, job, padded_sizes, start

TILE = tl.constexpr(128)
NORM_EPS = tl.constexpr(reference.NORM_EPS)


@triton.jit
def _scale(squared_norm: tl.tensor, normalise: tl.tensor) -> tl.tensor:
    return tl.where(normalise != 0, 1 / (tl.sqrt(tl.load(squared_norm)) + NORM_EPS), 1.0)


@triton.jit(do_not_specialize=["from_gram", "normalise"])
def symmetric_product(
    table: tl.tensor,
    jobs: tl.tensor,
    source: tl.tensor,
    out: tl.tensor,
    squared_norms: tl.tensor,
    cubic: tl.tensor,
    quintic: tl.tensor,
    from_gram: tl.tensor,
    normalise: tl.tensor,
) -> None:
    """A from X, or B from A. A tile below the diagonal is also written as its mirror image."""
    matrix, down, across = job(jobs)
    entry = table + matrix * FIELDS
    short, long = padded_sizes(entry)
    scale = _scale(squared_norms + matrix, normalise)
    depth = tl.where(from_gram != 0, short, long)
    source += tl.where(from_gram != 0, start(entry + GRAM), start(entry + STACK))
    out += start(entry + GRAM)
    row = down * TILE + tl.arange(0, TILE)[:, None]
    column = across * TILE + tl.arange(0, TILE)[None, :]

    left = source + row.to(tl.int64) * depth + tl.arange(0, BLOCK)[None, :]
    right = source + column.to(tl.int64) * depth + tl.arange(0, BLOCK)[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(depth // BLOCK):
        total = tl.dot(tl.load(left, row < short, 0.0), tl.load(right, column < short, 0.0), total)
        left += BLOCK
        right += BLOCK

    inside, offsets = (row < short) & (column < short), row.to(tl.int64) * short + column
    if from_gram != 0:
        total = quintic * total + cubic * tl.load(source + offsets, inside, 0.0).to(tl.float32)
    result = (scale * scale * total).to(out.dtype.element_ty)
    tl.store(out + offsets, result, inside)
    if down != across:
        tl.store(out + column.to(tl.int64) * short + row, result, inside)


@triton.jit(do_not_specialize=["normalise"])
def apply_polynomial(
    table: tl.tensor,
    jobs: tl.tensor,
    polynomials: tl.tensor,
    stack: tl.tensor,
    out: tl.tensor,
    squared_norms: tl.tensor,
    linear: tl.tensor,
    normalise: tl.tensor,
) -> None:
    """The next X, from B and X."""
    matrix, down, across = job(jobs)
    entry = table + matrix * FIELDS
    short, long = padded_sizes(entry)
    scale = _scale(squared_norms + matrix, normalise)
    stack += start(entry + STACK)
    out += start(entry + STACK)
    row = down * TILE + tl.arange(0, TILE)[:, None]
    column = across * TILE + tl.arange(0, TILE)[None, :]

    left = polynomials + start(entry + GRAM) + row.to(tl.int64) * short + tl.arange(0, BLOCK)[None, :]
    right = stack + tl.arange(0, BLOCK)[:, None].to(tl.int64) * long + column
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(short // BLOCK):
        total = tl.dot(tl.load(left, row < short, 0.0), tl.load(right, column < long, 0.0), total)
        left += BLOCK
        right += long.to(tl.int64) * BLOCK

    inside, offsets = (row < short) & (column < long), row.to(tl.int64) * long + column
    x = tl.load(stack + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, (scale * (total + linear * x)).to(out.dtype.element_ty), inside)
