"""The routed experts in the table of ops.

The shape has experts, width, hidden, top_k, weights (bf16, mxfp4 or mxfp4_frozen) and scale_rule.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Shape, Tensors, Work
from hydralm.kernels.experts import ExpertWeights, prepack, routed_experts, select_backend
from hydralm.kernels.mxfp4 import Packed, quantise

DECODED_TOKENS = 4
EFFICIENCY = Efficiency(0.44, 0.23)
TORCH_EFFICIENCY = Efficiency(0.2, 0.2)  # a guess


def _matrices(shape: Shape) -> dict[str, tuple[int, int, int]]:
    experts, width, hidden = shape["experts"], shape["width"], shape["hidden"]
    return {"gate_up": (experts, 2 * hidden, width), "down": (experts, width, hidden)}


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    dense, meta = shape["weights"] == "bf16", torch.device("meta")
    weights = (
        ExpertWeights(torch.empty(size, device=meta)) if dense else ExpertWeights(*Packed.empty(size, meta))
        for size in _matrices(shape).values()
    )
    return select_backend(requested, device, dtype, *weights)


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    width, rule, packed = shape["width"], shape["scale_rule"], shape["weights"] != "bf16"
    masters = {name: batch.weight(*size, std=size[2] ** -0.5) for name, size in _matrices(shape).items()}
    stored = {
        name: ExpertWeights(*quantise(master, rule, backend="torch"))
        if packed
        else ExpertWeights(master.detach().to(batch.dtype))
        for name, master in masters.items()
    }
    prepacked = functools.cache(lambda name: prepack(stored[name]))

    def routed(tokens: MicroBatch) -> Tensors:
        gates, expert_ids = tokens.noise(shape["experts"], dtype=torch.float32).sigmoid().topk(shape["top_k"])
        return {"x": tokens.activation(width), "gates": gates.requires_grad_(), "expert_ids": expert_ids}

    def run(t: Tensors, backend: str) -> Tensor:
        matrices = (prepacked(name) if packed and backend == "cuda" else stored[name] for name in stored)
        gate_up, down = (
            each._replace(master=t.get(name)) for name, each in zip(stored, matrices, strict=True)
        )
        x, expert_ids, gates = (t[name].flatten(0, 1) for name in ("x", "expert_ids", "gates"))
        return routed_experts(x, expert_ids, gates, gate_up, down, backend=backend).view(t["x"].shape)

    def requantise(t: Tensors, backend: str) -> Tensor:
        blocks, scales = quantise(t["masters"], rule, backend=backend)
        return torch.cat([blocks.flatten(2), scales], dim=2)

    trained = {} if shape["weights"] == "mxfp4_frozen" else masters
    yield Case("experts", EXPERTS.backends, run, routed(batch), trained, batch.noise(width))
    decoded = MicroBatch(DECODED_TOKENS, 1, batch.device, batch.dtype)
    yield Case("experts decode", EXPERTS.backends, run, routed(decoded))
    if packed:
        yield Case("mxfp4", ("triton",), requantise, {"masters": masters["gate_up"]}, exact=True)


def _pass_cost(flops: int, x: Tensor, expert_ids: Tensor, *_: Any) -> Work:
    """Each slot's result, before a token's slots are summed."""
    return Work(EFFICIENCY, flops, x.nbytes * expert_ids.shape[1])


def _weight_gradient_cost(flops: int, *_: Any) -> Work:
    return Work(EFFICIENCY, flops)


def _torch_cost(flops: int, rows: Tensor, *_: Any) -> Work:
    """The torch backend pads its segments, and copies an expert's matrix for each page of rows."""
    return Work(TORCH_EFFICIENCY, flops, 3 * rows.nbytes)


_COSTS: dict[str, Any] = {
    "hydralm::experts_forward": _pass_cost,
    "hydralm::experts_backward": _pass_cost,
    "hydralm::experts_weight_gradient": _weight_gradient_cost,
    "hydralm::experts_add_weight_gradient": _weight_gradient_cost,
    "hydralm::segment_linear": _torch_cost,
    "hydralm::segment_outer": _torch_cost,
}
EXPERTS = Op("experts", BACKENDS["experts"], _select, _cases, _COSTS)
