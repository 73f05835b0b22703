"""What a release has written must open in every later one. Add samples here; never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hydralm
from hydralm.data import prepare
from hydralm.runs.folder import RunFolder
from hydralm.training.launch import train
from tests.support.numerics import assert_close
from tests.support.runs import column

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()), autouse=True)
def in_a_copy(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / request.param, tmp_path / "copy"))


@pytest.mark.parametrize("name", ["run", "dynamic-run", "export"])
@torch.no_grad()
def test_a_stored_model_gives_the_logits_it_gave(name):
    model, tokenizer = hydralm.load(name, device="cpu")
    logits = model(torch.tensor([tokenizer.encode("the old cat sees a bird")]))
    assert_close(logits[0, -1], load_file("logits.safetensors")[name], 1e-4)


@pytest.mark.parametrize("name", ["run", "dynamic-run"])
def test_a_stored_run_resumes(name):
    config, before = RunFolder(name).read_config(), column(name, "loss")
    config.train.steps, config.device = 5, "cpu"
    assert train(config)["status"] == "finished"
    assert column(name, "loss")[:3] == before and column(name, "step") == [1, 2, 3, 4, 5]


def test_a_stored_token_cache_is_used_as_it_is():
    config, entries = RunFolder("run").read_config(), sorted(Path("cache").glob("*/*/manifest.json"))
    written = [entry.stat().st_mtime_ns for entry in entries]
    assert (
        prepare(config.data, config.model.vocab_size).fingerprint == RunFolder("run").read_record()["corpus"]
    )
    assert sorted(Path("cache").glob("*/*/manifest.json")) == entries
    assert [entry.stat().st_mtime_ns for entry in entries] == written
