"""The optional parts of a model: each changes the function, and keeps documents and decoding right."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.layers import MLP, Attention, AttentionConfig, MLPConfig, MoE, MoEConfig
from hydralm.model.costs import size_of
from hydralm.model.regions import compile_model, find_regions
from hydralm.model.roles import roles_of
from tests.support.models import EVERY_PART, gradients, random_batch, tiny_model
from tests.support.numerics import DEVICE, assert_close


def trained(*overrides):
    """With values in the tables that start at zero."""
    model = tiny_model(*overrides)
    for part in (model.embedding.ngrams, model.embedding.matches):
        if part is not None:
            torch.nn.init.normal_(part.weight)
    return model


@pytest.mark.parametrize(
    "setting",
    [
        "attention.window=3",
        "attention.qk_norm=true",
        "attention.token_shift=true",
        "mlp.token_shift=true",
        "attention.score_gain=2",
        "attention.value_embedding=true",
        "embedding.norm=true",
        "embedding.tied=true",
        "embedding.skip=E",
        "embedding.ngram_orders=[2]",
        "embedding.match_window=24",
        "logit_cap=0.1",
        "moe.gain=2",
    ],
)
def test_each_part_changes_the_logits_and_the_fused_loss_follows(setting):
    batch, model = random_batch(), trained("model.pattern=*E-", f"model.{setting}")
    logits = model(batch.tokens, batch.doc_ids)
    assert not torch.allclose(logits, tiny_model("model.pattern=*E-")(batch.tokens, batch.doc_ids), atol=1e-4)
    expected = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum")
    assert_close(model.loss(*batch[:3])[0], expected, 1e-5)


@settings(max_examples=8)
@given(st.integers(1, 13), st.integers(1, 13))
@torch.no_grad()
def test_with_every_part_documents_are_isolated_and_decoding_matches(boundary, prompt):
    model, tokens = trained(*EVERY_PART), random_batch(2, 16).tokens
    doc_ids = (torch.arange(16, device=DEVICE) >= boundary).int().repeat(2, 1)
    whole = model(tokens, doc_ids)
    assert_close(whole[:, boundary:], model(tokens[:, boundary:]), 1e-4)

    state, prompt = model.new_state(2, 16), max(prompt, boundary + 1)
    steps = [model(tokens[:, :prompt], doc_ids[:, :prompt], state)]
    steps += [model(token, None, state) for token in tokens[:, prompt:].split(1, dim=1)]
    assert_close(torch.cat(steps, dim=1), whole, 1e-4)


def test_with_every_part_each_parameter_has_a_gradient_and_compiling_keeps_it():
    model, batch = trained(*EVERY_PART), random_batch()
    expected = {name: grad.clone() for name, grad in gradients(model, batch).items()}
    assert [name for name, grad in expected.items() if not grad.any()] == []
    compile_model(model, "regional", "aot_eager")
    for name, grad in gradients(model, batch).items():
        assert_close(grad, expected[name], 1e-4, name)


def test_a_letter_has_its_own_settings_and_region_and_inherits_the_rest():
    model = tiny_model(*EVERY_PART)
    assert list(find_regions(model)) == [
        "embedding",
        "attention_W",
        "moe_F",
        "attention",
        "moe",
        "mlp",
        "head",
    ]
    windowed, wide, plain, narrow, _ = model.mixers
    assert (windowed.config.window, plain.config.window, windowed.config.heads) == (4, None, 4)
    assert (wide.experts.shapes["down_proj"], narrow.experts.shapes["down_proj"]) == (
        (8, 64, 64),
        (4, 64, 32),
    )


def test_a_window_sees_exactly_its_tokens_and_caches_no_more():
    layer, x = Attention(32, AttentionConfig(2, 1, 16, window=5)), torch.randn(1, 12, 32, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(x)[0, 9].sum(), x)
    assert grad[0].any(1).nonzero().flatten().tolist() == [5, 6, 7, 8, 9]
    assert layer.new_state(1, 1000, x.device, x.dtype).keys.shape[2] == 5


def test_stored_ngram_tables_keep_their_hash():
    model = tiny_model("model.embedding.ngram_orders=[2,3]", "model.embedding.ngram_rows=1000")
    ngrams = model.embedding.ngrams
    model.embedding(torch.tensor([[7, 300, 41]], device=DEVICE)).streams[0, -1].sum().backward()

    def row(table, *symbols):
        code = 0
        for symbol in symbols:
            code = (code + symbol) * (1_103_515_245 + 2 * table) % (2**31 - 1)
        return 1000 * table + code % 1000

    assert ngrams.weight.grad.any(1).nonzero().flatten().tolist() == [row(0, 42, 301), row(1, 42, 301, 8)]


def test_tying_saves_one_table_and_lookups_are_never_active():
    plain, tied = size_of(tiny_model()), size_of(tiny_model("model.embedding.tied=true"))
    assert tied == (plain.parameters - 512 * 64, plain.active_parameters)
    with_values = size_of(tiny_model("model.attention.value_embedding=true"))
    gates = 2 * 64
    assert with_values == (plain.parameters + 512 * 32 + gates, plain.active_parameters + gates)


def test_relu_squared_and_the_experts_gain_follow_their_formulas():
    x, mlp = torch.randn(2, 3, 32), MLP(32, MLPConfig(48, "relu2"))
    assert_close(mlp(x), (x @ mlp.up_proj.weight.T).clamp(min=0).square() @ mlp.down_proj.weight.T, 1e-5)
    plain, gained = (MoE(32, MoEConfig(width=32, shared_width=0, gain=gain)) for gain in (1, 2.5))
    gained.load_state_dict(plain.state_dict())
    assert_close(gained(x)[0], 2.5 * plain(x)[0], 1e-5)


def test_outputs_that_start_at_zero_make_every_sublayer_the_identity():
    model, tokens = tiny_model("model.init.output_scale=0"), random_batch().tokens
    assert torch.equal(model.trunk(tokens).streams, model.embedding(tokens).streams)


def test_the_parts_of_every_fused_matrix_cover_it_once():
    model = tiny_model(*EVERY_PART, "model.pattern=WFMR-")
    for name, role in roles_of(model).items():
        if role.kind == "matrix":
            rows = range(model.get_parameter(name).shape[-2])
            assert sorted(row for part in role.parts for row in rows[part]) == list(rows), name
