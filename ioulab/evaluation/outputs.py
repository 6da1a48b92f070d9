"""The files and folders that val writes."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ioulab.config.options.validation import ValOptions, is_results_file
from ioulab.datasets.records import Dataset, Record
from ioulab.evaluation import report
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.result import Validation
from ioulab.inference.outputs import write_labels
from ioulab.system.files import export_format, safe_name, unique_names, write_json
from ioulab.system.run_folders import Ledger

THRESHOLDS_FILE = "thresholds.yaml"
REPORT = "report.html"
REPORT_HYP = "hyp.yaml"  # for the commands in the report


def model_subfolders(paths: list[Path]) -> list[str]:
    """Return each model's subfolder of the run folder, with its slash, or '' if there is only one model."""
    if len(paths) == 1:
        return [""]
    return [f"{name}/" for name in unique_names([_short_name(path) for path in paths])]


def _short_name(path: Path) -> str:
    """Return a model's name in the results, such as 'exp2-best' for runs/train/exp2/weights/best.pt."""
    name = path.name if export_format(path) else path.stem
    folder = path.absolute().parent
    if folder.name == "weights":
        name = f"{folder.parent.name}-{name}"
    elif is_results_file(path):
        name = f"{folder.name}-{name}"
    return safe_name(name)


def reserve_outputs(ledger: Ledger, subfolders: list[str], dataset: Dataset, options: ValOptions) -> None:
    """Raise if the results would replace a file of the user's."""
    if options.save_txt or options.save_conf:
        labels = _label_names(dataset.splits[options.split])
        ledger.check(subfolder + label for subfolder in subfolders for label in labels)
    if options.target_precision or options.target_recall:  # people edit this file, so it is never reserved
        ledger.check(subfolder + THRESHOLDS_FILE for subfolder in subfolders)
    if options.report:
        ledger.check([REPORT, REPORT_HYP])
    names = ["metrics.json"]
    if options.save_json:
        names.append("predictions.json")
    if options.task != "speed":
        names += report.PLOT_FILES
    patterns = [glob.escape(subfolder) + name for subfolder in subfolders for name in names]
    ledger.reserve(["metrics.json", *patterns])


def save_outputs(
    ledger: Ledger, subfolder: str, result: Validation, matching: Matching, dataset: Dataset, options: ValOptions
) -> None:
    """Write one model's metrics and plots, and its detections if the options ask for them."""
    folder = result.folder
    folder.mkdir(exist_ok=True)
    write_json(folder / "metrics.json", result.to_dict() | {"data": str(dataset.source), "split": options.split})
    if options.save_json:
        write_json(folder / "predictions.json", report.coco_predictions(matching, dataset.category_ids), indent=None)
    if options.task != "speed":
        report.draw_all(folder, matching, result.metrics)
    if options.save_txt or options.save_conf:
        names = _label_names(matching.records)
        for name, record, detections in zip(names, matching.records, matching.image_detections, strict=True):
            write_labels(ledger, subfolder + name, detections, record.size, options.save_conf)


def _label_names(records: Sequence[Record]) -> list[str]:
    return [f"labels/{stem}.txt" for stem in unique_names([record.path.stem for record in records])]
