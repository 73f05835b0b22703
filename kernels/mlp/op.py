"""Joins the MLP's reference and its GPU code."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels import fused_product, nvrtc
from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.gradients import main_grad_of, weight_gradient
from hydralm.kernels.hardware import on_operands_gpu
from hydralm.kernels.mlp.reference import relu2_mlp_reference

FEWEST_TOKENS = 1024  # fewer make too few tiles to fill a GPU


def select_backend(
    requested: str, device: torch.device, dtype: torch.dtype, width: int, hidden: int, activation: str
) -> Choice:
    obstacle = None
    if activation != "relu2":
        obstacle = f"fuses only the activation relu2, not {activation}"
    elif dtype != torch.bfloat16 and (dtype != torch.float32 or requested == "auto"):
        obstacle = "needs bf16"  # fp32 is for checking the kernels, and is slower than cuBLAS
    elif width % 8 or hidden % 8:
        obstacle = f"needs widths that are multiples of 8, not {width} and {hidden}"
    obstacles = {"cuda": obstacle or fused_product.obstacle(device, dtype, width, hidden), "triton": obstacle}
    return choose("mlp", requested, device, obstacles)


def relu2_mlp(x: Tensor, up: Tensor, down: Tensor, backend: str = "auto") -> Tensor:
    """relu(x @ up.T)² @ down.T, in x's dtype.

    x is [..., width], up is [hidden, width] and down is [width, hidden].
    """
    if up.dim() != 2 or x.shape[-1:] != up.shape[1:] or down.shape != up.shape[::-1]:
        raise ValueError(
            "expected x [..., width], up [hidden, width] and down [width, hidden], "
            f"got {tuple(x.shape)}, {tuple(up.shape)} and {tuple(down.shape)}"
        )
    hidden, width = up.shape
    choice = select_backend(backend, x.device, x.dtype, width, hidden, "relu2")
    if choice.backend == "torch" or (backend == "auto" and x.numel() < FEWEST_TOKENS * width):
        return relu2_mlp_reference(x, up, down)
    totals = main_grad_of(up), main_grad_of(down)
    return _Fused.apply(x.reshape(-1, width), up, down, *totals, choice.backend).view(x.shape)


class _Fused(torch.autograd.Function):
    """Of the hidden layer it keeps only h = relu(z)², since the slope 2·relu(z) is 2√h."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, up_total: Tensor | None, down_total: Tensor | None,
        backend: str,
    ) -> Tensor:  # fmt: skip
        ctx.up_total, ctx.down_total, ctx.backend = up_total, down_total, backend
        up, down = up.to(x.dtype), down.to(x.dtype)
        h = _activate(x, up, backend)
        ctx.save_for_backward(x, up, down, h)
        return h @ down.T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, h = ctx.saved_tensors
        needs_x, needs_up, needs_down = ctx.needs_input_grad[:3]
        d_y = d_y.to(x.dtype).contiguous()  # autocast may have given y another dtype
        d_z = _activate_backward(d_y, down, h, ctx.backend)
        return (
            d_z @ up if needs_x else None,
            weight_gradient(d_z, x, ctx.up_total) if needs_up else None,
            weight_gradient(d_y, h, ctx.down_total) if needs_down else None,
            None,
            None,
            None,
        )


@torch.library.custom_op("hydralm::relu2_linear", mutates_args=())
@on_operands_gpu
def _activate(x: Tensor, up: Tensor, backend: str) -> Tensor:
    h = _empty_h(x, up, backend)
    _multiply(x.contiguous(), up.contiguous(), None, h, backend)
    return h


@_activate.register_fake
def _empty_h(x: Tensor, up: Tensor, backend: str) -> Tensor:
    return x.new_empty(x.shape[0], up.shape[0])


@torch.library.custom_op("hydralm::relu2_linear_backward", mutates_args=())
@on_operands_gpu
def _activate_backward(d_y: Tensor, down: Tensor, h: Tensor, backend: str) -> Tensor:
    d_z = _empty_d_z(d_y, down, h, backend)
    _multiply(d_y.contiguous(), down.contiguous(), h.contiguous(), d_z, backend)
    return d_z


@_activate_backward.register_fake
def _empty_d_z(d_y: Tensor, down: Tensor, h: Tensor, backend: str) -> Tensor:
    return h.new_empty(h.shape)


def _multiply(left: Tensor, weight: Tensor, h: Tensor | None, out: Tensor, backend: str) -> None:
    """Fill `out` with relu(left @ weight.T)² or, given h, with (left @ weight) · 2√h."""
    if backend == "cuda":
        kernel = nvrtc.load("mlp_products.cu", "relu2_product", out.device, BACKWARD=h is not None)
        fused_product.launch(kernel, left, weight, out, saved=h)
    else:
        from hydralm.kernels.mlp import products

        products.fused_product(left, weight, h, out)


@register_flop_formula([torch.ops.hydralm.relu2_linear, torch.ops.hydralm.relu2_linear_backward])
def _product_flops(left: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * left[0] * weight[0] * weight[1]
