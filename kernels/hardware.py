"""What the kernels need to know about the GPU they run on."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

__all__ = ["Gpu", "gpu_of", "on_operands_gpu", "why_no_gpu"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may ask for


# Triton's interpreter has no GPU to ask, and takes the paths of the smallest card we support.
RTX_3060 = Gpu(capability=(8, 6), multiprocessors=28, shared_memory=99 * 1024)
# A plan traces on the meta device, which must take every backend that a real GPU might.
H100 = Gpu(capability=(9, 0), multiprocessors=132, shared_memory=227 * 1024)
AMD_SHARED_MEMORY = 64 * 1024
# PyTorch's wheel for each major version of CUDA. It runs on every driver of that version or a later one.
WHEELS = {12: "cu126", 13: "cu130"}


@functools.cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return H100 if device.type == "meta" else RTX_3060
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        # AMD's numbers, such as 9.4, would pass for Hopper's. 8.0 stands for bf16 and nothing newer.
        return Gpu((8, 0), card.multi_processor_count, AMD_SHARED_MEMORY)
    return Gpu((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)


@torch.compiler.assume_constant_result
def _fields(device: torch.device) -> tuple[int, int, int, int]:
    gpu = _describe(device)
    return (*gpu.capability, gpu.multiprocessors, gpu.shared_memory)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU behind `device`. Compiled code sees it as a constant."""
    major, minor, multiprocessors, shared_memory = _fields(device)
    return Gpu((major, minor), multiprocessors, shared_memory)


def why_no_gpu() -> str | None:
    """For a PyTorch that sees no GPU: the cause and the fix, if it does not suit the NVIDIA driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (driver := _driver_version()):
        return None
    major, minor, built_for = driver // 1000, driver % 1000 // 10, torch.version.cuda
    if built_for and int(built_for.split(".")[0]) <= major:
        return None
    cause = f"this PyTorch is built {f'for CUDA {built_for}' if built_for else 'without CUDA'}"
    cause += f", and the NVIDIA driver supports CUDA {major}.{minor}"
    if major < min(WHEELS):
        return f"{cause}. Update the driver"
    index = f"https://download.pytorch.org/whl/{WHEELS[min(major, max(WHEELS))]}"
    return f"{cause}. Install its wheel: pip install --force-reinstall torch --index-url {index}"


def _driver_version() -> int:
    """The newest CUDA that the driver supports, as in 12040 for 12.4. It is 0 without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def on_operands_gpu(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Triton launches on the current GPU, wherever its operands are. Make it that of the first one."""

    @functools.wraps(op)
    def guarded(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        first = arguments[0]
        with torch.cuda.device_of(first[0] if isinstance(first, list) else first):
            return op(*arguments, **named)

    return guarded
