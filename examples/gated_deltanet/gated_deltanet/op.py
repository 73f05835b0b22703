"""The gated delta rule, and its entry in hydralm's table of ops."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gated_deltanet.fla_backends import fla_delta_rule, obstacle
from gated_deltanet.reference import chunked_delta_rule
from hydralm import ops

NAME = "gated_delta_rule"
BACKENDS = ("fla", "fla_kda")


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    doc_ids: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Run S_t = α_t (I − β_t k_t k_tᵀ) S_{t−1} + β_t k_t v_tᵀ. Returns y_t = S_tᵀ q_t, and the last state.

    q and k are [batch, seq, heads, K], and v is [batch, seq, heads, V]. log α and β are [batch, seq, heads].
    A row's first document continues from `state`, fp32 [batch, heads, K, V], and the others from zero.
    """
    batch, _, heads, key_dim = k.shape
    shape = {"key_dim": key_dim, "value_dim": v.shape[-1]}
    backend = _select(backend, v.device, v.dtype, shape).backend
    if state is None:
        wide = torch.promote_types(v.dtype, torch.float32)
        state = v.new_zeros(batch, heads, key_dim, v.shape[-1], dtype=wide)
    operands = q, k, v, log_decay, beta, state, ops.document_starts(doc_ids, v)
    if backend != "torch":
        return fla_delta_rule(*operands, backend)
    with torch.autocast(v.device.type, enabled=False):  # it would round the state to bf16
        return chunked_delta_rule(*operands)


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Mapping[str, Any]) -> ops.Choice:
    obstacles = {
        name: obstacle(name, device, dtype, shape["key_dim"], shape["value_dim"]) for name in BACKENDS
    }
    return ops.choose(NAME, requested, device, obstacles)


def _cases(shape: Mapping[str, Any], batch: ops.MicroBatch) -> Iterator[ops.Case]:
    heads, key_dim, value_dim = shape["heads"], shape["key_dim"], shape["value_dim"]
    rows = {
        "q": F.normalize(batch.noise(heads, key_dim), dim=-1).requires_grad_(),
        "k": F.normalize(batch.noise(heads, key_dim), dim=-1).requires_grad_(),
        "v": batch.activation(heads, value_dim),
        "log_decay": F.logsigmoid(batch.noise(heads, dtype=torch.float32) + 4).requires_grad_(),
        "beta": batch.noise(heads).sigmoid().requires_grad_(),
        "doc_ids": batch.doc_ids(),
    }

    def run(tensors: Mapping[str, Tensor], backend: str) -> Tensor:
        return gated_delta_rule(**tensors, backend=backend)[0]

    yield ops.Case(NAME, BACKENDS, run, rows, d_output=batch.noise(heads, value_dim))


def _cost(products: int, flops: int, operands: list[Tensor], *_: Any) -> ops.Work:
    """The efficiency is a guess."""
    k, v = operands[1:3]
    return ops.Work(ops.Efficiency(0.1, 0.2), 2 * products * k.numel() * v.shape[-1])


_COSTS = {"gated_deltanet::forward": partial(_cost, 3), "gated_deltanet::backward": partial(_cost, 9)}
ops.register_op(ops.Op(NAME, BACKENDS, _select, _cases, _COSTS))
