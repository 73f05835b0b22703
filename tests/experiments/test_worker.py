"""Jobs in real processes."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed as dist

from hydralm.experiments import group, sweep, worker
from hydralm.experiments.group import SweepGroup
from hydralm.experiments.jobs import jobs_in
from hydralm.experiments.worker import run_apart
from tests.experiments.support import TINY_TASK, hydralm, run_here, statuses

SWEEP = Path("sweep")
COMMAND = ["train", "-m", *TINY_TASK, "model.pattern=-", "seed=0,1", f"run_dir={SWEEP}"]


class Killed:
    """Kills the process that unpickles it, as the system does to one that takes too much memory."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_the_sweep_outlives_a_job_that_is_killed(monkeypatch):
    def run(job, order, group):
        return run_apart(job, order, group) if order.config.seed == 0 else run_here(job, order, group)

    monkeypatch.setattr(sweep, "run_apart", run)
    monkeypatch.setattr(worker, "_work", Killed())
    assert hydralm(*COMMAND) == 1
    assert statuses(SWEEP) == {"seed-0": "failed", "seed-1": "finished"}
    assert "runs out of memory" in jobs_in(SWEEP)[0].read_summary()["error"]


def test_a_signal_saves_the_job_and_stops_the_sweep():
    ended = threading.Event()

    def signal_once_training():
        while not ended.is_set():
            if any(job.read_metrics() for job in jobs_in(SWEEP)):
                os.kill(os.getpid(), signal.SIGTERM)
                return
            time.sleep(0.1)

    threading.Thread(target=signal_once_training).start()
    try:
        assert hydralm(*COMMAND, "train.steps=1e6") == 128 + signal.SIGTERM
    finally:
        ended.set()
    assert statuses(SWEEP) == {"seed-0": "interrupted"}
    (job,) = jobs_in(SWEEP)
    assert (job.checkpoints / f"step-{job.read_summary()['step']:08d}").is_dir()


def test_ranks_follow_the_leader_and_learn_of_the_first_failure(monkeypatch):
    store, ranks = dist.HashStore(), iter([0, 1, 0])
    monkeypatch.setattr(group, "_meet", lambda: (store, next(ranks), 2))
    leader, follower = SweepGroup(0), SweepGroup(0)
    with ThreadPoolExecutor(1) as thread:
        heard = thread.submit(follower.from_leader, "excuse", "its own opinion")
        assert leader.from_leader("excuse", None) is None
        assert heard.result() is None
    assert leader.failure() is None
    follower.report_failure("out of memory")
    leader.report_failure("lost its peer")
    assert leader.failure() == "Rank 1: out of memory"
    assert SweepGroup(1).failure() is None
