import json
import shutil
from itertools import pairwise

import pytest
import torch

from hydralm.common.errors import UserError
from hydralm.config.overrides import load_config, overridden_keys
from hydralm.experiments.report.comparison import compare
from hydralm.experiments.report.runs import read_runs
from hydralm.experiments.worker import JobSpec
from hydralm.runs.checkpoint import list_checkpoints
from hydralm.runs.folder import RunFolder
from hydralm.training.trainer import Trainer
from tests.inference.conftest import command, refusal  # noqa: F401
from tests.support.runs import column, saved_tensors, write_corpus

MODEL = ["model.pattern=*E", "model.attention.rope=true"]
TRUNK = [*MODEL, "train.steps=10", "optim.decay_fraction=0.3", "checkpoint.keep=1", "checkpoint.keep_every=4"]


@pytest.fixture(scope="module")
def trunk(runs, tmp_path_factory):
    runs.train(folder := tmp_path_factory.mktemp("branches") / "trunk", *TRUNK)
    return folder


@pytest.fixture
def train(runs):
    """With nothing on the command line but what a test gives."""

    def run(run_dir, *overrides):
        place = [f"run_dir={run_dir}", f"data.cache_dir={runs.home / 'cache'}"]
        arguments = [*place, "device=cpu", "logger=none", "eval.sample=false", *overrides]
        return JobSpec(load_config(arguments), overridden_keys(arguments)).train()

    return run


def at(run, step):
    return run / f"checkpoints/step-{step:08d}"


def steps_kept(run):
    return sorted(checkpoint.step for checkpoint in list_checkpoints(run / "checkpoints"))


def assert_ends_as(branch, trunk):
    for key in ("step", "tokens", "loss", "grad_norm", "lr"):
        assert column(branch, key) == column(trunk, key)[-len(column(branch, key)) :], key
    torch.testing.assert_close(saved_tensors(branch), saved_tensors(trunk), rtol=0, atol=0)


def test_chosen_checkpoints_and_the_last_before_the_decay_are_kept(trunk):
    assert steps_kept(trunk) == [4, 7, 8, 10]
    rates = column(trunk, "lr")
    assert rates[6] == max(rates) > rates[7]


def test_a_branch_without_a_change_equals_its_trunk_and_so_does_its_own(trunk, train, runs, tmp_path):
    train(tmp_path / "a", f"branch_from={at(trunk, 4)}")
    assert column(tmp_path / "a", "step") == [5, 6, 7, 8, 9, 10]
    assert_ends_as(tmp_path / "a", trunk)
    runs.train(tmp_path / "b", *TRUNK, f"branch_from={at(tmp_path / 'a', 8)}")
    assert_ends_as(tmp_path / "b", trunk)


def test_a_branch_resumes_without_its_trunk(trunk, train, tmp_path, monkeypatch):
    copy = shutil.copytree(trunk, tmp_path / "trunk")
    changes = [f"branch_from={at(copy, 8)}", "train.seq_len=24", "train.tokens=900", "optim.decay_fraction=1"]
    train(tmp_path / "whole", *changes)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda *_: 1 / 0)
        train(tmp_path / "cut", *changes)
    shutil.rmtree(copy)
    train(tmp_path / "cut")
    assert_ends_as(tmp_path / "cut", tmp_path / "whole")
    assert column(tmp_path / "cut", "tokens") == [8 * 64 + 96 * steps for steps in range(1, 6)]
    assert train(tmp_path / "cut", *changes)["status"] == "finished"


def test_new_blends_lengths_and_batches_go_on_with_unread_text(runs, train, tmp_path, monkeypatch):
    for place, name in enumerate("ab"):
        torch.arange(2000 * place, 2000 * (place + 1)).numpy().astype("<u2").tofile(tmp_path / f"{name}.bin")
    a, b, targets, step = f"path:{tmp_path}/a.bin", f"path:{tmp_path}/b.bin", [], Trainer.step

    def recorded(trainer, batch):
        targets.extend(batch.targets.flatten().tolist())
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "step", recorded)
    first = ["model=hydra_tiny", "model.pattern=-", "train.seq_len=16", "train.batch_size=8", "train.steps=6"]
    train(tmp_path / "0", *first, "data=indexed", f"data.blend=[{{{a},weight:3}},{{{b},weight:1}}]")
    changes = [
        ["data=indexed", f"data.blend=[{{{b},weight:1}},{{{a},weight:1}}]"],
        ["train.batch_size=2"],
        ["train.seq_len=40", "seed=1", "data=indexed", f"data.path={tmp_path}/a.bin"],
    ]
    for n, change in enumerate(changes, 1):
        summary = train(
            tmp_path / str(n), f"branch_from={tmp_path}/{n - 1}", f"train.steps={6 + 4 * n}", *change
        )
    assert len(set(targets)) == len(targets) == summary["tokens"] == 10 * 128 + 4 * 32 + 4 * 80


def test_a_cool_down_starts_from_the_trunks_rate_and_is_reported_with_its_cost(trunk, train):
    train(
        cooled := trunk.parent / "cooled",
        f"branch_from={at(trunk, 4)}",
        "train.steps=6",
        "optim.decay_fraction=1",
    )
    peak = max(column(trunk, "lr"))
    assert column(cooled, "lr") == pytest.approx([0.525 * peak, 0.05 * peak])
    arms = {arm.runs[0].name: arm for arm in compare(read_runs(trunk.parent)).arms}
    assert (arms["cooled"].name, arms["trunk"].name) == ("branch cooled", "model.name=hydra_tiny")
    run = arms["cooled"].runs[0]
    assert run.fork.device_seconds == pytest.approx(arms["trunk"].runs[0].device_seconds[3])
    assert run.device_seconds[0] > run.fork.device_seconds and run.summary["tokens"] == 6 * 64


def test_a_branch_in_the_decay_goes_on_downwards_with_a_new_rope_base(trunk, train, tmp_path, capsys):
    train(tmp_path, f"branch_from={at(trunk, 8)}", "train.steps=12", "model.attention.rope_base=5e5")
    rates = [column(trunk, "lr")[7], *column(tmp_path, "lr")]
    assert [a - b for a, b in pairwise(rates)] == pytest.approx(
        [(rates[0] - column(trunk, "lr")[-1]) / 4] * 4
    )
    assert f"For the full rate, branch from {at(trunk, 7)}" in capsys.readouterr().err
    assert RunFolder(tmp_path).read_config().model.attention.rope_base == 5e5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.width=128", "model.width was 64"),
        ("optim=adamw", "optim.name was muon"),
        ("optim.muon.split=false", "optim.muon.split was True"),
        ("data.validation_fraction=0.3", "data.validation_fraction was 0.05"),
        ("data.tokenizer=other", "data.tokenizer was None"),
        ("train.seconds=5", "train.seconds was None"),
        ("init_from=other", "init_from was None"),
        ("train.steps=4", "train.steps=4 leaves the branch nothing to do"),
    ],
)
def test_what_cannot_change_is_refused_by_name(trunk, train, tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        train(tmp_path / "branch", f"branch_from={at(trunk, 4)}", change)
    assert not (tmp_path / "branch").exists()


def test_an_extended_run_goes_on_from_before_its_decay_and_keeps_its_end(trunk, train, tmp_path):
    run = shutil.copytree(trunk, tmp_path / "run")
    train(run, "train.steps=14")
    rates = column(run, "lr")
    assert column(run, "step") == list(range(1, 15)) and rates[1:] == sorted(rates[1:], reverse=True)
    assert rates[9] == max(rates) and steps_kept(run) == [4, 7, 8, 10, 12, 14]
    assert_ends_as(run / "until-step-00000010", trunk)


def test_commands_take_a_checkpoint_and_name_its_step(trunk, train, tmp_path, command, refusal, capsys):  # noqa: F811
    assert "at step 4" in command("export", at(trunk, 4), tmp_path / "export")
    scores = json.loads(command("eval", at(trunk, 4), "--json"))
    assert scores["step"] == 4 and scores["loss"] > json.loads(command("eval", trunk, "--json"))["loss"]
    text = write_corpus(tmp_path / "text.jsonl", documents=3)
    assert "step           4\n" in command("eval", tmp_path / "export", "data=files", f"data.path={text}")
    assert "are: step-00000004, step-00000007" in refusal("eval", at(trunk, 5))

    tuned = train(tmp_path / "tuned", f"init_from={at(trunk, 4)}", "train.steps=1", "train.seq_len=16")
    assert tuned["initial_val_loss"] == pytest.approx(scores["loss"], rel=1e-5)  # on the trunk's own corpus
    capsys.readouterr()
    unnamed = train(
        tmp_path / "unnamed", f"init_from={tmp_path}/export", "train.steps=1", "data.max_tokens=20000"
    )
    assert unnamed["status"] == "finished" and "names no corpus" in capsys.readouterr().err
    with pytest.raises(UserError, match="no optimizer state"):
        train(tmp_path / "other", f"branch_from={tmp_path}/export")
    with pytest.raises(UserError, match="is a checkpoint"):
        train(at(trunk, 4))


def test_a_branch_on_a_synthetic_task_with_smaller_batches_draws_new_rows(train, tmp_path, monkeypatch):
    rows, step = [], Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, batch: rows.extend(batch.tokens.tolist()) or step(self, batch)
    )
    train(
        tmp_path / "a",
        "model=hydra_tiny",
        "model.pattern=-",
        "data=recall",
        "train.steps=3",
        "eval.tokens=64",
    )
    train(tmp_path / "b", f"branch_from={tmp_path}/a", "train.steps=5", "train.batch_size=2")
    assert len(set(map(tuple, rows))) == len(rows) == 3 * 8 + 2 * 2
