"""val.py: score one model or several, and other tools' detections."""

import dataclasses
import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ioulab.config.operating_point import OperatingPoint
from ioulab.config.options.validation import ValOptions, is_results_file
from ioulab.datasets.held_out import with_unseen_val
from ioulab.datasets.loading import load_dataset, read_dataset_config
from ioulab.datasets.records import Dataset, Record
from ioulab.errors import IoULabError
from ioulab.evaluation import report, thresholds_report
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.operating_point import SplitDetector, Target
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.evaluation.resampling import interval, resampled_ap
from ioulab.evaluation.results_file import read_results
from ioulab.evaluation.results_ids import PlacedResults, place_results
from ioulab.inference.loading import LoadedModel, exports_beside, open_model
from ioulab.inference.outputs import write_labels
from ioulab.inference.predictor import Predictor
from ioulab.inference.thresholds import operating_point
from ioulab.plugins import load_plugins
from ioulab.system.concurrency import default_workers
from ioulab.system.files import export_format, latest_weights, safe_name, unique_names, write_json
from ioulab.system.run_folders import Ledger, make_run_folder
from ioulab.system.tables import format_table, signed, span
from ioulab.utils.boxes import Floats

log = logging.getLogger(__name__)
THRESHOLDS_FILE = "thresholds.yaml"
REPORT = "report.html"
REPORT_HYP = "hyp.yaml"  # for the commands in the report


@dataclass(frozen=True)
class Validation:
    """This is the result on one split of one model, or of another tool's predictions.json."""

    weights: Path
    metrics: Metrics
    folder: Path
    loss: str | None = None  # a predictions.json has no loss, size or speed
    image_size: int | None = None
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)  # per image, by stage
    resampled: Floats | None = None  # mAP50-95 on resampled images, if there are other models to compare with
    thresholds: Path | None = None  # the file that was written, or that the thresholds came from
    at_thresholds: list[dict[str, Any]] | None = None  # what detection gives with it: for all classes, then for each
    report: Path | None = None  # the page of --report
    findings: list[dict[str, Any]] | None = None  # what that page opens with

    def __repr__(self) -> str:
        return f"<Validation: mAP50-95 {self.metrics.coco['AP']:.3f}, {self.weights}>"

    def to_dict(self) -> dict[str, object]:
        """Return the metrics, with the model's details and speed, as metrics.json holds them."""
        details: dict[str, object] = {
            "weights": str(self.weights),
            "loss": self.loss,
            "imgsz": self.image_size,
            "ms_per_image": self.milliseconds,
        }
        if self.at_thresholds:
            details["at_thresholds"] = self.at_thresholds
        if self.findings:
            details["findings"] = self.findings
        return self.metrics.to_dict() | details


class Scored(NamedTuple):
    """This is a model that has just been scored, with all that it takes to run it again."""

    model: LoadedModel
    predictor: Predictor
    class_map: dict[int, int]
    dataset: Dataset
    split: str
    matching: Matching
    metrics: Metrics
    batch_size: int | None
    workers: int


Examiner = Callable[[Scored, Validation, Ledger], Validation]  # it may write files, and adds to the result


class _ModelToScore(NamedTuple):
    model: LoadedModel
    predictor: Predictor
    class_map: dict[int, int]  # from the model's class ids to the dataset's
    point: OperatingPoint | None  # of the file that --conf names, or that an export remembers


def run_validation(options: ValOptions, examine: Examiner | None = None) -> list[Validation]:
    """Score each model or results file on one split, save the results, and return them.

    `examine` writes --report, which is made of more than scoring and so lies higher in the import order.
    """
    load_plugins(options.plugin)
    paths = list(options.weights or (latest_weights(),))
    files = {path: read_results(path) for path in paths if is_results_file(path)}
    models = {path: _open(path, options) for path in paths if path not in files}
    if options.task == "speed" and len(paths) == 1:
        exports = {export.path: export for export in _usable_exports(paths[0], options)}
        models |= exports
        paths += exports
    dataset = _load_split(options, list(models.values()))
    dataset, class_maps = align_classes(dataset, [model.meta.names for model in models.values()], options.single_cls)
    # All are prepared first, so that one that cannot be scored is refused before anything is written.
    class_map_of = dict(zip(models, class_maps, strict=True))
    to_score = [
        place_results(files[path], dataset, _split(options), options)
        if path in files
        else _prepare_model(models[path], class_map_of[path], options)
        for path in paths
    ]

    folder = make_run_folder(options.project, options.name, options.exist_ok)
    ledger = Ledger(folder)
    subfolders = _subfolders(paths)
    _reserve_outputs(ledger, subfolders, dataset, options)
    results = [
        _validate(entry, dataset, options, ledger, subfolder, examine)
        for entry, subfolder in zip(to_score, subfolders, strict=True)
    ]
    if len(results) > 1:
        _compare(results, folder)
    limits = [result.metrics.detection_limit for result in results]
    report.log_limits(dataset.splits[_split(options)], limits, options.max_det)
    if options.task == "speed":
        log.info("--task speed keeps only the boxes that detect would, so its mAP is below that of --task val.")
    log.info("Results saved to %s", folder)
    return results


def _open(path: Path, options: ValOptions) -> LoadedModel:
    return open_model(path, options.device, options.half, options.threads)


def _prepare_model(model: LoadedModel, class_map: dict[int, int], options: ValOptions) -> _ModelToScore:
    # --task speed measures latency, so only one batch runs at a time.
    max_parallel_batches = 1 if options.task == "speed" else None
    nms_config = options.nms_config(tuple(class_map))
    predictor = model.predictor(options, _image_sides(options), nms_config, max_parallel_batches)
    point = None if options.task == "speed" or _target(options) else operating_point(options.conf_thres, model.meta)
    if point:
        model.detection_predictor(options.detector_options(), None, point)  # the thresholds' options may be refused
    return _ModelToScore(model, predictor, class_map, point)


def _target(options: ValOptions) -> Target | None:
    if options.target_precision:
        return Target("precision", options.target_precision)
    return Target("recall", options.target_recall) if options.target_recall else None


def _workers(options: ValOptions) -> int:
    return default_workers() if options.workers is None else options.workers


def _split(options: ValOptions) -> str:
    return "val" if options.task == "speed" else options.task


def _load_split(options: ValOptions, models: list[LoadedModel]) -> Dataset:
    """Load the images to score. A dataset with no val split is scored whole, unless a model was trained on it."""
    split = _split(options)

    def divide(dataset: Dataset) -> Dataset:
        if divided := with_unseen_val(dataset, [model.trained() for model in models]):
            return divided
        images = dataset.splits["train"]
        if "test" in read_dataset_config(dataset.source).splits:
            log.warning(
                "The dataset has no val split, so the %d images of its train split are scored. If the model was "
                "trained on those, its scores are too high: add --task test.",
                len(images),
            )
        else:
            log.info("The dataset has no val split, so all its %d images are scored.", len(images))
        return dataclasses.replace(dataset, splits={split: images})

    return load_dataset(options.data or _training_data(models), (split,), options.skip_bad, divide)


def _image_sides(options: ValOptions) -> list[int]:
    return [options.imgsz] if options.imgsz else []


def _usable_exports(checkpoint: Path, options: ValOptions) -> Iterator[LoadedModel]:
    """Yield the checkpoint's exports that can run. The user did not name them, so the others are only logged."""
    for path in exports_beside(checkpoint):
        try:
            export = _open(path, options)
            export.predictor(options, _image_sides(options), options.nms_config())
        except IoULabError as error:
            log.info("%s is left out: %s", path.name, error)
        else:
            yield export


def _training_data(models: list[LoadedModel]) -> Path:
    """Return the dataset that all the models were trained on."""
    if not models:
        raise IoULabError("give --data: a predictions.json does not name its dataset.")
    data, *others = (model.training_data() for model in models)
    if data is None or not data.exists() or any(other != data for other in others):
        raise IoULabError("give --data: the training dataset is not on this machine, or differs between the models.")
    log.info("No --data: using the training run's %s", data)
    return data


def _subfolders(paths: list[Path]) -> list[str]:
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


def _reserve_outputs(ledger: Ledger, subfolders: list[str], dataset: Dataset, options: ValOptions) -> None:
    """Raise if the results would replace a file of the user's."""
    if options.save_txt or options.save_conf:
        labels = _label_names(dataset.splits[_split(options)])
        ledger.check(subfolder + label for subfolder in subfolders for label in labels)
    if _target(options):  # people edit this file, so it is never reserved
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


def _label_names(records: Sequence[Record]) -> list[str]:
    return [f"labels/{stem}.txt" for stem in unique_names([record.path.stem for record in records])]


def _validate(
    entry: _ModelToScore | PlacedResults,
    dataset: Dataset,
    options: ValOptions,
    ledger: Ledger,
    subfolder: str,
    examine: Examiner | None,
) -> Validation:
    """Score one model or results file, log its table, and save its files. Only one of several has a subfolder."""
    folder = ledger.folder / subfolder
    if isinstance(entry, PlacedResults):
        matching, result = _score_file(entry, dataset, options, folder)
    else:
        matching, result = _score_model(entry, dataset, options, folder)
        result = _with_thresholds(result, entry, dataset, options, ledger, subfolder)
        if examine:
            model, predictor, class_map, _ = entry
            scoring = (dataset, _split(options), matching, result.metrics, options.batch_size, _workers(options))
            result = examine(Scored(model, predictor, class_map, *scoring), result, ledger)
    if subfolder:
        result = dataclasses.replace(result, resampled=resampled_ap(list(matching.rankings())))
    _save(result, matching, dataset, options)
    if options.save_txt or options.save_conf:
        names = _label_names(matching.records)
        for name, record, detections in zip(names, matching.records, matching.image_detections, strict=True):
            write_labels(ledger, subfolder + name, detections, record.size, options.save_conf)
    return result


def _score_file(
    placed: PlacedResults, dataset: Dataset, options: ValOptions, folder: Path
) -> tuple[Matching, Validation]:
    split = _split(options)
    log.info("\n%s: %s, on the %s split", placed.path, placed.reading, split)
    matching = Matching(dataset.splits[split], placed.image_detections, len(dataset.names))
    result = Validation(placed.path, measure(matching, dataset.names), folder)
    report.log_table(result.metrics, options.verbose)
    return matching, result


def _score_model(
    entry: _ModelToScore, dataset: Dataset, options: ValOptions, folder: Path
) -> tuple[Matching, Validation]:
    model, predictor, class_map, _ = entry
    split = _split(options)
    log.info("\n%s: loss %s, %s, on the %s split", model.path, model.meta.loss, predictor.geometry, split)
    batch_size = options.batch_size
    if options.task == "speed":
        batch_size = batch_size or 1
        predictor.warm_up()
    matching = match_split(predictor, dataset, split, class_map, batch_size, _workers(options))
    result = Validation(
        weights=model.path,
        metrics=measure(matching, dataset.names),
        folder=folder,
        loss=model.meta.loss,
        image_size=max(predictor.geometry.frame),
        milliseconds=predictor.stopwatch.milliseconds_per_image(),
    )
    report.log_table(result.metrics, options.verbose)
    log.info("%s", predictor.speed_line())
    return matching, result


def _with_thresholds(
    result: Validation, entry: _ModelToScore, dataset: Dataset, options: ValOptions, ledger: Ledger, subfolder: str
) -> Validation:
    """Find and write thresholds for the target, or try out the given ones. Add what they give to the result."""
    target = _target(options)
    detector = SplitDetector(
        entry.model, dataset, _split(options), entry.class_map, options.detector_options(), _workers(options)
    )
    if target:
        trial = detector.search(target)
        thresholds_report.log_trial(trial, detector, f"Thresholds for {target}:")
        thresholds_report.log_shortfalls(trial, detector, target)
        with ledger.writing(subfolder + THRESHOLDS_FILE) as path:
            thresholds_report.write_thresholds(path, trial, detector, target)
        log.info("Give detect or export --conf %s. On other images the %s is often lower.", path, target.metric)
    elif entry.point:
        path = options.conf_thres if isinstance(options.conf_thres, Path) else entry.model.path
        trial = detector.try_out(entry.point)
        thresholds_report.log_trial(trial, detector, f"With the thresholds of {path}:")
    else:
        return result
    return dataclasses.replace(result, thresholds=path, at_thresholds=thresholds_report.trial_rows(trial, detector))


def _save(result: Validation, matching: Matching, dataset: Dataset, options: ValOptions) -> None:
    folder = result.folder
    folder.mkdir(exist_ok=True)
    write_json(folder / "metrics.json", result.to_dict() | {"data": str(dataset.source), "split": _split(options)})
    if options.save_json:
        write_json(folder / "predictions.json", report.coco_predictions(matching, dataset.category_ids), indent=None)
    if options.task != "speed":
        report.draw_all(folder, matching, result.metrics)


def _compare(results: list[Validation], folder: Path) -> None:
    """Log and save each model's difference from the first."""
    baseline = results[0]
    assert baseline.resampled is not None
    rows: list[Sequence[object]] = [
        ("Weights", "Loss", "Size", *report.METRIC_NAMES, "ms", "Difference", "95% over images")
    ]
    saved = []
    for result in results:
        assert result.resampled is not None
        difference = result.metrics.coco["AP"] - baseline.metrics.coco["AP"]
        bounds = interval(result.resampled - baseline.resampled)
        row: list[object] = [result.weights, result.loss, result.image_size]
        row += report.metric_values(result.metrics.overall)
        row.append(f"{sum(result.milliseconds.values()):.1f}" if result.milliseconds else None)
        row += ["-", "-"] if result is baseline else [signed(difference), span(*bounds)]
        rows.append(row)
        saved.append(result.to_dict() | {"AP_diff": difference, "AP_diff_images": bounds})
    log.info("\n%s", format_table(rows, text_columns=2))
    log.info(
        "The difference is in mAP50-95, against the first model. Its interval comes from resampling the images. "
        "The interval does not cover the training seed, which moves a small dataset's mAP50-95 by 0.01 to 0.02. "
        "To rank losses, use compare."
    )
    write_json(folder / "metrics.json", saved[0] | {"models": saved})
