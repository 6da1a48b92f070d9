"""What a finished study prints and writes."""

import logging

from ioulab.study.report import summary, wording
from ioulab.study.report.result import StudyResult
from ioulab.study.store import WINNER
from ioulab.system.files import write_atomically
from ioulab.system.tables import format_table, printable

log = logging.getLogger(__name__)
REPORT, MAIN_FIGURE = "report.html", "differences.png"


def publish(outcome: StudyResult, noplots: bool) -> None:
    folder = outcome.folder
    writers = {
        "summary.csv": summary.summary_csv,
        "runs.csv": summary.runs_csv,
        "table.md": summary.markdown,
        "table.tex": summary.latex,
    }
    earlier = folder / "summary.csv"
    if not earlier.exists() or earlier.read_bytes() != summary.summary_csv(outcome).encode(errors="surrogateescape"):
        for name in (REPORT, MAIN_FIGURE, WINNER):  # of the study before it grew
            (folder / name).unlink(missing_ok=True)
    for name, write in writers.items():
        write_atomically(folder / name, write(outcome))
    if weights := outcome.choice.usable_weights:
        write_atomically(folder / WINNER, weights.read_bytes())
    if outcome.baseline.gains_tried:
        log.info("\n%s", format_table(summary.gains_table(outcome), text_columns=3))
    log.info("\n%s", printable(wording.caption(outcome)))
    log.info("\n%s\n", format_table(summary.main_table(outcome), text_columns=3))
    for sentence in (wording.conclusion(outcome), *wording.caveats(outcome)):
        log.info("%s", printable(sentence))
    if not noplots:
        from ioulab.study.report.page import write_report

        write_report(outcome, folder / REPORT, folder / MAIN_FIGURE)
    log.info("\nResults saved to %s%s", folder, "" if noplots else f": open {folder / REPORT}")
