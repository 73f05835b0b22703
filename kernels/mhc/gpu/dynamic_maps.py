"""From each token's normed projection ("mixes") to its maps pre, post and comb, and back.

A collapse has only pre, and passes None for the other two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hydralm.kernels.mhc.gpu import tiles
from hydralm.kernels.mhc.gpu.rows import load_wide
from hydralm.kernels.mhc.gpu.sinkhorn import sinkhorn, sinkhorn_gradient


@triton.jit
def _map_indices(
    token: tl.tensor, tokens: tl.tensor, MAP: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For map 0 (pre), 1 (post) or 2 (comb): its rows of the projection, its own offsets, a mask for each."""
    j = tl.arange(0, BLOCK_N)[None, None, :]
    if MAP == 2:
        i = tl.arange(0, BLOCK_N)[None, :, None]
        entry, real, offsets = i * N + j, (i < N) & (j < N), (token * N + i) * N + j
    else:
        entry, real, offsets = j, j < N, token * N + j
    return MAP * N + entry, real, offsets, real & (token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def dynamic_maps_forward_kernel(
    mixes: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    maps: tl.tuple,
    tokens: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    for m in tl.static_range(len(maps)):
        rows, real, offsets, live = _map_indices(token, tokens, m, N, BLOCK_N)
        logits = tl.load(scale + m) * load_wide(mixes + token * ROWS + rows, live) + load_wide(
            base + rows, real
        )
        if m == 0:
            values = tl.sigmoid(logits) + eps
        elif m == 1:
            values = 2 * tl.sigmoid(logits)
        else:
            values = sinkhorn(logits, eps, N, ITERATIONS)
        tl.store(maps[m] + offsets, values, live)


@triton.jit(do_not_specialize=["tokens"])
def dynamic_maps_backward_kernel(
    mixes: tl.tensor,
    inverse_rms: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    d_maps: tl.tuple,
    d_products: tl.tensor,
    radial: tl.tensor,
    d_base_scale: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    ITERATIONS: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None, None]
    partial = d_base_scale + tl.program_id(0).to(tl.int64) * (ROWS + len(d_maps))
    inverse = load_wide(inverse_rms + token, token < tokens)
    along = tl.zeros(token.shape, tl.float32)
    for m in tl.static_range(len(d_maps)):
        rows, real, offsets, live = _map_indices(token, tokens, m, N, BLOCK_N)
        factor, mix = tl.load(scale + m), load_wide(mixes + token * ROWS + rows, live)
        logits = factor * mix + load_wide(base + rows, real)
        grad = load_wide(d_maps[m] + offsets, live)
        if m == 2:
            d_logits = sinkhorn_gradient(logits, grad, eps, N, ITERATIONS)
        else:
            d_logits = (1 + m) * grad * tl.sigmoid(logits) * tl.sigmoid(-logits)
        d_factor = tl.sum(tl.sum(d_logits * mix, 2, keep_dims=True), 1, keep_dims=True)
        along += factor * d_factor
        tl.store(d_products + token * ROWS + rows, d_logits * (factor * inverse), live)
        tl.store(partial + rows, tl.sum(d_logits, 0, keep_dims=True), real)
        tl.store(partial + ROWS + m, tl.sum(d_factor))
    tl.store(radial + token, -along * inverse * inverse, token < tokens)


def dynamic_maps_forward(
    mixes: Tensor, base: Tensor, scale: Tensor, n: int, iterations: int, eps: float
) -> list[Tensor]:
    batch, length, rows = mixes.shape
    maps = [mixes.new_empty(batch, length, *shape) for shape in [(n,), (n,), (n, n)][: len(scale)]]
    settings = tiles.dynamic_maps(n)
    dynamic_maps_forward_kernel[(triton.cdiv(batch * length, settings["BLOCK_T"]),)](
        mixes, base, scale, tuple(maps), batch * length, eps, rows, iterations, **settings
    )
    return maps


def dynamic_maps_backward(
    d_maps: list[Tensor],
    mixes: Tensor,
    inverse_rms: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradient of fn @ streams in `dtype`, `radial`, and partial sums for base and scale.

    The projection's norm adds radial·streams / (n·d) to the streams' gradient.
    """
    batch, length, rows = mixes.shape
    settings = tiles.dynamic_maps(d_maps[0].shape[2])
    d_products, radial = torch.empty_like(mixes, dtype=dtype), torch.empty_like(inverse_rms)
    partials = mixes.new_empty(triton.cdiv(batch * length, settings["BLOCK_T"]), rows + len(scale))
    dynamic_maps_backward_kernel[(len(partials),)](
        mixes,
        inverse_rms,
        base,
        scale,
        tuple(d_maps),
        d_products,
        radial,
        partials,
        batch * length,
        eps,
        rows,
        iterations,
        **settings,
    )
    return d_products, radial, partials
