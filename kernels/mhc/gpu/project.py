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
from hydralm.kernels.mhc.gpu.rows import dot, load_columns, load_streams, load_wide, row, weighted_sum
from hydralm.kernels.mhc.gpu.strides import strided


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
    # The sums of squares are this one's diagonal. Were x also read outside a dot, Triton 3.6 would
    # give it one buffer too few, and refill it under a running wgmma.
    gram = tl.zeros((BLOCK_T, BLOCK_T), tl.float32)
    blocks: tl.constexpr = (WIDTH + BLOCK_D - 1) // BLOCK_D
    for step in range(N * blocks):
        stream = step // blocks
        column = step % blocks * BLOCK_D + tl.arange(0, BLOCK_D)
        inside = column < WIDTH
        x_pointers = row(streams, strides, length, token, stream) + column[None, :]
        x = tl.load(x_pointers, (token < tokens) & inside[None, :], other=0.0)
        fn_pointers = fn + (rows * N + stream) * WIDTH + column[:, None]
        products = dot(x, tl.load(fn_pointers, (rows < ROWS) & inside[:, None], other=0.0), products)
        gram = dot(x, tl.trans(x), gram)
    squares = tl.sum(tl.where(token == tl.trans(token), gram, 0.0), 1, keep_dims=True)
    inverse = tl.rsqrt(squares / (N * WIDTH) + eps)
    tl.store(mixes + token.to(tl.int64) * ROWS + rows, products * inverse, (token < tokens) & (rows < ROWS))
    tl.store(inverse_rms + token, inverse, token < tokens)


@triton.jit(do_not_specialize=["length", "tokens"])
def project_backward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    d_written: tl.tensor,
    d_written_strides: tl.tuple,
    d_out: tl.tensor,
    d_out_strides: tl.tuple,
    gain: tl.tensor,
    pullback: tl.tensor,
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
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    inside = column < WIDTH
    rows = tl.arange(0, BLOCK_R)
    fn_offsets, fn_mask = rows[:, None] * N * WIDTH + column, (rows[:, None] < ROWS) & inside
    if gain is not None:
        gains = load_wide(gain + column, inside)
    fn_tiles: tl.tuple = ()
    fn_sums: tl.tuple = ()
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
        shrink = load_wide(radial + index, present) * (1 / (N * WIDTH))
        shares = load_columns(pre + index * N, present, N, BLOCK_N)
        xs = load_streams(streams, strides, length, token, column, live, N)
        if comb is not None:
            d_targets = load_streams(d_written, d_written_strides, length, token, column, live, N)
            combs = load_columns(comb + index * N * N, present, N * N, BLOCK_N * BLOCK_N)

        d_mixed = load_wide(row(d_out, d_out_strides, length, token) + column, live)
        if gain is not None:
            a, b, c, _ = load_columns(pullback + index * 4, present, 4, 4)
            d_mixed = a * gains * d_mixed + b * weighted_sum(shares, xs) + c

        earlier, fn_sums = fn_sums, ()
        for i in tl.static_range(N):
            grad = shrink * xs[i].to(tl.float32) + shares[i] * d_mixed
            if comb is not None:
                for j in tl.static_range(N):
                    grad += combs[i * N + j] * d_targets[j].to(tl.float32)
            tl.store(d_streams + (index * N + i) * WIDTH + column, dot(d_product, fn_tiles[i], grad), live)
            # Subtracted, so that the wgmma ends before its operands are refilled: see `gram` above.
            fn_sums += (earlier[i] - dot(tl.trans(xs[i]), d_product, None),)

    partial = d_fn + tl.program_id(1).to(tl.int64) * ROWS * N * WIDTH + fn_offsets
    for i in tl.static_range(N):
        tl.store(partial + i * WIDTH, -tl.trans(fn_sums[i]), fn_mask)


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
    d_out: Tensor,
    gain: Tensor | None,
    pullback: Tensor,
    d_products: Tensor,
    radial: Tensor,
    streams: Tensor,
    fn: Tensor,
    pre: Tensor,
    comb: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The streams' whole gradient (through write, read and projection), and partial sums of fn's."""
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
        *strided(d_out),
        gain,
        pullback,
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
