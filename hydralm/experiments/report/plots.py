"""The report's plots. Each arm has one colour throughout."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator

from hydralm.experiments.report.comparison import MEMORY, MFU, SPEED, Arm, Comparison, Measure
from hydralm.experiments.report.intervals import CONFIDENCE

WIDTH_INCHES = 7.0
CURVE_POINTS = 60
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
DASHES = ("-", "--", ":", "-.")
PERCENT = FuncFormatter(lambda share, _: f"{100 * share:g}%")
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a setting is not a formula
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
}


class Image(NamedTuple):
    name: str  # of its files
    caption: str
    svg: bytes


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def write_plots(comparison: Comparison, out: Path) -> list[Image]:
    """Save each plot as PDF and SVG."""
    images = []
    with matplotlib.rc_context(STYLE):
        for name, caption, figure in _Painter(comparison).plots():
            figure.savefig(out / f"{name}.pdf")
            figure.savefig(out / f"{name}.svg")
            images.append(Image(name, caption, (out / f"{name}.svg").read_bytes()))
    return images


class _Painter:
    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.arms = comparison.finished_arms
        pens = itertools.cycle({"color": colour, "linestyle": dash} for dash in DASHES for colour in COLOURS)
        names = dict.fromkeys(arm.name for arm in (*comparison.arms, *comparison.grids))
        self.pens: dict[str, dict[str, Any]] = dict(zip(names, pens, strict=False))

    def plots(self) -> Iterator[Plot]:
        comparison = self.comparison
        if not self.arms:
            return
        yield Plot("quality", "Each seed's final score, and their mean.", self.dots([comparison.quality]))
        if comparison.differences(comparison.quality):
            caption = (
                f"Differences from the baseline, with {CONFIDENCE:.0%} intervals. Left of zero is better."
            )
            yield Plot("differences", caption, self.differences())
        if comparison.accuracies:
            caption = "Accuracy by length: the mean, and the range over seeds. Training's length is dotted."
            yield Plot("accuracy", caption, self.accuracy())
        caption = "Smoothed training loss, with its range over seeds. Dots are validation loss."
        yield Plot("loss_by_tokens", caption, self.loss(by_time=False))
        caption = "The same against time, at the pace of each arm's median step. Compiling is left out."
        yield Plot("loss_by_time", caption, self.loss(by_time=True))
        measured = [m for m in (SPEED, MFU, MEMORY) if any(arm.values(m.key) for arm in self.arms)]
        yield Plot(
            "speed", "Speed and memory: each seed, and their mean.", self.dots(measured, from_zero=True)
        )
        if any(arm.finished for arm in comparison.grids):
            caption = "The mean score at each learning rate. The best is ringed."
            yield Plot("learning_rates", caption, self.learning_rates())

    def dots(self, measures: Sequence[Measure], from_zero: bool = False) -> Figure:
        arms = self.comparison.arms
        figure, panels = _rows(arms, len(measures))
        for axes, measure in zip(panels, measures, strict=True):
            for row, arm in enumerate(arms):
                values, colour = list(arm.values(measure.key).values()), self.pens[arm.name]["color"]
                if values:
                    axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.5, clip_on=False)
                    axes.plot(np.mean(values), row, "|", color=colour, markersize=16, markeredgewidth=2)
                elif not arm.finished:
                    axes.text(0.02, row, arm.status, transform=axes.get_yaxis_transform(), va="center")
            axes.set_xlabel(measure.label)
            if from_zero:
                axes.set_xlim(0, 1.08 * axes.dataLim.x1)
                axes.xaxis.set_major_formatter(PERCENT if measure is MFU else EngFormatter(sep=""))
        return figure

    def differences(self) -> Figure:
        quality = self.comparison.quality
        gaps = self.comparison.differences(quality)
        figure, (axes,) = _rows([arm for arm, _ in gaps], 1)
        for row, (arm, gap) in enumerate(gaps):
            axes.errorbar(
                gap.mean, row, xerr=gap.margin, fmt="o", capsize=4, color=self.pens[arm.name]["color"]
            )
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel(f"{quality.label}, minus the baseline's")
        return figure

    def loss(self, by_time: bool) -> Figure:
        figure, axes = _chart(self.arms)
        ceiling = 0.0
        for arm in self.arms:
            loss, validation = _by_seed(arm, "loss"), _by_seed(arm, "val_loss").mean(0)
            x = seconds_by_step(arm) if by_time else _by_seed(arm, "tokens").mean(0)
            smooth = _binned(loss)
            self._band(axes, arm, _binned(x), smooth)
            axes.plot(x, validation, "o", color=self.pens[arm.name]["color"], markersize=4)
            # The first tenth falls so steeply that it would squash the rest.
            later = np.append(smooth[:, smooth.shape[1] // 10 :], validation)
            ceiling = max(ceiling, np.nanmax(later))
        floor = axes.dataLim.y0
        margin = 0.05 * (ceiling - floor) or 0.05
        axes.set(xlabel="seconds" if by_time else "tokens", ylabel="loss, nats")
        axes.set(xlim=(0, None), ylim=(floor - margin, ceiling + margin))
        if not by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return _with_legend(figure)

    def accuracy(self) -> Figure:
        figure, axes = _chart(self.arms)
        measures = self.comparison.accuracies
        for arm in self.arms:
            scores = {n: list(values.values()) for n, m in measures.items() if (values := arm.values(m.key))}
            if scores:
                self._band(axes, arm, np.array(list(scores)), np.array(list(scores.values())).T, marker="o")
                axes.axvline(arm.finished[0].resolved["train.seq_len"], color="grey", linestyle=":")
        _log_ticks(axes, list(measures))
        axes.set(xlabel="sequence length", ylabel="accuracy", ylim=(0, 1.03))
        axes.yaxis.set_major_formatter(PERCENT)
        return _with_legend(figure)

    def learning_rates(self) -> Figure:
        arms, key = [arm for arm in self.comparison.grids if arm.finished], self.comparison.quality.key
        figure, axes = _chart(arms)
        for arm in arms:
            rates, means = np.array([(trial.lr, trial.mean(key)) for trial in arm.grid], float).T
            axes.plot(rates, means, marker="o", label=_wrapped(arm.name, 90), **self.pens[arm.name])
            best = np.array([arm.lr, arm.mean(key)])
            axes.plot(*best, "o", markersize=12, fillstyle="none", color=self.pens[arm.name]["color"])
        _log_ticks(axes, sorted({t.lr for arm in arms for t in arm.grid if t.lr and t.finished}))
        axes.set(xlabel="learning rate", ylabel=self.comparison.quality.label)
        return _with_legend(figure)

    def _band(self, axes: Axes, arm: Arm, x: np.ndarray, seeds: np.ndarray, marker: str = "") -> None:
        pen = self.pens[arm.name]
        axes.plot(x, seeds.mean(0), label=_wrapped(arm.name, 90), marker=marker, linewidth=1.4, **pen)
        axes.fill_between(x, seeds.min(0), seeds.max(0), color=pen["color"], alpha=0.15, linewidth=0)


def _chart(arms: Sequence[Arm]) -> tuple[Figure, Axes]:
    legend_lines = sum(_wrapped(arm.name, 90).count("\n") + 1 for arm in arms)
    figure = Figure((WIDTH_INCHES, 3.4 + 0.2 * legend_lines))
    return figure, figure.subplots()


def _with_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside lower center")
    return figure


def _rows(arms: Sequence[Arm], panels: int) -> tuple[Figure, list[Axes]]:
    """Panels side by side, with a row for each arm."""
    labels = [_wrapped(arm.name, 34) for arm in arms]
    lines = max(label.count("\n") + 1 for label in labels)
    figure = Figure((WIDTH_INCHES, 0.7 + len(arms) * (0.25 + 0.15 * lines)))
    row = list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])
    row[0].set_yticks(range(len(arms)), labels)
    row[0].set_ylim(len(arms) - 0.5, -0.5)
    for axes in row:
        axes.xaxis.set_major_locator(MaxNLocator(max(3, 6 // panels)))
    return figure, row


def _log_ticks(axes: Axes, ticks: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(name, width, break_on_hyphens=False)


def seconds_by_step(arm: Arm) -> np.ndarray:
    """Not the steps' sum, which would charge an arm for being the one that found the caches cold."""
    times = _by_seed(arm, "step_time")
    return np.median(times, axis=1).mean() * np.arange(1, times.shape[1] + 1)


def _by_seed(arm: Arm, curve: str) -> np.ndarray:
    """[seeds, steps], as far as the shortest run goes."""
    steps = min(len(run.curves[curve]) for run in arm.finished)
    return np.stack([run.curves[curve][:steps] for run in arm.finished])


def _binned(values: np.ndarray) -> np.ndarray:
    """Means of neighbouring steps, which leave out those that were skipped."""
    bins = np.array_split(np.ma.masked_invalid(values), min(CURVE_POINTS, values.shape[-1]), axis=-1)
    return np.ma.stack([part.mean(-1) for part in bins], axis=-1).filled(np.nan)
