"""Tiles of expert weights as the left operand of `tl.dot`, which tensor cores take from registers.

One byte of codes is one register of that operand: two neighbours along the summed axis. For the
input gradient that axis is the other one, so `transpose` first swaps the nibbles into place. It
moves codes and never requantises: its scales still span 32 inputs, and so 32 rows of a tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# How a kernel reads its weights.
DENSE = tl.constexpr(0)
DENSE_TRANSPOSED = tl.constexpr(1)
MXFP4 = tl.constexpr(2)
MXFP4_TRANSPOSED = tl.constexpr(3)

# A sign at bit 15 and a magnitude at bits 8 to 6, read as bf16, are the element times 2^-126. The
# two integer products copy each nibble of the byte to those places. sm_80 has no bf16 `mul`, and
# adding -0 changes nothing.
SCALED_PAIR = tl.constexpr("""{
    .reg .b32 magnitudes, signs, pair, two_to_126, minus_zero;
    mov.b32 two_to_126, 0x7E807E80;
    mov.b32 minus_zero, 0x80008000;
    mul.lo.u32 magnitudes, $2, 0x00040040;
    mul.lo.u32 signs, $2, 0x01001000;
    and.b32 signs, signs, 0x80008000;
    lop3.b32 pair, magnitudes, 0x01C001C0, signs, 0xEA;
    fma.rn.bf16x2 pair, pair, two_to_126, minus_zero;
    fma.rn.bf16x2 pair, pair, $3, minus_zero;
    mov.b32 {$0, $1}, pair;
}""")


@triton.jit
def _scale_bits(scale: tl.tensor) -> tl.tensor:
    """A scale byte as bf16 bits. The top mantissa bit turns 0 into the subnormal 2^-127, and 255 into NaN."""
    scale = scale.to(tl.int32)
    return scale << 7 | tl.where((scale + 1) & 0xFE == 0, 0x40, 0)


@triton.jit
def _scaled_element(code: tl.tensor, scale_bits: tl.tensor) -> tl.tensor:
    element = ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    return element * (scale_bits << 16).to(tl.float32, bitcast=True)


@triton.jit
def _decode(words: tl.tensor, scale_pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """int32 codes [rows, n / 8] and bf16 pairs [rows, n / 2] to values [rows, n]."""
    byte = tl.reshape((words[:, :, None] >> (8 * tl.arange(0, 4))) & 0xFF, scale_pairs.shape)
    if dtype == tl.bfloat16:
        low, high = tl.inline_asm_elementwise(
            SCALED_PAIR, "=h,=h,r,r", [byte, scale_pairs], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
        )
    else:
        low, high = _scaled_element(byte, scale_pairs), _scaled_element(byte >> 4, scale_pairs >> 16)
    return tl.reshape(tl.join(low, high), (words.shape[0], words.shape[1] * 8)).to(dtype)


@triton.jit
def within(index: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """index < SIZE, which costs nothing where tiles of STEP divide SIZE."""
    return tl.full(index.shape, True, tl.int1) if SIZE % STEP == 0 else index < SIZE


@triton.jit
def _load(
    matrix: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    row = down * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = within(row, ROWS, TILE_ROWS) & within(column, COLUMNS, TILE_COLUMNS)
    return tl.load(matrix + row * COLUMNS + column, inside, 0)


@triton.jit
def weight_tile(
    values: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    dtype: tl.constexpr,
    FORM: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Tile (down, across) of an expert's matrix [N, K], with zeros beyond its edges."""
    first = expert.to(tl.int64) * (N * K)
    if FORM == DENSE:
        tile = _load(values + first, down, across, N, K, TILE_N, TILE_K)
    elif FORM == DENSE_TRANSPOSED:
        tile = tl.trans(_load(values + first, across, down, K, N, TILE_K, TILE_N))
    else:
        words = _load(
            values + expert.to(tl.int64) * (N * K // 8), down, across, N, K // 8, TILE_N, TILE_K // 8
        )
        if FORM == MXFP4:
            scale = _load(
                scales + expert.to(tl.int64) * (N * K // 32), down, across, N, K // 32, TILE_N, TILE_K // 32
            )
            pairs = tl.broadcast_to((_scale_bits(scale) * 0x10001)[:, :, None], (TILE_N, TILE_K // 32, 16))
        else:
            pairs = _load(
                scales + expert.to(tl.int64) * (N * K // 64),
                down,
                across,
                N // 32,
                K // 2,
                TILE_N // 32,
                TILE_K // 2,
            )
            pairs = tl.broadcast_to(pairs[:, None, :], (TILE_N // 32, 32, TILE_K // 2))
        tile = _decode(words, tl.reshape(pairs, (TILE_N, TILE_K // 2)), dtype)
    return tile


@triton.jit
def transpose_codes(
    words: tl.tensor,
    scales: tl.tensor,
    out_words: tl.tensor,
    out_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    across, down, expert = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    # Eight rows of one word are an 8 × 8 square of nibbles, which one thread transposes.
    octet = down * (TILE // 8) + tl.arange(0, TILE // 8)[None, :]
    word = across * (TILE // 8) + tl.arange(0, TILE // 8)[:, None]
    inside = (octet < N // 8) & (word < K // 8)
    square = words + expert * (N * K // 8) + octet * K + word
    shifts = 4 * tl.arange(0, 8)[:, None, None]
    columns = tl.zeros((8, TILE // 8, TILE // 8), tl.int32)
    for row in tl.static_range(8):
        columns |= ((tl.load(square + row * (K // 8), inside)[None] >> shifts) & 15) << (4 * row)
    square = out_words + expert * (N * K // 8) + word * N + octet
    tl.store(square[None] + tl.arange(0, 8)[:, None, None] * (N // 8), columns, inside[None])

    output = down * TILE + tl.arange(0, TILE)[:, None]
    block = across * (TILE // 32) + tl.arange(0, TILE // 32)[None, :]
    inside = (output < N) & (block < K // 32)
    scale = tl.load(scales + expert * (N * K // 32) + output * (K // 32) + block, inside)
    tl.store(
        out_scales + expert * (N * K // 32) + block * N + output, _scale_bits(scale).to(tl.int16), inside
    )


def as_words(blocks: Tensor) -> Tensor:
    return blocks.flatten(2).view(torch.int32)


def transpose(blocks: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [experts, in, out / 8] and bf16 scale pairs [experts, in / 32, out / 2], both as int32."""
    experts, outputs, inputs = *scales.shape[:2], scales.shape[2] * 32
    words = blocks.new_empty(experts, inputs, outputs // 8, dtype=torch.int32)
    bits = blocks.new_empty(experts, inputs // 32, outputs, dtype=torch.int16)
    tile = 128
    grid = (triton.cdiv(inputs, tile), triton.cdiv(outputs, tile), experts)
    transpose_codes[grid](as_words(blocks), scales, words, bits, outputs, inputs, tile)
    return words, bits.view(torch.int32)
