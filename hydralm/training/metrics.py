"""Each step's numbers, read once the GPU has got there, and written to metrics.jsonl."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hydralm.common.cards import PEAK_TFLOPS
from hydralm.common.files import to_json
from hydralm.parallel.world import World
from hydralm.runs.branch import Fork
from hydralm.training.clock import Clock, Laps

Record = dict[str, Any]

# The host may run this many steps ahead of the GPU.
MAX_PENDING = 3
# The laps that make up a step. Validation and checkpoints are timed too, but apart.
STEP_LAPS = ("time/data", "time/passes", "time/optimizer", "time/logging")


class _Pending(NamedTuple):
    record: Record
    names: list[str]
    values: Tensor
    laps: Laps


class Throughput(NamedTuple):
    tokens_per_step: int
    flops_per_token: int
    peak_tflops: float | None  # of all ranks together; None on a device whose peak we do not know

    @classmethod
    def on(cls, world: World, tokens_per_step: int, flops_per_token: int) -> "Throughput":
        name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
        return cls(tokens_per_step, flops_per_token, PEAK_TFLOPS.get(name, 0) * world.size or None)

    def of(self, seconds: float) -> Record:
        record = {"step_time": seconds, "tokens_per_s": self.tokens_per_step / seconds}
        if self.peak_tflops:
            record["mfu"] = record["tokens_per_s"] * self.flops_per_token / (1e12 * self.peak_tflops)
        return record


class MetricsLog:
    """Steps go in as soon as they are launched. Each goes to the file and to `listeners` once it is done."""

    def __init__(
        self, path: Path | None, clock: Clock, throughput: Throughput, fork: Fork | None = None
    ) -> None:
        self._fork = fork or Fork()
        self.listeners: list[Callable[[Record], None]] = []
        self._file = path.open("a", encoding="utf-8") if path else None
        self._clock = clock
        self._throughput = throughput
        self._pending: deque[_Pending] = deque()

    def add(self, step: int, values: Mapping[str, Tensor | float]) -> None:
        tokens = self._fork.tokens_at(step, self._throughput.tokens_per_step)
        record: Record = {"step": step, "tokens": tokens, **values}
        names = [name for name, value in values.items() if isinstance(value, Tensor)]
        stacked = torch.stack([record[name].float() for name in names])
        if stacked.is_cuda:
            record["memory_mib"] = torch.cuda.max_memory_reserved() / 2**20
        on_host = stacked.to("cpu", non_blocking=True)
        self._clock.lap("time/logging")
        self._pending.append(_Pending(record, names, on_host, self._clock.take()))
        while self._pending and (len(self._pending) > MAX_PENDING or self._pending[0].laps.finished()):
            self._publish(self._pending.popleft())

    def flush(self) -> None:
        """Wait for every step so far, and get it onto the disk."""
        while self._pending:
            self._publish(self._pending.popleft())
        if self._file:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _publish(self, pending: _Pending) -> None:
        seconds = pending.laps.seconds()
        record = pending.record | dict(zip(pending.names, pending.values.tolist(), strict=True))
        record["skipped"] = bool(record["skipped"])
        record |= self._throughput.of(sum(seconds[name] for name in STEP_LAPS)) | seconds
        if self._file:
            self._file.write(to_json(record))
            self._file.flush()
        for listener in self.listeners:
            listener(record)
