"""The backward formula of the GPU backends."""

from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.experts import custom_ops
from hydralm.kernels.experts.weights import ExpertWeights
from hydralm.kernels.gradients import main_grad_of


def routed_experts(
    x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: ExpertWeights, down: ExpertWeights, kernels: str
) -> Tensor:
    totals = (None if weights.master is None else main_grad_of(weights.master) for weights in (gate_up, down))
    # A compiler sums each token's slots in the kernel that adds the shared expert, which saves a pass.
    summed = kernels == "fragments" or not torch.compiler.is_compiling()
    return _RoutedExperts.apply(kernels, summed, x, expert_ids, gates, *gate_up, *down, *totals)


def _routed(expert_ids: Tensor, experts: int) -> Tensor:
    return (expert_ids >= 0) & (expert_ids < experts)


def _sum_slots(rows: Tensor, routed: Tensor) -> Tensor:
    """Of rows [tokens, k, width], as the kernel of that name does."""
    first, *others = rows.float().unbind(1)
    # Compiled by PyTorch 2.11, a last cast that did nothing would give `backward` zeros.
    return sum(others, first).to(rows.dtype).where(routed.all(1, keepdim=True), torch.nan)


class _RoutedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: str, summed: bool, x: Tensor, expert_ids: Tensor, gates: Tensor, *fields: Any
    ) -> Tensor:
        gate_up, down = ExpertWeights(*fields[:4]), ExpertWeights(*fields[4:8])
        first, second = ((w.values, w.scales, w.fragments) for w in (gate_up, down))
        y, *kept = custom_ops.forward(x, expert_ids, gates, *first, *second, kernels, summed)
        ctx.save_for_backward(x, expert_ids, gates, *first[:2], *second[:2], *kept)
        ctx.kernels, ctx.summed = "triton" if kernels == "fragments" else kernels, summed
        ctx.gate_up_total, ctx.down_total = fields[8:]
        ctx.trained = [w.master is not None and w.master.requires_grad for w in (gate_up, down)]
        return y if summed else _sum_slots(y, _routed(expert_ids, down.shape[0]))

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, expert_ids, gates, gate_up, gate_up_scales, down, down_scales, *kept = ctx.saved_tensors
        if not kept:
            kept = custom_ops.activate(x, expert_ids, gates, gate_up, gate_up_scales, ctx.kernels)
        order, starts, _, hidden, _ = kept
        grad_y, weights = grad_y.contiguous(), (gate_up, gate_up_scales, down, down_scales)
        grad_x, grad_gates, grad_both = custom_ops.backward(
            grad_y, expert_ids, *weights, kept, ctx.kernels, ctx.summed
        )
        if not ctx.summed:
            routed = _routed(expert_ids, len(down))
            grad_x, grad_gates = _sum_slots(grad_x, routed), grad_gates.where(routed, torch.nan)

        def weight_gradient(
            left: Tensor, right: Tensor, gather_left: bool, total: Tensor | None
        ) -> Tensor | None:
            if total is None:
                return custom_ops.weight_gradient(left, right, order, starts, gather_left, ctx.kernels)
            custom_ops.add_weight_gradient(left, right, order, starts, gather_left, ctx.kernels, total)
            return None

        grad_gate_up = weight_gradient(grad_both, x, False, ctx.gate_up_total) if ctx.trained[0] else None
        del grad_both  # for a lower peak
        grad_down = weight_gradient(grad_y, hidden, True, ctx.down_total) if ctx.trained[1] else None
        first, second = (None, None, grad_gate_up, None), (None, None, grad_down, None)  # as in ExpertWeights
        return None, None, grad_x, None, grad_gates, *first, *second, None, None
