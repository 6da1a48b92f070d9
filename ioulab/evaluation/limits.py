"""The limits on the detections that are scored. They are COCO's, unless a split's images are too crowded for those.

A limit holds for a whole split, as COCO's `maxDets` does. So it tells a model nothing about any one image.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ioulab.datasets.records import Record
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import areas, intersection

COCO_DETECTIONS = 100  # COCO scores this many per image and class
DETECTIONS_PER_OBJECT = 3  # a real detector ranks false alarms and duplicates above its last true positives
CANDIDATES_PER_DETECTION = 100  # NMS starts from this many


def object_count(record: Record) -> int:
    """Count an image's objects. Difficult ones are included, as a detector spends detections on them too."""
    return len(record.crowds) - int(np.count_nonzero(record.crowds))


def most_objects(records: Sequence[Record]) -> int:
    """Return the number of objects in the most crowded image."""
    return max(map(object_count, records))


def is_crowded(records: Sequence[Record]) -> bool:
    """Tell whether an image has more objects than COCO's limit."""
    return most_objects(records) > COCO_DETECTIONS


def detection_limit(records: Sequence[Record], predictor: Predictor | None = None) -> int:
    """Return how many detections per image and class are scored. The predictor gives the tiles and --max-det."""
    limit = COCO_DETECTIONS
    if predictor:
        limit *= max(len(predictor.letterboxes(size)) for size in {record.size for record in records})
    if not is_crowded(records):
        return limit
    given = predictor.image_limit if predictor else None
    return max(limit, given or DETECTIONS_PER_OBJECT * most_objects(records))


def fitted_to_split(predictor: Predictor, records: Sequence[Record]) -> Predictor:
    """Return the predictor with NMS limits that leave room for the split's objects. A given --max-det stays."""
    crowded_records = [record for record in records if object_count(record) > COCO_DETECTIONS]
    if not crowded_records:
        return predictor
    needed = DETECTIONS_PER_OBJECT * max(_most_objects_in_a_view(record, predictor) for record in crowded_records)
    usual = predictor.nms_config
    fitted = dataclasses.replace(
        usual,
        max_detections=predictor.image_limit or _raised(usual.max_detections, needed),
        max_candidates=_raised(usual.max_candidates, CANDIDATES_PER_DETECTION * needed),
    )
    return predictor.with_nms(fitted)


def _most_objects_in_a_view(record: Record, predictor: Predictor) -> int:
    """Count the objects in the image, or in its most crowded tile."""
    boxes = record.boxes[~record.crowds]
    windows = (letterbox.window() for letterbox in predictor.letterboxes(record.size))
    return max(int(np.count_nonzero(areas(intersection(boxes, window)))) for window in windows)


def _raised(limit: int | None, least: int) -> int | None:
    return None if limit is None else max(limit, least)


def limit_notice(records: Sequence[Record], limit: int | None = None) -> str | None:
    """Return a sentence on how the split's limit differs from COCO's, or None if it does not.

    `limit` is the scores' own `detection_limit`. The default is that of whole images with no --max-det.
    """
    limit = limit or detection_limit(records)
    if limit == COCO_DETECTIONS:
        return None
    reason = f"As an image has {most_objects(records):,} objects" if is_crowded(records) else "With tiles"
    return f"{reason}, up to {limit:,} detections per image and class are scored, in place of COCO's {COCO_DETECTIONS}."
