"""One mHC read and write around an identity sublayer, forward and backward, with the fused RMSNorm."""

from dataclasses import replace
from functools import partial

from benchmarks.harness import WIDTH, Workload, example, micro_batch, workload


def mhc(n: int, kind: str, iterations: int) -> Workload:
    batch = micro_batch()
    case = example("mhc", batch, n=n, width=WIDTH, kind=kind, iterations=iterations, norm="rmsnorm")
    if kind == "static":
        case = replace(case, weights={**case.weights, "log_alpha": batch.weight(n, n, std=1.0)})
    return workload(case, batch)


CASES = {"mhc_dynamic": partial(mhc, 4, "dynamic", 20), "mhc_static": partial(mhc, 2, "static", 5)}
