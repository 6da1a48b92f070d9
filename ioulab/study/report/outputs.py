"""What a finished study prints and writes."""

import filecmp
import logging

from ioulab.inference.backends.own_exports import remove_own_exports
from ioulab.study.report import paper_tables, summary, table_text, wording
from ioulab.study.report.latex import latex_table, with_preamble_note
from ioulab.study.report.latex_text import latex_text
from ioulab.study.report.methods import methods
from ioulab.study.report.result import StudyResult
from ioulab.study.store import PICTURES, REPORT, WINNER
from ioulab.system.files import write_atomically
from ioulab.system.tables import format_table, listed, printable

log = logging.getLogger(__name__)
SUMMARY = "summary.csv"
EFFECTS = "effects.csv"


def publish(study: StudyResult, noplots: bool) -> None:
    """Write the study's tables, its winner and its report, and log its conclusion."""
    folder = study.folder
    _write_tables(study)
    _write_for_a_paper(study)
    _write_winner(study)
    _log_result(study)
    if noplots:
        log.info("\nResults saved to %s", folder)
        return
    from ioulab.study.report.page import write_report  # matplotlib is slow to import

    write_report(study)
    log.info("\nResults saved to %s: open %s", folder, folder / REPORT)


def _write_tables(study: StudyResult) -> None:
    """Write the tables. If the study has grown, first remove the files that still show its earlier result."""
    folder = study.folder
    summary_file = folder / SUMMARY
    content = summary.summary_csv(study).encode(errors="surrogateescape")
    if not summary_file.exists() or summary_file.read_bytes() != content:
        for name in PICTURES:
            (folder / name).unlink(missing_ok=True)
    write_atomically(summary_file, content)
    write_atomically(folder / "runs.csv", summary.runs_csv(study))
    if study.effects:
        write_atomically(folder / EFFECTS, summary.effects_csv(study))
    else:
        (folder / EFFECTS).unlink(missing_ok=True)


def _write_for_a_paper(study: StudyResult) -> None:
    folder = study.folder
    tables = {"table": paper_tables.ablation_table(study), "table_classes": paper_tables.class_table(study)}
    for name, table in tables.items():
        write_atomically(folder / f"{name}.md", table_text.markdown(table))
        write_atomically(folder / f"{name}.csv", table_text.csv(table))
        write_atomically(folder / f"{name}.tex", latex_table(table, f"{folder.resolve().name}-{name}"))
    paragraph = methods(study)
    write_atomically(folder / "methods.txt", f"{paragraph}\n")
    write_atomically(folder / "methods.tex", with_preamble_note(latex_text(paragraph)))


def _write_winner(study: StudyResult) -> None:
    """Write winner.pt, if there is a winner. Remove an earlier winner's exports, which would pass for this one's."""
    winner = study.folder / WINNER
    weights = study.choice.usable_weights if study.choice else None
    if weights and winner.exists() and filecmp.cmp(weights, winner, shallow=False):
        return
    exports = remove_own_exports(winner)
    if removed := [path.name for path in exports if not path.exists()]:
        log.info("The winner has changed, so its earlier exports are removed: %s.", listed(removed))
    if others := [path.name for path in study.folder.glob(f"{winner.stem}[._]*") if path != winner]:
        log.warning("%s did not come from the new %s. IoULab did not write that, so it stays.", listed(others), WINNER)
    if weights:
        write_atomically(winner, weights.read_bytes())
    else:
        winner.unlink(missing_ok=True)


def _log_result(study: StudyResult) -> None:
    if study.baseline.gains_tried:
        log.info("\n%s", format_table(summary.gains_table(study), summary.GAINS_TEXT_COLUMNS))
    log.info("\n%s", printable(wording.caption(study)))
    if note := wording.basis_note(study):
        log.info("%s", note)
    log.info("\n%s\n", format_table(summary.main_table(study), summary.TEXT_COLUMNS))
    if study.unbeaten:
        log.info("%s\n\n%s\n", wording.costs_note(study), format_table(summary.costs_table(study)))
    if study.effects:
        log.info(
            "%s\n\n%s\n", wording.effects_note(study), format_table(summary.effects_table(study), summary.TEXT_COLUMNS)
        )
    for sentence in (wording.headline(study), *wording.findings(study), *wording.caveats(study)):
        log.info("%s", printable(sentence))
