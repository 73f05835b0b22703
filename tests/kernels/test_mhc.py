from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels import hardware, mhc
from hydralm.kernels.backend import BackendError
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

pytestmark = pytest.mark.usefixtures("quick_interpreter")

BACKENDS = ["torch", "triton"]
KINDS = ["static", "dynamic", "mean", "learned"]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Problem:
    """A read and a write ("static", "dynamic") or a collapse ("mean", "learned"), on random inputs."""

    kind: str
    n: int = 4
    width: int = 24
    batch: int = 2
    length: int = 3
    norm: str | None = "rmsnorm"
    iterations: int = 3
    dtype: torch.dtype = torch.float32

    def inputs(self):
        n, width = self.n, self.width
        rows, scales = (n * (n + 2), 3) if self.kind == "dynamic" else (n, 1)
        values = {"streams": (torch.randn(self.batch, self.length, n, width) + 0.3).to(self.dtype)}
        if self.kind in ("static", "dynamic"):
            values["update"] = torch.randn(self.batch, self.length, width).to(self.dtype)
        if self.kind == "static":
            values["log_alpha"] = torch.randn(n, n)
        if self.kind in ("dynamic", "learned"):
            # The kernels round fn to the streams' dtype. Both sides get the same values.
            values["fn"] = (torch.randn(rows, n * width) / (n * width) ** 0.5).to(self.dtype).float()
            values |= {"base": torch.randn(rows), "scale": torch.rand(scales) + 0.5}
        if self.norm:
            values["gain"] = torch.rand(width) + 0.5
        if self.norm == "layernorm":
            values["bias"] = torch.randn(width)
        return {name: value.to(DEVICE) for name, value in values.items()}

    def read(self, inputs, backend):
        streams = inputs["streams"]
        norm = mhc.Normalization(inputs["gain"], inputs.get("bias"), 1e-5) if self.norm else None
        if self.kind == "static":
            return mhc.static_read(
                streams, inputs["log_alpha"], norm, iterations=self.iterations, backend=backend
            )
        projection = mhc.Projection(inputs["fn"], inputs["base"], inputs["scale"]) if "fn" in inputs else None
        if self.kind == "dynamic":
            return mhc.dynamic_read(streams, projection, norm, iterations=self.iterations, backend=backend)
        return mhc.collapse(streams, projection, norm, backend=backend), None

    def forward(self, inputs, backend):
        normed, carry = self.read(inputs, backend)
        if carry is None:
            return {"normed": normed}
        return {"normed": normed, "written": mhc.write(carry, inputs["update"], backend=backend)}


def results(forward, inputs, backend, layout=lambda x: x):
    """The outputs, and every input's gradient under fixed random gradients of the outputs."""
    leaves = {name: layout(value).detach().requires_grad_() for name, value in inputs.items()}
    outputs = forward(leaves, backend)
    generator = torch.Generator().manual_seed(1)
    seeds = [
        layout(torch.randn(out.shape, generator=generator).bfloat16().to(out)) for out in outputs.values()
    ]
    grads = torch.autograd.grad(list(outputs.values()), list(leaves.values()), seeds)
    return outputs | {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def check_against_float64(problem, layout=lambda x: x, backend="triton"):
    inputs = problem.inputs()
    expected = results(problem.forward, {name: value.double() for name, value in inputs.items()}, "torch")
    with poisoned_memory():
        got = results(problem.forward, inputs, backend, layout)
    for name, value in expected.items():
        # One stream has nothing to be weighed against: these gradients vanish, and only rounding is left.
        if problem.n == 1 and value.abs().max() < 1e-2:
            assert got[name].abs().max() < 2e-2, name
        else:
            assert_close(got[name], value, TOLERANCES[problem.dtype], name)


@pytest.mark.vectors(file="mhc", backends=BACKENDS)
def test_mhc_vectors(case, backend):
    leaves, options = case.leaves("in") | case.leaves("param"), case.options
    epsilons = options["eps"], options["norm_eps"]
    if "hc_fn" in leaves:
        projection = mhc.Projection(leaves["hc_fn"], leaves["hc_base"], leaves["hc_scale"], *epsilons)
        outputs = {"y": mhc.collapse(leaves["x"], projection, backend=backend)}
    else:
        projection = mhc.Projection(leaves["fn"], leaves["base"], leaves["scale"], *epsilons)
        branch_in, carry = mhc.dynamic_read(
            leaves["x"], projection, iterations=options["sinkhorn_iters"], backend=backend
        )
        branch_out = torch.tanh(branch_in @ leaves["branch_w"].T)
        outputs = dict(zip(["h_pre", "h_post", "comb"], carry.maps, strict=True))
        outputs |= {"branch_in": branch_in, "branch_out": branch_out}
        outputs["y"] = mhc.write(carry, branch_out, backend=backend)
    case.check_outputs(outputs)
    case.check_gradients(outputs["y"], leaves)


def test_static_streams_follow_the_formula():
    streams, update = torch.randn(2, 3, 2, 8), torch.randn(2, 3, 8)
    doubly_stochastic = torch.tensor([[0.8, 0.2], [0.2, 0.8]])
    mixed, carry = mhc.static_read(streams, doubly_stochastic.log() + torch.tensor([[1.0], [-2.0]]))
    first, second = streams.unbind(2)
    assert_close(mixed, 0.8 * first + 0.2 * second, 1e-5)
    assert_close(
        mhc.write(carry, update), torch.stack([first + 0.8 * update, second + 0.2 * update], 2), 1e-5
    )
    assert_close(mhc.collapse(streams), (first + second) / 2, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(
    n=st.integers(2, 8),
    width=st.integers(3, 32),
    length=st.integers(1, 3),
    norm=st.sampled_from([None, "rmsnorm", "layernorm"]),
    iterations=st.integers(1, 4),
)
def test_triton_matches_the_reference(kind, n, width, length, norm, iterations):
    torch.manual_seed(width)
    check_against_float64(Problem(kind, n, width, 2, length, norm, iterations))


@pytest.mark.parametrize(
    "problem",
    [
        Problem("static", n=1),
        Problem("dynamic", n=1),
        Problem("static", n=2, width=384, norm="layernorm", dtype=torch.bfloat16),
        Problem("dynamic", n=3, width=96, norm="layernorm", dtype=torch.bfloat16),
        Problem("static", n=3, width=2880, batch=1, length=1),
    ],
    ids=str,
)
def test_triton_at_the_edges(problem):
    check_against_float64(problem)


def test_programs_that_walk_over_several_tiles(monkeypatch):
    one_multiprocessor = hardware._describe(DEVICE)._replace(multiprocessors=1)
    monkeypatch.setattr(hardware, "_describe", lambda device: one_multiprocessor)
    check_against_float64(Problem("dynamic", n=2, batch=1, length=19, iterations=1, dtype=torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "width"), [(2, 384), (3, 96), (4, 1024), (8, 2880)])
def test_triton_at_real_sizes(n, width, kind, dtype):
    norm = "layernorm" if n % 2 or n == 8 else "rmsnorm"
    check_against_float64(Problem(kind, n, width, 3, 451, norm, 20 if n == 4 else 5, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "width", "iterations"), [(4, 1024, 20), (8, 2880, 5)])
def test_results_repeat_bit_for_bit(n, width, iterations):
    problem = Problem(
        "dynamic", n, width, 2, 4096, "layernorm" if n == 8 else "rmsnorm", iterations, torch.bfloat16
    )
    inputs = problem.inputs()
    first, second = (results(problem.forward, inputs, "triton") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def sequence_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 2 else x


def padded_rows(x):
    return torch.cat([x, torch.full_like(x, torch.nan)], -1)[..., : x.shape[-1]]


def every_other_column(x):
    return torch.stack([x, torch.full_like(x, torch.nan)], -1)[..., 0]


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize("layout", [sequence_first, padded_rows, every_other_column])
def test_strided_inputs_and_gradients(kind, layout):
    check_against_float64(Problem(kind, n=2, length=2, iterations=1), layout)


def unaligned_rows(x):
    return torch.cat([torch.full_like(x[..., :1], torch.nan), x], -1)[..., 1:]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "layout"),
    [
        (Problem("dynamic", 4, 1024, 3, 1451, "rmsnorm", 20), torch.clone),
        (Problem("dynamic", 3, 96, 3, 451, "layernorm", 5), sequence_first),
        (Problem("dynamic", 2, 384, 3, 451, "rmsnorm", 5), padded_rows),
        (Problem("dynamic", 2, 384, 1, 1, None, 5), unaligned_rows),
        (Problem("learned", 4, 1024, 3, 451, "rmsnorm"), torch.clone),
        (Problem("learned", 1, 8, 2, 3, None), every_other_column),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_cuda_matches_the_reference(problem, layout):
    problem = replace(problem, dtype=torch.bfloat16)
    if (
        mhc.select_backend("auto", DEVICE, problem.dtype, problem.n, problem.width, dynamic=True).backend
        != "cuda"
    ):
        pytest.skip("this GPU has too little shared memory")
    check_against_float64(problem, layout, "cuda")


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's sigmoid
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("kind", "logits"), [("static", "log_alpha"), ("dynamic", "base")])
def test_extreme_logits_stay_finite(kind, logits, backend):
    problem = Problem(kind, n=3, length=1, iterations=5)
    inputs = problem.inputs()
    inputs[logits] = 100 * inputs[logits].sign()
    # One column of the matrix is starved in every row.
    inputs[logits].view(-1, 3)[:, 0] = -100
    for name, value in results(problem.forward, inputs, backend).items():
        assert value.isfinite().all(), name


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens(kind):
    problem = Problem(kind, length=0)
    got = results(problem.forward, problem.inputs(), "triton")
    assert got["normed"].shape == (2, 0, 24)
    assert not got["d_gain"].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_compiles_as_one_graph(kind, backend):
    torch.compiler.reset()
    problem = Problem(kind, n=2, length=1, norm="layernorm", iterations=1)
    inputs = problem.inputs()
    compiler = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    got = results(torch.compile(problem.forward, fullgraph=True, backend=compiler), inputs, backend)
    for name, expected in results(problem.forward, inputs, backend).items():
        assert_close(got[name], expected, 1e-4, name)


@pytest.mark.gpu
def test_compiles_as_one_graph_on_cuda():
    torch.compiler.reset()
    problem = Problem("dynamic", n=2, width=64, iterations=1, dtype=torch.bfloat16)
    inputs = problem.inputs()
    got = results(torch.compile(problem.forward, fullgraph=True), inputs, "cuda")
    torch.testing.assert_close(got, results(problem.forward, inputs, "cuda"), rtol=0, atol=0)


def test_both_backends_count_the_same_flops():
    problem, counts = Problem("dynamic", n=2, length=1, iterations=1), []
    for backend in BACKENDS:
        with FlopCounterMode(display=False) as counter:
            results(problem.forward, problem.inputs(), backend)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("backends", [BACKENDS, BACKENDS[::-1]], ids="-".join)
def test_a_dynamic_read_and_its_write_cannot_mix_backends(backends):
    problem = Problem("dynamic", n=2)
    inputs = {name: value.requires_grad_() for name, value in problem.inputs().items()}
    normed, carry = problem.read(inputs, backends[0])
    with pytest.raises(ValueError, match="same backend"):
        mhc.write(carry, normed, backend=backends[1])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("streams", (3, 4, 24), "streams must be"),
        ("fn", (24, 24), r"fn must have shape \(24, 96\)"),
        ("scale", (1,), "scale must have shape"),
        ("gain", (23,), "weight must have shape"),
        ("update", (2, 4, 24), "update must have shape"),
    ],
)
def test_wrong_shapes_are_named(name, shape, message):
    problem = Problem("dynamic")
    with pytest.raises(ValueError, match=message):
        problem.forward(problem.inputs() | {name: torch.ones(shape, device=DEVICE)}, "torch")


@pytest.mark.parametrize(
    ("dtype", "n", "width", "message"),
    [
        (torch.float16, 2, 8, "bfloat16 or float32"),
        (torch.float32, 9, 8, "at most 8"),
        (torch.float32, 5, 8200, "8192"),
    ],
)
def test_triton_refuses_what_it_cannot_run(dtype, n, width, message):
    assert mhc.select_backend("auto", DEVICE, dtype, n, width, dynamic=True).backend == "torch"
    with pytest.raises(BackendError, match=message):
        mhc.select_backend("triton", DEVICE, dtype, n, width, dynamic=True)


@pytest.mark.parametrize(
    ("dtype", "n", "width", "dynamic", "message"),
    [
        (torch.bfloat16, 2, 64, False, "only dynamic"),
        (torch.float32, 2, 64, True, "needs bfloat16"),
        (torch.bfloat16, 5, 64, True, "up to 4 streams"),
        (torch.bfloat16, 2, 60, True, "multiple of 8"),
        (torch.bfloat16, 4, 1024, True, "more shared memory"),
    ],
)
def test_triton_takes_what_cuda_refuses(monkeypatch, dtype, n, width, dynamic, message):
    monkeypatch.setattr("hydralm.kernels.backend._platform_obstacle", lambda *_: "")
    monkeypatch.setattr(hardware, "_describe", lambda device: hardware.RTX_3060)
    assert mhc.select_backend("auto", DEVICE, dtype, n, width, dynamic=dynamic).backend == "triton"
    with pytest.raises(BackendError, match=message):
        mhc.select_backend("cuda", DEVICE, dtype, n, width, dynamic=dynamic)
