"""Runs csrc/m2rnn*.cu on the CPU, so that their arithmetic and indexing are tested without a GPU."""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from hydralm.kernels import backend as kernel_backend
from hydralm.kernels import nvrtc


@functools.cache
def build(source, **macros):
    kernels = re.findall(
        r"(\w+_(?:forward|backward|sums))\(const Problem", (nvrtc.SOURCES / source).read_text()
    )
    lines = ['#include "m2rnn_emulator.h"', f'#include "{source}"', *(f"EMULATE({name})" for name in kernels)]
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-fno-gnu-unique"]
    flags += [f"-I{Path(__file__).parent}", f"-I{nvrtc.SOURCES}"]
    flags += [f"-D{name}={int(value)}" for name, value in macros.items()]
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/m2rnn.so"
        subprocess.run(
            ["g++", *flags, "-xc++", "-", "-o", library], input="\n".join(lines).encode(), check=True
        )
        return ctypes.CDLL(library)


class EmulatedKernel(nvrtc.Kernel):
    def __init__(self, source, name, device, **macros):
        self._device = device
        self._function = getattr(build(source, **macros), f"emulate_{name}")

    def launch(self, grid, threads, *arguments):
        values = [self._to_c(argument) for argument in arguments]
        self._function(
            *(*grid, 1)[:2], threads, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        )


@contextlib.contextmanager
def emulated_without_gpu():
    """Makes backend="cuda" take CPU tensors."""
    if torch.cuda.is_available():
        yield
        return
    if not shutil.which("g++"):
        pytest.skip("needs a CUDA GPU, or g++ to emulate one")
    with (
        mock.patch.object(nvrtc, "load", EmulatedKernel),
        mock.patch.object(kernel_backend, "_platform_obstacle", lambda *_: ""),
    ):
        yield


def on_either_backend(test):
    """Lets a test that takes `backend` run "cuda" with or without a GPU."""

    @functools.wraps(test)
    def wrapper(**arguments):
        with emulated_without_gpu() if arguments["backend"] == "cuda" else contextlib.nullcontext():
            test(**arguments)

    return wrapper


def both_backends(test):
    return pytest.mark.parametrize("backend", ["torch", "cuda"])(on_either_backend(test))
