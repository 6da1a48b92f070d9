"""The curves and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.charts import FAINT, INK, LEGEND_LIMIT, as_text, chart_colour, new_figure, save_figure
from ioulab.evaluation.matching import AT_IOU_50, MATCH_IOU, Matching
from ioulab.evaluation.metrics import CONFIDENCES, Metrics
from ioulab.utils.boxes import Floats

CONFUSION_CONFIDENCE = 0.25  # detect.py's default
CONFUSION_LIMIT = 100  # classes; past it, the commonest are drawn


def plot_curves(folder: Path, matching: Matching, metrics: Metrics) -> None:
    present = [number for number, one in enumerate(metrics.classes) if one.instances]
    rows, curves = [*(metrics.classes[number] for number in present), metrics.overall], metrics.curves
    # With no detection left there is no precision to draw.
    precision = np.where(curves.precision + curves.recall > 0, curves.precision, np.nan)
    charts = {
        "PR": (matching.precision[AT_IOU_50].T, "Recall", "Precision", [f"AP50 {row.AP50:.3f}" for row in rows]),
        "F1": (
            curves.f1,
            "Confidence",
            "F1",
            [f"{row.best_f1:.2f} at {row.best_f1_threshold or 0:.3f}" for row in rows],
        ),
        "P": (precision, "Confidence", "Precision", [""] * len(rows)),
        "R": (curves.recall, "Confidence", "Recall", [""] * len(rows)),
    }
    for name, (values, across, up, remarks) in charts.items():
        labels = [f"{as_text(row.name)}  {remark}" for row, remark in zip(rows, remarks, strict=True)]
        _plot_by_class(folder / f"{name}_curve.png", values[present], present, labels, across, up)


def _plot_by_class(path: Path, values: Floats, classes: list[int], labels: Sequence[str], across: str, up: str) -> None:
    """`labels` ends with the one for the mean."""
    figure, (axes,) = new_figure(8.5, 5.5)
    positions = CONFIDENCES if across == "Confidence" else np.linspace(0, 1, values.shape[1])
    named = len(classes) <= LEGEND_LIMIT
    for number, curve, label in zip(classes, values, labels, strict=False):
        axes.plot(
            positions, curve, lw=1.2, color=chart_colour(number) if named else FAINT, label=label if named else None
        )
    axes.plot(positions, np.ma.masked_invalid(values).mean(axis=0), lw=2.6, color=INK, label=labels[-1])
    axes.set(
        xlim=(0, 1), ylim=(0, 1.02), xlabel=across, ylabel=up, title=f"{up} by {across.lower()}, at IoU {MATCH_IOU}"
    )
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    save_figure(figure, path)


def plot_confusion(path: Path, matching: Matching, metrics: Metrics) -> None:
    counts = matching.confusion(CONFUSION_CONFIDENCE).T  # predicted by true, as YOLOv5 draws it
    commonest = np.argsort([-one.instances for one in metrics.classes], kind="stable")[:CONFUSION_LIMIT]
    shown = [*sorted(commonest), len(metrics.classes)]
    shares = (counts / np.maximum(counts.sum(axis=0), 1))[np.ix_(shown, shown)]
    counts = counts[np.ix_(shown, shown)]
    names = [*(as_text(metrics.classes[number].name) for number in shown[:-1]), "background"]
    side, font_size = min(5.5 + len(shown) / 5, 16), 10 if len(shown) <= 25 else 7
    figure, (axes,) = new_figure(side + 1.2, side)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="Share of the column", shrink=0.8)
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
    axes.set_yticks(range(len(shown)), names, size=font_size)
    axes.set(xlabel="True", ylabel="Predicted", title=f"Counts at confidence {CONFUSION_CONFIDENCE}, IoU {MATCH_IOU}")
    for row, column in np.argwhere(counts) if len(shown) <= 30 else ():
        ink = "white" if shares[row, column] > 0.55 else INK
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink, size=font_size)
    save_figure(figure, path)
