"""val.py --report: score one model, and say what limits it."""

import dataclasses
import logging
import textwrap
from collections.abc import Sequence

from ioulab.config.options.validation import ValOptions
from ioulab.diagnosis.caveats import caveats_of
from ioulab.diagnosis.evidence import gather_evidence
from ioulab.diagnosis.findings import Finding, diagnose
from ioulab.diagnosis.page import diagnosis_page
from ioulab.diagnosis.remedies import Remedies, Speller
from ioulab.evaluation.job import run_validation
from ioulab.evaluation.outputs import REPORT, REPORT_HYP
from ioulab.evaluation.result import Scored, Validation
from ioulab.system.run_folders import Ledger
from ioulab.system.tables import printable
from ioulab.system.yaml_files import yaml_text

log = logging.getLogger(__name__)
TEXT_WIDTH = 110


def run_diagnosis(options: ValOptions, spell: Speller) -> list[Validation]:
    """Do all that val does, and add the report. `spell` spells the commands that test the remedies."""

    def examine(scored: Scored, result: Validation, ledger: Ledger) -> Validation:
        log.info("\nLooking for what limits this model.")
        evidence = gather_evidence(scored)
        remedies = Remedies(evidence, ledger.folder / REPORT_HYP, spell)
        findings = diagnose(evidence, remedies)
        caveats = [*caveats_of(evidence), *remedies.notes]
        if remedies.hyp:
            with ledger.writing(REPORT_HYP) as path:
                path.write_text(yaml_text(remedies.hyp), encoding="utf-8")
        page = diagnosis_page(evidence, findings, caveats, remedies.review_labels(is_train_split=False).command)
        with ledger.writing(REPORT) as path:
            path.write_text(page, encoding="utf-8", errors="backslashreplace")
        _log(findings, caveats)
        log.info("The evidence is in %s", path)
        return dataclasses.replace(result, report=path, findings=[finding.to_dict() for finding in findings])

    return run_validation(options, examine)


def _log(findings: Sequence[Finding], caveats: Sequence[str]) -> None:
    if not findings or findings[0].is_symptom:
        log.info("No one cause stands out.")
    for number, finding in enumerate(findings, 1):
        stake = "" if finding.cost is None else f" ({finding.cost:.3f} of mAP50-95 at stake)"
        log.info("\n%d. %s%s", number, printable(finding.title), stake)
        for paragraph in (" ".join(finding.evidence), finding.remedy.advice):
            log.info("%s", textwrap.indent(textwrap.fill(printable(paragraph), TEXT_WIDTH), "   "))
        log.info("     %s", finding.remedy.command)
    log.info("")
    for caveat in caveats:
        log.info("%s", printable(caveat))
