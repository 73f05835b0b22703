"""Joins the reference and the GPU code. Both work in place, and never wait for the GPU."""

import math
from typing import Any

import torch

from hydralm.kernels.backend import Choice, choose
from hydralm.kernels.rmsprop import reference
from hydralm.kernels.rmsprop.reference import Scalars, Table

TILE_VALUES, LONGEST_STEP = 4096, 128


def select_backend(requested: str, device: torch.device, dtype: torch.dtype) -> Choice:
    return choose("rmsprop", requested, device, {"triton": None if dtype == torch.float32 else "needs fp32"})


def measure_rows(table: Table, backend: str = "auto") -> None:
    """Fill in `table.norms`, which clipping can use too."""
    if not _takes_triton(table, backend):
        reference.measure_rows(table)
    elif table.weight.numel():
        from hydralm.kernels.rmsprop.passes import row_norms

        grid, sizes = _tiling(table)
        row_norms[grid](table.grad, table.norms, **sizes)


def update(table: Table, scalars: Scalars, beta: float, eps: float, backend: str = "auto") -> None:
    """After `measure_rows`."""
    if not _takes_triton(table, backend):
        reference.update(table, scalars, beta, eps)
    elif table.weight.numel():
        from hydralm.kernels.rmsprop.passes import descend

        grid, sizes = _tiling(table)
        descend[grid](*table, *scalars, beta, eps, **sizes)


def _takes_triton(table: Table, backend: str) -> bool:
    shape = tuple(table.weight.shape)
    if [tuple(tensor.shape) for tensor in table] != [shape, shape, (shape[0], 1), (shape[0], 1)]:
        raise ValueError(
            f"RMSprop's {shape} table needs a like gradient, and a norm and variance for each row"
        )
    if not all(tensor.is_contiguous() and tensor.dtype == table.weight.dtype for tensor in table):
        raise ValueError(
            f"RMSprop's {shape} table, its gradient and its state must be contiguous, in one dtype"
        )
    return select_backend(backend, table.weight.device, table.weight.dtype).backend == "triton"


def _tiling(table: Table) -> tuple[tuple[int], dict[str, Any]]:
    rows, width = table.weight.shape
    step = min(LONGEST_STEP, 1 << (width - 1).bit_length())
    tile_rows = TILE_VALUES // step
    return (math.ceil(rows / tile_rows),), {"rows": rows, "WIDTH": width, "ROWS": tile_rows, "STEP": step}
