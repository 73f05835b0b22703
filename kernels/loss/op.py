"""Joins the loss's reference and its GPU code."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels import fused_product
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.hardware import on_operands_gpu
from hydralm.kernels.loss.reference import head_cross_entropy_reference


def select_backend(requested: str, device: torch.device, dtype: torch.dtype, width: int = 8) -> Choice:
    obstacle = None if dtype in (torch.bfloat16, torch.float32) else "needs bf16 or fp32"
    obstacles = {"cuda": fused_product.obstacle(device, dtype, width), "triton": obstacle}
    return choose("loss", requested, device, obstacles)


def head_cross_entropy(
    hidden: Tensor, weight: Tensor, targets: Tensor, backend: str = "auto", *, cap: float | None = None
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T` against `targets`, in nats.

    hidden is [tokens, width], weight is [vocabulary, width] and targets is int64 [tokens], with -100
    where a token is not scored. The product is taken in hidden's dtype. With a `cap`, each logit z
    becomes cap · tanh(z / cap).
    """
    if hidden.dim() != 2 or weight.shape[1:] != hidden.shape[1:] or targets.shape != hidden.shape[:1]:
        raise ValueError(
            "expected hidden [tokens, width], weight [vocabulary, width] and targets [tokens], "
            f"got {tuple(hidden.shape)}, {tuple(weight.shape)} and {tuple(targets.shape)}"
        )
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"cap must be a positive, finite number or None, got {cap}")
    backend = select_backend(backend, hidden.device, hidden.dtype, hidden.shape[1]).backend
    if backend == "torch":
        return head_cross_entropy_reference(hidden, weight, targets, cap)
    with_gradients = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _chunked(hidden, weight, targets, with_gradients, cap, backend)[0]


@torch.library.custom_op("hydralm::head_cross_entropy", mutates_args=())
@on_operands_gpu
def _chunked(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_gradients: bool, cap: float | None, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from hydralm.kernels.loss.chunked import loss_and_gradients

    outputs = _empty_outputs(hidden, weight, targets, with_gradients, cap, backend)
    loss, factors, d_hidden, d_weight = outputs
    gradients = (d_hidden, d_weight) if with_gradients else None
    loss_and_gradients(hidden, weight, targets, loss, factors, gradients, cap, backend)
    return outputs


@_chunked.register_fake
def _empty_outputs(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_gradients: bool, cap: float | None, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        hidden.new_empty((), dtype=torch.float32),
        hidden.new_empty(len(hidden), dtype=torch.float32),
        hidden.new_empty(hidden.shape if with_gradients else (0,)),
        weight.new_empty(weight.shape if with_gradients else (0,), dtype=torch.float32),
    )


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, d_loss: Tensor, *unused: None) -> tuple[Tensor | None, ...]:
    factors, d_hidden, d_weight = ctx.saved_tensors
    d_hidden = (d_hidden * (factors * d_loss)[:, None]).to(d_hidden.dtype)
    return d_hidden, d_weight * d_loss, None, None, None, None


_chunked.register_autograd(_scale_gradients, setup_context=_save_gradients)


@register_flop_formula(torch.ops.hydralm.head_cross_entropy)
def _flops(
    hidden: torch.Size, weight: torch.Size, targets: torch.Size, with_gradients: bool, *_: Any, **__: Any
) -> int:
    return (6 if with_gradients else 2) * hidden[0] * weight.numel()
