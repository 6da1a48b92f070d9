"""ioulab check --weights: check a dataset, and list the labels that a model says are most likely wrong."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from ioulab.audit.opinion import LEAST_CONFIDENCE, detect_steadily
from ioulab.audit.rows import Row, suspects_csv
from ioulab.audit.suspects import SEEN, Audit, audit_labels
from ioulab.config.options.datasets import CheckOptions
from ioulab.config.options.validation import ValOptions
from ioulab.datasets.check import DatasetCheck
from ioulab.datasets.classes import SINGLE_CLASS, same_classes
from ioulab.datasets.records import Dataset, Record
from ioulab.errors import IoULabError
from ioulab.inference.loading import LoadedModel, open_model
from ioulab.inference.predictor import Predictor
from ioulab.system.run_folders import Ledger
from ioulab.system.tables import counted, listed, printable

log = logging.getLogger(__name__)
TABLE = "suspects.csv"
PAGE = "suspects.html"
LEAST_AGREEMENT = 0.7  # a model that sees fewer of the labels is at fault more often than they are


def run_audit(options: CheckOptions, weights: Path) -> None:
    """Do all that check does, and write the suspects. The faults are raised last, so that they cost no audit."""
    if options.exist_ok and (options.project / options.name).is_dir():  # people make notes in the table
        Ledger(options.project / options.name).check([TABLE, PAGE])
    model = open_model(weights, options.device, half=False)
    check = DatasetCheck(options)
    is_single_class = options.single_cls or model.meta.names == SINGLE_CLASS
    class_map = dict.fromkeys(range(len(model.meta.names)), 0) if is_single_class else _class_map(model, check.dataset)
    scoring = ValOptions(conf_thres=LEAST_CONFIDENCE, tile=options.tile, single_cls=options.single_cls)
    sides = [options.imgsz] if options.imgsz else []
    predictor = model.predictor(scoring, sides, scoring.nms_config(tuple(class_map)))
    if folder := check.describe(predictor.geometry):
        log.info("\nLooking for wrong labels with %s, %s.", weights, predictor.geometry)
        audit, rows = _audit(predictor, check.dataset, class_map, is_single_class)
        _save(Ledger(folder), audit, rows, check.dataset, weights)
    check.conclude()


def _class_map(model: LoadedModel, dataset: Dataset) -> dict[int, int]:
    """Map the model's class ids to the dataset's, by name. Either may have classes that the other lacks."""
    class_map = same_classes(model.meta.names, dataset.names)
    if not class_map:
        raise IoULabError(
            f"{model.path} knows none of the dataset's classes. Model: {', '.join(model.meta.names)}. "
            f"Dataset: {', '.join(dataset.names)}. Train a model on this dataset, or ignore classes with --single-cls."
        )
    known = set(class_map.values())
    if unknown := [name for class_id, name in enumerate(dataset.names) if class_id not in known]:
        log.warning("The model does not know these classes, so they are not audited: %s.", printable(listed(unknown)))
    return class_map


def _audit(
    predictor: Predictor, dataset: Dataset, class_map: dict[int, int], is_single_class: bool
) -> tuple[Audit, list[Row]]:
    """Audit the images of all splits together. One that is listed twice with the same labels is audited once."""
    images: dict[object, tuple[str, Record]] = {}
    for split, split_records in dataset.splits.items():
        for record in split_records:
            images.setdefault((record.path, record.source), (split, record))
    splits, records = zip(*images.values(), strict=True)
    judged = [_as_model_knows(record, class_map, is_single_class) for record in records]
    found = detect_steadily(predictor, judged, class_map)
    audit = audit_labels(judged, found)
    model_names = SINGLE_CLASS if is_single_class else dataset.names
    rows = [
        Row.of(suspect, records[suspect.image], splits[suspect.image], dataset.names, model_names)
        for suspect in audit.suspects
    ]
    return audit, rows


def _as_model_knows(record: Record, class_map: dict[int, int], is_single_class: bool) -> Record:
    """Return the record with the labels of unknown classes ignored, or with all labels in one class."""
    if is_single_class:
        return dataclasses.replace(record, classes=np.zeros_like(record.classes))
    is_unknown = ~np.isin(record.classes, list(class_map.values()))
    return dataclasses.replace(record, ignored=record.ignored | is_unknown)


def _save(ledger: Ledger, audit: Audit, rows: list[Row], dataset: Dataset, weights: Path) -> None:
    from ioulab.audit.page import suspects_page  # matplotlib is slow to import

    by_kind = ", ".join(f"{count:,} {kind}" for kind, count in audit.counts().items())
    summary = f"{counted(len(rows), 'suspect')} among {counted(len(audit.supports), 'label')}: {by_kind}."
    caveat = _weak_model_caveat(audit)
    with ledger.writing(TABLE) as path:
        path.write_text(suspects_csv(rows), encoding="utf-8", errors="backslashreplace")
    with ledger.writing(PAGE) as path:
        page = suspects_page(rows, dataset.source, weights, summary, caveat)
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    log.info("%s", summary)
    if caveat:
        log.warning("%s", caveat)
    log.info("Review them in %s. The whole list is %s.\n", ledger.folder / PAGE, ledger.folder / TABLE)


def _weak_model_caveat(audit: Audit) -> str | None:
    is_seen = audit.supports > SEEN
    if is_seen.sum() >= LEAST_AGREEMENT * len(is_seen):
        return None
    return (
        f"The model sees an object at only {is_seen.mean():.0%} of the labels, so many suspects are its own mistakes. "
        "A better model makes a better list."
    )
