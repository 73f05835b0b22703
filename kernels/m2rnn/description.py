"""M2RNN in the table of ops.

The shape has heads, key_dim, value_dim, query_heads, key_heads, clip and clip_rule.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Shape, Tensors, Work
from hydralm.kernels.m2rnn import m2rnn, select_backend

EFFICIENCY = Efficiency(0.064, serial_step_seconds=0.155e-6)
TORCH_EFFICIENCY = Efficiency(0.001, serial_step_seconds=40e-6)  # a guess


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, dtype, shape["key_dim"], shape["value_dim"])


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    heads, value_dim = shape["heads"], shape["value_dim"]
    rows = {
        "q": batch.activation(shape["query_heads"], shape["key_dim"]),
        "k": batch.activation(shape["key_heads"], shape["key_dim"]),
        "v": batch.activation(heads, value_dim),
        "f": batch.noise(heads, dtype=torch.float32).sigmoid().requires_grad_(),
        "doc_ids": batch.doc_ids(),
    }

    def run(t: Tensors, backend: str) -> Tensor:
        operands = (t[name] for name in ("q", "k", "v", "f", "weight"))
        clipping = {"clip": shape["clip"], "clip_rule": shape["clip_rule"]}
        return m2rnn(*operands, doc_ids=t.get("doc_ids"), **clipping, backend=backend)[0]

    weights = {"weight": batch.weight(heads, value_dim, value_dim, std=value_dim**-0.5)}
    yield Case("m2rnn", M2RNN.backends, run, rows, weights, batch.noise(heads, value_dim))


def _cost(flops: int, tensors: list[Tensor], *rest: Any) -> Work:
    on_torch = any(isinstance(argument, str) and argument == "torch" for argument in rest)
    return Work(TORCH_EFFICIENCY if on_torch else EFFICIENCY, flops, serial_steps=tensors[0].shape[1])


def _layer_cost(flops: int, inputs: list[Tensor], *rest: Any) -> Work:
    return Work(EFFICIENCY, flops, serial_steps=inputs[0].shape[1], launches=4)


def _layer_backward_cost(
    flops: int, inputs: list[Tensor], doc_ids: Any, kept: list[Tensor], *rest: Any
) -> Work:
    """The gradients of all that the forward pass kept, but the checkpoints."""
    return Work(EFFICIENCY, flops, sum(x.nbytes for x in kept[:-1]), inputs[0].shape[1], launches=12)


_COSTS: dict[str, Any] = {
    "hydralm::m2rnn": _cost,
    "hydralm::m2rnn_backward": _cost,
    "hydralm::m2rnn_layer": _layer_cost,
    "hydralm::m2rnn_layer_backward": _layer_backward_cost,
}
M2RNN = Op("m2rnn", BACKENDS["m2rnn"], _select, _cases, _COSTS)
