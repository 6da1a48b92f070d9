"""How far AP moves when the split's images are drawn again, with replacement. No detection is matched twice."""

from collections.abc import Sequence

import numpy as np

from ioulab.evaluation.matching import Ranking
from ioulab.utils.boxes import Floats

RESAMPLES, AT_ONCE = 1000, 50
RECALLS = np.linspace(0, 1, 101)  # where COCO reads the precision
COVERAGE = 0.95


def resampled_ap(rankings: Sequence[Ranking]) -> Floats:
    """(RESAMPLES,). Every model on one split gets the same draws, so that their figures can be subtracted."""
    images, random = len(rankings[0].objects), np.random.default_rng(0)
    draws = (random.integers(images, size=(AT_ONCE, images)) for _ in range(RESAMPLES // AT_ONCE))
    counts = (np.stack([np.bincount(draw, minlength=images) for draw in some]) for some in draws)
    return np.concatenate([weighted_ap(rankings, weights) for weights in counts])


def weighted_ap(rankings: Sequence[Ranking], weights: np.ndarray) -> Floats:
    """COCO's AP with each image counted as often as a row of the (n, images) weights says. 0 with no object."""
    weights = weights.astype(np.int32)
    totals, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for ranking in rankings:
        objects = weights @ ranking.objects
        totals += _class_ap(ranking, weights, objects.clip(1))
        classes += objects > 0
    return np.asarray(totals / classes.clip(1))


def _class_ap(ranking: Ranking, weights: np.ndarray, objects: np.ndarray) -> Floats:
    """Precision peaks at right detections alone, so the others are only counted."""
    last_right = np.flatnonzero(ranking.right.any(axis=0)).max(initial=-1)
    copies = weights[:, ranking.images[: last_right + 1]]
    seen, total = copies.cumsum(axis=1, dtype=np.int32), np.zeros(len(weights))
    for right, ignored in zip(ranking.right, ranking.ignored, strict=True):
        hits, skips = np.flatnonzero(right), np.flatnonzero(ignored[: last_right + 1])
        found = copies[:, hits].cumsum(axis=1)
        skipped = np.pad(copies[:, skips].cumsum(axis=1), ((0, 0), (1, 0)))[:, np.searchsorted(skips, hits)]
        precision = found / (seen[:, hits] - skipped).clip(1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        readings = np.diff(np.searchsorted(RECALLS, found / objects[:, None], "right"), prepend=0)
        total += (envelope * readings).sum(axis=1)
    return total / (len(ranking.right) * len(RECALLS))


def interval(resampled: Floats) -> tuple[float, float]:
    low, high = np.quantile(resampled, ((1 - COVERAGE) / 2, (1 + COVERAGE) / 2))
    return float(low), float(high)


def image_f1(rankings: Sequence[Ranking], confidence: float) -> Floats:
    """(images,) F1 above that score, averaged over COCO's IoU thresholds. Finding nothing on nothing gives 1."""
    objects = np.sum([ranking.objects for ranking in rankings], axis=0)
    right, claimed = np.zeros((2, len(objects), len(rankings[0].right)))
    for ranking in rankings:
        kept = ranking.scores > confidence
        np.add.at(right, ranking.images[kept], ranking.right.T[kept])
        np.add.at(claimed, ranking.images[kept], ~ranking.ignored.T[kept])
    stakes = claimed + objects[:, None]
    return np.asarray(np.where(stakes > 0, 2 * right / stakes.clip(1), 1).mean(axis=1))
