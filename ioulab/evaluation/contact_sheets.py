"""Validation images, drawn with their labels, their predictions and their mistakes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.config.options.inference import DETECT_CONFIDENCE
from ioulab.evaluation.matching import Matching
from ioulab.imaging.drawing import Marks, Panel, contact_sheet
from ioulab.imaging.images import read_image, write_image
from ioulab.utils.boxes import Ints

SAMPLE_IMAGES = 16
WORST_IMAGES = 9
MISSED_COLOUR = (235, 45, 75)
FALSE_POSITIVE_COLOUR = (255, 150, 0)
TRUE_POSITIVE_COLOUR = (0, 190, 110)


def draw_samples(folder: Path, matching: Matching, names: Sequence[str]) -> None:
    """Draw the split's first images twice: with their labels, and with the detections that detect would keep."""
    label_panels = []
    prediction_panels = []
    for record, detections in zip(matching.records[:SAMPLE_IMAGES], matching.image_detections, strict=False):
        pixels = read_image(record.path)
        boxes, classes = record.objects()
        confident = detections[detections.scores > DETECT_CONFIDENCE]
        label_panels.append(Panel.shrunk(pixels, Marks.of_objects(boxes, classes, names), record.path.name))
        prediction_panels.append(Panel.shrunk(pixels, Marks.of_detections(confident, names), record.path.name))
    write_image(folder / "val_batch0_labels.jpg", contact_sheet(label_panels))
    write_image(folder / "val_batch0_pred.jpg", contact_sheet(prediction_panels))


def draw_worst(path: Path, matching: Matching, names: Sequence[str], confidence: float) -> None:
    """Draw the images with the most missed objects and false positives. With no mistakes, no file is left."""
    object_images = matching.objects.images
    detection_images = matching.detections.images
    is_missed = ~matching.ignored & (matching.matches.object_scores <= confidence)
    is_fp = matching.matches.fp & (matching.scores > confidence)
    is_tp = matching.matches.tp & (matching.scores > confidence)
    mistakes = np.bincount(np.append(object_images[is_missed], detection_images[is_fp]))
    shown_count = min(WORST_IMAGES, np.count_nonzero(mistakes))

    panels = []
    for index in np.argsort(-mistakes, kind="stable")[:shown_count]:
        missed_rows = np.flatnonzero(is_missed & (object_images == index))
        fp_rows = np.flatnonzero(is_fp & (detection_images == index))
        tp_rows = np.flatnonzero(is_tp & (detection_images == index))
        marks = _mistake_marks(matching, names, missed_rows, fp_rows, tp_rows)
        image = matching.records[index].path
        title = f"{len(missed_rows)} missed, {len(fp_rows)} false, {len(tp_rows)} found: {image.name}"
        panels.append(Panel.shrunk(read_image(image), marks, title))
    path.unlink(missing_ok=True)
    if panels:
        write_image(path, contact_sheet(panels))


def _mistake_marks(matching: Matching, names: Sequence[str], missed_rows: Ints, fp_rows: Ints, tp_rows: Ints) -> Marks:
    objects = matching.objects
    detections = matching.detections
    colours = []
    captions = []
    for row in missed_rows:
        colours.append(MISSED_COLOUR)
        captions.append(f"missed {names[objects.classes[row]]}")
    for row in fp_rows:
        colours.append(FALSE_POSITIVE_COLOUR)
        captions.append(f"false {names[detections.classes[row]]} {matching.scores[row]:.2f}")
    for _ in tp_rows:
        colours.append(TRUE_POSITIVE_COLOUR)
        captions.append("")
    boxes = np.concatenate((objects.boxes[missed_rows], detections.boxes[fp_rows], detections.boxes[tp_rows]))
    return Marks(boxes, colours, captions)
