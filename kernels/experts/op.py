"""The experts' entry points: they check their inputs and pick a backend."""

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.experts import reference
from hydralm.kernels.experts.weights import ExpertWeights


def select_backend(backend: str, device: torch.device, dtype: torch.dtype, *weights: ExpertWeights) -> Choice:
    return choose("experts", backend, device, {"triton": "is not written yet"})


def routed_experts(
    x: Tensor,
    expert_ids: Tensor,
    gates: Tensor,
    gate_up: ExpertWeights,
    down: ExpertWeights,
    *,
    backend: str = "auto",
) -> Tensor:
    select_backend(backend, x.device, x.dtype, gate_up, down)
    return reference.routed_experts(x, expert_ids, gates, gate_up.prepared(x.dtype), down.prepared(x.dtype))


def expert_linear(x: Tensor, expert_ids: Tensor, weights: ExpertWeights, *, backend: str = "auto") -> Tensor:
    select_backend(backend, x.device, x.dtype, weights)
    return reference.expert_linear(x, expert_ids, weights.prepared(x.dtype))
