"""The charts that a decision rests on: the differences, the factors' effects, and mAP against latency."""

import textwrap
from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ioulab.imaging.charts import INK, as_text
from ioulab.study.report.chart_style import SMALL_FONT_SIZE, ArmStyle, column_figure, with_legend
from ioulab.study.report.result import StudyResult
from ioulab.study.report.titles import level_title
from ioulab.study.report.verdicts import UNDECIDED, Difference, Verdict
from ioulab.study.report.wording import POINTS
from ioulab.study.score import Basis

VERDICT_COLOURS = {"better": "#047857", "worse": "#be123c", "equivalent": "#1d4ed8"}
MARGIN_COLOUR = "#e3ecfa"
LABEL_CHARACTERS = 38  # that fit under the axes
GREY = "#9ca3af"
MEAN = Line2D([], [], color=INK, marker="D", markersize=5, linewidth=1.8, markeredgecolor="white")


def differences(study: StudyResult) -> Figure:
    """Plot each arm's difference from the baseline, with its two intervals. This is the main chart."""
    styles = [ArmStyle(arm, index) for index, arm in enumerate(study.arms) if arm.comparison]
    against = as_text(study.baseline.title)
    label = textwrap.fill(f"mAP50-95 points against {against}", LABEL_CHARACTERS)
    figure, axes = _interval_figure(study, len(styles), label)
    for row, (style, (arm, comparison)) in enumerate(zip(styles, study.compared, strict=True)):
        _plot_interval(axes, row, comparison.difference, style.colour)
        _label_row(axes, row, style.label, arm.verdict)
        if comparison.equivalence_interval:
            axes.plot(POINTS * np.array(comparison.equivalence_interval), (row, row), "|", color=INK, markersize=7)
        if comparison.over_images:
            axes.plot(POINTS * np.array(comparison.over_images), (row + 0.24, row + 0.24), color=GREY, linewidth=1.8)
        heights = np.full(len(comparison.gaps), row - 0.24)
        axes.plot(POINTS * comparison.gaps, heights, "o", color=style.colour, markersize=2.5)
    entries: Sequence[tuple[Artist, str]] = [
        (Line2D([], [], color=INK, marker="o", markersize=2.5, linestyle=""), "each seed"),
        (MEAN, "mean, 95% over seeds"),
        (Line2D([], [], color=GREY, linewidth=1.8), "95% over images"),
        (Line2D([], [], color=INK, marker="|", markersize=7, linestyle=""), "equivalence test"),
        (Patch(color=MARGIN_COLOUR), "margin"),
    ]
    return with_legend(figure, entries)


def effects(study: StudyResult) -> Figure:
    """Plot each factor's effect, averaged over the other factors."""
    figure, axes = _interval_figure(study, len(study.effects), "effect in mAP50-95 points")
    for row, effect in enumerate(study.effects):
        _plot_interval(axes, row, effect.difference, INK)
        axes.plot(POINTS * np.array(effect.spread), (row + 0.24, row + 0.24), "|-", color=GREY, markersize=4)
        change = (
            f"{as_text(level_title(effect.factor, effect.level))}\nagainst {as_text(level_title(effect.factor, 0))}"
        )
        _label_row(axes, row, change, effect.verdict)
    spread = Line2D([], [], color=GREY)
    entries = [
        (MEAN, "mean, 95% over seeds"),
        (spread, "range over other factors"),
        (Patch(color=MARGIN_COLOUR), "margin"),
    ]
    return with_legend(figure, entries)


def _interval_figure(study: StudyResult, rows: int, label: str) -> tuple[Figure, Axes]:
    figure, axes = column_figure(0.75 + 0.45 * rows, grid="x")
    axes.axvline(0, color=INK, linewidth=0.8)
    margin = POINTS * study.info.margin
    axes.axvspan(-margin, margin, color=MARGIN_COLOUR, linewidth=0, zorder=0)
    axes.set(ylim=(rows - 0.45, -0.55), yticks=[])
    axes.set_xlabel(label if study.basis is Basis.PLAIN else f"{label}\n(averaged over views)")
    axes.spines["left"].set_visible(False)
    return figure, axes


def _plot_interval(axes: Axes, row: int, difference: Difference, colour: str) -> None:
    if difference.low is not None and difference.high is not None:
        axes.plot(POINTS * np.array((difference.low, difference.high)), (row, row), color=colour, linewidth=1.8)
    axes.plot(POINTS * difference.mean, row, "D", color=colour, markeredgecolor="white", markersize=6)


def _label_row(axes: Axes, row: int, name: str, verdict: Verdict) -> None:
    label = partial(axes.annotate, xy=(0, row), xycoords=("axes fraction", "data"), textcoords="offset points")
    name = name.replace(", ", ",\n", 1) if "\n" not in name and len(name) > 20 else name
    label(name, xytext=(-4, -2), ha="right", va="bottom", size=SMALL_FONT_SIZE)
    colour = VERDICT_COLOURS.get(verdict, "#4b5563")
    shown = "undecided" if verdict == UNDECIDED else verdict
    label(shown, xytext=(-4, -3), ha="right", va="top", size=SMALL_FONT_SIZE, style="italic", color=colour)


def latency(study: StudyResult) -> Figure:
    """Plot each stable arm's mAP50-95 against its time on one image. A ring marks those that nothing beats on both."""
    figure, axes = column_figure(2.4)
    unbeaten = study.unbeaten
    for index, arm in enumerate(study.arms):
        if arm.cost and not arm.diverged:
            style = ArmStyle(arm, index)
            spread = POINTS * (arm.sd() or 0)
            axes.errorbar(
                arm.cost.ms,
                POINTS * arm.mean(),
                spread,
                fmt=style.marker,
                color=style.colour,
                markersize=4,
                elinewidth=0.8,
                label=style.label,
            )
    front = sorted((arm.cost.ms, POINTS * arm.mean()) for arm in unbeaten if arm.cost)
    times, aps = zip(*front, strict=True)
    axes.plot(times, aps, color=GREY, linewidth=0.8, drawstyle="steps-post", zorder=1)
    axes.plot(times, aps, "o", markersize=10, markerfacecolor="none", markeredgecolor=INK, label="unbeaten on both")
    axes.set(xlabel="ms per image", ylabel="mAP50-95 (%)")
    axes.margins(0.1)
    axes.set_xlim(0, 1.08 * max(arm.cost.ms for arm in study.arms if arm.cost))  # from 0, so that noise looks small
    return with_legend(figure)
