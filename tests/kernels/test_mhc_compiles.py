"""The mHC kernels, compiled for GPUs that need not be here."""

from collections import Counter

import pytest
import torch

from hydralm.kernels import nvrtc
from hydralm.kernels.mhc.gpu import one_pass
from tests.kernels.test_mhc import Problem, results
from tests.support.aot import GPUS, compile_launches


def presets_at_several_sizes():
    for batch, length in [(2, 64), (1, 1), (3, 7)]:
        for kind, n, width in [("static", 2, 384), ("dynamic", 4, 1024)]:
            problem = Problem(kind, n, width, batch, length, iterations=2, dtype=torch.bfloat16)
            results(
                problem.forward, {name: value.cpu() for name, value in problem.inputs().items()}, "triton"
            )


@pytest.fixture(scope="module")
def compiled():
    return compile_launches(presets_at_several_sizes, *GPUS)


@pytest.mark.parametrize("architecture", GPUS)
def test_kernels_fit_the_gpu(compiled, architecture):
    for kernel in compiled[architecture]:
        assert kernel.shared_memory <= GPUS[architecture].shared_memory, kernel
        assert kernel.spilled_bytes <= 64, kernel


def test_new_lengths_and_batches_compile_nothing(compiled):
    for name, variants in Counter(kernel.name for kernel in compiled["sm_90"]).items():
        shared_by_both_kinds = name.startswith(("extract", "inject", "totals"))
        assert variants == 1 + shared_by_both_kinds, name


@pytest.mark.parametrize(("architecture", "width"), [("sm_86", 384), ("sm_90", 1024)])
def test_the_one_pass_read_keeps_fn_in_registers(architecture, width):
    binary = nvrtc.build("mhc_read.cu", architecture, N=4, WIDTH=width, ROWS=24, STAGES=3, NORM=2)
    assert binary.usage["mhc_read"].spilled_bytes == 0
    assert binary.usage["mhc_read"].shared_memory <= one_pass.STATIC_SHARED_BYTES
