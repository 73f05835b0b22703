"""A run survives whatever stops it, and continues as if nothing had."""

import errno
import itertools
import json
import os
import pathlib
import shutil
import signal
import time

import pytest
import torch

from hydralm.cli import main
from hydralm.common.errors import UserError
from hydralm.runs import checkpoint, shards
from hydralm.runs.folder import RunFolder
from hydralm.training.trainer import Trainer
from tests.support.runs import PROCESSES, assert_same_run, column, write_corpus

SETTINGS = ["model.pattern=ME", "optim.schedule=cosine", "checkpoint.every=2", "checkpoint.keep=2"]


@pytest.fixture(scope="module")
def unbroken(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    runs.train(folder, *SETTINGS)
    return folder


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def checkpoint_names(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def flip_a_byte(run_dir, step):
    (path,) = (run_dir / f"checkpoints/step-{step:08d}").glob("*.safetensors")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return bytes(data)


def train_and_signal(arguments, threads, number, moment, owners):
    """In a child: raise the signal just before the `moment`-th call of any of these functions."""
    torch.set_num_threads(threads)
    calls = itertools.count()

    def wrap(function):
        def wrapped(*args, **kwargs):
            if next(calls) == moment:
                os.kill(os.getpid(), number)
            return function(*args, **kwargs)

        return wrapped

    for owner, name in owners():
        setattr(owner, name, wrap(getattr(owner, name)))
    main(["train", *arguments])


def steps():
    return [(Trainer, "step")]


def writes():
    return [(os, "fsync"), (os, "rmdir"), (pathlib.Path, "rename"), (pathlib.Path, "replace"), *steps()]


def exit_code(arguments, *when):
    child = PROCESSES.Process(target=train_and_signal, args=(arguments, torch.get_num_threads(), *when))
    child.start()
    child.join(200)
    return child.exitcode


def test_only_the_last_few_checkpoints_are_kept(unbroken):
    assert checkpoint_names(unbroken) == ["step-00000004", "step-00000006"]


def test_kill_9_at_any_write_costs_only_the_steps_since_the_last_checkpoint(runs, unbroken, tmp_path):
    for moment in itertools.count(step=2):
        folder = tmp_path / str(moment)
        code = exit_code(runs.arguments(folder, *SETTINGS), signal.SIGKILL, moment, writes)
        if code == 0:
            break
        assert code == -signal.SIGKILL
        # One checkpoint may have been on its way to the disk, and the next one waiting behind it.
        saved = checkpoint.latest_checkpoint(folder / "checkpoints")
        assert (saved.step if saved else 0) >= len(RunFolder(folder).read_metrics()) - 4
        assert runs.train(folder, *SETTINGS)["status"] == "finished"
        assert_same_run(folder, unbroken)
        assert not list((folder / "checkpoints").glob(".*"))
    assert moment > 30


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_exits(runs, unbroken, tmp_path, number):
    assert exit_code(runs.arguments(tmp_path, *SETTINGS), number, 2, steps) == 128 + number
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "interrupted"
    assert checkpoint_names(tmp_path)[-1] == "step-00000003"
    wandb_id = RunFolder(tmp_path).read_record()["wandb_id"]
    runs.train(tmp_path, *SETTINGS)
    assert_same_run(tmp_path, unbroken)
    assert RunFolder(tmp_path).read_record()["wandb_id"] == wandb_id


def test_a_damaged_checkpoint_is_named_passed_over_and_kept(runs, unbroken, copied, capsys):
    damaged = flip_a_byte(copied, 6)
    runs.train(copied, *SETTINGS)
    assert "step-00000006" in (printed := capsys.readouterr().err) and "fails its checksum" in printed
    assert_same_run(copied, unbroken)
    assert next(copied.glob("checkpoints/damaged-step-00000006/*.safetensors")).read_bytes() == damaged


def test_pruning_spares_a_damaged_checkpoint(runs, copied):
    damaged = flip_a_byte(copied, 4)
    runs.train(copied, *SETTINGS, "train.steps=12")
    assert checkpoint_names(copied) == ["damaged-step-00000004", "step-00000010", "step-00000012"]
    assert next(copied.glob("checkpoints/damaged-*/*.safetensors")).read_bytes() == damaged


def test_a_run_with_only_damaged_checkpoints_is_not_started_over(runs, copied):
    flip_a_byte(copied, 4)
    (copied / "checkpoints/step-00000006/manifest.json").write_text("{")
    with pytest.raises(UserError, match="Every checkpoint"):
        runs.train(copied, *SETTINGS)
    assert len(column(copied, "step")) == 6


def test_a_finished_run_whose_checkpoints_were_deleted_keeps_its_results(runs, copied):
    shutil.rmtree(copied / "checkpoints")
    with pytest.raises(UserError, match="finished run without its checkpoints"):
        runs.train(copied, *SETTINGS)
    assert len(column(copied, "step")) == 6


def test_a_checkpoint_holds_no_pickle_and_a_newer_format_is_refused(runs, copied):
    newest = copied / "checkpoints/step-00000006"
    assert {path.suffix for path in newest.iterdir()} == {".json", ".safetensors"}
    manifest = json.loads((newest / "manifest.json").read_text())
    (newest / "manifest.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        runs.train(copied, *SETTINGS)


def test_a_full_disk_keeps_the_earlier_checkpoints(runs, copied, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(shards, "_header", full)
    with pytest.raises(UserError, match="No space left on device"):
        runs.train(copied, *SETTINGS, "train.steps=12")
    assert checkpoint_names(copied) == ["step-00000004", "step-00000006"]
    assert checkpoint.latest_checkpoint(copied / "checkpoints").step == 6


@pytest.mark.parametrize(
    "change",
    [
        "model.moe.top_k=1",
        "model.vocab_size=260",
        "seed=1",
        "train.batch_size=2",
        "optim.lr=0.1",
        "train.steps=5",
    ],
)
def test_a_setting_that_would_change_the_losses_is_refused_by_name(runs, copied, change):
    key, value = change.split("=")
    before = {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=f"{key} was .*, and is now {value}"):
        runs.train(copied, *SETTINGS, change)
    assert before == {path: path.read_bytes() for path in copied.rglob("*") if path.is_file()}


def test_the_corpus_may_move_but_not_change(runs, copied, tmp_path):
    path = write_corpus(tmp_path / "moved.jsonl")
    assert runs.train(copied, *SETTINGS, f"data.path={path}")["status"] == "finished"
    write_corpus(path, seed=1)
    with pytest.raises(UserError, match="the corpus"):
        runs.train(copied, *SETTINGS, f"data.path={path}")


def test_how_it_is_computed_may_change_and_recorded_defaults_stay(runs, unbroken, copied):
    shutil.rmtree(copied / "checkpoints/step-00000006")
    unset = ["train.steps=null", "train.seq_len=null", "train.batch_size=null"]
    runs.train(
        copied, *SETTINGS, *unset, "kernels=torch", "train.micro_batch_size=3", "train.recompute=[moe]"
    )
    assert column(copied, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-5)


def test_raising_the_steps_extends_a_run(runs, unbroken, copied):
    assert runs.train(copied, *SETTINGS)["val_loss"] == RunFolder(unbroken).read_metrics()[-1]["val_loss"]
    assert runs.train(copied, *SETTINGS, "train.steps=9")["step"] == 9
    assert column(copied, "step") == list(range(1, 10))
    assert column(copied, "loss")[:6] == column(unbroken, "loss")


def hold(path, holding):
    with RunFolder(path).locked():
        holding.set()
        time.sleep(100)


def test_two_processes_cannot_share_a_folder(runs, copied):
    holding = PROCESSES.Event()
    other = PROCESSES.Process(target=hold, args=(copied, holding))
    other.start()
    try:
        assert holding.wait(100)
        with pytest.raises(UserError, match="Another process"):
            runs.train(copied, *SETTINGS)
    finally:
        other.kill()


def test_a_folder_of_other_files_is_not_overwritten(runs, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match=r"config\.yaml would be overwritten"):
        runs.train(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
