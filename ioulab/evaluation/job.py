"""val.py: score one model or several, and other tools' detections."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ioulab.config.operating_point import OperatingPoint
from ioulab.config.options.validation import ValOptions, is_results_file
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.evaluation import report, thresholds_report
from ioulab.evaluation.differences import report_differences
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.operating_point import SplitDetector, Target
from ioulab.evaluation.outputs import THRESHOLDS_FILE, model_subfolders, reserve_outputs, save_outputs
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.evaluation.resampling import resampled_ap
from ioulab.evaluation.result import Scored, Validation
from ioulab.evaluation.results_file import read_results
from ioulab.evaluation.results_ids import PlacedResults, place_results
from ioulab.evaluation.scored_split import image_workers, load_split
from ioulab.inference.loading import LoadedModel, exports_beside, open_model
from ioulab.inference.predictor import Predictor
from ioulab.inference.thresholds import operating_point
from ioulab.plugins import load_plugins
from ioulab.system.files import latest_weights
from ioulab.system.run_folders import Ledger, make_run_folder

log = logging.getLogger(__name__)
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
    dataset = load_split(options, list(models.values()))
    dataset, class_maps = align_classes(dataset, [model.meta.names for model in models.values()], options.single_cls)
    # All are prepared first, so that one that cannot be scored is refused before anything is written.
    class_map_of = dict(zip(models, class_maps, strict=True))
    to_score = [
        place_results(files[path], dataset, options.split, options)
        if path in files
        else _prepare_model(models[path], class_map_of[path], options)
        for path in paths
    ]

    folder = make_run_folder(options.project, options.name, options.exist_ok)
    ledger = Ledger(folder)
    subfolders = model_subfolders(paths)
    reserve_outputs(ledger, subfolders, dataset, options)
    results = [
        _validate(entry, dataset, options, ledger, subfolder, examine)
        for entry, subfolder in zip(to_score, subfolders, strict=True)
    ]
    if len(results) > 1:
        report_differences(results, folder)
    limits = [result.metrics.detection_limit for result in results]
    report.log_limits(dataset.splits[options.split], limits, options.max_det)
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
            scored = Scored(entry.model, entry.predictor, entry.class_map, dataset, matching, result.metrics, options)
            result = examine(scored, result, ledger)
    if subfolder:
        result = dataclasses.replace(result, resampled=resampled_ap(list(matching.rankings())))
    save_outputs(ledger, subfolder, result, matching, dataset, options)
    return result


def _score_file(
    placed: PlacedResults, dataset: Dataset, options: ValOptions, folder: Path
) -> tuple[Matching, Validation]:
    split = options.split
    log.info("\n%s: %s, on the %s split", placed.path, placed.reading, split)
    matching = Matching(dataset.splits[split], placed.image_detections, len(dataset.names))
    result = Validation(placed.path, measure(matching, dataset.names), folder)
    report.log_table(result.metrics, options.verbose)
    return matching, result


def _score_model(
    entry: _ModelToScore, dataset: Dataset, options: ValOptions, folder: Path
) -> tuple[Matching, Validation]:
    model, predictor, class_map, _ = entry
    split = options.split
    log.info("\n%s: loss %s, %s, on the %s split", model.path, model.meta.loss, predictor.geometry, split)
    batch_size = options.batch_size
    if options.task == "speed":
        batch_size = batch_size or 1
        predictor.warm_up()
    matching = match_split(predictor, dataset, split, class_map, batch_size, image_workers(options))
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
        entry.model, dataset, options.split, entry.class_map, options.detector_options(), image_workers(options)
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
        in_effect = entry.point.without(*detector.options.given())
        own_options = f" and their options ({in_effect.options_text})" if in_effect.options else ""
        thresholds_report.log_trial(trial, detector, f"With the thresholds of {path}{own_options}:")
    else:
        return result
    return dataclasses.replace(result, thresholds=path, at_thresholds=thresholds_report.trial_rows(trial, detector))
