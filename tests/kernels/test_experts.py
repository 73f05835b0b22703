from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels import backend as backends
from hydralm.kernels import hardware
from hydralm.kernels.backend import BackendError
from hydralm.kernels.experts import ExpertWeights, expert_linear, prepack, routed_experts, select_backend
from hydralm.kernels.experts.reference import PaddedSegments, segment_linear, segment_outer
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.kernels.mxfp4 import Packed, quantise
from tests.support.hopper import needs_hopper
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
BACKENDS = ["torch", "triton", CUDA]

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# Triton's interpreter computes with NumPy, which reports the NaNs of poisoned memory.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Problem(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    gates: torch.Tensor
    gate_up: ExpertWeights
    down: ExpertWeights

    @property
    def leaves(self):
        return {"x": self.x, "gates": self.gates, "gate_up": self.gate_up.master, "down": self.down.master}


def make_weights(shape, packed):
    # Magnitudes that differ from block to block show a misplaced scale.
    spread = 2 ** torch.randint(-2, 2, (*shape[:2], shape[2] // 32 + 1)).float().repeat_interleave(32, -1)
    master = (torch.randn(shape) * spread[..., : shape[2]] / shape[2] ** 0.5).to(DEVICE).requires_grad_()
    if packed:
        return ExpertWeights(*quantise(master, backend="torch"), master)
    return ExpertWeights(master.detach().bfloat16(), master=master)


def make_problem(tokens=9, top_k=2, experts=2, width=64, hidden=64, packed=True, dtype=torch.float32):
    """Ids may repeat within a token."""
    return Problem(
        torch.randn(tokens, width, device=DEVICE, dtype=dtype, requires_grad=True),
        torch.randint(experts, (tokens, top_k), device=DEVICE),
        torch.rand(tokens, top_k, device=DEVICE, requires_grad=True),
        make_weights((experts, 2 * hidden, width), packed),
        make_weights((experts, width, hidden), packed),
    )


def every_expert_on_every_token(x, ids, gates, gate_up, down):
    """The definition, in fp64, with straight-through gradients."""
    first, second = (w.dense(torch.float64) + (w.master - w.master.detach()) for w in (gate_up, down))
    both = x.double() @ first.mT
    results = (F.silu(both[..., 0::2]) * both[..., 1::2]) @ second.mT
    return torch.einsum("tke,tk,etd->td", F.one_hot(ids.long(), len(first)).double(), gates.double(), results)


def check(problem, run):
    grad_y = torch.randn_like(problem.x)
    expected = every_expert_on_every_token(*problem)
    leaves = problem.leaves
    expected_grads = torch.autograd.grad(expected, list(leaves.values()), grad_y.double())
    with poisoned_memory():
        y = run(*problem)
        grads = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y), strict=True))
    tolerance = TOLERANCES[y.dtype]
    assert_close(y, expected, tolerance, "y")
    for (name, grad), wanted in zip(grads.items(), expected_grads, strict=True):
        assert_close(grad, wanted, tolerance, name)
    return grads


def on(backend):
    return partial(routed_experts, backend=backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("packed", [True, False])
@settings(max_examples=3)
@given(data=st.data())
def test_result_and_gradients_match_the_definition(backend, packed, data):
    sizes = st.integers(1, 2).map(lambda n: 32 * n) if packed else st.integers(1, 50)
    counts = [data.draw(st.integers(1, most)) for most in (30, 3, 3)]
    check(make_problem(*counts, data.draw(sizes), data.draw(sizes), packed), on(backend))


@pytest.mark.parametrize("packed", [True, False])
def test_half_precision_tiles(packed):
    """The interpreter cannot multiply bf16, but fp16 takes the same tiles."""
    check(make_problem(75, 2, 2, 160, 96, packed, torch.float16), on("triton"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "packed", "shape"),
    [
        *[(backend, True, (2051, 2, 8, 384, 256)) for backend in ("torch", "triton", "cuda")],
        *[(backend, True, (4099, 4, 32, 1024, 512)) for backend in ("triton", "cuda")],
        ("triton", False, (4099, 4, 32, 1024, 512)),
        ("triton", True, (777, 3, 5, 352, 96)),
        ("triton", False, (777, 3, 5, 100, 37)),
        ("cuda", True, (777, 3, 5, 320, 64)),
        pytest.param("cuda", False, (4099, 4, 32, 1024, 512), marks=needs_hopper),
        pytest.param("cuda", False, (2051, 2, 8, 384, 256), marks=needs_hopper),
        pytest.param("cuda", False, (777, 3, 5, 320, 64), marks=needs_hopper),
        pytest.param("cuda", False, (3, 8, 12, 1344, 192), marks=needs_hopper),
        ("triton", True, (5, 3, 5, 352, 96)),
        *[("cuda", True, (tokens, 8, 12, 1344, 192)) for tokens in (1, 11, 70)],
    ],
    ids=str,
)
def test_bf16_on_the_gpu(backend, packed, shape):
    problem = make_problem(*shape, packed, torch.bfloat16)
    check(problem, on(backend))
    with torch.no_grad(), poisoned_memory():
        assert_close(on(backend)(*problem), every_expert_on_every_token(*problem), 1e-2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_idle_experts_get_exact_zero_gradients(backend, dtype):
    problem = make_problem(tokens=17, experts=3, dtype=dtype)
    problem.ids.fill_(1)
    grads = check(problem, on(backend))
    assert not grads["gate_up"][[0, 2]].any() and not grads["down"][[0, 2]].any()


@pytest.mark.parametrize(
    ("backend", "compiler", "shape"),
    [
        ("triton", None, (9, 2, 3)),
        ("triton", "aot_eager", (9, 2, 3)),
        *[
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                ("cuda", None, (900, 2, 40, 512, 384)),
                ("cuda", None, (3001, 2, 4, 384, 192)),  # few enough tiles to be cut into runs
                ("cuda", "inductor", (3001, 2, 4, 256, 256)),
            ]
        ],
    ],
    ids=str,
)
def test_weight_gradients_are_added_to_their_totals(backend, compiler, shape):
    problem = make_problem(*shape, dtype=torch.bfloat16 if backend == "cuda" else torch.float32)
    problem.ids[problem.ids == 1] = 0
    leaves, grad_y = list(problem.leaves.values()), torch.randn_like(problem.x)
    expected = torch.autograd.grad(every_expert_on_every_token(*problem), leaves, grad_y.double())
    before = [torch.randn_like(master) for master in leaves[2:]]
    for master, total in zip(leaves[2:], before, strict=True):
        master.grad = total.clone()
    accumulate_in_place(leaves[2:])
    torch.compiler.reset()
    run = torch.compile(on(backend), backend=compiler, fullgraph=True) if compiler else on(backend)
    with poisoned_memory():
        grads = torch.autograd.grad(run(*problem), leaves, grad_y, allow_unused=True)
    added = [master.grad - total for master, total in zip(leaves[2:], before, strict=True)]
    for grad, wanted in zip([*grads[:2], *added], expected, strict=True):
        assert_close(grad, wanted, TOLERANCES[problem.x.dtype])
    assert not any(grad[1].any() for grad in added)
    assert all(grad is None or not grad.any() for grad in grads[2:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_inputs_and_int32_ids(backend):
    x, ids, gates, *weights = make_problem()
    x = torch.randn(9, 129, device=DEVICE, requires_grad=True)[:, 1::2]
    check(Problem(x, ids.int().T.contiguous().T, gates.T.contiguous().T, *weights), on(backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_frozen_weights_and_inference(backend):
    problem = make_problem()
    expected = every_expert_on_every_token(*problem)
    frozen = (*problem[:3], *(weights._replace(master=None) for weights in problem[3:]))
    grads = (torch.autograd.grad(y.sum(), problem.x)[0] for y in (on(backend)(*frozen), expected))
    assert_close(*grads, 1e-5)
    with torch.no_grad():
        assert_close(on(backend)(*frozen), expected, 1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens(backend):
    assert not check(make_problem(tokens=0), on(backend))["down"].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("row_a_slot", [False, True])
@torch.no_grad()
def test_linear_writes_into_the_callers_buffer(backend, row_a_slot):
    x, ids, *_ = make_problem(tokens=21, top_k=8, experts=3, width=128)
    weights = make_weights((3, 48, 128), packed=True)
    rows = torch.randn(21, 8, 128, device=DEVICE) if row_a_slot else x[:, None]
    out = torch.full((21, 8, 48), torch.nan, device=DEVICE)
    expert_linear(rows.squeeze(1), ids, weights, out=out, backend=backend)
    assert_close(out, (weights.dense(torch.float64)[ids] @ rows.double()[..., None])[..., 0], 1e-5)


@pytest.mark.gpu
@needs_hopper
@torch.no_grad()
def test_linear_takes_dense_weights_on_hopper():
    x, ids, _, weights, _ = make_problem(300, 2, 3, 128, 96, False, torch.bfloat16)
    expected = (weights.dense(torch.float64)[ids] @ x.double()[:, None, :, None])[..., 0]
    assert_close(expert_linear(x, ids, weights, backend="cuda"), expected, 1e-2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_id_out_of_range_spoils_only_its_token_and_sets_the_status(backend):
    problem = make_problem()
    statuses = torch.zeros(3, 1, dtype=torch.int32, device=DEVICE).unbind()
    with torch.no_grad():
        expected = on(backend)(*problem, status=statuses[0])
        assert statuses[0].item() == 0
        bad = torch.zeros_like(problem.ids, dtype=torch.bool)
        bad[[1, 4, 8], [0, 1, 1]] = True
        problem.ids[bad], expected[bad.any(1)] = torch.tensor([-1, 2, 2**32], device=DEVICE), torch.nan
        torch.testing.assert_close(on(backend)(*problem, status=statuses[0]), expected, equal_nan=True)
        rows = expert_linear(problem.x, problem.ids, problem.gate_up, status=statuses[1], backend=backend)
    assert torch.equal(rows.isnan(), bad[..., None].expand_as(rows))
    (grad_x,) = torch.autograd.grad(on(backend)(*problem, status=statuses[2]).sum(), problem.x)
    assert torch.equal(grad_x.isnan(), expected.isnan())
    assert [status.item() for status in statuses] == [1, 1, 1]


@pytest.mark.parametrize(
    ("backend", "shape"),
    [
        ("triton", (9, 1, 2)),
        *[pytest.param("cuda", (333, 1, experts, 512, 384), marks=pytest.mark.gpu) for experts in (3, 40)],
    ],
    ids=str,
)
def test_ids_out_of_range_add_nothing_to_the_weights_gradients(backend, shape):
    """Expert parallelism pads its rows with them."""
    x, ids, gates, *weights = make_problem(
        *shape, dtype=torch.bfloat16 if backend == "cuda" else torch.float32
    )
    masters, grad_y = [each.master for each in weights], torch.randn_like(x)
    expected = every_expert_on_every_token(x[::2], ids[::2], gates[::2], *weights)
    expected_grads = torch.autograd.grad(expected, masters, grad_y[::2].double())
    ids[1::2] = -1
    with poisoned_memory():
        grads = torch.autograd.grad(on(backend)(x, ids, gates, *weights), masters, grad_y)
    for grad, wanted in zip(grads, expected_grads, strict=True):
        assert_close(grad, wanted, TOLERANCES[x.dtype])


@settings(max_examples=6)
@given(slots=st.integers(1, 3000), experts=st.integers(1, 5))
def test_the_counting_sort_is_stable(slots, experts):
    from hydralm.kernels.experts.sort import sort_slots

    ids, gates = torch.randint(experts, (slots, 1), device=DEVICE), torch.rand(slots, 1, device=DEVICE)
    segments, order = sort_slots(ids, experts, gates), ids.flatten().argsort(stable=True)
    assert torch.equal(segments.order.long(), order) and torch.equal(segments.gates, gates[order, 0])
    assert segments.starts.tolist() == [(ids < expert).sum() for expert in range(experts + 1)]


@given(counts=st.lists(st.integers(0, 90), min_size=1, max_size=6))
def test_padded_segments_match_the_loop_that_a_cpu_takes(counts):
    ends = torch.tensor(counts).cumsum(0)
    left, right, weight = (
        torch.randn(sum(counts), 3),
        torch.randn(sum(counts), 5),
        torch.randn(len(ends), 3, 5),
    )
    padded = PaddedSegments(ends, sum(counts))
    assert_close(padded.linear(right, weight), segment_linear(right, weight, None, ends), 1e-5)
    outer = segment_outer(left, right, ends, torch.float32)
    assert_close(padded.add_outer(left, right, torch.zeros_like(weight)), outer, 1e-5)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("torch", torch.float32), ("triton", torch.float32)]
    + [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in (torch.float32, torch.bfloat16)],
)
def test_new_routing_and_length_add_no_graph(backend, dtype):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(on(backend), backend=counter, fullgraph=True)
    for tokens in (7, 11):
        problem = make_problem(tokens, dtype=dtype)
        for tensor in problem[:3]:
            torch._dynamo.mark_dynamic(tensor, 0)
        check(problem, compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_flops_are_those_of_the_chosen_experts(backend):
    problem = make_problem()
    with FlopCounterMode(display=False) as counter:
        on(backend)(*problem).sum().backward()
    assert counter.get_total_flops() == 6 * problem.ids.numel() * 3 * 64 * 64


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "packed"), [("triton", True), ("cuda", True), pytest.param("cuda", False, marks=needs_hopper)]
)
def test_a_full_gpu_gives_the_same_bits_every_time(backend, packed):
    """A race between decoding and the tensor cores shows only under load, and in few elements."""
    problem = make_problem(16384, 4, 32, 1024, 512, packed, torch.bfloat16)

    def step():
        y = on(backend)(*problem)
        return y, *torch.autograd.grad(y, list(problem.leaves.values()), problem.x)

    first = step()
    for _ in range(5):
        assert all(map(torch.equal, step(), first))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton", "cuda"])
def test_a_cuda_graph_follows_new_routing(backend):
    problem = make_problem(dtype=torch.bfloat16)

    def step():
        y = on(backend)(*problem)
        return y.detach(), *torch.autograd.grad(y.sum(), list(problem.leaves.values()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    problem.ids.random_(2)
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_auto_takes_cuda_only_for_a_few_tokens_on_its_grid(monkeypatch):
    monkeypatch.setattr(backends, "_platform_obstacle", lambda *args: "")
    monkeypatch.setattr(hardware, "_describe", lambda device: hardware.RTX_3060)
    on_grid, off_grid = (ExpertWeights(*Packed.empty((4, 32, inputs))) for inputs in (64, 96))

    def select(backend, weights, slots):
        return select_backend(backend, DEVICE, torch.bfloat16, weights, inference_slots=slots)

    assert [select("auto", on_grid, slots).backend for slots in (8, 8000, None)] == [
        "cuda",
        "triton",
        "triton",
    ]
    choice = select("auto", off_grid, 8)
    assert choice.backend == "triton" and "inputs in multiples of 64, not 32 and 96" in choice.reason
    with pytest.raises(BackendError, match="inputs in multiples of 64"):
        select("cuda", off_grid, 8)
    with pytest.raises(BackendError, match="needs MXFP4 weights"):
        prepack(ExpertWeights(torch.ones(4, 32, 64)))


def test_dense_weights_take_cuda_on_hopper_and_for_a_few_tokens_only_by_name():
    meta = torch.device("meta")  # which stands for an H100

    def select(backend, slots, inputs=64, dtype=torch.bfloat16):
        weights = ExpertWeights(torch.empty(4, 64, inputs, device=meta))
        return select_backend(backend, meta, dtype, weights, inference_slots=slots).backend

    assert [select("auto", slots) for slots in (8, 8000, None)] == ["triton", "cuda", "cuda"]
    assert select("cuda", 8) == "cuda"
    assert select("auto", None, inputs=96) == select("auto", None, dtype=torch.float32) == "triton"
    with pytest.raises(BackendError, match=r"or else Hopper.* multiples of 64"):
        select("cuda", None, inputs=96)


@pytest.mark.gpu
@needs_hopper
@torch.no_grad()
def test_another_experts_dense_weights_never_reach_a_result():
    """A panel runs past the end of a matrix that does not fill it."""
    x, ids, gates, *weights = make_problem(300, 1, 2, 320, 64, False, torch.bfloat16)
    expected = every_expert_on_every_token(x, ids.zero_(), gates, *weights)
    for matrices in weights:
        matrices.values[1] = torch.nan
    assert_close(on("cuda")(x, ids, gates, *weights), expected, 1e-2)


@pytest.mark.parametrize(
    ("field", "spoil", "error", "message"),
    [
        ("x", lambda x: x.long(), TypeError, "x must be floating point"),
        ("x", lambda x: x[:, :32], ValueError, r"x must have shape \(9, 64\)"),
        ("ids", lambda ids: ids.float(), TypeError, "expert_ids must be int32 or int64"),
        ("ids", lambda ids: ids[:, 0], ValueError, r"expert_ids must be \[tokens, k\]"),
        ("ids", lambda ids: ids.to("meta"), ValueError, "expert_ids is on meta"),
        ("gates", lambda gates: gates.half(), TypeError, "gates must be torch.float32"),
        ("gates", lambda gates: gates[:, :1], ValueError, r"gates must have shape \(9, 2\)"),
        ("down", lambda w: w._replace(scales=None), TypeError, "MXFP4 blocks with scales"),
        ("down", lambda w: w._replace(master=w.master[:1]), ValueError, "its master is"),
        ("down", lambda w: w._replace(fragments=w.scales), ValueError, "not what prepack makes"),
        ("down", lambda w: ExpertWeights(w.master[:1]), ValueError, r"gate_up must be \(1, 128, 64\)"),
        ("down", lambda w: ExpertWeights(w.master.to("meta")), ValueError, "down is on meta"),
    ],
)
def test_bad_input_is_named(field, spoil, error, message):
    problem = make_problem()
    with pytest.raises(error, match=message):
        routed_experts(*problem._replace(**{field: spoil(getattr(problem, field))}))


def test_linear_refuses_to_drop_a_gradient():
    x, ids, _, weights, _ = make_problem()
    with pytest.raises(ValueError, match="no backward pass"):
        expert_linear(x, ids, weights)


@torch.no_grad()
def test_linear_refuses_a_buffer_that_kernels_cannot_write():
    x, ids, _, weights, _ = make_problem()
    with pytest.raises(ValueError, match="must be contiguous"):
        expert_linear(x, ids, weights, out=x.new_empty(9, 2, 256)[..., ::2], backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 300])
@torch.no_grad()
def test_inductor_compiles_inference(tokens):
    x, ids, gates, *weights = make_problem(tokens, dtype=torch.bfloat16)
    problem = (x, ids, gates, *map(prepack, weights))
    assert torch.equal(torch.compile(routed_experts, fullgraph=True)(*problem), routed_experts(*problem))
