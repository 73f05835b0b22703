"""How long a function keeps its device busy."""

import statistics
import time
from collections.abc import Callable

import torch

BUDGET_SECONDS = 0.2
MOST_RUNS = 50
# A longer run is not worth capturing: it has either few launches for its length, or far too many.
LONGEST_CAPTURED_SECONDS = 0.1


def milliseconds(run: Callable[[], object], device: torch.device) -> float:
    """The median of a few runs of a function that has already run once.

    On a GPU they replay a CUDA graph, as training does, so that the host's speed does not count.
    """
    times = [_seconds(run, device)]
    if device.type == "cuda" and times[0] < LONGEST_CAPTURED_SECONDS:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        run, times = graph.replay, []
    while sum(times) < BUDGET_SECONDS and len(times) < MOST_RUNS:
        times.append(_seconds(run, device))
    return 1e3 * statistics.median(times)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        run()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
