"""mHC (arXiv 2512.24880) in plain PyTorch. Streams are [B,T,n,d]; sums are taken in at least fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels.mhc.operands import EPS, Carry, Normalization, Projection


def sinkhorn(logits: Tensor, iterations: int, eps: float = EPS) -> Tensor:
    """A positive matrix whose columns sum to 1, and whose rows approach that."""
    matrix = logits.softmax(-1) + eps
    matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrix = matrix / (matrix.sum(-1, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(-2, keepdim=True) + eps)
    return matrix


def static_read(
    streams: Tensor, log_alpha: Tensor, norm: Normalization | None, iterations: int
) -> tuple[Tensor, Carry]:
    weights = sinkhorn(_widen(log_alpha), iterations)[0]
    per_token = weights.expand(streams.shape[:-1])
    return _extract(streams, weights, norm), Carry(streams, (per_token.detach(), per_token))


def dynamic_read(
    streams: Tensor, projection: Projection, norm: Normalization | None, iterations: int
) -> tuple[Tensor, Carry]:
    n = streams.shape[-2]
    pre, post, comb = _logits(streams, projection, [n, n, n * n])
    pre = pre.sigmoid() + projection.eps
    post = 2 * post.sigmoid()
    comb = sinkhorn(comb.unflatten(-1, (n, n)), iterations, projection.eps)
    return _extract(streams, pre, norm), Carry(streams, (pre.detach(), post, comb))


def write(carry: Carry, update: Tensor) -> Tensor:
    streams, post = _widen(carry.streams), carry.maps[1]
    written = post[..., None] * _widen(update)[..., None, :]
    if len(carry.maps) == 2:
        return (written + streams).to(carry.streams.dtype)
    # Not a matmul, which TF32 would round and the compiler could not fuse.
    for shares, stream in zip(carry.maps[2].unbind(-2), streams.unbind(-2), strict=True):
        written = torch.addcmul(written, shares[..., None], stream[..., None, :])
    return written.to(carry.streams.dtype)


def collapse(streams: Tensor, projection: Projection | None, norm: Normalization | None) -> Tensor:
    if projection is None:
        return _normalize(_widen(streams).mean(-2), norm).to(streams.dtype)
    (pre,) = _logits(streams, projection, [streams.shape[-2]])
    return _extract(streams, pre.sigmoid() + projection.eps, norm)


def _logits(streams: Tensor, projection: Projection, sizes: list[int]) -> list[Tensor]:
    flat = _widen(streams).flatten(-2)
    inverse_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + projection.norm_eps)
    mixes = F.linear(flat, projection.fn.to(flat.dtype)) * inverse_rms
    parts = zip(projection.scale.unbind(), mixes.split(sizes, -1), projection.base.split(sizes), strict=True)
    return [scale * mix + base for scale, mix, base in parts]


def _extract(streams: Tensor, weights: Tensor, norm: Normalization | None) -> Tensor:
    return _normalize((weights[..., None] * _widen(streams)).sum(-2), norm).to(streams.dtype)


def _normalize(x: Tensor, norm: Normalization | None) -> Tensor:
    if norm is None:
        return x
    if norm.bias is None:
        return F.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)
    return F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
