"""ioulab check: what a person needs to know about a dataset before training on it."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from ioulab.config.options.datasets import CheckOptions
from ioulab.datasets.held_out import with_held_out_val
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.image_notes import inspect_image
from ioulab.datasets.leaks import note_leaks
from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.scan_report import ScanReport, indented_list
from ioulab.errors import IoULabError
from ioulab.imaging.drawing import Marks, Panel, sample_sheet
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.imaging.sample_choice import choose_samples
from ioulab.models.spec import ModelSpec, read_model_spec
from ioulab.system.concurrency import default_workers, prefetch, progress
from ioulab.system.run_folders import make_run_folder
from ioulab.system.tables import counted, format_table, printable
from ioulab.utils.anchors import ENOUGH_RECALL, HARD_TO_SEE, best_possible_recall
from ioulab.utils.boxes import Floats
from ioulab.utils.loss_settings import LossSettings

log = logging.getLogger(__name__)
SHEET = "samples.jpg"
USUAL_IMAGE_SIZE = 640
PERCENTILES = {"min": 0, "5%": 5, "median": 50, "95%": 95, "max": 100}


def run_check(options: CheckOptions) -> None:
    """Log the dataset's statistics, repairs and faults, and draw some of its images. Raise if it has faults."""
    check = DatasetCheck(options)
    check.describe(InputGeometry.square(options.imgsz or USUAL_IMAGE_SIZE))
    check.conclude()


class DatasetCheck:
    """This reads a dataset and decodes its images. Its `dataset` lacks the images that have faults."""

    def __init__(self, options: CheckOptions) -> None:
        self._options = options
        self._spec = read_model_spec(options.cfg)
        self._scan_report = ScanReport(keeps_sources=options.weights is not None)
        dataset = load_all_splits(options.data, self._scan_report)
        self.dataset = _without_undecodable_images(dataset, self._scan_report)
        records = (record for records in self.dataset.splits.values() for record in records)
        self._labelled = [record for record in records if not record.ignored.all()]

    def describe(self, geometry: InputGeometry) -> Path | None:
        """Log the statistics, and draw some images into a new results folder. With no labels there is no folder."""
        dataset = self.dataset
        options = self._options
        log.info("%s: %s", dataset.source, counted(len(dataset.names), "class", "classes"))
        if len(self._labelled) > 1 and "train" in dataset.splits and "val" not in dataset.splits:
            dataset = with_held_out_val(dataset)
        note_leaks(dataset.splits, self._scan_report)
        _log_counts(dataset)
        if not self._labelled:
            return None
        box_sizes = ImageCache(self._labelled, geometry).box_sizes()
        _log_box_sizes(box_sizes, max(geometry.frame))
        _log_anchor_fit(box_sizes, self._spec)
        folder = make_run_folder(options.project, options.name, options.exist_ok, [SHEET])
        _draw_sheet(folder / SHEET, self._labelled, dataset.names)
        log.info("Images with their boxes: %s", folder / SHEET)
        return folder

    def conclude(self) -> None:
        """Log the repairs and the faults. Raise if there are faults, or no labels."""
        self._scan_report.log_repairs(limit=None)
        if faults := self._scan_report.all_faults():
            log.info("\nFaults:%s", indented_list(faults))
            raise IoULabError(f"{counted(len(faults), 'fault')}. Fix them, or train with --skip-bad.")
        if not self._labelled:
            raise IoULabError("no labels: none of the images has a box.")
        log.info("No faults.")


def _without_undecodable_images(dataset: Dataset, scan_report: ScanReport) -> Dataset:
    """Decode every image, and leave out those that fail. A scan reads only the two ends of a file."""
    paths = list(dict.fromkeys(record.path for records in dataset.splits.values() for record in records))
    found = progress(prefetch(inspect_image, paths, default_workers()), "Decoding", len(paths))
    for path, (fault, notes) in zip(paths, found, strict=True):
        if fault:
            scan_report.faults[path].append(fault)
        for note in notes:
            scan_report.note(note, path)
    splits = {
        split: [record for record in records if record.path not in scan_report.faults]
        for split, records in dataset.splits.items()
    }
    return dataclasses.replace(dataset, splits=splits)


def _log_counts(dataset: Dataset) -> None:
    """Log a table of images and objects, with a column for each split."""
    splits = list(dataset.splits.values())
    class_counts = [_objects_per_class(records, len(dataset.names)) for records in splits]
    backgrounds = [sum(len(record.boxes) == 0 for record in records) for records in splits]
    ignored = [sum(map(_ignored_count, records)) for records in splits]
    rows: list[tuple[object, ...]] = [
        ("", *dataset.splits),
        ("Images", *map(len, splits)),
        ("- with no boxes", *backgrounds),
        ("Crowd or difficult boxes", *ignored),
        ("Objects", *map(sum, class_counts)),
    ]
    for class_id, name in enumerate(dataset.names):
        rows.append((f"- {name}", *(counts[class_id] for counts in class_counts)))
    log.info("\n%s", format_table(rows))

    for split, counts in zip(dataset.splits, class_counts, strict=True):
        absent = [name for name, count in zip(dataset.names, counts, strict=True) if not count]
        if absent:
            log.warning("The %s split has no object of: %s.", split, printable(", ".join(absent)))


def _ignored_count(record: Record) -> int:
    """Count a region that is ignored for every class once."""
    return len(set(map(tuple, record.boxes[record.ignored].tolist())))


def _objects_per_class(records: list[Record], class_count: int) -> list[int]:
    class_ids = [class_id for record in records for class_id in record.classes[~record.ignored]]
    return [int(count) for count in np.bincount(np.array(class_ids, int), minlength=class_count)]


def _log_box_sizes(box_sizes: Floats, image_size: int) -> None:
    widths, heights = np.percentile(box_sizes, list(PERCENTILES.values()), axis=0).round().astype(int).T.tolist()
    rows = [
        (f"Boxes at {image_size} px", *PERCENTILES),
        ("Width", *widths),
        ("Height", *heights),
    ]
    log.info("\n%s\n", format_table(rows))
    small_share = (box_sizes.min(axis=1) < HARD_TO_SEE).mean()
    if small_share:
        log.info(
            "%.1f%% of the boxes are under %d pixels on a side. A larger --imgsz or --tile helps to find them.",
            100 * small_share,
            HARD_TO_SEE,
        )


def _log_anchor_fit(box_sizes: Floats, spec: ModelSpec) -> None:
    if spec.is_anchor_free:
        return
    if isinstance(spec.anchors, int):
        log.info("Anchors: %s has none of its own, so training fits them.", spec.origin)
        return
    recall = best_possible_recall(box_sizes, np.reshape(spec.anchors, (-1, 2)), LossSettings().anchor_t)
    conclusion = "they fit" if recall >= ENOUGH_RECALL else "training will try to fit better ones"
    log.info("Anchors of %s: best possible recall %.3f, so %s.", spec.origin, recall, conclusion)


def _draw_sheet(path: Path, records: list[Record], names: tuple[str, ...]) -> None:
    """Draw images of every class, with their boxes."""
    panels = []
    for index in choose_samples([record.objects()[1] for record in records]):
        record = records[index]
        boxes, classes = record.objects()
        panels.append(Panel.shrunk(read_image(record.path), Marks.of_objects(boxes, classes, names), record.path.name))
    write_image(path, sample_sheet(panels))
