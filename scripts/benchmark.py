"""Check and time the benchmark cases on a GPU, beside the torch fallback and any installed peer.

The step and generate cases take the overrides of `train` after the name, in the same quotes:
'step_base compile=none'.
"""

import argparse
import gc
import importlib
import json
import math
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

# A checkout that is not installed works too.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import benchmarks
from benchmarks.harness import DEVICE, Run, Workload
from hydralm.common.timing import milliseconds


def find_cases() -> dict[str, Callable[..., Workload]]:
    names = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in names]
    return {name: build for module in modules for name, build in getattr(module, "CASES", {}).items()}


def measure(run: Run, *, graphed: bool, cold_l2: bool) -> dict[str, float]:
    """The peak is above what was allocated before the run."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    peak = torch.cuda.max_memory_allocated() - before
    ms = milliseconds(run, DEVICE, capture_below_ms=math.inf if graphed else 0, least_runs=5, cold_l2=cold_l2)
    return {"ms": ms, "peak_mib": peak / 2**20}


def time_case(workload: Workload, compare: bool) -> dict[str, float]:
    started = time.perf_counter()
    workload.ours()
    torch.cuda.synchronize()
    first_call = {"first_call_s": time.perf_counter() - started}
    workload.check()
    result = measure(workload.ours, graphed=workload.graphed, cold_l2=workload.cold_l2) | first_call
    for name, run in [("torch", workload.fallback), ("peer", workload.peer)]:
        if compare and run is not None:
            # Only our kernels promise to be capturable.
            timing = measure(run, graphed=False, cold_l2=workload.cold_l2)
            result |= {f"{name}_{key}": value for key, value in timing.items()}
    return result


def main() -> None:
    cases = find_cases()
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"cases: {', '.join(cases)}")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all of them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write {case: {ms, peak_mib, ...}}")
    parser.add_argument("--ours-only", action="store_true", help="leave out the fallback and the peer")
    args = parser.parse_args()
    if unknown := [name for name in args.cases if name.partition(" ")[0] not in cases]:
        parser.error(f"no case named {', '.join(unknown)}; the cases are: {', '.join(cases)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    results = {}
    for name in args.cases or cases:
        torch.manual_seed(0)
        torch.compiler.reset()
        case, *overrides = name.split()
        results[name] = time_case(cases[case](*overrides), compare=not args.ours_only)
        figures = "  ".join(
            f"{key} {value:,.{3 if key.endswith('ms') else 0}f}" for key, value in results[name].items()
        )
        print(f"{name:<27} {figures}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
        gc.collect()  # a compiled model refers to itself
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
