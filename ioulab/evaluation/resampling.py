"""How far AP moves when the split's images are drawn again, with replacement. No detection is matched twice."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np

from ioulab.evaluation.matching import Ranking
from ioulab.utils.boxes import Floats

RESAMPLES = 1000
FEWEST_AT_ONCE = 50
CELLS_AT_ONCE = 1_000_000  # resamples times rows: enough that thousands of small classes take one pass each
RECALLS = np.linspace(0, 1, 101)  # where COCO reads the precision
COVERAGE = 0.95


def resampled_ap(rankings: Sequence[Ranking]) -> Floats:
    """(RESAMPLES,). Every model on one split gets the same draws, so that their figures can be subtracted."""
    images = rankings[0].image_count
    random = np.random.default_rng(0)
    counts = (np.bincount(random.integers(images, size=images), minlength=images) for _ in range(RESAMPLES))
    at_once = max(CELLS_AT_ONCE // images, FEWEST_AT_ONCE)
    figures = []
    while weights := list(islice(counts, at_once)):
        figures.append(weighted_ap(rankings, np.stack(weights)))
    return np.concatenate(figures)


def weighted_ap(rankings: Sequence[Ranking], weights: np.ndarray) -> Floats:
    """COCO's AP with each image counted as often as a row of the (n, images) weights says. 0 with no object."""
    weights = weights.astype(np.int32)
    totals, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for ranking in rankings:
        images, counts = np.unique(ranking.object_images, return_counts=True)
        objects = weights[:, images] @ counts
        classes += objects > 0
        if ranking.right.any():
            at_once = max(CELLS_AT_ONCE // len(ranking.images), FEWEST_AT_ONCE)
            for start in range(0, len(weights), at_once):
                rows = slice(start, start + at_once)
                totals[rows] += _class_ap(ranking, weights[rows], objects[rows].clip(1))
    return np.asarray(totals / classes.clip(1))


def _class_ap(ranking: Ranking, weights: np.ndarray, objects: np.ndarray) -> Floats:
    """Precision peaks at right detections alone, so the others are only counted."""
    last_right = np.flatnonzero(ranking.right.any(axis=0)).max(initial=-1)
    copies = weights[:, ranking.images[: last_right + 1]]
    seen, total = copies.cumsum(axis=1, dtype=np.int32), np.zeros(len(weights))
    # A class with few detections fares alike at most thresholds.
    fates = Counter(
        (right.tobytes(), ignored.tobytes()) for right, ignored in zip(ranking.right, ranking.ignored, strict=True)
    )
    for fate, thresholds in fates.items():
        right, ignored = (np.frombuffer(flags, bool) for flags in fate)
        hits, skips = np.flatnonzero(right), np.flatnonzero(ignored[: last_right + 1])
        found = copies[:, hits].cumsum(axis=1)
        skipped = np.pad(copies[:, skips].cumsum(axis=1), ((0, 0), (1, 0)))[:, np.searchsorted(skips, hits)]
        precision = found / (seen[:, hits] - skipped).clip(1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        readings = np.diff(np.searchsorted(RECALLS, found / objects[:, None], "right"), prepend=0)
        total += thresholds * (envelope * readings).sum(axis=1)
    return total / (len(ranking.right) * len(RECALLS))


def interval(resampled: Floats) -> tuple[float, float]:
    low, high = np.quantile(resampled, ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2))
    return float(low), float(high)


def image_f1(rankings: Sequence[Ranking], confidence: float) -> Floats:
    """(images,) F1 above that score, averaged over COCO's IoU thresholds. Finding nothing on nothing gives 1."""
    object_images = np.concatenate([ranking.object_images for ranking in rankings])
    objects = np.bincount(object_images, minlength=rankings[0].image_count)
    right, claimed = np.zeros((2, len(objects), len(rankings[0].right)))
    for ranking in rankings:
        kept = ranking.scores > confidence
        np.add.at(right, ranking.images[kept], ranking.right.T[kept])
        np.add.at(claimed, ranking.images[kept], ~ranking.ignored.T[kept])
    stakes = claimed + objects[:, None]
    return np.asarray(np.where(stakes > 0, 2 * right / stakes.clip(1), 1).mean(axis=1))
