"""The loss in the table of ops.

The shape has width, vocab_size and cap (or None).
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Shape, Tensors, Work
from hydralm.kernels.loss import head_cross_entropy, select_backend

CHUNK_BYTES = 2**28


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, dtype, shape["width"])


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    width, vocab_size = shape["width"], shape["vocab_size"]
    targets = torch.randint(vocab_size, (batch.rows, batch.seq_len), device=batch.device)
    rows = {"hidden": batch.activation(width), "targets": targets}
    weights = {"weight": batch.weight(vocab_size, width, std=width**-0.5)}

    def run(t: Tensors, backend: str) -> Tensor:
        hidden, targets = t["hidden"].flatten(0, 1), t["targets"].flatten()
        return head_cross_entropy(hidden, t["weight"], targets, backend, cap=shape["cap"])

    yield Case("loss", LOSS.backends, run, rows, weights, torch.ones((), device=batch.device))


def _cost(flops: int, hidden: Tensor, weight: Tensor, *_: Any) -> Work:
    """One chunk of logits, and the weight in their precision."""
    logits = min(CHUNK_BYTES, len(hidden) * len(weight) * hidden.itemsize)
    return Work(Efficiency(0.65), flops, logits + weight.numel() * hidden.itemsize)


LOSS = Op("loss", BACKENDS["loss"], _select, _cases, {"hydralm::head_cross_entropy": _cost})
