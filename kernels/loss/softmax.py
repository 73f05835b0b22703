"""The loss's two kernels. Logits are in units of log 2 between them.

A tile of a row has a *shift*, which is taken off its logits before they are exponentiated. It is 0
unless that would risk an overflow or an underflow, so a row's tiles almost always agree on it.
Under a cap, each exponential is stored times the slope of the cap at its logit.
"""

import math
from typing import TypeAlias

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LARGEST_UNSHIFTED = tl.constexpr(64.0)

# A pointer to a contiguous matrix, or its TMA descriptor. Triton rejects unions as annotations.
Matrix: TypeAlias = tl.core.base_value


@triton.jit
def _load_tile(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if isinstance(matrix, tl.tensor_descriptor):
        return matrix.load([row, column])
    else:
        down, across = row + tl.arange(0, TILE)[:, None], column + tl.arange(0, STEP)[None, :]
        return tl.load(matrix + down.to(tl.int64) * WIDTH + across, (down < rows) & (across < WIDTH), 0.0)


@triton.jit
def _tanh(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:  # one instruction, and still finer than bf16
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # Near 0, the difference would lose the digits that a large cap then magnifies.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        size = 2 / (1 + tl.exp2(tl.abs(x) * (-2 * LOG2_E))) - 1
        return tl.where(tl.abs(x) < 0.125, series, tl.where(x < 0, -size, size))


@triton.jit(do_not_specialize=["tokens"])
def exponentiate_logits(
    hidden: Matrix, weight: Matrix, out: Matrix, partial_sums: tl.tensor, tokens: tl.tensor,
    ROW_AXIS: tl.constexpr, STEP: tl.constexpr, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr,
    TILE: tl.constexpr, CAP: tl.constexpr, ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of `out`, which is padded to whole tiles, and each of its rows' shift and sum."""
    tiles: tl.constexpr = (VOCABULARY + TILE - 1) // TILE
    first_row, tile = tl.program_id(ROW_AXIS) * TILE, tl.program_id(1 - ROW_AXIS)
    logits = tl.zeros((TILE, TILE), tl.float32)
    for column in range(0, WIDTH, STEP):
        left = _load_tile(hidden, first_row, column, tokens, WIDTH, TILE, STEP)
        right = _load_tile(weight, tile * TILE, column, VOCABULARY, WIDTH, TILE, STEP)
        logits = tl.dot(left, right.trans(), logits, input_precision="ieee")

    rows, columns = first_row + tl.arange(0, TILE), tile * TILE + tl.arange(0, TILE)[None, :]
    UNIT: tl.constexpr = LOG2_E if CAP is None else LOG2_E * CAP
    if CAP is not None:
        logits = _tanh(logits * (1 / CAP), ROUGH)
        slopes = 1 - logits * logits
    if VOCABULARY % TILE:
        logits = tl.where(columns < VOCABULARY, logits, -math.inf)
    if CAP is not None and UNIT <= LARGEST_UNSHIFTED:
        shift, powers = tl.zeros((TILE,), tl.float32), tl.exp2(logits * UNIT)
    else:
        largest = tl.max(logits, 1) * UNIT
        shift = tl.where(tl.abs(largest) > LARGEST_UNSHIFTED, largest, 0.0)
        powers = tl.exp2(logits * UNIT - shift[:, None])
    pair = partial_sums + (rows * tiles + tile) * 2
    tl.store(pair, shift)
    tl.store(pair + 1, tl.sum(powers, 1))
    if CAP is not None:
        powers *= slopes
    if isinstance(out, tl.tensor_descriptor):
        out.store([first_row, tile * TILE], powers.to(out.dtype))
    else:
        tl.store(out + rows[:, None].to(tl.int64) * (tiles * TILE) + columns, powers)


@triton.jit
def finish_rows(
    hidden: tl.tensor, weight: tl.tensor, targets: tl.tensor, powers: tl.tensor, partial_sums: tl.tensor,
    losses: tl.tensor, factors: tl.tensor, normalised: tl.tensor,
    IGNORED: tl.constexpr, VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
    CAP: tl.constexpr, ROUGH: tl.constexpr,
) -> None:  # fmt: skip
    """A token's loss and factor. Its `powers` become its logits' gradient divided by that factor."""
    tiles: tl.constexpr = (VOCABULARY + TILE - 1) // TILE
    row = tl.program_id(0).to(tl.int64)
    powers += row * tiles * TILE
    partial_sums += row * tiles * 2
    tile = tl.arange(0, triton.next_power_of_2(tiles))
    shifts = tl.load(partial_sums + 2 * tile, tile < tiles, -math.inf)
    shift = tl.max(shifts)
    total = tl.sum(tl.load(partial_sums + 2 * tile + 1, tile < tiles, 0.0) * tl.exp2(shifts - shift))
    if tl.min(tl.where(tile < tiles, shifts, shift)) < shift:
        for start in range(0, tiles * TILE, 16 * TILE):
            places = start + tl.arange(0, 16 * TILE)
            inside = places < tiles * TILE
            own_shift = tl.load(partial_sums + places // TILE * 2, inside, shift)
            tl.store(powers + places, tl.load(powers + places, inside) * tl.exp2(own_shift - shift), inside)
        tl.debug_barrier()  # the target's element is written again below

    target = tl.load(targets + row)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    state = tl.load(hidden + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    # A target outside the vocabulary makes the loss NaN rather than reading out of bounds.
    logit = math.nan
    if (target >= 0) & (target < VOCABULARY):
        logit = tl.sum(state * tl.load(weight + target * WIDTH + columns, columns < WIDTH, 0.0))
        slope = 1.0
        if CAP is not None:
            ratio = _tanh(logit * (1 / CAP), ROUGH)
            logit, slope = ratio * CAP, 1 - ratio * ratio
        logit *= LOG2_E
        tl.store(powers + target, (tl.exp2(logit - shift) - total) * slope)
    factor = tl.where(target == IGNORED, 0.0, 1 / total)
    # `total` holds the target's logit as the matrix units rounded it, so a loss near 0 may come out below.
    loss = (shift + tl.log2(total) - logit) / LOG2_E
    tl.store(losses + row, tl.where((target == IGNORED) | (loss < 0), 0.0, loss))
    tl.store(factors + row, factor)
    tl.store(normalised + row * WIDTH + columns, state * factor, columns < WIDTH)
