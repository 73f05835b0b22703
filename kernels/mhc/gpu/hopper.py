"""Launches csrc/mhc_forward.cu and mhc_backward.cu: a pending write and the next read, in one pass."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.alignment import aligned
from hydralm.kernels.hardware import H100, gpu_of

TILE = 8  # tokens
COLUMNS_PER_WARP = 32
PREPARERS = 128  # tokens for a block of `mhc_prepare`
STRIP = 32  # columns that a block of `mhc_totals` sums
# By the number of streams: the warps whose part of fn's gradient fits one multiprocessor's registers.
MOST_WARPS = {1: 12, 2: 12, 3: 8, 4: 8}
MOST_BLOCKS = 4  # in a cluster
SYSTEM_SHARED_BYTES = 1024  # for each block


def obstacle(device: torch.device, dtype: torch.dtype, n: int, width: int) -> str | None:
    gpu = gpu_of(device)
    if gpu.capability < H100.capability or gpu.shared_memory < H100.shared_memory:
        return "needs an H100 or a like GPU to fuse a write with a read"
    if dtype != torch.bfloat16:
        return f"needs bfloat16 streams, not {dtype}"
    if n not in MOST_WARPS or not _cluster(n, width):
        return f"cannot fuse a write with a read for {n} streams of width {width}"
    return nvrtc.obstacle(device) or None


def moments_per_token(n: int, rows: int) -> int:
    """The floats of `Moments` in the source."""
    return _padded(rows, 8) + _padded(n * (n + 1) // 2, 4)


def forward(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], epsilons: Sequence[float], iterations: int
) -> None:
    """The tensors are in the kernel's order. A collapse has 0 iterations, and only the first two outputs."""
    batch, length, n, width = inputs[0].shape
    if tokens := batch * length:
        tensors = *_operands(inputs), *outputs, *[None] * (6 - len(outputs))
        kernel = _load("forward", inputs[0].device, n, width, iterations)
        kernel.walk(tokens, *tensors, tokens, *map(float, epsilons))


def backward(
    inputs: Sequence[Tensor],
    moments: Tensor,
    d_outputs: Sequence[Tensor],
    d_inputs: Sequence[Tensor],
    epsilons: Sequence[float],
    iterations: int,
    *,
    accumulate: bool,
) -> None:
    """Fills `d_inputs`. With `accumulate`, it adds to those of the parameters."""
    streams, update, post, comb, fn, base, scale, gain = _operands(inputs)
    batch, length, n, width = streams.shape
    d_normed, d_written, d_post, d_comb = [*map(aligned, d_outputs), None, None, None][:4]
    kernel, tokens = _load("backward", streams.device, n, width, iterations), batch * length
    prepare, totals = (
        nvrtc.load("mhc_backward.cu", name, streams.device, **kernel.macros)
        for name in ("mhc_prepare", "mhc_totals")
    )
    clusters, preparers = kernel.clusters_for(tokens), math.ceil(tokens / PREPARERS)
    d_fn, d_gain = moments.new_empty(clusters, fn.numel()), moments.new_empty(clusters, width)
    d_base_scale = moments.new_empty(clusters + preparers, STRIP)
    partials = d_fn, d_base_scale, d_gain
    if tokens:
        # As `Prepared` in the source.
        prepared = moments.new_empty(tokens, _padded(n + n * n, 4) + _padded(len(fn), 8) + 4 * n + 4)
        maps = post, comb, base, scale, moments, d_post, d_comb, prepared, d_base_scale[clusters:]
        prepare.launch((preparers,), PREPARERS, *maps, tokens, *map(float, epsilons))
        given = streams, update, fn, scale, gain, prepared, d_normed, d_written
        kernel.walk(tokens, *given, *d_inputs[:4], *partials, tokens, overlap=True)
    strips, heights = (fn.numel() + width) // STRIP + 1, (clusters, len(d_base_scale))
    totals.launch((strips,), 8 * STRIP, *partials, *d_inputs[4:], *heights, accumulate, overlap=True)


def macros(direction: str, n: int, width: int, iterations: int) -> dict[str, int]:
    cluster = _cluster(n, width)
    warps = width // COLUMNS_PER_WARP // cluster
    blocks, stages = (2, 2) if direction == "forward" else (2 if 3 * warps <= MOST_WARPS[n] else 1, 3)
    shared = (H100.shared_memory + SYSTEM_SHARED_BYTES) // blocks - SYSTEM_SHARED_BYTES
    sizes = {"N": n, "WIDTH": width, "ITERATIONS": iterations}
    return sizes | {"CLUSTER": cluster, "BLOCKS": blocks, "STAGES": stages, "SHARED_BYTES": shared}


class _Walker(nvrtc.Kernel):
    """A kernel whose clusters are all on the GPU at once, and share out the tiles."""

    def __init__(self, name: str, device: torch.device, settings: dict[str, int]) -> None:
        architecture = "sm_{}{}".format(*gpu_of(device).capability).replace("sm_90", "sm_90a")  # as in `load`
        super().__init__(nvrtc.cached_cubin(f"{name}.cu", architecture, **settings), name, device)
        self.macros = settings
        self.cluster, self._shared_memory = settings["CLUSTER"], settings["SHARED_BYTES"]
        self._threads = settings["WIDTH"] // self.cluster
        self._resident = settings["BLOCKS"] * gpu_of(device).multiprocessors
        if self.cluster > 1:  # A cluster stays within one group of multiprocessors, whose sizes vary.
            config = self._driver.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = self.cluster, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
            config.sharedMemBytes = self._shared_memory
            with self._in_context():
                status, self._resident = self._driver.cuOccupancyMaxActiveClusters(self._function, config)
            if status or not self._resident:
                raise nvrtc.CudaError(f"no cluster of {name} fits this GPU ({status.name})")

    def clusters_for(self, tokens: int) -> int:
        return min(self._resident, math.ceil(tokens / TILE))

    def walk(self, tokens: int, *arguments: object, overlap: bool = False) -> None:
        grid = (self.clusters_for(tokens) * self.cluster,)
        self.launch(grid, self._threads, *arguments, shared_memory=self._shared_memory, overlap=overlap)


@functools.cache
def _load(direction: str, device: torch.device, n: int, width: int, iterations: int) -> _Walker:
    return _Walker(f"mhc_{direction}", device, macros(direction, n, width, iterations))


def _cluster(n: int, width: int) -> int:
    """The fewest blocks that can share a token's columns evenly, or 0."""
    for blocks in range(1, MOST_BLOCKS + 1):
        if width % (blocks * COLUMNS_PER_WARP) == 0 and width <= blocks * MOST_WARPS[n] * COLUMNS_PER_WARP:
            return blocks
    return 0


def _operands(inputs: Sequence[Tensor]) -> list[Tensor]:
    streams, update, *small = inputs
    return [
        aligned(streams),
        aligned(update.to(streams.dtype)),
        *(aligned(tensor.float()) for tensor in small),
    ]


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
