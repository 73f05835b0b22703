"""The released commands, flags, config keys and presets keep working."""

import itertools
import json
import re
import runpy
import sys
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
    read_json,
    use_corpus_as_standard_library,
)
from tests.support.numerics import assert_close

RELEASED = read_json(STORED / "commands.json")
CORPUS = ["data=files", "data.path=corpus.jsonl"]
SMALL = ["model=hydra_tiny", "model.pattern=M-", "train.seq_len=16", "train.batch_size=2"]


def test_the_package_and_the_script_launch_the_command(in_a_copy, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["hydralm", "--version"])
    runpy.run_module("hydralm", run_name="__main__")
    assert capsys.readouterr().out.strip() == hydralm.__version__
    monkeypatch.setattr(sys, "argv", ["train.py", "--cfg", "job", "seed=7"])
    runpy.run_path(str(STORED.parents[2] / "train.py"), run_name="__main__")
    assert yaml.safe_load(capsys.readouterr().out)["seed"] == 7


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_a_command_has_the_flags_it_had(command, name):
    assert name in command("--help")
    assert set(RELEASED["flags"][name]) <= set(
        re.findall(r"(?<![\w-])--?[a-z][\w-]*", command(name, "--help"))
    )


def test_every_key_takes_its_released_value(command, monkeypatch):
    overrides = as_overrides(RELEASED["settings"])
    composed = yaml.safe_load(command("train", "--cfg", "job", *overrides))
    assert set(overrides) <= set(as_overrides(composed))
    use_corpus_as_standard_library(monkeypatch)
    assert "cached" in command("prepare", *overrides)  # unlike --cfg, this checks the types and the values


def test_every_preset_composes(command):
    groups = [[f"{group}={name}" for name in names] for group, names in RELEASED["presets"].items()]
    for presets in itertools.zip_longest(*groups):  # one of each group at a time, since Hydra is slow
        assert "model" in yaml.safe_load(command("train", "--cfg", "job", *filter(None, presets))), presets


def test_a_users_experiment_builds_on_the_shared_ones(command):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(
        "# @package _global_\ndefaults: [shared/text, _self_]\nseed: 7\n"
    )
    composed = yaml.safe_load(command("train", "--cfg", "job", "--config-dir", "mine", "experiment=own"))
    assert composed["seed"] == 7 and composed["train"]["seq_len"]


def test_eval_gives_the_scores_it_gave(command):
    scores = json.loads(command("eval", "export", "--json", "device=cpu", *CORPUS))
    assert {key: scores[key] for key in RELEASED["eval"]} == pytest.approx(RELEASED["eval"], rel=TOLERANCE)
    assert scores["by_position"]


def test_generate_gives_the_text_it_gave(command):
    prompts = ["--prompt", "the old", "--prompt", "a bird", "--max-tokens", "4"]
    sampling = ["--temperature", "0", "--top-k", "5", "--top-p", "0.9", "--seed", "1"]
    assert command("generate", "stopped-default", *prompts, *sampling, "device=cpu") == RELEASED["generate"]


@torch.no_grad()
def test_export_writes_a_stored_runs_model(command):
    command("export", "run", "out", "device=cpu")
    (exported, _), (model, _) = hydralm.load("out", "cpu"), hydralm.load("run", "cpu")
    tokens = torch.arange(8)[None]
    assert_close(exported(tokens), model(tokens), TOLERANCE)


def test_export_quantises_a_run_that_stopped_in_bf16(command):
    assert "MXFP4" in command("export", "stopped-muon", "out", "--quantise", "device=cpu")
    assert any(name.endswith("_blocks") for name in load_file("out/model.safetensors"))


def test_plan_gives_the_fields_it_gave(command):
    flags = ["--json", "--gpu", "h100", "--ranks", "2", "--node-size", "2", "--link", "100"]
    assert set(RELEASED["plan"]) <= json.loads(command("plan", *flags, *SMALL)).keys()


def test_check_passes(command, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # as for a user; the interpreter would take minutes
    outcome = json.loads(command("check", "--json", "device=cpu", *SMALL))
    assert outcome["passed"] and outcome["results"]


def test_dashboard_prints_its_definition(command):
    flags = ["--project", "a-project", "--entity", "a-team", "--group", "a-sweep", "--name", "a-name"]
    definition = json.dumps(json.loads(command("dashboard", "--print", *flags)))
    assert all(value in definition for value in flags[1::2])
