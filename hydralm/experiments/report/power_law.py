"""Fitting loss = floor + scale × cost^-exponent, with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from hydralm.experiments.report.intervals import Variance, margin

# Fewer points cannot tell a floor from a smaller exponent, so their floor is fixed at zero.
POINTS_FOR_FLOOR = 6


class Estimate(NamedTuple):
    value: float
    low: float | None  # None when the fit has no degree of freedom left
    high: float | None


@dataclass(frozen=True)
class PowerLaw:
    """Least squares in log loss. Intervals are Student's t on the residuals, by the delta method."""

    costs: tuple[float, float]  # the least and the most that it was fitted to
    parameters: np.ndarray  # the log of the reducible loss at the least cost, the exponent, and any floor
    covariance: np.ndarray
    residual: Variance  # of one point's log loss

    @classmethod
    def fit(cls, costs: Sequence[float], losses: Sequence[float], floor: bool) -> "PowerLaw":
        x, y = np.log(np.divide(costs, min(costs))), np.log(losses)
        slope, intercept = np.polyfit(x, y, 1)
        parameters = np.array([intercept, -slope])
        if floor:
            parameters = least_squares(
                lambda guess: _log_loss(guess, x) - y,
                [intercept, max(-slope, 0), 0.1 * min(losses)],
                lambda guess: _gradient(guess, x),
                bounds=([-np.inf, 0, 0], [np.inf, np.inf, min(losses)]),
                x_scale="jac",
                gtol=1e-14,
            ).x
        freedom = len(x) - len(parameters)
        variance = float(np.sum((_log_loss(parameters, x) - y) ** 2)) / max(freedom, 1)
        inverse = np.linalg.pinv(_gradient(parameters, x))
        span = min(costs), max(costs)
        return cls(span, parameters, variance * inverse @ inverse.T, Variance(variance, freedom))

    @property
    def has_floor(self) -> bool:
        return len(self.parameters) == 3

    @property
    def floor(self) -> float:
        return float(self.parameters[2]) if self.has_floor else 0.0

    @property
    def scale(self) -> float:
        return _exp(self.parameters[0] + self.parameters[1] * math.log(self.costs[0]))

    @property
    def exponent(self) -> Estimate:
        return _estimate(float(self.parameters[1]), self.residual._replace(value=self.covariance[1, 1]))

    def loss_at(self, cost: float, of_a_new_point: bool = False) -> Estimate:
        """The interval is the curve's own, or the wider one in which a new measurement should fall."""
        variance = self._variance_at(cost) + (self.residual.value if of_a_new_point else 0)
        log_loss = float(_log_loss(self.parameters, np.log([cost / self.costs[0]]))[0])
        return _from_log(_estimate(log_loss, self.residual._replace(value=variance)))

    def cost_of(self, loss: float) -> float | None:
        """None if the curve never gets that low."""
        if loss <= self.floor or self.parameters[1] <= 0:
            return None
        log_ratio = (self.parameters[0] - math.log(loss - self.floor)) / self.parameters[1]
        cost = self.costs[0] * _exp(log_ratio)
        return cost if 0 < cost < math.inf else None

    def covers(self, cost: float) -> bool:
        return self.costs[0] * (1 - 1e-6) <= cost <= self.costs[1] * (1 + 1e-6)

    def saving_over(self, other: "PowerLaw", loss: float) -> Estimate | None:
        """How many times this one's cost `other` needs to reach `loss`. None if either never does."""
        log_costs, variances = [], []
        for law in (self, other):
            if (cost := law.cost_of(loss)) is None:
                return None
            slope = law.parameters[1] * (1 - law.floor / loss)  # of log loss against log cost
            log_costs.append(math.log(cost))
            variances.append(law.residual._replace(value=law._variance_at(cost) / slope**2))
        return _from_log(_estimate(log_costs[1] - log_costs[0], *variances))

    def _variance_at(self, cost: float) -> float:
        (gradient,) = _gradient(self.parameters, np.log([cost / self.costs[0]]))
        return max(0.0, float(gradient @ self.covariance @ gradient))


def _log_loss(parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
    intercept, exponent, *floor = parameters
    return np.log(sum(floor) + np.exp(intercept - exponent * x))


def _gradient(parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
    """[points, parameters], of the log loss."""
    intercept, exponent, *floor = parameters
    reducible = np.exp(intercept - exponent * x)
    columns = [reducible, -x * reducible, np.ones_like(x)][: len(parameters)]
    return (np.stack(columns) / (sum(floor) + reducible)).T


def _estimate(value: float, *variances: Variance) -> Estimate:
    if not all(variance.freedom for variance in variances):
        return Estimate(value, None, None)
    half = margin(*variances)
    return Estimate(value, value - half, value + half)


def _from_log(estimate: Estimate) -> Estimate:
    low, high = (None if end is None else _exp(end) for end in estimate[1:])
    return Estimate(_exp(estimate.value), low, high)


def _exp(value: float) -> float:
    """An interval from a poor fit can be wider than a float."""
    with np.errstate(over="ignore"):
        return float(np.exp(value))
