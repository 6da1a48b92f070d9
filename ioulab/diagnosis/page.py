"""report.html of val: the findings, and then all the evidence."""

from collections.abc import Sequence
from pathlib import Path

from ioulab.audit.suspects import KINDS
from ioulab.diagnosis import charts
from ioulab.diagnosis.evidence import Evidence
from ioulab.diagnosis.findings import Finding
from ioulab.evaluation.metrics import ClassMetrics
from ioulab.imaging.pages.rendering import figure_url, render_page


def diagnosis_page(evidence: Evidence, findings: Sequence[Finding], caveats: Sequence[str], audit_command: str) -> str:
    """Return the page."""
    figures = {
        "errors": charts.error_types(evidence.errors),
        "object_sizes": charts.by_object_size(evidence.bands),
        "classes": charts.by_class(evidence),
    }
    if evidence.image_sizes:
        figures["image_sizes"] = charts.by_image_size(evidence.image_sizes)
    if evidence.progress:
        figures["progress"] = charts.learning_curve(evidence.progress)
    return render_page(
        Path(__file__).with_name("report.html"),
        evidence=evidence,
        scored=evidence.scored,
        findings=findings,
        caveats=caveats,
        charts={name: figure_url(figure) for name, figure in figures.items()},
        class_limit=charts.CLASS_LIMIT,
        splits=_splits_table(evidence),
        classes=_class_table(evidence),
        suspects=_suspects_table(evidence),
        audit_command=audit_command,
    )


def _splits_table(evidence: Evidence) -> list[list[str]]:
    splits = {evidence.scored.split: evidence.scored.metrics.overall}
    if evidence.train:
        splits["train"] = evidence.train.metrics.overall
    rows = [["Split", "Images", "Objects", "mAP50", "mAP50-95"]]
    for split, metrics in splits.items():
        scores = map(_score, (metrics.AP50, metrics.AP))
        rows.append([split, f"{metrics.images:,}", f"{metrics.instances:,}", *scores])
    return rows


def _class_table(evidence: Evidence) -> list[list[str]]:
    """Return a row for each class that has objects, the worst first."""
    train = evidence.train
    classes: list[ClassMetrics] = evidence.scored.metrics.classes
    rows = [["Class", "Objects", "mAP50", "mAP50-95", *(("Training labels", "mAP50-95 on train") if train else ())]]
    for class_id in evidence.classes_worst_first():
        metrics = classes[class_id]
        row = [metrics.name, f"{metrics.instances:,}", _score(metrics.AP50), _score(metrics.AP)]
        if train:
            row += [f"{train.label_counts[class_id]:,}", _score(train.metrics.classes[class_id].AP)]
        rows.append(row)
    return rows


def _suspects_table(evidence: Evidence) -> list[list[str]]:
    signals = {evidence.scored.split: evidence.labels}
    if evidence.train:
        signals["train"] = evidence.train.labels
    rows = [["Split", "Labels", *map(str.capitalize, KINDS)]]
    for split, signal in signals.items():
        rows.append([split, f"{signal.label_count:,}", *(f"{count:,}" for count in signal.suspect_counts.values())])
    return rows


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
