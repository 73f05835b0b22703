import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout

from hydralm import UserError
from hydralm.common.settings import SettingError
from hydralm.config.overrides import load_config
from hydralm.parallel.layout import plan_layout
from hydralm.runs.folder import RunFolder
from hydralm.training import calibration, device_lock
from hydralm.training.trainer import Trainer
from tests.support.runs import assert_same_run, column

TAKING_TURNS = ("model.pattern=-", "train.take_turns=true")


@pytest.fixture
def rival(tmp_path, monkeypatch):
    """Another run's hold on the CPU."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    lock = FileLock(device_lock.lock_file(torch.device("cpu")), timeout=0, thread_local=False)
    yield lock
    lock.release()


def once_waiting(monkeypatch, act):
    monkeypatch.setattr(device_lock, "console", SimpleNamespace(print=lambda _: act()))


def is_free(lock):
    try:
        with lock:
            return True
    except Timeout:
        return False


@pytest.mark.parametrize(("setting", "expected"), [("true", [True] + [False] * 6), ("false", [True] * 6)])
def test_the_lock_is_held_from_a_trial_step_to_the_end(runs, tmp_path, monkeypatch, rival, setting, expected):
    free, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: free.append(is_free(rival)) or step(*arguments))
    runs.train(tmp_path / "run", "model.pattern=-", f"train.take_turns={setting}")
    assert free == expected
    assert is_free(rival)


def test_waiting_changes_no_loss_and_counts_towards_no_step(runs, tmp_path, monkeypatch, rival):
    runs.train(tmp_path / "alone", "model.pattern=-")
    rival.acquire()
    hour, now = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + sum(hour))
    once_waiting(monkeypatch, lambda: (hour.append(3600), rival.release()))
    runs.train(tmp_path / "waited", *TAKING_TURNS)
    assert_same_run(tmp_path / "waited", tmp_path / "alone")
    assert RunFolder(tmp_path / "waited").read_metrics()[0]["time/waiting"] > 3600
    assert max(column(tmp_path / "waited", "step_time")) < 3600


def test_a_waiting_run_saves_and_stops_on_a_signal(runs, tmp_path, monkeypatch, rival):
    rival.acquire()
    once_waiting(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGTERM))
    summary = runs.train(tmp_path / "run", *TAKING_TURNS)
    assert (summary["status"], summary["step"]) == ("interrupted", 1)
    assert (tmp_path / "run/checkpoints/step-00000001").is_dir()


def test_several_ranks_cannot_take_turns():
    with pytest.raises(SettingError, match=r"train\.take_turns=True is for runs of one rank"):
        plan_layout(load_config(list(TAKING_TURNS)), 2)


def test_a_budget_in_seconds_becomes_recorded_steps_and_the_trial_steps_leave_no_trace(
    runs, tmp_path, monkeypatch
):
    steps, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: steps.append(1) or step(*arguments))
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: 2.0 * len(steps)))
    timed = ("model.pattern=E", "train.steps=null", "train.seconds=15")
    assert runs.train(tmp_path / "timed", *timed)["step"] == 7
    assert RunFolder(tmp_path / "timed").read_config().train.steps == 7
    recorded = RunFolder(tmp_path / "timed").read_config().optim
    rates = f"optim.lr={recorded.lr}", f"optim.weight_decay={recorded.weight_decay}"
    runs.train(tmp_path / "counted", "model.pattern=E", "train.steps=7", *rates)
    assert_same_run(tmp_path / "timed", tmp_path / "counted")

    steps.clear()
    assert runs.train(tmp_path / "timed", *timed)["step"] == 7 and not steps
    with pytest.raises(UserError, match=r"train\.seconds was 15\.0, and is now 20"):
        runs.train(tmp_path / "timed", *timed[:2], "train.seconds=20")
