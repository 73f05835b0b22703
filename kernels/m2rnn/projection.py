"""The layer between its two projections as one op, for the cuda backend.

Each kernel reads its columns of the input projection where they lie, and writes their gradient into that of
the projection, so nothing is concatenated.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels import nvrtc
from hydralm.kernels.column_sums import column_sums
from hydralm.kernels.m2rnn import conv, cuda, gate
from hydralm.kernels.m2rnn.arguments import rows, struct
from hydralm.kernels.m2rnn.inputs import Inputs, check_doc_ids

DECAY_THREADS, DECAY_RUN = 128, 8


class Parameters(NamedTuple):
    conv_weight: Tensor  # [channels, taps]
    conv_bias: Tensor
    log_a: Tensor  # [heads], as is the next
    dt_bias: Tensor
    weight: Tensor  # [heads, V, V]
    skip: Tensor  # [heads · V], as is the next
    norm: Tensor


class Layout(NamedTuple):
    """The projection's columns are q, k, v, the forget gate and the output gate, and then padding."""

    query_heads: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    clip: float
    clip_total: bool
    eps: float

    def widths(self) -> list[int]:
        """Of q, k and v."""
        return [self.query_heads * self.key_dim, self.key_heads * self.key_dim, self.heads * self.value_dim]

    def sections(self, projected: Tensor) -> tuple[Tensor, ...]:
        """q, k and v in one, the two gates and the padding."""
        widths = [sum(self.widths()), self.heads, self.heads * self.value_dim]
        return projected.split([*widths, projected.shape[2] - sum(widths)], 2)

    def by_head(self, qkv: Tensor) -> list[Tensor]:
        parts = zip(qkv.split(self.widths(), 2), self[:3], strict=True)
        return [part.unflatten(2, (heads, -1)) for part, heads in parts]


def m2rnn_of_projection(
    projected: Tensor, parameters: Parameters, doc_ids: Tensor | None, layout: Layout
) -> Tensor:
    """The output projection's input. K and V must be whole tiles."""
    check_doc_ids(doc_ids)
    inputs = [projected, *(parameter.float() for parameter in parameters)]
    training = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return _forward(inputs, doc_ids, training, *layout)[0]


_LAYOUT = ", ".join(f"{kind.__name__} {name}" for name, kind in Layout.__annotations__.items())


@torch.library.custom_op(
    "hydralm::m2rnn_layer",
    mutates_args=(),
    schema=f"(Tensor[] inputs, Tensor? doc_ids, bool training, {_LAYOUT}) -> Tensor[]",
)
def _forward(inputs: list[Tensor], doc_ids: Tensor | None, training: bool, *fields: Any) -> list[Tensor]:
    """The result, and for the backward pass the recurrence's q, k and v in one, f, y and checkpoints."""
    layout, (projected, *rest) = Layout(*fields), (x.contiguous() for x in inputs)
    own, (raw, decay, gates, _) = Parameters(*rest), layout.sections(projected)
    out, qkv, f, y, checkpoints = results = _empty_results(inputs, doc_ids, training, *fields)
    conv.launch("conv_forward", own.conv_weight, own.conv_bias, doc_ids, [raw, qkv])
    _launch_decay("decay_forward", decay, own, f)
    operands = _operands(qkv, f, own, doc_ids, layout)
    cuda.forward(operands, checkpoints if training else None, y.view(operands.v.shape))
    gate.launch("gate_forward", own.skip, own.norm, layout.eps, [y, operands.v.flatten(2), gates, out])
    return results


@torch.library.custom_op(
    "hydralm::m2rnn_layer_backward",
    mutates_args=(),
    schema=f"(Tensor[] inputs, Tensor? doc_ids, Tensor[] kept, Tensor grad_out, {_LAYOUT}) -> Tensor[]",
)
def _backward(
    inputs: list[Tensor], doc_ids: Tensor | None, kept: list[Tensor], grad_out: Tensor, *fields: Any
) -> list[Tensor]:
    """The gradients of the projection and of W; then those of each other kernel's parameters, in one."""
    layout, (projected, *rest) = Layout(*fields), (x.contiguous() for x in inputs)
    own, (raw, decay, gates, _), (qkv, f, y, checkpoints) = (
        Parameters(*rest),
        layout.sections(projected),
        kept,
    )
    operands = _operands(qkv, f, own, doc_ids, layout)
    grad_projected, grad_qkv, grad_y = (x.new_empty(x.shape) for x in (projected, qkv, y))
    grad_raw, grad_decay, grad_gates, padding = layout.sections(grad_projected)
    padding.zero_()

    gated = [y, operands.v.flatten(2), gates, grad_out, grad_y, grad_gates]
    gate_sums = gate.backward(own.skip, own.norm, layout.eps, gated)
    grad_f, weight_sums, _ = cuda.backward_into(
        layout.by_head(grad_qkv), operands, checkpoints, grad_y.view(operands.v.shape), None,
        layout.clip, layout.clip_total,
    )  # fmt: skip
    convolved = [raw, grad_qkv, grad_raw]
    conv_sums = conv.backward(own.conv_weight, own.conv_bias, doc_ids, convolved, skipped=(grad_y, own.skip))
    decay_sums = f.new_empty(len(f) * math.ceil(f.shape[1] / DECAY_RUN), 2, layout.heads)
    _launch_decay("decay_backward", decay, own, grad_f, struct(*rows(grad_decay)), decay_sums)
    return [grad_projected, *column_sums(weight_sums, conv_sums, decay_sums, gate_sums)]


def _operands(qkv: Tensor, f: Tensor, own: Parameters, doc_ids: Tensor | None, layout: Layout) -> Inputs:
    q, k, v = layout.by_head(qkv)
    # The CUDA kernels, unlike the reference, take no initial state for zeros.
    return Inputs(q, k, v, f, own.weight, None, doc_ids)  # type: ignore[arg-type]


def _launch_decay(name: str, x: Tensor, own: Parameters, *arguments: object) -> None:
    batch, length, heads = x.shape
    kernel = nvrtc.load("m2rnn_decay.cu", name, x.device, RUN=DECAY_RUN, FP32=x.dtype == torch.float32)
    blocks = math.ceil(batch * math.ceil(length / DECAY_RUN) * heads / DECAY_THREADS)
    kernel.launch((blocks,), DECAY_THREADS, struct(*rows(x), own.log_a, own.dt_bias, *x.shape), *arguments)


def _empty_results(
    inputs: list[Tensor], doc_ids: Tensor | None, training: bool, *fields: Any
) -> list[Tensor]:
    layout, own = Layout(*fields), Parameters(*inputs[1:])
    raw, decay, gates, _ = layout.sections(inputs[0])
    out, qkv, y = (x.new_empty(x.shape) for x in (gates, raw, gates))
    f = own.log_a.new_empty(decay.shape)
    checkpoints = (
        cuda.empty_checkpoints(_operands(qkv, f, own, doc_ids, layout)) if training else y.new_empty(0)
    )
    return [out, qkv, f, y, checkpoints]


_forward.register_fake(_empty_results)


@_backward.register_fake
def _(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    own = Parameters(*inputs[1:])
    channels, taps = own.conv_weight.shape
    shapes = own.weight.shape, (taps + 1, channels), (2, len(own.log_a)), (2, len(own.skip))
    return [inputs[0].new_empty(inputs[0].shape), *map(own.weight.new_empty, shapes)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, doc_ids, _, *ctx.layout = inputs
    ctx.save_for_backward(*tensors, doc_ids, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    grad_projected, grad_weight, of_conv, of_decay, of_gate = _backward(
        saved[:-5], saved[-5], saved[-4:], grads[0], *ctx.layout
    )
    grads = [grad_projected, of_conv[:-1].T, of_conv[-1], *of_decay, grad_weight, *of_gate]
    return grads, None, None, *(None for _ in ctx.layout)


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.hydralm.m2rnn_layer)
def _flops(shapes: list[torch.Size], doc_ids: Any, training: bool, *fields: Any, **_: Any) -> int:
    """As the recurrence counts them."""
    (batch, length, _columns), layout = shapes[0], Layout(*fields)
    return 2 * batch * length * layout.heads * layout.key_dim * layout.value_dim * (layout.value_dim + 2)


@register_flop_formula(torch.ops.hydralm.m2rnn_layer_backward)
def _(shapes: list[torch.Size], doc_ids: Any, kept: Any, grad_out: Any, *fields: Any, **_: Any) -> int:
    return 2 * _flops(shapes, doc_ids, True, *fields)
