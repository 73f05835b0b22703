"""The CUDA backend: what its machine code is like, and on a Hopper GPU what it computes."""

import itertools
from dataclasses import replace

import pytest
import torch

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import BackendError
from hydralm.kernels.mamba3 import Mamba3Inputs, hopper, select_backend
from tests.kernels.mamba3_cases import BASE, assert_results_close, make
from tests.support.hopper import needs_hopper

SMALL = replace(BASE, batch=2, length=1100, heads=6)
PACKED = replace(SMALL, starts=(1, 16, 21, 22, 31, 32, 64, 97, 256, 300, 512, 1099), stateful=True)
META = torch.device("meta")


def on_hopper(test):
    return pytest.mark.gpu(needs_hopper(test))


def assert_accurate(problem):
    assert_results_close(problem.results("cuda"), problem.expected(), 1e-2, 2e-2)


@pytest.mark.parametrize(
    ("dtype", "sizes", "message"),
    [
        (torch.float32, {}, "bfloat16"),
        (torch.bfloat16, {"state_size": 32}, "state size of 64 or 128"),
        (torch.bfloat16, {"head_dim": 128}, "head width of 64"),
    ],
)
def test_triton_takes_what_cuda_cannot(dtype, sizes, message):
    fitting = {"rank": 4, "state_size": 64, "head_dim": 64}
    assert select_backend("auto", META, torch.bfloat16, **fitting).backend == "cuda"
    assert select_backend("auto", META, dtype, **fitting | sizes).backend == "triton"
    with pytest.raises(BackendError, match=message):
        select_backend("cuda", META, dtype, **fitting | sizes)


def test_rows_are_cut_only_to_fill_the_gpu():
    assert hopper.span_for(lanes=264, segments=16, resident_blocks=264) == 16
    assert hopper.span_for(lanes=128, segments=16, resident_blocks=264) == 8
    assert hopper.span_for(lanes=2, segments=16, resident_blocks=264) == 1


def test_the_scans_of_the_base_model_keep_their_sums_in_registers():
    variant = hopper.Variant(4, 128, 64, True, 256, gated=True, normalize=False, wide_angles=False, cluster=4)
    for source, macros in variant.sources():
        usage = nvrtc.build(source, hopper.ARCHITECTURE, **macros).usage
        assert "mamba3_scan" not in usage or usage["mamba3_scan"].spilled_bytes == 0, macros


@on_hopper
@pytest.mark.parametrize(
    ("rank", "state_size", "turning"), list(itertools.product((1, 2, 4), (64, 128), (0.5, 1.0)))
)
def test_every_size_of_tile(rank, state_size, turning):
    sizes = {"rank": rank, "state_size": state_size, "angles": int(turning * state_size) // 2}
    pairing = "adjacent" if rank == 1 else "half"
    assert_accurate(make(replace(PACKED, **sizes, pairing=pairing), torch.bfloat16))


@on_hopper
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"length": 50},
        {"heads": 3},
        {"heads": 8, "stateful": True},
        {"heads": 4, "groups": 2, "pairing": "adjacent"},
        {"length": 1, "stateful": True},
        {"pairing": "adjacent", "gate": False, "angles": 27},
        {"rank": 1, "angles": 5, "norm": True, "stateful": True},
        {"rank": 2, "groups": 2, "norm": True, "angles": 64, "shared_angles": True},
        {"state_size": 64, "angles": 16, "shared_angles": True, "norm": True, "gate": False},
        {"state_size": 64, "angles": 16, "shared_angles": True, "rank": 1, "pairing": "adjacent"},
        {"state_size": 64, "angles": 16, "rank": 1, "pairing": "adjacent", "batch": 24, "length": 600},
    ],
    ids=str,
)
def test_options_match_the_reference(changes):
    assert_accurate(make(replace(SMALL, **changes), torch.bfloat16))


@on_hopper
@pytest.mark.parametrize("span", [2, 5])
@pytest.mark.parametrize("rank", [1, 4])
def test_a_block_scans_several_segments(rank, span, monkeypatch):
    monkeypatch.setattr(hopper, "span_for", lambda lanes, segments, resident_blocks: min(span, segments))
    pairing = "adjacent" if rank == 1 else "half"
    assert_accurate(make(replace(SMALL, rank=rank, pairing=pairing, stateful=True), torch.bfloat16))


@on_hopper
def test_angles_in_fp32_and_operands_at_any_address():
    problem = make(SMALL, torch.bfloat16)
    shifted = problem.map(lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]])
    assert_accurate(shifted.with_inputs(angles=shifted.inputs.angles.float()))


@on_hopper
def test_slices_of_a_projection_give_the_same_result():
    problem = make(SMALL, torch.bfloat16)
    x = problem.inputs
    z, v = torch.cat([x.z.flatten(2), x.v.flatten(2)], -1).unflatten(-1, (2, SMALL.heads, -1)).unbind(2)
    assert_results_close(problem.with_inputs(v=v, z=z).results("cuda"), problem.results("cuda"), 0.0, 0.0)


@on_hopper
@pytest.mark.parametrize("rank", [1, 4])
def test_a_document_does_not_depend_on_its_neighbours(rank):
    pairing = "adjacent" if rank == 1 else "half"
    problem = make(replace(SMALL, rank=rank, pairing=pairing, starts=(203, 777)), torch.bfloat16)
    before = problem.run("cuda")[0]
    changed = Mamba3Inputs(*(x.clone() for x in problem.inputs))
    for x in changed:
        x[:, :203] *= 1.5
        x[:, 777:] *= 1.5
    after = replace(problem, inputs=changed).run("cuda")[0]
    assert torch.equal(after[:, 203:777], before[:, 203:777])
    assert not torch.equal(after[:, :203], before[:, :203])


@on_hopper
def test_compiles_as_one_graph():
    problem = make(replace(PACKED, shared_angles=True), torch.bfloat16)
    compiled = torch.compile(type(problem).run, backend="aot_eager", fullgraph=True)
    assert_results_close(problem.results("cuda", compiled), problem.expected(), 1e-2, 2e-2)
