"""The two layouts of an anchor-free head's exports, which are Ultralytics'. Nothing here needs torch."""

import numpy as np

from ioulab.models.heads.export_layout import (
    NOT_PIXELS,
    SMALLEST_SIDE,
    ForeignLayout,
    Shape,
    are_pixels,
    fault_in_probabilities,
    largest_row_gap,
)
from ioulab.utils.boxes import Candidates, Floats, Size, from_cxcywh, sizes

BOX = slice(0, 4)
CENTRE = slice(0, 2)
FIRST_CLASS = 4  # of `SlotsLastLayout`
SCORE = 4  # of `DetectionsLayout`
CLASS_ID = 5
DETECTIONS = 300  # the rows of an NMS-free export


class _AnchorFreeLayout(ForeignLayout):
    """What both layouts share."""

    @property
    def logit_names(self) -> list[str]:
        # Boxes and classes stay apart, as they share no 8-bit scale.
        return [f"{tower}_{name}" for name in super().logit_names for tower in ("box", "class")]

    @property
    def foreign_metadata(self) -> dict[str, str]:
        return {"task": "detect", "end2end": str(self.IS_NMS_FREE)}


class SlotsLastLayout(_AnchorFreeLayout):
    """The usual layout: a column per slot, of cx, cy, w and h in pixels and the class scores."""

    @property
    def shape(self) -> Shape:
        return FIRST_CLASS + self.classes, None

    def candidates(self, output: Floats, confidence: float) -> Candidates:
        rows = self._rows_above(output, confidence).astype(np.float32, copy=False)
        return Candidates(from_cxcywh(rows[:, BOX]), rows[:, FIRST_CLASS:])

    def largest_gap(self, outputs: Floats, expected: Floats) -> float:
        return largest_row_gap(outputs.mT, expected.mT)

    def slot_scores(self, outputs: Floats) -> Floats:
        return np.asarray(outputs[..., FIRST_CLASS:, :].max(axis=-2))

    def fault_in_trial(self, output: Floats, input_size: Size, has_names: bool) -> str | None:
        return fault_in_probabilities(output[FIRST_CLASS:]) or (None if are_pixels(output[CENTRE]) else NOT_PIXELS)

    def fault_in_scores(self, output: Floats, confidence: float) -> str | None:
        return fault_in_probabilities(self._rows_above(output, confidence)[:, FIRST_CLASS:])

    def _rows_above(self, output: Floats, confidence: float) -> Floats:
        return output.T[self.slot_scores(output) > confidence]


class DetectionsLayout(_AnchorFreeLayout):
    """The layout that needs no NMS: a row per detection, of x1, y1, x2, y2, the score and the class, best first."""

    IS_NMS_FREE = True

    @property
    def shape(self) -> Shape:
        return DETECTIONS if self.spec else None, CLASS_ID + 1

    def candidates(self, output: Floats, confidence: float) -> Candidates:
        rows = output[output[:, SCORE] > confidence].astype(np.float32, copy=False)
        scores = np.zeros((len(rows), self.classes), np.float32)
        scores[np.arange(len(rows)), rows[:, CLASS_ID].astype(int)] = rows[:, SCORE]
        return Candidates(rows[:, BOX], scores)

    def largest_gap(self, outputs: Floats, expected: Floats) -> float:
        return float(np.max([_detections_gap(*of_image) for of_image in zip(outputs, expected, strict=True)]))

    def slot_scores(self, outputs: Floats) -> Floats:
        return outputs[..., SCORE]

    def fault_in_trial(self, output: Floats, input_size: Size, has_names: bool) -> str | None:
        is_empty = not output.any()  # as after an NMS inside the file
        return self._fault_in_rows(output) or (None if is_empty or are_pixels(output[:, BOX]) else NOT_PIXELS)

    def fault_in_scores(self, output: Floats, confidence: float) -> str | None:
        return self._fault_in_rows(output[output[:, SCORE] > confidence])

    def _fault_in_rows(self, rows: Floats) -> str | None:
        if not np.isin(rows[:, CLASS_ID], np.arange(self.classes)).all():
            return "its last column is not the number of a class"
        return fault_in_probabilities(rows[:, SCORE])


def best_detections(boxes: Floats, scores: Floats) -> Floats:
    """Return one image's `DetectionsLayout` from its (slots, 4) boxes and (slots, classes) scores."""
    best = np.argsort(-scores, axis=None, kind="stable")[:DETECTIONS]
    slots, classes = np.unravel_index(best, scores.shape)
    rows = np.column_stack((boxes[slots], scores[slots, classes], classes)).astype(np.float32)
    return np.pad(rows, ((0, DETECTIONS - len(rows)), (0, 0)))


def _detections_gap(rows: Floats, expected: Floats) -> float:
    """Compare each expected row with its nearest, as rounding reorders rows whose scores are nearly equal."""
    gaps = np.abs(expected[:, None] - rows)
    gaps[..., BOX] /= np.tile(sizes(expected[:, None, BOX]).clip(SMALLEST_SIDE), 2)
    to_nearest = gaps.max(axis=2).min(axis=1)
    # A row that is missing counts by how far its score was above the lowest, since it may have been cut off.
    scores = expected[:, SCORE]
    above_cut = (scores - scores.min()) / scores.clip(np.finfo(np.float16).tiny)
    return float(np.maximum(np.minimum(to_nearest, above_cut), np.abs(rows[:, SCORE] - scores)).max())
