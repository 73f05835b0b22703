import itertools
from importlib import resources

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hydralm.common.errors import UserError
from hydralm.common.torch_internals import compiled_graphs
from hydralm.config.overrides import load_config
from hydralm.inference import decoder
from hydralm.inference.decoder import CHUNK, Decoder, chunks
from hydralm.inference.loading import build_model
from hydralm.inference.sampling import Sampling
from hydralm.model.expert_bank import ExpertBank
from hydralm.model.regions import find_regions
from tests.support.models import build, tiny_config, tiny_model
from tests.support.numerics import assert_close

PRESETS = sorted(
    file.name.removesuffix(".yaml") for file in (resources.files("hydralm.conf") / "model").iterdir()
)
# With passes of four tokens, the second prompt starts just where a pass would.
PROMPTS = [[5, 9, 2, 7, 1, 8, 3, 3, 6], [4, 4, 11, 20, 9], [17]]
SEEDED = Sampling(seed=0)


def narrow(preset):
    """The preset's layers and streams, at hydra_tiny's sizes."""
    full, config = load_config([f"model={preset}"]).model, tiny_config()
    config.model.pattern, config.model.streams, config.model.norm = full.pattern, full.streams, full.norm
    config.model.mamba.rank, config.model.attention.rope = full.mamba.rank, full.attention.rope
    return build(config)


def decode(model, prompts, steps, sampling=SEEDED, **options):
    """Each row's tokens, and the logits [rows, steps, vocabulary]."""
    running = Decoder(model, prompts, steps, sampling, **options)
    tokens, logits = zip(*[(running.step(), running.logits.clone()) for _ in range(steps)], strict=True)
    return [list(row) for row in zip(*tokens, strict=True)], torch.stack(logits, dim=1)


@torch.no_grad()
def assert_matches_full_forward(model, **options):
    steps = 4
    tokens, logits = decode(model, PROMPTS, steps, **options)
    texts = [torch.tensor(prompt + row) for prompt, row in zip(PROMPTS, tokens, strict=True)]
    full = model(torch.nn.utils.rnn.pad_sequence(texts, batch_first=True).to(model.device))
    for row, prompt in enumerate(PROMPTS):
        assert_close(logits[row], full[row, len(prompt) - 1 :][:steps], 1e-4, f"row {row}")


@pytest.mark.parametrize("preset", PRESETS)
def test_stepping_gives_the_full_forwards_logits(preset, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 4)
    assert_matches_full_forward(narrow(preset))


def test_stepping_with_the_options_that_no_preset_has():
    options = (
        "model.mamba.rank=1",
        "model.mamba.output_norm=true",
        "model.norm=layernorm",
        "model.m2rnn.bias=true",
    )
    assert_matches_full_forward(tiny_model(*options))


def test_the_compiled_step_has_one_graph_a_region():
    model = tiny_model("model.pattern=MER*-ME")
    torch.compiler.reset()
    before = compiled_graphs()
    with torch.compiler.set_stance(force_backend="eager"):
        compiled = decode(model, PROMPTS, 4, compile=True)
    assert compiled_graphs() - before == len(find_regions(model).keys() - {"embedding"})
    assert compiled[0] == decode(model, PROMPTS, 4)[0]


@pytest.mark.gpu
def test_the_compiled_step_gives_the_full_forwards_logits():
    assert_matches_full_forward(tiny_model(), compile=True)


@pytest.mark.gpu
def test_the_step_compiles_once_after_a_prompt_too_long_for_the_register_fed_experts():
    model = tiny_model("model.pattern=E", "model.moe.width=64")
    torch.compiler.reset()
    before = compiled_graphs()
    decode(model, [[1, 2, 3] * 100], 3, compile=True)
    assert compiled_graphs() - before == len(find_regions(model).keys() - {"embedding"})
    assert model.modules_of(ExpertBank)[0].down_proj_fragments is not None


@pytest.mark.gpu
def test_a_step_is_one_graph_launch():
    running = Decoder(tiny_model(), PROMPTS, 3, Sampling(top_k=20, top_p=0.9))
    running.step(), running.step()
    with torch.profiler.profile() as profile:
        running.step()
    assert [event.name for event in profile.events() if "Launch" in event.name] == ["cudaGraphLaunch"]


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["rmsnorm", "layernorm"])
def test_a_loaded_model_casts_no_matrix_for_each_token(norm):
    trained = tiny_model("model.pattern=*-", "model.streams.kind=dynamic", f"model.norm={norm}")
    model = build_model(trained.config, trained.state_dict(), trained.device)
    state, token = model.new_state(1, 8), torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        model(token, state=state)
    cast = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    matrices = [list(weight.shape) for weight in model.parameters() if weight.ndim == 2]
    assert cast and not [shape for shape in cast if shape in matrices]


def test_a_row_depends_only_on_its_prompt_its_place_and_the_seed():
    model = tiny_model()
    first, second = decode(model, [PROMPTS[1], PROMPTS[1]], 6)[0]
    assert first != second
    assert decode(model, [PROMPTS[1], PROMPTS[0]], 4)[0][0] == first[:4]
    assert decode(model, [PROMPTS[1]], 6, Sampling(seed=1))[0][0] != first
    assert decode(model, [[1]], 6, Sampling())[0] != decode(model, [[1]], 6, Sampling())[0]


def test_a_full_decoder_refuses_to_step():
    running = Decoder(tiny_model(), PROMPTS, 1, SEEDED)
    running.step()
    with pytest.raises(IndexError, match="room for 1"):
        running.step()


def test_a_diverged_model_is_reported():
    model = tiny_model()
    model.head.weight.detach()[3] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        decode(model, PROMPTS, 1)


@settings(max_examples=40)
@given(st.integers(1, 4 * CHUNK), st.sets(st.sampled_from([CHUNK, CHUNK + 1, 2 * CHUNK, 2 * CHUNK + 2, 7])))
def test_pieces_cover_a_row_and_never_begin_at_a_documents_start(length, starts):
    cut = [range(length)[chunk] for chunk in chunks(length, avoiding=starts)]
    assert list(itertools.chain(*cut)) == list(range(length))
    assert not starts & {chunk.start for chunk in cut}
    assert max(map(len, cut)) <= CHUNK + len(starts)
