"""The curves and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.evaluation.matching import AT_IOU_50, MATCH_IOU, Matching
from ioulab.evaluation.metrics import CONFIDENCES, ClassMetrics, Metrics
from ioulab.imaging.charts import FAINT, INK, LEGEND_LIMIT, as_text, chart_colour, new_figure, save_figure
from ioulab.utils.boxes import Floats

CONFUSION_CONFIDENCE = 0.25  # detect.py's default
CLASS_LIMIT = 100  # past it, the commonest are drawn


def plot_curves(folder: Path, matching: Matching, metrics: Metrics) -> None:
    curves = metrics.curves
    scored = [metrics.classes[number] for number in matching.scored_classes]
    shown = {row: int(matching.scored_classes[row]) for row in _commonest(scored)}
    rows = [*(scored[row] for row in shown), metrics.overall]

    def plot(name: str, values: Floats, across: str, up: str, remarks: Sequence[str]) -> None:
        labels = [f"{as_text(row.name)}  {remark}" for row, remark in zip(rows, remarks, strict=True)]
        _plot_by_class(folder / f"{name}_curve.png", values, shown, labels, across, up)

    plot("PR", matching.precision[AT_IOU_50].T, "Recall", "Precision", [f"AP50 {row.AP50:.3f}" for row in rows])
    peaks = [f"{row.best_f1:.2f} at {row.best_f1_threshold or 0:.3f}" for row in rows]
    plot("F1", curves.f1, "Confidence", "F1", peaks)
    plot("R", curves.recall, "Confidence", "Recall", [""] * len(rows))
    precision = curves.precision
    precision[curves.right == 0] = np.nan  # with no right detection left there is no precision to draw
    plot("P", precision, "Confidence", "Precision", [""] * len(rows))


def _commonest(classes: Sequence[ClassMetrics]) -> list[int]:
    """Returns the places of those to draw, in their order."""
    return sorted(np.argsort([-row.instances for row in classes], kind="stable")[:CLASS_LIMIT].tolist())


def _plot_by_class(
    path: Path, values: Floats, classes: dict[int, int], labels: Sequence[str], across: str, up: str
) -> None:
    """`classes` maps the rows to draw to their class numbers. `labels` ends with the one for the mean of all rows."""
    figure, (axes,) = new_figure(8.5, 5.5)
    positions = CONFIDENCES if across == "Confidence" else np.linspace(0, 1, values.shape[1])
    named = len(classes) <= LEGEND_LIMIT
    for (row, number), label in zip(classes.items(), labels, strict=False):
        axes.plot(
            positions,
            values[row],
            lw=1.2,
            color=chart_colour(number) if named else FAINT,
            label=label if named else None,
        )
    axes.plot(positions, np.ma.masked_invalid(values).mean(axis=0), lw=2.6, color=INK, label=labels[-1])
    axes.set(
        xlim=(0, 1), ylim=(0, 1.02), xlabel=across, ylabel=up, title=f"{up} by {across.lower()}, at IoU {MATCH_IOU}"
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    save_figure(figure, path)


def plot_confusion(path: Path, matching: Matching, metrics: Metrics) -> None:
    classes = _commonest(metrics.classes)
    counts = matching.confusion(CONFUSION_CONFIDENCE, classes).T  # predicted by true, as YOLOv5 draws it
    shown = [*range(len(classes)), -1]  # those classes and the background
    shares = (counts / np.maximum(counts.sum(axis=0), 1))[np.ix_(shown, shown)]
    counts = counts[np.ix_(shown, shown)]
    names = [*(as_text(metrics.classes[number].name) for number in classes), "background"]
    side, font_size = min(5.5 + len(shown) / 5, 16), 10 if len(shown) <= 25 else 7
    figure, (axes,) = new_figure(side + 1.2, side)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the column", shrink=0.8)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
    axes.set_yticks(range(len(shown)), names, size=font_size)
    axes.set(xlabel="True", ylabel="Predicted", title=f"Counts at confidence {CONFUSION_CONFIDENCE}, IoU {MATCH_IOU}")
    if len(shown) <= 30:
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.55 else INK
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink, size=font_size)
    save_figure(figure, path)
