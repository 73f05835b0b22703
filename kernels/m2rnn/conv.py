"""The layer's depthwise causal convolution and SiLU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.m2rnn.arguments import readable, rows, struct, widest_vector
from hydralm.kernels.m2rnn.cuda import select_backend

THREADS = 128
RUN = 32  # a thread's tokens
VECTOR = 4  # and its channels, where alignment allows


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, doc_ids: Tensor | None, backend: str = "auto"
) -> Tensor:
    """silu(bias + Σ_j weight[:, j] x[t - taps + 1 + j]), over the tokens of t's own document.

    x is [batch, length, channels], `weight` [channels, taps], and `doc_ids` int32 [batch, length].
    """
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    if x.dim() != 3 or weight.dim() != 2 or not x.shape[2:] == weight.shape[:1] == bias.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, weight, bias))
        raise ValueError(f"causal_conv: the shapes of x, weight and bias do not fit together: {shapes}")
    if doc_ids is not None and (doc_ids.shape != x.shape[:2] or doc_ids.dtype != torch.int32):
        raise ValueError(f"causal_conv: doc_ids must be int32, of shape {tuple(x.shape[:2])}")
    if select_backend(backend, x.device, x.dtype).backend == "torch":
        return _reference(x, weight, bias, doc_ids)
    return _forward(x, weight.float(), bias.float(), doc_ids)


def _reference(x: Tensor, weight: Tensor, bias: Tensor, doc_ids: Tensor | None) -> Tensor:
    continues = None if doc_ids is None else F.pad(doc_ids.diff() == 0, (1, 0))[..., None]
    *earlier, current = weight.unbind(1)
    total, shifted = torch.addcmul(bias, x, current), x
    for tap in reversed(earlier):
        shifted = F.pad(shifted, (0, 0, 1, -1))
        if continues is not None:
            shifted = shifted.where(continues, 0)
        total = torch.addcmul(total, shifted, tap)
    return F.silu(total).to(x.dtype)


def launch(
    name: str, weight: Tensor, bias: Tensor, doc_ids: Tensor | None, tensors: list[Tensor], *extra: object
) -> None:
    """`tensors` are x and then the kernel's own rows."""
    x, *others = map(readable, tensors)
    batch, length, channels = x.shape
    vector = widest_vector(VECTOR, x, *others)
    macros = {"TAPS": weight.shape[1], "RUN": RUN, "VECTOR": vector, "FP32": x.dtype == torch.float32}
    dense = [None if tensor is None else tensor.contiguous() for tensor in (doc_ids, weight, bias)]
    arguments = struct(*rows(x), *dense, *x.shape), *(struct(*rows(other)) for other in others), *extra
    blocks = math.ceil(batch * math.ceil(length / RUN) * channels / vector / THREADS)
    nvrtc.load("m2rnn_conv.cu", name, x.device, **macros).launch((blocks,), THREADS, *arguments)


def backward(
    weight: Tensor,
    bias: Tensor,
    doc_ids: Tensor | None,
    tensors: list[Tensor],
    skipped: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`tensors` are x, y's gradient and the place for x's. Returns shares of the weight's and the bias's.

    The product of the dense rows and the gain in `skipped` adds to the gradient of y's last channels.
    """
    batch, length, channels = tensors[0].shape
    sums = weight.new_empty(batch * math.ceil(length / RUN), weight.shape[1] + 1, channels)
    skip = (
        struct(*rows(skipped[0]), skipped[1], channels - len(skipped[1]))
        if skipped
        else struct(0, 0, 0, 0, channels)
    )
    launch("conv_backward", weight, bias, doc_ids, tensors, skip, sums)
    return sums


@torch.library.custom_op("hydralm::m2rnn_conv", mutates_args=())
def _forward(x: Tensor, weight: Tensor, bias: Tensor, doc_ids: Tensor | None) -> Tensor:
    y = x.new_empty(x.shape)
    launch("conv_forward", weight, bias, doc_ids, [x, y])
    return y


@torch.library.custom_op("hydralm::m2rnn_conv_backward", mutates_args=())
def _backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, doc_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x's gradient, and as [taps + 1, channels] the weight's and the bias's."""
    grad_x = x.new_empty(x.shape)
    return grad_x, backward(weight, bias, doc_ids, [x, grad_y, grad_x]).sum(0)


@_forward.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@_backward.register_fake
def _(grad_y: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape[1] + 1, len(weight))


def _differentiate(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, sums = _backward(grad_y, *ctx.saved_tensors)
    return grad_x, sums[:-1].T, sums[-1], None


_forward.register_autograd(
    _differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
