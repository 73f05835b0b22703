import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hydralm.common.settings import SettingError
from hydralm.kernels.backend import Choice
from hydralm.kernels.mamba3 import Mamba3Inputs, Mamba3Weights, gpu, reference
from hydralm.model.mixers import mamba3
from hydralm.model.mixers.mamba3 import Mamba3, Mamba3Config
from tests.kernels.m2rnn_emulator import emulated_without_gpu
from tests.kernels.mamba3_cases import assert_results_close
from tests.support.hopper import needs_hopper
from tests.support.interpreter import quick_interpreter  # noqa: F401
from tests.support.numerics import DEVICE, assert_close, poisoned_memory
from tests.support.vectors import doc_ids_of

pytestmark = pytest.mark.usefixtures("quick_interpreter")

BACKENDS = ["torch", "triton"]


@pytest.mark.vectors(file="mamba3_layer", backends=BACKENDS)
def test_layer_vectors(case, backend):
    options = case.options
    config = Mamba3Config(
        rank=options["mimo_rank"] if options["is_mimo"] else 1,
        state_size=options["d_state"],
        head_dim=options["headdim"],
        expand=options["expand"],
        groups=options["ngroups"],
        rope_fraction=options["rope_fraction"],
        min_decay_rate=options["A_floor"],
        output_norm=options["is_outproj_norm"],
    )
    layer = Mamba3(options["d_model"], config, backend=backend).to(DEVICE)
    layer.load_state_dict(case.tensors("param"))
    leaves = case.leaves()
    y = layer(leaves["x"], doc_ids_of(leaves.get("cu_seqlens")))
    case.check_outputs({"y": y})
    case.check_gradients(y, leaves | dict(layer.named_parameters()))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rank", [1, 4])
def test_stepping_at_head_width_16_matches_forward_and_keeps_the_weights(rank, backend):
    layer = Mamba3(16, Mamba3Config(rank=rank, state_size=16, head_dim=16), backend=backend).to(DEVICE)
    weights = {name: weight.clone() for name, weight in layer.state_dict().items()}
    x = torch.randn(1, 7, 16, device=DEVICE)
    state = layer.new_state(1, 7, DEVICE, x.dtype)
    with torch.no_grad():
        stepped = torch.cat([layer(piece, state=state) for piece in x.split([4, 1, 1, 1], 1)], 1)
        assert_close(stepped, layer(x), 1e-5)
    for name, weight in layer.state_dict().items():
        assert torch.equal(weight, weights[name]), name


def test_reset_parameters_fills_a_layer_built_on_meta():
    with torch.device("meta"):
        layer = Mamba3(32, Mamba3Config(head_dim=8, output_norm=True), residual_branches=16)
    layer.to_empty(device="cpu").requires_grad_(False)
    for parameter in layer.parameters():
        parameter.fill_(torch.nan)
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    dt = torch.nn.functional.softplus(layer.dt_bias)
    assert dt.min() >= 1e-3 and dt.max() <= 0.1
    assert layer.out_proj.weight.abs().max() == pytest.approx(1 / (64 * 16) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("key", "value"),
    [("rank", 3), ("head_dim", 48), ("groups", 3), ("state_size", 7), ("expand", 0), ("rope_fraction", 0.3)],
)
def test_bad_settings_are_named(key, value):
    with pytest.raises(SettingError, match=f"model.mamba.{key}={value}"):
        Mamba3Config(**{key: value}).check(64)


def layer_results(layer, x, doc_ids, d_y):
    x = x.detach().requires_grad_()
    leaves = {"d_x": x} | {f"d_{name}": weight for name, weight in layer.named_parameters()}
    with poisoned_memory():
        y = layer(x, doc_ids)
        gradients = torch.autograd.grad(y, list(leaves.values()), d_y.to(y.dtype))
    return {"y": y} | dict(zip(leaves, gradients, strict=True))


def perturbed_layer(width, config, dtype):
    layer = Mamba3(width, config, backend="torch").to(DEVICE)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2 if weight.dim() != 2 else 0.5 * width**-0.5)
            weight.copy_(weight.to(dtype))
    return layer


def assert_fused_layer_is_accurate(width, config, dtype, length, tolerances):
    layer = perturbed_layer(width, config, dtype)
    x, d_y = torch.randn(2, 2, length, width, device=DEVICE).to(dtype)
    doc_ids = (torch.rand(2, length, device=DEVICE) < 3 / length).cumsum(1).int()
    expected = layer_results(copy.deepcopy(layer).double(), x.double(), doc_ids, d_y)
    layer.backend = "cuda"
    assert_results_close(layer_results(layer, x, doc_ids, d_y), expected, *tolerances)


class ReferenceScans:
    """Stands in for the Hopper kernels, so that the kernels around them run anywhere."""

    def __init__(self, operands, pairing, normalize, backend):
        self.operands, self.pairing = operands, pairing

    def scan(self, q, k, v, z, rates, angles, biases, gains):
        inputs = Mamba3Inputs(q, k, v, *rates.permute(2, 0, 3, 1), angles, z)
        weights = Mamba3Weights(*biases, gains[:, 0, 0, 0], *gains.unbind(1)[1:])
        return reference.scan(inputs, weights, self.pairing, self.operands[-1], None)[0]

    def forward(self, carry):
        return self.scan(*self.operands[:-1]), None, torch.empty(0)

    def backward(self, states, d_y, d_final, d_z, d_v):
        q, k, v, z, rates, angles, biases, gains, _ = self.operands
        operands = q, k, v, z, rates, angles.expand(-1, -1, v.shape[2], -1), biases, gains
        # In another thread, since autograd is off inside a custom op.
        gradients = (
            ThreadPoolExecutor(1).submit(lambda: torch.func.vjp(self.scan, *operands)[1](d_y)).result()
        )
        d_v.copy_(gradients[2])
        d_z.copy_(gradients[3])
        return [*gradients, None]


@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (2, 3)])
def test_the_kernels_around_the_scans_match_the_layer(rank, groups, monkeypatch):
    monkeypatch.setattr(gpu, "scans_of", ReferenceScans)
    monkeypatch.setattr(mamba3, "select_backend", lambda backend, *_, **__: Choice(backend, "asked for"))
    config = Mamba3Config(rank=rank, groups=groups, state_size=16, head_dim=16, min_decay_rate=0.7)
    with emulated_without_gpu():
        assert_fused_layer_is_accurate(24, config, torch.float32, 21, (1e-5, 1e-4))


@torch.no_grad()
def assert_steps_are_accurate(width, config, dtype, backend, tolerance):
    layer = perturbed_layer(width, config, dtype)
    x = torch.randn(3, 5, width, device=DEVICE).to(dtype)
    expected = copy.deepcopy(layer).double()(x.double())
    layer.backend, state = backend, layer.new_state(3, 5, DEVICE, dtype)
    layer._inputs = None  # the many small launches that a step must do without
    with poisoned_memory():
        assert_close(
            torch.cat([layer(token, state=state) for token in x.split(1, 1)], 1), expected, tolerance
        )


def test_a_step_makes_its_inputs_in_the_fused_layers_kernel(monkeypatch):
    as_on_hopper = {"torch": Choice("torch", "asked for"), "triton": Choice("cuda", "asked for")}
    monkeypatch.setattr(mamba3, "select_backend", lambda backend, *_, **__: as_on_hopper[backend])
    config = Mamba3Config(rank=2, groups=3, state_size=16, head_dim=16, min_decay_rate=0.7)
    assert_steps_are_accurate(24, config, torch.float32, "triton", 1e-5)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rank": 1, "state_size": 64, "expand": 1},
        {"rank": 2, "groups": 3, "rope_fraction": 1.0, "output_norm": True, "min_decay_rate": 0.7},
    ],
    ids=str,
)
def test_the_fused_layer_in_bf16(options):
    assert_fused_layer_is_accurate(384, Mamba3Config(**options), torch.bfloat16, 1100, (1e-2, 2e-2))
    assert_steps_are_accurate(384, Mamba3Config(**options), torch.bfloat16, "cuda", 1e-2)


def test_the_fused_layer_refuses_documents_on_another_device():
    layer = Mamba3(64, Mamba3Config(), backend="cuda").to("meta")
    x = torch.empty(1, 8, 64, device="meta", dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="doc_ids is on cpu"):
        layer(x, torch.zeros(1, 8, dtype=torch.int32))
