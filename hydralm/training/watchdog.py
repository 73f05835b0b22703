"""Ends a job in which a rank hangs, and says which.

PyTorch's own timeouts name the ranks that wait, and cannot tell a hang from hours of tokenising. Here each
rank reports how many collectives it has started, so the one that the others wait for is the one behind.
"""

import json
import os
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Literal, NamedTuple, Self

import torch.distributed as dist

from hydralm.common.console import console
from hydralm.common.torch_internals import collectives_started, compiler_is_running, process_groups
from hydralm.parallel.world import World

# The timeout is counted in checks and not by the clock, which goes on while Slurm suspends a job.
CHECKS = 60
BACKEND_TIMEOUT = timedelta(days=7)
SHOWN_FRAMES = 6
SHOWN_RANKS = 8

# A rank that is `alone` may take any time. So may ranks that work `together`, until one waits for another.
Phase = Literal["stepping", "together", "alone", "done"]


class Report(NamedTuple):
    beat: int
    collectives: int
    phase: Phase
    host: str = ""
    stack: str = ""  # of the main thread


class Judge:
    """It sees every rank's newest report at each check."""

    def __init__(self, rank: int, reports: Sequence[Report]) -> None:
        self._rank, self._last = rank, reports
        self._silent, self._stalled = [0] * len(reports), 0

    def verdict(self, reports: Sequence[Report]) -> str | None:
        last, self._last = self._last, reports
        for rank, report in enumerate(reports):
            heard = report.beat != last[rank].beat or report.phase == "done"
            self._silent[rank] = 0 if heard else self._silent[rank] + 1
        counts, phases = [each.collectives for each in reports], {each.phase for each in reports}
        level = min(counts) == max(counts)
        excused = "alone" in phases or (level and "together" in phases)
        self._stalled = 0 if excused or counts != [each.collectives for each in last] else self._stalled + 1

        if max(self._stalled, *self._silent) < CHECKS:
            return None
        silent = [rank for rank, checks in enumerate(self._silent) if checks > CHECKS // 2]
        if self._rank in silent:
            return "The rendezvous store does not answer, so its node or the network has failed."
        if silent:
            return _naming(silent, reports, "stopped answering")
        if level:
            return f"All ranks wait at one point, as when a GPU or the network hangs:\n{reports[0].stack}"
        behind = [rank for rank, count in enumerate(counts) if count == min(counts)]
        return _naming(behind, reports, "kept the others waiting")


def _naming(ranks: list[int], reports: Sequence[Report], fault: str) -> str:
    names = ", ".join(f"rank {rank} on {reports[rank].host}" for rank in ranks[:SHOWN_RANKS])
    more = f" and {len(ranks) - SHOWN_RANKS} more" * (len(ranks) > SHOWN_RANKS)
    return f"Hung: {names}{more} {fault}. Rank {ranks[0]} was last seen here:\n{reports[ranks[0]].stack}"


class Watchdog:
    """Every rank enters it. It begins in the phase `alone`, and does nothing in a world of one."""

    def __init__(self, world: World, timeout_seconds: float) -> None:
        self.phase: Phase = "alone"
        self._world, self._timeout_seconds = world, timeout_seconds
        self._main = threading.get_ident()
        self._ended = threading.Event()
        self._threads: list[threading.Thread] = []
        self._reports: list[Report] = []

    def __enter__(self) -> Self:
        if self._world.size > 1:
            assert self._world.hosts is not None
            # A connection of its own, since the main thread may be waiting on the group's.
            connection = self._world.hosts.get_group_store().clone()  # type: ignore[attr-defined]
            store = dist.PrefixStore("watchdog", connection)
            self._reports = self._world.from_all(self._publish(store, 0))
            # There are two, because a store on a dead node never answers.
            self._threads = [
                threading.Thread(target=self._exchange, args=(store,), name="heartbeat", daemon=True),
                threading.Thread(target=self._judge, name="watchdog", daemon=True),
            ]
            for thread in self._threads:
                thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.phase = "done"
        self._ended.set()
        for thread in self._threads:
            thread.join(self._timeout_seconds / CHECKS)

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = before

    def leader_alone(self) -> AbstractContextManager[None]:
        return self.during("alone" if self._world.leads else self.phase)

    def _ticks(self) -> Iterator[None]:
        while not self._ended.wait(self._timeout_seconds / CHECKS):
            yield

    def _publish(self, store: dist.Store, beat: int) -> Report:
        groups = process_groups()
        for group in groups:  # also those that were made since the last beat
            group.set_timeout(BACKEND_TIMEOUT)
        stack = "".join(traceback.format_stack(sys._current_frames()[self._main], SHOWN_FRAMES))
        phase = "alone" if compiler_is_running() else self.phase
        report = Report(beat, sum(map(collectives_started, groups)), phase, socket.gethostname(), stack)
        store.set(str(self._world.rank), json.dumps(report))
        return report

    def _exchange(self, store: dist.Store) -> None:
        keys, beat = [str(rank) for rank in range(self._world.size)], 0
        for beat, _ in enumerate(self._ticks(), 1):
            with suppress(dist.DistError):  # if it lasts, the judge finds this rank itself silent
                self._publish(store, beat)
                self._reports = [Report(*json.loads(text)) for text in store.multi_get(keys)]
        with suppress(dist.DistError):
            self._publish(store, beat + 1)

    def _judge(self) -> None:
        judge = Judge(self._world.rank, self._reports)
        for _ in self._ticks():
            if verdict := judge.verdict(self._reports):
                console.quiet = False  # the leader may be the one that hangs
                console.print(
                    f"error: no progress for parallel.timeout_seconds={self._timeout_seconds:g}. "
                    f"{verdict.rstrip()}\nThe same command resumes from the last checkpoint."
                )
                os._exit(1)  # the main thread cannot be woken from a collective
