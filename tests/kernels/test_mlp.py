from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from hydralm.kernels import nvrtc
from hydralm.kernels.backend import BackendError
from hydralm.kernels.mlp import relu2_mlp
from hydralm.kernels.mlp.op import FEWEST_TOKENS
from hydralm.kernels.registry import OPS
from hydralm.layers import MLP, MLPConfig, MoE, MoEConfig
from tests.support.aot import GPUS, compile_launches
from tests.support.hopper import GPU_BACKENDS
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

META = torch.device("meta")
pytestmark = pytest.mark.usefixtures("quick_interpreter")


def make_inputs(tokens, width, hidden, dtype=torch.float32, device=DEVICE):
    """The weights are fp32, with values that `dtype` holds exactly."""
    x = torch.randn(*tokens, width, device=device, dtype=dtype)
    up = torch.randn(hidden, width, device=device) / width**0.5
    down = torch.randn(width, hidden, device=device) / hidden**0.5
    return [t.requires_grad_() for t in (x, up.to(dtype).float(), down.to(dtype).float())]


def fused(*inputs, backend="triton"):
    return relu2_mlp(*inputs, backend)


@pytest.fixture(params=GPU_BACKENDS)
def on_gpu(request):
    return partial(fused, backend=request.param)


def results(run, inputs, d_y):
    y = run(*inputs)
    return y.detach(), *torch.autograd.grad(y, [t for t in inputs if t.requires_grad], d_y.to(y.dtype))


def check(inputs, tolerance, run=fused):
    exact = [t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    d_y = torch.randn_like(inputs[0])
    expected = results(lambda x, up, down: (x @ up.T).clamp(min=0).square() @ down.T, exact, d_y)
    with poisoned_memory():
        got = results(run, inputs, d_y)
    for ours, reference in zip(got, expected, strict=True):
        assert_close(ours, reference, tolerance)
    return got


def fused_flops(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return sum(count for op, count in counter.get_flop_counts()["Global"].items() if "relu2" in str(op))


@pytest.mark.parametrize("tokens", [(0,), (), (3, 45)])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_each_backend_follows_the_formula(tokens, backend):
    check(make_inputs(tokens, 24, 136), 1e-5, lambda *inputs: relu2_mlp(*inputs, backend))


def test_strided_operands_and_a_frozen_weight():
    x, up, down = (t.detach().T.contiguous().T for t in make_inputs((5,), 24, 136))
    check([x.requires_grad_(), up, down.requires_grad_()], 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_activation_does_not_hide_a_nan():
    x, up, down = make_inputs((2,), 24, 136)
    x.detach()[0, 0] = torch.nan
    y = fused(x, up, down)
    assert y[0].isnan().all() and y[1].isfinite().all()


def test_wrong_shapes_are_named():
    x, up, _ = make_inputs((4,), 8, 16)
    with pytest.raises(ValueError, match=r"got \(4, 8\), \(16, 8\) and \(16, 8\)"):
        relu2_mlp(x, up, up)


@pytest.mark.parametrize(
    ("dtype", "hidden", "activation", "reason"),
    [
        (torch.float16, 64, "relu2", "needs bf16"),
        (torch.bfloat16, 60, "relu2", "multiples of 8, not 32 and 60"),
        (torch.bfloat16, 64, "swiglu", "only the activation relu2"),
    ],
)
def test_what_the_kernels_cannot_take_goes_to_torch_or_is_refused(dtype, hidden, activation, reason):
    layer = MLP(32, MLPConfig(hidden, activation), backend="triton").to(DEVICE)
    choice = OPS["mlp"].select("auto", META, dtype, layer.op_shape())
    assert choice.backend == "torch" and reason in choice.reason
    with pytest.raises(BackendError, match=reason):
        layer(torch.zeros(1, 4, 32, device=DEVICE, dtype=dtype))


@pytest.mark.parametrize(
    ("tokens", "dtype", "takes_kernels"),
    [
        (FEWEST_TOKENS, torch.bfloat16, True),
        (FEWEST_TOKENS - 1, torch.bfloat16, False),
        (FEWEST_TOKENS, torch.float32, False),
    ],
)
def test_auto_takes_the_kernels_for_many_tokens_in_bf16(tokens, dtype, takes_kernels):
    inputs = make_inputs((tokens,), 32, 64, dtype, META)
    assert bool(fused_flops(lambda: relu2_mlp(*inputs))) == takes_kernels


@pytest.mark.parametrize(("experts", "shared"), [("torch", "torch"), ("auto", "auto"), ("cuda", "auto")])
def test_the_shared_expert_is_on_torch_when_the_experts_are(experts, shared):
    with META:
        assert MoE(32, MoEConfig(), backend=experts).shared.backend == shared


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_six_products_are_counted(backend):
    inputs = make_inputs((2, 5), 32, 64, torch.bfloat16, META)
    with FlopCounterMode(display=False) as counter:
        relu2_mlp(*inputs, backend).sum().backward()
    assert counter.get_total_flops() == 6 * 2 * 10 * 32 * 64


def test_it_compiles_into_one_graph_for_any_length():
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    check(make_inputs((5,), 24, 136), 1e-5, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(make_inputs((7,), 24, 136), 1e-5, compiled)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "width", "hidden"),
    [(9001, 384, 1536), (1, 384, 1536), (301, 40, 200), (30000, 8, 264), (1100, 712, 8200)],
)
def test_bf16(on_gpu, tokens, width, hidden):
    _, _, d_up, d_down = check(make_inputs((tokens,), width, hidden, torch.bfloat16), 1e-2, on_gpu)
    assert all((grad != grad.bfloat16()).any() for grad in (d_up, d_down))


@pytest.mark.gpu
def test_bf16_at_an_address_that_tma_cannot_take(on_gpu):
    x, up, down = make_inputs((301,), 40, 200, torch.bfloat16)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x.detach())
    check([shifted.requires_grad_(), up, down], 1e-2, on_gpu)


@pytest.mark.gpu
def test_bf16_takes_no_tokens_and_keeps_a_nan_in_its_row(on_gpu):
    check(make_inputs((0,), 40, 200, torch.bfloat16), 0.0, on_gpu)
    x, up, down = make_inputs((2,), 40, 200, torch.bfloat16)
    x.detach()[0, 0] = torch.nan
    y = on_gpu(x, up, down)
    assert y[0].isnan().all() and y[1].isfinite().all()


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_values(on_gpu):
    inputs, graph = make_inputs((500,), 384, 1536, torch.bfloat16), torch.cuda.CUDAGraph()
    d_y = torch.randn_like(inputs[0])
    results(on_gpu, inputs, d_y)
    with torch.cuda.graph(graph):
        replayed = results(on_gpu, inputs, d_y)
    inputs[0].detach().normal_()
    graph.replay()
    for got, expected in zip(replayed, results(on_gpu, inputs, d_y), strict=True):
        assert_close(got, expected, 1e-3)


def test_an_h100_takes_the_cuda_backend_and_keeps_its_tiles_in_registers():
    shape = {"width": 32, "hidden": 64, "activation": "relu2"}
    assert OPS["mlp"].select("auto", META, torch.bfloat16, shape).backend == "cuda"
    with pytest.raises(BackendError, match="needs bf16"):
        OPS["mlp"].select("cuda", META, torch.float32, shape)
    for backward in (0, 1):
        (usage,) = nvrtc.build("mlp_products.cu", "sm_90a", BACKWARD=backward).usage.values()
        assert usage.spilled_bytes == 0


def launch():
    for tokens in (1, 160):
        x, h = (torch.zeros(tokens, size, dtype=torch.bfloat16) for size in (384, 1536))
        up = torch.zeros(1536, 384, dtype=torch.bfloat16)
        torch.ops.hydralm.relu2_linear(x, up, "triton")
        torch.ops.hydralm.relu2_linear_backward(x, up.T, h, "triton")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="compiles for GPUs that are absent")
def test_it_compiles_once_for_each_architecture_and_fits():
    for architecture, kernels in compile_launches(launch, *GPUS).items():
        assert len(kernels) == 2 and not any(kernel.spilled_bytes for kernel in kernels), kernels
        for kernel in kernels:
            assert kernel.shared_memory <= GPUS[architecture].shared_memory
