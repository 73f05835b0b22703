"""Mamba-3 in the table of ops.

The shape has heads, head_dim, state_size, rank, groups, angles, pairing and output_norm.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Shape, Tensors, Work
from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3Weights, hopper, mamba3, select_backend
from hydralm.kernels.mamba3.projection import Layout

EFFICIENCY = {"cuda": Efficiency(0.16, 0.16), "triton": Efficiency(0.08, 0.08)}


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    sizes = {name: shape[name] for name in ("rank", "state_size", "head_dim")}
    return select_backend(requested, device, dtype, **sizes)


def operands(tensors: Tensors) -> tuple[Mamba3Inputs, Mamba3Weights]:
    inputs = Mamba3Inputs._make([tensors[name] for name in Mamba3Inputs._fields])
    return inputs, Mamba3Weights._make([tensors.get(name) for name in Mamba3Weights._fields])


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    heads, rank, head_dim, state_size = shape["heads"], shape["rank"], shape["head_dim"], shape["state_size"]
    dt = F.softplus(batch.noise(heads, dtype=torch.float32) - 4)
    rows = {
        **{name: batch.activation(rank, shape["groups"], state_size) for name in ("q", "k")},
        **{name: batch.activation(heads, head_dim) for name in ("v", "z")},
        "adt": (-dt * (0.5 + torch.rand_like(dt))).requires_grad_(),
        "dt": dt.requires_grad_(),
        "trap": batch.activation(heads),
        "angles": batch.activation(1, shape["angles"]),
        "doc_ids": batch.doc_ids(),
    }
    sizes = {"skip": (heads,), **dict.fromkeys(("q_bias", "k_bias"), (heads, rank, state_size))}
    if rank > 1:
        sizes |= dict.fromkeys(("v_up", "z_up", "down"), (heads, rank, head_dim))
    if shape["output_norm"]:
        sizes["norm"] = (heads, head_dim)

    def run(t: Tensors, backend: str) -> Tensor:
        return mamba3(*operands(t), pairing=shape["pairing"], doc_ids=t.get("doc_ids"), backend=backend)[0]

    weights = {name: batch.weight(*size, std=0.3, mean=1.0) for name, size in sizes.items()}
    yield Case("mamba3", MAMBA3.backends, run, rows, weights, batch.noise(heads, head_dim))


def _forward_cost(flops: int, *arguments: Any) -> Work:
    return Work(EFFICIENCY[arguments[-1]], flops)


def _backward_cost(flops: int, tensors: list[Tensor], states: Tensor, *arguments: Any) -> Work:
    """The gradients of each head's q or k (half of it in Triton), of each rank's output and of the states."""
    q, _k, v, *_rest = tensors
    rank, groups, heads, backend = q.shape[2], q.shape[3], v.shape[2], arguments[-1]
    per_head = q.nbytes * heads // groups // (2 if backend == "triton" else 1)
    return Work(EFFICIENCY[backend], flops, per_head + v.nbytes * rank + states.nbytes)


def _layer_cost(flops: int, *arguments: Any) -> Work:
    return Work(EFFICIENCY["cuda"], flops, launches=5)


def _layer_backward_cost(
    flops: int, inputs: list[Tensor], starts: Tensor, kept: list[Tensor], d_y: Tensor, *fields: Any
) -> Work:
    """As above, and the gradients of q and k."""
    layout, (states, keys, *_) = Layout(*fields), kept
    members = layout.heads // layout.groups
    cluster = hopper.cluster_for(members, layout.rank, layout.state_size, 2 * layout.angles, layout.normalize)
    scratch = keys.nbytes // 2 * (members // cluster + 2) + d_y.nbytes * layout.rank + states.nbytes
    return Work(EFFICIENCY["cuda"], flops, scratch, launches=12)


_COSTS: dict[str, Any] = {
    "hydralm::mamba3_forward": _forward_cost,
    "hydralm::mamba3_backward": _backward_cost,
    "hydralm::mamba3_layer": _layer_cost,
    "hydralm::mamba3_layer_backward": _layer_backward_cost,
}
MAMBA3 = Op("mamba3", BACKENDS["mamba3"], _select, _cases, _COSTS)
