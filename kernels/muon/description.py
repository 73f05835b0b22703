"""Muon in the table of ops.

The shape has matrices, rows and columns, and the options polynomial, beta2 and cautious.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, MicroBatch, Op, Shape, Tensors
from hydralm.kernels.muon import Part, Rule, Scalars, iteration_dtype, prepare, select_backend
from hydralm.kernels.muon.reference import UPDATE_RMS

# The case's result is the new weights, since the iteration alone rounds by more than any op's tolerance in
# bf16. This is the size of a step beside theirs.
STEP_SHARE = 0.15


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, iteration_dtype(device))


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    size = shape["matrices"], shape["rows"], shape["columns"]
    weight, grad, momentum = torch.randn(3, *size, device=batch.device)
    values = Scalars(*torch.tensor([STEP_SHARE / UPDATE_RMS, 0.95, 1.0, 2.0, 0.0], device=batch.device))
    prepared: dict[object, tuple[Part, Scalars, list[Callable[[Scalars], None]]]] = {}

    def run(t: Tensors, backend: str) -> Tensor:
        dtype = t["grad"].dtype
        if (key := (backend, dtype, len(t["grad"]))) not in prepared:  # a run prepares once, too
            state = t["weight"].new_empty(3, *t["weight"].shape)
            variance = None if shape["beta2"] is None else torch.empty_like(state[0, :, :, :1])
            part = Part(state[0], state[1], state[2], variance, weight_decay=0.05)
            rule = Rule(dtype, shape["polynomial"], shape["beta2"], shape["cautious"])
            prepared[key] = (
                part,
                Scalars(*(v.to(state.dtype) for v in values)),
                prepare([part], rule, backend),
            )
        part, scalars, updates = prepared[key]
        for name, tensor in t.items():
            getattr(part, name).copy_(tensor)
        if part.variance is not None:
            part.variance.zero_()
        for update in updates:
            update(scalars)
        return part.weight.clone()

    yield Case(
        "muon", MUON.backends, run, {"weight": weight, "grad": grad.to(batch.dtype), "momentum": momentum}
    )


MUON = Op("muon", BACKENDS["muon"], _select, _cases)
