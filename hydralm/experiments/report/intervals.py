"""Confidence intervals for the difference between two arms, from a few seeds of each."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from scipy.special import stdtrit

CONFIDENCE = 0.95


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
        margin = _margin(statistics.variance(gaps) / len(gaps), len(gaps) - 1)
        return Difference(statistics.fmean(gaps), margin, str(len(gaps)), "paired t")

    mean = statistics.fmean(arm.values()) - statistics.fmean(baseline.values())
    seeds = str(len(arm)) if len(arm) == len(baseline) else f"{len(arm)} and {len(baseline)}"
    if min(len(arm), len(baseline)) < 2:
        return Difference(mean, None, seeds, "none")
    sides = [(statistics.variance(side.values()) / len(side), len(side) - 1) for side in (arm, baseline)]
    variance = sum(part for part, _ in sides)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in sides) if variance else 1
    return Difference(mean, _margin(variance, freedom), seeds, "Welch's t")


def _margin(variance_of_mean: float, freedom: float) -> float:
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance_of_mean)
