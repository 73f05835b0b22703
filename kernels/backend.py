"""How an op picks between its GPU kernels and its torch fallback."""

import importlib.util
from collections.abc import Mapping
from typing import NamedTuple

import torch

from hydralm.common.errors import UserError
from hydralm.kernels.hardware import gpu_of

__all__ = ["BackendError", "Choice", "choose"]


class BackendError(UserError, ValueError):
    """A backend that was asked for by name cannot run."""


class Choice(NamedTuple):
    backend: str
    reason: str


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@torch.compiler.assume_constant_result
def _platform_obstacle(backend: str, device: torch.device, named: bool) -> str:
    if device.type == "meta":
        return ""  # nothing runs there, so the ops' fakes can show a plan what a GPU would do
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type != "cuda":
        if named and backend == "triton" and has_triton and _interpreting():
            return ""
        return f"needs a CUDA GPU, and the device is {device.type}"
    if torch.version.hip:
        return "needs an NVIDIA GPU, and this is a ROCm build of PyTorch"
    if backend == "triton" and not has_triton:
        return "needs the triton package"
    if gpu_of(device).capability < (8, 0):
        return "needs compute capability 8.0 or later"
    return ""


def choose(op: str, requested: str, device: torch.device, obstacles: Mapping[str, str | None]) -> Choice:
    """Resolve `requested` to the backend that will run.

    `obstacles` lists the op's GPU backends, fastest first, each with the reason why it cannot take
    this call ("needs a head width of at least 16"), or None if it can. Devices are checked here.
    """
    if requested == "torch":
        return Choice("torch", "asked for")
    if requested != "auto":
        if requested not in obstacles:
            known = ", ".join(["auto", "torch", *obstacles])
            raise BackendError(f"kernels.{op}={requested} is not a backend of {op}. Use one of: {known}.")
        obstacle = _platform_obstacle(requested, device, True) or obstacles[requested]
        if obstacle:
            raise BackendError(f"kernels.{op}={requested} {obstacle}. Use kernels.{op}=auto or torch.")
        return Choice(requested, "asked for")

    passed_over: list[str] = []
    for backend, shape_obstacle in obstacles.items():
        obstacle = _platform_obstacle(backend, device, False) or shape_obstacle
        if not obstacle:
            return Choice(backend, "; ".join(passed_over) or "fastest for this GPU and shape")
        passed_over.append(f"{backend} {obstacle}")
    return Choice("torch", "; ".join(passed_over) if device.type in ("cuda", "meta") else "no GPU")
