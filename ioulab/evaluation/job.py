"""val.py: score one checkpoint or several."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ioulab.checkpoint import Model, latest_weights, load_model
from ioulab.concurrency import default_workers
from ioulab.datasets.classes import SINGLE_CLASS, as_single_class, match_classes
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device
from ioulab.errors import IoULabError
from ioulab.evaluation import report
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import predict_split
from ioulab.files import make_run_folder, safe_name, unique_names
from ioulab.inference.backend import build_predictor
from ioulab.inference.outputs import write_labels
from ioulab.options import ValOptions
from ioulab.plugins import load_plugins
from ioulab.tables import format_table
from ioulab.utils.boxes import Detections

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    weights: Path
    loss: str
    image_size: int
    metrics: Metrics
    milliseconds: dict[str, float]  # per image, by stage
    folder: Path

    def plain(self) -> dict[str, object]:
        about = {
            "weights": str(self.weights),
            "loss": self.loss,
            "imgsz": self.image_size,
            "ms_per_image": self.milliseconds,
        }
        return self.metrics.plain() | about


def run_validation(options: ValOptions) -> list[Validation]:
    """One result per checkpoint."""
    load_plugins(options.plugin)
    paths = options.weights or (latest_weights(),)
    models = [load_model(path) for path in paths]
    dataset = load_dataset(options.data or _training_data(models), (_split(options),), options.skip_bad)
    if options.single_cls or all(model.names == SINGLE_CLASS for model in models):
        dataset = as_single_class(dataset)
        matches = [dict.fromkeys(range(len(model.names)), 0) for model in models]
    else:
        matches = [match_classes(model.names, dataset.names) for model in models]
    choose_device(options.device)
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    subfolders = unique_names([_short_name(path) for path in paths]) if len(paths) > 1 else [""]
    results = [
        _validate(path, model, classes, dataset, options, folder / subfolder)
        for path, model, classes, subfolder in zip(paths, models, matches, subfolders, strict=True)
    ]
    if len(results) > 1:
        _compare(results, folder)
    log.info("Results saved to %s", folder)
    return results


def _split(options: ValOptions) -> str:
    return "val" if options.task == "speed" else options.task


def _training_data(models: list[Model]) -> Path:
    data = models[0].data
    if data is None or not data.exists() or any(model.data != data for model in models):
        raise IoULabError("give --data: the checkpoints name no one dataset that is on this machine.")
    log.info("No --data: using the training run's %s", data)
    return data


def _short_name(path: Path) -> str:
    """'exp2-best' for runs/train/exp2/weights/best.pt."""
    run = path.absolute().parent.parent.name
    return safe_name(f"{run}-{path.stem}" if path.absolute().parent.name == "weights" else path.stem)


def _validate(
    path: Path, model: Model, classes: dict[int, int], dataset: Dataset, options: ValOptions, folder: Path
) -> Validation:
    predictor = build_predictor(
        model, options, [options.imgsz] if options.imgsz else [], options.selection(tuple(classes))
    )
    log.info("\n%s: loss %s, %s, on the %s split", path, model.loss, predictor.framing, _split(options))
    images, size = ImageStore(dataset.splits[_split(options)], predictor.framing), predictor.framing.frame[0]
    workers = default_workers() if options.workers is None else options.workers
    batch_size = options.batch_size
    if options.task == "speed":  # the wait for one image, and not the rate of many
        batch_size, predictor.backend.most_lanes = batch_size or 1, 1
    renumbered = np.array([classes.get(number, -1) for number in range(len(model.names))])
    found = [
        Detections(one.boxes, one.scores, renumbered[one.classes])
        for one in predict_split(predictor, images, batch_size, workers)
    ]
    matching = Matching(images.records, found, len(dataset.names), predictor.most_tiles)
    result = Validation(
        path, model.loss, size, measure(matching, dataset.names), predictor.stopwatch.milliseconds_per_image(), folder
    )
    report.log_table(matching, result.metrics, options.verbose)
    log.info("%s", predictor.speed_line())
    _save(result, matching, dataset, options)
    return result


def _save(result: Validation, matching: Matching, dataset: Dataset, options: ValOptions) -> None:
    folder = result.folder
    folder.mkdir(exist_ok=True)
    report.write_json(folder / "metrics.json", result.plain() | {"data": str(dataset.source), "split": _split(options)})
    if options.save_json:
        report.write_json(folder / "predictions.json", report.coco_predictions(matching, dataset.category_ids), None)
    if options.save_txt or options.save_conf:
        stems = unique_names([record.path.stem for record in matching.records])
        for stem, record, found in zip(stems, matching.records, matching.found, strict=True):
            write_labels(folder, stem, found, record.size, options.save_conf)
    if options.task != "speed":
        report.draw_all(folder, matching, result.metrics)


def _compare(results: list[Validation], folder: Path) -> None:
    rows = [
        (
            one.weights,
            one.loss,
            one.image_size,
            *report.figures(one.metrics.overall),
            f"{sum(one.milliseconds.values()):.1f}",
        )
        for one in results
    ]
    log.info("\n%s", format_table([("Weights", "Loss", "Size", *report.FIGURE_HEADER, "ms"), *rows], text_columns=2))
    log.info("These are single runs: seeds alone move mAP50-95 by 0.01 to 0.02 on a small dataset.")
    models = [one.plain() for one in results]
    report.write_json(folder / "metrics.json", models[0] | {"models": models})
