"""What would make a comparison unfair, said before its numbers."""

from collections.abc import Callable, Iterator, Sequence

from hydralm.common.console import printable
from hydralm.experiments.report.comparison import BITS_PER_BYTE, Arm, Comparison, Measure
from hydralm.experiments.report.runs import Run
from hydralm.experiments.report.scaling import FEWEST_POINTS, ladder

Fact = Callable[[Run], str]

# What every arm should have had the same of.
EQUAL_TERMS: dict[str, Fact] = {
    "batches": lambda run: f"{run.resolved['train.batch_size']} × {run.resolved['train.seq_len']}",
    "data or tokenizers": lambda run: str(run.record.get("corpus")),
    "validation budgets": lambda run: f"{run.resolved['eval.tokens']:,}",
    "validation sampling": lambda run: run.resolved["eval.sampling"],
    "devices": lambda run: f"{run.summary.get('ranks', 1)} × {run.summary['device']}",
}
TOKENS: dict[str, Fact] = {"token budgets": lambda run: f"{run.summary['tokens']:,}"}
TIME: dict[str, Fact] = {"time budgets": lambda run: f"{run.time_budget:g} s"}
CODE: dict[str, Fact] = {"code": lambda run: str(run.record.get("commit") or run.record.get("version"))}
# A ladder varies the budget on purpose, and the batch size follows the budget.
LADDER_TERMS: dict[str, Fact] = {"sequence lengths": lambda run: str(run.resolved["train.seq_len"])} | {
    term: fact for term, fact in EQUAL_TERMS.items() if term != "batches"
}
# By how much the times that runs of one time budget really took may differ.
TIME_TOLERANCE = 0.03


def caveats(comparison: Comparison) -> list[str]:
    checks = (_damage, _missing_runs, _unequal_terms, _unequal_times, _grid_edges, _short_ladders)
    return [printable(caveat, keep="") for check in checks for caveat in check(comparison)]


def unequal_terms(comparison: Comparison, arm: Arm, baseline: Arm, measure: Measure) -> list[str]:
    runs, terms = arm.finished + baseline.finished, _terms(comparison)
    if name := measure.named_set:  # it is the same text, whatever the arms were trained and validated on
        same_unit = measure.key.startswith(BITS_PER_BYTE.key)
        moot = ("validation", "data") if same_unit else ("validation",)
        terms = {term: fact for term, fact in terms.items() if not term.startswith(moot)}
        terms[f"text in {name}"] = lambda run: str(run.resolved.get(f"data.validation.{name}.path"))
    unequal = [term for term, fact in terms.items() if len(set(map(fact, runs))) > 1]
    if comparison.timed and not TIME.keys() & unequal:
        means = [mean for side in (arm, baseline) if (mean := side.mean("train_seconds"))]
        unequal += ["measured times"] if _spread(means) > TIME_TOLERANCE else []
    return unequal


def at_edge(arm: Arm) -> str | None:
    """Which end of its grid the arm's best learning rate is at, if it is at one."""
    edges = {"lowest": arm.grid[0], "highest": arm.grid[-1]} if arm.finished else {}
    return next((edge for edge, trial in edges.items() if trial.runs == arm.runs), None)


def _terms(comparison: Comparison) -> dict[str, Fact]:
    return (TIME if comparison.timed else TOKENS) | EQUAL_TERMS


def _spread(times: Sequence[float]) -> float:
    return max(times) / min(times) - 1 if times else 0.0


def _damage(comparison: Comparison) -> Iterator[str]:
    for run in comparison.runs:
        if run.status == "damaged":
            yield f"{run.name} is left out. {run.summary['error']}"
        if run.damaged_lines:
            yield f"{run.name}/metrics.jsonl has {run.damaged_lines} damaged line(s), which its curves omit."


def _missing_runs(comparison: Comparison) -> Iterator[str]:
    runs = comparison.runs
    if broken := sum(not run.finished for run in runs):
        yield f"{broken} of the {len(runs)} runs failed, diverged or did not finish. No figure counts them."
    for arm in comparison.finished_arms:
        if repeats := sum(run.finished for run in arm.runs) - len(arm.finished):
            yield f"{arm.name} has {repeats} run(s) that repeat a seed. Only the last of each seed counts."
    seeds = {frozenset(run.seed for run in arm.finished) for arm in comparison.finished_arms}
    if len(seeds) > 1:
        yield "The arms finished with different seeds, so a paired difference may not be that of their means."


def _unequal_terms(comparison: Comparison) -> Iterator[str]:
    for term, fact in ((LADDER_TERMS if comparison.is_ladder else _terms(comparison)) | CODE).items():
        holders: dict[str, dict[str, None]] = {}
        for arm in comparison.finished_arms:
            for run in arm.finished:
                holders.setdefault(fact(run), {})[arm.name] = None
        if len(holders) > 1:
            shares = "; ".join(f"{value} for {', '.join(arms)}" for value, arms in holders.items())
            yield f"Unequal {term}: {shares}."


def _unequal_times(comparison: Comparison) -> Iterator[str]:
    """The number of steps is fixed in advance, from a few timed ones, so a run can miss its budget."""
    if not comparison.timed or len({run.time_budget for run in comparison.finished_runs}) > 1:
        return
    arms = {arm.name: times for arm in comparison.arms if (times := [*arm.values("train_seconds").values()])}
    if (spread := _spread([time for times in arms.values() for time in times])) > TIME_TOLERANCE:
        shares = "; ".join(
            " to ".join(dict.fromkeys(f"{end:.4g}" for end in (min(times), max(times)))) + f" s for {name}"
            for name, times in arms.items()
        )
        yield f"The measured times differ by up to {spread:.0%}: {shares}."


def _short_ladders(comparison: Comparison) -> Iterator[str]:
    for unit, families in ladder(comparison).items():
        for series in families:
            if series.law is None:
                yield (
                    f"{series.family} has no scaling law in {unit}. A fit needs {FEWEST_POINTS} points "
                    "that each beat every cheaper one."
                )


def _grid_edges(comparison: Comparison) -> Iterator[str]:
    for arm in comparison.grids:
        if edge := at_edge(arm):
            yield (
                f"{arm.name} is best at optim.lr={arm.lr:g}, the {edge} tried. That is the edge of the grid, "
                "so a better rate may lie beyond it."
            )
