"""How long a function keeps its device busy."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from hydralm.common.cuda_graphs import Captured

BUDGET_MS = 300
MOST_RUNS = 200
L2_FLUSH_BYTES = 256 * 2**20


def milliseconds(
    run: Callable[[], object],
    device: torch.device,
    *,
    capture_below_ms: float = math.inf,
    least_runs: int = 0,
    cold_l2: bool = False,
) -> float:
    """The median time of a function that has already run once.

    On a GPU, one that takes less than `capture_below_ms` is replayed as a CUDA graph, as in training,
    so that the host's speed does not count.
    """
    flush = torch.zeros(L2_FLUSH_BYTES // 4, dtype=torch.int32, device=device) if cold_l2 else None
    trial = _times(run, 1, device, flush)
    if device.type == "cuda" and trial[0] < capture_below_ms:
        run = Captured(run).replay
        trial = _times(run, 2, device, flush)
    runs = max(least_runs, min(MOST_RUNS, int(BUDGET_MS / min(trial))))
    return statistics.median(_times(run, runs, device, flush) or trial)


def _times(run: Callable[[], object], runs: int, device: torch.device, flush: Tensor | None) -> list[float]:
    if device.type != "cuda":
        return [_host_time(run) for _ in range(runs)]
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in spans:
        if flush is not None:
            flush.max()  # a read evicts without leaving dirty lines, whose write-back the run would pay for
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in spans]


def _host_time(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - began)
