"""Launches csrc/mhc_read.cu, which does the work of `project_forward` and `extract_forward` in one pass."""

import math

import torch
from torch import Tensor

from hydralm.kernels import nvrtc
from hydralm.kernels.hardware import gpu_of
from hydralm.kernels.mhc.gpu.strides import strided

WARPS = 8  # also the tokens in a stage
CHUNK = 8  # values in a 16-byte access
# At these limits fn takes 192 registers of each thread.
MAX_STREAMS, MAX_WIDTH = 4, 1024
STATIC_SHARED_BYTES = 18 * 1024


def obstacle(device: torch.device, dtype: torch.dtype, n: int, width: int) -> str | None:
    if dtype != torch.bfloat16:
        return f"needs bfloat16 streams, not {dtype}"
    if n > MAX_STREAMS or width > MAX_WIDTH or width % CHUNK:
        return (
            f"takes up to {MAX_STREAMS} streams, of a width up to {MAX_WIDTH} that is a multiple of {CHUNK}"
        )
    if _stages(device, n, width) < 2:
        return "needs more shared memory at this width"
    return nvrtc.obstacle(device) or None


def project_and_extract(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    epsilons: tuple[float, float, float],
) -> tuple[Tensor, Tensor, Tensor]:
    """The normed read, the mixes and the inverse RMS. `epsilons` are for the norm, pre and the mixes."""
    (batch, length, n, width), device = streams.shape, streams.device
    out = streams.new_empty(batch, length, width)
    mixes = streams.new_empty(batch, length, len(fn), dtype=torch.float32)
    inverse_rms = mixes.new_empty(batch, length)
    if not out.numel():
        return out, mixes, inverse_rms

    streams, strides = strided(_aligned(streams))
    stages, norm = _stages(device, n, width), (gain is not None) + (bias is not None)
    kernel = nvrtc.load(
        "mhc_read.cu", "mhc_read", device, N=n, WIDTH=width, ROWS=len(fn), STAGES=stages, NORM=norm
    )
    kernel.launch(
        (min(math.ceil(batch * length / WARPS), gpu_of(device).multiprocessors),),
        32 * WARPS,
        streams,
        *(stride // CHUNK for stride in strides),
        _aligned(fn),
        *(None if vector is None else vector.float() for vector in (base, scale, gain, bias)),
        out,
        mixes,
        inverse_rms,
        length,
        batch * length,
        *map(float, epsilons),
        shared_memory=stages * _stage_bytes(n, width),
    )
    return out, mixes, inverse_rms


def _stage_bytes(n: int, width: int) -> int:
    """As PITCH in the source: a token is rounded up to 128 bytes, and padded by 64."""
    return WARPS * ((2 * n * width + 127) // 128 * 128 + 64)


def _stages(device: torch.device, n: int, width: int) -> int:
    return min(4, (gpu_of(device).shared_memory - STATIC_SHARED_BYTES) // _stage_bytes(n, width))


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor or a copy, in which every row starts on a chunk."""
    if tensor.data_ptr() % 16 or any(stride % CHUNK for stride in tensor.stride()[:-1]):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
