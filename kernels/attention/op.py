"""Joins attention's reference and its GPU code."""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.attention import hopper
from hydralm.kernels.attention.reference import masked_attention
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.hardware import on_operands_gpu

WIDEST_HEAD = 256
_MODULES = {"cuda": "hydralm.kernels.attention.hopper", "triton": "hydralm.kernels.attention.flash"}


def select_backend(requested: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> Choice:
    obstacle = None
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        obstacle = "needs bf16, fp16 or fp32"
    elif not 16 <= head_dim <= WIDEST_HEAD:
        obstacle = f"needs a head width from 16 to {WIDEST_HEAD}"
    obstacles = {"cuda": hopper.obstacle(device, dtype, head_dim), "triton": obstacle}
    return choose("attention", requested, device, obstacles)


def document_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, backend: str = "auto") -> Tensor:
    """Causal attention in which query t sees the keys from `starts[b, t]` to t.

    q is [batch, heads, seq, dim], k and v are [batch, kv_heads, seq, dim], and starts is [batch, seq].
    A start is at most its own position, and starts never decrease along a row.
    """
    _check(q, k, v, starts)
    backend = select_backend(backend, q.device, q.dtype, q.shape[-1]).backend
    if backend == "torch":
        return masked_attention(q, k, v, starts, torch.arange(q.shape[2], device=q.device))
    return _forward(q, k, v, starts.int(), backend)[0]


def _check(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> None:
    matching = q.dim() == k.dim() == 4 and k.shape == v.shape and q.shape[3] == k.shape[3]
    if not (matching and starts.shape == q.shape[::2] == k.shape[::2]):
        raise ValueError(
            "expected q [batch, heads, seq, dim], k and v [batch, kv_heads, seq, dim] and starts "
            f"[batch, seq], got {tuple(q.shape)}, {tuple(k.shape)}, {tuple(v.shape)} "
            f"and {tuple(starts.shape)}"
        )
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"the {k.shape[1]} heads of k and v must divide the {q.shape[1]} heads of q")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if starts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"starts must be int32 or int64, got {starts.dtype}")
    if not q.device == k.device == v.device == starts.device:
        devices = f"{q.device}, {k.device}, {v.device} and {starts.device}"
        raise ValueError(f"q, k, v and starts must be on one device, got {devices}")


def _empty_heads(like: Tensor) -> Tensor:
    """A token's heads lie side by side in memory, as the projections around attention have them."""
    batch, heads, length, dim = like.shape
    return like.new_empty(batch, length, heads, dim).transpose(1, 2)


def _aligned(x: Tensor) -> Tensor:
    """x, or a copy of it if its rows cannot be read 16 bytes at a time."""
    offsets = x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3])
    readable = x.stride(3) == 1 and all(offset > 0 and offset % 16 == 0 for offset in offsets)
    return x if readable else _empty_heads(x).copy_(x)


@torch.library.custom_op("hydralm::attention", mutates_args=())
@on_operands_gpu
def _forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(q, k, v, starts, backend)
    if q.numel():
        kernels = importlib.import_module(_MODULES[backend])
        kernels.forward(*map(_aligned, (q, k, v)), starts.contiguous(), *outputs)
    return outputs


@_forward.register_fake
def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """The result, and log₂ of each query's softmax denominator."""
    return _empty_heads(q), q.new_empty(q.shape[:3], dtype=torch.float32)


@torch.library.custom_op("hydralm::attention_backward", mutates_args=())
@on_operands_gpu
def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    out: Tensor,
    log_sums: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(d_out, q, k, v)
    if q.numel():
        kernels = importlib.import_module(_MODULES[backend])
        operands = *map(_aligned, (d_out, q, k, v)), starts.contiguous(), _aligned(out), log_sums.contiguous()
        kernels.backward(*operands, *gradients)
    return gradients


@_backward.register_fake
def _empty_gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_heads(q), _empty_heads(k), _empty_heads(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.backend = inputs
    ctx.save_for_backward(*operands, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor, unused: None) -> tuple[Tensor | None, ...]:
    return *_backward(d_out, *ctx.saved_tensors, ctx.backend), None, None


_forward.register_autograd(_gradients, setup_context=_save)


# As in PyTorch's formulas for attention, each product counts whole, whatever the mask hides.
@register_flop_formula(torch.ops.hydralm.attention)
def _forward_flops(q: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * 2 * q[0] * q[1] * q[2] ** 2 * q[3]


@register_flop_formula(torch.ops.hydralm.attention_backward)
def _backward_flops(d_out: torch.Size, *_: Any, **__: Any) -> int:
    return 5 * 2 * d_out[0] * d_out[1] * d_out[2] ** 2 * d_out[3]
