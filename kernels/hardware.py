"""What the kernels need to know about the GPU they run on."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

__all__ = ["Gpu", "gpu_of", "on_operands_gpu"]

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


@functools.cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return H100 if device.type == "meta" else RTX_3060
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu((card.major, card.minor), card.multi_processor_count, card.shared_memory_per_block_optin)


@torch.compiler.assume_constant_result
def _fields(device: torch.device) -> tuple[int, int, int, int]:
    gpu = _describe(device)
    return (*gpu.capability, gpu.multiprocessors, gpu.shared_memory)


def gpu_of(device: torch.device) -> Gpu:
    """The GPU behind `device`. Compiled code sees it as a constant."""
    major, minor, multiprocessors, shared_memory = _fields(device)
    return Gpu((major, minor), multiprocessors, shared_memory)


def on_operands_gpu(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Triton launches on the current GPU, wherever its operands are. Make it that of the first one."""

    @functools.wraps(op)
    def guarded(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        first = arguments[0]
        with torch.cuda.device_of(first[0] if isinstance(first, list) else first):
            return op(*arguments, **named)

    return guarded
