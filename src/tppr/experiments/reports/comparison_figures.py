"""The figures of a comparison. A name keeps its colour and marker throughout."""

import math
import textwrap
from collections.abc import Callable
from itertools import accumulate, cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from tppr.core.progress import clock
from tppr.core.text import in_words
from tppr.experiments.reports.comparison import Comparison, Row, Spread
from tppr.experiments.reports.drawing import FULL, HALF, canvas, label
from tppr.experiments.reports.ranking import accuracy_of

MOST_NAMES, MOST_SPLITS = 26, 12
"""More would not be readable. The tables have no such limits."""

_COLOURS = [
    *("#1f5fa8", "#d1600f", "#1a8a55", "#c2255c", "#7048b8", "#8c5a2b", "#12a4c4"),
    *("#d9a400", "#30343b", "#e87fb8", "#7fb01e", "#8a94a3", "#e03131"),
]
_MARKERS = "osD^vPXp<>*"
_LONGEST_NAME = 60
# Where a logarithmic axis may have ticks.
_SIZES = [step * 10.0**power for power in range(24) for step in (1, 2, 5)]
_ON_A_CLOCK = [unit * step for unit in (1, 60, 3600) for step in (1, 2, 5, 10, 20, 30)]
_SECONDS = [0.1, 0.3, *_ON_A_CLOCK, 3.6e5, 3.6e6]

_Panels = list[tuple[Axes, list[Row]]]


class ComparisonFigures:
    def __init__(self, comparison: Comparison) -> None:
        done = Comparison("", [row for row in comparison.rows if row.results])
        splits = done.splits if done.crossed else [""]
        self.cut = len(done.names) > MOST_NAMES or len(splits) > MOST_SPLITS
        self._names = done.names[:MOST_NAMES]
        self._labels = {row.name: row.label for row in done.rows}
        self._looks: dict[str, dict[str, Any]] = {
            name: {"color": colour, "marker": marker}
            for name, colour, marker in zip(self._names, cycle(_COLOURS), cycle(_MARKERS))
        }
        self._rows = [row for row in done.rows if row.name in self._names]
        panels = {
            split: [row for row in self._rows if not done.crossed or row.split == split]
            for split in splits[:MOST_SPLITS]
        }
        self._panels = {split: rows for split, rows in panels.items() if rows}
        self.wide = len(self._panels) > 1  # each figure then needs the whole width of a page

    def draw(self) -> dict[str, Figure]:
        if not self._panels:
            return {}
        figures = {
            "curves": self._curves(),
            "final": self._sweep() or self._final(),
            "traffic": self._against("traffic", "Traffic", _SIZES, EngFormatter("B")),
            "time": self._against("seconds", "Time", _SECONDS, _duration),
        }
        if any(row.spread("flops") for rows in self._panels.values() for row in rows):
            figures["compute"] = self._against("flops", "Compute", _SIZES, in_words)
        return figures

    def _canvas(self, height: float = 3.3, sharex: bool = False) -> tuple[Figure, _Panels]:
        count = len(self._panels)
        columns = 2 if count == 4 else min(count, 3)
        lines = math.ceil(count / columns)
        figure = Figure((FULL if self.wide else HALF, height * lines))
        every = figure.subplots(lines, columns, squeeze=False, sharex=sharex, sharey=True).flat
        for spare in every[count:]:
            spare.remove()
        for axes, split in zip(figure.axes, self._panels, strict=True):
            axes.set_title(label(split, 44))
            axes.tick_params(labelbottom=True)
        return figure, list(zip(figure.axes, self._panels.values(), strict=True))

    def _finished(self, figure: Figure, accuracy: str = "Final accuracy (%)") -> Figure:
        """Give a figure whose height is an accuracy its label, grid and legend."""
        for axes in figure.axes:
            axes.grid(axis="y")
            if (place := axes.get_subplotspec()) and place.is_first_col():
                axes.set_ylabel(accuracy)
        texts = [label(self._labels[name], _LONGEST_NAME) for name in self._names]
        width, height = figure.get_size_inches()
        columns = max(1, int(width / (0.6 + 0.075 * max(map(len, texts)))))
        handles = [Line2D([], [], **look) for look in self._looks.values()]
        figure.legend(handles, texts, loc="outside lower center", ncols=columns, columnspacing=1.2)
        figure.set_size_inches(width, height + 0.2 * math.ceil(len(texts) / columns))
        return figure

    def _curves(self) -> Figure:
        """By classes and not by tasks, so that runs with other numbers of tasks line up."""
        figure, panels = self._canvas()
        for axes, rows in panels:
            for row in rows:
                (classes, mean, deviation), look = _curve(row), self._looks[row.name]
                axes.plot(classes, mean, **look, markersize=8 if len(mean) == 1 else 4.5)
                band = mean - deviation, mean + deviation
                if len(mean) == 1:
                    axes.axhline(mean[0], color=look["color"], linestyle=":", linewidth=1)
                    axes.vlines(classes, *band, color=look["color"])
                elif deviation.any():
                    axes.fill_between(classes, *band, color=look["color"], alpha=0.15, linewidth=0)
            axes.set_xlabel("Classes so far")
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        return self._finished(figure, "Accuracy on them (%)")

    def _final(self) -> Figure:
        names = self._names
        ticks = [textwrap.fill(label(self._labels[name], _LONGEST_NAME), 34) for name in names]
        height = max(3.3, 1 + len(names) * (0.36 if "\n" in "".join(ticks) else 0.24))
        figure, panels = self._canvas(height)
        for axes, rows in panels:
            for row in rows:
                (mean, deviation), place = accuracy_of(row), names.index(row.name)
                colour = self._looks[row.name]["color"]
                bar = axes.barh(place, mean, 0.65, xerr=deviation, color=colour, ecolor="#222")
                axes.bar_label(bar, [f"{mean:.2f}"], padding=3)
            axes.set(xlabel="Final accuracy (%)", xlim=(0, 120), xticks=range(0, 101, 20))
            axes.set_yticks(range(len(names)), ticks)
            axes.set_ylim(len(names) - 0.4, -0.6)
        return figure

    def _sweep(self) -> Figure | None:
        """Lines, where the splits are three or more values of one number, such as the sites."""
        keys, _, texts = zip(*(split.partition("=") for split in self._panels), strict=True)
        if len(texts) < 3 or not all(text.replace(".", "", 1).isdecimal() for text in texts):
            return None
        values = dict(zip(self._panels, map(float, texts), strict=True))
        figure, axes = canvas(FULL, xlabel=keys[0])
        for name, look in self._looks.items():
            rows = [row for row in self._rows if row.name == name and row.split in values]
            if points := sorted((values[row.split], *accuracy_of(row)) for row in rows):
                places, means, deviations = zip(*points, strict=True)
                axes.errorbar(places, means, [deviation or 0 for deviation in deviations], **look)
        axes.set_xticks(list(values.values()), texts)
        return self._finished(figure)

    def _against(
        self, measure: str, title: str, ticks: list[float], show: Callable[[float], str]
    ) -> Figure:
        (figure, panels), costs = self._canvas(sharex=True), []
        for axes, rows in panels:
            for row in rows:
                (mean, deviation), look = accuracy_of(row), self._looks[row.name]
                if (cost := row.spread(measure)) and cost.mean > 0:
                    axes.errorbar(cost.mean, mean, deviation, **look, markersize=7)
                    costs.append(cost.mean)
                elif cost:  # a logarithmic axis has no place for zero
                    axes.axhline(mean, **look, linestyle=":", markevery=[0], clip_on=False)
            axes.set(xlabel=f"{title} (log scale)", xscale="log")
        low, high = min(costs, default=1) / 1.7, max(costs, default=1) * 1.7
        ticks = [tick for tick in ticks if costs and low <= tick <= high]
        ticks = ticks[:: max(1, math.ceil(len(ticks) / 5))]
        axes.set(xlim=(low, high), xticks=ticks, xticklabels=list(map(show, ticks)))  # all share it
        axes.minorticks_off()
        return self._finished(figure)


def _curve(row: Row) -> np.ndarray:
    """(3, tasks): classes so far, and the mean and deviation over seeds of the accuracy on them."""
    by_classes: dict[int, list[float]] = {}
    for results in row.results:
        counts = accumulate(len(task.classes) for task in results.tasks)
        for classes, task in zip(counts, results.tasks, strict=True):
            by_classes.setdefault(classes, []).append(task.accuracy)
    points = [(classes, *Spread.of(by_classes[classes])) for classes in sorted(by_classes)]
    return np.nan_to_num(np.array(points, float)).T  # one seed has no deviation


def _duration(seconds: float) -> str:
    return clock(seconds) if seconds >= 1 else f"{seconds:g} s"
