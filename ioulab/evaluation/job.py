"""val.py: score one checkpoint or several."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ioulab.checkpoint import Model, latest_weights, load_model
from ioulab.concurrency import default_workers
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device
from ioulab.errors import IoULabError
from ioulab.evaluation import report
from ioulab.evaluation.classes import match_classes
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import predict_split
from ioulab.files import make_run_folder, safe_name, unique_names
from ioulab.inference.backend import TorchBackend
from ioulab.inference.letterbox import stride_multiple
from ioulab.inference.predictor import Predictor
from ioulab.options import ValOptions
from ioulab.tables import format_table
from ioulab.utils.boxes import Detections
from ioulab.utils.nms import Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    weights: Path
    loss: str
    image_size: int
    metrics: Metrics
    folder: Path


def validation_selection(options: ValOptions, classes: tuple[int, ...] | None = None) -> Selection:
    return Selection(options.conf_thres, options.iou_thres, options.max_det, every_class=True, classes=classes)


def run_validation(options: ValOptions) -> list[Validation]:
    """One result per checkpoint."""
    paths = options.weights or (latest_weights(),)
    models = [load_model(path) for path in paths]
    dataset = load_dataset(options.data or _training_data(models), (options.task,))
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
    size = stride_multiple(options.imgsz or model.image_size, model.network.stride)
    log.info("\n%s: loss %s, at %d px, on the %s split", path, model.loss, size, options.task)
    backend = TorchBackend(model.network, choose_device(options.device), options.half)
    predictor = Predictor(backend, (size, size), validation_selection(options, tuple(classes)))
    images = ImageStore(dataset.splits[options.task], size)
    workers = default_workers() if options.workers is None else options.workers
    renumbered = np.array([classes.get(number, -1) for number in range(len(model.names))])
    found = [
        Detections(one.boxes, one.scores, renumbered[one.classes])
        for one in predict_split(predictor, images, options.batch_size, workers)
    ]
    matching = Matching(images.records, found, len(dataset.names))
    metrics = measure(matching, dataset.names)
    report.log_table(matching, metrics, options.verbose)
    log.info("%s", predictor.speed_line())

    folder.mkdir(exist_ok=True)
    about = {
        "weights": str(path),
        "loss": model.loss,
        "imgsz": size,
        "data": str(dataset.source),
        "split": options.task,
    }
    report.write_json(folder / "metrics.json", metrics.plain() | about)
    if options.save_json:
        report.write_json(folder / "predictions.json", report.coco_predictions(matching, dataset.category_ids), None)
    report.draw_all(folder, matching, metrics)
    return Validation(path, model.loss, size, metrics, folder)


def _compare(results: list[Validation], folder: Path) -> None:
    rows = [(one.weights, one.loss, one.image_size, *report.figures(one.metrics.overall)) for one in results]
    log.info("\n%s", format_table([("Weights", "Loss", "Size", *report.FIGURE_HEADER), *rows], text_columns=2))
    log.info("These are single runs: seeds alone move mAP50-95 by 0.01 to 0.02 on a small dataset.")
    models = [{**one.metrics.plain(), "weights": str(one.weights), "loss": one.loss} for one in results]
    report.write_json(folder / "metrics.json", models[0] | {"models": models})
