"""How well anchors fit a dataset's boxes, and fitting new ones. Sizes and anchors are (n, 2) in pixels."""

from collections.abc import Sequence

import numpy as np

from ioulab.utils.boxes import Floats
from ioulab.utils.head_spec import Anchors, as_anchors

ENOUGH_RECALL = 0.98
HARD_TO_SEE = 8  # pixels on a side, the usual finest stride
SAMPLE_LIMIT = 20_000  # more boxes than this no longer move the anchors
FITTING_ROUNDS = 50
FITTING_STARTS = 8


def size_iou(sizes: Floats, anchors: Floats) -> Floats:
    """Return the (sizes, anchors) IoU of boxes that share a centre."""
    overlap = np.minimum(sizes[:, None], anchors).prod(axis=2)
    return np.asarray(overlap / (sizes.prod(axis=1)[:, None] + anchors.prod(axis=1) - overlap))


def side_ratio(sizes: Floats, anchors: Floats) -> Floats:
    """Return the (sizes, anchors) factor, 1 or more, by which the worse-matched side differs."""
    with np.errstate(divide="ignore"):
        ratio = np.maximum(sizes[:, None] / anchors, anchors / sizes[:, None])
    return np.maximum(ratio[..., 0], ratio[..., 1])


def best_possible_recall(sizes: Floats, anchors: Floats, anchor_t: float) -> float:
    """Return the share of boxes that some anchor fits."""
    return float((side_ratio(sizes, anchors).min(axis=1) < anchor_t).mean())


def fit_anchors(sizes: Floats, count: int, anchor_t: float) -> Floats:
    """Return `count` anchors by rising area: the best of several k-means runs on log sizes. No seed changes them."""
    rng = np.random.default_rng(0)
    # The sizes are jittered as scale augmentation would. That also keeps the anchors apart when all boxes are alike.
    sample = rng.choice(sizes, min(SAMPLE_LIMIT, 20 * len(sizes) + count))
    points = np.log(sample * rng.uniform(0.75, 1.25, (len(sample), 1)))

    def merit(anchors: Floats) -> tuple[float, float]:
        """Rank by recall until that is safely enough, and then by the mean IoU."""
        recall = min(best_possible_recall(sample, anchors, anchor_t), (1 + ENOUGH_RECALL) / 2)
        return recall, float(size_iou(sample, anchors).max(axis=1).mean())

    fits = [np.exp(_k_means(points, count, rng)) for _ in range(FITTING_STARTS)]
    best = max(fits, key=merit)
    return np.asarray(best[best.prod(axis=1).argsort()].round(2))


def _k_means(points: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Return `count` cluster centres. SciPy's k-means draws other starts, so it would change every run's anchors."""
    centres = points[rng.integers(len(points), size=1)]
    while len(centres) < count:  # k-means++: far points are likelier starts, so that rare shapes get an anchor
        squared_distance = np.square(points[:, None] - centres).sum(axis=2).min(axis=1)
        centres = np.vstack((centres, rng.choice(points, p=squared_distance / squared_distance.sum())))
    for _ in range(FITTING_ROUNDS):
        # A point's own squared length is the same for every centre, so it is left out of the distance.
        nearest = (np.square(centres).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        members = np.bincount(nearest, minlength=count)[:, None]
        sums = np.column_stack([np.bincount(nearest, side, count) for side in points.T])
        centres = np.where(members > 0, sums / np.maximum(members, 1), centres)
    return centres


def by_stride(anchors: Floats, strides: Sequence[int]) -> Anchors:
    """Give the levels of (levels, count, 2) anchors to the strides, so that the smallest goes with the finest."""
    rising = anchors[anchors.prod(axis=2).mean(axis=1).argsort(kind="stable")]
    stride_ranks = np.argsort(strides, kind="stable").argsort()
    return as_anchors(rising[stride_ranks].tolist())


def square_anchors(count: int, strides: Sequence[int]) -> Floats:
    """Return (levels, count, 2) stand-ins for a yaml that gives only a count, until they are fitted to a dataset."""
    sides = np.outer(strides, np.geomspace(2, 8, count + 2)[1:-1])
    return np.stack((sides, sides), axis=2)
