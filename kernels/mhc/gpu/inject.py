"""Write a sublayer's update into the streams, remixed if there is a `comb`. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mhc.gpu import tiles
from hydralm.kernels.mhc.gpu.rows import load_shares, load_wide, row
from hydralm.kernels.mhc.gpu.strides import strided


@triton.jit(do_not_specialize=["length"])
def inject_forward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    update: tl.tensor,
    update_strides: tl.tuple,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    index = token.to(tl.int64)
    target = tl.arange(0, BLOCK_N)[:, None]
    for start in range(0, WIDTH, BLOCK_D):
        column = start + tl.arange(0, BLOCK_D)[None, :]
        inside = column < WIDTH
        live = inside & (target < N)
        y = load_wide(row(update, update_strides, length, token) + column, inside)
        written = load_shares(post + index * N, N, BLOCK_N) * y
        if comb is None:
            written += load_wide(row(streams, strides, length, token, target) + column, live)
        else:
            for source in tl.static_range(N):
                x = load_wide(row(streams, strides, length, token, source) + column, inside)
                # In the order of csrc/mhc_tiles.cuh, whose streams this rebuilds bit for bit.
                written = tl.fma(load_shares(comb + (index * N + source) * N, N, BLOCK_N), x, written)
        tl.store(out + (index * N + target) * WIDTH + column, written, live)


@triton.jit(do_not_specialize=["length"])
def inject_backward_kernel(
    d_out: tl.tensor,
    d_out_strides: tl.tuple,
    streams: tl.tensor,
    strides: tl.tuple,
    update: tl.tensor,
    update_strides: tl.tuple,
    post: tl.tensor,
    d_update: tl.tensor,
    d_post: tl.tensor,
    d_comb: tl.tensor,
    length: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    index = token.to(tl.int64)
    source, target = tl.arange(0, BLOCK_N)[:, None, None], tl.arange(0, BLOCK_N)[None, :, None]
    shares = load_shares(post + index * N, N, BLOCK_N)[None, :, :]
    post_sums = tl.zeros((1, BLOCK_N, 1), tl.float32)
    comb_sums = tl.zeros((BLOCK_N, BLOCK_N, 1), tl.float32)
    for start in range(0, WIDTH, BLOCK_D):
        column = start + tl.arange(0, BLOCK_D)[None, None, :]
        inside = column < WIDTH
        grad = load_wide(row(d_out, d_out_strides, length, token, target) + column, inside & (target < N))
        y = load_wide(row(update, update_strides, length, token) + column, inside)
        if streams is not None:
            x = load_wide(row(streams, strides, length, token, source) + column, inside & (source < N))
            comb_sums += tl.sum(x * grad, 2, keep_dims=True)
        tl.store(d_update + index * WIDTH + column, tl.sum(shares * grad, 1, keep_dims=True), inside)
        post_sums += tl.sum(y * grad, 2, keep_dims=True)
    tl.store(d_post + index * N + target, post_sums, target < N)
    if streams is not None:
        tl.store(d_comb + (index * N + source) * N + target, comb_sums, (source < N) & (target < N))


def inject_forward(streams: Tensor, update: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    batch, length, n, width = streams.shape
    out = streams.new_empty(streams.shape)
    inject_forward_kernel[(batch * length,)](
        *strided(streams), *strided(update), post, comb, out, length, **tiles.inject_forward(n, width)
    )
    return out


def inject_backward(
    d_out: Tensor, streams: Tensor | None, update: Tensor, post: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the update, of post and of comb. The last is empty without `streams`."""
    batch, length, n, width = d_out.shape
    d_update = update.new_empty(update.shape)
    d_post = post.new_empty(post.shape, dtype=torch.float32)
    d_comb = d_post.new_empty(batch, length, n, 0 if streams is None else n)
    inject_backward_kernel[(batch * length,)](
        *strided(d_out),
        *((None, None) if streams is None else strided(streams)),
        *strided(update),
        post,
        d_update,
        d_post,
        d_comb,
        length,
        **tiles.inject_backward(n, width),
    )
    return d_update, d_post, d_comb
