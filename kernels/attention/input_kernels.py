"""The Triton kernels of `attention_inputs`.

A program takes a block of tokens through one key-value head and the query heads that share it. A head is held
as its two halves, which RoPE pairs up. The compiler's own kernels for this took longer than attention itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.attention import inputs

TILE_VALUES = 512  # in half a head of a block of tokens
WARPS = 2
NORM_EPS = tl.constexpr(inputs.NORM_EPS)
GATE_RANGE = tl.constexpr(inputs.GATE_RANGE)
TURN = tl.constexpr(math.tau)
TURN_REST = tl.constexpr(-1.7484555e-7)  # what fp32 leaves out of a turn


def token_blocks(projected: Tensor, heads: inputs.Heads) -> int:
    return triton.cdiv(projected.shape[0] * projected.shape[1], TILE_VALUES // _half(heads))


def _half(heads: inputs.Heads) -> int:
    return triton.next_power_of_2(heads.head_dim // 2)


def launch(kernel: Any, operands: Sequence[Any], heads: inputs.Heads, tensors: Sequence[Tensor]) -> None:
    projected, positions = (each.contiguous() for each in operands[:2])
    shift, embedding = (None if each is None else each.contiguous() for each in operands[2:])
    if not positions.numel():
        return
    kernel[token_blocks(projected, heads) * heads.kv_heads,](
        projected,
        positions,
        shift,
        embedding,
        *tensors,
        positions.numel(),
        math.log2(heads.rope_base) / (heads.head_dim // 2) if heads.rope_base else 0.0,
        heads.score_gain,
        COLUMNS=projected.shape[2],
        HEADS=heads.heads,
        KV_HEADS=heads.kv_heads,
        DIM=heads.head_dim,
        NORM=heads.qk_norm,
        ROPE=bool(heads.rope_base),
        HALF=_half(heads),
        BLOCK=TILE_VALUES // _half(heads),
        num_warps=WARPS,
    )


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + DIM // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store(pointers: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, DIM: tl.constexpr) -> None:
    tl.store(pointers, a, mask)
    tl.store(pointers + DIM // 2, b, mask)


@triton.jit
def _turn(
    position: tl.tensor, pair: tl.tensor, octaves: float, ROPE: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    angle = position.to(tl.float32) * tl.exp2(-octaves * pair.to(tl.float32))
    if not ROPE:
        return 1.0, 0.0
    elif dtype == tl.bfloat16:
        # `tl.cos` would be most of these kernels' code. The instructions are precise within half a turn.
        turns = tl.floor(angle * (1 / TURN) + 0.5)
        angle = tl.fma(turns, -TURN_REST, tl.fma(turns, -TURN, angle))
        cos = tl.inline_asm_elementwise("cos.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        return cos, tl.inline_asm_elementwise("sin.approx.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    else:
        return tl.cos(angle), tl.sin(angle)


@triton.jit
def _inverse_rms(a: tl.tensor, b: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + NORM_EPS)


@triton.jit
def _placed(
    a: tl.tensor, b: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr, NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if NORM:
        scale = _inverse_rms(a, b, DIM)
        a, b = a * scale, b * scale
    return a * cos - b * sin, a * sin + b * cos


@triton.jit
def _placed_gradient(
    da: tl.tensor,
    db: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    da, db = da * cos + db * sin, db * cos - da * sin
    if NORM:
        scale = _inverse_rms(a, b, DIM)
        along = tl.sum(da * a + db * b, 1, keep_dims=True) * (scale * scale / DIM)
        da, db = scale * (da - along * a), scale * (db - along * b)
    return da, db


@triton.jit(do_not_specialize=["tokens"])
def make_inputs(
    projected: tl.tensor,
    positions: tl.tensor,
    shift: tl.tensor,
    embedding: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tokens: int,
    octaves: float,
    gain: float,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    ROPE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block, head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    token = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    pair = tl.arange(0, HALF)[None, :]
    in_head = pair < DIM // 2
    mask = (token < tokens) & in_head
    position = tl.load(positions + token, token < tokens, 0)
    cos, sin = _turn(position, pair, octaves, ROPE, projected.dtype.element_ty)
    row = projected + token * COLUMNS

    for member in range(HEADS // KV_HEADS):
        query = head * (HEADS // KV_HEADS) + member
        a, b = _load(row + query * DIM + pair, mask, DIM)
        a, b = _placed(a, b, cos, sin, DIM, NORM)
        _store(q + (token * HEADS + query) * DIM + pair, gain * a, gain * b, mask, DIM)

    out = (token * KV_HEADS + head) * DIM + pair
    for is_value in tl.static_range(2):
        column = (is_value * KV_HEADS + head) * DIM + pair
        a, b = _load(row + HEADS * DIM + column, mask, DIM)
        if shift is not None:
            share_a, share_b = _load(shift + column, in_head, DIM)
            last_a, last_b = _load(row - COLUMNS + HEADS * DIM + column, mask & (position > 0), DIM)
            a, b = a + share_a * (last_a - a), b + share_b * (last_b - b)
        if is_value:
            if embedding is not None:
                logit = tl.load(row + (HEADS + 2 * KV_HEADS) * DIM + head, token < tokens, 0.0)
                gate = tl.sigmoid(logit.to(tl.float32)) * GATE_RANGE
                extra_a, extra_b = _load(embedding + out, mask, DIM)
                a, b = a + gate * extra_a, b + gate * extra_b
            _store(v + out, a, b, mask, DIM)
        else:
            a, b = _placed(a, b, cos, sin, DIM, NORM)
            _store(k + out, a, b, mask, DIM)


@triton.jit(do_not_specialize=["tokens"])
def input_gradients(
    projected: tl.tensor,
    positions: tl.tensor,
    shift: tl.tensor,
    embedding: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    d_projected: tl.tensor,
    d_shift: tl.tensor,
    d_embedding: tl.tensor,
    tokens: int,
    octaves: float,
    gain: float,
    COLUMNS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    ROPE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`d_shift` gets each block's share. Under a shift, a token also works out the next one's gradient."""
    block, head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    token = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    pair = tl.arange(0, HALF)[None, :]
    in_head = pair < DIM // 2
    mask = (token < tokens) & in_head
    position = tl.load(positions + token, token < tokens, 0)
    followed = (tl.load(positions + token + 1, token + 1 < tokens, 0) > 0) & in_head
    cos, sin = _turn(position, pair, octaves, ROPE, projected.dtype.element_ty)
    # The next token's angle is one step further.
    step_cos, step_sin = _turn(tl.full((1, 1), 1, tl.int32), pair, octaves, ROPE, projected.dtype.element_ty)
    row, d_row = projected + token * COLUMNS, d_projected + token * COLUMNS
    GATES: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM

    for member in range(HEADS // KV_HEADS):
        query = head * (HEADS // KV_HEADS) + member
        a, b = _load(row + query * DIM + pair, mask, DIM)
        da, db = _load(dq + (token * HEADS + query) * DIM + pair, mask, DIM)
        da, db = _placed_gradient(gain * da, gain * db, a, b, cos, sin, DIM, NORM)
        _store(d_row + query * DIM + pair, da, db, mask, DIM)

    out = (token * KV_HEADS + head) * DIM + pair
    for is_value in tl.static_range(2):
        column = (is_value * KV_HEADS + head) * DIM + pair
        d_out = (dv if is_value else dk) + out
        da, db = _load(d_out, mask, DIM)
        if is_value and embedding is not None:
            opening = tl.sigmoid(tl.load(row + GATES + head, token < tokens, 0.0).to(tl.float32))
            extra_a, extra_b = _load(embedding + out, mask, DIM)
            d_gate = tl.sum(da * extra_a + db * extra_b, 1, keep_dims=True) * GATE_RANGE
            tl.store(d_row + GATES + head, d_gate * opening * (1 - opening), token < tokens)
            _store(d_embedding + out, opening * GATE_RANGE * da, opening * GATE_RANGE * db, mask, DIM)

        a, b = _load(row + HEADS * DIM + column, mask, DIM)
        if shift is None:
            if not is_value:
                da, db = _placed_gradient(da, db, a, b, cos, sin, DIM, NORM)
        else:
            share_a, share_b = _load(shift + column, in_head, DIM)
            last_a, last_b = _load(row - COLUMNS + HEADS * DIM + column, mask & (position > 0), DIM)
            next_da, next_db = _load(d_out + KV_HEADS * DIM, followed, DIM)
            if not is_value:
                mixed_a, mixed_b = a + share_a * (last_a - a), b + share_b * (last_b - b)
                da, db = _placed_gradient(da, db, mixed_a, mixed_b, cos, sin, DIM, NORM)
                next_a, next_b = _load(row + COLUMNS + HEADS * DIM + column, followed, DIM)
                mixed_a, mixed_b = next_a + share_a * (a - next_a), next_b + share_b * (b - next_b)
                next_cos, next_sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
                next_da, next_db = _placed_gradient(
                    next_da, next_db, mixed_a, mixed_b, next_cos, next_sin, DIM, NORM
                )
            d_share_a = tl.sum(da * (last_a - a), 0, keep_dims=True)
            d_share_b = tl.sum(db * (last_b - b), 0, keep_dims=True)
            _store(d_shift + block * (2 * KV_HEADS * DIM) + column, d_share_a, d_share_b, in_head, DIM)
            da, db = da + share_a * (next_da - da), db + share_b * (next_db - db)
        _store(d_row + HEADS * DIM + column, da, db, mask, DIM)

    if head == 0:
        for start in range(GATES + (0 if embedding is None else KV_HEADS), COLUMNS, HALF):  # the padding
            tl.store(d_row + start + pair, 0.0, (token < tokens) & (start + pair < COLUMNS))
