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


def project_down(activations: Activations, expert_ids: Tensor, down: ExpertWeights, kernels: str) -> Tensor:
    return grouped.sum_slots(
        PRODUCTS[kernels].linear(activations.hidden, activations.segments, down), expert_ids, down.shape[0]
    )


def gradients(
    grad_y: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    activations: Activations,
    kernels: str,
    train_weights: bool,
) -> list[Tensor]:
    segments, hidden, both = activations
    assert both is not None
    products, top_k = PRODUCTS[kernels], expert_ids.shape[1]
    grad_both, terms = products.swiglu_gradients(grad_y, segments, down, top_k, both)
    grad_gates = terms.new_empty(expert_ids.shape)
    rows = products.linear(grad_both, segments, gate_up, transposed=True)
    grads = [grouped.sum_slots(rows, expert_ids, down.shape[0], terms, grad_gates), grad_gates]
    del rows, terms  # before the weight gradients, for a lower peak
    if train_weights:
        grads.append(products.weight_gradient(grad_both, x, segments, top_k, gather_left=False))
        del grad_both
        grads.append(products.weight_gradient(grad_y, hidden, segments, top_k, gather_left=True))
    return grads
