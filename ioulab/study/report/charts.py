"""The charts that show a study's arms in detail. They carry no test."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ioulab.evaluation.matching import ERROR_TYPES
from ioulab.imaging.charts import INK, as_text
from ioulab.study.report.chart_style import ArmStyle, column_figure, shown_arms, with_legend
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.study.report.wording import POINTS
from ioulab.study.score import Score
from ioulab.training.history import AP, AP50
from ioulab.utils.boxes import Floats

HEIGHT = 2.3  # inches, without the legend
THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"APs": "small", "APm": "medium", "APl": "large"}
CLASS_LIMIT = 20
MARKERS_PER_LINE = 8
BOX_LOSS = "train/box_loss"
CURVES = {AP: ("mAP50-95 on val (%)", POINTS), AP50: ("mAP50 on val (%)", POINTS), BOX_LOSS: ("training box loss", 1)}


def learning_curves(study: StudyResult, column: str = AP) -> Figure:
    """Plot a column of each arm's results.csv against the epoch."""
    label, scale = CURVES[column]
    figure, axes = column_figure(HEIGHT)
    for style in shown_arms(study):
        epochs, values = _aligned_curves(style.arm.finished, column)
        _plot_band(axes, epochs, scale * values, style)
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return with_legend(figure)


def _aligned_curves(scores: Sequence[Score], column: str) -> tuple[list[int], Floats]:
    """Return the epochs at which every run has that column or had ended, and the (runs, epochs) values at them."""
    curves = [{int(row["epoch"]) + 1: row[column] for row in score.history if column in row} for score in scores]
    epochs = sorted(set().union(*curves))
    for score, curve in zip(scores, curves, strict=True):
        epochs = [epoch for epoch in epochs if epoch in curve or epoch > len(score.history)]
    # A run that stopped early stays at its last value.
    values = [[curve[epoch] if epoch in curve else curve[max(curve)] for epoch in epochs] for curve in curves]
    return epochs, np.array(values)


def arms_with_pr_curves(study: StudyResult) -> list[ArmStyle]:
    """Return the shown arms whose runs all have a PR curve. Those of releases before 0.4.0 have none."""
    return [style for style in shown_arms(study) if all(score.pr_curve for score in style.arm.finished)]


def pr_curves(study: StudyResult) -> Figure:
    """Plot each arm's precision against its recall at IoU 0.5, averaged over the classes."""
    figure, axes = column_figure(HEIGHT)
    for style in arms_with_pr_curves(study):
        precision = np.array([score.pr_curve for score in style.arm.finished])
        _plot_band(axes, np.linspace(0, POINTS, precision.shape[1]).tolist(), POINTS * precision, style)
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, POINTS), ylim=(0, 1.02 * POINTS))
    return with_legend(figure)


def by_threshold(study: StudyResult, relative: bool) -> Figure:
    """Plot each arm's mAP against the IoU threshold. With `relative`, subtract the baseline's, seed by seed."""
    figure, axes = column_figure(HEIGHT)
    for style in shown_arms(study):
        values = _threshold_aps(style.arm)
        if relative and style.arm.diverged:
            continue
        if relative:
            values -= _threshold_aps(study.baseline)[: len(values)]
        _plot_band(axes, THRESHOLDS.tolist(), POINTS * values, style)
    against = f"mAP points against\n{as_text(study.baseline.title)}"
    axes.set(xlabel="IoU threshold", ylabel=against if relative else "mAP (%)")
    return with_legend(figure)


def _threshold_aps(arm: ArmResult) -> Floats:
    return np.array([score.by_iou for score in arm.finished])


def by_size(study: StudyResult) -> Figure:
    """Plot each arm's mAP50-95 on small, medium and large objects."""
    # COCO gives -1 for a size with no objects.
    keys = [key for key in SIZES if all(style.arm.by_seed(key).min() >= 0 for style in shown_arms(study))]
    groups = [SIZES[key] for key in keys]
    return _bars(study, groups, lambda score: [score.metric(key) for key in keys], "mAP50-95 (%)")


def by_class(study: StudyResult) -> Figure:
    """Plot each arm's mAP50-95 on each class. Of many classes, show those on which the arms differ most."""
    class_ids = np.array(study.scored_classes)
    means = np.array(
        [style.arm.class_means("AP", len(study.info.dataset.names))[class_ids] for style in shown_arms(study)]
    )
    shown = sorted(class_ids[np.argsort(-np.ptp(means, axis=0), kind="stable")[:CLASS_LIMIT]].tolist())
    names = [study.info.dataset.names[class_id] for class_id in shown]
    return _bars(study, names, lambda score: [score.by_class[class_id] or 0.0 for class_id in shown], "mAP50-95 (%)")


def error_types(study: StudyResult) -> Figure:
    """Plot the mAP50 that each type of error costs each arm."""
    names = list(ERROR_TYPES.values())
    return _bars(study, names, lambda score: [score.errors[name] for name in names], "mAP50 points lost")


def _plot_band(axes: Axes, x: Sequence[float], values: Floats, style: ArmStyle) -> None:
    """Plot the mean of (seeds, len(x)) values, in a band from the lowest seed to the highest."""
    axes.fill_between(x, values.min(axis=0), values.max(axis=0), color=style.colour, alpha=0.13, linewidth=0)
    step = max(len(x) // MARKERS_PER_LINE, 1)
    axes.plot(x, values.mean(axis=0), label=style.label, markevery=(style.index % step, step), **style.line)


def _bars(study: StudyResult, groups: Sequence[str], read: Callable[[Score], list[float]], label: str) -> Figure:
    """Plot a bar for each arm's mean in each group, and a dot for each seed. `read` gives a run's value per group."""
    styles = shown_arms(study)
    height = 0.7 + len(groups) * (0.08 + 0.085 * len(styles))
    figure, axes = column_figure(min(height, 40), grid="x")
    thickness = 0.84 / len(styles)
    for index, style in enumerate(styles):
        points = POINTS * np.array([read(score) for score in style.arm.finished])
        y = np.arange(len(groups)) + (index - (len(styles) - 1) / 2) * thickness
        axes.barh(y, points.mean(axis=0), 0.9 * thickness, label=style.label, **style.bar)
        axes.plot(points.ravel(), np.tile(y, len(points)), "o", color=INK, markersize=1.5)
    axes.set_yticks(range(len(groups)), map(as_text, groups))
    axes.set(xlabel=label, ylim=(len(groups) - 0.5, -0.5))
    return with_legend(figure)
