import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.ssm.mamba_layer import MambaLayer

from hydralm.config.overrides import load_config
from hydralm.model.costs import size_of
from hydralm.model.stack import meta_model
from tests.support.models import gradients, random_batch, tiny_model
from tests.support.numerics import DEVICE, assert_close, poisoned_memory

VARIANTS = {
    "static": [],
    "dynamic": ["model.streams.kind=dynamic", "model.streams.n=4", "model.mamba.rank=4"],
    "plain": [
        "model.streams.kind=none",
        "model.norm=layernorm",
        "model.mamba.rank=1",
        "model.moe.weights=bf16",
        "model.moe.balance=aux_loss",
        "model.attention.rope=false",
    ],
}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request):
    return tiny_model(*VARIANTS[request.param])


def preset_size(name):
    config = load_config([f"model={name}"])
    return size_of(meta_model(config.model, config.kernels, torch.device("cpu")))


def test_every_sublayer_is_a_stock_megatron_layer(model):
    assert set(model.config.pattern) == set("MR*E-")
    assert [type(layer) for layer in model.layers] == [MambaLayer] * len(model.config.pattern)


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(1, 40), min_size=2, max_size=4), data=st.data())
@torch.no_grad()
def test_changing_one_document_leaves_the_others_alone(model, lengths, data):
    changed = data.draw(st.integers(0, len(lengths) - 1))
    doc_ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).int()[None].to(DEVICE)
    tokens = random_batch(1, sum(lengths)).tokens
    before = model(tokens, doc_ids)
    after = model(torch.where(doc_ids == changed, (tokens + 1) % 512, tokens), doc_ids)
    inside = doc_ids == changed
    assert_close(after[~inside], before[~inside], 1e-5)
    assert (after[inside] - before[inside]).abs().amax(-1).min() > 1e-3
    assert_close(before[inside], model(tokens[inside][None])[0], 1e-4, "the document on its own")


@settings(max_examples=6)
@given(position=st.integers(1, 69))
@torch.no_grad()
def test_no_token_sees_the_future(model, position):
    tokens = random_batch(1, 70).tokens
    other = torch.cat([tokens[:, :position], (tokens[:, position:] + 1) % 512], dim=1)
    assert_close(model(other)[:, :position], model(tokens)[:, :position], 1e-5)


@pytest.mark.parametrize("letter", "MR*")
@torch.no_grad()
def test_each_sequence_mixer_does_see_the_past(letter):
    model = tiny_model(f"model.pattern={letter}")
    tokens = random_batch(1, 8).tokens
    other = torch.cat([(tokens[:, :1] + 1) % 512, tokens[:, 1:]], dim=1)
    assert not torch.equal(model(other)[:, 5:], model(tokens)[:, 5:])  # beyond any convolution


def test_every_parameter_gets_a_gradient(model):
    for name, grad in gradients(model, random_batch()).items():
        assert grad is not None and grad.isfinite().all() and grad.any(), name


@torch.no_grad()
def test_stepping_gives_the_logits_of_the_full_forward(model):
    batch = random_batch(2, 20)
    doc_ids = batch.doc_ids.clamp(max=batch.doc_ids[:, 10:11])
    state = model.new_state(2, 20)
    pieces = [model(batch.tokens[:, :11], doc_ids[:, :11], state), model(batch.tokens[:, 11:15], None, state)]
    pieces += [model(batch.tokens[:, [position]], None, state) for position in range(15, 20)]
    assert_close(torch.cat(pieces, dim=1), model(batch.tokens, doc_ids), 1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_initialising_writes_every_parameter_and_buffer(variant):
    with poisoned_memory():
        poisoned = tiny_model(*VARIANTS[variant])
    clean = tiny_model(*VARIANTS[variant])
    expected = dict(clean.named_parameters()) | dict(clean.named_buffers())
    for name, tensor in [*poisoned.named_parameters(), *poisoned.named_buffers()]:
        assert torch.equal(tensor, expected[name]), name


def test_the_seed_decides_the_weights_of_each_part_alone():
    first, longer, reseeded = tiny_model(), tiny_model("model.pattern=ME-"), tiny_model("seed=1")
    assert torch.equal(first.head.weight, longer.head.weight)
    assert not torch.equal(first.head.weight, reseeded.head.weight)


def test_presets_have_their_stated_sizes():
    assert preset_size("hydra_base") == pytest.approx((1117e6, 266e6), rel=3e-3)
    assert preset_size("hydra_large") == pytest.approx((7e9, 1e9), rel=0.05)


@pytest.mark.parametrize("size", ["small", "base"])
def test_transformer_baselines_match_in_active_parameters(size):
    dense, hybrid = preset_size(f"transformer_{size}"), preset_size(f"hydra_{size}")
    assert dense.active_parameters == pytest.approx(hybrid.active_parameters, rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_gpu_kernels_give_the_gradients_of_the_fallbacks(variant):
    ours, fallback = tiny_model(*VARIANTS[variant]), tiny_model(*VARIANTS[variant], "kernels=torch")
    assert all(choice.backend != "torch" for op, choice in ours.kernel_choices(DEVICE).items() if op != "mlp")
    batch = random_batch(2, 150)
    expected = gradients(fallback, batch)
    for name, grad in gradients(ours, batch).items():
        assert_close(grad, expected[name], 2e-3, name)
