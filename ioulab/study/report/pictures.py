"""The report's pictures: the images on which the arms differ most, and each arm's heat map of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ioulab.config.options.inference import DETECT_CONFIDENCE, DetectorOptions
from ioulab.datasets.records import Record
from ioulab.imaging.drawing import Marks, Panel, annotate
from ioulab.imaging.images import Pixels, fitted_size, read_image, resize, size_of
from ioulab.imaging.pages.rendering import picture_url
from ioulab.inference.detector import Detector
from ioulab.inference.heat_maps import heat_map
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.system.concurrency import quietly
from ioulab.utils.boxes import Detections

EXAMPLES = 4
EXAMPLE_PIXELS = 440  # along the longer edge
HEAT_IMAGES = 2
HEAT_ARMS = 11


@dataclass(frozen=True)
class Example:
    """Shows one image several times."""

    name: str
    panels: list[tuple[str, str]]  # the caption and the data URL of each


def examples(study: StudyResult) -> list[Example]:
    """Return the images on which the arms' F1 differs most, each with its labels, its best arm and its worst."""
    arms = [arm for arm in study.arms if arm.finished]
    found = []
    for image_index, record in _by_disagreement(study):
        f1_by_arm = [np.mean([score.image_f1[image_index] for score in arm.finished]) for arm in arms]
        best = _TypicalRun.of(study, arms[np.argmax(f1_by_arm)], image_index)
        worst = _TypicalRun.of(study, arms[np.argmin(f1_by_arm)], image_index)
        if best.f1 <= worst.f1:  # the pictures would not show the difference
            continue
        image = read_image(record.path)
        names = study.info.dataset.names
        panels = [(run.caption, _annotated(image, Marks.of_detections(run.detections, names))) for run in (best, worst)]
        found.append(Example(record.path.name, [_labels_panel(study, record, image), *panels]))
        if len(found) == EXAMPLES:
            break
    return found


def heat_maps(study: StudyResult) -> list[Example]:
    """Return a few images, each with its labels and with what each arm's detections in it rest on."""
    records = [record for _, record in islice(_by_disagreement(study), HEAT_IMAGES)]
    images = [read_image(record.path) for record in records]
    found = [
        Example(record.path.name, [_labels_panel(study, record, image)])
        for record, image in zip(records, images, strict=True)
    ]
    arms = [arm for arm in study.arms if arm.usable_weights][:HEAT_ARMS]
    for arm in arms:
        options = DetectorOptions(
            weights=arm.usable_weights, device=str(study.info.local_device), conf_thres=_confidence(arm)
        )
        with quietly():
            detector = Detector(options)
        for example, image in zip(found, images, strict=True):
            heat = heat_map(detector, image, hide_boxes=True)
            size = fitted_size(size_of(heat), (EXAMPLE_PIXELS, EXAMPLE_PIXELS))
            example.panels.append((arm.name, picture_url(resize(heat, size))))
    return found if arms else []


def _confidence(arm: ArmResult) -> float:
    """Return about the confidence at which the arm has its best F1: that of the weakest box which it shows."""
    return min((row[4] for rows in arm.finished[0].shown for row in rows), default=DETECT_CONFIDENCE)


def _by_disagreement(study: StudyResult) -> Iterator[tuple[int, Record]]:
    """Yield the images that have objects, with their indices. Those on which the arms' F1 differs most come first."""
    mean_f1 = [np.mean([score.image_f1 for score in arm.finished], axis=0) for arm in study.arms if arm.finished]
    records = study.info.dataset.splits[study.info.split]
    for image_index in np.argsort(-np.ptp(mean_f1, axis=0), kind="stable").tolist() if mean_f1 else ():
        if not records[image_index].ignored.all():
            yield image_index, records[image_index]


@dataclass(frozen=True)
class _TypicalRun:
    """Holds what the seed whose F1 on an image is nearest to its arm's mean finds there."""

    caption: str
    f1: float
    detections: Detections

    @classmethod
    def of(cls, study: StudyResult, arm: ArmResult, image_index: int) -> _TypicalRun:
        runs = {seed: score for seed, score in zip(study.info.seeds, arm.scores, strict=False) if not score.diverged}
        f1_by_seed = {seed: score.image_f1[image_index] for seed, score in runs.items()}
        mean_f1 = np.mean(list(f1_by_seed.values()))
        seed = min(runs, key=lambda seed: abs(f1_by_seed[seed] - mean_f1))
        detections = runs[seed].detections(image_index)
        found = "" if len(detections) else ", which finds nothing"
        return cls(f"{arm.name}: mean F1 {mean_f1:.2f}. Shown is seed {seed}{found}.", f1_by_seed[seed], detections)


def _labels_panel(study: StudyResult, record: Record, image: Pixels) -> tuple[str, str]:
    return "The labels", _annotated(image, Marks.of_objects(*record.objects(), study.info.dataset.names))


def _annotated(image: Pixels, marks: Marks) -> str:
    panel = Panel(image, marks).fitted(EXAMPLE_PIXELS)
    return picture_url(annotate(panel.pixels, panel.marks))
