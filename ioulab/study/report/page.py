"""report.html, which is one file with no script and nothing to fetch, and its charts as files of their own."""

import io
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from ioulab.imaging.charts import figure_pdf, save_figure
from ioulab.imaging.pages.rendering import data_url, render_page
from ioulab.study.arm_diff import arms_table
from ioulab.study.report import charts, pictures, summary, verdict_charts, wording
from ioulab.study.report.methods import methods
from ioulab.study.report.result import StudyResult
from ioulab.study.store import CHARTS, MAIN_CHART, REPORT
from ioulab.system.files import write_atomically
from ioulab.training.history import AP50

PRINT_DPI = 300


def write_report(study: StudyResult) -> None:
    """Write the report and the charts into the study's folder."""
    urls = {}
    (study.folder / CHARTS).mkdir(exist_ok=True)
    for name, figure in _charts(study):
        png = io.BytesIO()
        save_figure(figure, png, PRINT_DPI)
        urls[name] = data_url(png.getvalue(), "png")
        write_atomically(study.folder / CHARTS / f"{name}.png", png.getvalue())
        if name == "differences":
            write_atomically(study.folder / MAIN_CHART, png.getvalue())
        figure.set_layout_engine("none")  # it is laid out already
        write_atomically(study.folder / CHARTS / f"{name}.pdf", figure_pdf(figure))
    arms = study.arms
    page = render_page(
        Path(__file__).with_name("report.html"),
        study=study,
        arms=arms_table([arm.name for arm in arms], [arm.spec for arm in arms], [arm.values for arm in arms]),
        wording=wording,
        summary=summary,
        charts=urls,
        class_limit=charts.CLASS_LIMIT,
        examples=pictures.examples(study),
        heat_maps=pictures.heat_maps(study),
        heat_arms=pictures.HEAT_ARMS,
        methods=methods(study),
    )
    write_atomically(study.folder / REPORT, page)


def _charts(study: StudyResult) -> Iterator[tuple[str, Figure]]:
    """Yield each chart that the study has something to show in, with its name in `CHART_NAMES`."""
    if study.compared:
        yield "differences", verdict_charts.differences(study)
        yield "iou_differences", charts.by_threshold(study, relative=True)
    if study.effects:
        yield "effects", verdict_charts.effects(study)
    if study.unbeaten:
        yield "latency", verdict_charts.latency(study)
    if charts.arms_with_pr_curves(study):
        yield "pr_curves", charts.pr_curves(study)
    if any(arm.finished for arm in study.arms):
        yield "map", charts.learning_curves(study)
        yield "map50", charts.learning_curves(study, AP50)
        yield "box_loss", charts.learning_curves(study, charts.BOX_LOSS)
        yield "iou_thresholds", charts.by_threshold(study, relative=False)
        yield "sizes", charts.by_size(study)
        yield "classes", charts.by_class(study)
        yield "errors", charts.error_types(study)
