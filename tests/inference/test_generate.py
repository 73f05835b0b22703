import json
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hydralm
from hydralm.cli import main
from hydralm.common.torch_internals import compiled_graphs
from hydralm.data.bpe import EOD_TOKEN, train_bpe
from hydralm.inference.decoder import Decoder
from hydralm.inference.prompts import encode_prompt
from hydralm.inference.text import Continuation, closing_sample
from hydralm.model.regions import compile_model
from tests.data.support import llama_spec
from tests.support.models import tiny_model

GREEDY = hydralm.Sampling(temperature=0)


def streamed(tokenizer, prompt, tokens):
    row = Continuation(tokenizer, prompt)
    return [row.add(token, last=count == len(tokens)) for count, token in enumerate(tokens, 1)]


@settings(max_examples=40)
@given(st.text(max_size=5), st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_streamed_text_never_splits_a_character(loaded, prompt, text):
    tokenizer = loaded[1]
    parts = streamed(tokenizer, tokenizer.encode(prompt), tokenizer.encode(text))
    assert "".join(parts) == text


@settings(max_examples=40)
@given(st.lists(st.integers(0, 255), max_size=12))
def test_bytes_that_are_not_text_stream_as_they_decode(loaded, tokens):
    assert "".join(streamed(loaded[1], [], tokens)) == loaded[1].decode(tokens)


def test_spaces_survive_a_tokenizer_that_drops_the_first_one():
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "WordLevel", "vocab": {"▁a": 0, "▁b": 1, "c": 2}, "unk_token": "c"}
    spec = json.dumps({"version": "1.0", "model": model, "pre_tokenizer": spaces, "decoder": spaces})
    assert streamed(hydralm.Tokenizer.from_spec(spec, []), [0], [1, 2, 0]) == [" b", "c", " a"]


def test_text_after_a_broken_character_is_streamed():
    tokenizer = hydralm.Tokenizer.from_spec(llama_spec(), ["</s>"])
    tokens = tokenizer.encode("日本語 the")
    del tokens[3]
    assert "".join(streamed(tokenizer, [], tokens)) == "\ufffd本語 the"


@pytest.fixture(scope="module")
def tokenizers():
    code = "def main():\n    return the cat\n        cats 猫\n"
    specs = {"byte level": train_bpe([code], 300), "llama": llama_spec()}
    return {name: hydralm.Tokenizer.from_spec(spec, [EOD_TOKEN, "</s>"]) for name, spec in specs.items()}


@pytest.mark.parametrize(
    ("style", "prompt", "rest"),
    [
        ("byte level", "return the ", "cat"),
        ("byte level", "return the cat", "s"),
        ("byte level", "def main():\n    ", "return"),
        ("byte level", "def main():\n", "    return"),
        ("llama", "the ", "the"),
        ("llama", "th", "e"),
        ("llama", " ", "the"),
    ],
)
def test_a_prompt_can_go_on_as_training_tokenized_it(tokenizers, style, prompt, rest):
    tokenizer = tokenizers[style]
    whole = [tokenizer.eod, *tokenizer.encode(prompt + rest)]
    encoded = encode_prompt(tokenizer, prompt)
    assert encoded.ids == whole[: len(encoded.ids)]
    following = whole[len(encoded.ids) :]
    assert following[0] in encoded.first_tokens
    row = Continuation(tokenizer, encoded.ids, encoded.tail_characters)
    assert "".join(map(row.add, following)) == rest


@pytest.mark.parametrize("style", ["byte level", "llama"])
@settings(max_examples=60)
@given(st.text("the ca\n\t猫", min_size=1, max_size=6))
def test_no_first_token_changes_the_prompt(tokenizers, style, prompt):
    tokenizer = tokenizers[style]
    encoded = encode_prompt(tokenizer, prompt)
    assert encoded.tail or tokenizer.decode(encoded.ids) == prompt
    for token in encoded.first_tokens:
        gained = Continuation(tokenizer, encoded.ids, encoded.tail_characters).add(token, last=True)
        assert prompt + gained == tokenizer.decode([*encoded.ids, token])


@pytest.mark.parametrize("prompt", ["the ", "the cat", "def main():\n    ", "猫"])
@torch.no_grad()
def test_only_the_first_token_is_constrained_and_only_new_ones_count(tokenizers, prompt):
    tokenizer = tokenizers["byte level"]
    model = tiny_model(f"model.vocab_size={tokenizer.vocab_size}")
    encoded = encode_prompt(tokenizer, prompt)
    ids, new = list(encoded.ids), 0
    allowed = encoded.first_tokens
    while new < 3:
        logits = model(torch.tensor([ids]))[0, -1]
        ids.append(max(allowed or range(len(logits)), key=logits.__getitem__))
        allowed, new = (), new + (tokenizer.decode(ids) != prompt)
    text = hydralm.generate(model, tokenizer, prompt, max_tokens=3, sampling=GREEDY)
    assert prompt + text == tokenizer.decode(ids)


def test_each_row_stops_at_the_end_of_its_document(loaded, monkeypatch):
    model, tokenizer = loaded
    (a,), (b,), eod = tokenizer.encode("a"), tokenizer.encode("b"), tokenizer.eod
    steps = iter([[a, b], [eod, b], [a, eod]])
    monkeypatch.setattr(Decoder, "step", lambda self: next(steps))
    assert list(hydralm.stream(model, tokenizer, ["", ""])) == [["a", "b"], ["", "b"], ["", ""]]


def test_a_batch_gives_each_prompt_the_text_it_gets_alone(run):
    loaded, prompts = hydralm.load(run, "cpu"), ["The cat sees a dog. The", "", "The 猫"]
    alone = [hydralm.generate(*loaded, prompt, max_tokens=6, sampling=GREEDY) for prompt in prompts]
    assert hydralm.generate(*loaded, prompts, max_tokens=6, sampling=GREEDY) == alone
    assert all(alone)
    assert hydralm.generate(*loaded, []) == []


def test_a_model_without_text_gives_ids_and_refuses_a_prompt():
    model, tokenizer = tiny_model(), hydralm.Tokenizer(None, 512, 511)
    ids = hydralm.generate(model, tokenizer, "", max_tokens=3, sampling=GREEDY).split()
    assert len(ids) == 3 and all(map(str.isdecimal, ids))
    with pytest.raises(hydralm.UserError, match="cannot read text"):
        hydralm.generate(model, tokenizer, "a")


def test_the_closing_sample_compiles_nothing_and_leaves_the_model_alone(loaded):
    tokenizer = loaded[1]
    model = tiny_model(f"model.vocab_size={tokenizer.vocab_size}")
    compile_model(model, "regional")
    graphs, random_state = compiled_graphs(), torch.get_rng_state()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert closing_sample(model, tokenizer)
    assert compiled_graphs() == graphs and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_command_prints_only_the_text(command, run, export, loaded):
    prompts = ["The heron", "The"]
    sampling = hydralm.Sampling(0.7, top_k=9, top_p=0.9, seed=3)
    texts = hydralm.generate(*loaded, prompts, max_tokens=8, sampling=sampling)
    options = ["--max-tokens=8", "--temperature=0.7", "--top-k=9", "--top-p=0.9", "--seed=3"]
    both = command("generate", run, "--prompt", prompts[0], "--prompt", prompts[1], *options)
    assert both == f"The heron{texts[0]}\n\nThe{texts[1]}\n"
    assert command("generate", export, *options, "--prompt", prompts[0]) == f"The heron{texts[0]}\n"


def test_a_closed_pipe_ends_the_command_quietly(export, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, pytest.raises(SystemExit, match="141"):
        monkeypatch.setattr(sys, "stdout", pipe)
        main(["generate", str(export), "--prompt", "The"])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--top-p", "2"], "top_p=2.0 must be"),
        (["--max-tokens", "0"], "max_tokens=0 must be"),
        (["--max-tokens", "1000001"], "max_tokens=1000001 must be at most 1,000,000"),
        (["--prompt", "caf\udce9"], "not valid UTF-8"),
        (["hello"], "neither an option nor KEY=VALUE"),
        (["model.width=32"], "model.width has no effect on `hydralm generate`"),
        (["device=cpu", "kernels.m2rnn=cuda"], "kernels.m2rnn=cuda needs a CUDA GPU"),
    ],
)
def test_mistakes_get_a_short_message(refusal, export, arguments, message):
    assert message in refusal("generate", export, *arguments)


def test_a_text_ends_before_its_first_stop_string(loaded, run, command):
    options = {"max_tokens": 20, "sampling": hydralm.Sampling(seed=3)}
    prompts = ["the cat", "a dog sees "]
    whole = hydralm.generate(*loaded, prompts, **options)
    inside, never_finished = whole[0][6:13], whole[1][-2:] + "\0"
    assert len(inside) == 7
    expected = [text.partition(inside)[0] for text in whole]
    assert hydralm.generate(*loaded, prompts, stop=[never_finished, inside], **options) == expected
    assert hydralm.generate(*loaded, prompts[0], stop=inside, **options) == expected[0]
    printed = command("generate", run, "--prompt=the cat", "--max-tokens=20", "--seed=3", f"--stop={inside}")
    assert printed == f"the cat{expected[0]}\n"
    with pytest.raises(hydralm.UserError, match="stop='' would end every text"):
        hydralm.generate(*loaded, prompts, stop="")
