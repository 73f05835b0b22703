"""The report's tables, as cells that each format writes in its own way."""

from collections.abc import Iterator
from typing import NamedTuple

from hydralm.experiments.report.caveats import at_edge, unequal_terms
from hydralm.experiments.report.comparison import MEMORY, MFU, SPEED, Arm, Comparison, Measure, Trial
from hydralm.experiments.report.intervals import CONFIDENCE, Difference
from hydralm.experiments.report.naming import as_text, differing_keys


class Number(NamedTuple):
    value: float
    format: str

    def __str__(self) -> str:
        return format(self.value, self.format)


Cell = str | Number | None
Row = dict[str, Cell]


class Table(NamedTuple):
    name: str  # of its CSV file
    title: str
    note: str
    rows: list[Row]

    @property
    def columns(self) -> list[str]:
        """Without those that are empty, as MFU is on a CPU."""
        return [column for column in self.rows[0] if any(row[column] is not None for row in self.rows)]

    def is_numeric(self, column: str) -> bool:
        return any(isinstance(row[column], Number) for row in self.rows)


def tables(comparison: Comparison) -> list[Table]:
    makers = (_quality, _differences, _accuracy, _cost, _learning_rates, _failures, _settings)
    return [table for make in makers if (table := make(comparison)).rows]


def _number(value: float | None, format: str) -> Number | None:
    return None if value is None else Number(value, format)


def _count(trial: Trial, key: str) -> Number | None:
    mean = trial.mean(key)
    return None if mean is None else Number(round(mean), ",")


def _outcome(trial: Trial, quality: Measure) -> Row:
    return {
        "status": trial.status,
        "seeds": Number(len(trial.finished), "d"),
        "lr": _number(trial.lr, "g"),
        quality.label: _number(trial.mean(quality.key), quality.format),
        "sd": _number(trial.deviation(quality.key), quality.format),
    }


def _quality(comparison: Comparison) -> Table:
    quality = comparison.quality
    rows: list[Row] = [
        {"arm": arm.name, **_outcome(arm, quality)}
        | {"validation loss": _number(arm.mean("val_loss"), ".4f"), "tokens": _count(arm, "tokens")}
        for arm in comparison.arms
    ]
    note = (
        "Means over seeds, on held-out data at the last step. Lower is better; sd is the spread over seeds."
    )
    return Table("arms", "Arms", note, rows)


def _differences(comparison: Comparison) -> Table:
    baseline, rows = comparison.baseline, list[Row]()
    longest = list(comparison.accuracies.values())[-1:]
    for measure in (comparison.quality, *longest, SPEED):
        signed = f"+{measure.format}"
        for arm, gap in comparison.differences(measure):
            assert baseline is not None
            low, high = (None, None) if gap.margin is None else (gap.mean - gap.margin, gap.mean + gap.margin)
            rows.append(
                {
                    "arm": arm.name,
                    "measure": measure.label,
                    "difference": Number(gap.mean, signed),
                    "low": _number(low, signed),
                    "high": _number(high, signed),
                    "seeds": gap.seeds,
                    "interval": gap.method,
                    "verdict": _verdict(gap, measure, unequal_terms(arm, baseline)),
                }
            )
    note = (
        f"Each arm minus the baseline, {baseline and baseline.name}. Low to high is a {CONFIDENCE:.0%} "
        "interval: Student's t on the differences at equal seeds, or Welch's t when fewer than two seeds "
        "are shared. One that holds zero is within the noise. None is widened for the number of comparisons."
    )
    return Table("differences", "Differences from the baseline", note, rows)


def _verdict(gap: Difference, measure: Measure, unequal: list[str]) -> str:
    if gap.margin is None:
        verdict = "too few seeds to tell"
    elif gap.within_noise:
        verdict = "within the noise"
    else:
        verdict = "better" if (gap.mean > 0) == measure.higher_is_better else "worse"
    return f"{verdict}, with unequal {' and '.join(unequal)}" if unequal else verdict


def _accuracy(comparison: Comparison) -> Table:
    rows: list[Row] = [
        {
            "arm": arm.name,
            "trained at": Number(arm.finished[0].resolved["train.seq_len"], "d"),
            "length": Number(length, "d"),
            "accuracy": _number(arm.mean(measure.key), measure.format),
            "worst seed": Number(min(values.values()), measure.format),
            "best seed": Number(max(values.values()), measure.format),
        }
        for arm in comparison.arms
        for length, measure in comparison.accuracies.items()
        if (values := arm.values(measure.key))
    ]
    note = "The share of right answers in the second half of held-out sequences of each length."
    return Table("accuracy", "Accuracy by length", note, rows)


def _cost(comparison: Comparison) -> Table:
    rows: list[Row] = [
        {
            "arm": arm.name,
            "parameters": _count(arm, "parameters"),
            "active parameters": _count(arm, "active_parameters"),
            "FLOPs a token": _count(arm, "flops_per_token"),
            **{m.label: _number(arm.mean(m.key), m.format) for m in (SPEED, MFU, MEMORY)},
            "first step, s": _number(arm.mean("first_step_time"), ".1f"),
            "ops on torch": _fallbacks(arm) or None,
        }
        for arm in comparison.finished_arms
    ]
    devices = sorted({run.summary["device"] for arm in comparison.arms for run in arm.finished})
    note = (
        f"On {'; '.join(devices)}. Speed is that of the median step, and compares only between runs that had "
        "the device to themselves. The first step includes compiling. "
        "Memory is measured on GPUs, and MFU on those whose peak is known."
    )
    return Table("cost", "Size, speed and memory", note, rows)


def _fallbacks(arm: Arm) -> str:
    backends = [
        item for run in arm.finished for item in run.summary.items() if item[0].startswith("kernels.")
    ]
    return ", ".join(
        sorted({key.removeprefix("kernels.") for key, backend in backends if backend == "torch"})
    )


def _learning_rates(comparison: Comparison) -> Table:
    def rows(arm: Arm) -> Iterator[Row]:
        best = "best, at the grid's edge" if at_edge(arm) else "best"
        for trial in arm.grid:
            chosen = bool(arm.finished) and trial.runs == arm.runs
            yield {"arm": arm.name, **_outcome(trial, comparison.quality), "choice": best if chosen else None}

    note = (
        "A rate at which a seed failed ranks last. The best is chosen on the runs that are then compared, "
        "which flatters each arm a little."
    )
    return Table("learning_rates", "Learning rates", note, [r for arm in comparison.grids for r in rows(arm)])


def _failures(comparison: Comparison) -> Table:
    rows: list[Row] = [
        {
            "arm": arm.name,
            "run": run.name,
            "status": run.status,
            "step": Number(len(run.curves["loss"]), "d"),
            "cause": run.summary.get("error"),
        }
        for arm in comparison.arms
        for trial in arm.grid
        for run in trial.runs
        if not run.finished
    ]
    note = "Running the sweep again resumes them. An unfinished run is still going, or its sweep was killed."
    return Table("failures", "Runs that failed or did not finish", note, rows)


def _settings(comparison: Comparison) -> Table:
    started = [arm for arm in comparison.arms if any(run.resolved for run in arm.runs)]
    settings = [next(run.resolved for run in arm.runs if run.resolved) for arm in started]
    rows: list[Row] = [
        {
            "setting": key,
            **{arm.name: as_text(own.get(key)) for arm, own in zip(started, settings, strict=True)},
        }
        for key in differing_keys(settings)
        if key != "seed"
    ]
    return Table("settings", "Settings that differ", "As they ran, after matching and defaults.", rows)
