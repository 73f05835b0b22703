"""The public layers in a training loop that is not hydralm's."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from hydralm import layers, ops
from hydralm.model.stack import meta_model
from tests.support.models import EVERY_PART, random_batch, tiny_config, tiny_model
from tests.support.numerics import DEVICE, assert_close

WIDTH = 32
SEQUENCE_MIXERS = {
    "mamba": lambda: layers.Mamba3(WIDTH, layers.Mamba3Config(rank=2, state_size=16, head_dim=16)),
    "m2rnn": lambda: layers.M2RNN(WIDTH, layers.M2RNNConfig(heads=2)),
    "attention": lambda: layers.Attention(WIDTH, layers.AttentionConfig(heads=2, head_dim=16)),
    "window": lambda: layers.Attention(WIDTH, layers.AttentionConfig(heads=2, head_dim=16, window=3)),
}
MIXERS = SEQUENCE_MIXERS | {"moe": lambda: moe(), "mlp": lambda: layers.MLP(WIDTH, layers.MLPConfig(32))}
# Row 0 starts documents at 4 and 5, and row 1 only inside a call.
DOC_IDS = torch.tensor([[7, 7, 7, 7, 0, 7, 7, 7, 7], [1, 1, 1, 1, 1, 1, 1, 2, 2]], device=DEVICE).int()
CALLS = [slice(0, 4), slice(4, 5), slice(5, 9)]


def moe(weights="mxfp4"):
    return layers.MoE(WIDTH, layers.MoEConfig(experts=2, width=32, shared_width=0, weights=weights))


def activations(length=9):
    return torch.randn(2, length, WIDTH, device=DEVICE)


def output(layer, *arguments):
    result = layer(*arguments)
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", SEQUENCE_MIXERS)
@torch.no_grad()
def test_a_document_may_start_with_a_calls_first_token(name):
    layer, x = MIXERS[name]().to(DEVICE), activations()
    state, parts = layer.new_state(2, 9, DEVICE, x.dtype), []
    for call in CALLS:
        parts.append(layer(x[:, call], DOC_IDS[:, call].contiguous(), state))
        state = copy.deepcopy(state)
    assert_close(torch.cat(parts, 1), layer(x, DOC_IDS), 1e-4)


@pytest.mark.parametrize("name", SEQUENCE_MIXERS)
@torch.no_grad()
def test_calls_without_ids_and_the_first_with_them_continue_the_document(name):
    layer, x = MIXERS[name]().to(DEVICE), activations()
    state, fives = layer.new_state(2, 9, DEVICE, x.dtype), torch.full_like(DOC_IDS[:, :1], 5)
    parts = [layer(x[:, call], ids, state) for call, ids in zip(CALLS, (None, fives, None), strict=True)]
    assert_close(torch.cat(parts, 1), layer(x), 1e-4)


@pytest.mark.parametrize(("name", "fields"), [("mamba", 4), ("m2rnn", 2), ("attention", 4)])
@torch.no_grad()
def test_a_state_keeps_its_fields_and_can_be_rebuilt_from_them(name, fields):
    layer, x, ids = MIXERS[name]().to(DEVICE), activations(), torch.zeros_like(DOC_IDS)
    state = layer.new_state(2, 9, DEVICE, x.dtype)
    assert len(state) == fields and isinstance(state, ops.Mamba3State) == (name == "mamba")
    layer(x[:, :4], ids[:, :4], state)
    rebuilt = type(state)(*(tensor.clone() for tensor in state))
    assert_close(layer(x[:, 4:], ids[:, 4:], rebuilt), layer(x)[:, 4:], 1e-4)


@torch.no_grad()
def test_a_whole_model_with_ngrams_starts_a_document_with_a_call():
    model, tokens = tiny_model(*EVERY_PART).eval(), random_batch(seq_len=9).tokens
    model.embedding.ngrams.weight.normal_()
    state = model.new_state(2, 9)
    parts = [model(tokens[:, call], DOC_IDS[:, call].contiguous(), state) for call in CALLS]
    assert_close(torch.cat(parts, 1), model(tokens, DOC_IDS), 1e-4)


@pytest.mark.parametrize("weights", ["mxfp4", "bf16"])
@pytest.mark.parametrize("update", ["fused", "by hand"])
def test_a_plain_loop_trains_the_weights_that_are_saved(weights, update):
    layer, x = moe(weights).to(DEVICE), activations()
    optimizer, losses = torch.optim.AdamW(layer.experts.parameters(), lr=1e-2, fused=True), []
    for _ in range(8):
        losses.append((layer(x)[0] - x).square().mean())
        losses[-1].backward()
        if update == "fused":
            optimizer.step()
        else:
            for master in layer.experts.parameters():
                master.data -= 1e-2 * master.grad.sign()  # this leaves no trace in the tensor's version
        layer.zero_grad()
    reloaded = moe(weights).to(DEVICE)
    reloaded.experts.auto_repack = False
    reloaded.load_state_dict(layer.state_dict())
    with torch.no_grad():
        assert torch.equal(layer.eval()(x)[0], reloaded(x)[0])
    assert layer.experts.quantisation_error() == reloaded.experts.quantisation_error()
    assert losses[-1] < 0.8 * losses[0]


def test_two_forward_passes_share_one_backward_pass():
    layer, first, second = moe().to(DEVICE), activations(), activations()
    (layer(first)[0].sum() + checkpoint(layer, second, use_reentrant=False)[0].sum()).backward()
    expected = torch.autograd.grad(layer(torch.cat([first, second]))[0].sum(), layer.experts.gate_up_proj)
    assert_close(layer.experts.gate_up_proj.grad, expected[0], 1e-5)


def test_a_compiled_layer_follows_its_masters():
    layer, x = moe().to(DEVICE), activations()
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    before = compiled(x)[0]
    layer.experts.down_proj.data *= 2
    assert_close(compiled(x)[0], 2 * before, 1e-5)


def test_the_trainers_and_the_loaders_model_never_quantises_in_a_forward_pass(monkeypatch):
    config = tiny_config("model.pattern=E")
    model = meta_model(config.model, config.kernels, DEVICE)
    model.initialise(DEVICE, seed=0)
    monkeypatch.delattr(layers.ExpertBank, "_quantise")
    assert model(random_batch().tokens).isfinite().all()


@pytest.mark.parametrize("name", MIXERS)
def test_autocast_gives_what_a_bf16_input_gives(name):
    layer, x = MIXERS[name]().to(DEVICE), activations()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = output(layer, x, DOC_IDS)
    expected = output(layer, x.bfloat16(), DOC_IDS)
    assert torch.equal(got, expected)
    grads = (torch.autograd.grad(y.sum(), list(layer.parameters())) for y in (got, expected))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_autocast_leaves_the_streams_in_their_dtype(kind):
    config = layers.StreamsConfig(kind=kind, n=4)
    connection = layers.make_hyper_connection(WIDTH, config, layers.Norm(WIDTH)).to(DEVICE)
    collapse = layers.make_collapse(WIDTH, config, layers.Norm(WIDTH)).to(DEVICE)
    streams = torch.randn(2, 9, 4, WIDTH, device=DEVICE)

    def block(dtype):
        read, carry = connection.read(streams=streams)
        return collapse(connection.write(carry, read.bfloat16().to(dtype)))

    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = block(torch.bfloat16)
    assert torch.equal(got, block(torch.float32))


@pytest.mark.parametrize("name", MIXERS)
def test_a_layer_that_was_cast_to_bf16_computes_with_its_rounded_weights(name):
    layer, x = MIXERS[name]().to(DEVICE).bfloat16(), activations().bfloat16()
    assert_close(output(layer, x), output(copy.deepcopy(layer).float(), x), 1e-2)


def test_m2rnns_decay_stays_in_fp32():
    gate = MIXERS["m2rnn"]().bfloat16().decay_gate
    decay = gate(torch.full((2,), -8.0, dtype=torch.bfloat16))
    assert decay.dtype == torch.float32 and (decay < 1).any()  # bf16 has nothing between 0.996 and 1


def test_the_routers_bias_stays_in_fp32():
    router = moe().router
    router.bias.fill_(1.001)
    nn.Sequential(router).bfloat16()
    router.rebalance(torch.tensor([0.0, 4.0]))
    assert router.weight.dtype == torch.bfloat16
    torch.testing.assert_close(router.bias, torch.tensor([1.002, 1.0]))


@pytest.mark.parametrize(
    "build", [*MIXERS.values(), lambda: layers.Linear(WIDTH, 4), lambda: layers.Norm(WIDTH)]
)
def test_integer_input_is_refused(build):
    with pytest.raises(TypeError, match=r"floating-point activations, not torch\.int64"):
        build()(torch.ones(2, 9, WIDTH, dtype=torch.int64))


@pytest.mark.parametrize("shape", [(1, 9), (2, 1), (9,), (2, 9, 1)])
def test_doc_ids_of_another_shape_are_refused(shape):
    doc_ids, x = torch.zeros(shape, dtype=torch.int32, device=DEVICE), activations()
    calls = [(build().to(DEVICE), x) for build in (*SEQUENCE_MIXERS.values(), moe)]
    for layer, inputs in [*calls, (tiny_model("model.pattern=-"), random_batch(seq_len=9).tokens)]:
        with pytest.raises(ValueError, match=r"doc_ids must be \[batch, seq\] = \[2, 9\]"):
            layer(inputs, doc_ids)
