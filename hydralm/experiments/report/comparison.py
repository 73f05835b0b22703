"""Runs grouped into arms, each arm at its best learning rate, and the arm that is the baseline."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from hydralm.common.errors import UserError
from hydralm.experiments.report.intervals import Difference, difference
from hydralm.experiments.report.naming import as_text, names
from hydralm.experiments.report.runs import Run

Key = TypeVar("Key", bound=Hashable)


class Measure(NamedTuple):
    key: str  # in a run's summary
    label: str
    format: str
    higher_is_better: bool = False


BITS_PER_BYTE = Measure("val_bits_per_byte", "bits per byte", ".4f")
LOSS = Measure("val_loss", "validation loss", ".4f")
SPEED = Measure("tokens_per_s", "tokens/s", ",.0f", higher_is_better=True)
MFU = Measure("mfu", "MFU", ".1%", higher_is_better=True)
MEMORY = Measure("memory_mib", "peak GPU MiB", ",.0f")


@dataclass
class Trial:
    """The runs that differ in nothing but their seed."""

    runs: list[Run]

    @property
    def lr(self) -> float | None:
        return self.runs[0].lr

    @property
    def finished(self) -> list[Run]:
        """One for each seed: a repeat is no new evidence."""
        return list({run.seed: run for run in self.runs if run.finished}.values())

    @property
    def status(self) -> str:
        counts = Counter(run.status for run in self.runs)
        return self.runs[0].status if len(counts) == 1 else ", ".join(f"{n} {s}" for s, n in counts.items())

    def values(self, key: str) -> dict[int, float]:
        """By seed."""
        return {run.seed: run.summary[key] for run in self.finished if run.summary.get(key) is not None}

    def mean(self, key: str) -> float | None:
        return statistics.fmean(values.values()) if (values := self.values(key)) else None

    def deviation(self, key: str) -> float | None:
        return statistics.stdev(values.values()) if len(values := self.values(key)) > 1 else None


@dataclass
class Arm(Trial):
    """Its runs are those at the best learning rate of its `grid`."""

    name: str
    settings: dict[str, Any]
    grid: list[Trial]  # by rising learning rate


@dataclass
class Comparison:
    runs: list[Run]
    arms: list[Arm]
    baseline: Arm | None  # None if no run has finished
    quality: Measure
    grids: list[Arm]  # the arms that were tried at several learning rates

    @property
    def finished_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.finished]

    @property
    def accuracies(self) -> dict[int, Measure]:
        """On a synthetic task, by rising length."""
        keys = {key for run in self.runs for key in run.summary if key.startswith("accuracy.")}
        lengths = sorted(int(key.removeprefix("accuracy.")) for key in keys)
        return {n: Measure(f"accuracy.{n}", f"accuracy at {n}", ".1%", True) for n in lengths}

    def differences(self, measure: Measure) -> list[tuple[Arm, Difference]]:
        base = self.baseline.values(measure.key) if self.baseline else {}
        others = [arm for arm in self.arms if arm is not self.baseline and base and arm.values(measure.key)]
        return [(arm, difference(arm.values(measure.key), base)) for arm in others]


def compare(runs: list[Run], baseline: Sequence[str] = ()) -> Comparison:
    """`baseline` holds KEY=VALUE terms that pick one arm. Without any, it is the first that finished."""
    # Bits per byte stay comparable when tokenizers differ, but a corpus without text has none.
    has_text = all(run.summary.get(BITS_PER_BYTE.key) is not None for run in runs if run.finished)
    quality = BITS_PER_BYTE if has_text else LOSS
    arms = _arms(runs, quality, ignoring=("seed", "optim.lr"))
    grids = [arm for arm in arms if len(arm.grid) > 1]
    if len(arms) == 1 and grids:  # the learning rate is all that differs, so it is the question
        arms = _arms(runs, quality, ignoring=("seed",))
    first = next((arm for arm in arms if arm.finished), None)
    return Comparison(runs, arms, _pick(arms, baseline) if baseline else first, quality, grids)


def _arms(runs: list[Run], quality: Measure, ignoring: tuple[str, ...]) -> list[Arm]:
    def settings_of(run: Run) -> dict[str, Any]:
        return {key: value for key, value in run.settings.items() if key not in ignoring}

    groups = _grouped(runs, lambda run: json.dumps(settings_of(run), sort_keys=True))
    settings = [settings_of(group[0]) for group in groups]
    arms = []
    for group, name, own in zip(groups, names(settings), settings, strict=True):
        trials = map(Trial, _grouped(group, lambda run: as_text(run.settings["optim.lr"])))
        grid = sorted(trials, key=lambda trial: trial.lr or 0)
        arms.append(Arm(_best(grid, quality).runs, name, own, grid))
    return arms


def _best(grid: list[Trial], quality: Measure) -> Trial:
    """A rate at which a seed failed ranks below the others: its mean would be that of its lucky seeds."""
    seeds = [set(values) for trial in grid if (values := trial.values(quality.key))]
    shared = set.intersection(*seeds) if seeds else set()

    def rank(trial: Trial) -> tuple[bool, bool, float]:
        values = trial.values(quality.key)
        score = statistics.fmean(values[seed] for seed in shared or values) if values else math.inf
        return not values, any(run.status == "failed" for run in trial.runs), score

    return min(grid, key=rank)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _pick(arms: list[Arm], terms: Sequence[str]) -> Arm:
    def fits(arm: Arm, term: str) -> bool:
        key, _, wanted = term.partition("=")
        return term in arm.name.split() or (key in arm.settings and _equal(arm.settings[key], wanted))

    asked = " ".join(terms)
    named = [arm for arm in arms if arm.name == asked]
    found = named or [arm for arm in arms if all(fits(arm, term) for term in asked.split())]
    if len(found) != 1:
        listed = "".join(f"\n  {arm.name}" for arm in found or arms)
        raise UserError(f"--baseline {asked} fits {len(found) or 'none'} of the arms. Choose one of:{listed}")
    if not found[0].finished:
        raise UserError(f"The baseline {found[0].name} has no finished run. Choose another.")
    return found[0]


def _equal(value: Any, typed: str) -> bool:
    try:
        return float(typed) == value or as_text(value) == typed
    except ValueError:
        return as_text(value) == typed
