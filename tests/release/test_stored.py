"""What a release has written must open in every later one. Add samples; never regenerate them."""

from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import hydralm
from tests.release.support import (
    STORED,
    TOLERANCE,
    as_overrides,
    assert_continues,
    contents,
    read_json,
    read_lines,
    use_corpus_as_standard_library,
)
from tests.support.numerics import assert_close

pytestmark = pytest.mark.usefixtures("in_a_copy")

RESUMED = read_json(STORED / "resumed.json")


@torch.no_grad()
def assert_gives_logits(model, tokenizer, name):
    logits = model(torch.tensor([tokenizer.encode("the old cat sees a bird")]))
    assert_close(logits[0, -1], load_file("logits.safetensors")[name], TOLERANCE)


@pytest.mark.parametrize("name", ["run", "dynamic-run", "export"])
def test_a_stored_model_gives_the_logits_it_gave(name):
    assert_gives_logits(*hydralm.load(name, device="cpu"), name)


@pytest.mark.parametrize("name", ["run", "dynamic-run"])
def test_a_stored_state_dict_loads_strictly(name):
    loaded, tokenizer = hydralm.load(name, device="cpu")
    model = hydralm.HydraLM(loaded.config).eval()
    model.load_state_dict(load_file(f"state-dicts/{name}.safetensors"), strict=True)
    assert_gives_logits(model, tokenizer, name)


@pytest.mark.parametrize("name", ["stopped-default", "stopped-muon", "stopped-init-from"])
def test_a_stopped_run_resumes_with_the_same_command(command, monkeypatch, name):
    use_corpus_as_standard_library(monkeypatch)
    before = read_lines(f"{name}/metrics.jsonl")
    command(*RESUMED[name]["command"].split())
    assert_continues(name, before, RESUMED[name]["steps"])


@pytest.mark.parametrize("name", ["run", "dynamic-run"])
def test_a_finished_run_is_extended_with_every_setting_typed(command, name):
    settings = yaml.safe_load(Path(name, "config.yaml").read_text(encoding="utf-8"))
    settings["train"]["steps"], settings["device"] = 5, "cpu"
    before = read_lines(f"{name}/metrics.jsonl")
    command("train", *as_overrides(settings))
    assert_continues(name, before, RESUMED[name]["steps"])


def test_a_stopped_sweep_skips_its_finished_job_and_resumes_the_other(command):
    sweep = RESUMED["sweep"]
    finished, stopped = Path(sweep["finished"]), Path(sweep["stopped"])
    untouched, before = contents(finished), read_lines(stopped / "metrics.jsonl")
    command(*sweep["command"].split())
    assert {job.parent for job in Path("runs").rglob("job.json")} == {finished, stopped}
    assert contents(finished) == untouched
    assert_continues(stopped, before, sweep["steps"])


def test_a_stopped_sweep_makes_a_report(command):
    finished = Path(RESUMED["sweep"]["finished"])
    command("report", str(finished.parent), "--baseline", "model.norm=rmsnorm", "--out", "report")
    page = Path("report/report.html").read_text(encoding="utf-8")
    assert "rmsnorm" in page and "layernorm" in page
    loss = read_json(finished / "summary.json")["val_loss"]
    assert str(loss)[:6] in Path("report/arms.csv").read_text(encoding="utf-8")
    assert "interrupted" in Path("report/failures.csv").read_text(encoding="utf-8")


def test_a_stored_token_cache_is_used_as_it_is(command):
    before = contents("cache")
    command("prepare", "data=files", "data.path=corpus.jsonl", "data.cache_dir=cache", "model.vocab_size=280")
    assert contents("cache") == before
