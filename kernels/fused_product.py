"""Launches the kernels that are built on csrc/fused_product.cuh: matrix products with an epilogue."""

import ctypes
import math

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.alignment import aligned
from hydralm.kernels.hardware import gpu_of

TILE, BOX, CLUSTER, THREADS = 128, 64, 2, 384


def obstacle(device: torch.device, dtype: torch.dtype, *widths: int) -> str | None:
    if dtype != torch.bfloat16 or any(width % 8 or not width for width in widths):
        return "needs bf16, and widths that are multiples of 8"
    return nvrtc.hopper_obstacle(device)


def launch(
    kernel: nvrtc.Kernel,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    saved: Tensor | None = None,
    rest: tuple[object, ...] = (),
) -> None:
    """Fill `out`. The epilogue may read `saved`, of the same shape, and takes the arguments in `rest`."""
    (rows, columns), gpu = out.shape, gpu_of(out.device)
    if not out.numel():
        return
    left, right, saved = aligned(left), aligned(right), out if saved is None else aligned(saved)
    maps = map(kernel.tensor_map, (left, right, saved, out), (TILE, BOX, TILE, TILE))
    problem = (ctypes.c_int * 3)(rows, columns, left.shape[1])
    jobs = math.ceil(rows / (CLUSTER * TILE)) * math.ceil(columns / TILE)
    grid = (CLUSTER * min(jobs, gpu.multiprocessors // CLUSTER),)
    kernel.launch(grid, THREADS, problem, *maps, *rest, shared_memory=gpu.shared_memory)
