"""Pairing one image's labels with a model's detections, whatever their classes and however badly they fit."""

from dataclasses import dataclass

import numpy as np

from ioulab.audit.overlaps import overlaps, ramp
from ioulab.datasets.records import Record
from ioulab.utils.boxes import Detections, Floats, Ints

LEAST_IOU = 0.2  # boxes that overlap less are about different objects
FITTING_IOU = (0.4, 0.7)  # over this range a detection comes to confirm a label
OTHER_CLASS_MERIT = 0.5  # a label would rather have a detection of its own class
UNPAIRED = -1


@dataclass(frozen=True)
class Pairing:
    """Says what the model sees at each label of one image."""

    partners: Ints  # (labels,) the index of each label's detection, or UNPAIRED
    ious: Floats  # (labels,) with that detection
    support: Floats  # (labels,) the best confidence of a detection that has the label's class and fits its box


def pair(record: Record, found: Detections) -> Pairing:
    """Give each label one detection at most, and a crowd none. Confident pairs that fit well are made first."""
    labels, detections, ious = overlaps(record.boxes, found.boxes, LEAST_IOU)
    scores = found.scores[detections]
    is_same_class = record.classes[labels] == found.classes[detections]
    support = np.zeros(len(record.boxes))
    np.maximum.at(support, labels, np.where(is_same_class, scores * ramp(ious, FITTING_IOU), 0))

    merits = scores * ious**2 * np.where(is_same_class, 1, OTHER_CLASS_MERIT)
    partners = np.full(len(record.boxes), UNPAIRED)
    partner_ious = np.zeros(len(record.boxes))
    is_taken = np.zeros(len(found), bool)
    for row in np.argsort(-merits, kind="stable"):
        label = labels[row]
        detection = detections[row]
        if partners[label] == UNPAIRED and not is_taken[detection] and not record.crowds[label]:
            partners[label] = detection
            partner_ious[label] = ious[row]
            is_taken[detection] = True
    return Pairing(partners, partner_ious, support)
