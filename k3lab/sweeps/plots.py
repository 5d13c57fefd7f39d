"""The figures of a report. An arm has one colour in all of them, and the baseline is grey."""

import itertools
import math
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, ScalarFormatter

from k3lab.callbacks.recall import GUESSING_LOSS
from k3lab.sweeps.results import Ladder, Results
from k3lab.sweeps.statistics import Estimate, mean_interval
from k3lab.sweeps.wording import label, metric_name

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_BASELINE_COLOUR = "#707070"
_DASHES = ("-", "--", ":", "-.")
_AXES = {"spent/tokens": "training tokens", "spent/flops": "training FLOPs", "spent/seconds": "seconds of training"}
_COLUMNS = 3


def comparison(results: Results, size: str) -> Figure:
    """Each arm's mean beside its paired difference, with a dot for each seed."""
    manifest, arms = results.manifest, results.arms
    figure = Figure(figsize=(10, 1.3 + 0.45 * len(arms)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    differences = results.differences(size)
    for row, arm in enumerate(arms):
        colour = _style(results, arm)["color"]
        if values := results.values(arm, size):
            _draw_interval(left, row, mean_interval(values.values()), list(values.values()), colour)
        if difference := differences.get(arm):
            _draw_interval(right, row, difference.estimate, list(difference.by_seed.values()), colour)
    right.axvline(0, color=_BASELINE_COLOUR, linewidth=1)
    left.set_yticks(range(len(arms)), [_literal(textwrap.fill(arm, 32)) for arm in arms])
    left.set_ylim(len(arms) - 0.4, -0.6)
    better = "lower" if manifest.goal == "min" else "higher"
    _finish(left, "Mean and 95% interval", f"{metric_name(manifest.metric)} ({better} is better)")
    corrected = ", corrected" if len(arms) > 2 else ""
    _finish(right, f"Paired by seed, with 95% interval{corrected}", f"difference from {manifest.baseline}")
    return figure


def curves(results: Results, size: str) -> Figure:
    """The metric against each kind of budget."""
    metric = results.manifest.metric
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, len(_AXES), sharey=True)
    for axes, (x, name) in zip(panels, _AXES.items(), strict=True):
        _draw_curves(axes, results, size, x, metric)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        _finish(axes, "", name)
    panels[0].set_ylabel(_literal(metric_name(metric)))
    _legend(figure, panels[0])
    return figure


def further_metrics(results: Results, size: str, metrics: list[str]) -> Figure:
    """Each against the step. Names that end in a number, such as a length, share a panel and are drawn against it."""
    series: dict[str, list[str]] = defaultdict(list)
    for metric in metrics:
        stem, _, last = metric.rpartition("/")
        series[stem if last.isdecimal() else metric].append(metric)
    columns = 2 if len(series) == 4 else min(_COLUMNS, len(series))
    rows = math.ceil(len(series) / columns)
    figure = Figure(figsize=(max(6, 3.7 * columns), 3 * rows + 0.5), layout="constrained")
    for index, (title, names) in enumerate(series.items(), start=1):
        axes = figure.add_subplot(rows, columns, index)
        if names == [title]:
            _draw_curves(axes, results, size, "step", title)
            _finish(axes, title, "optimizer step")
        else:
            _draw_series(axes, results, size, {int(name.rpartition("/")[2]): name for name in names})
            _finish(axes, title, "")
        if title.startswith("recall/"):
            _mark_recall(axes, results, is_loss=title.endswith("loss"))
        if "accuracy" in title:
            axes.set_ylim(-0.03, 1.03)
    _legend(figure, figure.axes[0])
    return figure


def scaling_laws(results: Results, ladder: Ladder) -> Figure:
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes, metric = figure.subplots(), results.manifest.metric
    for arm, law in ladder.laws.items():
        style, finals = _style(results, arm), [outcome.final for outcome in results.finished(arm)]
        flops = [final["spent/flops"] for final in finals]
        axes.scatter(flops, [final[metric] for final in finals], s=18, color=style["color"], alpha=0.7, linewidths=0)
        grid = np.geomspace(min(flops) / 1.2, max(flops) * 1.2, 40)
        fits = [law.loss_at(compute) for compute in grid]
        formula = f"{_literal(arm)}: ${law.coefficient:.3g}\\,C^{{{-law.exponent.value:.3f}}}$"
        axes.plot(grid, [fit.value for fit in fits], label=formula, **style)
        band = [fit.low for fit in fits], [fit.high for fit in fits]
        axes.fill_between(grid, *band, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(xscale="log", yscale="log", ylabel=_literal(metric_name(metric)))
    axes.yaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.set_major_locator(MaxNLocator(8))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.legend(frameon=False)
    _finish(axes, "Power laws with 95% bootstrap bands, and a dot for each trial", "training FLOPs, C")
    return figure


def tuning(results: Results) -> Figure:
    choices, metric = list(results.manifest.choices), results.manifest.metric
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(choices)), layout="constrained")
    axes, scores = figure.subplots(), defaultdict(list)
    for outcome in results.tuning:
        if (value := outcome.value(metric)) is not None:
            scores[outcome.trial.arm, outcome.trial.size].append((value, choices.index(outcome.trial.choice)))
    for (arm, size), points in scores.items():
        colour = _style(results, arm)["color"]
        axes.plot(*zip(*points, strict=True), "o", color=colour, alpha=0.8, label=_literal(label(arm, size)))
    axes.set_yticks(range(len(choices)), list(map(_literal, choices)))
    axes.set_ylim(len(choices) - 0.4, -0.6)
    _finish(axes, "Tuning", metric_name(metric))
    _legend(figure, axes)
    return figure


def _draw_interval(axes: Axes, row: int, estimate: Estimate, seeds: list[float], colour: str) -> None:
    if estimate.is_bounded:
        axes.plot([estimate.low, estimate.high], [row, row], color=colour, linewidth=2, solid_capstyle="butt")
    axes.plot(estimate.value, row, "D", color=colour, markersize=6)
    axes.scatter(seeds, [row + 0.25] * len(seeds), s=12, color=colour, alpha=0.6, linewidths=0)


def _draw_curves(axes: Axes, results: Results, size: str, x: str, y: str) -> None:
    """The mean over seeds at each step, in a band from the lowest seed to the highest."""
    for arm in results.arms:
        by_step = defaultdict(list)
        for outcome in results.finished(arm, size):
            for row in outcome.rows:
                if x in row and y in row:
                    by_step[row["step"]].append((row[x], row[y]))
        points = [np.array(by_step[step]) for step in sorted(by_step)]
        _draw_band(axes, results, arm, [seeds[:, 0].mean() for seeds in points], [seeds[:, 1] for seeds in points])


def _draw_series(axes: Axes, results: Results, size: str, metrics: dict[int, str]) -> None:
    for arm in results.arms:
        values = {x: list(results.values(arm, size, metrics[x]).values()) for x in sorted(metrics)}
        values = {x: seeds for x, seeds in values.items() if seeds}
        _draw_band(axes, results, arm, list(values), [np.array(seeds) for seeds in values.values()])
    if min(metrics) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(list(metrics), list(map(str, metrics)))


def _mark_recall(axes: Axes, results: Results, *, is_loss: bool) -> None:
    for length in {outcome.trial.seq_len for outcome in results.finished()}:
        axes.axvline(length, color="black", linewidth=0.8, linestyle=":")
    axes.set_xlabel("tokens (dotted: the training length)")
    if is_loss:
        axes.axhline(GUESSING_LOSS, color="black", linewidth=0.8, linestyle="--")
        axes.set_ylabel("nats (dashed: guessing)")


def _draw_band(axes: Axes, results: Results, arm: str, xs: list[float], seeds: list[np.ndarray]) -> None:
    if xs:
        style, marker = _style(results, arm), "o" if len(xs) <= 12 else ""
        axes.plot(xs, [ys.mean() for ys in seeds], label=_literal(arm), marker=marker, markersize=3, **style)
        band = [ys.min() for ys in seeds], [ys.max() for ys in seeds]
        axes.fill_between(xs, *band, color=style["color"], alpha=0.15, linewidth=0)


def _style(results: Results, arm: str) -> dict[str, Any]:
    others = [name for name in results.arms if name != results.manifest.baseline]
    styles = dict(zip(others, itertools.cycle(itertools.product(_DASHES, _COLOURS))))
    dashes, colour = styles.get(arm, ("-", _BASELINE_COLOUR))
    return {"color": colour, "linestyle": dashes, "linewidth": 1.4}


def _legend(figure: Figure, axes: Axes) -> None:
    handles, names = axes.get_legend_handles_labels()
    columns = max(1, int(8 * figure.get_figwidth()) // (max(map(len, names), default=0) + 6))
    figure.legend(handles, names, loc="outside upper center", ncols=columns, frameon=False)


def _finish(axes: Axes, title: str, xlabel: str) -> None:
    axes.set_title(_literal(title), loc="left", fontsize=10)
    axes.set_xlabel(_literal(xlabel))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(which="both", labelsize=9)
    axes.grid(alpha=0.25)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
