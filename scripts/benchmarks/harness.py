"""What a benchmark case is, and how it is checked and timed."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Run = Callable[[], object]

# bf16 results against a reference in higher precision.
OUTPUT_TOLERANCE = 1e-2
GRADIENT_TOLERANCE = 2e-2
# Both sides round to bf16 in each of 32 sublayers, and a near tie may route a token another way.
MODEL_TOLERANCE = 5e-2

L2_FLUSH_BYTES = 256 * 2**20


@dataclass
class Workload:
    """One case with its inputs made. A case module maps names to factories of these, in `CASES`."""

    ours: Run
    check: Run  # raises unless `ours` matches the reference: see `require_close`
    fallback: Run | None = None  # the torch backend, compiled
    peer: Run | None = None  # None when the peer's package is not installed
    graphed: bool = True  # replay a CUDA graph, so that the host's speed does not count
    cold_l2: bool = False


class Timing(NamedTuple):
    ms: float
    peak_mib: float  # above what was allocated before the run


def require_close(got: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> None:
    for name, reference in expected.items():
        error = ((got[name].float() - reference.float()).norm() / reference.float().norm()).item()
        if not error <= tolerance:
            raise AssertionError(f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}")


def require_training_close(got: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """The output is "y", and all else is a gradient."""
    require_close(got, {"y": expected["y"]}, OUTPUT_TOLERANCE)
    require_close(got, expected, GRADIENT_TOLERANCE)


def measure(run: Run, *, graphed: bool = True, cold_l2: bool = False, seconds: float = 0.3) -> Timing:
    """The median time by CUDA events, over about `seconds` and at least five runs."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        peak = torch.cuda.max_memory_allocated() - before
    torch.cuda.synchronize()
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            run()
        run = graph.replay
    flush = torch.zeros(L2_FLUSH_BYTES, dtype=torch.uint8, device="cuda") if cold_l2 else None
    estimate = min(_milliseconds(run, 2, flush))
    repeats = max(5, min(200, int(1e3 * seconds / estimate)))
    return Timing(statistics.median(_milliseconds(run, repeats, flush)), peak / 2**20)


def _milliseconds(run: Run, repeats: int, flush: Tensor | None) -> list[float]:
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in spans:
        if flush is not None:
            # A read evicts without leaving dirty lines, whose write-back the run would pay for.
            flush.view(torch.int32).max()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in spans]
