"""What a benchmark case is, and how one is made from the table of ops."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from hydralm.checking.compare import differentiate, errors_of, excesses, reference, runner
from hydralm.common.comparison import TOLERANCES
from hydralm.kernels.description import Case, MicroBatch, Tensors
from hydralm.kernels.registry import OPS

Run = Callable[[], object]

DEVICE = torch.device("cuda")
ROWS, SEQ_LEN, WIDTH = 4, 4096, 1024
DOCUMENT_TOKENS = 300  # the mean, in a packed case
TOLERANCE = TOLERANCES[torch.bfloat16]
# Both sides round to bf16 in each of 32 sublayers, and a near tie may route a token another way.
MODEL_TOLERANCE = 5e-2

# The model of step_base and generate_base is a fixed workload, whatever the presets become.
BASE_MODEL = (
    "~model",
    f"model.pattern={'MEMEMEREMEMEME*E' * 2}",
    "model.width=1024",
    "model.vocab_size=32768",
    "model.streams={kind: dynamic, n: 4}",
    "model.mamba={rank: 4, state_size: 128, head_dim: 64}",
    "model.m2rnn={heads: 64, key_dim: 64, value_dim: 16}",
    "model.attention={heads: 8, kv_heads: 2, head_dim: 128, rope: false}",
    "model.moe={experts: 32, width: 512, top_k: 4, shared_width: 512, weights: mxfp4}",
    "model.mlp={width: 2560}",
)


@dataclasses.dataclass
class Workload:
    """One case with its inputs made. A case module maps names to factories of these, in `CASES`."""

    ours: Run
    check: Run  # raises unless `ours` matches the reference
    fallback: Run | None = None  # the torch backend, compiled
    peer: Run | None = None  # None when the peer's package is not installed
    graphed: bool = True  # replay a CUDA graph, so that the host's speed does not count
    cold_l2: bool = False


def micro_batch(rows: int = ROWS, seq_len: int = SEQ_LEN, packed: bool = False) -> MicroBatch:
    return MicroBatch(rows, seq_len, DEVICE, torch.bfloat16, seq_len / DOCUMENT_TOKENS if packed else 0)


def example(op: str, batch: MicroBatch, **shape: Any) -> Case:
    """The op's first case. Rows of one document have no ids, as a caller would pass none."""
    case = next(iter(OPS[op].cases(shape, batch)))
    rows = {name: tensor for name, tensor in case.rows.items() if name != "doc_ids" or batch.boundaries}
    return dataclasses.replace(case, rows=rows)


def with_rows(case: Case, **rows: Tensor) -> Case:
    return dataclasses.replace(case, rows={**case.rows, **rows})


def workload(
    case: Case,
    batch: MicroBatch,
    backend: str = "auto",
    *,
    compiled: bool = False,
    peer: Callable[[Tensors], Tensor] | None = None,
    peer_weights: Tensors | None = None,
) -> Workload:
    """`peer` takes the case's tensors, or its rows and `peer_weights`."""
    ours = runner(case, backend, compiled=compiled)

    def check() -> None:
        errors = errors_of(ours(), reference(case, batch))
        if wrong := excesses(errors, TOLERANCE):
            raise AssertionError(f"{wrong}; the relative errors are {errors}")

    tensors = {**case.rows, **(peer_weights or case.weights)}
    peers_run = partial(differentiate, peer, tensors, case.d_output) if peer else None
    return Workload(ours, check, runner(case, "torch", compiled=True), peers_run)


def layer_workload(make: Callable[..., nn.Module], backend: str) -> Workload:
    """A compiled layer at its initial weights, projections included, on packed documents."""
    batch = micro_batch(packed=True)
    with batch.device:
        layers = {name: make(backend=name) for name in ("torch", backend)}
    weights = dict(layers["torch"].named_parameters())

    def run(t: Tensors, name: str) -> Tensor:
        return functional_call(layers[name], {key: t[key] for key in weights}, (t["x"], t["doc_ids"]))

    rows = {"x": batch.activation(WIDTH), "doc_ids": batch.doc_ids()}
    case = Case("layer", (backend,), run, rows, weights, batch.noise(WIDTH))
    return workload(case, batch, backend, compiled=True)
