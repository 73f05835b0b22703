"""Row-wise RMSprop in the table of ops. The shape has rows and width."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, MicroBatch, Op, Shape, Tensors
from hydralm.kernels.rmsprop import Scalars, Table, measure_rows, select_backend, update

TOUCHED_SHARE = 0.25


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, torch.float32)


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    weight, grad = torch.randn(2, 1, shape["rows"], shape["width"], device=batch.device)
    variance, chance = torch.rand(2, 1, shape["rows"], 1, device=batch.device)
    values = torch.tensor([1.0, 0.5, 2.0, 0.0], device=batch.device)

    def run(t: Tensors, backend: str) -> Tensor:
        state = t["variance"][0]
        table = Table(t["weight"][0].clone(), t["grad"][0], torch.empty_like(state), state.clone())
        measure_rows(table, backend)
        update(table, Scalars(*values), beta=0.9, eps=1e-10, backend=backend)
        return table.weight[None]

    rows = {"weight": weight, "grad": grad * (chance < TOUCHED_SHARE), "variance": variance}
    yield Case("rmsprop", RMSPROP.backends, run, rows)


RMSPROP = Op("rmsprop", BACKENDS["rmsprop"], _select, _cases)
