"""ioulab check: what a person needs to know about a dataset before training on it."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from ioulab.config.options.datasets import CheckOptions
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_whole, note_shared_images, with_held_out_val
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.drawing import Marks, Panel, contact_sheet
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.spec import ModelSpec, read_model_spec
from ioulab.system.concurrency import default_workers, prefetch, progress
from ioulab.system.run_folders import make_run_folder
from ioulab.system.tables import counted, format_table, printable
from ioulab.utils.anchors import ENOUGH_RECALL, HARD_TO_SEE, best_possible_recall
from ioulab.utils.boxes import Floats
from ioulab.utils.loss_settings import LossSettings

log = logging.getLogger(__name__)
SHEET = "samples.jpg"
SHEET_IMAGES = 16
PERCENTILES = (0, 5, 50, 95, 100)


def run_check(options: CheckOptions) -> None:
    """Raises at the end if the dataset has faults."""
    spec, scan_report = read_model_spec(options.cfg), ScanReport()
    dataset = _decodable(load_whole(options.data, scan_report), scan_report)
    log.info("%s: %s", dataset.source, counted(len(dataset.names), "class", "classes"))
    labelled = [record for records in dataset.splits.values() for record in records if not record.ignored.all()]
    if len(labelled) > 1 and "train" in dataset.splits:
        dataset = dataset if "val" in dataset.splits else with_held_out_val(dataset)
        note_shared_images(dataset, scan_report)
    _log_counts(dataset)
    if labelled:
        _log_sizes(ImageCache(labelled, InputGeometry.square(options.imgsz)).box_sizes(), options.imgsz, spec)
        sheet = make_run_folder(options.project, options.name, options.exist_ok, [SHEET]) / SHEET
        _draw_sheet(sheet, labelled, dataset.names)
        log.info("Pictures with their boxes: %s", sheet)
    scan_report.log_repairs(limit=None)
    if faults := scan_report.all_faults():
        log.info("\nFaults:%s", "".join(f"\n  {printable(fault)}" for fault in faults))
        raise IoULabError(f"{counted(len(faults), 'fault')}. Mend them, or train with --skip-bad.")
    if not labelled:
        raise IoULabError("no labels: none of the images has a box.")
    log.info("No faults.")


def _decodable(dataset: Dataset, scan_report: ScanReport) -> Dataset:
    """Without the images that fail to decode, which a scan's look at their two ends cannot tell."""

    def fault_of(path: Path) -> str | None:
        try:
            read_image(path)
        except IoULabError as fault:
            return str(fault)
        return None

    paths = list(dict.fromkeys(record.path for records in dataset.splits.values() for record in records))
    for path, fault in zip(
        paths, progress(prefetch(fault_of, paths, default_workers()), "Decoding", len(paths)), strict=True
    ):
        if fault:
            scan_report.faults[path].append(fault)
    splits = {
        split: [one for one in records if one.path not in scan_report.faults]
        for split, records in dataset.splits.items()
    }
    return dataclasses.replace(dataset, splits=splits)


def _log_counts(dataset: Dataset) -> None:
    splits = dataset.splits.values()
    counts = [
        np.bincount([kind for one in records for kind in one.objects()[1]], minlength=len(dataset.names))
        for records in splits
    ]
    rows = [
        ("", *dataset.splits),
        ("Images", *map(len, splits)),
        ("  with no boxes", *(sum(not len(one.boxes) for one in records) for records in splits)),
        ("Crowd or difficult boxes", *(sum(int(one.ignored.sum()) for one in records) for records in splits)),
        ("Objects", *(int(of_split.sum()) for of_split in counts)),
        *((f"  {name}", *row) for name, row in zip(dataset.names, np.transpose(counts).tolist(), strict=True)),
    ]
    log.info("\n%s", format_table(rows))
    for split, of_split in zip(dataset.splits, counts, strict=True):
        if absent := [name for name, count in zip(dataset.names, of_split, strict=True) if not count]:
            log.warning("The %s split has no object of: %s.", split, printable(", ".join(absent)))


def _log_sizes(sizes: Floats, image_size: int, spec: ModelSpec) -> None:
    widths, heights = np.percentile(sizes, PERCENTILES, axis=0).round().astype(int).T.tolist()
    rows = [
        (f"Boxes at {image_size} px", "least", "5%", "median", "95%", "most"),
        ("Width", *widths),
        ("Height", *heights),
    ]
    log.info("\n%s\n", format_table(rows))
    if small := (sizes.min(axis=1) < HARD_TO_SEE).mean():
        log.info(
            "%.1f%% of the boxes are under %d pixels on a side. A larger --imgsz or --tile helps those.",
            100 * small,
            HARD_TO_SEE,
        )
    if isinstance(spec.anchors, int):
        log.info("Anchors: %s has none of its own, so training fits them.", spec.origin)
    else:
        recall = best_possible_recall(sizes, np.reshape(spec.anchors, (-1, 2)), LossSettings().anchor_t)
        verdict = "they fit" if recall >= ENOUGH_RECALL else "training will try to fit better ones"
        log.info("Anchors of %s: best possible recall %.3f, so %s.", spec.origin, recall, verdict)


def _draw_sheet(path: Path, records: list[Record], names: tuple[str, ...]) -> None:
    spread = [records[index] for index in np.unique(np.linspace(0, len(records) - 1, SHEET_IMAGES).astype(int))]
    panels = [
        Panel.shrunk(read_image(one.path), Marks.of_objects(*one.objects(), names), one.path.name) for one in spread
    ]
    write_image(path, contact_sheet(panels))
