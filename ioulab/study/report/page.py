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

EXAMPLES, EXAMPLE_SIDE, FIGURE_DPI = 4, 440, 190


@dataclass(frozen=True)
class Example:
    """An image on which two arms lie far apart."""

    name: str
    pictures: list[tuple[str, str]]  # a caption and an address each


def write_report(outcome: StudyResult, path: Path, main_figure: Path) -> None:
    charts = {
        "curves": figures.learning_curves(outcome),
        "thresholds": figures.by_threshold(outcome, relative=False),
        "sizes": figures.by_size(outcome),
        "classes": figures.by_class(outcome),
        "errors": figures.error_types(outcome),
    }
    if outcome.compared:
        charts |= {
            "differences": figures.differences(outcome),
            "threshold_gaps": figures.by_threshold(outcome, relative=True),
        }
    pngs = {name: _png(figure) for name, figure in charts.items()}
    if outcome.compared:
        write_atomically(main_figure, pngs["differences"])
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    names = outcome.info.dataset.names
    page = environment.get_template("report.html").render(
        outcome=outcome,
        arms=arms_table([arm.arm for arm in outcome.arms], [one.contrast for _, one in outcome.compared]),
        wording=wording,
        summary=summary,
        charts={name: _address(png, "png") for name, png in pngs.items()},
        classes=[
            [names[kind], *(f"{mean:.3f}" for mean in means)] for kind, means in figures.class_means(outcome).items()
        ],
        class_limit=figures.CLASS_LIMIT,
        examples=_examples(outcome),
        version=__version__,
    )
    write_atomically(path, page)


def _png(figure: Figure) -> bytes:
    save_figure(figure, buffer := io.BytesIO(), FIGURE_DPI)
    return buffer.getvalue()


def _address(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _examples(outcome: StudyResult) -> list[Example]:
    """By each image's F1, averaged over the seeds that did not diverge."""
    arms = [arm for arm in outcome.arms if arm.diverged < len(arm.scores)]
    if len(arms) < 2:
        return []
    means = np.array([np.mean([score.image_f1 for score in arm.scores if not score.diverged], axis=0) for arm in arms])
    gaps, examples = np.ptp(means, axis=0), []
    for image in np.argsort(-gaps, kind="stable")[: min(EXAMPLES, np.count_nonzero(gaps))].tolist():
        record, names = outcome.info.dataset.splits[outcome.info.split][image], outcome.info.dataset.names
        boxes, classes = record.objects()
        panels = [("The labels", Marks.of_objects(boxes, classes, names))]
        for number in (means[:, image].argmax(), means[:, image].argmin()):
            panels.append(_typical_run(outcome, arms[number], image, means[number, image]))
        examples.append(Example(record.path.name, [(caption, _picture(record, marks)) for caption, marks in panels]))
    return examples


def _typical_run(outcome: StudyResult, arm: ArmResult, image: int, mean: float) -> tuple[str, Marks]:
    runs = {seed: score for seed, score in zip(outcome.info.seeds, arm.scores, strict=True) if not score.diverged}
    seed = min(runs, key=lambda seed: abs(runs[seed].image_f1[image] - mean))
    marks = Marks.of_detections(runs[seed].detections(image), outcome.info.dataset.names)
    return f"{arm.name}: mean F1 {mean:.2f}, seed {seed} shown", marks


def _picture(record: Record, marks: Marks) -> str:
    panel = Panel(read_image(record.path), marks).fitted(EXAMPLE_SIDE)
    Image.fromarray(annotate(panel.pixels, panel.marks, 2)).save(buffer := io.BytesIO(), "JPEG", quality=85)
    return _address(buffer.getvalue(), "jpeg")
