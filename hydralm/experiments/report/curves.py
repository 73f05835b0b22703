"""An arm's curves. Under a time budget its seeds differ in length, and validate at different steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hydralm.experiments.report.comparison import Arm, Comparison
from hydralm.experiments.report.runs import SCORES, Run

SMOOTHED_POINTS = 60

Axis = Callable[[Run], np.ndarray]


class Curve(NamedTuple):
    x: np.ndarray  # [points]: the mean over seeds
    seeds: np.ndarray  # [seeds, points]


def tokens(run: Run) -> np.ndarray:
    return run.curves["tokens"]


def seconds(run: Run) -> np.ndarray:
    return run.device_seconds


def curve(arm: Arm, key: str, axis: Axis, smooth: bool = False) -> Curve | None:
    """The seeds are interpolated at equal shares of their length, so the curve ends at their mean score."""
    seeds = []
    for run in arm.finished:
        points = np.stack([run.curves["step"] / run.summary["step"], axis(run), run.curves[key]])
        points = points[:, np.isfinite(points).all(0)]
        if count := points.shape[1]:
            bins = np.array_split(points, min(SMOOTHED_POINTS, count), axis=1)
            seeds.append(np.stack([part.mean(1) for part in bins], axis=1) if smooth else points)
    if not seeds:
        return None
    shares = max((share for share, _, _ in seeds), key=len)
    x = np.mean([np.interp(shares, share, x) for share, x, _ in seeds], axis=0)
    return Curve(x, np.stack([np.interp(shares, share, y) for share, _, y in seeds]))


def curve_rows(comparison: Comparison) -> Iterator[Sequence[str | float | None]]:
    """A header, and then every logged step of every run that the plots show, unsmoothed."""
    runs = [(arm, run) for arm in comparison.finished_arms for run in arm.finished]
    losses = list(dict.fromkeys(k for _, run in runs for k in run.curves if k.startswith(("loss", *SCORES))))
    yield ["arm", "seed", "step", "tokens", "device_seconds", *losses]
    for arm, run in runs:
        absent = np.full_like(tokens(run), np.nan)
        columns = [
            run.curves["step"],
            tokens(run),
            seconds(run),
            *(run.curves.get(k, absent) for k in losses),
        ]
        for step, count, *values in np.stack(columns, axis=1).tolist():
            yield [arm.name, run.seed, int(step), int(count), *(None if np.isnan(v) else v for v in values)]
