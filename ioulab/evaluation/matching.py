"""COCO's matching and its twelve figures, by hotcoco."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import hotcoco
import numpy as np

from ioulab.datasets.records import Record, image_ids
from ioulab.utils.boxes import Detections, Flags, Floats, Ints, to_xywh

COCO_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
COCO_DETECTIONS = 100  # per image and class
AT_IOU_50, AT_IOU_75 = 0, 5
SIZES = (1, 2, 3)  # small, medium and large, after all
MATCH_IOU = 0.5  # of every figure that is not COCO's
# COCO ignores an object outside the size range, and what matches it by plain IoU: VOC's rule for `difficult`.
BEYOND_ALL_SIZES = 1e11
ERROR_TYPES = {
    "Loc": "localisation",
    "Cls": "class",
    "Both": "class and place",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


@dataclass(frozen=True)
class Table:
    """Objects or detections of a whole split, a row each, in image order."""

    images: Ints
    classes: Ints
    boxes: Floats

    @classmethod
    def join(cls, parts: Sequence[Record] | Sequence[Detections]) -> "Table":
        images = np.repeat(np.arange(len(parts)), [len(part.boxes) for part in parts])
        classes, boxes = [part.classes for part in parts], [part.boxes for part in parts]
        return cls(images, np.concatenate(classes), np.concatenate(boxes, dtype=np.float64))


@dataclass(frozen=True)
class Outcomes:
    """The matches at IoU 0.5. A detection that is neither right nor wrong lies on an ignored object."""

    right: Flags  # per detection
    wrong: Flags  # per detection
    finder_scores: Floats  # per object: the score of the detection that found it, or 0


@dataclass(frozen=True)
class Ranking:
    """The scored detections of one class, best first, and how each fares at each of COCO's IoU thresholds."""

    images: Ints  # (detections,)
    scores: Floats
    right: Flags  # (thresholds, detections)
    ignored: Flags  # (thresholds, detections)
    objects: Ints  # (images,) how many count


class Matching:
    def __init__(
        self, records: Sequence[Record], found: Sequence[Detections], class_count: int, tiles: int = 1
    ) -> None:
        """COCO's limit on detections is raised in step with the most `tiles` that an image was cut into."""
        self.records, self.found, self.class_count = records, found, class_count
        self.objects, self.detections = Table.join(records), Table.join(found)
        self.ignored = np.concatenate([record.ignored for record in records])
        self.scores = np.concatenate([one.scores for one in found], dtype=np.float64)
        self.detection_limit = COCO_DETECTIONS * tiles
        self._coco = self._pose(slice(None), slice(None))
        self._coco.evaluate()
        self._coco.accumulate()
        tables = self._coco.eval or {}
        # (IoU thresholds 0.5 to 0.95, [101 recalls,] classes, sizes, detection limits); -1 where there is no object.
        self._precision, self._recall = np.asarray(tables["precision"])[..., -1], np.asarray(tables["recall"])

    def _pose(self, object_rows: slice | Flags, detection_rows: slice | Flags) -> hotcoco.COCOeval:
        objects, detections = self.objects, self.detections
        rank = np.argsort(np.argsort(image_ids(self.records)))  # COCO orders equal scores by image id
        areas = np.where(self.ignored, BEYOND_ALL_SIZES, np.concatenate([record.areas for record in self.records]))
        truth = hotcoco.COCO.from_arrays(
            [{"id": number} for number in range(len(self.records))],
            [{"id": number, "name": str(number)} for number in range(self.class_count)],
            rank[objects.images[object_rows]],
            objects.classes[object_rows],
            to_xywh(objects.boxes[object_rows]),
            area=areas[object_rows],
            iscrowd=np.concatenate([record.crowds for record in self.records])[object_rows],
        )
        rows = np.column_stack((rank[detections.images], to_xywh(detections.boxes), self.scores, detections.classes))
        evaluation = hotcoco.COCOeval(truth, truth.load_res(rows[detection_rows]), "bbox")
        evaluation.params.max_dets = [1, 10, self.detection_limit]
        return evaluation

    def coco_figures(self) -> dict[str, float]:
        """-1 where the split has no object of that size, as COCO writes it."""
        precision, recall = self.precision, self._recall
        parts = [precision, precision[AT_IOU_50], precision[AT_IOU_75], *(self._precision[..., size] for size in SIZES)]
        parts += [*(recall[..., 0, limit] for limit in range(3)), *(recall[..., size, -1] for size in SIZES)]
        means = [float(part[part >= 0].mean()) if (part >= 0).any() else -1.0 for part in parts]
        return dict(zip(COCO_KEYS, means, strict=True))

    @property
    def precision(self) -> Floats:
        """(IoU thresholds, 101 recalls, classes), for objects of all sizes."""
        return self._precision[..., 0]

    @cached_property
    def outcomes(self) -> Outcomes:
        diagnosis = self._coco.image_diagnostics(MATCH_IOU, score_thr=1.0)
        status, finders = diagnosis["dt_status"], diagnosis["gt_match"]  # by id, which counts rows from 1
        verdicts = np.array([status.get(number, "") for number in range(1, len(self.scores) + 1)], str)
        finder_ids = [finders.get(number, 0) for number in range(1, len(self.ignored) + 1)]
        return Outcomes(verdicts == "tp", verdicts == "fp", np.append(0, self.scores)[finder_ids])

    def rankings(self) -> Iterator[Ranking]:
        """For each class that has objects. One class at a time, as hotcoco hands its matches over as Python lists."""
        for kind in np.unique(self.objects.classes[~self.ignored]):
            objects, detections = self.objects.classes == kind, self.detections.classes == kind
            coco = self._pose(objects, detections)
            coco.params.area_rng, coco.params.area_rng_lbl = coco.params.area_rng[:1], ["all"]
            coco.evaluate()
            parts = sorted((one for one in coco.eval_imgs if one and one["dtIds"]), key=lambda one: one["image_id"])
            rows = np.flatnonzero(detections)[[number - 1 for one in parts for number in one["dtIds"]]]
            order = np.argsort(-self.scores[rows], kind="stable")
            matched, ignored = (
                np.hstack([np.zeros((len(self.precision), 0), bool), *(one[key] for one in parts)])[:, order]
                for key in ("dtMatched", "dtIgnore")
            )
            counts = np.bincount(self.objects.images[objects & ~self.ignored], minlength=len(self.records))
            rows = rows[order]
            yield Ranking(self.detections.images[rows], self.scores[rows], matched & ~ignored, ignored, counts)

    def confusion(self, confidence: float) -> Ints:
        """(true, predicted) counts, with the background last."""
        return np.asarray(self._counted().confusion_matrix(MATCH_IOU, len(self.scores) + 1, confidence)["matrix"], int)

    def error_costs(self) -> dict[str, float]:
        """The AP50 that mending each type of error alone would gain, by TIDE's definitions."""
        coco = self._counted()
        coco.evaluate()
        gains = coco.tide_errors(MATCH_IOU)["delta_ap"]
        return {name: float(gains[key]) for key, name in ERROR_TYPES.items()}

    def _counted(self) -> hotcoco.COCOeval:
        """Without the ignored objects and what lies on them."""
        return self._pose(~self.ignored, self.outcomes.right | self.outcomes.wrong)
