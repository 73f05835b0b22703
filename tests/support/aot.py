"""Compile Triton kernels for GPUs that are not here.

`compile_launches(workload, "sm_86", "sm_90")` runs `workload()`, a module-level function that calls
ops on CPU tensors with backend="triton". Every launch is compiled with its real arguments and
tile sizes, and not run: outputs stay uninitialised. It happens in a new process, because this one
has Triton's interpreter switched on.
"""

import importlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from hydralm.kernels import backend, hardware

GPUS = {"sm_86": hardware.RTX_3060, "sm_90": hardware.H100}


class Compiled(NamedTuple):
    name: str
    shared_memory: int
    registers: int
    spilled_bytes: int
    ptx: str
    cubin: bytes

    def __repr__(self):
        return f"{self.name}: {self.shared_memory} B shared, {self.registers} registers, {self.spilled_bytes} B spilled"  # noqa: E501


def compile_launches(workload, *architectures):
    """{architecture: [Compiled, ...]}, with each distinct kernel once, in launch order."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with tempfile.NamedTemporaryFile() as result:
        command = [sys.executable, "-m", __name__, workload.__module__, workload.__name__, result.name]
        subprocess.run([*command, *architectures], env=environment, cwd=Path(__file__).parents[2], check=True)
        return {name: [Compiled(*row) for row in rows] for name, rows in pickle.load(result).items()}


def compile_here(workload, architecture):
    """The same in this process, which must not be interpreting."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    gpu = GPUS[architecture]
    absent_gpu = mock.Mock()
    absent_gpu.get_current_device.return_value = architecture
    absent_gpu.get_current_target.return_value = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    driver.set_active(absent_gpu)
    kernels, run = {}, JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        if kernel is not None:  # a cache hook may have taken it
            kernels[kernel.hash] = kernel
        return kernel

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(hardware, "_describe", lambda device: gpu),
        mock.patch.object(backend, "_platform_obstacle", lambda *args: ""),
    ):
        workload()
    assert kernels, "the workload launched no Triton kernel"
    return [_inspect(kernel) for kernel in kernels.values()]


def _inspect(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK"))
    return Compiled(
        kernel.name, kernel.metadata.shared, registers, stack, kernel.asm["ptx"], kernel.asm["cubin"]
    )


if __name__ == "__main__":
    module, function, output, *names = sys.argv[1:]
    found = getattr(importlib.import_module(module), function)
    rows = {name: [tuple(kernel) for kernel in compile_here(found, name)] for name in names}
    Path(output).write_bytes(pickle.dumps(rows))
