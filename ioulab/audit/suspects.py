"""Ranking the places where a model and the labels disagree, by how likely the label is to be the one at fault.

A model that was trained on the labels will do: it learns the rule from thousands of them sooner than each exception.
The constants were chosen on planted errors, with other seeds than those that benchmarks/label_audit.py reports.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy.ndimage import uniform_filter1d

from ioulab.audit.overlaps import ramp, share_within
from ioulab.audit.pairing import FITTING_IOU, UNPAIRED, Pairing, pair
from ioulab.config.options.inference import DETECT_CONFIDENCE
from ioulab.datasets.records import Record
from ioulab.utils.boxes import Detections, Floats, areas, pairwise_iou

Kind = Literal["missing", "wrong class", "loose box", "nothing there"]
KINDS: tuple[Kind, ...] = get_args(Kind)
LEAST_EVIDENCE = 0.1  # against a label; weaker doubts are not listed
CLEAR_EVIDENCE = 0.3  # a missing label needs this much, as a model has no end of weak detections
SEEN = 0.05  # a label with this much support was seen by the model
SIMILAR_LABELS = 60  # this many of a class, the nearest in size, tell how well the model sees such objects
CLEAR_CONFIDENCE = 0.15  # from here on a detection is more than noise
USUAL_SUPPORT = (0, 0.8)  # over this range, as a share of what similar labels get, the model comes to be sure

# Each range turns an overlap into a weight from 0 to 1.
TOUCHING_IOU = (0.1, 0.5)
SAME_OBJECT_IOU = (0.3, 0.6)
TIGHT_IOU = (0.5, 0.8)
DUPLICATE_IOU = (0.45, 0.65)
INSIDE_SHARE = (0.6, 0.9)
IN_IGNORED_REGION = 0.5  # a detection with this share of its area in one is excused

# These factors lower the evidence where the model is often the one at fault.
MISSING_WEIGHT = 0.8
PART_WEIGHT = 0.2  # a detection within an object of its class is mostly a part of that object
FURTHER_MISSING_WEIGHT = 0.7  # the first row sends the reviewer to the image anyway
SHIFTED_WEIGHT = 0.6  # a label that cuts the model's box is less sure to be wrong than one that holds it
SOMETHING_NEAR_WEIGHT = 0.75
UNSURE_WEIGHT = 0.8
HALVING_RANK = 20  # a kind's score is halved at this rank, as a common disagreement is more a habit than a slip


class Found(NamedTuple):
    """This is one of the model's detections."""

    box: Floats
    class_id: int
    confidence: float

    @classmethod
    def at(cls, found: Detections, index: int) -> "Found":
        """Return that one of the detections."""
        return cls(found.boxes[index], int(found.classes[index]), float(found.scores[index]))


@dataclass(frozen=True)
class Suspect:
    """This is one place where a label may be wrong."""

    kind: Kind
    score: float  # from 0 to 1; it orders the suspects, and is no probability
    image: int  # the index of the record
    label: int | None  # the index in the record, unless the label is missing
    found: Found | None  # unless the model sees nothing


@dataclass(frozen=True)
class Audit:
    """Holds the suspects, best first, and how far the model agrees with the labels at all."""

    suspects: list[Suspect]
    supports: Floats  # of each label that is not ignored: see `Pairing`

    def counts(self) -> dict[str, int]:
        """Return the number of suspects of each kind."""
        counts = Counter(suspect.kind for suspect in self.suspects)
        return {kind: counts[kind] for kind in KINDS}


def audit_labels(
    records: Sequence[Record], image_detections: Sequence[Detections], least_evidence: float = LEAST_EVIDENCE
) -> Audit:
    """Compare each image's labels with its detections, which have the labels' class ids and are sorted best first."""
    pairings = [pair(record, found) for record, found in zip(records, image_detections, strict=True)]
    is_counted = ~np.concatenate([record.ignored for record in records])
    supports = np.concatenate([pairing.support for pairing in pairings])
    doubts = _doubts(records, supports)
    suspects: list[Suspect] = []
    for image, (record, found, pairing) in enumerate(zip(records, image_detections, pairings, strict=True)):
        verdicts = _label_verdicts(image, record, found, pairing, doubts[image])
        suspects += (verdict for verdict in verdicts if verdict.score >= least_evidence)
        suspects += _missing_labels(image, record, found, pairing)
    return Audit(_ranked(suspects), supports[is_counted])


def _doubts(records: Sequence[Record], supports: Floats) -> list[Floats]:
    """Return, for each image's labels, the evidence that nothing is there.

    It is strong where the model sees nothing though it sees similar labels. A model that has learnt a wrong label by
    heart is still less sure of it than usual, which is weak evidence.
    """
    recall = _mean_of_similar(records, (supports > SEEN).astype(float))
    usual = np.maximum(_mean_of_similar(records, supports), CLEAR_CONFIDENCE)
    unseen = 1 - ramp(supports, (0, CLEAR_CONFIDENCE))
    unsure = 1 - ramp(supports / usual, USUAL_SUPPORT)
    doubts = np.sqrt(recall) * np.maximum(unseen, UNSURE_WEIGHT * unsure)
    return np.split(doubts, np.cumsum([len(record.boxes) for record in records])[:-1])


def _mean_of_similar(records: Sequence[Record], values: Floats) -> Floats:
    """Return, for each label, the mean value of the labels of its class that have about its size."""
    classes = np.concatenate([np.where(record.ignored, -1, record.classes) for record in records])
    sizes = np.concatenate([areas(record.boxes) / max(record.size) ** 2 for record in records])
    order = np.lexsort((sizes, classes))
    means = np.zeros(len(classes))
    for rows in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        means[rows] = uniform_filter1d(values[rows], SIMILAR_LABELS).clip(0)
    return means


def _label_verdicts(
    image: int, record: Record, found: Detections, pairing: Pairing, doubts: Floats
) -> Iterator[Suspect]:
    """Yield what is most likely wrong with each label: its class, its box, or that nothing is there."""
    for label in np.flatnonzero(~record.ignored).tolist():
        suspect = Suspect("nothing there", float(doubts[label]), image, label, None)
        if pairing.partners[label] != UNPAIRED:
            suspect = _beside_detection(suspect, record, pairing, Found.at(found, pairing.partners[label]))
        yield suspect


def _beside_detection(unseen: Suspect, record: Record, pairing: Pairing, found: Found) -> Suspect:
    """Judge a label that has a detection. `unseen` is the verdict that it would get with none."""
    label = unseen.label
    iou = pairing.ious[label]
    if found.class_id == record.classes[label]:
        kind: Kind = "loose box"
        is_inside = ramp(share_within(found.box, record.boxes[label]), INSIDE_SHARE)
        evidence = math.sqrt(found.confidence) * (1 - ramp(iou, TIGHT_IOU)) * _weight(1 - is_inside, SHIFTED_WEIGHT)
    else:
        kind = "wrong class"
        lead = max(found.confidence - float(pairing.support[label]), 0)
        evidence = math.sqrt(lead) * ramp(iou, SAME_OBJECT_IOU)
    presence = ramp(found.confidence * ramp(iou, TOUCHING_IOU), (0, CLEAR_CONFIDENCE))
    score = float(max(evidence, unseen.score * _weight(presence, SOMETHING_NEAR_WEIGHT)))
    if presence < 1 and evidence < score:
        return dataclasses.replace(unseen, score=score)
    if kind == "loose box" and evidence < score and iou >= FITTING_IOU[1]:  # the box fits, but the model is unsure
        kind = "nothing there"
    return dataclasses.replace(unseen, kind=kind, score=score, found=found)


def _missing_labels(image: int, record: Record, found: Detections, pairing: Pairing) -> Iterator[Suspect]:
    """Yield the detections that are neither a labelled object, nor a part of one, nor in an ignored region."""
    paired = pairing.partners[pairing.partners != UNPAIRED]
    is_object = ~record.crowds
    boxes = np.concatenate((record.boxes[is_object], found.boxes[paired]))
    classes = np.concatenate((record.classes[is_object], found.classes[paired]))
    weight = 1.0
    for index in np.setdiff1d(np.flatnonzero(found.scores >= DETECT_CONFIDENCE), paired):
        candidate = Found.at(found, index)
        regions = record.boxes[record.ignored & (record.classes == candidate.class_id)]
        if share_within(candidate.box, regions).max(initial=0) >= IN_IGNORED_REGION:
            continue
        is_duplicate = ramp(pairwise_iou(candidate.box[None], boxes).max(initial=0), DUPLICATE_IOU)
        is_part = ramp(share_within(candidate.box, boxes[classes == candidate.class_id]).max(initial=0), INSIDE_SHARE)
        strength = MISSING_WEIGHT * math.sqrt(candidate.confidence)
        evidence = float(strength * (1 - is_duplicate) * _weight(is_part, PART_WEIGHT))
        if evidence >= CLEAR_EVIDENCE:
            yield Suspect("missing", weight * evidence, image, None, candidate)
            boxes = np.vstack((boxes, candidate.box))
            classes = np.append(classes, candidate.class_id)
            weight = FURTHER_MISSING_WEIGHT


def _weight(degree: Floats, full_weight: float) -> Floats:
    """Return 1 where the degree is 0, and `full_weight` where it is 1."""
    return 1 + (full_weight - 1) * degree


def _ranked(suspects: list[Suspect]) -> list[Suspect]:
    """Return the suspects best first. Each lowers the scores of the weaker ones of its kind, so no kind floods all."""
    by_score = attrgetter("score")
    earlier: Counter[Kind] = Counter()
    ranked = []
    for suspect in sorted(suspects, key=by_score, reverse=True):
        ranked.append(dataclasses.replace(suspect, score=suspect.score / (1 + earlier[suspect.kind] / HALVING_RANK)))
        earlier[suspect.kind] += 1
    return sorted(ranked, key=by_score, reverse=True)
