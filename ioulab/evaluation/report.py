"""What a validation prints and saves."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ioulab.datasets.records import Record, image_ids
from ioulab.evaluation.contact_sheets import draw_samples, draw_worst
from ioulab.evaluation.limits import limit_notice, most_objects, object_count
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import ClassMetrics, Metrics
from ioulab.system.tables import counted, format_table
from ioulab.utils.boxes import to_xywh

log = logging.getLogger(__name__)
METRIC_NAMES = ("P", "R", "mAP50", "mAP50-95", "mAP75")
CLASS_ROWS_LIMIT = 50  # from this many classes, only --verbose lists them
PLOT_FILES = (  # all that `draw_all` writes
    "PR_curve.png",
    "F1_curve.png",
    "P_curve.png",
    "R_curve.png",
    "confusion_matrix.png",
    "val_batch0_labels.jpg",
    "val_batch0_pred.jpg",
    "worst_misses.jpg",
)


def metric_values(metrics: ClassMetrics) -> tuple[float | None, ...]:
    """Return the metrics in the order of `METRIC_NAMES`. P and R are those at the row's own threshold."""
    return metrics.best_f1_precision, metrics.best_f1_recall, metrics.AP50, metrics.AP, metrics.AP75


def log_table(metrics: Metrics, verbose: bool = False) -> None:
    """Log the overall metrics and each class's, with notes on how to read them."""
    shown = [metrics.overall]
    if verbose or len(metrics.classes) < CLASS_ROWS_LIMIT:
        shown += metrics.classes
    header = ("Class", "Images", "Instances", *METRIC_NAMES, "Threshold", "FA/bg")
    log.info("\n%s", format_table([header, *map(_table_row, shown)]))
    log.info(
        "Threshold: the confidence with the row's best F1. P, R and FA/bg are at that confidence.\n"
        "FA/bg: false alarms per background image (the split has %s).",
        metrics.background_images or "none",
    )


def log_limits(records: Sequence[Record], limits: Iterable[int], max_det: int | None = None) -> None:
    """Log each of the models' detection limits that is not COCO's, and warn if --max-det caps the recall."""
    for limit in sorted(set(limits)):
        if notice := limit_notice(records, limit):
            log.info("%s", notice)
    if max_det and max_det < most_objects(records):
        capped_images = sum(object_count(record) > max_det for record in records)
        log.warning(
            "--max-det %d caps recall and mAP: it is below the number of objects in %s (up to %d). "
            "Leave it out, and the limit follows the data.",
            max_det,
            counted(capped_images, "image"),
            most_objects(records),
        )


def _table_row(metrics: ClassMetrics) -> tuple[object, ...]:
    return (
        metrics.name,
        metrics.images,
        metrics.instances,
        *metric_values(metrics),
        metrics.best_f1_threshold,
        metrics.false_alarms_per_background_image,
    )


def draw_all(folder: Path, matching: Matching, metrics: Metrics) -> None:
    """Write the curves, the confusion matrix and the contact sheets."""
    from ioulab.evaluation.plots import plot_confusion, plot_curves  # matplotlib is slow to import

    names = [class_metrics.name for class_metrics in metrics.classes]
    plot_curves(folder, matching, metrics)
    plot_confusion(folder / "confusion_matrix.png", matching, metrics)
    draw_samples(folder, matching, names)
    draw_worst(folder / "worst_misses.jpg", matching, names, metrics.overall.best_f1_threshold or 0)


def coco_predictions(matching: Matching, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    """Return the detections in COCO's results format."""
    ids = image_ids(matching.records)
    images = matching.detections.images.tolist()
    classes = matching.detections.classes.tolist()
    boxes = to_xywh(matching.detections.boxes).round(4).tolist()
    scores = matching.scores.round(8).tolist()
    return [
        {"image_id": ids[index], "category_id": category_ids[class_id], "bbox": box, "score": score}
        for index, class_id, box, score in zip(images, classes, boxes, scores, strict=True)
    ]
