"""Validation images with their labels, their predictions and their mistakes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.evaluation.matching import Matching
from ioulab.imaging.drawing import Marks, Panel, contact_sheet
from ioulab.imaging.images import read_image, write_image

SHEET_IMAGES, WORST_IMAGES = 16, 9
SHOWN_CONFIDENCE = 0.25  # detect.py's default
MISSED, FALSE, FOUND = (235, 45, 75), (255, 150, 0), (0, 190, 110)


def draw_samples(folder: Path, matching: Matching, names: Sequence[str]) -> None:
    labels, predictions = [], []
    for record, found in zip(matching.records[:SHEET_IMAGES], matching.found, strict=False):
        pixels, shown = read_image(record.path), found[found.scores > SHOWN_CONFIDENCE]
        labels.append(Panel.shrunk(pixels, Marks.of_objects(*record.objects(), names), record.path.name))
        predictions.append(Panel.shrunk(pixels, Marks.of_detections(shown, names), record.path.name))
    write_image(folder / "val_batch0_labels.jpg", contact_sheet(labels))
    write_image(folder / "val_batch0_pred.jpg", contact_sheet(predictions))


def draw_worst(path: Path, matching: Matching, names: Sequence[str], confidence: float) -> None:
    """The images with the most missed objects and false alarms. A flawless model gets no picture."""
    objects, detections, outcomes = matching.objects, matching.detections, matching.outcomes
    missed = ~matching.ignored & (outcomes.finder_scores <= confidence)
    false, right = (verdict & (matching.scores > confidence) for verdict in (outcomes.wrong, outcomes.right))
    mistakes = np.bincount(np.append(objects.images[missed], detections.images[false]))
    panels = []
    for image in np.argsort(-mistakes, kind="stable")[: min(WORST_IMAGES, np.count_nonzero(mistakes))]:
        misses = np.flatnonzero(missed & (objects.images == image))
        alarms, hits = (np.flatnonzero(chosen & (detections.images == image)) for chosen in (false, right))
        marks = Marks(
            np.concatenate((objects.boxes[misses], detections.boxes[alarms], detections.boxes[hits])),
            [MISSED] * len(misses) + [FALSE] * len(alarms) + [FOUND] * len(hits),
            [f"missed {names[objects.classes[row]]}" for row in misses]
            + [f"false {names[detections.classes[row]]} {matching.scores[row]:.2f}" for row in alarms]
            + [""] * len(hits),
        )
        source = matching.records[image].path
        title = f"{len(misses)} missed, {len(alarms)} false, {len(hits)} found: {source.name}"
        panels.append(Panel.shrunk(read_image(source), marks, title))
    path.unlink(missing_ok=True)
    if panels:
        write_image(path, contact_sheet(panels))
