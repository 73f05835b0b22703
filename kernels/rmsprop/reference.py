"""Row-wise RMSprop in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor


class Table(NamedTuple):
    weight: Tensor  # [rows, width]
    grad: Tensor
    norms: Tensor  # [rows, 1]: of the gradient's rows
    variance: Tensor  # [rows, 1]: the running mean square of each row's gradient


class Scalars(NamedTuple):
    """On the device, since numbers would be frozen into a CUDA graph."""

    lr: Tensor
    correction: Tensor  # 1 - beta ** steps, as in Adam
    grad_scale: Tensor  # divides the gradient
    found_inf: Tensor  # if it is not 0, nothing changes


def measure_rows(table: Table) -> None:
    torch.linalg.vector_norm(table.grad, dim=1, keepdim=True, out=table.norms)


def update(table: Table, scalars: Scalars, beta: float, eps: float) -> None:
    applied = scalars.found_inf == 0
    square = (table.norms / scalars.grad_scale).square() / table.weight.shape[1]
    variance = beta * table.variance + (1 - beta) * square
    rate = scalars.lr / scalars.grad_scale / ((variance / scalars.correction).sqrt() + eps)
    table.variance.copy_(variance.where(applied, table.variance))
    # Few rows have a gradient, but a GPU would have to stop to tell the host which.
    rows = table.norms[:, 0].nonzero()[:, 0] if table.weight.is_cpu else slice(None)
    table.weight[rows] -= (rate[rows] * table.grad[rows]).where(applied, 0)
