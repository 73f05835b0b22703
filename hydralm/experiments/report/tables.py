"""The report's tables, as cells that each format writes in its own way."""

from collections.abc import Iterator
from typing import NamedTuple

from hydralm.experiments.report.caveats import at_edge, unequal_terms
from hydralm.experiments.report.comparison import MEMORY, MFU, SPEED, Arm, Comparison, Measure, Trial
from hydralm.experiments.report.intervals import CONFIDENCE, Difference
from hydralm.experiments.report.naming import as_text, differing_keys
from hydralm.experiments.report.power_law import POINTS_FOR_FLOOR, Estimate
from hydralm.experiments.report.scaling import Saving, Series, frontier, ladder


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
    scaling = (_scaling_laws, _savings, _predictions)
    details = (_accuracy, _cost, _ladder_points, _learning_rates, _failures, _settings)
    makers = (_quality, _validation_sets, _benchmarks, *scaling, _differences, *details)
    return [table for make in makers if (table := make(comparison)).rows]


def findings(comparison: Comparison) -> list[str]:
    """What the page says before its tables."""
    said = []
    if comparison.timed and len(budgets := {run.time_budget for run in comparison.finished_runs}) == 1:
        said.append(
            f"The arms are compared at equal time: {budgets.pop():g} s of training steps each, "
            "so a faster arm sees more tokens."
        )
    if any(run.fork.step for run in comparison.finished_runs):
        said.append(
            "A branch's tokens and time include its trunk's, and its curves begin where it left the trunk."
        )
    quality = comparison.quality
    for series, baseline, saving in _each_saving(comparison):
        if baseline.law and saving.cost == baseline.law.costs[1]:
            goal = f"{saving.score:{quality.format}} in {quality.label}"
            if saving.factor is None:
                said.append(f"By its fit in {series.unit}, {series.family} never reaches {goal}.")
                continue
            factor, low, high = saving.factor
            said.append(
                f"To reach {goal}, {baseline.family} needs {factor:.3g} times the {series.unit} of "
                f"{series.family} ({CONFIDENCE:.0%} interval {low:.3g} to {high:.3g}; {_basis(saving)})."
            )
    return said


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
        | {"branched at step": _number(max((run.fork.step for run in arm.runs), default=0) or None, ",")}
        | {"seconds": _number(arm.mean("train_seconds") if comparison.timed else None, ".1f")}
        for arm in comparison.arms
    ]
    note = (
        "Means over seeds, on held-out data at the last step. Lower is better; sd is the spread over seeds."
    )
    return Table("arms", "Arms", note, rows)


def _means(comparison: Comparison, measures: list[Measure]) -> list[Row]:
    return [
        {
            "measure": measure.label,
            "arm": arm.name,
            "mean": Number(mean, measure.format),
            "sd": _number(arm.deviation(measure.key), measure.format),
        }
        for measure in measures
        for arm in comparison.arms
        if (mean := arm.mean(measure.key)) is not None
    ]


def _validation_sets(comparison: Comparison) -> Table:
    note = (
        "At the last step. A named set is the same text for every arm. "
        "A source's figure is on a sample of it, whose size follows its share of the blend."
    )
    return Table(
        "validation_sets", "Validation sets and sources", note, _means(comparison, comparison.validation_sets)
    )


def _benchmarks(comparison: Comparison) -> Table:
    note = "Tasks of lm-evaluation-harness, at the last step. curves.csv has the earlier scores."
    return Table("benchmarks", "Benchmarks", note, _means(comparison, comparison.benchmarks))


def _differences(comparison: Comparison) -> Table:
    baseline, rows = comparison.baseline, list[Row]()
    longest = list(comparison.accuracies.values())[-1:]
    named = [measure for measure in comparison.validation_sets if measure.named_set]
    for measure in (comparison.quality, *named, *longest, SPEED):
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
                    "verdict": _verdict(gap, measure, comparison, arm, baseline),
                }
            )
    note = (
        f"Each arm minus the baseline, {baseline and baseline.name}. Low to high is a {CONFIDENCE:.0%} "
        "interval: Student's t on the differences at equal seeds, or Welch's t when fewer than two seeds "
        "are shared. One that holds zero is within the noise. None is widened for the number of comparisons."
    )
    return Table("differences", "Differences from the baseline", note, rows)


def _verdict(gap: Difference, measure: Measure, comparison: Comparison, arm: Arm, baseline: Arm) -> str:
    unequal = unequal_terms(comparison, arm, baseline, measure)
    if measure is not SPEED and (diverged := arm.count("diverged") + baseline.count("diverged")):
        verdict = f"none, as {diverged} run(s) diverged"  # the means are those of the lucky seeds
    elif gap.margin is None:
        verdict = "too few seeds to tell"
    elif gap.within_noise:
        verdict = "within the noise"
    else:
        verdict = "better" if (gap.mean > 0) == measure.higher_is_better else "worse"
    return f"{verdict}, with unequal {' and '.join(unequal)}" if unequal else verdict


def _interval(name: str, estimate: Estimate | None, format: str) -> Row:
    return {
        column: _number(value, format)
        for column, value in zip((name, "low", "high"), estimate or (None, None, None), strict=True)
    }


def _each_series(comparison: Comparison) -> list[Series]:
    return [series for families in ladder(comparison).values() for series in families]


def _each_saving(comparison: Comparison) -> Iterator[tuple[Series, Series, Saving]]:
    for baseline, *others in ladder(comparison).values():
        for series in others:
            for saving in series.savings_over(baseline):
                yield series, baseline, saving


def _basis(saving: Saving) -> str:
    return f"extrapolated for {' and '.join(saving.extrapolated)}" if saving.extrapolated else "interpolated"


def _scaling_laws(comparison: Comparison) -> Table:
    rows: list[Row] = [
        {
            "family": series.family,
            "cost in": series.unit,
            "points": Number(len(frontier(series.points)), "d"),
            "from": Number(law.costs[0], ".3g"),
            "to": Number(law.costs[1], ".3g"),
            "floor": Number(law.floor, ".4f") if law.has_floor else None,
            "scale": Number(law.scale, ".4g"),
            **_interval("exponent", law.exponent, ".4f"),
        }
        for series in _each_series(comparison)
        if (law := series.law)
    ]
    note = (
        f"The fit is {comparison.quality.label} = floor + scale × cost^−exponent, over the points that beat "
        f"every cheaper one of their family. With fewer than {POINTS_FOR_FLOOR} of them it has no floor. "
        f"Low to high is the exponent's {CONFIDENCE:.0%} interval, from the points' scatter about the fit."
    )
    return Table("scaling_laws", "Scaling laws", note, rows)


def _savings(comparison: Comparison) -> Table:
    rows: list[Row] = [
        {
            "family": series.family,
            "cost in": series.unit,
            "baseline's cost": Number(saving.cost, ".3g"),
            comparison.quality.label: Number(saving.score, comparison.quality.format),
            **_interval("saving", saving.factor, ".3g"),
            "basis": _basis(saving) if saving.factor else "its fit never gets this low",
        }
        for series, _, saving in _each_saving(comparison)
    ]
    baseline = comparison.baseline and comparison.baseline.family
    note = (
        f"The saving is the cost at which the baseline, {baseline}, "
        "reaches a score, divided by the cost at which the family does. Above 1, the family is the cheaper. "
        f"Low to high is a {CONFIDENCE:.0%} interval, which assumes that both laws hold."
    )
    return Table("savings", "Compute saved", note, rows)


def _predictions(comparison: Comparison) -> Table:
    format = comparison.quality.format
    rows: list[Row] = [
        {
            "arm": prediction.point.arm.name,
            "cost in": series.unit,
            "times the largest fitted cost": Number(prediction.reach, ".3g"),
            **_interval("predicted", prediction.estimate, format),
            "measured": Number(prediction.point.score, format),
            "error": Number(prediction.estimate.value / prediction.point.score - 1, "+.2%"),
        }
        for series in _each_series(comparison)
        if (prediction := series.predict_largest())
    ]
    note = (
        "Each family is fitted again without its largest point. Low to high is a "
        f"{CONFIDENCE:.0%} prediction interval. A measurement outside it warns against extrapolating."
    )
    return Table("predictions", "The largest point, predicted from the others", note, rows)


def _ladder_points(comparison: Comparison) -> Table:
    rows: dict[str, Row] = {}
    units = list(ladder(comparison))
    for series in _each_series(comparison):
        fitted = {point.arm.name for point in frontier(series.points)} if series.law else set()
        for cost, score, arm in series.points:
            empty = dict.fromkeys(c for unit in units for c in (unit, f"fitted in {unit}"))
            row = rows.setdefault(arm.name, {"arm": arm.name, "family": arm.family, **empty})
            row[series.unit] = Number(cost, ".3g")
            row[f"fitted in {series.unit}"] = "yes" if arm.name in fitted else "no"
            row[comparison.quality.label] = Number(score, comparison.quality.format)
    note = "The cost of each arm's training steps, and its score, as means over seeds."
    return Table("ladder", "The ladder's points", note, list(rows.values()))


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
        "the device to themselves. The first step includes compiling, unless a trial step came before it. "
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
        "A rate at which a seed failed or diverged ranks last. The best is chosen on the runs that are "
        "then compared, which flatters each arm a little."
    )
    return Table("learning_rates", "Learning rates", note, [r for arm in comparison.grids for r in rows(arm)])


def _failures(comparison: Comparison) -> Table:
    arms = {run: arm.name for arm in comparison.arms for trial in arm.grid for run in trial.runs}
    rows: list[Row] = [
        {
            "arm": arms.get(run, "unknown"),
            "run": run.name,
            "status": run.status,
            "step": Number(int(max(run.curves["step"], default=0)), "d") if run.curves else None,
            "cause": run.summary.get("error"),
        }
        for run in dict.fromkeys([*arms, *comparison.runs])
        if not run.finished
    ]
    note = (
        "Running the sweep again resumes those that failed or were interrupted. "
        "An unfinished run is still going, or its sweep was killed."
    )
    return Table("failures", "Runs that failed or did not finish", note, rows)


def _settings(comparison: Comparison) -> Table:
    started = {
        arm.name: own for arm in comparison.arms if (own := [r.resolved for r in arm.runs if r.resolved])
    }
    rows: list[Row] = [
        {
            "setting": key,
            **{
                name: "; ".join(dict.fromkeys(as_text(s.get(key)) for s in own))
                for name, own in started.items()
            },
        }
        for key in differing_keys([settings for own in started.values() for settings in own])
        if key != "seed"
    ]
    note = "As they ran, after matching and defaults. Where an arm's seeds differ, each value is given."
    return Table("settings", "Settings that differ", note, rows)
