"""The PR, F1, P and R curves, and the confusion matrix."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ioulab.config.options.inference import DETECT_CONFIDENCE
from ioulab.evaluation.matching import AT_IOU_50, MATCH_IOU, RECALL_POINTS, Matching
from ioulab.evaluation.metrics import CONFIDENCES, ClassMetrics, Metrics
from ioulab.imaging.charts import FAINT, INK, LEGEND_LIMIT, as_text, chart_colour, new_figure, save_figure
from ioulab.utils.boxes import Floats

CLASS_LIMIT = 100  # with more classes, only the most common are plotted
X_VALUES = {"Confidence": CONFIDENCES, "Recall": np.linspace(0, 1, RECALL_POINTS)}


def plot_curves(folder: Path, matching: Matching, metrics: Metrics) -> None:
    """Write four charts, each with a line for every class and one for their mean."""
    scored_classes = [metrics.classes[class_id] for class_id in matching.scored_classes]
    shown_rows = _most_common(scored_classes)
    has_class_legend = len(shown_rows) <= LEGEND_LIMIT

    def plot(name: str, values: Floats, x_label: str, y_label: str, legend: Callable[[ClassMetrics], str]) -> None:
        """Plot `values`, which has a row for each scored class."""
        figure, (axes,) = new_figure(8.5, 5.5)
        x_values = X_VALUES[x_label]
        for row in shown_rows:
            colour = chart_colour(int(matching.scored_classes[row])) if has_class_legend else FAINT
            label = legend(scored_classes[row]) if has_class_legend else None
            axes.plot(x_values, values[row], lw=1.2, color=colour, label=label)
        mean = np.ma.masked_invalid(values).mean(axis=0)
        axes.plot(x_values, mean, lw=2.6, color=INK, label=legend(metrics.overall))
        title = f"{y_label} by {x_label.lower()}, at IoU {MATCH_IOU}"
        axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel=x_label, ylabel=y_label, title=title)
        axes.grid(alpha=0.25)
        figure.legend(loc="outside right upper", frameon=False)
        save_figure(figure, folder / f"{name}_curve.png")

    curves = metrics.curves
    precision = np.where(curves.tp > 0, curves.precision, np.nan)  # a line ends after its last true positive
    plot("PR", matching.precision[AT_IOU_50].T, "Recall", "Precision", _name_and_map50)
    plot("F1", curves.f1, "Confidence", "F1", _name_and_best_f1)
    plot("R", curves.recall, "Confidence", "Recall", _name)
    plot("P", precision, "Confidence", "Precision", _name)


def _name(metrics: ClassMetrics) -> str:
    return as_text(metrics.name)


def _name_and_map50(metrics: ClassMetrics) -> str:
    return f"{_name(metrics)}  mAP50 {metrics.AP50:.3f}"


def _name_and_best_f1(metrics: ClassMetrics) -> str:
    return f"{_name(metrics)}  {metrics.best_f1:.2f} at {metrics.best_f1_threshold or 0:.3f}"


def _most_common(classes: Sequence[ClassMetrics]) -> list[int]:
    """Return the indices, in rising order, of the `CLASS_LIMIT` classes with the most objects."""
    by_instances = sorted(range(len(classes)), key=lambda index: -classes[index].instances)
    return sorted(by_instances[:CLASS_LIMIT])


def plot_confusion(path: Path, matching: Matching, metrics: Metrics) -> None:
    """Write the confusion matrix, with true classes as columns, as YOLOv5 has them."""
    classes = _most_common(metrics.classes)
    names = [*(_name(metrics.classes[class_id]) for class_id in classes), "background"]
    counts = matching.confusion(DETECT_CONFIDENCE, classes).T
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    shown = [*range(len(classes)), -1]  # this leaves out the row and column of all other classes
    counts = counts[np.ix_(shown, shown)]
    shares = shares[np.ix_(shown, shown)]

    side = min(5.5 + len(names) / 5, 16)
    font_size = 10 if len(names) <= 25 else 7
    figure, (axes,) = new_figure(side + 1.2, side)
    heat_map = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(heat_map, label="Share of the column", shrink=0.8)
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
    axes.set_yticks(range(len(names)), names, size=font_size)
    axes.set(xlabel="True", ylabel="Predicted", title=f"Counts at confidence {DETECT_CONFIDENCE}, IoU {MATCH_IOU}")
    if len(names) <= 30:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else INK
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=font_size)
    save_figure(figure, path)
