"""The MLP in the table of ops.

The shape has width, hidden and activation. Only relu2 has a kernel.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from hydralm.kernels.backend import Choice
from hydralm.kernels.choices import BACKENDS
from hydralm.kernels.description import Case, MicroBatch, Op, Shape, Tensors
from hydralm.kernels.mlp import relu2_mlp, select_backend


def _select(requested: str, device: torch.device, dtype: torch.dtype, shape: Shape) -> Choice:
    return select_backend(requested, device, dtype, shape["width"], shape["hidden"], shape["activation"])


def _cases(shape: Shape, batch: MicroBatch) -> Iterator[Case]:
    if shape["activation"] != "relu2":
        return
    width, hidden = shape["width"], shape["hidden"]
    weights = {
        "up": batch.weight(hidden, width, std=width**-0.5),
        "down": batch.weight(width, hidden, std=hidden**-0.5),
    }

    def run(t: Tensors, backend: str) -> Tensor:
        return relu2_mlp(t["x"], t["up"], t["down"], backend)

    yield Case("mlp", MLP.backends, run, {"x": batch.activation(width)}, weights, batch.noise(width))


MLP = Op("mlp", BACKENDS["mlp"], _select, _cases)
