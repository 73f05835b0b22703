"""The projection of dynamic streams, fn @ rms(streams), on tensor cores.

Its backward kernel is the only one that writes the streams' gradient. A program owns a few columns of
every stream and walks down the tokens, so that fn's gradient stays in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.mhc.gpu import tiles
from hydralm.kernels.mhc.gpu.rows import load_wide, row, strided

INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # The interpreter multiplies the bit patterns of bf16 values.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit(do_not_specialize=["length", "tokens"])
def project_forward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    fn: tl.tensor,
    mixes: tl.tensor,
    inverse_rms: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    rows = tl.arange(0, BLOCK_R)[None, :]
    products = tl.zeros((BLOCK_T, BLOCK_R), tl.float32)
    squares = tl.zeros((BLOCK_T, 1), tl.float32)
    blocks: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    for step in range(N * blocks):
        stream = step // blocks
        column = step % blocks * BLOCK_D + tl.arange(0, BLOCK_D)
        inside = column < WIDTH
        x_pointers = row(streams, strides, length, token, stream) + column[None, :]
        x = tl.load(x_pointers, (token < tokens) & inside[None, :], other=0.0)
        fn_pointers = fn + (rows * N + stream) * WIDTH + column[:, None]
        products = _dot(x, tl.load(fn_pointers, (rows < ROWS) & inside[:, None], other=0.0), products)
        wide = x.to(tl.float32)
        squares += tl.sum(wide * wide, 1, keep_dims=True)
    inverse = tl.rsqrt(squares / (N * WIDTH) + eps)
    tl.store(mixes + token.to(tl.int64) * ROWS + rows, products * inverse, (token < tokens) & (rows < ROWS))
    tl.store(inverse_rms + token, inverse, token < tokens)


@triton.jit(do_not_specialize=["length", "tokens"])
def project_backward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    d_written: tl.tensor,
    d_written_strides: tl.tuple,
    d_mixed: tl.tensor,
    d_products: tl.tensor,
    radial: tl.tensor,
    fn: tl.tensor,
    pre: tl.tensor,
    comb: tl.tensor,
    d_streams: tl.tensor,
    d_fn: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    inside = column < WIDTH
    rows = tl.arange(0, BLOCK_R)
    fn_offsets, fn_mask = rows[:, None] * N * WIDTH + column, (rows[:, None] < ROWS) & inside
    fn_tiles, fn_sums = (), ()
    for i in tl.static_range(N):
        fn_tiles += (tl.load(fn + fn_offsets + i * WIDTH, fn_mask, other=0.0),)
        fn_sums += (tl.zeros((BLOCK_D, BLOCK_R), tl.float32),)

    for first in tl.range(
        tl.program_id(1) * BLOCK_T, tokens, tl.num_programs(1) * BLOCK_T, num_stages=STAGES
    ):
        token = first + tl.arange(0, BLOCK_T)[:, None]
        index, present = token.to(tl.int64), token < tokens
        live = present & inside
        d_product = tl.load(
            d_products + index * ROWS + rows[None, :], present & (rows[None, :] < ROWS), other=0.0
        )
        d_mix = load_wide(d_mixed + index * WIDTH + column, live)
        shrink = load_wide(radial + index, present) * (1 / (N * WIDTH))
        d_targets, new_sums = (), ()
        if comb is not None:
            for j in tl.static_range(N):
                d_targets += (load_wide(row(d_written, d_written_strides, length, token, j) + column, live),)
        for i in tl.static_range(N):
            x = tl.load(row(streams, strides, length, token, i) + column, live, other=0.0)
            grad = shrink * x.to(tl.float32) + load_wide(pre + index * N + i, present) * d_mix
            for j in tl.static_range(len(d_targets)):
                grad += load_wide(comb + (index * N + i) * N + j, present) * d_targets[j]
            tl.store(d_streams + (index * N + i) * WIDTH + column, _dot(d_product, fn_tiles[i], grad), live)
            new_sums += (_dot(tl.trans(x), d_product, fn_sums[i]),)
        fn_sums = new_sums

    partial = d_fn + tl.program_id(1).to(tl.int64) * ROWS * N * WIDTH + fn_offsets
    for i in tl.static_range(N):
        tl.store(partial + i * WIDTH, tl.trans(fn_sums[i]), fn_mask)


def project_forward(streams: Tensor, fn: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normed projection [B,T,rows], and the inverse RMS [B,T] that normed it."""
    batch, length = streams.shape[:2]
    mixes = streams.new_empty(batch, length, len(fn), dtype=torch.float32)
    inverse_rms = mixes.new_empty(batch, length)
    settings = tiles.project_forward(streams, len(fn))
    project_forward_kernel[(triton.cdiv(batch * length, settings["BLOCK_T"]),)](
        *strided(streams), fn, mixes, inverse_rms, length, batch * length, eps, **settings
    )
    return mixes, inverse_rms


def project_backward(
    d_written: Tensor | None,
    d_mixed: Tensor,
    d_products: Tensor,
    radial: Tensor,
    streams: Tensor,
    fn: Tensor,
    pre: Tensor,
    comb: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The streams' whole gradient, through the write, the read and the projection; and partial sums of fn's."""
    batch, length, _, width = streams.shape
    per_multiprocessor, settings = tiles.project_backward(streams, len(fn))
    column_blocks = triton.cdiv(width, settings["BLOCK_D"])
    resident = per_multiprocessor * gpu_of(streams.device).multiprocessors
    walkers = min(triton.cdiv(batch * length, settings["BLOCK_T"]), max(1, resident // column_blocks))
    d_streams = streams.new_empty(streams.shape)
    partials = radial.new_empty(walkers, fn.numel())
    project_backward_kernel[(column_blocks, walkers)](
        *strided(streams),
        *((None, None) if d_written is None else strided(d_written)),
        d_mixed,
        d_products,
        radial,
        fn,
        pre,
        comb,
        d_streams,
        partials,
        length,
        batch * length,
        **settings,
    )
    return d_streams, partials
