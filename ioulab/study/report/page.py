"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ioulab import __version__
from ioulab.datasets.records import Record
from ioulab.imaging.charts import save_figure
from ioulab.imaging.drawing import Marks, Panel, annotate
from ioulab.imaging.images import read_image
from ioulab.study.arms import arms_table
from ioulab.study.report import figures, summary, wording
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.system.files import write_atomically
from ioulab.utils.boxes import Floats

EXAMPLES = 4
EXAMPLE_PIXELS = 440  # along the longer edge
FIGURE_DPI = 190


@dataclass(frozen=True)
class Example:
    """Shows one image on which the arms differ much."""

    name: str
    panels: list[tuple[str, str]]  # the caption and the data URL of each


def write_report(study: StudyResult, path: Path, main_figure: Path) -> None:
    """Write the report to `path`, and its chart of differences to `main_figure`."""
    charts = {
        "curves": figures.learning_curves(study),
        "thresholds": figures.by_threshold(study, relative=False),
        "sizes": figures.by_size(study),
        "classes": figures.by_class(study),
        "errors": figures.error_types(study),
    }
    if study.compared:
        charts |= {
            "differences": figures.differences(study),
            "threshold_gaps": figures.by_threshold(study, relative=True),
        }
    pngs = {name: _png(figure) for name, figure in charts.items()}
    if study.compared:
        write_atomically(main_figure, pngs["differences"])
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("report.html").render(
        study=study,
        arms=arms_table([arm.arm for arm in study.arms], [comparison.hyp_diff for _, comparison in study.compared]),
        wording=wording,
        summary=summary,
        charts={name: _data_url(png, "png") for name, png in pngs.items()},
        classes=_class_rows(study),
        class_limit=figures.CLASS_LIMIT,
        examples=_examples(study),
        version=__version__,
    )
    write_atomically(path, page)


def _class_rows(study: StudyResult) -> list[list[str]]:
    """Return a row for each class: its name, and each arm's mean mAP50-95 on it."""
    rows = []
    for class_id, means in figures.class_means(study).items():
        cells = [f"{mean:.3f}" for mean in means]
        rows.append([study.info.dataset.names[class_id], *cells])
    return rows


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    save_figure(figure, buffer, FIGURE_DPI)
    return buffer.getvalue()


def _data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _examples(study: StudyResult) -> list[Example]:
    """Return the images on which the arms' F1 differs most, each with its labels, its best arm and its worst."""
    arms = [arm for arm in study.arms if arm.diverged < len(arm.scores)]
    if len(arms) < 2:
        return []
    dataset = study.info.dataset
    mean_f1 = np.array([_mean_image_f1(arm) for arm in arms])  # (arms, images)
    gaps = np.ptp(mean_f1, axis=0)
    count = min(EXAMPLES, np.count_nonzero(gaps))
    examples = []
    for image_index in np.argsort(-gaps, kind="stable")[:count].tolist():
        record = dataset.splits[study.info.split][image_index]
        boxes, classes = record.objects()
        views = [("The labels", Marks.of_objects(boxes, classes, dataset.names))]
        f1_by_arm = mean_f1[:, image_index]
        for arm_index in (f1_by_arm.argmax(), f1_by_arm.argmin()):
            views.append(_typical_run(study, arms[arm_index], image_index, f1_by_arm[arm_index]))
        panels = [(caption, _annotated_image(record, marks)) for caption, marks in views]
        examples.append(Example(record.path.name, panels))
    return examples


def _mean_image_f1(arm: ArmResult) -> Floats:
    """Return each image's F1, averaged over the seeds that did not diverge."""
    return np.asarray(np.mean([score.image_f1 for score in arm.scores if not score.diverged], axis=0))


def _typical_run(study: StudyResult, arm: ArmResult, image_index: int, mean_f1: float) -> tuple[str, Marks]:
    """Return a caption and the detections of the seed whose F1 on the image is nearest to the arm's mean."""
    runs = {seed: score for seed, score in zip(study.info.seeds, arm.scores, strict=True) if not score.diverged}
    seed = min(runs, key=lambda seed: abs(runs[seed].image_f1[image_index] - mean_f1))
    marks = Marks.of_detections(runs[seed].detections(image_index), study.info.dataset.names)
    return f"{arm.name}: mean F1 {mean_f1:.2f}, seed {seed} shown", marks


def _annotated_image(record: Record, marks: Marks) -> str:
    panel = Panel(read_image(record.path), marks).fitted(EXAMPLE_PIXELS)
    buffer = io.BytesIO()
    Image.fromarray(annotate(panel.pixels, panel.marks, 2)).save(buffer, "JPEG", quality=85)
    return _data_url(buffer.getvalue(), "jpeg")
