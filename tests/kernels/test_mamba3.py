"""The op on every backend. The GPU kernels run in Triton's interpreter where there is no GPU."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels.backend import BackendError
from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3State, select_backend
from tests.kernels.mamba3_cases import Shape, assert_results_close, make, run_in_pieces
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close

pytestmark = pytest.mark.usefixtures("quick_interpreter")
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@st.composite
def shapes(draw):
    groups, half = draw(st.integers(1, 2)), draw(st.integers(1, 6))
    return Shape(
        batch=draw(st.integers(1, 2)),
        length=draw(st.integers(1, 70)),
        rank=draw(st.sampled_from([1, 2, 3, 4])),
        groups=groups,
        state_size=2 * half,
        heads=groups * draw(st.integers(1, 3)),
        head_dim=draw(st.integers(2, 9)),
        angles=draw(st.integers(1, half)),
        shared_angles=draw(st.booleans()),
        gate=draw(st.booleans()),
        norm=draw(st.booleans()),
        stateful=True,
        pairing=draw(st.sampled_from(["adjacent", "half"])),
    )


@settings(max_examples=15)
@given(shapes())
def test_chunked_reference_equals_the_recurrence(shape):
    torch.manual_seed(0)
    problem = make(shape).map(torch.Tensor.double)
    y, final = problem.run("torch")
    stepped_y, stepped_final = run_in_pieces(problem, [1] * shape.length, "torch")
    for got, expected in zip((y, *final), (stepped_y, *stepped_final), strict=True):
        assert_close(got, expected, 1e-10)


EDGE_CASES = {
    "6 heads of 50 tokens": Shape(heads=6, length=50, rank=1, shared_angles=True),
    "1 token": Shape(length=1, rank=1, stateful=True),
    "documents of one token, on a chunk's edge and inside one": Shape(
        length=64, rank=4, starts=(1, 16, 21, 22, 63), stateful=True
    ),
    "a state carried over segments, the last one short": Shape(length=260, rank=1, stateful=True),
    "documents on and across segment edges": Shape(length=260, rank=1, starts=(64, 128), norm=True),
    "padded widths, all of the state turning": Shape(
        length=20, rank=1, state_size=20, head_dim=5, angles=10, gate=False, norm=True, stateful=True
    ),
}


@pytest.mark.parametrize("name", EDGE_CASES)
def test_kernels_match_the_reference(name):
    problem = make(EDGE_CASES[name])
    assert_results_close(problem.results("triton"), problem.expected(), 1e-4, 1e-4)


@backends
def test_extreme_step_sizes_and_decays_stay_accurate(backend):
    problem = make(Shape(length=60, rank=1))
    dt, adt = problem.inputs.dt, problem.inputs.adt
    dt[:, 5:10], dt[:, 20:22] = 1e-12, 300.0
    adt[:, 12:17], adt[:, 30], adt[:, 35], adt[:, 40] = -1e-12, -20.0, -1e9, -math.inf
    assert_results_close(problem.results(backend), problem.expected(), 1e-3, 1e-3)


@backends
def test_documents_give_what_they_give_alone_whatever_their_neighbours(backend):
    problem = make(Shape(length=40, rank=1, starts=(9, 30)))
    y = problem.run(backend)[0]
    alone = Mamba3Inputs(*(x[:, 9:30] for x in problem.inputs))
    assert_close(y[:, 9:30], dataclasses.replace(problem, inputs=alone, doc_ids=None).run(backend)[0], 1e-5)

    for x in problem.inputs:
        x[:, :9] *= 1.5
        x[:, 30:] *= 1.5
    changed = problem.run(backend)[0]
    assert torch.equal(changed[:, 9:30], y[:, 9:30])
    assert not torch.equal(changed[:, :9], y[:, :9])


@backends
@pytest.mark.parametrize(
    "shape",
    [
        Shape(length=9, rank=2, heads=2, groups=2, norm=True, stateful=True),
        Shape(length=9, rank=1, state_size=12, head_dim=5, angles=3, stateful=True, pairing="adjacent"),
    ],
    ids=["mimo", "siso"],
)
def test_steps_continue_a_scan_and_change_no_operand(shape, backend):
    problem = make(shape)
    before = problem.map(torch.clone)
    y, final = run_in_pieces(problem, [6, 1, 1, 1], backend)
    expected_y, expected_final = before.run("torch")
    for got, expected in zip((y, *final), (expected_y, *expected_final), strict=True):
        assert_close(got, expected, 1e-5)
    for now, earlier in zip(problem.tensors(), before.tensors(), strict=True):
        assert torch.equal(now, earlier)


def test_strided_inputs_give_the_same_result():
    problem = make(Shape(batch=2, length=5, rank=1))
    strided = problem.map(
        lambda x: torch.stack([x, x], -2).transpose(0, -1).contiguous().transpose(0, -1)[..., 0, :]
    )
    sliced = torch.cat([problem.inputs.z, problem.inputs.z], -1)[..., :16]
    assert torch.equal(strided.with_inputs(z=sliced).run("triton")[0], problem.run("triton")[0])


def test_phase_stays_accurate_over_32768_tokens():
    problem = make(Shape(length=32768, rank=1, state_size=4, head_dim=2, angles=2))
    problem = problem.with_inputs(angles=problem.inputs.angles + 3, dt=problem.inputs.dt + 0.5)
    tail = Mamba3Inputs(*(x[:, -1024:].double() for x in problem.inputs))
    expected = dataclasses.replace(problem.map(torch.Tensor.double), inputs=tail).run("torch")[0]
    assert_close(problem.run("torch")[0][:, -100:], expected[:, -100:], 1e-5)


@backends
def test_compiles_as_one_graph(backend):
    problem = make(Shape(length=5, rank=1, starts=(2,), stateful=True, shared_angles=True))
    compiled = torch.compile(type(problem).run, backend="aot_eager", fullgraph=True)
    assert_results_close(problem.results(backend, compiled), problem.expected(), 1e-4, 1e-4)


def test_kernels_count_the_flops_of_the_reference():
    problem, counts = make(Shape(length=64, rank=1, state_size=32)), {}
    for backend in ("torch", "triton"):
        with FlopCounterMode(display=False) as counter:
            problem.run(backend)
        counts[backend] = counter.get_total_flops()
    assert counts["triton"] == pytest.approx(counts["torch"], rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.with_inputs(dt=p.inputs.dt.mT), r"dt has shape \(1, 2, 50\); expected \(1, 50, 2\)"),
        (lambda p: p.with_inputs(q=p.inputs.q[:, :, 0]), r"q must be \[B, T, R, G, N\]"),
        (lambda p: p.with_inputs(v=p.inputs.v.double()), "use one dtype"),
        (lambda p: p.with_inputs(angles=p.inputs.angles.repeat(1, 1, 1, 3)), "12 angles"),
        (lambda p: p.with_inputs(q=p.inputs.q.repeat(1, 1, 1, 3, 1)), "3 groups do not divide 2 heads"),
        (lambda p: p.with_inputs(q=p.inputs.q[:, :0]), "must not be empty"),
        (lambda p: dataclasses.replace(p, pairing="far"), "use one of: adjacent, half"),
        (lambda p: dataclasses.replace(p, state=Mamba3State(*p.inputs[:4])), "state.phase has shape"),
    ],
)
def test_bad_operands_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        change(make(Shape(heads=2))).run("torch")


@pytest.mark.parametrize(
    ("dtype", "sizes", "message"),
    [
        (torch.float16, {}, "bfloat16 or float32"),
        (torch.bfloat16, {"rank": 3}, "rank 1, 2 or 4"),
        (torch.bfloat16, {"state_size": 512}, "state size of at most"),
        (torch.bfloat16, {"head_dim": 512}, "head width of at most"),
    ],
)
def test_named_backend_raises_where_auto_passes_it_over(dtype, sizes, message):
    sizes = {"rank": 4, "state_size": 64, "head_dim": 64} | sizes
    with pytest.raises(BackendError, match=message):
        select_backend("triton", DEVICE, dtype, **sizes)
    assert select_backend("auto", DEVICE, dtype, **sizes).backend == "torch"
