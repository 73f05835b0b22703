"""The GPU backends as custom ops. Each set of weights is spelled out as the fields of `ExpertWeights`."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.experts import fragments
from hydralm.kernels.experts.weights import ExpertWeights


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read contiguous rows, 16 bytes at a time."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _weights(values: Tensor, scales: Tensor | None, prepacked: Tensor | None = None) -> ExpertWeights:
    return ExpertWeights(_aligned(values), None if scales is None else _aligned(scales), None, prepacked)


@torch.library.custom_op("hydralm::experts_prepack", mutates_args=("out",))
def prepack(blocks: Tensor, scales: Tensor, out: Tensor) -> None:
    fragments.prepack(_weights(blocks, scales), out)


@torch.library.custom_op("hydralm::experts_linear", mutates_args=("out", "status"))
def linear(
    x: Tensor,
    expert_ids: Tensor,
    values: Tensor,
    scales: Tensor | None,
    prepacked: Tensor | None,
    out: Tensor,
    status: Tensor | None,
    backend: str,
) -> None:
    x, expert_ids, weights = _aligned(x), _aligned(expert_ids), _weights(values, scales, prepacked)
    slots_a_row = 1 if x.ndim == 3 else expert_ids.shape[1]
    if backend == "fragments":
        fragments.linear(x, expert_ids, weights, slots_a_row, out, status)
        return
    from hydralm.kernels.experts import passes

    passes.PRODUCTS[backend].linear(
        x, passes.sort_slots(expert_ids, len(values)), weights, slots_a_row, out=out
    )
    out.masked_fill_(((expert_ids < 0) | (expert_ids >= len(values)))[..., None], torch.nan)


@torch.library.custom_op("hydralm::experts_infer", mutates_args=("status",))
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
    backend: str,
) -> Tensor:
    x, expert_ids, gates = _aligned(x), _aligned(expert_ids), _aligned(gates)
    first = _weights(gate_up, gate_up_scales, gate_up_fragments)
    second = _weights(down, down_scales, down_fragments)
    if backend == "fragments":
        return fragments.routed_experts(x, expert_ids, gates, first, second, status)
    from hydralm.kernels.experts import passes

    return passes.project_down(
        passes.activate(x, expert_ids, gates, first, backend, keep=False), expert_ids, second, backend
    )


@torch.library.custom_op("hydralm::experts_forward", mutates_args=())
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
    backend: str,
) -> list[Tensor]:
    """The result, and then the fields of `Activations`. The cuda backend keeps none: they are recomputed."""
    x, expert_ids, gates = _aligned(x), _aligned(expert_ids), _aligned(gates)
    first = _weights(gate_up, gate_up_scales, gate_up_fragments)
    second = _weights(down, down_scales, down_fragments)
    if backend == "fragments":
        return [fragments.routed_experts(x, expert_ids, gates, first, second, None)]
    from hydralm.kernels.experts import passes

    kept = passes.activate(x, expert_ids, gates, first, backend, keep=True)
    return [passes.project_down(kept, expert_ids, second, backend), *kept.tensors()]


@torch.library.custom_op("hydralm::experts_backward", mutates_args=())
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
    backend: str,
    train_weights: bool,
) -> list[Tensor]:
    """The gradients of x and the gates, and with `train_weights` those of gate_up and down, in fp32."""
    from hydralm.kernels.experts import passes

    grad_y, x, expert_ids = _aligned(grad_y), _aligned(x), _aligned(expert_ids)
    first, second = _weights(gate_up, gate_up_scales), _weights(down, down_scales)
    if kept:
        activations = passes.Activations.of(kept)
    else:
        activations = passes.activate(x, expert_ids, _aligned(gates), first, backend, keep=True)
    return passes.gradients(grad_y, x, expert_ids, first, second, activations, backend, train_weights)


@infer.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


@forward.register_fake
def _(x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: Tensor, *args: Any) -> list[Tensor]:
    slots, (experts, outputs) = expert_ids.numel(), gate_up.shape[:2]
    order, starts = (x.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1))
    kept = [
        order,
        starts,
        gates.new_empty(slots),
        x.new_empty(slots, outputs // 2),
        x.new_empty(slots, outputs),
    ]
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
    ctx.backend = "triton" if inputs[-1] == "fragments" else inputs[-1]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    grad_x, grad_gates, *weights = backward(
        grads[0], *saved[:7], list(saved[7:]), ctx.backend, any(ctx.trained)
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
