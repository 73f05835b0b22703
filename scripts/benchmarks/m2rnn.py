"""M2RNN, forward and backward: 64 heads, K 64, V 16, one q and one k head, clip 1."""

import importlib.util
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import TOLERANCE, WIDTH, Workload, example, layer_workload, micro_batch, workload
from hydralm.common.comparison import assert_close
from hydralm.kernels.description import Tensors
from hydralm.kernels.m2rnn import m2rnn
from hydralm.model.mixers.m2rnn import M2RNN, M2RNNConfig

SIZES = {"heads": 64, "key_dim": 64, "value_dim": 16}
SHAPE: dict[str, Any] = {**SIZES, "query_heads": 1, "key_heads": 1, "clip": 1.0, "clip_rule": "carry"}


def _authors(tensors: Tensors) -> Tensor:
    from xma.layers.m2rnn import m2rnn as peer

    operands = (tensors[name] for name in ("q", "k", "v", "weight", "f"))
    return peer(*operands, gradient_clipping=SHAPE["clip"])[0]


def op(rows: int = 4, seq_len: int = 4096, packed: bool = False) -> Workload:
    batch = micro_batch(rows, seq_len, packed)
    case = example("m2rnn", batch, **SHAPE)
    has_peer = not packed and importlib.util.find_spec("xma") is not None
    given = {**case.rows, **case.weights}
    in_bf16 = {name: given[name].detach().bfloat16().requires_grad_() for name in ("f", "weight")}
    return workload(case, batch, "cuda", peer=_authors if has_peer else None, peer_weights=in_bf16)


def step(rows: int = 16) -> Workload:
    """One token, forward only."""
    batch = micro_batch(rows, 1)
    case = example("m2rnn", batch, **SHAPE)
    tensors = [tensor.detach() for tensor in (*case.rows.values(), *case.weights.values())]
    state = batch.noise(*SIZES.values())[:, 0].float().tanh()
    ours, fallback = (
        partial(m2rnn, *tensors, initial_state=state, backend=name) for name in ("cuda", "torch")
    )

    def check() -> None:
        for name, got, expected in zip(("y", "state"), ours(), fallback(), strict=True):
            assert_close(got, expected, TOLERANCE.output, name)

    return Workload(ours, check, torch.compile(lambda: fallback(), fullgraph=True))


CASES = {
    "m2rnn": op,
    "m2rnn_packed": partial(op, packed=True),
    "m2rnn_long": partial(op, 1, 16384),
    "m2rnn_step": step,
    "m2rnn_layer": partial(layer_workload, partial(M2RNN, WIDTH, M2RNNConfig(**SHAPE)), "cuda"),
}
