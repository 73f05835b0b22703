"""The cuda backend: warp-specialised kernels for Hopper, from csrc/attention_*.cu."""

import ctypes

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.hardware import gpu_of

OWNED, BOX, THREADS = 128, 64, 384


class _Problem(ctypes.Structure):
    _fields_ = (
        ("jobs_taken", ctypes.c_void_p),
        ("batch_size", ctypes.c_int),
        ("length", ctypes.c_int),
        ("section", ctypes.c_int),
    )


def obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    if dtype != torch.bfloat16 or head_dim not in (64, 128):
        return "needs bf16 heads of width 64 or 128"
    return nvrtc.hopper_obstacle(device)


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor, log_sums: Tensor) -> None:
    _launch("attention_forward.cu", "attend", starts.new_zeros(()), (q, k, v), starts, out, log_sums)


def backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor, log_sums: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor,
) -> None:  # fmt: skip
    batch, heads, length = log_sums.shape
    notes = log_sums.new_empty(batch, heads, 2, length + -length % OWNED)
    shared, counters = (notes, torch.empty_like(starts)), starts.new_zeros(2)
    inputs = q, k, v, d_out
    _launch(
        "attention_queries.cu", "query_gradients", counters[0], (*inputs, out), starts, log_sums, *shared, dq
    )
    _launch("attention_keys.cu", "key_gradients", counters[1], inputs, *shared, dk, dv)


def _launch(source: str, name: str, counter: Tensor, copied: tuple[Tensor, ...], *others: Tensor) -> None:
    """`copied` are the tensors that the copy engine reads, beginning with q and k."""
    q, k, *_ = copied
    batch, heads, length, dim = q.shape
    kernel = nvrtc.load(source, name, q.device, DIM=dim, HEADS=heads, GROUP=heads // k.shape[1])
    gpu, tiles = gpu_of(q.device), -(-length // OWNED)
    # With two jobs for each block in a section, its light jobs even out its heavy ones.
    problem = _Problem(counter.data_ptr(), batch, length, section=-(-2 * gpu.multiprocessors // tiles))
    grid = (min(gpu.multiprocessors, batch * heads * tiles),)
    maps = [kernel.tensor_map(x, BOX, l2_bytes=128) for x in copied]
    kernel.launch(grid, THREADS, *maps, problem, *others, shared_memory=gpu.shared_memory)
