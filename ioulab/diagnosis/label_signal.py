"""What the label audit says of a whole split: two classes that are mixed up, or many objects with no label.

Only confident suspects count: those that the model rates as highly as the better half of that class's labels. A wrongly
labelled object looks like any other of its class, so half of them are confident. The model's own mistakes seldom are.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ioulab.audit.opinion import LEAST_CONFIDENCE
from ioulab.audit.suspects import CLEAR_EVIDENCE, SEEN, Suspect, audit_labels
from ioulab.datasets.records import Record
from ioulab.evaluation.matching import Matching
from ioulab.utils.boxes import Floats, Ints, areas

LEAST_SEEN_LABELS = 10  # with fewer, a class's usual confidence is not known
LEAST_CONFIDENT = 4  # suspects of one pair of classes
LEAST_MIXED_SHARE = 0.04  # of the rarer class's labels
LEAST_UNLABELLED = 10
LEAST_UNLABELLED_SHARE = 0.025  # of all labels


@dataclass(frozen=True)
class Mixup:
    """Holds the labels of one class that the model takes for one other class."""

    labelled: int  # a class id
    seen: int
    label_count: int  # of the labelled class
    suspects: list[Suspect]
    confident_count: int


@dataclass(frozen=True)
class LabelSignal:
    """Holds the disagreements that are too many, and too confident, to be passed over."""

    matching: Matching
    mixups: list[Mixup]  # the largest first
    unlabelled: list[Suspect]  # the confident ones, if they are many
    label_count: int
    suspect_counts: dict[str, int]  # by kind, confident or not

    def cost_of_mixups(self) -> float:
        """Return the mAP50-95 that these images would gain if the mixed-up labels had the model's class."""
        records = list(self.matching.records)
        for mixup in self.mixups:
            for suspect in mixup.suspects:
                classes = records[suspect.image].classes.copy()
                classes[suspect.label] = mixup.seen
                records[suspect.image] = dataclasses.replace(records[suspect.image], classes=classes)
        return self._gain_with(records)

    def cost_of_unlabelled(self) -> float:
        """Return the mAP50-95 that these images would gain if the unlabelled objects were no false alarms."""
        records = list(self.matching.records)
        for suspect in self.unlabelled:
            records[suspect.image] = _with_ignored_object(records[suspect.image], suspect)
        return self._gain_with(records)

    def _gain_with(self, records: list[Record]) -> float:
        before = self.matching
        after = Matching(records, before.image_detections, before.class_count, before.detection_limit)
        return after.coco_metrics()["AP"] - before.coco_metrics()["AP"]


def label_signal(matching: Matching) -> LabelSignal:
    """Audit the labels against the detections that were scored on them."""
    image_detections = [found[found.scores > LEAST_CONFIDENCE] for found in matching.image_detections]
    audit = audit_labels(matching.records, image_detections, CLEAR_EVIDENCE)
    classes = matching.objects.classes[~matching.ignored]
    usual = np.full(matching.class_count, np.inf)  # each class's confidence at its labels
    for class_id in matching.scored_classes:
        supports = audit.supports[(classes == class_id) & (audit.supports > SEEN)]
        if len(supports) >= LEAST_SEEN_LABELS:
            usual[class_id] = np.median(supports)

    label_counts = np.bincount(classes, minlength=matching.class_count)
    mixups = _mixups(audit.suspects, matching.records, label_counts, usual)
    unlabelled = _confident([suspect for suspect in audit.suspects if suspect.kind == "missing"], usual)
    are_many = len(unlabelled) >= max(LEAST_UNLABELLED, LEAST_UNLABELLED_SHARE * len(classes))
    return LabelSignal(matching, mixups, unlabelled if are_many else [], len(classes), audit.counts())


def _confident(suspects: list[Suspect], usual: Floats) -> list[Suspect]:
    return [each for each in suspects if each.found and each.found.confidence >= usual[each.found.class_id]]


def _mixups(all_suspects: list[Suspect], records: Sequence[Record], label_counts: Ints, usual: Floats) -> list[Mixup]:
    by_classes = defaultdict(list)
    for suspect in all_suspects:
        if suspect.kind == "wrong class" and suspect.found and suspect.label is not None:
            labelled = int(records[suspect.image].classes[suspect.label])
            by_classes[labelled, suspect.found.class_id].append(suspect)
    mixups = []
    for (labelled, seen), suspects in by_classes.items():
        count = len(_confident(suspects, usual))
        # A model that has not learnt a class takes its objects for another, however right their labels are.
        is_learnt = np.isfinite(usual[labelled])
        if is_learnt and count >= max(LEAST_CONFIDENT, LEAST_MIXED_SHARE * label_counts[[labelled, seen]].min()):
            mixups.append(Mixup(labelled, seen, int(label_counts[labelled]), suspects, count))
    return sorted(mixups, key=lambda mixup: mixup.confident_count, reverse=True)


def _with_ignored_object(record: Record, suspect: Suspect) -> Record:
    assert suspect.found
    return dataclasses.replace(
        record,
        boxes=np.vstack((record.boxes, suspect.found.box)),
        classes=np.append(record.classes, suspect.found.class_id),
        ignored=np.append(record.ignored, True),
        crowds=np.append(record.crowds, False),
        areas=np.append(record.areas, areas(suspect.found.box)),
    )
