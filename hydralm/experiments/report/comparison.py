"""Runs grouped into arms, each arm at its best learning rate, and the arm that is the baseline."""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from hydralm.common.console import printable
from hydralm.common.errors import UserError
from hydralm.config.schema import LENGTHS
from hydralm.data.validation import SOURCE_PREFIX
from hydralm.experiments.report.intervals import Difference, difference
from hydralm.experiments.report.naming import Label, as_text, labels, numbered
from hydralm.experiments.report.runs import Run

Key = TypeVar("Key", bound=Hashable)

# A family is the arms that differ only in these.
LADDER_KEYS = ("model.depth", *(f"train.{unit}" for unit in LENGTHS))
# The presets with one dial put it in their name, as in hydra_d6.
DEPTH_SUFFIX = re.compile(r"_d\d+$")


class Measure(NamedTuple):
    key: str  # in a run's summary
    label: str
    format: str
    higher_is_better: bool = False

    @property
    def named_set(self) -> str | None:
        kind, _, name = self.key.partition("/")
        return name if kind.startswith("val_") and name and not name.startswith(SOURCE_PREFIX) else None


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

    def count(self, *statuses: str) -> int:
        return sum(run.status in statuses for run in self.runs)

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
    family: str
    label: Label  # what the user varied, which is its name unless it was given one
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
    def finished_runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.finished]

    @property
    def timed(self) -> bool:
        """Whether the budgets are in seconds, so that the arms are meant to see unequal tokens."""
        return bool(self.finished_runs) and all(run.time_budget for run in self.finished_runs)

    @property
    def time_unit(self) -> str:
        on_cpu = any(run.summary["device"].startswith("CPU") for run in self.finished_runs)
        return "seconds" if on_cpu else "GPU seconds"

    @property
    def is_ladder(self) -> bool:
        """Whether some family was trained at several depths, or at several budgets per parameter."""
        arms = self.finished_arms
        rungs = {
            (
                arm.family,
                *(as_text(arm.settings[key]) for key in ("model.depth", "train.tokens_per_parameter")),
            )
            for arm in arms
        }
        return len(rungs) > len({arm.family for arm in arms})

    @property
    def accuracies(self) -> dict[int, Measure]:
        """On a synthetic task, by rising length."""
        keys = {key for run in self.runs for key in run.summary if key.startswith("accuracy.")}
        lengths = sorted(int(key.removeprefix("accuracy.")) for key in keys)
        return {n: Measure(f"accuracy.{n}", f"accuracy at {n}", ".1%", True) for n in lengths}

    @property
    def validation_sets(self) -> list[Measure]:
        """The named sets, and then the sources of blends, each in the measure of `quality`."""
        names = sorted(self._names(f"{self.quality.key}/"), key=lambda name: name.startswith(SOURCE_PREFIX))
        key, label, format, _ = self.quality
        return [Measure(f"{key}/{name}", f"{label} on {name}", format) for name in names]

    @property
    def benchmarks(self) -> list[Measure]:
        return [Measure(f"tasks/{name}", name, ",.4f") for name in self._names("tasks/")]

    def _names(self, prefix: str) -> list[str]:
        keys = (key for run in self.finished_runs for key in run.summary if key.startswith(prefix))
        return [key.removeprefix(prefix) for key in dict.fromkeys(keys)]

    def differences(self, measure: Measure) -> list[tuple[Arm, Difference]]:
        base = self.baseline.values(measure.key) if self.baseline else {}
        others = [arm for arm in self.arms if arm is not self.baseline and base and arm.values(measure.key)]
        return [(arm, difference(arm.values(measure.key), base)) for arm in others]


def compare(
    runs: list[Run], baseline: Sequence[str] = (), names: Sequence[tuple[str, str]] = ()
) -> Comparison:
    """`baseline` holds a name, or KEY=VALUE terms that pick one arm. By default it is the first to finish."""
    # Bits per byte stay comparable when tokenizers differ, but a corpus without text has none.
    has_text = all(run.summary.get(BITS_PER_BYTE.key) is not None for run in runs if run.finished)
    quality = BITS_PER_BYTE if has_text else LOSS
    readable = [run for run in runs if run.settings]
    arms = _arms(readable, quality, ignoring=("seed", "optim.lr"))
    grids = [arm for arm in arms if len(arm.grid) > 1]
    if len(arms) == 1 and grids:  # the learning rate is all that differs, so it is the question
        arms = _arms(readable, quality, ignoring=("seed",))
    _give_names(arms, names)
    first = next((arm for arm in arms if arm.finished), None)
    return Comparison(runs, arms, _pick(arms, baseline) if baseline else first, quality, grids)


def _arms(runs: list[Run], quality: Measure, ignoring: tuple[str, ...]) -> list[Arm]:
    def settings_of(run: Run) -> dict[str, Any]:
        return {key: value for key, value in run.settings.items() if key not in ignoring}

    groups = _grouped(runs, lambda run: json.dumps(settings_of(run), sort_keys=True, default=str))
    examples = [max(group, key=lambda run: (bool(run.resolved), len(run.swept))) for group in groups]
    found = labels(examples, ignoring)
    names = numbered([_words(label) for label in found])
    arms = []
    for group, run, label, name in zip(groups, examples, found, names, strict=True):
        trials = map(Trial, _grouped(group, lambda run: as_text(run.settings["optim.lr"])))
        grid = sorted(trials, key=lambda trial: trial.lr or 0)
        own = settings_of(run)
        arms.append(Arm(_best(grid, quality).runs, name, _family(label, own), label, own, grid))
    return arms


def _words(label: Label) -> str:
    return printable(" ".join(label.values()), keep="")


def _family(label: Label, settings: dict[str, Any]) -> str:
    shared = {key: words for key, words in label.items() if key not in LADDER_KEYS}
    shared = shared or {"model.name": f"model.name={settings['model.name']}"}
    if "model.name" in shared:
        shared["model.name"] = DEPTH_SUFFIX.sub("", shared["model.name"])
    return _words(shared)


def _give_names(arms: list[Arm], names: Sequence[tuple[str, str]]) -> None:
    """Terms that fit one arm name it. Where they fit several, the name replaces them in each label."""
    partly, wholly = [dict(arm.label) for arm in arms], {}
    for terms, name in names:
        places = [place for place, arm in enumerate(arms) if _fits(arm, terms)]
        if not places or not name.strip():
            problem = "needs a name" if places else f"fits none of the arms. They are:{_listed(arms)}"
            raise UserError(f"--name {terms} {problem}")
        keys = [term.partition("=")[0] for term in terms.split()]
        for place in places:
            if len(places) == 1:
                wholly[place] = printable(name, keep="")
            else:
                first = next((key for key in keys if key in partly[place]), terms)
                rest = {key: words for key, words in partly[place].items() if key == first or key not in keys}
                partly[place] = rest | {first: name}
    for place, (arm, label) in enumerate(zip(arms, partly, strict=True)):
        if label != arm.label:
            arm.name, arm.family = _words(label), _family(label, arm.settings)
        arm.name = wholly.get(place, arm.name)
    for name, count in Counter(arm.name for arm in arms).items():
        if count > 1:
            raise UserError(f"--name gives {count} arms the name {name}. Give each its own.")


def _best(grid: list[Trial], quality: Measure) -> Trial:
    """A rate at which a seed failed or diverged ranks last: its mean would be that of its lucky seeds."""
    seeds = [set(values) for trial in grid if (values := trial.values(quality.key))]
    shared = set.intersection(*seeds) if seeds else set()

    def rank(trial: Trial) -> tuple[bool, bool, float]:
        values = trial.values(quality.key)
        score = statistics.fmean(values[seed] for seed in shared or values) if values else math.inf
        return not values, trial.count("failed", "diverged") > 0, score

    return min(grid, key=rank)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _fits(arm: Arm, terms: str) -> bool:
    def fits(term: str) -> bool:
        key, _, wanted = term.partition("=")
        if key in arm.settings:
            return _equal(arm.settings[key], wanted)
        return term in arm.label.values() or any(run.swept.get(key) == wanted for run in arm.runs)

    return terms in (arm.name, " ".join(arm.label.values())) or all(map(fits, terms.split() or [""]))


def _listed(arms: list[Arm]) -> str:
    return "".join(f"\n  {arm.name}" for arm in arms)


def _pick(arms: list[Arm], terms: Sequence[str]) -> Arm:
    asked = " ".join(terms)
    found = [arm for arm in arms if arm.name == asked] or [arm for arm in arms if _fits(arm, asked)]
    if len(found) != 1:
        problem = f"fits {len(found) or 'none'} of the arms"
        raise UserError(f"--baseline {asked} {problem}. Choose one of:{_listed(found or arms)}")
    if not found[0].finished:
        raise UserError(f"The baseline {found[0].name} has no finished run. Choose another.")
    return found[0]


def _equal(value: Any, typed: str) -> bool:
    try:
        return float(typed) == value or as_text(value) == typed
    except ValueError:
        return as_text(value) == typed
