"""The forward and the backward pass over sorted rows, with the products of either GPU backend."""

from typing import NamedTuple

from torch import Tensor

from hydralm.kernels.experts import grouped, hopper
from hydralm.kernels.experts.sort import Segments, sort_slots
from hydralm.kernels.experts.weights import ExpertWeights

PRODUCTS = {"triton": grouped, "hopper": hopper}


class Activations(NamedTuple):
    """What the backward pass needs of the forward one, in sorted rows."""

    segments: Segments
    hidden: Tensor  # silu(gate) · up, times the routing weight
    both: Tensor | None  # gate and up, interleaved

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (*self.segments, self.hidden, self.both) if tensor is not None]

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Activations":
        order, starts, gates, hidden, both = tensors
        return cls(Segments(order, starts, gates), hidden, both)


def activate(
    x: Tensor, expert_ids: Tensor, gates: Tensor, gate_up: ExpertWeights, kernels: str, keep: bool
) -> Activations:
    experts, outputs, _ = gate_up.shape
    segments = sort_slots(expert_ids, experts, gates)
    both = x.new_empty(gates.numel(), outputs) if keep else None
    return Activations(segments, PRODUCTS[kernels].swiglu(x, segments, gate_up, gates.shape[1], both), both)


def project_down(
    activations: Activations, expert_ids: Tensor, down: ExpertWeights, kernels: str, summed: bool = True
) -> Tensor:
    rows = PRODUCTS[kernels].linear(activations.hidden, activations.segments, down)
    return (
        grouped.sum_slots(rows, expert_ids, down.shape[0]) if summed else rows.unflatten(0, expert_ids.shape)
    )


def gradients(
    grad_y: Tensor,
    expert_ids: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activations: Activations,
    kernels: str,
    summed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    segments, _, both = activations
    assert both is not None
    products = PRODUCTS[kernels]
    grad_both, terms = products.swiglu_gradients(grad_y, segments, down, expert_ids.shape[1], both)
    rows = products.linear(grad_both, segments, gate_up, transposed=True)
    if not summed:
        return rows.unflatten(0, expert_ids.shape), terms.sum(-1), grad_both
    grad_gates = terms.new_empty(expert_ids.shape)
    return grouped.sum_slots(rows, expert_ids, down.shape[0], terms, grad_gates), grad_gates, grad_both
