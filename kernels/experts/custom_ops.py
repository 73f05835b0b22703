"""The GPU code as custom ops.

Weights are spelled out as the fields of `ExpertWeights`, and `kernels` is "triton", "hopper" or "fragments".
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hydralm.kernels.alignment import aligned
from hydralm.kernels.experts import fragments
from hydralm.kernels.experts.weights import ExpertWeights
from hydralm.kernels.hardware import on_operands_gpu


def _weights(values: Tensor, scales: Tensor | None, prepacked: Tensor | None = None) -> ExpertWeights:
    scales, prepacked = (None if tensor is None else aligned(tensor) for tensor in (scales, prepacked))
    return ExpertWeights(aligned(values), scales, None, prepacked)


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
    x, expert_ids, weights = aligned(x), aligned(expert_ids), _weights(values, scales, prepacked)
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
    x, expert_ids, gates = aligned(x), aligned(expert_ids), aligned(gates)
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
    gate_up_fragments: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_fragments: Tensor | None,
    kernels: str,
    summed: bool,
) -> list[Tensor]:
    """The result, and then the fields of `Activations`. With fragments, `activate` makes those later.

    Unless it is `summed`, the result has a row for each slot, which is unwritten if its id is out of range.
    """
    x, expert_ids, gates = aligned(x), aligned(expert_ids), aligned(gates)
    first = _weights(gate_up, gate_up_scales, gate_up_fragments)
    second = _weights(down, down_scales, down_fragments)
    if kernels == "fragments":
        return [fragments.routed_experts(x, expert_ids, gates, first, second, None)]
    from hydralm.kernels.experts import passes

    kept = passes.activate(x, expert_ids, gates, first, kernels, keep=True)
    return [passes.project_down(kept, expert_ids, second, kernels, summed), *kept.tensors()]


@torch.library.custom_op("hydralm::experts_activate", mutates_args=())
@on_operands_gpu
def activate(
    x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: Tensor, gate_up_scales: Tensor | None, kernels: str
) -> list[Tensor]:
    from hydralm.kernels.experts import passes

    x, expert_ids, gates = map(aligned, (x, expert_ids, gates))
    return passes.activate(
        x, expert_ids, gates, _weights(gate_up, gate_up_scales), kernels, keep=True
    ).tensors()


@torch.library.custom_op("hydralm::experts_backward", mutates_args=())
@on_operands_gpu
def backward(
    grad_y: Tensor,
    expert_ids: Tensor,
    gate_up: Tensor,
    gate_up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    kept: list[Tensor],
    kernels: str,
    summed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the gates, and of gate and up in sorted rows. `summed` is as in `forward`."""
    from hydralm.kernels.experts import passes

    weights = _weights(gate_up, gate_up_scales), _weights(down, down_scales)
    activations = passes.Activations.of(kept)
    return passes.gradients(aligned(grad_y), aligned(expert_ids), *weights, activations, kernels, summed)


@torch.library.custom_op("hydralm::experts_weight_gradient", mutates_args=())
def weight_gradient(
    left: Tensor, right: Tensor, order: Tensor, starts: Tensor, gather_left: bool, kernels: str
) -> Tensor:
    """leftᵀ · right over each expert's rows, in fp32. One side has a row per token, and one is sorted."""
    out = _empty_weight_gradient(left, right, order, starts)
    _outer_products(left, right, order, starts, gather_left, kernels, out, add=False)
    return out


@torch.library.custom_op("hydralm::experts_add_weight_gradient", mutates_args=("total",))
def add_weight_gradient(
    left: Tensor, right: Tensor, order: Tensor, starts: Tensor, gather_left: bool, kernels: str, total: Tensor
) -> None:
    if total.dtype == torch.float32 and total.is_contiguous() and total.data_ptr() % 16 == 0:
        _outer_products(left, right, order, starts, gather_left, kernels, total, add=True)
    else:
        total += weight_gradient(left, right, order, starts, gather_left, kernels)


@on_operands_gpu
def _outer_products(
    left: Tensor,
    right: Tensor,
    order: Tensor,
    starts: Tensor,
    gather_left: bool,
    kernels: str,
    out: Tensor,
    add: bool,
) -> None:
    from hydralm.kernels.experts import passes

    segments, top_k = passes.Segments(order, starts, None), len(order) // len(left if gather_left else right)
    products = passes.PRODUCTS[kernels]
    products.weight_gradient(aligned(left), aligned(right), segments, top_k, gather_left, out, add)


@weight_gradient.register_fake
def _empty_weight_gradient(left: Tensor, right: Tensor, order: Tensor, starts: Tensor, *_: Any) -> Tensor:
    return left.new_empty(starts.shape[0] - 1, left.shape[1], right.shape[1], dtype=torch.float32)


def _empty_result(x: Tensor, expert_ids: Tensor, summed: bool) -> Tensor:
    return x.new_empty(x.shape if summed else (*expert_ids.shape, x.shape[1]))


@infer.register_fake
def _(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


@activate.register_fake
def _empty_activations(
    x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: Tensor, *_: Any
) -> list[Tensor]:
    slots, (experts, outputs) = expert_ids.numel(), gate_up.shape[:2]
    order, starts = (x.new_empty(size, dtype=torch.int32) for size in (slots, experts + 1))
    return [
        order,
        starts,
        gates.new_empty(slots),
        x.new_empty(slots, outputs // 2),
        x.new_empty(slots, outputs),
    ]


@forward.register_fake
def _(x: Tensor, expert_ids: Tensor, *args: Any) -> list[Tensor]:
    kernels, summed = args[-2:]
    kept = [] if kernels == "fragments" else _empty_activations(x, expert_ids, *args)
    return [_empty_result(x, expert_ids, summed), *kept]


@backward.register_fake
def _(grad_y: Tensor, expert_ids: Tensor, gate_up: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad_gates = grad_y.new_empty(expert_ids.shape, dtype=torch.float32)
    grad_both = grad_y.new_empty(expert_ids.numel(), gate_up.shape[1])
    return _empty_result(grad_y, expert_ids, args[-1]), grad_gates, grad_both


@register_flop_formula(torch.ops.hydralm.experts_linear)
def _(x: torch.Size, ids: torch.Size, values: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * ids[0] * ids[1] * values[1] * x[-1]


@register_flop_formula([torch.ops.hydralm.experts_infer, torch.ops.hydralm.experts_forward])
def _(
    x: torch.Size, ids: torch.Size, gates: torch.Size, gate_up: torch.Size, *args: Any, **kwargs: Any
) -> int:
    return 3 * ids[0] * ids[1] * gate_up[1] * x[1]


@register_flop_formula(torch.ops.hydralm.experts_backward)
def _(y: torch.Size, ids: torch.Size, gate_up: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 3 * ids[0] * ids[1] * gate_up[1] * y[1]


@register_flop_formula(
    [torch.ops.hydralm.experts_weight_gradient, torch.ops.hydralm.experts_add_weight_gradient]
)
def _(left: torch.Size, right: torch.Size, order: torch.Size, *args: Any, **kwargs: Any) -> int:
    return 2 * order[0] * left[1] * right[1]
