"""Mix the streams, extract one row and norm it. A program holds one token's streams in registers.

Without weights this is the final merge, the mean. Tokens are taken last to first, against the order
of the writes, so that each kernel starts on what the one before it left in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.mhc.gpu import tiles
from hydralm.kernels.mhc.gpu.rows import load_shares, load_wide, row
from hydralm.kernels.mhc.gpu.strides import strided


@triton.jit
def _weights(weights: tl.tensor, token: tl.tensor, N: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    if weights is None:
        shares = tl.full((BLOCK_N, 1), 1 / N, tl.float32)
    else:
        shares = load_shares(weights + token.to(tl.int64) * N, N, BLOCK_N)
    return shares


@triton.jit
def _standardize(
    mixed: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row as (row − mean)·inverse_rms, and those two. The mean is 0 unless CENTER."""
    mean = tl.zeros((mixed.shape[0], 1), tl.float32)
    if CENTER:
        mean = tl.sum(mixed, 1, keep_dims=True) / WIDTH
        mixed = tl.where(inside, mixed - mean, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) / WIDTH + eps)
    return mixed * inverse_rms, mean, inverse_rms


@triton.jit(do_not_specialize=["length"])
def extract_forward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    weights: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    token = tl.num_programs(0) - 1 - tl.program_id(0)
    stream, column = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = column < WIDTH
    x = load_wide(row(streams, strides, length, token, stream) + column, inside & (stream < N))
    mixed = tl.sum(_weights(weights, token, N, BLOCK_N) * x, 0, keep_dims=True)
    if gain is not None:
        mixed = _standardize(mixed, inside, eps, WIDTH, bias is not None)[0] * load_wide(
            gain + column, inside
        )
    if bias is not None:
        mixed += load_wide(bias + column, inside)
    tl.store(out + token.to(tl.int64) * WIDTH + column, mixed, inside)


@triton.jit(do_not_specialize=["length", "tokens"])
def extract_backward_kernel(
    streams: tl.tensor,
    strides: tl.tuple,
    d_out: tl.tensor,
    d_out_strides: tl.tuple,
    d_carried: tl.tensor,
    d_carried_strides: tl.tuple,
    weights: tl.tensor,
    gain: tl.tensor,
    d_streams: tl.tensor,
    pullback: tl.tensor,
    d_weights: tl.tensor,
    d_norm: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    stream, column = tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = column < WIDTH
    live = inside & (stream < N)
    d_gain, d_bias = tl.zeros(column.shape, tl.float32), tl.zeros(column.shape, tl.float32)
    if gain is not None:
        gains = load_wide(gain + column, inside)

    for step in tl.range(tl.program_id(0), tokens, tl.num_programs(0), num_stages=STAGES):
        token = tokens - 1 - step
        index = token.to(tl.int64)
        x = load_wide(row(streams, strides, length, token, stream) + column, live)
        grad = load_wide(row(d_out, d_out_strides, length, token) + column, inside)
        if d_carried is not None:
            carried = load_wide(row(d_carried, d_carried_strides, length, token, stream) + column, live)
        shares = _weights(weights, token, N, BLOCK_N)
        if gain is not None:
            mixed = tl.sum(shares * x, 0, keep_dims=True)
            unit, mean, inverse_rms = _standardize(mixed, inside, eps, WIDTH, CENTER)
            d_gain += grad * unit
            d_bias += grad
            grad *= gains
            along = tl.sum(grad * unit, 1, keep_dims=True) / WIDTH
            level = tl.sum(grad, 1, keep_dims=True) / WIDTH if CENTER else 0.0
            grad = (grad - unit * along - level) * inverse_rms
            if pullback is not None:
                slope = -along * inverse_rms * inverse_rms
                term = tl.arange(0, 4)[None, :]
                terms = tl.where(term == 1, slope, -slope * mean - level * inverse_rms)
                tl.store(pullback + index * 4 + term, tl.where(term == 0, inverse_rms, terms))
        if d_streams is not None:
            spread = shares * grad
            if d_carried is not None:
                spread += carried
            tl.store(d_streams + (index * N + stream) * WIDTH + column, spread, live)
        if weights is not None:
            tl.store(d_weights + index * N + stream, tl.sum(x * grad, 1, keep_dims=True), stream < N)

    if gain is not None:
        partial = d_norm + tl.program_id(0) * (1 + CENTER) * WIDTH + column
        tl.store(partial, d_gain, inside)
        if CENTER:
            tl.store(partial + WIDTH, d_bias, inside)


def extract_forward(
    streams: Tensor, weights: Tensor | None, gain: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    batch, length, n, width = streams.shape
    out = streams.new_empty(batch, length, width)
    extract_forward_kernel[(batch * length,)](
        *strided(streams), weights, gain, bias, out, length, eps, **tiles.extract_forward(n, width)
    )
    return out


def extract_backward(
    d_out: Tensor,
    d_carried: Tensor | None,
    streams: Tensor,
    weights: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    spread: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a gradient of the input, that of the weights, and partial sums of the norm's.

    With `spread` the first is that of the streams, `d_carried` included. Otherwise it is the norm's
    "pullback" (a, b, c, padding) for each token, from which a later kernel rebuilds the gradient of
    the weighted sum u as a·gain·d_out + b·u + c. Without a norm it is left unwritten.
    """
    batch, length, n, width = streams.shape
    per_multiprocessor, settings = tiles.extract_backward(
        streams, operands=n + 1 + n * (d_carried is not None)
    )
    programs = min(batch * length, per_multiprocessor * gpu_of(streams.device).multiprocessors)
    d_weights = streams.new_empty(batch, length, n, dtype=torch.float32)
    d_input = streams.new_empty(streams.shape) if spread else d_weights.new_empty(batch, length, 4)
    d_norm = d_weights.new_empty(programs, ((gain is not None) + (bias is not None)) * width)
    extract_backward_kernel[(programs,)](
        *strided(streams),
        *strided(d_out),
        *((None, None) if d_carried is None else strided(d_carried)),
        weights,
        gain,
        *((d_input, None) if spread else (None, d_input)),
        d_weights,
        d_norm,
        length,
        batch * length,
        eps,
        CENTER=bias is not None,
        **settings,
    )
    return d_input, d_weights, d_norm
