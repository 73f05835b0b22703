"""Scaling laws: each family of a ladder, fitted against FLOPs and against time."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hydralm.experiments.report.comparison import Arm, Comparison
from hydralm.experiments.report.power_law import POINTS_FOR_FLOOR, Estimate, PowerLaw
from hydralm.experiments.report.runs import Run

FLOPS = "FLOPs"
# Two points fit any power law, and leave nothing to tell its error by.
FEWEST_POINTS = 3
# Savings are also given this far beyond the baseline's largest cost.
REACH = 10


class Point(NamedTuple):
    cost: float
    score: float
    arm: Arm


class Prediction(NamedTuple):
    point: Point
    estimate: Estimate
    reach: float  # its cost, over the largest that the prediction was fitted to


class Saving(NamedTuple):
    cost: float  # the baseline's
    score: float  # that the baseline's fit reaches with it
    factor: Estimate | None  # the baseline's cost over the family's; None if the family's fit stays above
    extrapolated: list[str]  # the families whose fit is read outside the costs that it was fitted to


@dataclass
class Series:
    """One family's points, against one kind of cost."""

    family: str
    unit: str
    points: list[Point]  # by rising cost

    @cached_property
    def law(self) -> PowerLaw | None:
        return self._fit(self.points) if len(frontier(self.points)) >= FEWEST_POINTS else None

    def predict_largest(self) -> Prediction | None:
        """From a fit that has not seen it."""
        *others, largest = self.points
        if self.law is None or len(frontier(others)) < 2:
            return None
        law = self._fit(others)
        estimate = law.loss_at(largest.cost, of_a_new_point=True)
        return Prediction(largest, estimate, largest.cost / law.costs[1])

    def savings_over(self, baseline: "Series") -> Iterator[Saving]:
        """At the two ends and the middle of the baseline's range, and beyond it."""
        if self.law is None or baseline.law is None:
            return
        least, most = baseline.law.costs
        for cost in (least, (least * most) ** 0.5, most, REACH * most):
            score = baseline.law.loss_at(cost).value
            own = self.law.cost_of(score)
            covered = {baseline.family: baseline.law.covers(cost), self.family: own and self.law.covers(own)}
            outside = [family for family, inside in covered.items() if not inside]
            yield Saving(cost, score, self.law.saving_over(baseline.law, score), outside)

    def _fit(self, points: Sequence[Point]) -> PowerLaw:
        """The form goes by the whole ladder, so that predicting its largest point tests the law as shown."""
        costs, scores, _ = zip(*frontier(points), strict=True)
        return PowerLaw.fit(costs, scores, floor=len(frontier(self.points)) >= POINTS_FOR_FLOOR)


def frontier(points: Sequence[Point]) -> list[Point]:
    """Those that beat every cheaper point. The others spent their compute on a worse size or length."""
    best: list[Point] = []
    for point in points:
        if not best or (point.score < best[-1].score and point.cost > best[-1].cost):
            best.append(point)
    return best


def ladder(comparison: Comparison) -> dict[str, list[Series]]:
    """By the unit of cost, with the baseline's family first. It is empty unless the arms form a ladder."""
    if not comparison.is_ladder:
        return {}
    assert comparison.baseline is not None
    arms = comparison.finished_arms
    families = dict.fromkeys(arm.family for arm in (comparison.baseline, *arms))
    by_unit = {}
    for unit in (FLOPS, comparison.time_unit):
        points = [
            Point(statistics.fmean(costs), score, arm)
            for arm in arms
            if (costs := [cost for run in arm.finished if (cost := _cost(run, unit))])
            and (score := arm.mean(comparison.quality.key))
        ]
        points.sort(key=lambda point: (point.cost, point.score))
        series = [Series(name, unit, [p for p in points if p.arm.family == name]) for name in families]
        by_unit[unit] = series
    return by_unit


def _cost(run: Run, unit: str) -> float | None:
    if unit == FLOPS:
        return run.summary.get("flops_per_token", 0) * run.summary["tokens"]
    steps = run.curves["step"]
    # The log's last lines may be lost.
    return run.device_seconds[-1] * run.summary["step"] / steps[-1] if len(steps) else None
