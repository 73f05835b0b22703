"""A hung rank is named, and slow work is not taken for a hang."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hydralm.parallel.world import World
from hydralm.training import launch, loop, setup
from hydralm.training.trainer import Trainer
from hydralm.training.watchdog import BACKEND_TIMEOUT, CHECKS, Judge, Report, Watchdog
from tests.support.ranks import train_on_ranks

CPU = torch.device("cpu")
TIMEOUT_SECONDS = 3


def verdicts(counts, phases=("stepping",) * 3, silent=(), rate=0):
    """What rank 0 finds at each check, while every rank starts `rate` collectives per check."""

    def reports(beat):
        return [
            Report(0 if rank in silent else beat, count + rate * beat, phase, f"node{rank}", f"place {rank}")
            for rank, (count, phase) in enumerate(zip(counts, phases, strict=True))
        ]

    judge = Judge(0, reports(0))
    return [judge.verdict(reports(beat)) for beat in range(1, 3 * CHECKS)]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            {"counts": (5, 5, 4)},
            "rank 2 on node2 kept the others waiting. Rank 2 was last seen here:\nplace 2",
        ),
        ({"counts": (4, 6, 4)}, "rank 0 on node0, rank 2 on node2 kept"),
        ({"counts": (5, 4, 5), "phases": ["together"] * 3}, "Hung: rank 1 on node1 kept"),
        ({"counts": (5, 5, 5)}, "All ranks wait at one point"),
        ({"counts": (4, 5, 5), "silent": [1]}, "Hung: rank 1 on node1 stopped answering"),
        ({"counts": (5, 5, 5), "silent": [2], "phases": ["alone"] * 3}, "Hung: rank 2 on node2 stopped"),
        ({"counts": (5, 5, 5), "silent": [0, 1, 2]}, "store does not answer"),
    ],
)
def test_a_hang_is_named_at_the_timeout_and_no_sooner(case, message):
    found = verdicts(**case)
    assert not any(found[: CHECKS - 1]) and message in found[CHECKS - 1]


@pytest.mark.parametrize(
    "case",
    [
        {"counts": (5, 4, 5), "rate": 1},
        {"counts": (4, 5, 5), "phases": ("alone", "stepping", "stepping")},
        {"counts": (5, 5, 5), "phases": ["together"] * 3},
        {"counts": (5, 5, 5), "phases": ("alone", "done", "done"), "silent": [1, 2]},
    ],
)
def test_progress_and_slow_work_are_no_hang(case):
    assert not any(verdicts(**case))


def test_a_run_says_when_its_work_may_be_slow(runs, tmp_path, monkeypatch):
    def noting_the_phase(owner, name, function=None):
        def noted(*args):
            phases.setdefault(name, set()).add(watchdog.phase)
            return function(*args)

        function = function or getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    phases, watchdog = {}, Watchdog(World(CPU), 1)
    monkeypatch.setattr(launch, "Watchdog", lambda *_: watchdog)
    monkeypatch.setattr("hydralm.experiments.worker.require_extra", lambda *_: None)
    monkeypatch.setattr(setup, "_benchmarks", lambda *_: object())
    noting_the_phase(launch, "try_benchmarks", lambda *_: None)
    noting_the_phase(loop, "run_benchmarks", lambda *_: {})
    for owner, name in ((setup, "prepare"), (Trainer, "step"), (loop, "validate")):
        noting_the_phase(owner, name)
    runs.train(tmp_path, "model.pattern=-", "train.steps=2", "eval.every=1", "eval.tasks=[any]")
    assert phases == {
        "prepare": {"alone"},
        "try_benchmarks": {"alone"},
        "step": {"stepping"},
        "validate": {"together"},
        "run_benchmarks": {"alone"},
    }


def prepare_slowly_on_rank_0_and_hang_on_rank_1(rank):
    sys.stderr = Path(f"errors-{rank}").open("w", buffering=1)  # noqa: SIM115
    prepare, step = setup.prepare, Trainer.step

    def slow_prepare(*args):
        assert dist.group.WORLD._get_backend(CPU).options._timeout == BACKEND_TIMEOUT
        time.sleep(0 if rank else 1.3 * TIMEOUT_SECONDS)
        return prepare(*args)

    def hanging_step(self, batch):
        if rank == 1 and self.steps_done == 2:
            threading.Event().wait()
        return step(self, batch)

    setup.prepare, Trainer.step = slow_prepare, hanging_step


def test_real_ranks_wait_for_a_corpus_and_name_the_one_that_hangs(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = ("run", "model.pattern=-", f"parallel.timeout_seconds={TIMEOUT_SECONDS}")
    train_on_ranks(2, runs, [job], prepare_slowly_on_rank_0_and_hang_on_rank_1, codes=[1, 1])
    errors = "".join(path.read_text() for path in tmp_path.glob("errors-*"))
    assert f"Hung: rank 1 on {os.uname().nodename} kept the others waiting" in errors
    assert "in hanging_step" in errors and f"parallel.timeout_seconds={TIMEOUT_SECONDS}" in errors
