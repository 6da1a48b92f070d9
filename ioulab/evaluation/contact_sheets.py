"""Validation images, drawn with their labels, their predictions and their mistakes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.config.options.inference import DETECT_CONFIDENCE
from ioulab.evaluation.confident_mistakes import Mistake, confident_mistakes
from ioulab.evaluation.matching import Matching
from ioulab.imaging.drawing import WHITE, Marks, Panel, contact_sheet, sample_sheet
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.sample_choice import choose_samples
from ioulab.utils.boxes import Flags, Floats, Ints, Size, areas, intersection

CLOSE_UPS = 20
WHOLE_IMAGES = 5
CLOSE_UP_REACH = 2.5  # a close-up's side, in lengths of its mistake's longer side
LEAST_CLOSE_UP = 64  # pixels
MISSED_COLOUR = (235, 45, 75)
FALSE_POSITIVE_COLOUR = (255, 150, 0)
TRUE_POSITIVE_COLOUR = (0, 190, 110)
MISTAKES_LEGEND = {
    "a label that was missed": MISSED_COLOUR,
    "a false detection": FALSE_POSITIVE_COLOUR,
    "a correct detection": TRUE_POSITIVE_COLOUR,
    "another label, in a close-up": WHITE,
}


def draw_samples(folder: Path, matching: Matching, names: Sequence[str]) -> None:
    """Draw images of every class twice: with their labels, and with the detections above detect's threshold."""
    label_panels = []
    prediction_panels = []
    for index in choose_samples([record.objects()[1] for record in matching.records]):
        record = matching.records[index]
        detections = matching.image_detections[index]
        pixels = read_image(record.path)
        boxes, classes = record.objects()
        confident = detections[detections.scores > DETECT_CONFIDENCE]
        label_panels.append(Panel.shrunk(pixels, Marks.of_objects(boxes, classes, names), record.path.name))
        prediction_panels.append(Panel.shrunk(pixels, Marks.of_detections(confident, names), record.path.name))
    write_image(folder / "val_batch0_labels.jpg", sample_sheet(label_panels))
    write_image(folder / "val_batch0_pred.jpg", sample_sheet(prediction_panels))


def draw_worst(path: Path, matching: Matching, names: Sequence[str], confidence: float) -> None:
    """Draw close-ups of the most confident mistakes, and the images with the most. With none, no file is left."""
    is_missed = ~matching.ignored & (matching.matches.object_scores <= confidence)
    is_fp = matching.matches.fp & (matching.scores > confidence)
    is_tp = matching.matches.tp & (matching.scores > confidence)
    mistakes = confident_mistakes(matching, is_fp, is_missed, CLOSE_UPS)
    panels = [_close_up(matching, names, mistake) for mistake in mistakes]
    panels += _most_mistaken_images(matching, names, is_missed, is_fp, is_tp)
    path.unlink(missing_ok=True)
    if panels:
        write_image(path, contact_sheet(panels, legend=MISTAKES_LEGEND))


def _close_up(matching: Matching, names: Sequence[str], mistake: Mistake) -> Panel:
    """Return the part of an image around one mistake, with the other labels that lie there."""
    record = matching.records[mistake.image]
    missed_rows = np.array([] if mistake.object_row is None else [mistake.object_row], int)
    fp_rows = np.array([] if mistake.detection_row is None else [mistake.detection_row], int)
    own = _mistake_marks(matching, names, missed_rows, fp_rows)
    label_rows = np.flatnonzero((matching.objects.images == mistake.image) & ~matching.ignored)
    others = matching.objects.boxes[np.setdiff1d(label_rows, missed_rows)]
    window = _window_around(own.boxes, record.size)
    marks = own + Marks.plain(others[areas(intersection(others, window.astype(float))) > 0], WHITE)
    left, top, right, bottom = window
    shifted = dataclasses.replace(marks, boxes=marks.boxes - (left, top, left, top))
    return Panel.shrunk(read_image(record.path)[top:bottom, left:right], shifted, f"{mistake.kind}: {record.path.name}")


def _window_around(boxes: Floats, image_size: Size) -> Ints:
    """Return a square around the boxes, as xyxy. It is moved into the image, and cut where the image is smaller."""
    start = boxes[:, :2].min(axis=0)
    end = boxes[:, 2:].max(axis=0)
    side = max(round(CLOSE_UP_REACH * (end - start).max()), LEAST_CLOSE_UP)
    size = np.minimum(side, image_size)
    corner = ((start + end - size) / 2).round().clip(0, image_size - size).astype(int)
    return np.concatenate((corner, corner + size))


def _most_mistaken_images(
    matching: Matching, names: Sequence[str], is_missed: Flags, is_fp: Flags, is_tp: Flags
) -> list[Panel]:
    object_images = matching.objects.images
    detection_images = matching.detections.images
    mistakes = np.bincount(np.append(object_images[is_missed], detection_images[is_fp]))
    shown_count = min(WHOLE_IMAGES, np.count_nonzero(mistakes))
    panels = []
    for index in np.argsort(-mistakes, kind="stable")[:shown_count]:
        missed_rows = np.flatnonzero(is_missed & (object_images == index))
        fp_rows = np.flatnonzero(is_fp & (detection_images == index))
        found = Marks.plain(matching.detections.boxes[is_tp & (detection_images == index)], TRUE_POSITIVE_COLOUR)
        marks = _mistake_marks(matching, names, missed_rows, fp_rows) + found
        image = matching.records[index].path
        title = f"{len(missed_rows)} missed, {len(fp_rows)} false, {len(found.boxes)} found: {image.name}"
        panels.append(Panel.shrunk(read_image(image), marks, title))
    return panels


def _mistake_marks(matching: Matching, names: Sequence[str], missed_rows: Ints, fp_rows: Ints) -> Marks:
    objects = matching.objects
    detections = matching.detections
    missed_labels = [f"missed {names[objects.classes[row]]}" for row in missed_rows]
    false_labels = [f"false {names[detections.classes[row]]}" for row in fp_rows]
    false_scores = [f"{matching.scores[row]:.2f}" for row in fp_rows]
    missed = Marks(objects.boxes[missed_rows], [MISSED_COLOUR] * len(missed_rows), missed_labels)
    false = Marks(detections.boxes[fp_rows], [FALSE_POSITIVE_COLOUR] * len(fp_rows), false_labels, false_scores)
    return missed + false
