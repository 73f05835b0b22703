"""What would make a comparison unfair, said before its numbers."""

from collections.abc import Callable, Iterator

from hydralm.experiments.report.comparison import Arm, Comparison
from hydralm.experiments.report.runs import Run

Fact = Callable[[Run], str]

# What every arm should have had the same of.
EQUAL_TERMS: dict[str, Fact] = {
    "token budgets": lambda run: f"{run.summary['tokens']:,}",
    "batches": lambda run: f"{run.resolved['train.batch_size']} × {run.resolved['train.seq_len']}",
    "data or tokenizers": lambda run: str(run.record.get("corpus")),
    "validation budgets": lambda run: f"{run.resolved['eval.tokens']:,}",
    "devices": lambda run: f"{run.summary.get('ranks', 1)} × {run.summary['device']}",
}
CODE: dict[str, Fact] = {"code": lambda run: str(run.record.get("commit") or run.record["version"])}


def caveats(comparison: Comparison) -> list[str]:
    return [*_missing_runs(comparison), *_unequal_terms(comparison), *_grid_edges(comparison)]


def unequal_terms(arm: Arm, baseline: Arm) -> list[str]:
    runs = arm.finished + baseline.finished
    return [term for term, fact in EQUAL_TERMS.items() if len(set(map(fact, runs))) > 1]


def at_edge(arm: Arm) -> str | None:
    """Which end of its grid the arm's best learning rate is at, if it is at one."""
    edges = {"lowest": arm.grid[0], "highest": arm.grid[-1]} if arm.finished else {}
    return next((edge for edge, trial in edges.items() if trial.runs == arm.runs), None)


def _missing_runs(comparison: Comparison) -> Iterator[str]:
    runs = comparison.runs
    if broken := sum(not run.finished for run in runs):
        yield f"{broken} of the {len(runs)} runs failed or did not finish. The figures leave them out."
    for arm in comparison.finished_arms:
        if repeats := sum(run.finished for run in arm.runs) - len(arm.finished):
            yield f"{arm.name} has {repeats} run(s) that repeat a seed. Only the last of each seed counts."
    seeds = {frozenset(run.seed for run in arm.finished) for arm in comparison.finished_arms}
    if len(seeds) > 1:
        yield "The arms finished with different seeds, so a paired difference may not be that of their means."


def _unequal_terms(comparison: Comparison) -> Iterator[str]:
    for term, fact in (EQUAL_TERMS | CODE).items():
        holders: dict[str, dict[str, None]] = {}
        for arm in comparison.finished_arms:
            for run in arm.finished:
                holders.setdefault(fact(run), {})[arm.name] = None
        if len(holders) > 1:
            shares = "; ".join(f"{value} for {', '.join(arms)}" for value, arms in holders.items())
            yield f"Unequal {term}: {shares}."


def _grid_edges(comparison: Comparison) -> Iterator[str]:
    for arm in comparison.grids:
        if edge := at_edge(arm):
            yield (
                f"{arm.name} is best at optim.lr={arm.lr:g}, the {edge} tried. That is the edge of the grid, "
                "so a better rate may lie beyond it."
            )
