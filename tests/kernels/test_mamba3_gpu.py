"""What only real sizes, bf16 or machine code can show."""

import itertools
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch

from hydralm.kernels.hardware import RTX_3060, gpu_of
from hydralm.kernels.mamba3 import Mamba3Inputs, gpu, tma
from tests.kernels.mamba3_cases import BASE, assert_results_close, make, run_in_pieces
from tests.support.aot import compile_launches
from tests.support.hopper import GPU_BACKENDS
from tests.support.numerics import DEVICE, assert_close

SMALL = replace(BASE, batch=2, length=700, heads=6)
TILE_SIDES = (16, 32, 64, 128)
gpu_backends = pytest.mark.parametrize("backend", GPU_BACKENDS)


def train_and_step():
    for batch, length in ((1, 1), (3, 70), (2, 16)):
        make(replace(BASE, batch=batch, length=length), torch.bfloat16, "cpu").results("triton")
    run_in_pieces(make(replace(BASE, batch=1, length=1, stateful=True), torch.bfloat16, "cpu"), [1], "triton")


def train_with_a_narrow_state():
    make(replace(BASE, batch=1, length=1, state_size=64, angles=16), torch.bfloat16, "cpu").results("triton")


def test_kernels_fit_an_rtx_3060_and_compile_once_for_every_batch_and_length():
    kernels = compile_launches(train_and_step, "sm_86")["sm_86"]
    variants = Counter(kernel.name for kernel in kernels)
    repeated = {name: count for name, count in variants.items() if count > 1}
    # One for each direction in time, and for the key gradients each half.
    assert repeated == {"mamba3_sum_segments": 2, "mamba3_walk_segments": 2, "mamba3_scan_key_gradients": 4}
    for kernel in kernels:
        assert kernel.shared_memory <= RTX_3060.shared_memory, kernel
        assert "cp.async.bulk" not in kernel.ptx, kernel


def test_hopper_scans_use_bulk_tensor_copies_and_nothing_that_ptxas_gets_wrong():
    kernels = compile_launches(train_with_a_narrow_state, "sm_90")["sm_90"]
    scans = [kernel for kernel in kernels if "scan" in kernel.name]
    assert scans
    for kernel in scans:
        assert "cp.async.bulk.tensor" in kernel.ptx and "wgmma" in kernel.ptx, kernel
        assert not clashing_descriptors(kernel.ptx), kernel


def clashing_descriptors(ptx):
    """Addresses from which two runs of wgmma descriptors start, each with its own swizzle.

    ptxas 12.8, which Triton 3.6 ships, computes the second run from registers that it never set.
    """
    steps = Counter(
        (base, int(constant) >> 32)
        for base, constant in re.findall(r"add\.s64\s+%rd\d+, (%rd\d+), (-?\d{18,});", ptx)
    )
    runs = Counter(base for (base, _), count in steps.items() if count > 1)
    return [base for base, count in runs.items() if count > 1]


def test_tma_needs_aligned_rows_and_small_boxes():
    storage = torch.empty(2**16, dtype=torch.bfloat16)
    sheets = storage[: 2 * 300 * 64].view(2, 300, 64)
    assert tma.is_legal(sheets, (256, 64))
    assert not tma.is_legal(sheets, (512, 64))
    assert not tma.is_legal(sheets, (64, 4))
    assert not tma.is_legal(storage[1:129].view(1, 2, 64), (2, 64))
    assert not tma.is_legal(storage[:120].view(1, 2, 60), (2, 32))


def assert_accurate_in_bf16(problem, backend="triton"):
    assert_results_close(problem.results(backend), problem.expected(), 1e-2, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"length": 50},
        {"length": 1, "stateful": True},
        {"starts": (1, 16, 21, 22, 256, 300, 699), "stateful": True},
        {"rank": 1, "pairing": "adjacent", "starts": (64, 65, 300)},
        {"rank": 2, "groups": 2, "norm": True, "angles": 64, "shared_angles": True},
        {"state_size": 64, "angles": 16, "shared_angles": True},
        {"state_size": 64, "angles": 16, "rank": 1, "length": 32},
        {"state_size": 16, "head_dim": 16, "angles": 4},
        {"head_dim": 128, "gate": False},
    ],
    ids=str,
)
def test_bf16_matches_the_reference(changes):
    assert_accurate_in_bf16(make(replace(SMALL, **changes), torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("state_size", "head_dim", "rank"), list(itertools.product(TILE_SIDES, TILE_SIDES, (1, 2, 4)))
)
def test_bf16_at_every_size_of_tile(state_size, head_dim, rank):
    sizes = {"state_size": state_size, "head_dim": head_dim, "rank": rank, "angles": state_size // 4}
    assert_accurate_in_bf16(make(replace(SMALL, **sizes, starts=(1, 64, 300), stateful=True), torch.bfloat16))


@pytest.mark.gpu
def test_fp32_matches_the_reference_at_full_width():
    problem = make(SMALL)
    assert_results_close(problem.results("triton"), problem.expected(), 1e-4, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("dt_scale", "adt_scale"), [(1e-10, 1e-10), (1e3, 1.0), (1.0, 1e-6), (1.0, 1e3)])
@gpu_backends
def test_bf16_takes_extreme_step_sizes_and_decays(dt_scale, adt_scale, backend):
    problem = make(SMALL, torch.bfloat16)
    x = problem.inputs
    assert_accurate_in_bf16(problem.with_inputs(dt=x.dt * dt_scale, adt=x.adt * adt_scale), backend)


@pytest.mark.gpu
@gpu_backends
def test_32768_tokens_of_accumulated_phase(backend):
    problem = make(replace(SMALL, batch=1, length=32768), torch.bfloat16)
    assert_accurate_in_bf16(
        problem.with_inputs(angles=problem.inputs.angles + 3, dt=problem.inputs.dt + 0.5), backend
    )


@pytest.mark.gpu
@gpu_backends
def test_bf16_steps_match_the_scan(backend):
    problem = make(replace(SMALL, length=40, stateful=True), torch.bfloat16)
    expected = problem.map(torch.Tensor.double).run("torch")[0]
    assert_close(run_in_pieces(problem, [30] + [1] * 10, backend)[0][:, 30:], expected[:, 30:], 1e-2)


@pytest.mark.gpu
@gpu_backends
def test_results_repeat_exactly(backend):
    problem = make(SMALL, torch.bfloat16)
    assert_results_close(problem.results(backend), problem.results(backend), 0.0, 0.0)


@pytest.mark.gpu
def test_plain_loads_agree_with_tma(monkeypatch):
    if gpu_of(DEVICE).capability < (9, 0):
        pytest.skip("needs a GPU with TMA")
    problem = make(SMALL, torch.bfloat16)
    with_tma = problem.results("triton")
    monkeypatch.setattr(tma, "is_legal", lambda sheets, box: False)
    assert_results_close(problem.results("triton"), with_tma, 1e-3, 1e-3)


@pytest.mark.gpu
def test_the_tiles_of_smaller_gpus_are_accurate(monkeypatch):
    monkeypatch.setattr(gpu, "gpu_of", lambda device: RTX_3060)
    assert_accurate_in_bf16(make(SMALL, torch.bfloat16))


@pytest.mark.gpu
@gpu_backends
def test_tensors_past_two_billion_elements_are_right_at_their_tail(backend):
    """v and z are slices of a buffer of over 2³¹ elements, and the largest scratch buffers are as large."""
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    length, tail = 132_000, 500
    problem = make(replace(BASE, batch=2, length=length, starts=(length - tail,)), torch.bfloat16)
    x = problem.inputs
    wide = x.v.new_empty(2, length, BASE.heads, BASE.rank * BASE.head_dim)
    assert wide[0].numel() + wide[1, :-tail].numel() > 2**31
    wide[..., :64], wide[..., 64:128] = x.v, x.z
    problem = problem.with_inputs(v=wide[..., :64], z=wide[..., 64:128])
    del x

    def at_tail(problem, backend):
        inputs = Mamba3Inputs(*(x.detach().requires_grad_() for x in problem.inputs))
        y = replace(problem, inputs=inputs).run(backend)[0][-1, -tail:]
        gradients = torch.autograd.grad(
            y, inputs, torch.arange(tail, device=DEVICE).cos().to(y)[:, None, None].expand_as(y)
        )
        return {"y": y} | {
            f"d_{name}": g[-1, -tail:] for name, g in zip(inputs._fields, gradients, strict=True)
        }

    alone = replace(problem, inputs=Mamba3Inputs(*(x[-1:, -tail:] for x in problem.inputs)), doc_ids=None)
    assert_results_close(
        at_tail(problem, backend), at_tail(alone.map(torch.Tensor.double), "torch"), 1e-2, 2e-2
    )
