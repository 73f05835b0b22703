"""The M2RNN layer."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from hydralm.common.settings import SettingError
from hydralm.model.mixers.m2rnn import M2RNN, M2RNNConfig
from tests.kernels.m2rnn_emulator import both_backends, emulated_without_gpu, on_either_backend
from tests.support.numerics import DEVICE, assert_close, poisoned_memory
from tests.support.vectors import doc_ids_of

WIDTH = 24


def make_layer(backend="torch", **options):
    config = M2RNNConfig(**{"heads": 6, "key_dim": 16, "value_dim": 16} | options)
    layer = M2RNN(WIDTH, config, backend=backend).to(DEVICE)
    # At its initial weights the recurrence adds next to nothing to the skip path.
    for module in (layer.input_projection, layer.conv1d):
        torch.nn.init.normal_(module.weight, std=0.4)
    return layer


def alternating_ids(lengths):
    """Ids that come back: a document is a run of equal ids, and not everything with one id."""
    return doc_ids_of(torch.tensor([0, *lengths], device=DEVICE).cumsum(0)) % 2


@pytest.mark.vectors(file="m2rnn_layer", backends=["torch", "cuda"], emulated=True)
@on_either_backend
def test_layer_vectors(case, backend):
    options = case.options
    config = M2RNNConfig(
        heads=options["num_v_heads"],
        key_dim=options["k_head_dim"],
        value_dim=options["v_head_dim"],
        query_heads=options["num_q_heads"],
        key_heads=options["num_k_heads"],
        conv_width=options["kernel_size"],
        bias=options["add_bias"],
        skip=options["use_residual"],
        clip=options["gradient_clipping"],
        clip_rule=options["clip_mode"] or "carry",
        norm_eps=options["norm_eps"],
    )
    layer = M2RNN(options["d_model"], config, backend=backend).to(DEVICE)
    layer.load_state_dict(case.tensors("param"))
    inputs = case.leaves()
    y = layer(inputs["x"], doc_ids_of(inputs.get("cu_seqlens")))
    case.check_outputs({"y": y})
    case.check_gradients(y, inputs | dict(layer.named_parameters()))


@pytest.mark.parametrize(
    ("dtype", "length", "tolerance"),
    [(torch.float32, 37, 1e-4), pytest.param(torch.bfloat16, 1024, 2e-2, marks=pytest.mark.gpu)],
)
def test_the_fused_layer_matches_the_reference(dtype, length, tolerance):
    layer = make_layer(heads=2, key_heads=2, bias=True)
    x, grad = torch.randn(2, 2, length, WIDTH, device=DEVICE).to(dtype)
    doc_ids = torch.cat([alternating_ids([first, 2, length - first - 2]) for first in (1, 31)])

    def results(layer, x):
        y = layer(x.requires_grad_(), doc_ids)
        return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad.to(y.dtype))

    expected = results(copy.deepcopy(layer).double(), x.double())
    layer.backend = "cuda"
    with emulated_without_gpu(), poisoned_memory():
        got = results(layer, x)
    for name, result, reference in zip(["y", "x", *layer.state_dict()], got, expected, strict=True):
        assert_close(result, reference, tolerance, name)


@settings(max_examples=15)
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5), conv_width=st.integers(1, 5))
def test_packed_documents_give_what_they_give_alone(lengths, conv_width):
    layer = make_layer(conv_width=conv_width, bias=True)
    x = torch.randn(1, sum(lengths), WIDTH, device=DEVICE, requires_grad=True)
    packed = layer(x, alternating_ids(lengths))
    alone = torch.cat([layer(document) for document in x.split(lengths, dim=1)], dim=1)
    assert_close(packed, alone, 1e-5)
    grad, leaves = torch.randn_like(packed), [x, *layer.parameters()]
    for got, expected in zip(*(torch.autograd.grad(y, leaves, grad) for y in (packed, alone)), strict=True):
        assert_close(got, expected, 1e-4)


@both_backends
@pytest.mark.parametrize("conv_width", [1, 4])
@pytest.mark.parametrize("prompt", [1, 2, 9, 10, 11])
@torch.no_grad()
def test_stepping_matches_the_full_forward_and_leaves_the_weights_untouched(backend, conv_width, prompt):
    layer = make_layer(backend, conv_width=conv_width)
    weights = {name: weight.clone() for name, weight in layer.state_dict().items()}
    x = torch.randn(2, 16, WIDTH, device=DEVICE)
    # A prompt's last document may be shorter than the convolution.
    doc_ids = alternating_ids([prompt - 1, 17 - prompt] if prompt == 10 else [16]).expand(2, -1)
    state = layer.new_state(2, 16, DEVICE, x.dtype)
    pieces = [layer(x[:, :prompt], doc_ids[:, :prompt], state)]
    pieces += [layer(token, state=state) for token in x[:, prompt:].split(1, dim=1)]
    assert_close(torch.cat(pieces, dim=1), layer(x, doc_ids), 1e-5)
    assert all(torch.equal(weight, weights[name]) for name, weight in layer.state_dict().items())


@both_backends
def test_one_graph_serves_every_length_and_packing(backend):
    torch.compiler.reset()
    layer, counter = make_layer(backend), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for lengths in ([20, 20], [3, 30, 4], [70]):
        x = torch.randn(1, sum(lengths), WIDTH, device=DEVICE, requires_grad=True)
        doc_ids = alternating_ids(lengths)
        for tensor in (x, doc_ids):
            torch._dynamo.mark_dynamic(tensor, 1)
        results = [run(x, doc_ids) for run in (compiled, layer)]
        assert_close(*results, 1e-5)
        assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in results), 1e-4)
    assert counter.frame_count == 1


def test_reset_parameters_sets_every_parameter():
    with torch.device("meta"):
        layer = M2RNN(WIDTH, M2RNNConfig(heads=2, bias=True))
    for parameter in layer.to_empty(device="cpu").parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    assert torch.equal(layer.state_weight, torch.eye(16).expand(2, -1, -1))


@pytest.mark.parametrize("skip", [True, False])
def test_bf16_input_computes_in_bf16_and_reaches_every_parameter(skip):
    layer = make_layer("auto", skip=skip)
    x = torch.randn(20, 2, WIDTH, device=DEVICE).transpose(0, 1)
    y = layer(x.bfloat16())
    assert y.dtype == torch.bfloat16
    assert_close(y, layer(x), 3e-2)
    y.float().square().sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize(
    ("name", "value"),
    [("heads", 0), ("conv_width", 0), ("key_heads", 5), ("clip", 0.0), ("clip_rule", "norm")],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SettingError, match=f"model.m2rnn.{name}={value} must"):
        M2RNNConfig(**{name: value}).check(WIDTH)
