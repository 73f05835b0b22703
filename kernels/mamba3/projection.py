"""The layer between its two projections as one op, for the CUDA backend.

The scans read z and v where the input projection left them, and write their gradients into that of the
projection. One kernel makes all other operands, and one more fills in the rest of the gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.column_sums import column_sums
from hydralm.kernels.documents import document_starts
from hydralm.kernels.hardware import on_operands_gpu
from hydralm.kernels.mamba3 import gpu
from hydralm.kernels.mamba3.operands import Mamba3Inputs, Mamba3Weights


class Layout(NamedTuple):
    """The projection's columns are z, v, k, q, Δ, A, the trapezoid and the angles, and then padding."""

    heads: int
    head_dim: int
    rank: int
    groups: int
    state_size: int
    angles: int
    pairing: str
    normalize: bool
    min_decay_rate: float
    eps: float  # of the norms of k and q

    @property
    def key_width(self) -> int:
        return self.rank * self.groups * self.state_size

    def z_and_v(self, projected: Tensor) -> tuple[Tensor, ...]:
        return projected[..., : 2 * self.heads * self.head_dim].unflatten(-1, (2, self.heads, -1)).unbind(2)


def mamba3_of_projection(
    projected: Tensor, k_norm: Tensor, q_norm: Tensor, dt_bias: Tensor, weights: Mamba3Weights,
    doc_ids: Tensor | None, layout: Layout,
) -> Tensor:  # fmt: skip
    """y [B, T, H, P], from [B, T, a multiple of 8 columns]."""
    if doc_ids is not None and doc_ids.device != projected.device:
        raise ValueError(f"mamba3: doc_ids is on {doc_ids.device} but the input is on {projected.device}")
    own = [weight.float() for weight in (k_norm, q_norm, dt_bias)]
    stacked = gpu.stack_biases(weights), gpu.stack_gains(weights, layout.head_dim)
    return _forward([projected, *own, *stacked], document_starts(doc_ids, projected), *layout)[0]


@on_operands_gpu
def inputs_of_projection(
    projected: Tensor, k_norm: Tensor, q_norm: Tensor, dt_bias: Tensor, layout: Layout
) -> Mamba3Inputs:
    """The op's inputs in two launches, for decoding without a compiler. They have no gradients."""
    own = (weight.float() for weight in (k_norm, q_norm, dt_bias))
    keys, rates, angles = _make_operands(layout, projected, *own)
    (k, q), (z, v) = keys.unbind(2), layout.z_and_v(projected)
    adt, dt, trap = rates.permute(2, 0, 3, 1).contiguous()
    return Mamba3Inputs(q, k, v, adt, dt, trap, angles, z)


_LAYOUT = ", ".join(f"{kind.__name__} {name}" for name, kind in Layout.__annotations__.items())


@torch.library.custom_op(
    "hydralm::mamba3_layer",
    mutates_args=(),
    schema=f"(Tensor[] inputs, Tensor starts, {_LAYOUT}) -> Tensor[]",
)
@on_operands_gpu
def _forward(inputs: list[Tensor], starts: Tensor, *fields: Any) -> list[Tensor]:
    """y, and for the backward pass the states, keys, rates and angles."""
    layout = Layout(*fields)
    made = _make_operands(layout, *inputs[:4])
    y, _, states = _scans(inputs, made, starts, layout).forward(None)
    return [y, states, *made]


@torch.library.custom_op(
    "hydralm::mamba3_layer_backward",
    mutates_args=(),
    schema=f"(Tensor[] inputs, Tensor starts, Tensor[] kept, Tensor d_y, {_LAYOUT}) -> Tensor[]",
)
@on_operands_gpu
def _backward(
    inputs: list[Tensor], starts: Tensor, kept: list[Tensor], d_y: Tensor, *fields: Any
) -> list[Tensor]:
    """The gradients of the projection, of each row's norm and `dt_bias` in one, of biases and of gains."""
    from hydralm.kernels.mamba3 import projection_kernels as kernels

    layout, projected, (states, *made) = Layout(*fields), inputs[0], kept
    d_projected, sums = projected.new_empty(projected.shape), kernels.empty_sums(projected, layout)
    d_q, d_k, _, _, d_rates, d_angles, d_biases, d_gains, _ = _scans(inputs, made, starts, layout).backward(
        states, d_y, None, *layout.z_and_v(d_projected)
    )
    gradients = d_k, d_q, d_rates, d_angles, d_projected, sums
    kernels.launch(kernels.mamba3_projection_gradient, layout, *inputs[:4], *gradients)
    return [d_projected, *column_sums(sums), d_biases, d_gains]


def _make_operands(layout: Layout, projected: Tensor, *own: Tensor) -> list[Tensor]:
    """`own` are the two norms' weights and `dt_bias`, in fp32."""
    from hydralm.kernels.mamba3 import projection_kernels as kernels

    made = _empty_operands(projected, layout)
    kernels.launch(kernels.mamba3_make_operands, layout, projected, *own, *made)
    return made


def _empty_operands(projected: Tensor, layout: Layout) -> list[Tensor]:
    """k and q in one, the rates and the angles."""
    batch, length, _ = projected.shape
    return [
        projected.new_empty(batch, length, 2, layout.rank, layout.groups, layout.state_size),
        projected.new_empty(batch, layout.heads, 3, length, dtype=torch.float32),
        projected.new_empty(batch, length, 1, layout.angles),
    ]


def _operands(inputs: list[Tensor], made: list[Tensor], starts: Tensor, layout: Layout) -> list[Tensor]:
    """As `gpu.py` describes them."""
    (projected, *_, biases, gains), (keys, rates, angles) = inputs, made
    (k, q), (z, v) = keys.unbind(2), layout.z_and_v(projected)
    return [q, k, v, z, rates, angles, biases, gains, starts]


def _scans(inputs: list[Tensor], made: list[Tensor], starts: Tensor, layout: Layout) -> Any:
    return gpu.scans_of(_operands(inputs, made, starts, layout), layout.pairing, layout.normalize, "cuda")


@_forward.register_fake
def _(inputs: list[Tensor], starts: Tensor, *fields: Any) -> list[Tensor]:
    layout = Layout(*fields)
    made = _empty_operands(inputs[0], layout)
    y, _, states = gpu.empty_results(*_operands(inputs, made, starts, layout))
    return [y, states, *made]


@_backward.register_fake
def _(inputs: list[Tensor], starts: Tensor, kept: list[Tensor], d_y: Tensor, *fields: Any) -> list[Tensor]:
    layout, (projected, *_, biases, gains) = Layout(*fields), inputs
    sums = gains.new_empty(2 * layout.key_width + layout.heads)
    return [x.new_empty(x.shape) for x in (projected, sums, biases, gains)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.layout = Layout(*inputs[2:])
    ctx.save_for_backward(*inputs[0], inputs[1], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    layout, saved = ctx.layout, list(ctx.saved_tensors)
    d_projected, sums, *d_stacked = _backward(saved[:6], saved[6], saved[7:], gradients[0], *layout)
    d_norms = sums[: -layout.heads].view(2, -1, layout.state_size).sum(1)
    return [d_projected, *d_norms, sums[-layout.heads :], *d_stacked], None, *(None for _ in layout)


_forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.hydralm.mamba3_layer)
def _flops(input_shapes: list[torch.Size], tokens: torch.Size, *fields: Any, **named: Any) -> int:
    layout = Layout(*fields)
    return gpu.scan_flops((*tokens, layout.rank, layout.groups, layout.state_size), (*tokens, *layout[:2]))


@register_flop_formula(torch.ops.hydralm.mamba3_layer_backward)
def _(
    input_shapes: list[torch.Size], tokens: torch.Size, kept: Any, d_y: Any, *fields: Any, **named: Any
) -> int:
    return 2 * _flops(input_shapes, tokens, *fields)
