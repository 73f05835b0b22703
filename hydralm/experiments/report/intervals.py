"""Confidence intervals for the difference between two arms, from a few seeds of each."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95


class Variance(NamedTuple):
    value: float
    freedom: int  # the degrees of freedom that it was estimated with


class Difference(NamedTuple):
    mean: float
    margin: float | None  # half the interval; None when there are too few seeds for one
    seeds: str
    method: str

    @property
    def within_noise(self) -> bool:
        return self.margin is not None and abs(self.mean) <= self.margin


def difference(arm: Mapping[int, float], baseline: Mapping[int, float]) -> Difference:
    """Both map seeds to values. Runs with one seed see the same data in the same order, so they pair."""
    gaps = [arm[seed] - baseline[seed] for seed in arm.keys() & baseline.keys()]
    if len(gaps) > 1:
        paired = Variance(statistics.variance(gaps) / len(gaps), len(gaps) - 1)
        return Difference(statistics.fmean(gaps), margin(paired), str(len(gaps)), "paired t")

    mean = statistics.fmean(arm.values()) - statistics.fmean(baseline.values())
    seeds = str(len(arm)) if len(arm) == len(baseline) else f"{len(arm)} and {len(baseline)}"
    if min(len(arm), len(baseline)) < 2:
        return Difference(mean, None, seeds, "none")
    sides = [Variance(statistics.variance(s.values()) / len(s), len(s) - 1) for s in (arm, baseline)]
    return Difference(mean, margin(*sides), seeds, "Welch's t")


def margin(*parts: Variance) -> float:
    """Half the interval of a sum of independent estimates, by the Welch-Satterthwaite equation."""
    variance = sum(part.value for part in parts)
    if not variance:
        return 0.0
    freedom = 1 / sum((part.value / variance) ** 2 / part.freedom for part in parts)
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
