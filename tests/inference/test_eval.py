import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf

import hydralm
from hydralm.inference import decoder
from tests.inference.support import data_overrides, write_new_text
from tests.support.numerics import DEVICE

SEQ_LEN = 16


@pytest.mark.parametrize("chunk", [5, decoder.CHUNK])
def test_without_a_corpus_it_gives_the_runs_validation_loss(command, run, chunk, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", chunk)
    scores, summary = (
        json.loads(command("eval", run, "--json")),
        json.loads((run / "summary.json").read_text()),
    )
    tolerance = 2e-3 if DEVICE.type == "cuda" else 1e-5
    assert scores["loss"] == pytest.approx(summary["val_loss"], rel=tolerance)
    assert scores["bits_per_byte"] == pytest.approx(summary["val_bits_per_byte"], rel=tolerance)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["loss"]))


def test_a_named_corpus_is_scored_whole_and_by_position(command, export, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 50)
    corpus = write_new_text(tmp_path / "tools.jsonl", documents=5, most_sentences=8)
    scores = json.loads(command("eval", export, *data_overrides(corpus), "device=cpu", "--json"))

    model, tokenizer = hydralm.load(export, "cpu")
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    documents = [torch.tensor([tokenizer.eod, *tokenizer.encode(text), tokenizer.eod]) for text in texts]
    losses = [F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none") for ids in documents]
    assert min(map(len, losses)) < 8 * SEQ_LEN < max(map(len, losses))
    assert scores["tokens"] == sum(map(len, losses))
    bits = scores["loss"] * scores["tokens"] / math.log(2)
    assert scores["bits_per_byte"] == pytest.approx(bits / len("".join(texts).encode()))
    assert [span["last"] for span in scores["by_position"]] == [2, 4, 8, 16, 32, 64, 8 * SEQ_LEN]
    for span in scores["by_position"]:
        expected = torch.cat([each[span["first"] - 1 : span["last"]] for each in losses])
        assert (span["tokens"], span["loss"]) == (
            len(expected),
            pytest.approx(expected.mean().item(), rel=1e-5),
        )


def test_the_table_says_where_the_text_runs_out(command, export, tmp_path):
    (tmp_path / "one.txt").write_text("the cat sees a dog " * 5)
    lines = command("eval", export, *data_overrides(tmp_path / "one.txt")).splitlines()
    assert [line.split()[0] for line in lines[:6]] == [
        "step",
        "tokens",
        "documents",
        "loss",
        "perplexity",
        "bits",
    ]
    assert lines[-3].startswith("17-32") and lines[-3].endswith("past the training length")
    assert lines[-1].startswith("65-128") and lines[-1].endswith("no document is this long")


def test_eval_tokens_limits_the_text(command, run, runs):
    corpus = runs.home / "corpus.jsonl"
    scores = json.loads(command("eval", run, *data_overrides(corpus), "eval.tokens=300", "--json"))
    assert 200 < scores["tokens"] <= 300


def test_mistakes_get_a_short_message(refusal, run, export):
    assert "names no corpus" in refusal("eval", export)
    assert "brings its own tokenizer" in refusal("eval", run, "data.tokenizer=gpt2")
    assert "data.pth is not a setting" in refusal("eval", run, "data.pth=x")
    assert "scored only in training" in refusal("eval", run, "data=parity")
    assert "train.steps has no effect" in refusal("eval", run, "train.steps=3")


def test_a_run_on_a_synthetic_task_is_refused(refusal, run, tmp_path):
    config = shutil.copytree(run, tmp_path / "task") / "config.yaml"
    OmegaConf.save(OmegaConf.merge(OmegaConf.load(config), {"task": {"name": "recall"}}), config)
    assert "synthetic task" in refusal("eval", config.parent)
