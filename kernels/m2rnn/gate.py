"""The layer's skip, gate and norm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.m2rnn.arguments import readable, rows, struct, widest_vector
from hydralm.kernels.m2rnn.cuda import select_backend

MAX_THREADS = 512
RUN = 16  # a block's tokens
VECTOR = 8  # the channels that a thread moves at once, where alignment allows


def gated_norm(
    y: Tensor, v: Tensor, gate: Tensor, skip: Tensor | None, weight: Tensor, eps: float, backend: str = "auto"
) -> Tensor:
    """rms((y + skip ⊙ v) ⊙ silu(gate)) ⊙ weight, for [batch, length, channels] and [channels] tensors."""
    skip = torch.zeros_like(weight) if skip is None else skip
    if not (y.dim() == 3 and y.shape == v.shape == gate.shape and y.shape[2:] == skip.shape == weight.shape):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (y, v, gate, skip, weight))
        raise ValueError(
            f"gated_norm: the shapes of y, v, gate, skip and weight do not fit together: {shapes}"
        )
    if not y.dtype == v.dtype == gate.dtype:
        raise ValueError(
            f"gated_norm: y, v and gate must have one dtype, not {y.dtype}, {v.dtype}, {gate.dtype}"
        )
    if select_backend(backend, y.device, y.dtype).backend == "cuda":
        return _forward(y, v, gate, skip.float(), weight.float(), eps)
    gated = torch.addcmul(y, skip, v) * F.silu(gate)
    return F.rms_norm(gated, weight.shape, weight.to(gated.dtype), eps).to(y.dtype)


def launch(
    name: str, skip: Tensor, weight: Tensor, eps: float, tensors: list[Tensor], *extra: Tensor
) -> None:
    """`tensors` are y, v and the gate, and then the kernel's own rows."""
    y, v, gate, *others = map(readable, tensors)
    skip, weight = skip.contiguous(), weight.contiguous()
    batch, length, channels = y.shape
    vector = widest_vector(VECTOR, y, v, gate, *others)
    threads = min(32 * math.ceil(channels / vector / 32), MAX_THREADS)
    macros = {"CHANNELS": channels, "THREADS": threads, "RUN": RUN, "VECTOR": vector}
    kernel = nvrtc.load("m2rnn_gate.cu", name, y.device, FP32=y.dtype == torch.float32, **macros)
    problem = struct(*rows(y), *rows(v), *rows(gate), skip, weight, length)
    arguments = problem, eps, *(struct(*rows(other)) for other in others), *extra
    kernel.launch((batch * math.ceil(length / RUN),), threads, *arguments)


def backward(skip: Tensor, weight: Tensor, eps: float, tensors: list[Tensor]) -> Tensor:
    """`tensors` are y, v, the gate, the output's gradient, and the places for y's and the gate's.

    Returns shares of the gradients of `skip` and `weight`.
    """
    batch, length, channels = tensors[0].shape
    sums = weight.new_empty(batch * math.ceil(length / RUN), 2, channels)
    launch("gate_backward", skip, weight, eps, tensors, sums)
    return sums


@torch.library.custom_op("hydralm::m2rnn_gate", mutates_args=())
def _forward(y: Tensor, v: Tensor, gate: Tensor, skip: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = y.new_empty(y.shape)
    launch("gate_forward", skip, weight, eps, [y, v, gate, out])
    return out


@torch.library.custom_op("hydralm::m2rnn_gate_backward", mutates_args=())
def _backward(
    grad_out: Tensor, y: Tensor, v: Tensor, gate: Tensor, skip: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of y and the gate, and as [2, channels] those of `skip` and `weight`."""
    grad_y, grad_gate = y.new_empty(y.shape), y.new_empty(y.shape)
    return grad_y, grad_gate, backward(skip, weight, eps, [y, v, gate, grad_out, grad_y, grad_gate]).sum(0)


@_forward.register_fake
def _(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


@_backward.register_fake
def _(grad_out: Tensor, y: Tensor, v: Tensor, gate: Tensor, skip: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return y.new_empty(y.shape), y.new_empty(y.shape), skip.new_empty(2, len(skip))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    y, v, gate, skip, weight = ctx.saved_tensors
    grad_y, grad_gate, sums = _backward(grad_out, y, v, gate, skip, weight, ctx.eps)
    # Left to torch, which compiles it into the sum with v's gradient from the recurrence.
    grad_v = (grad_y * skip).to(v.dtype)
    return grad_y, grad_v, grad_gate, sums[0], sums[1], None


_forward.register_autograd(_differentiate, setup_context=_save)
