"""The charts of a diagnosis."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ioulab.diagnosis.evidence import Evidence, Progress
from ioulab.diagnosis.sizes import ImageSizes, SizeBand
from ioulab.imaging.charts import FAINT, INK, as_text, chart_colour, new_figure

WIDTH = 5.2  # inches
HEIGHT = 2.8
CLASS_LIMIT = 15
LEAST_SCALE = 0.05  # of an axis of mAP, so that a bar of almost nothing does not look large
COLOUR = chart_colour(0)


def error_types(errors: dict[str, float]) -> Figure:
    """Plot the mAP50 that each type of error costs."""
    figure, (axes,) = new_figure(WIDTH, HEIGHT)
    costliest_first = sorted(errors, key=errors.__getitem__, reverse=True)
    _bars(axes, costliest_first, [errors[name] for name in costliest_first], "mAP50 lost")
    return figure


def by_object_size(bands: Sequence[SizeBand]) -> Figure:
    """Plot the mAP50-95 of each band of sizes."""
    figure, (axes,) = new_figure(WIDTH, HEIGHT)
    names = [f"{band.name}\n{band.objects:,} objects" for band in bands]
    _bars(axes, names, [band.ap for band in bands], "mAP50-95")
    return figure


def by_class(evidence: Evidence) -> Figure:
    """Plot the worst classes' mAP50-95, beside what they score on the training images."""
    classes = evidence.scored.metrics.classes
    worst = evidence.classes_worst_first()[:CLASS_LIMIT]
    figure, (axes,) = new_figure(WIDTH, max(HEIGHT, 1.1 + 0.34 * len(worst)))
    rows = np.arange(len(worst))
    series = [(evidence.scored.split, classes, COLOUR)]
    if evidence.train:
        series.append(("train", evidence.train.metrics.classes, FAINT))
    thickness = 0.8 / len(series)
    for index, (name, metrics, colour) in enumerate(series):
        scores = [metrics[class_id].AP for class_id in worst]
        centres = rows - 0.4 + (index + 0.5) * thickness
        bars = axes.barh(centres, [score or 0 for score in scores], thickness, color=colour, label=name)
        axes.bar_label(bars, list(map(_bar_text, scores)), padding=3, fontsize=8)
    axes.set_yticks(rows, [as_text(classes[class_id].name) for class_id in worst])
    _finish_bars(axes, "mAP50-95")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def by_image_size(sizes: ImageSizes) -> Figure:
    """Plot the mAP50-95 of the same weights at each image size."""
    figure, (axes,) = new_figure(WIDTH, HEIGHT)
    names = [f"{size} px" + ("\nas scored" if size == sizes.own_size else "") for size in sizes.ap_by_size]
    colours = [COLOUR if size == sizes.own_size else FAINT for size in sizes.ap_by_size]
    _bars(axes, names, list(sizes.ap_by_size.values()), "mAP50-95", colours)
    return figure


def learning_curve(progress: Progress) -> Figure:
    """Plot the run's mAP50-95 by epoch, with the two means that are compared."""
    figure, (axes,) = new_figure(WIDTH, HEIGHT)
    axes.plot(list(progress.curve), list(progress.curve.values()), color=COLOUR, marker=".")
    for epochs in (progress.earlier_epochs, progress.last_epochs):
        axes.hlines(progress.mean(epochs), epochs[0] - 0.4, epochs[-1] + 0.4, color=INK, linewidth=2)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="epoch", ylabel="mAP50-95", ylim=(0, None))
    axes.grid(axis="y", alpha=0.25)
    return figure


def _bars(
    axes: Axes, names: Sequence[str], values: Sequence[float | None], unit: str, colours: Sequence[str] | str = COLOUR
) -> None:
    bars = axes.barh(names, [value or 0 for value in values], 0.65, color=colours)
    axes.bar_label(bars, list(map(_bar_text, values)), padding=3)
    _finish_bars(axes, unit)


def _finish_bars(axes: Axes, unit: str) -> None:
    """Put the first bar on top, and leave room for the figures after the bars."""
    _, right = axes.get_xlim()
    axes.set(xlabel=unit, xlim=(0, 1.12 * max(right, LEAST_SCALE)))
    axes.invert_yaxis()


def _bar_text(value: float | None) -> str:
    return "no objects" if value is None else f"{value:.3f}"
