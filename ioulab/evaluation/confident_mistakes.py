"""A model's most confident mistakes of each kind. Many of them are errors in the labels."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ioulab.evaluation.matching import MATCH_IOU, Matching
from ioulab.utils.boxes import Flags, Floats, Ints, areas, pairwise_iou

Kind = Literal["false", "wrong class", "misplaced", "missed"]
KINDS: tuple[Kind, ...] = ("false", "wrong class", "misplaced", "missed")
MISPLACED_IOU = 0.2  # from this overlap, a false detection is taken for an attempt at a missed object of its class
MOST_FALSE_DETECTIONS = 2000  # only the best that many are looked at


class Mistake(NamedTuple):
    """A false detection, a missed object, or a pair of them that belong together."""

    kind: Kind
    image: int
    detection_row: int | None
    object_row: int | None


def confident_mistakes(matching: Matching, is_false: Flags, is_missed: Flags, count: int) -> list[Mistake]:
    """Return up to `count` mistakes, grouped by kind and the most confident first.

    The kinds take turns, and an image gives one of each kind at most. So no kind and no crowd can fill the list.
    """
    of_detections = list(_false_detections(matching, is_false, is_missed))
    explained = {mistake.object_row for mistake in of_detections}
    of_objects = (
        Mistake("missed", int(matching.objects.images[row]), None, row)
        for row in _least_expected_misses(matching, is_missed).tolist()
        if row not in explained
    )
    by_kind: dict[Kind, dict[int, Mistake]] = defaultdict(dict)
    for mistake in (*of_detections, *of_objects):
        by_kind[mistake.kind].setdefault(mistake.image, mistake)
    ranked = [(rank, mistake) for kind in KINDS for rank, mistake in enumerate(by_kind[kind].values())]
    chosen = sorted(ranked, key=lambda pair: pair[0])[:count]
    return sorted((mistake for _, mistake in chosen), key=lambda mistake: KINDS.index(mistake.kind))


def _false_detections(matching: Matching, is_false: Flags, is_missed: Flags) -> Iterator[Mistake]:
    """Yield the false detections, best first, each with the missed object that it may be an attempt at."""
    objects = matching.objects
    detections = matching.detections
    false_rows = np.flatnonzero(is_false)
    best_first = false_rows[np.argsort(-matching.scores[false_rows], kind="stable")]
    for row in best_first[:MOST_FALSE_DETECTIONS].tolist():
        image = int(detections.images[row])
        image_rows = np.arange(*np.searchsorted(objects.images, (image, image + 1)))
        missed_rows = image_rows[is_missed[image_rows]]
        iou = pairwise_iou(detections.boxes[row : row + 1], objects.boxes[missed_rows])[0]
        is_same_class = objects.classes[missed_rows] == detections.classes[row]
        is_attempt = iou >= np.where(is_same_class, MISPLACED_IOU, MATCH_IOU)
        if is_attempt.any():
            nearest = np.where(is_attempt, iou, 0).argmax()
            kind: Kind = "misplaced" if is_same_class[nearest] else "wrong class"
            yield Mistake(kind, image, row, int(missed_rows[nearest]))
        else:
            yield Mistake("false", image, row, None)


def _least_expected_misses(matching: Matching, is_missed: Flags) -> Ints:
    """Return the missed objects, first those that score furthest below the others of their class and size.

    By their scores alone, the first would be the tiny objects that the model never finds.
    """
    rows = np.flatnonzero(~matching.ignored)
    scores = matching.matches.object_scores[rows]
    sides = np.sqrt(areas(matching.objects.boxes[rows]))
    octaves = np.log2(np.maximum(sides, 1)).astype(int)
    usual_for_size = _mean_of_others(scores, octaves, prior=0)
    class_and_size = octaves * matching.class_count + matching.objects.classes[rows]
    shortfalls = _mean_of_others(scores, class_and_size, prior=usual_for_size) - scores
    ranked = rows[np.argsort(-shortfalls, kind="stable")]
    return np.asarray(ranked[is_missed[ranked]])


def _mean_of_others(values: Floats, groups: Ints, prior: Floats | float) -> Floats:
    """Return, for each value, the mean of its group with the prior in its own place."""
    return np.asarray((np.bincount(groups, values)[groups] - values + prior) / np.bincount(groups)[groups])
