"""Adding a weight's gradient to its total inside the kernel that computes it.

Autograd would write each micro-batch's gradient to memory, and then read it again to add it to `.grad`. A
parameter that has a main gradient, which is Megatron's name for such a total, lets a backward formula add to
that and return no gradient. Hooks on the parameter then see nothing, so this is not for FSDP or DDP.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

ALIGNMENT = 8  # cuBLAS is slow unless the sides of a product are multiples of this
_ATTRIBUTE = "hydralm_main_grad"  # Megatron's DDP sets `main_grad`, and still needs the gradients returned


def accumulate_in_place(parameters: Iterable[Tensor]) -> None:
    """From now on, each `.grad` must keep its address. Those that are missing are made."""
    for parameter in parameters:
        if parameter.requires_grad:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            # `.data` has a version counter of its own, where the views of one buffer share theirs.
            setattr(parameter, _ATTRIBUTE, parameter.grad.data)


def main_grad_of(weight: Tensor) -> Tensor | None:
    return getattr(weight, _ATTRIBUTE, None)


def weight_gradient(d_output: Tensor, x: Tensor, main_grad: Tensor | None) -> Tensor | None:
    """d_output.T @ x in fp32, for a backward formula to return. It is None if `main_grad` took it."""
    if main_grad is None:
        return _product(d_output, x)
    _add_product(main_grad, d_output, x)
    return None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, spare: int) -> Tensor:
    """x @ weight.T + bias in x's dtype, with `spare` rows of zeros added to the weight."""
    if (main_grad := main_grad_of(weight)) is None:
        return F.linear(x, _operand(weight, x.dtype, spare), bias)
    y = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, main_grad, spare).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def lookup(indices: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows of `table` at `indices`, in `dtype`."""
    if (main_grad := main_grad_of(table)) is None:
        return F.embedding(indices, table).to(dtype)
    return _Lookup.apply(indices, table, main_grad, dtype)


def _operand(weight: Tensor, dtype: torch.dtype, spare: int) -> Tensor:
    return F.pad(weight.to(dtype), (0, 0, 0, spare)) if spare else weight.to(dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, main_grad: Tensor, spare: int) -> Tensor:
        operand = _operand(weight, x.dtype, spare)
        ctx.save_for_backward(x, operand)
        ctx.main_grad = main_grad
        return x @ operand.T

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, operand = ctx.saved_tensors
        d_y = d_y.to(x.dtype)  # autocast may have given y another dtype
        _add_product(ctx.main_grad, d_y, x)
        return d_y @ operand if ctx.needs_input_grad[0] else None, None, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: Tensor, main_grad: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.main_grad = main_grad
        rows = F.embedding(indices, table)
        # Compiled by PyTorch 2.11, a cast that does nothing would give `backward` zeros.
        return rows if rows.dtype == dtype else rows.to(dtype)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[None, ...]:
        (indices,) = ctx.saved_tensors
        ctx.main_grad.index_add_(0, indices.flatten(), d_rows.flatten(0, -2).to(ctx.main_grad.dtype))
        return None, None, None, None


def _widening(x: Tensor) -> dict[str, Any]:
    return {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}


@torch.library.custom_op("hydralm::weight_gradient", mutates_args=())
def _product(d_output: Tensor, x: Tensor) -> Tensor:
    return torch.mm(d_output.T, x, out=_empty_product(d_output, x), **_widening(x))


@_product.register_fake
def _empty_product(d_output: Tensor, x: Tensor) -> Tensor:
    return x.new_empty(d_output.shape[1], x.shape[1], dtype=torch.float32)


@torch.library.custom_op("hydralm::add_weight_gradient", mutates_args=["total"])
def _add_product(total: Tensor, d_output: Tensor, x: Tensor) -> None:
    """Columns of `d_output` beyond the rows of `total` are padding."""
    if not x.is_cuda:  # a CPU has no product that widens
        d_output, x = d_output.float(), x.float()
    if len(total) % ALIGNMENT:
        total += _product(d_output, x)[: len(total)]
    else:
        torch.addmm(total, d_output[:, : len(total)].T, x, out=total, **_widening(x))


@register_flop_formula([torch.ops.hydralm.weight_gradient, torch.ops.hydralm.add_weight_gradient])
def _flops(*shapes: torch.Size, **_: Any) -> int:
    d_output, x = shapes[-2:]
    return 2 * d_output[0] * d_output[1] * x[1]
