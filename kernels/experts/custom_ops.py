"""The GPU code as custom ops.

Weights are spelled out as the fields of `ExpertWeights`, and `kernels` is "triton", "hopper" or "fragments".
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.experts import fragments
from hydralm.kernels.experts.weights import ExpertWeights
from hydralm.kernels.hardware import on_operands_gpu


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read contiguous rows, 16 bytes at a time."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _weights(values: Tensor, scales: Tensor | None, prepacked: Tensor | None = None) -> ExpertWeights:
    scales, prepacked = (None if tensor is None else _aligned(tensor) for tensor in (scales, prepacked))
    return ExpertWeights(_aligned(values), scales, None, prepacked)


def _check_writable(out: Tensor) -> None:
    if not out.is_contiguous() or out.data_ptr() % 16:
        raise ValueError("the buffer to write must be contiguous, and start on a multiple of 16 bytes")


@torch.library.custom_op("hydralm::experts_prepack", mutates_args=("out",))
def prepack(blocks: Tensor, scales: Tensor, out: Tensor) -> None:
    _check_writable(out)
    fragments.prepack(_weights(blocks, scales), out)


@torch.library.custom_op("hydralm::experts_linear", mutates_args=("out", "status"))
@on_operands_gpu
def linear(
    x: Tensor,
    expert_ids: Tensor,
    values: Tensor,
    scales: Tensor | None,
    prepacked: Tensor | None,
    out: Tensor,
    status: Tensor | None,
    kernels: str,
) -> None:
    _check_writable(out)
    x, expert_ids, weights = _aligned(x), _aligned(expert_ids), _weights(values, scales, prepacked)
    slots_a_row = 1 if x.ndim == 3 else expert_ids.shape[1]
    if kernels == "fragments":
        fragments.linear(x, expert_ids, weights, slots_a_row, out, status)
        return
    from hydralm.kernels.experts import passes

    segments = passes.sort_slots(expert_ids, len(values))
    passes.PRODUCTS[kernels].linear(x, segments, weights, slots_a_row, out=out)
    out.masked_fill_(((expert_ids < 0) | (expert_ids >= len(values)))[..., None], torch.nan)


@torch.library.custom_op("hydralm::experts_infer", mutates_args=("status",))
@on_operands_gpu
def infer(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    gate_up_fragments: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_fragments: Tensor | None,
    status: Tensor | None,
    kernels: str,
) -> Tensor:
    x, expert_ids, gates = _aligned(x), _aligned(expert_ids), _aligned(gates)
    first = _weights(gate_up, gate_up_scales, gate_up_fragments)
    second = _weights(down, down_scales, down_fragments)
    if kernels == "fragments":
        return fragments.routed_experts(x, expert_ids, gates, first, second, status)
    from hydralm.kernels.experts import passes

    activations = passes.activate(x, expert_ids, gates, first, kernels, keep=False)
    return passes.project_down(activations, expert_ids, second, kernels)


@torch.library.custom_op("hydralm::experts_forward", mutates_args=())
@on_operands_gpu
def forward(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    gate_up_master: Tensor | None,
    gate_up_fragments: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_master: Tensor | None,
    down_fragments: Tensor | None,
    kernels: str,
) -> list[Tensor]:
    """The result, and then the fields of `Activations`. With fragments those are recomputed later instead."""
    x, expert_ids, gates = _aligned(x), _aligned(expert_ids), _aligned(gates)
    first = _weights(gate_up, gate_up_scales, gate_up_fragments)
    second = _weights(down, down_scales, down_fragments)
    if kernels == "fragments":
        return [fragments.routed_experts(x, expert_ids, gates, first, second, None)]
    from hydralm.kernels.experts import passes

    kept = passes.activate(x, expert_ids, gates, first, kernels, keep=True)
    return [passes.project_down(kept, expert_ids, second, kernels), *kept.tensors()]


@torch.library.custom_op("hydralm::experts_backward", mutates_args=())
@on_operands_gpu
def backward(
    grad_y: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    kept: list[Tensor],
    kernels: str,
    train_weights: bool,
) -> list[Tensor]:
    """The gradients of x and the gates, and with `train_weights` those of gate_up and down, in fp32."""
    from hydralm.kernels.experts import passes

    grad_y, x, expert_ids = _aligned(grad_y), _aligned(x), _aligned(expert_ids)
    first, second = _weights(gate_up, gate_up_scales), _weights(down, down_scales)
    if kept:
        activations = passes.Activations.of(kept)
    else:
        activations = passes.activate(x, expert_ids, _aligned(gates), first, kernels, keep=True)
    return passes.gradients(grad_y, x, expert_ids, first, second, activations, kernels, train_weights)


@infer.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


@forward.register_fake
def _(x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: Tensor, *args: Any) -> list[Tensor]:
    slots, (experts, outputs) = expert_ids.numel(), gate_up.shape[:2]
    order, starts = (x.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1))
    hidden, both = x.new_empty(slots, outputs // 2), x.new_empty(slots, outputs)
    kept = [order, starts, gates.new_empty(slots), hidden, both]
    return [x.new_empty(x.shape), *([] if args[-1] == "fragments" else kept)]


@backward.register_fake
def _(
    grad_y: Tensor, x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: Tensor, *args: Any
) -> list[Tensor]:
    (experts, outputs), width = gate_up.shape[:2], x.shape[1]
    weights = [(experts, outputs, width), (experts, width, outputs // 2)] if args[-1] else []
    return [x.new_empty(x.shape), *(gates.new_empty(shape) for shape in (gates.shape, *weights))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    gate_up, down = ExpertWeights(*inputs[3:7]), ExpertWeights(*inputs[7:11])
    ctx.save_for_backward(*inputs[:3], *gate_up[:2], *down[:2], *output[1:])
    ctx.trained = [master is not None and master.requires_grad for master in (gate_up.master, down.master)]
    ctx.kernels = "triton" if inputs[-1] == "fragments" else inputs[-1]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad_x, grad_gates, *weights = backward(
        grads[0], *saved[:7], list(saved[7:]), ctx.kernels, any(ctx.trained)
    )
    gate_up, down = (weights[index] if trained else None for index, trained in enumerate(ctx.trained))
    return grad_x, None, grad_gates, None, None, gate_up, None, None, None, down, None, None


forward.register_autograd(_differentiate, setup_context=_save)


@register_flop_formula(torch.ops.hydralm.experts_linear)
def _(x: torch.Size, ids: torch.Size, values: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * ids[0] * ids[1] * values[1] * x[-1]


@register_flop_formula([torch.ops.hydralm.experts_infer, torch.ops.hydralm.experts_forward])
def _(
    x: torch.Size, ids: torch.Size, gates: torch.Size, gate_up: torch.Size, *args: Any, **kwargs: Any
) -> int:
    return 3 * ids[0] * ids[1] * gate_up[1] * x[1]


@register_flop_formula(torch.ops.hydralm.experts_backward)
def _(
    y: torch.Size,
    x: torch.Size,
    ids: torch.Size,
    gates: torch.Size,
    gate_up: torch.Size,
    *args: Any,
    **kwargs: Any,
) -> int:
    return (6 if args[-1] else 3) * ids[0] * ids[1] * gate_up[1] * x[1]
