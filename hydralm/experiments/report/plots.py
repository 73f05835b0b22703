"""The report's plots. Each arm has one colour throughout."""

import io
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from hydralm.experiments.report.comparison import MEMORY, MFU, SPEED, Arm, Comparison, Measure
from hydralm.experiments.report.curves import Axis, curve, seconds, tokens
from hydralm.experiments.report.intervals import CONFIDENCE
from hydralm.experiments.report.scaling import FLOPS, REACH, Series, frontier, ladder

WIDTH_INCHES = 7.0
# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
DASHES = ("-", "--", ":", "-.")
PLAIN = FuncFormatter(lambda value, _: f"{value:g}")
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
    pdf: bytes


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def draw_plots(comparison: Comparison, log_axes: str = "") -> list[Image]:
    """`log_axes` names the axes of the curves that are logarithmic: x, y or xy."""
    with matplotlib.rc_context(STYLE):
        return [
            Image(name, caption, _saved(figure, "svg"), _saved(figure, "pdf"))
            for name, caption, figure in _Painter(comparison, log_axes).plots()
        ]


def _saved(figure: Figure, format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=format)
    return file.getvalue()


class _Painter:
    def __init__(self, comparison: Comparison, log_axes: str) -> None:
        self.comparison = comparison
        self.log_axes = log_axes
        self.arms = comparison.finished_arms
        self.pens = _pens([arm.name for arm in (*comparison.arms, *comparison.grids)])

    def plots(self) -> Iterator[Plot]:
        comparison = self.comparison
        if not self.arms:
            return
        for unit, families in ladder(comparison).items():
            caption = (
                f"The final score against {unit}, with each family's fit and its {CONFIDENCE:.0%} interval. "
                "Dashes are extrapolated, and hollow points are not fitted."
            )
            name = "scaling_by_flops" if unit == FLOPS else "scaling_by_time"
            if any(series.points for series in families):
                yield Plot(name, caption, self.scaling(families))
        yield Plot("quality", "Each seed's final score, and their mean.", self.dots([comparison.quality]))
        if comparison.differences(comparison.quality):
            caption = (
                f"Differences from the baseline, with {CONFIDENCE:.0%} intervals. Left of zero is better."
            )
            yield Plot("differences", caption, self.differences())
        if comparison.accuracies:
            caption = "Accuracy by length: the mean, and the range over seeds. Training's length is dotted."
            yield Plot("accuracy", caption, self.accuracy())
        time = "as measured" if comparison.timed else "at the pace of each run's median step"
        for name, subject, smooth in (
            ("validation", "The validation score", False),
            ("loss", "Smoothed training loss", True),
        ):
            caption = f"{subject}: the mean, and the range over seeds."
            yield Plot(f"{name}_by_tokens", caption, self.curves(tokens, training=smooth))
            caption = f"{subject} against the time in training steps, {time}. Compiling is left out."
            yield Plot(f"{name}_by_time", caption, self.curves(seconds, training=smooth))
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

    def curves(self, axis: Axis, training: bool) -> Figure:
        figure, axes = _chart([arm.name for arm in self.arms])
        quality, ceilings = self.comparison.quality, []
        for arm in self.arms:
            if line := curve(arm, "loss" if training else quality.key, axis, smooth=training):
                self._band(axes, arm, *line, marker="" if training or len(line.x) > 20 else "o")
                ceilings.append(line.seeds[:, len(line.x) // 10 :].max())
        x_label = "tokens" if axis is tokens else f"{self.comparison.time_unit} of training steps"
        axes.set(xlabel=x_label, ylabel="training loss, nats" if training else quality.label)
        if not ceilings:  # every metrics.jsonl is lost
            return figure
        if "y" in self.log_axes:
            _log_y(axes)
        elif training:  # the first tenth falls so steeply that it would squash the rest
            margin = 0.05 * (max(ceilings) - axes.dataLim.y0) or 0.05
            axes.set_ylim(axes.dataLim.y0 - margin, max(ceilings) + margin)
        if "x" in self.log_axes:
            _log_x(axes)
        else:
            axes.set_xlim(0, None)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis is tokens else PLAIN)
        return _with_legend(figure)

    def scaling(self, families: Sequence[Series]) -> Figure:
        pens = _pens([arm.family for arm in self.arms])
        figure, axes = _chart(list(pens))
        for series in (series for series in families if series.points):
            colour, law = pens[series.family]["color"], series.law
            costs, scores, _ = zip(*series.points, strict=True)
            axes.plot(
                costs, scores, "o", color=colour, fillstyle="none", label=None if law else series.family
            )
            if law is None:
                continue
            costs, scores, _ = zip(*frontier(series.points), strict=True)
            axes.plot(costs, scores, "o", color=colour, label=_wrapped(series.family, 90))
            least, most = law.costs
            for x, dash in ((np.geomspace(least, most), "-"), (np.geomspace(most, REACH * most), "--")):
                fit, low, high = np.array([law.loss_at(cost) for cost in x], float).T
                axes.plot(x, fit, color=colour, linestyle=dash, linewidth=1.2)
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        _log_x(axes)
        _log_y(axes)
        # The lines set the range, since the interval of a short ladder can be of any width.
        heights = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
        axes.set_ylim(heights.min() / 1.03, heights.max() * 1.03)
        axes.set(xlabel=f"{families[0].unit} of training steps", ylabel=self.comparison.quality.label)
        return _with_legend(figure)

    def accuracy(self) -> Figure:
        figure, axes = _chart([arm.name for arm in self.arms])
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
        figure, axes = _chart([arm.name for arm in arms])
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
        axes.plot(
            x,
            seeds.mean(0),
            label=_wrapped(arm.name, 90),
            marker=marker,
            markersize=3.5,
            linewidth=1.4,
            **pen,
        )
        axes.fill_between(x, seeds.min(0), seeds.max(0), color=pen["color"], alpha=0.15, linewidth=0)


def _pens(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    pens = itertools.cycle({"color": colour, "linestyle": dash} for dash in DASHES for colour in COLOURS)
    return dict(zip(dict.fromkeys(names), pens, strict=False))


def _chart(names: Sequence[str]) -> tuple[Figure, Axes]:
    legend_lines = sum(_wrapped(name, 90).count("\n") + 1 for name in names)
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


def _log_x(axes: Axes) -> None:
    """Matplotlib's own labels are formulas, which `STYLE` turns off."""
    axes.set_xscale("log")
    narrow = axes.dataLim.x1 < 100 * axes.dataLim.x0
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
    axes.xaxis.set_major_formatter(PLAIN)
    axes.xaxis.set_minor_formatter(NullFormatter())


def _log_y(axes: Axes) -> None:
    """Losses seldom span a power of ten, so the ticks are mostly at round numbers."""
    axes.set_yscale("log")
    heights = np.concatenate([np.asarray(line.get_ydata()) for line in axes.lines])
    narrow = heights.max() < 10 * heights.min()
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5]) if narrow else LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(PLAIN)
    axes.yaxis.set_minor_locator(NullLocator())


def _log_ticks(axes: Axes, ticks: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(PLAIN)
    axes.xaxis.set_minor_locator(NullLocator())


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(name, width, break_on_hyphens=False)
