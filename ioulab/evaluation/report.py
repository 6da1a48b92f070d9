"""What a validation prints and saves."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.datasets.records import image_ids
from ioulab.evaluation.matching import COCO_DETECTIONS, Matching
from ioulab.evaluation.metrics import ClassMetrics, Metrics
from ioulab.evaluation.pictures import draw_samples, draw_worst
from ioulab.system.tables import format_table
from ioulab.utils.boxes import to_xywh

log = logging.getLogger(__name__)
FIGURE_HEADER = ("P", "R", "mAP50", "mAP50-95", "AP75")
CLASS_ROWS_LIMIT = 50
PICTURES = (  # all that `draw_all` writes
    "PR_curve.png",
    "F1_curve.png",
    "P_curve.png",
    "R_curve.png",
    "confusion_matrix.png",
    "val_batch0_labels.jpg",
    "val_batch0_pred.jpg",
    "worst_misses.jpg",
)


def figures(row: ClassMetrics) -> tuple[float | None, ...]:
    return row.P, row.R, row.AP50, row.AP, row.AP75


def log_table(matching: Matching, metrics: Metrics, verbose: bool = False) -> None:
    rows = [metrics.overall, *(metrics.classes if verbose or len(metrics.classes) < CLASS_ROWS_LIMIT else ())]
    header = ("Class", "Images", "Instances", *FIGURE_HEADER, "Threshold", "FA/bg")
    body = [
        (
            row.name,
            row.images,
            row.instances,
            *figures(row),
            row.best_f1_threshold,
            row.false_alarms_per_background_image,
        )
        for row in rows
    ]
    log.info("\n%s", format_table([header, *body]))
    log.info(
        "Threshold: the confidence with the best F1. FA/bg: false alarms per background image there (%s).",
        f"the split has {metrics.background_images or 'none'}",
    )
    limit = matching.detection_limit
    if limit != COCO_DETECTIONS:
        log.info(
            "With tiles, %d detections per image and class are scored, in place of COCO's %d.", limit, COCO_DETECTIONS
        )
    if crowded := sum(np.bincount(record.objects()[1], minlength=1).max() > limit for record in matching.records):
        log.warning(
            "%d images have over %d objects of one class, and mAP scores only that many detections.", crowded, limit
        )


def draw_all(folder: Path, matching: Matching, metrics: Metrics) -> None:
    from ioulab.evaluation.plots import plot_confusion, plot_curves  # matplotlib is slow to import

    names = [one.name for one in metrics.classes]
    plot_curves(folder, matching, metrics)
    plot_confusion(folder / "confusion_matrix.png", matching, metrics)
    draw_samples(folder, matching, names)
    draw_worst(folder / "worst_misses.jpg", matching, names, metrics.overall.best_f1_threshold or 0)


def coco_predictions(matching: Matching, category_ids: Sequence[int]) -> list[dict[str, Any]]:
    ids, found = image_ids(matching.records), matching.detections
    columns = found.images, found.classes, to_xywh(found.boxes).round(4), matching.scores.round(8)
    return [
        {"image_id": ids[image], "category_id": category_ids[kind], "bbox": box, "score": score}
        for image, kind, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]
