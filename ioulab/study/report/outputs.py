"""What a finished study prints and writes."""

import logging

from ioulab.study.report import summary, wording
from ioulab.study.report.result import StudyResult
from ioulab.study.store import WINNER
from ioulab.system.files import write_atomically
from ioulab.system.tables import format_table, printable

log = logging.getLogger(__name__)
SUMMARY = "summary.csv"
REPORT = "report.html"
MAIN_FIGURE = "differences.png"


def publish(study: StudyResult, noplots: bool) -> None:
    """Write the study's tables, its winner and its report, and log its conclusion."""
    folder = study.folder
    _write_tables(study)
    if weights := study.choice.usable_weights:
        write_atomically(folder / WINNER, weights.read_bytes())
    _log_result(study)
    if noplots:
        log.info("\nResults saved to %s", folder)
        return
    from ioulab.study.report.page import write_report  # matplotlib is slow to import

    write_report(study, folder / REPORT, folder / MAIN_FIGURE)
    log.info("\nResults saved to %s: open %s", folder, folder / REPORT)


def _write_tables(study: StudyResult) -> None:
    """Write the tables. If the study has grown, first remove the files that still show its earlier result."""
    folder = study.folder
    summary_file = folder / SUMMARY
    content = summary.summary_csv(study).encode(errors="surrogateescape")
    if not summary_file.exists() or summary_file.read_bytes() != content:
        for name in (REPORT, MAIN_FIGURE, WINNER):
            (folder / name).unlink(missing_ok=True)
    write_atomically(summary_file, content)
    write_atomically(folder / "runs.csv", summary.runs_csv(study))
    write_atomically(folder / "table.md", summary.markdown(study))
    write_atomically(folder / "table.tex", summary.latex(study))


def _log_result(study: StudyResult) -> None:
    if study.baseline.gains_tried:
        log.info("\n%s", format_table(summary.gains_table(study), summary.TEXT_COLUMNS))
    log.info("\n%s", printable(wording.caption(study)))
    log.info("\n%s\n", format_table(summary.main_table(study), summary.TEXT_COLUMNS))
    for sentence in (wording.conclusion(study), *wording.caveats(study)):
        log.info("%s", printable(sentence))
