"""The bootstrap of mAP50-95: how far it moves when the split's images are drawn again, with replacement.

A resample is a weight for each image, the number of times that it was drawn. So detections are matched only once.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ioulab.evaluation.matching import IOU_THRESHOLDS, RECALL_POINTS, Ranking
from ioulab.utils.boxes import Floats

RESAMPLES = 1000
CELLS_AT_ONCE = 1_000_000  # bounds the arrays' size, and lets a small class take all resamples in one pass
LEAST_RESAMPLES_AT_ONCE = 50
RECALLS = np.linspace(0, 1, RECALL_POINTS)
COVERAGE = 0.95


def resampled_ap(rankings: Sequence[Ranking]) -> Floats:
    """Return the mAP50-95 of each resample. All models get the same resamples, so results can be subtracted."""
    image_count = rankings[0].image_count
    rng = np.random.default_rng(0)
    results = []
    for chunk in _chunks(RESAMPLES, columns=image_count):
        draws = (rng.integers(image_count, size=image_count) for _ in range(chunk.start, chunk.stop))
        weights = np.stack([np.bincount(draw, minlength=image_count) for draw in draws])
        results.append(weighted_ap(rankings, weights))
    return np.concatenate(results)


def weighted_ap(rankings: Sequence[Ranking], weights: np.ndarray) -> Floats:
    """Return the mAP50-95 for each row of the (resamples, images) weights. A resample with no object gives 0."""
    weights = weights.astype(np.int32)
    ap_sums = np.zeros(len(weights))
    class_counts = np.zeros(len(weights))
    for ranking in rankings:
        images, objects_per_image = np.unique(ranking.object_images, return_counts=True)
        object_counts = weights[:, images] @ objects_per_image
        class_counts += object_counts > 0
        if ranking.tp.any():
            for chunk in _chunks(len(weights), columns=len(ranking.images)):
                ap_sums[chunk] += _class_ap(ranking, weights[chunk], object_counts[chunk].clip(1))
    return np.asarray(ap_sums / class_counts.clip(1))


def _chunks(resamples: int, columns: int) -> list[slice]:
    """Divide the resamples so that a (resamples, columns) array of each chunk stays small."""
    step = max(CELLS_AT_ONCE // columns, LEAST_RESAMPLES_AT_ONCE)
    return [slice(start, min(start + step, resamples)) for start in range(0, resamples, step)]


def _class_ap(ranking: Ranking, weights: np.ndarray, object_counts: np.ndarray) -> Floats:
    """Return one class's AP, averaged over the IoU thresholds, for each resample.

    Precision rises only at a true positive, so it is computed only there. Other detections are only counted.
    """
    end = np.flatnonzero(ranking.tp.any(axis=0)).max(initial=-1) + 1  # nothing after the last true positive matters
    copies = weights[:, ranking.images[:end]]  # (resamples, detections)
    detections_so_far = copies.cumsum(axis=1, dtype=np.int32)
    # A class with few detections has the same matches at most thresholds, so each pattern is computed once.
    patterns = Counter(
        (tp.tobytes(), ignored.tobytes()) for tp, ignored in zip(ranking.tp, ranking.ignored, strict=True)
    )
    total = np.zeros(len(weights))
    for (tp_bytes, ignored_bytes), threshold_count in patterns.items():
        tp_columns = np.flatnonzero(np.frombuffer(tp_bytes, bool))
        ignored_columns = np.flatnonzero(np.frombuffer(ignored_bytes, bool)[:end])

        # These have a column for each true positive.
        tp_so_far = copies[:, tp_columns].cumsum(axis=1)
        ignored_sums = np.pad(copies[:, ignored_columns].cumsum(axis=1), ((0, 0), (1, 0)))
        ignored_so_far = ignored_sums[:, np.searchsorted(ignored_columns, tp_columns)]
        precision = tp_so_far / (detections_so_far[:, tp_columns] - ignored_so_far).clip(1)
        recall = tp_so_far / object_counts[:, None]

        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]  # the best at this recall or above
        points_reached = np.diff(np.searchsorted(RECALLS, recall, "right"), prepend=0)  # of COCO's recall points
        total += threshold_count * (envelope * points_reached).sum(axis=1)
    return total / (IOU_THRESHOLDS * RECALL_POINTS)


def interval(resampled: Floats) -> tuple[float, float]:
    """Return the bounds of the middle 95% of the values."""
    low, high = np.quantile(resampled, ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2))
    return float(low), float(high)


def image_f1(rankings: Sequence[Ranking], confidence: float) -> Floats:
    """Return each image's F1 at that confidence, averaged over COCO's IoU thresholds.

    An image with no objects and no detections gets 1.
    """
    image_count = rankings[0].image_count
    object_images = np.concatenate([ranking.object_images for ranking in rankings])
    object_counts = np.bincount(object_images, minlength=image_count)
    tp_counts = np.zeros((image_count, IOU_THRESHOLDS))
    detection_counts = np.zeros((image_count, IOU_THRESHOLDS))
    for ranking in rankings:
        kept = ranking.scores > confidence
        np.add.at(tp_counts, ranking.images[kept], ranking.tp.T[kept])
        np.add.at(detection_counts, ranking.images[kept], ~ranking.ignored.T[kept])
    box_counts = detection_counts + object_counts[:, None]
    f1 = np.where(box_counts > 0, 2 * tp_counts / box_counts.clip(1), 1)
    return np.asarray(f1.mean(axis=1))
