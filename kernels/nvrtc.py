"""Build the sources in csrc/ on first use, and launch their kernels on PyTorch's current stream.

NVRTC and its bindings come with PyTorch's CUDA wheels, so no CUDA toolkit is needed. For the same
reason a source can include only other files of csrc/, and none of CUDA's headers. A function needs
no `__device__`: there is no host code.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydralm.kernels.hardware import gpu_of

__all__ = ["Binary", "CudaError", "Kernel", "Usage", "build", "hopper_obstacle", "load", "obstacle"]

SOURCES = Path(__file__).parents[1] / "csrc"


class CudaError(RuntimeError):
    """NVRTC or the driver refused a call."""


class Usage(NamedTuple):
    registers: int
    shared_memory: int  # static, in bytes
    spilled_bytes: int  # a thread's local memory: spilled registers, and arrays that got none


class Binary(NamedTuple):
    cubin: bytes
    usage: dict[str, Usage]  # by kernel name


@torch.compiler.assume_constant_result
def obstacle(device: torch.device | None = None) -> str:
    """Why nothing can be built (for `device`, if that is a GPU), as `choose` takes it; or empty."""
    architectures = _architectures()
    if isinstance(architectures, str):
        return architectures
    if device is not None and device.type == "cuda" and _architecture_of(device) not in architectures:
        return f"needs an NVRTC that knows {_architecture_of(device)}"
    return ""


def hopper_obstacle(device: torch.device) -> str:
    """The same for sources that use Hopper's own instructions. A plan on the meta device builds nothing."""
    if gpu_of(device).capability != (9, 0):
        return "needs compute capability 9.0"
    return obstacle(device) if device.type == "cuda" else ""


def build(source: str, architecture: str, **defines: int) -> Binary:
    """Compile csrc/`source` for an architecture such as "sm_86", with `defines` as macros. Needs no GPU."""
    if reason := obstacle():
        raise CudaError(f"building {source} {reason}")
    from cuda.bindings import nvrtc

    options = [f"-arch={architecture}", "-std=c++17", "-default-device", "--ptxas-options=-v", f"-I{SOURCES}"]
    options += [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    if _call(nvrtc.nvrtcVersion) >= (12, 9):
        options.append("--no-cache")  # A hit in NVRTC's own cache would leave out ptxas's report.
    program = _call(nvrtc.nvrtcCreateProgram, (SOURCES / source).read_bytes(), source.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise CudaError(f"{source} does not compile for {architecture} ({status.name}):\n{log}")
        return Binary(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), _usage(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def load(source: str, name: str, device: torch.device, **defines: int) -> "Kernel":
    """The `extern "C"` kernel `name` of csrc/`source`, built unless the disk cache has it."""
    architecture = _architecture_of(device).replace("sm_90", "sm_90a")  # which adds wgmma
    return Kernel(cached_cubin(source, architecture, **defines), name, device)


class Kernel:
    def __init__(self, cubin: bytes, name: str, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._device = torch.device(
            "cuda", torch.cuda.current_device() if device.index is None else device.index
        )
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, self._device.index))
        with self._in_context():
            module = _call(driver.cuModuleLoadData, cubin)
            self._function = _call(driver.cuModuleGetFunction, module, name.encode())
            # Without asking, a block gets 48 KB.
            attribute = driver.CUfunction_attribute
            static = _call(
                driver.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
            )
            dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, self._function, dynamic, gpu_of(device).shared_memory - static)

    def launch(
        self,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Any,
        shared_memory: int = 0,
        overlap: bool = False,
    ) -> None:
        """Queue the kernel on the current stream, with `shared_memory` dynamic bytes a block.

        A tensor is passed as its address and None as a null pointer. An int or a bool fills an integer
        parameter of any width, a float a `float`, and a ctypes object the type that it describes.
        With `overlap`, from sm_90 on, the kernel may start before the previous one has ended, and must
        execute `griddepcontrol.wait` before it touches what that one reads or writes.
        """
        values = [self._to_c(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        driver, config = self._driver, self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_memory
        config.hStream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        if overlap and gpu_of(self._device).capability >= (9, 0):
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        with self._in_context():
            _call(driver.cuLaunchKernelEx, config, self._function, ctypes.addressof(addresses), 0)

    def pack_clusters(self) -> None:
        """Let a cluster's blocks share a multiprocessor. Spread out, clusters of 4 leave some idle."""
        driver = self._driver
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE
        policy = driver.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING
        with self._in_context():
            _call(driver.cuFuncSetAttribute, self._function, attribute, int(policy))

    def tensor_map(self, x: Tensor, box_rows: int, box_planes: int = 1, *, l2_bytes: int = 256) -> Any:
        """An argument for Hopper's copy engine to move boxes of a bf16 tensor of two to five axes.

        A box is swizzled, and spans `box_planes` × `box_rows` × 64 of the last axes. A miss in the L2 cache
        fetches `l2_bytes`, 128 or 256.
        """
        driver = self._driver
        box = (64, box_rows, box_planes, 1, 1)[: x.dim()]
        with self._in_context():
            encoded = _call(
                driver.cuTensorMapEncodeTiled,
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                driver.cuuint32_t(x.dim()),
                x.data_ptr(),
                [driver.cuuint64_t(size) for size in reversed(x.shape)],
                [driver.cuuint64_t(stride) for stride in reversed(byte_strides(x))],
                [driver.cuuint32_t(side) for side in box],
                [driver.cuuint32_t(1)] * x.dim(),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{l2_bytes}B"),
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return (ctypes.c_char * 128).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))

    def _to_c(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            if argument.device != self._device:
                raise ValueError(f"a kernel on {self._device} was given a tensor on {argument.device}")
            return ctypes.c_void_p(argument.data_ptr())
        if argument is None or isinstance(argument, int):
            return ctypes.c_int64(argument or 0)  # The driver reads as many low bytes as the parameter has.
        return ctypes.c_float(argument) if isinstance(argument, float) else argument

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """Autograd's threads have no current context until they first call the CUDA runtime."""
        _call(self._driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            _call(self._driver.cuCtxPopCurrent)


def byte_strides(x: Tensor) -> list[int]:
    """Of all axes but the last. One of length 1 may have any stride, so it gets one that TMA takes."""
    axes = zip(x.shape[:-1], x.stride(), strict=False)
    return [stride * x.element_size() if size > 1 else 16 for size, stride in axes]


def cached_cubin(source: str, architecture: str, **defines: int) -> bytes:
    """Ranks that start at once may each build it. The file is renamed into place, so none reads half."""
    texts = [
        path.read_bytes() for path in (SOURCES / source, *sorted(SOURCES.rglob("*.cuh")), Path(__file__))
    ]
    key = hashlib.sha256(repr((texts, architecture, sorted(defines.items()), _version())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydralm" / "cubins"
    path = folder / f"{Path(source).stem}-{architecture}-{key.hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        return path.read_bytes()
    cubin = build(source, architecture, **defines).cubin
    # With a read-only home, each process builds for itself.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (Path(staging) / path.name).write_bytes(cubin)
            (Path(staging) / path.name).replace(path)
    return cubin


@functools.cache
def _architectures() -> list[str] | str:
    """What NVRTC can build for, or why it is missing."""
    if torch.version.hip:
        return "needs an NVIDIA GPU"
    try:
        from cuda.bindings import nvrtc

        return [f"sm_{number}" for number in _call(nvrtc.nvrtcGetSupportedArchs)]
    except ImportError:
        return "needs the cuda-bindings package"
    except (RuntimeError, OSError):
        return "needs the NVRTC library (the nvidia-cuda-nvrtc package)"


def _version() -> tuple[int, int] | None:
    if obstacle():
        return None
    from cuda.bindings import nvrtc

    return _call(nvrtc.nvrtcVersion)


def _architecture_of(device: torch.device) -> str:
    major, minor = gpu_of(device).capability
    return f"sm_{major}{minor}"


def _call(function: Any, *arguments: Any) -> Any:
    """The bindings return a status, and then the results."""
    status, *results = function(*arguments)
    if status:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_call(get_size, program))
    _call(get, program, buffer)
    return bytes(buffer)


def _usage(log: str) -> dict[str, Usage]:
    usage = {}
    for report in log.split("Compiling entry function '")[1:]:
        counts = (
            re.search(rf"(\d+) {what}", report) for what in ("registers", "bytes smem", "bytes stack frame")
        )
        usage[report.partition("'")[0]] = Usage(*(int(count[1]) if count else 0 for count in counts))
    return usage
