"""A study's charts. mAP is drawn in points, as 100 times its value, so that small gaps read as whole numbers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ioulab.datasets.records import counted_objects
from ioulab.evaluation.matching import ERROR_TYPES
from ioulab.imaging.charts import FAINT, INK, as_text, chart_colour, new_figure
from ioulab.study.report.result import ArmResult, Comparison, StudyResult
from ioulab.study.report.wording import POINTS
from ioulab.study.score import Basis, Score
from ioulab.training.history import AP
from ioulab.utils.boxes import Floats

WIDTH = 5.6  # inches
THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"APs": "small", "APm": "medium", "APl": "large"}
CLASS_LIMIT = 20
VERDICT_COLOURS = {"better": "#047857", "worse": "#be123c", "equivalent": "#1d4ed8"}
MARGIN_COLOUR = "#eff6ff"


def differences(study: StudyResult) -> Figure:
    """Plot each arm's difference from the baseline, with its two intervals. This is the main chart."""
    compared = study.compared
    figure, (axes,) = new_figure(WIDTH, 1.65 + 0.62 * len(compared))
    axes.axvline(0, color=INK, linewidth=1)
    margin = POINTS * study.info.margin
    axes.axvspan(-margin, margin, color=MARGIN_COLOUR, linewidth=0, zorder=0)
    colours = _colours(study)
    for row, (arm, comparison) in enumerate(compared):
        _plot_difference(axes, row, arm, comparison, colours[arm.name])
    axes.set(ylim=(len(compared) - 0.45, -0.55), yticks=[])
    over_views = "" if study.basis is Basis.PLAIN else ", averaged over views"
    axes.set_xlabel(f"mAP50-95 points against {as_text(study.baseline.name)}{over_views}")
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    handles = {
        "each seed": Line2D([], [], color=INK, marker="o", markersize=4, alpha=0.55, linestyle=""),
        "mean, 95% over seeds": Line2D([], [], color=INK, marker="D", linewidth=2.5, markeredgecolor="white"),
        "95% over images": Line2D([], [], color=FAINT, linewidth=3),
        "equivalence test": Line2D([], [], color=INK, marker="|", markersize=9, markeredgewidth=1.5, linestyle=""),
        "margin": Patch(color=MARGIN_COLOUR),
    }
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=3, frameon=False, fontsize=8.5)
    return figure


def _colours(study: StudyResult) -> dict[str, str]:
    """Return each arm's colour, which is the same in every chart."""
    return {arm.name: chart_colour(index) for index, arm in enumerate(study.arms)}


def shown_arms(study: StudyResult) -> list[ArmResult]:
    """Return the arms that have a run which did not diverge. The charts show only such runs."""
    return [arm for arm in study.arms if arm.finished]


def _plot_difference(axes: Axes, row: int, arm: ArmResult, comparison: Comparison, colour: str) -> None:
    difference = comparison.difference
    if difference.low is not None and difference.high is not None:
        axes.plot(POINTS * np.array((difference.low, difference.high)), (row, row), color=colour, linewidth=2.5)
    if comparison.equivalence_interval:
        ends = POINTS * np.array(comparison.equivalence_interval)
        axes.plot(ends, (row, row), "|", color=INK, markersize=11, markeredgewidth=1.5)
    if comparison.over_images:
        axes.plot(POINTS * np.array(comparison.over_images), (row + 0.2, row + 0.2), color=FAINT, linewidth=3)
    axes.plot(POINTS * difference.mean, row, "D", color=colour, markeredgecolor="white", markersize=9)
    heights = np.full(len(comparison.gaps), row - 0.2)
    axes.plot(POINTS * comparison.gaps, heights, "o", color=colour, alpha=0.55, markersize=4)
    label = partial(axes.annotate, xy=(0, row), xycoords=("axes fraction", "data"), textcoords="offset points")
    label(as_text(arm.name), xytext=(-6, 2), ha="right", weight="bold")
    label(arm.verdict, xytext=(-6, -9), ha="right", size=7.5, color=VERDICT_COLOURS.get(arm.verdict, "#6b7280"))


def learning_curves(study: StudyResult) -> Figure:
    """Plot each arm's validation mAP50-95 against the epoch."""
    figure, (axes,) = new_figure(WIDTH, 3.9)
    for arm in shown_arms(study):
        epochs, values = _aligned_curves(arm.finished)
        _plot_band(axes, epochs, values, arm.name, _colours(study)[arm.name])
    axes.set(xlabel="epoch", ylabel="mAP50-95 points on val")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_legend(figure, axes)


def _aligned_curves(scores: Sequence[Score]) -> tuple[list[int], Floats]:
    """Return the epochs at which every run was validated or had ended, and the (runs, epochs) mAP50-95 at them."""
    curves = [{int(row["epoch"]) + 1: row[AP] for row in score.history if AP in row} for score in scores]
    epochs = sorted(set().union(*curves))
    for score, curve in zip(scores, curves, strict=True):
        epochs = [epoch for epoch in epochs if epoch in curve or epoch > len(score.history)]
    # A run that stopped early stays at its last score.
    values = [[curve.get(epoch, curve[max(curve)]) for epoch in epochs] for curve in curves]
    return epochs, np.array(values)


def by_threshold(study: StudyResult, relative: bool) -> Figure:
    """Plot each arm's mAP against the IoU threshold. With `relative`, subtract the baseline's, seed by seed."""
    figure, (axes,) = new_figure(WIDTH, 3.9)
    for arm in shown_arms(study):
        values = _threshold_aps(arm)
        if relative and arm.diverged:
            continue
        if relative:
            values -= _threshold_aps(study.baseline)[: len(values)]
        _plot_band(axes, THRESHOLDS.tolist(), values, arm.name, _colours(study)[arm.name])
    against = f" against {as_text(study.baseline.name)}" if relative else ""
    axes.set(xlabel="IoU threshold", ylabel=f"mAP points{against}")
    return _with_legend(figure, axes)


def _threshold_aps(arm: ArmResult) -> Floats:
    return np.array([score.by_iou for score in arm.finished])


def by_size(study: StudyResult) -> Figure:
    """Plot each arm's mAP50-95 on small, medium and large objects."""
    # COCO gives -1 for a size with no objects.
    keys = [key for key in SIZES if all(arm.by_seed(key).min() >= 0 for arm in shown_arms(study))]
    groups = [SIZES[key] for key in keys]
    return _bars(study, groups, lambda score: [score.metric(key) for key in keys], "mAP50-95 points")


def class_means(study: StudyResult) -> dict[int, list[float]]:
    """Return each shown arm's mean mAP50-95 on each class that has objects, by class id."""
    class_ids = counted_objects(study.info.dataset.splits[study.info.split])[2]
    means = {}
    for class_id in np.unique(class_ids).tolist():
        by_arm = [[_class_ap(score, class_id) for score in arm.finished] for arm in shown_arms(study)]
        means[class_id] = [float(np.mean(by_seed)) for by_seed in by_arm]
    return means


def by_class(study: StudyResult) -> Figure:
    """Plot each arm's mAP50-95 on each class. Of many classes, show those on which the arms differ most."""
    means = class_means(study)
    widest_first = sorted(means, key=lambda class_id: -np.ptp(means[class_id]))
    shown = sorted(widest_first[:CLASS_LIMIT])
    names = [study.info.dataset.names[class_id] for class_id in shown]
    return _bars(study, names, lambda score: [_class_ap(score, class_id) for class_id in shown], "mAP50-95 points")


def error_types(study: StudyResult) -> Figure:
    """Plot the mAP50 that each type of error costs each arm."""
    names = list(ERROR_TYPES.values())
    return _bars(study, names, lambda score: [score.errors[name] for name in names], "mAP50 points lost")


def _class_ap(score: Score, class_id: int) -> float:
    return score.by_class[class_id] or 0.0


def _plot_band(axes: Axes, x: Sequence[float], values: Floats, name: str, colour: str) -> None:
    """Plot the mean of (seeds, len(x)) values, in a band from the lowest seed to the highest."""
    points = POINTS * values
    axes.fill_between(x, points.min(axis=0), points.max(axis=0), color=colour, alpha=0.13, linewidth=0)
    axes.plot(x, points.mean(axis=0), ".-", color=colour, linewidth=1.4, markersize=4, label=as_text(name))


def _bars(study: StudyResult, groups: Sequence[str], read: Callable[[Score], list[float]], label: str) -> Figure:
    """Plot a bar for each arm's mean in each group, and a dot for each seed. `read` gives a run's value per group."""
    arms = shown_arms(study)
    height = 1.3 + len(groups) * (0.13 + 0.11 * len(arms))
    figure, (axes,) = new_figure(WIDTH, min(height, 40))
    thickness = 0.8 / len(arms)
    for index, arm in enumerate(arms):
        points = POINTS * np.array([read(score) for score in arm.finished])
        y = np.arange(len(groups)) + (index - (len(arms) - 1) / 2) * thickness
        axes.barh(y, points.mean(axis=0), 0.9 * thickness, color=_colours(study)[arm.name], label=as_text(arm.name))
        axes.plot(points.T, y, "o", color=INK, markersize=2, alpha=0.7)
    axes.set_yticks(range(len(groups)), map(as_text, groups))
    axes.set(xlabel=label, ylim=(len(groups) - 0.5, -0.5))
    return _with_legend(figure, axes, grid="x")


def _with_legend(figure: Figure, axes: Axes, grid: Literal["both", "x"] = "both") -> Figure:
    axes.grid(axis=grid, alpha=0.25)
    axes.set_axisbelow(True)
    _, labels = axes.get_legend_handles_labels()
    column_characters = max(map(len, labels)) + 7  # with the handle and the gap
    columns = max(70 // column_characters, 1)
    figure.legend(
        loc="outside upper center", ncols=columns, frameon=False, fontsize=8.5, columnspacing=1.2, handlelength=1.4
    )
    return figure
