"""Times the parts of a step on the device's own timeline, without waiting for it."""

import time
from itertools import pairwise
from typing import Any

import torch


class _HostEvent:
    """The part of `torch.cuda.Event` that we use, for a device that works as it is called."""

    def record(self) -> None:
        self.time = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1e3 * (end.time - self.time)


class Laps:
    """One step's marks. Each lap runs from the mark before it."""

    def __init__(self, marks: list[tuple[str, Any]]) -> None:
        self._marks = marks

    def finished(self) -> bool:
        return self._marks[-1][1].query()

    def seconds(self) -> dict[str, float]:
        """Waits for the last mark."""
        self._marks[-1][1].synchronize()
        return {name: start.elapsed_time(end) / 1e3 for (_, start), (name, end) in pairwise(self._marks)}


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.restart()

    def restart(self) -> None:
        self._marks: list[tuple[str, Any]] = []
        self.lap("start")

    def lap(self, name: str) -> None:
        event = torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()
        event.record()
        self._marks.append((name, event))

    def take(self) -> Laps:
        """The laps so far. The next ones start where these end, so no time goes uncounted."""
        marks, self._marks = self._marks, self._marks[-1:]
        return Laps(marks)
