"""Triton launches on the current GPU, so each op must first make its operands' GPU the current one."""

import contextlib

import pytest
import torch
from triton.runtime import KernelInterface

from hydralm.kernels.mxfp4 import quantise
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.models import gradients, random_batch, tiny_model
from tests.support.numerics import DEVICE


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("quick_interpreter")
def test_every_triton_launch_is_made_on_its_operands_device(monkeypatch):
    guards, launches, launcher = [], {}, KernelInterface.__getitem__

    @contextlib.contextmanager
    def device_of(tensor):
        guards.append(tensor.device)
        yield
        guards.pop()

    def watched(kernel, grid):
        launches.setdefault(kernel.fn.__module__.split(".")[2], set()).add(bool(guards))
        return launcher(kernel, grid)

    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    ops = ("mhc", "mamba3", "experts", "loss")
    model = tiny_model("model.pattern=ME", "model.mamba.expand=1", *(f"kernels.{op}=triton" for op in ops))
    gradients(model, random_batch(1, 2))
    quantise(torch.ones(1, 32, device=DEVICE), backend="triton")
    assert launches == {op: {True} for op in (*ops, "mxfp4")}
