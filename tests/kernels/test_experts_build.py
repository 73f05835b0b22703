"""The experts' kernels, compiled for GPUs that need not be here."""

import pytest
import torch

from hydralm.kernels import nvrtc
from hydralm.kernels.experts import ExpertWeights, hopper, routed_experts
from hydralm.kernels.experts.fragments import LinearStep
from hydralm.kernels.mxfp4 import quantise
from tests.support.aot import GPUS, compile_launches


def training_step():
    masters = [torch.zeros(2, 512, 256, requires_grad=True), torch.zeros(2, 256, 256, requires_grad=True)]
    weights = [ExpertWeights(*quantise(master, backend="triton"), master) for master in masters]
    x, ids = torch.zeros(512, 256, dtype=torch.bfloat16), torch.zeros(512, 2, dtype=torch.int64)
    routed_experts(x, ids, torch.zeros(512, 2), *weights, backend="triton").sum().backward()


def test_the_grouped_kernels_fit_and_feed_tensor_cores_from_registers():
    for architecture, kernels in compile_launches(training_step, *GPUS).items():
        for kernel in kernels:
            assert kernel.shared_memory <= GPUS[architecture].shared_memory, kernel
            assert kernel.spilled_bytes == 0, kernel
        decoding = [kernel for kernel in kernels if "fma.rn.bf16x2" in kernel.ptx]
        assert len(decoding) == 4
        for kernel in decoding:
            if architecture == "sm_86":
                assert "mma.sync" in kernel.ptx
            else:
                # An A operand in registers is a second list in braces; in shared memory it is a descriptor.
                products = [line for line in kernel.ptx.splitlines() if "wgmma.mma_async" in line]
                assert products and all(line.count("{") == 2 for line in products), kernel


@pytest.mark.parametrize("architecture", GPUS)
def test_the_cuda_kernels_do_not_spill(architecture):
    steps = [
        LinearStep((32, 5760, 2880), 8, torch.bfloat16, 4, swiglu=True),
        LinearStep((32, 2880, 2880), 16, torch.bfloat16, 1, after_schedule=False),
        LinearStep((8, 512, 384), 32, torch.bfloat16, 2),
        LinearStep((3, 48, 64), 32, torch.float32, 8),
    ]
    builds = [
        nvrtc.build("mxfp4_prepack.cu", architecture),
        nvrtc.build("experts_schedule.cu", architecture, EXPERTS=32, GROUP=8, WIDE_IDS=True),
        *(nvrtc.build("experts_linear.cu", architecture, **step.macros) for step in steps),
    ]
    for binary in builds:
        assert binary.usage and not any(usage.spilled_bytes for usage in binary.usage.values()), binary.usage


def test_the_hopper_kernels_keep_their_sums_in_registers():
    builds = []
    for epilogue, slots_a_row, outputs, inputs, transposed in [
        (hopper.SWIGLU_FORWARD, 4, 1024, 1024, False),
        (hopper.LINEAR, 0, 1024, 512, False),
        (hopper.SWIGLU_BACKWARD, 4, 512, 1024, True),
    ]:
        shape = {"OUTPUTS": outputs, "INPUTS": inputs, "TRANSPOSED": transposed}
        product = {"EXPERTS": 32, "SLOTS_A_ROW": slots_a_row, "EPILOGUE": epilogue}
        builds.append(("experts_hopper_stage.cu", shape))
        builds += [("experts_hopper.cu", shape | product | {"PACKED": packed}) for packed in (True, False)]
    for gathered, rows, left, cluster, strips, split in [
        (1024, 1024, False, hopper.CLUSTER, 4, False),
        (1024, 512, True, hopper.CLUSTER, 4, False),
        (384, 384, True, 1, 3, True),
    ]:
        shape = {"EXPERTS": 32, "TOP_K": 4, "GATHERED": gathered, "SORTED": rows, "GATHER_LEFT": left}
        tiling = {"CLUSTER": cluster, "SORTED_STRIPS": strips, "SPLIT": split, "ADD": not split}
        builds.append(("experts_hopper_gradient.cu", shape | tiling))
    for source, macros in builds:
        (usage,) = nvrtc.build(source, "sm_90a", **macros).usage.values()
        assert usage.spilled_bytes == 0, (source, macros)
