"""What val prints and saves of detection at a threshold per class."""

import logging
from pathlib import Path
from typing import Any

from ioulab.evaluation.operating_point import SplitDetector, Tally, Target, Trial
from ioulab.inference.thresholds import thresholds_text
from ioulab.system.tables import counted, format_table, printable

log = logging.getLogger(__name__)
FEW_OBJECTS = 20  # with fewer, one box moves a class's figures by 0.05 or more


def trial_rows(trial: Trial, detector: SplitDetector) -> list[dict[str, Any]]:
    """Return a row for all classes' boxes together, and one for each class, as metrics.json holds them."""
    thresholds = {found: trial.point.confidences[own] for own, found in detector.class_map.items()}
    rows = [_row("all", trial.total, None)]
    for class_id, (name, tally) in enumerate(zip(detector.dataset.names, trial.tallies, strict=True)):
        rows.append(_row(name, tally, thresholds.get(class_id)))
    return rows


def _row(name: str, tally: Tally, threshold: float | None) -> dict[str, Any]:
    return {
        "name": name,
        "instances": tally.objects,
        "detections": tally.tp + tally.fp,
        "P": tally.precision,
        "R": tally.recall,
        "threshold": threshold,
    }


def log_trial(trial: Trial, detector: SplitDetector, title: str) -> None:
    """Log what detection gives in each class that has an object or a detection."""
    header = ("Class", "Instances", "Detections", "P", "R", "Threshold")
    rows = [list(row.values()) for row in trial_rows(trial, detector) if row["instances"] or row["detections"]]
    log.info("\n%s\n%s", title, format_table([header, *rows]))
    log.info("These are the boxes that detect gives, matched at IoU 0.5. The row 'all' counts them all together.")


def log_shortfalls(trial: Trial, detector: SplitDetector, target: Target) -> None:
    """Name the classes that do not reach the target, and those with too few objects to tell."""
    names = [printable(name) for name in detector.dataset.names]
    tallies = {names[class_id]: trial.tallies[class_id] for class_id in sorted(set(detector.class_map.values()))}
    short = [
        f"{name} ({tally.reached(target):.3f})"
        for name, tally in tallies.items()
        if tally.objects and tally.shortfall(target)
    ]
    if short:
        log.warning("These classes cannot reach %s. Each gets as near as it can: %s.", target, ", ".join(short))
    if absent := [name for name, tally in tallies.items() if not tally.objects]:
        log.warning("These classes have no object in the split, and keep detect's threshold: %s.", ", ".join(absent))
    if few := [name for name, tally in tallies.items() if 0 < tally.objects < FEW_OBJECTS]:
        log.info("With under %d objects, these classes' thresholds are unsure: %s.", FEW_OBJECTS, ", ".join(few))


def write_thresholds(path: Path, trial: Trial, detector: SplitDetector, target: Target) -> None:
    """Write the thresholds file, with each class's result as a comment."""
    names = detector.model.meta.names
    notes = dict.fromkeys(range(len(names)), "not measured: the split has no such object")
    for own, found in detector.class_map.items():
        tally = trial.tallies[found]
        if tally.objects:
            verdict = ", short of the target" if tally.shortfall(target) else ""
            precision = "no detection" if tally.precision is None else f"P {tally.precision:.3f}"
            notes[own] = f"{precision}, R {tally.recall:.3f} of {counted(tally.objects, 'object')}{verdict}"
    title = f"Confidence thresholds of {detector.model.path.name}, for {target} on the {detector.split} split."
    path.write_text(thresholds_text(trial.point, names, title, notes), encoding="utf-8", errors="backslashreplace")
