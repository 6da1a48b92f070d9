"""A study's charts. AP is drawn in points, as 100 times its value, so that small gaps read as whole numbers."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ioulab.datasets.records import counted_objects
from ioulab.evaluation.matching import ERROR_TYPES
from ioulab.imaging.charts import FAINT, INK, as_text, chart_colour, new_figure
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.study.score import Score
from ioulab.training.history import AP
from ioulab.utils.boxes import Floats

WIDTH, POINTS = 5.6, 100
THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"APs": "small", "APm": "medium", "APl": "large"}
CLASS_LIMIT = 20
VERDICT_COLOURS = {"better": "#047857", "worse": "#be123c"}


def differences(outcome: StudyResult) -> Figure:
    """The main figure."""
    compared = outcome.compared
    figure, (axes,) = new_figure(WIDTH, 1.5 + 0.62 * len(compared))
    axes.axvline(0, color=INK, linewidth=1)
    for row, (arm, one) in enumerate(compared):
        colour, gap = chart_colour(row + 1), one.difference
        if gap.low is not None and gap.high is not None:
            axes.plot(POINTS * np.array((gap.low, gap.high)), (row, row), color=colour, linewidth=2.5)
        axes.plot(POINTS * np.array(one.over_images), (row + 0.2, row + 0.2), color=FAINT, linewidth=3)
        axes.plot(POINTS * gap.mean, row, "D", color=colour, markeredgecolor="white", markersize=9)
        axes.plot(POINTS * one.gaps, [row - 0.2] * len(one.gaps), "o", color=colour, alpha=0.55, markersize=4)
        caption = partial(axes.annotate, xy=(0, row), xycoords=("axes fraction", "data"), textcoords="offset points")
        caption(as_text(arm.name), xytext=(-6, 2), ha="right", weight="bold")
        caption(arm.verdict, xytext=(-6, -9), ha="right", size=7.5, color=VERDICT_COLOURS.get(arm.verdict, "#6b7280"))
    axes.set(ylim=(len(compared) - 0.45, -0.55), yticks=[])
    axes.set_xlabel(f"AP points against {as_text(outcome.baseline.name)}")
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    keys = {
        "each seed": Line2D([], [], color=INK, marker="o", markersize=4, alpha=0.55, linestyle=""),
        "mean, 95% over seeds": Line2D([], [], color=INK, marker="D", linewidth=2.5, markeredgecolor="white"),
        "95% over images": Line2D([], [], color=FAINT, linewidth=3),
    }
    figure.legend(keys.values(), keys.keys(), loc="outside upper center", ncols=3, frameon=False, fontsize=8.5)
    return figure


def learning_curves(outcome: StudyResult) -> Figure:
    figure, (axes,) = new_figure(WIDTH, 3.9)
    for number, arm in enumerate(outcome.arms):
        curves = [{int(row["epoch"]) + 1: row[AP] for row in score.history if AP in row} for score in arm.scores]
        # Runs may have been validated at other epochs. Those count at which each has a figure, or is over.
        runs = list(zip(arm.scores, curves, strict=True))
        epochs = [
            one
            for one in sorted(set().union(*curves))
            if all(one in curve or one > len(score.history) for score, curve in runs)
        ]
        # A run that stopped early stays at its last figure, and one that diverged falls to 0.
        ends = [0.0 if score.diverged else [*curve.values()][-1] for score, curve in runs]
        values = np.array(
            [[curve.get(epoch, end) for epoch in epochs] for curve, end in zip(curves, ends, strict=True)]
        )
        _band(axes, epochs, values, arm, number)
    axes.set(xlabel="epoch", ylabel="AP points on val")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_legend(figure, axes)


def by_threshold(outcome: StudyResult, relative: bool) -> Figure:
    def values(arm: ArmResult) -> Floats:
        return np.array([score.by_iou or [0.0] * len(THRESHOLDS) for score in arm.scores])

    figure, (axes,) = new_figure(WIDTH, 3.9)
    for number, arm in enumerate(outcome.arms):
        _band(axes, THRESHOLDS.tolist(), values(arm) - relative * values(outcome.baseline), arm, number)
    against = f" against {as_text(outcome.baseline.name)}" if relative else ""
    axes.set(xlabel="IoU threshold", ylabel=f"AP points{against}")
    return _with_legend(figure, axes)


def by_size(outcome: StudyResult) -> Figure:
    keys = [key for key in SIZES if all(arm.figures(key).min() >= 0 for arm in outcome.arms)]
    return _bars(
        outcome.arms, [SIZES[key] for key in keys], lambda score: [score.figure(key) for key in keys], "AP points"
    )


def class_means(outcome: StudyResult) -> dict[int, list[float]]:
    """Each arm's mean AP on each class that has objects."""
    records = outcome.info.dataset.splits[outcome.info.split]
    present = np.unique(counted_objects(records)[2]).tolist()
    return {
        kind: [float(np.mean([_class_ap(score, kind) for score in arm.scores])) for arm in outcome.arms]
        for kind in present
    }


def by_class(outcome: StudyResult) -> Figure:
    """Of many classes, those on which the arms lie furthest apart."""
    means = class_means(outcome)
    shown = sorted(sorted(means, key=lambda kind: -np.ptp(means[kind]))[:CLASS_LIMIT])
    names = [outcome.info.dataset.names[kind] for kind in shown]
    return _bars(outcome.arms, names, lambda score: [_class_ap(score, kind) for kind in shown], "AP points")


def error_types(outcome: StudyResult) -> Figure:
    names = list(ERROR_TYPES.values())
    return _bars(
        outcome.arms, names, lambda score: [score.errors.get(name, np.nan) for name in names], "AP50 points lost"
    )


def _class_ap(score: Score, kind: int) -> float:
    return 0.0 if score.diverged else score.by_class[kind] or 0.0


def _band(axes: Axes, places: Sequence[float], values: Floats, arm: ArmResult, number: int) -> None:
    """`values` is (seeds, places). The band runs from the lowest seed to the highest."""
    colour, values = chart_colour(number), POINTS * values
    axes.fill_between(places, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.13, linewidth=0)
    axes.plot(places, values.mean(axis=0), ".-", color=colour, linewidth=1.4, markersize=4, label=as_text(arm.name))


def _bars(arms: Sequence[ArmResult], groups: Sequence[str], read: Callable[[Score], list[float]], label: str) -> Figure:
    """A bar for each arm's mean in each group, with a dot for each seed that has the figure."""
    figure, (axes,) = new_figure(WIDTH, min(1.3 + len(groups) * (0.13 + 0.11 * len(arms)), 40))
    thickness = 0.8 / len(arms)
    for number, arm in enumerate(arms):
        values = np.ma.masked_invalid([read(score) for score in arm.scores]) * POINTS
        places = np.arange(len(groups)) + (number - (len(arms) - 1) / 2) * thickness
        axes.barh(
            places, values.mean(axis=0).filled(0), 0.9 * thickness, color=chart_colour(number), label=as_text(arm.name)
        )
        axes.plot(values.T, places, "o", color=INK, markersize=2, alpha=0.7)
    axes.set_yticks(range(len(groups)), map(as_text, groups))
    axes.set(xlabel=label, ylim=(len(groups) - 0.5, -0.5))
    return _with_legend(figure, axes, grid="x")


def _with_legend(figure: Figure, axes: Axes, grid: str = "both") -> Figure:
    axes.grid(axis=grid, alpha=0.25)  # type: ignore[arg-type]
    axes.set_axisbelow(True)
    longest = max(map(len, axes.get_legend_handles_labels()[1]))
    figure.legend(
        loc="outside upper center",
        ncols=max(70 // (longest + 7), 1),
        frameon=False,
        fontsize=8.5,
        columnspacing=1.2,
        handlelength=1.4,
    )
    return figure
