"""The processes that run one sweep in step, one a rank. Without a launcher there is just the one."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from hydralm.parallel.world import launched_as_rank


class SweepGroup:
    """Their agreement on one job. They talk through a key-value store, which outlives a job that crashes."""

    def __init__(self, job_number: int) -> None:
        store, self.rank, self.size = _meet()
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._store = dist.PrefixStore(f"sweep/{restart}/{job_number}", store)

    @property
    def leads(self) -> bool:
        """The leader alone decides whether a job runs, and records how it ended."""
        return self.rank == 0

    def from_leader(self, key: str, value: Any) -> Any:
        if self.leads:
            self._store.set(key, json.dumps(value))
        return json.loads(self._store.get(key))

    @contextmanager
    def rendezvous(self) -> Iterator[dict[str, str]]:
        """The environment in which the job's ranks meet: a new store, free of the last job's addresses."""
        if not launched_as_rank():
            yield {}
            return
        host = dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True) if self.leads else None
        port = self.from_leader("port", host and host.port)
        yield {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def report_failure(self, cause: str) -> None:
        """The first report stands: the other ranks' failures follow from it."""
        self._store.compare_set("failure", "", f"Rank {self.rank}: {cause}" if self.size > 1 else cause)

    def failure(self) -> str | None:
        return self._store.get("failure").decode() if self._store.check(["failure"]) else None

    def finish(self) -> None:
        """The leader waits for the others, since it may be the host of the store."""
        self._store.set(f"done/{self.rank}", "")
        if self.leads:
            self._store.wait([f"done/{rank}" for rank in range(self.size)])


def leads() -> bool:
    return not launched_as_rank() or os.environ["RANK"] == "0"


@functools.cache
def _meet_ranks() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))


def _meet() -> tuple[dist.Store, int, int]:
    if "SUBMITIT_EXECUTOR" in os.environ:
        _name_submitit_ranks()
    return _meet_ranks() if launched_as_rank() else (dist.HashStore(), 0, 1)


def _name_submitit_ranks() -> None:
    """With several tasks a job, give each the variables that torchrun would."""
    from submitit.helpers import TorchDistributedEnvironment

    if (tasks := TorchDistributedEnvironment()).world_size > 1:
        for name in ("master_addr", "master_port", "rank", "world_size", "local_rank", "local_world_size"):
            os.environ.setdefault(name.upper(), str(getattr(tasks, name)))
