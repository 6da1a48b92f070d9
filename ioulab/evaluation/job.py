"""val.py: score one checkpoint or several."""

import glob
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ioulab.config.options.inference import ValOptions
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record
from ioulab.errors import IoULabError
from ioulab.evaluation import report
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.evaluation.resampling import interval, resampled_ap
from ioulab.inference.loading import LoadedModel, exports_beside, open_model
from ioulab.inference.outputs import write_labels
from ioulab.inference.predictor import Predictor
from ioulab.plugins import load_plugins
from ioulab.system.concurrency import default_workers
from ioulab.system.files import export_format, latest_weights, safe_name, unique_names, write_json
from ioulab.system.run_folders import Ledger, make_run_folder
from ioulab.system.tables import format_table, signed, span
from ioulab.utils.boxes import Floats

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    weights: Path
    loss: str
    image_size: int
    metrics: Metrics
    milliseconds: dict[str, float]  # per image, by stage
    folder: Path
    resampled: Floats | None = None  # AP on resampled images, where there are other models to compare with

    def __repr__(self) -> str:
        return f"<Validation: mAP50-95 {self.metrics.coco['AP']:.3f}, {self.weights}>"

    def to_dict(self) -> dict[str, object]:
        about = {
            "weights": str(self.weights),
            "loss": self.loss,
            "imgsz": self.image_size,
            "ms_per_image": self.milliseconds,
        }
        return self.metrics.to_dict() | about


class _Entrant(NamedTuple):
    weights: LoadedModel
    predictor: Predictor
    classes: dict[int, int]
    has_rivals: bool


def run_validation(options: ValOptions) -> list[Validation]:
    """One result per model."""
    load_plugins(options.plugin)
    models = [open_model(path, options.device, options.half) for path in options.weights or (latest_weights(),)]
    sides = [options.imgsz] if options.imgsz else []
    if options.task == "speed" and len(models) == 1:
        models += _usable_exports(models[0].path, options, sides)
    paths = [model.path for model in models]
    dataset = load_dataset(options.data or _training_data(models), (_split(options),), options.skip_bad)
    dataset, matches = align_classes(dataset, [model.meta.names for model in models], options.single_cls)
    entrants = [
        _Entrant(model, model.predictor(options, sides, options.nms_config(tuple(classes))), classes, len(paths) > 1)
        for model, classes in zip(models, matches, strict=True)
    ]
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    subfolders = (
        [f"{name}/" for name in unique_names([_short_name(path) for path in paths])] if len(paths) > 1 else [""]
    )
    ledger = Ledger(folder)
    _reserve_outputs(ledger, subfolders, dataset, options)
    results = [
        _validate(entrant, dataset, options, ledger, subfolder)
        for entrant, subfolder in zip(entrants, subfolders, strict=True)
    ]
    if len(results) > 1:
        _compare(results, folder)
    if options.task == "speed":
        log.info("--task speed keeps only the boxes that detect would, so its mAP is below that of --task val.")
    log.info("Results saved to %s", folder)
    return results


def _reserve_outputs(ledger: Ledger, subfolders: list[str], dataset: Dataset, options: ValOptions) -> None:
    """Raises if the results would replace a file of the user's."""
    if options.save_txt or options.save_conf:
        labels = _label_names(dataset.splits[_split(options)])
        ledger.check(subfolder + label for subfolder in subfolders for label in labels)
    names = ["metrics.json"]
    if options.save_json:
        names.append("predictions.json")
    if options.task != "speed":
        names += report.PICTURES
    ledger.reserve(["metrics.json", *(glob.escape(subfolder) + name for subfolder in subfolders for name in names)])


def _label_names(records: Sequence[Record]) -> list[str]:
    return [f"labels/{stem}.txt" for stem in unique_names([record.path.stem for record in records])]


def _usable_exports(checkpoint: Path, options: ValOptions, sides: list[int]) -> Iterator[LoadedModel]:
    """The user has not named them, so one that cannot run stops nothing."""
    for path in exports_beside(checkpoint):
        try:
            export = open_model(path, options.device, options.half)
            export.predictor(options, sides, options.nms_config())
        except IoULabError as error:
            log.info("%s is left out: %s", path.name, error)
        else:
            yield export


def _split(options: ValOptions) -> str:
    return "val" if options.task == "speed" else options.task


def _training_data(models: list[LoadedModel]) -> Path:
    data, *others = (model.training_data() for model in models)
    if data is None or not data.exists() or any(other != data for other in others):
        raise IoULabError("give --data: the models name no one dataset that is on this machine.")
    log.info("No --data: using the training run's %s", data)
    return data


def _short_name(path: Path) -> str:
    """'exp2-best' for runs/train/exp2/weights/best.pt."""
    run, name = path.absolute().parent.parent.name, path.name if export_format(path) else path.stem
    return safe_name(f"{run}-{name}" if path.absolute().parent.name == "weights" else name)


def _validate(entrant: _Entrant, dataset: Dataset, options: ValOptions, ledger: Ledger, subfolder: str) -> Validation:
    folder = ledger.folder / subfolder
    path, model, predictor, classes = entrant.weights.path, entrant.weights.meta, entrant.predictor, entrant.classes
    log.info("\n%s: loss %s, %s, on the %s split", path, model.loss, predictor.geometry, _split(options))
    size = max(predictor.geometry.frame)
    workers = default_workers() if options.workers is None else options.workers
    batch_size = options.batch_size
    if options.task == "speed":  # the wait for one image, and not the rate of many
        batch_size, predictor.backend.most_lanes = batch_size or 1, 1
        predictor.warm_up()
    matching = match_split(predictor, dataset, _split(options), classes, batch_size, workers)
    resampled = resampled_ap(list(matching.rankings())) if entrant.has_rivals else None
    milliseconds = predictor.stopwatch.milliseconds_per_image()
    result = Validation(path, model.loss, size, measure(matching, dataset.names), milliseconds, folder, resampled)
    report.log_table(matching, result.metrics, options.verbose)
    log.info("%s", predictor.speed_line())
    _save(result, matching, dataset, options)
    if options.save_txt or options.save_conf:
        for name, record, found in zip(_label_names(matching.records), matching.records, matching.found, strict=True):
            write_labels(ledger, subfolder + name, found, record.size, options.save_conf)
    return result


def _save(result: Validation, matching: Matching, dataset: Dataset, options: ValOptions) -> None:
    folder = result.folder
    folder.mkdir(exist_ok=True)
    write_json(folder / "metrics.json", result.to_dict() | {"data": str(dataset.source), "split": _split(options)})
    if options.save_json:
        write_json(folder / "predictions.json", report.coco_predictions(matching, dataset.category_ids), None)
    if options.task != "speed":
        report.draw_all(folder, matching, result.metrics)


def _compare(results: list[Validation], folder: Path) -> None:
    first, rows, models = results[0], [], []
    for one in results:
        assert one.resampled is not None and first.resampled is not None  # noqa: PT018
        gap, bounds = one.metrics.coco["AP"] - first.metrics.coco["AP"], interval(one.resampled - first.resampled)
        against = ("-", "-") if one is first else (signed(gap), span(*bounds))
        figures = report.figures(one.metrics.overall)
        rows.append(
            (one.weights, one.loss, one.image_size, *figures, f"{sum(one.milliseconds.values()):.1f}", *against)
        )
        models.append(one.to_dict() | {"AP_diff": gap, "AP_diff_images": bounds})
    header = ("Weights", "Loss", "Size", *report.FIGURE_HEADER, "ms", "Difference", "95% over images")
    log.info("\n%s", format_table([header, *rows], text_columns=2))
    log.info(
        "The difference is in mAP50-95 against the first, and its interval comes from resampling the images. It says "
        "nothing of seeds, which move a small dataset's mAP by 0.01 to 0.02: to rank losses, use compare."
    )
    write_json(folder / "metrics.json", models[0] | {"models": models})
