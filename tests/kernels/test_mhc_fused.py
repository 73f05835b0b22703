"""A pending write and the next read, in one kernel."""

from dataclasses import dataclass

import pytest
import torch

from hydralm.kernels import hardware, mhc, nvrtc
from hydralm.kernels.backend import BackendError
from hydralm.kernels.gradients import accumulate_in_place
from hydralm.kernels.mhc.gpu import hopper
from tests.kernels.test_mhc import Problem, check_against_float64, results, sequence_first, unaligned_rows
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close

META = torch.device("meta")
PARAMETERS = ["fn", "base", "scale", "gain"]


@dataclass(frozen=True)
class Fused(Problem):
    """A write, and then a read ("dynamic") or a collapse ("learned")."""

    dtype: torch.dtype = torch.bfloat16

    def inputs(self):
        shape = self.batch, self.length
        write = {
            "update": torch.randn(*shape, self.width).to(self.dtype),
            "post": 2 * torch.rand(*shape, self.n),
            "comb": torch.randn(*shape, self.n, self.n).softmax(-2),
        }
        return super().inputs() | {name: value.to(DEVICE) for name, value in write.items()}

    def pending(self, inputs):
        maps = inputs["post"].detach(), inputs["post"], inputs["comb"]
        return mhc.PendingWrite(inputs["streams"], inputs["update"], maps)

    def forward(self, inputs, backend):
        projection = mhc.Projection(inputs["fn"], inputs["base"], inputs["scale"])
        operands = (
            self.pending(inputs),
            projection,
            mhc.Normalization(inputs["gain"], inputs.get("bias"), 1e-5),
        )
        if self.kind == "learned":
            return {"normed": mhc.write_and_collapse(*operands, backend=backend)}
        normed, (written, (_, post, comb)) = mhc.write_and_read(
            *operands, iterations=self.iterations, backend=backend
        )
        return {"normed": normed, "written": written, "next_post": post, "next_comb": comb}


@pytest.fixture
def on_hopper():
    if obstacle := hopper.obstacle(DEVICE, torch.bfloat16, 2, 384):
        pytest.skip(obstacle)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize(
    ("problem", "layout"),
    [
        (Fused("dynamic", 2, 384, 3, 2451, iterations=5), torch.clone),
        (Fused("dynamic", 4, 1024, 3, 1451, iterations=20), torch.clone),
        (Fused("dynamic", 3, 96, 3, 451, iterations=1), sequence_first),
        (Fused("dynamic", 2, 768, 1, 1, iterations=50), unaligned_rows),
        (Fused("dynamic", 4, 768, 2, 451), torch.clone),
        (Fused("dynamic", 1, 32, 2, 3), torch.clone),
        (Fused("learned", 2, 384, 3, 451), torch.clone),
        (Fused("learned", 4, 1024, 3, 451), torch.clone),
    ],
    ids=lambda value: getattr(value, "__name__", None) or f"{value.kind}-{value.n}x{value.width}",
)
def test_matches_the_reference(problem, layout):
    check_against_float64(problem, layout, "cuda")


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize(("n", "width", "iterations"), [(2, 384, 5), (4, 1024, 20)])
def test_results_repeat_bit_for_bit_and_equal_a_write_alone(n, width, iterations):
    problem = Fused("dynamic", n, width, 2, 4096, iterations=iterations)
    inputs = problem.inputs()
    first, second = (results(problem.forward, inputs, "cuda") for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    # Recomputation rebuilds the streams with the other kernel.
    assert torch.equal(first["written"], mhc.finish_write(problem.pending(inputs)))


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
@pytest.mark.parametrize("compiled", [False, True])
def test_parameters_gradients_are_added_in_place(compiled):
    torch.compiler.reset()
    problem = Fused("dynamic", 2, 384, 2, 100, iterations=5)
    inputs = {name: value.requires_grad_() for name, value in problem.inputs().items()}

    def loss():
        return sum(output.float().square().sum() for output in problem.forward(inputs, "cuda").values())

    once = torch.autograd.grad(loss(), list(inputs.values()))
    accumulate_in_place(inputs[name] for name in PARAMETERS)
    run = torch.compile(loss, fullgraph=True) if compiled else loss
    for _ in range(2):
        run().backward()
    for (name, value), grad in zip(inputs.items(), once, strict=True):
        assert_close(value.grad, 2 * grad, 1e-5, name)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_hopper")
def test_extreme_logits_zero_streams_and_no_tokens():
    problem = Fused("dynamic", 3, 96, iterations=1)
    inputs = problem.inputs()
    inputs["base"] = 100 * inputs["base"].sign()
    inputs["base"].view(-1, 3)[:, 0] = -100
    inputs["streams"][0] = inputs["update"][0] = 0
    for name, value in results(problem.forward, inputs, "cuda").items():
        assert value.isfinite().all(), name
    empty = Fused("dynamic", 3, 96, length=0, iterations=1)
    got = results(empty.forward, empty.inputs(), "cuda")
    assert got["normed"].shape == (2, 0, 96) and not any(got[f"d_{name}"].any() for name in PARAMETERS)


@pytest.mark.usefixtures("quick_interpreter")
def test_a_write_that_is_finished_alone_has_the_true_gradient():
    problem = Fused("dynamic", n=3, length=1, dtype=torch.float32)
    inputs = {name: value for name, value in problem.inputs().items() if name not in PARAMETERS}

    def finish(leaves, backend):
        return {"written": mhc.finish_write(problem.pending(leaves), backend=backend)}

    torch.testing.assert_close(results(finish, inputs, "triton"), results(finish, inputs, "torch"))


@pytest.mark.parametrize(
    ("problem", "gpu", "message"),
    [
        (Fused("dynamic", 2, 64), hardware.RTX_3060, "needs an H100"),
        (Fused("dynamic", 2, 64, dtype=torch.float32), hardware.H100, "needs bfloat16"),
        (Fused("dynamic", 2, 72), hardware.H100, "2 streams of width 72"),
        (Fused("learned", 5, 64), hardware.H100, "5 streams of width 64"),
        (Fused("dynamic", 2, 64, norm="layernorm"), hardware.H100, "an RMSNorm"),
    ],
)
def test_what_it_cannot_fuse_is_named(monkeypatch, problem, gpu, message):
    monkeypatch.setattr(hardware, "_describe", lambda device: gpu)
    with pytest.raises(BackendError, match=message):
        problem.forward({name: value.to(META) for name, value in problem.inputs().items()}, "cuda")


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_default_shape_keeps_to_its_registers(direction):
    binary = nvrtc.build(f"mhc_{direction}.cu", "sm_90a", **hopper.macros(direction, 2, 384, 5))
    assert binary.usage[f"mhc_{direction}"].spilled_bytes == 0
