"""report.html: one file, with no script and nothing to fetch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ioulab.datasets.records import Record
from ioulab.imaging.drawing import Marks, Panel, annotate
from ioulab.imaging.images import read_image
from ioulab.imaging.pages.rendering import data_url, figure_png, picture_url, render_page
from ioulab.study.arm_diff import arms_table
from ioulab.study.report import charts, summary, wording
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.system.files import write_atomically
from ioulab.utils.boxes import Detections

EXAMPLES = 4
EXAMPLE_PIXELS = 440  # along the longer edge


@dataclass(frozen=True)
class Example:
    """Shows one image on which the arms differ much."""

    name: str
    panels: list[tuple[str, str]]  # the caption and the data URL of each


def write_report(study: StudyResult, path: Path, main_figure: Path) -> None:
    """Write the report to `path`, and its chart of differences to `main_figure`."""
    figures = {}
    if charts.shown_arms(study):
        figures["curves"] = charts.learning_curves(study)
        figures["thresholds"] = charts.by_threshold(study, relative=False)
        figures["sizes"] = charts.by_size(study)
        figures["classes"] = charts.by_class(study)
        figures["errors"] = charts.error_types(study)
    if study.compared:
        figures["differences"] = charts.differences(study)
        figures["threshold_gaps"] = charts.by_threshold(study, relative=True)
    pngs = {name: figure_png(figure) for name, figure in figures.items()}
    if study.compared:
        write_atomically(main_figure, pngs["differences"])
    page = render_page(
        Path(__file__).with_name("report.html"),
        study=study,
        arms=arms_table(*zip(*((arm.name, arm.spec, arm.values) for arm in study.arms), strict=True)),
        wording=wording,
        summary=summary,
        charts={name: data_url(png, "png") for name, png in pngs.items()},
        classes=_class_table(study),
        class_limit=charts.CLASS_LIMIT,
        examples=_examples(study),
    )
    write_atomically(path, page)


def _class_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each arm's mean mAP50-95 on each class, with the header first."""
    rows = [["Class", *(arm.name for arm in charts.shown_arms(study))]]
    for class_id, means in charts.class_means(study).items():
        rows.append([study.info.dataset.names[class_id], *map(wording.points, means)])
    return rows


def _examples(study: StudyResult) -> list[Example]:
    """Return the images on which the arms' F1 differs most, each with its labels, its best arm and its worst."""
    arms = charts.shown_arms(study)
    if len(arms) < 2:
        return []
    dataset = study.info.dataset
    mean_f1 = np.array([np.mean([score.image_f1 for score in arm.finished], axis=0) for arm in arms])  # (arms, images)
    examples: list[Example] = []
    for image_index in np.argsort(-np.ptp(mean_f1, axis=0), kind="stable").tolist():
        record = dataset.splits[study.info.split][image_index]
        boxes, classes = record.objects()
        f1_by_arm = mean_f1[:, image_index]
        best = _TypicalRun.of(study, arms[f1_by_arm.argmax()], image_index)
        worst = _TypicalRun.of(study, arms[f1_by_arm.argmin()], image_index)
        if not len(boxes) or best.f1 <= worst.f1:  # the pictures would be empty, or would not show the difference
            continue
        marked = [("The labels", Marks.of_objects(boxes, classes, dataset.names))]
        marked += [(run.caption, Marks.of_detections(run.detections, dataset.names)) for run in (best, worst)]
        panels = [(caption, _annotated_image(record, marks)) for caption, marks in marked]
        examples.append(Example(record.path.name, panels))
        if len(examples) == EXAMPLES:
            break
    return examples


@dataclass(frozen=True)
class _TypicalRun:
    """Holds what the seed whose F1 on an image is nearest to its arm's mean finds there."""

    caption: str
    f1: float
    detections: Detections

    @classmethod
    def of(cls, study: StudyResult, arm: ArmResult, image_index: int) -> "_TypicalRun":
        runs = {seed: score for seed, score in zip(study.info.seeds, arm.scores, strict=False) if not score.diverged}
        f1_by_seed = {seed: score.image_f1[image_index] for seed, score in runs.items()}
        mean_f1 = np.mean(list(f1_by_seed.values()))
        seed = min(runs, key=lambda seed: abs(f1_by_seed[seed] - mean_f1))
        detections = runs[seed].detections(image_index)
        found = "" if len(detections) else ", which finds nothing"
        return cls(f"{arm.name}: mean F1 {mean_f1:.2f}. Shown is seed {seed}{found}.", f1_by_seed[seed], detections)


def _annotated_image(record: Record, marks: Marks) -> str:
    panel = Panel(read_image(record.path), marks).fitted(EXAMPLE_PIXELS)
    return picture_url(annotate(panel.pixels, panel.marks, 2))
