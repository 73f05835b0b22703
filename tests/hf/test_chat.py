"""The whole road: fine-tune on conversations, talk, export, and talk in transformers."""

import io
import json
import math
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import hydralm
from hydralm.common.errors import UserError
from hydralm.data.chat_format import ChatFormat, chat_tokenizer
from hydralm.inference.loading import build_model
from hydralm.runs.folder import RunFolder
from hydralm.runs.source import Source, open_source
from hydralm.training.vocabulary import with_vocabulary
from tests.hf.support import exported
from tests.support.conversations import ANIMALS, conversations, write_conversations
from tests.support.models import build, tiny_config
from tests.support.runs import assert_same_run, column

GREEDY = hydralm.Sampling(temperature=0)


@pytest.fixture(scope="module")
def chat_data(runs):
    return (
        "data=chat",
        f"data.path={write_conversations(runs.home / 'chats.jsonl', conversations(200, turns=2))}",
    )


@pytest.fixture(scope="module")
def tuned(runs, run, chat_data):
    folder = runs.home / "tuned"
    runs.train(folder, f"init_from={run}", *chat_data, "train.seq_len=80", "train.steps=30", "optim.lr=0.01")
    return folder


@pytest.mark.parametrize("tied", [False, True])
def test_growing_the_vocabulary_keeps_the_old_tokens_logits(run, tied):
    old = open_source(run).tokenizer
    config = tiny_config(
        "model.pattern=*-",
        f"model.vocab_size={old.vocab_size}",
        "model.attention.value_embedding=true",
        f"model.embedding={{tied:{tied},ngram_orders:[2,3],ngram_rows:{old.vocab_size},ngram_width:8}}",
    )
    weights = {name: torch.randn(each.shape) / 4 for name, each in build(config).state_dict().items()}
    source = Source(run, config.model, old, 16, lambda prefix="": weights)
    grown = with_vocabulary(source, chat_tokenizer(old, None, []))
    before, after = (build_model(s.config, s.read_weights(), torch.device("cpu")) for s in (source, grown))
    tokens = torch.randint(old.vocab_size, (2, 12))
    logits, new = after(tokens).tensor_split([old.vocab_size], dim=-1)
    torch.testing.assert_close(logits, before(tokens))
    torch.testing.assert_close(new, logits.mean(-1, keepdim=True).expand_as(new))
    assert grown.config.vocab_size % 64 == 0 and new.numel()


def test_a_chat_reads_each_token_once_and_answers_as_a_fresh_one_does(tuned, monkeypatch):
    model, tokenizer = hydralm.load(tuned, "cpu")
    read, walk = [], model.walk
    monkeypatch.setattr(
        model, "walk", lambda tokens, *a, **k: read.extend(tokens[0].tolist()) or walk(tokens, *a, **k)
    )
    chat = hydralm.Chat(model, tokenizer)
    assert chat.reply("7 the dog", max_tokens=99, sampling=GREEDY) in ANIMALS.values()
    assert chat.reply("7 the cat", max_tokens=2, sampling=GREEDY)  # it is cut short
    third = chat.reply("7 the bird", max_tokens=99, sampling=GREEDY)
    assert read == chat.tokens

    next(chat.stream("This turn is given up.", sampling=GREEDY))
    chat.reply("7 the cat", max_tokens=12, sampling=GREEDY)
    chat.reply("the dog " * 150, max_tokens=12, sampling=GREEDY)  # it outgrows the state
    rendering = ChatFormat(tokenizer).prompt(chat.messages[:-1]) + chat.messages[-1]["content"]
    assert len(chat.messages) == 10 and chat.tokens == ChatFormat(tokenizer).encode(rendering)
    del chat.messages[4:]
    assert chat.reply("7 the bird", max_tokens=99, sampling=GREEDY) == third


def test_the_command_and_transformers_give_the_same_answers(tuned, command, monkeypatch, tmp_path):
    command("export", tuned, tmp_path / "own")
    folder = exported(tuned)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    talk, messages = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu"), []
    for question in ("7 the dog", "7 the cat"):
        asked = [*messages, {"role": "user", "content": question}]
        messages = talk(asked, do_sample=False, max_new_tokens=30)[0]["generated_text"]
    first, second = (message["content"] for message in messages[1::2])
    assert {first, second} <= set(ANIMALS.values())
    for source in (tuned, tmp_path / "own", folder):
        monkeypatch.setattr("sys.stdin", io.StringIO("7 the dog\n\n7 the cat\n/clear\n7 the dog\n"))
        assert command("chat", source, "--temperature=0", "device=cpu").splitlines() == [first, second, first]


def test_eval_scores_the_answers_as_the_run_did(tuned, command):
    scores = json.loads(command("eval", tuned, "--json", "device=cpu"))
    summary = json.loads(RunFolder(tuned).summary.read_text())
    assert scores["loss"] == pytest.approx(summary["val_loss"], rel=1e-4)
    assert scores["tokens"] == summary["val_tokens"] == sum(span["tokens"] for span in scores["by_position"])
    nats = math.fsum(span["tokens"] * (span["loss"] or 0) for span in scores["by_position"])
    assert nats / scores["tokens"] == pytest.approx(scores["loss"], rel=1e-3)


def test_a_run_from_scratch_resumes_and_ignores_the_micro_batch_size(runs, chat_data, tmp_path):
    settings = *chat_data, "model.pattern=*E", "model.moe.balance=aux_loss", "train.seq_len=48"
    runs.train(tmp_path / "whole", *settings, "checkpoint.every=3")
    runs.train(tmp_path / "split", *settings, "train.micro_batch_size=3")
    for key in ("loss", "moe/aux_loss", "moe/max_load"):
        assert column(tmp_path / "split", key)[:2] == pytest.approx(column(tmp_path / "whole", key)[:2], 1e-4)
    assert RunFolder(tmp_path / "whole").read_record()["overlong_conversations"] > 0
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").glob("step-*/")))
    runs.train(tmp_path / "resumed", *settings, "checkpoint.every=3")
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_a_model_without_the_chat_tokens_is_refused(runs, run, chat_data, refusal, tmp_path):
    assert "has no chat template" in refusal("chat", run)
    assert "lacks the chat template's special tokens" in " ".join(refusal("eval", run, *chat_data).split())
    with pytest.raises(UserError, match="A branch cannot grow the vocabulary"):
        runs.train(tmp_path / "branch", f"branch_from={run}", *chat_data, "train.steps=30")
