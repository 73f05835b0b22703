"""Attention in the table of ops.

The shape has heads, kv_heads, head_dim and window (or None).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hydralm.kernels.attention import document_attention, select_backend
from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, Efficiency, MicroBatch, Op, Shape, Tensors, Work
from hydralm.kernels.documents import document_starts

EFFICIENCY = Efficiency(0.53, 0.39)


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, dtype, shape["head_dim"])


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    heads = {"q": shape["heads"], "k": shape["kv_heads"], "v": shape["kv_heads"]}
    rows = {name: batch.activation(count, shape["head_dim"]) for name, count in heads.items()}
    rows["starts"] = starts = document_starts(batch.doc_ids(), rows["q"])
    if shape["window"]:
        positions = torch.arange(batch.seq_len, device=batch.device, dtype=starts.dtype)
        rows["starts"] = starts.maximum(positions + 1 - shape["window"])

    def run(t: Tensors, backend: str) -> Tensor:
        q, k, v = (t[name].transpose(1, 2) for name in heads)
        return document_attention(q, k, v, t["starts"], backend)

    d_output = batch.noise(shape["heads"], shape["head_dim"]).transpose(1, 2)
    yield Case("attention", ATTENTION.backends, run, rows, d_output=d_output)


def _cost(products: int, flops: int, like_q: Tensor, *_: Any) -> Work:
    """Each product covers the causal half of the scores."""
    return Work(EFFICIENCY, products * like_q.numel() * like_q.shape[2])


_COSTS = {
    "hydralm::attention": partial(_cost, 2),
    "hydralm::attention_backward": partial(_cost, 5),
}
ATTENTION = Op("attention", BACKENDS["attention"], _select, _cases, _COSTS)
