"""ioulab convert: write a copy of a dataset as COCO or YOLO."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.config.options.datasets import ConvertOptions
from ioulab.datasets.loading import load_all_splits, stop_or_skip_faults
from ioulab.datasets.records import Dataset, Record, image_ids
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.yolo import yolo_text
from ioulab.errors import IoULabError
from ioulab.system.concurrency import progress
from ioulab.system.files import building, unique_names
from ioulab.system.run_folders import naming
from ioulab.system.yaml_files import yaml_text
from ioulab.utils.boxes import to_xywh

log = logging.getLogger(__name__)


def run_conversion(options: ConvertOptions) -> None:
    """Write the copy to a new folder, which appears only when it is complete."""
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise IoULabError(
            f"--out {options.out} exists and is not an empty folder. Nothing is overwritten: choose another folder."
        )
    scan_report = ScanReport()
    dataset = load_all_splits(options.data, scan_report)
    dataset = stop_or_skip_faults(dataset, scan_report, options.skip_bad)
    image_folders = {record.path.parent for records in dataset.splits.values() for record in records}
    if any(out.is_relative_to(folder.resolve()) for folder in (dataset.source, *image_folders)):
        raise IoULabError(
            f"--out {options.out} is inside the dataset, which is never written to. Choose another folder."
        )

    write = _write_coco if options.to == "coco" else _write_yolo
    with naming(options.out), building(out) as folder:
        write(folder, dataset, scan_report)
    scan_report.log_repairs()
    counts = ", ".join(f"{len(records):,} {split}" for split, records in dataset.splits.items())
    log.info("Wrote %s images to %s", counts, options.out)


def _copy_images(records: Sequence[Record], folder: Path, scan_report: ScanReport) -> list[Path]:
    """Copy the images into one folder, and return the copies' paths."""
    folder.mkdir(parents=True)
    stems = unique_names([record.path.stem for record in records])
    copies = [folder / (stem + record.path.suffix) for stem, record in zip(stems, records, strict=True)]
    for record, copy in progress(zip(records, copies, strict=True), "Copying", len(copies)):
        copy.write_bytes(record.path.read_bytes())  # shutil.copyfile would blame the source for a full disk
        if copy.name != record.path.name:
            scan_report.note("Images that share a name were renamed", f"{record.path} to {copy.name}")
    return copies


def _write_coco(folder: Path, dataset: Dataset, scan_report: ScanReport) -> None:
    (folder / "annotations").mkdir(parents=True)
    for split, records in dataset.splits.items():
        copies = _copy_images(records, folder / split, scan_report)
        document = _coco_document(records, copies, dataset)
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document), encoding="ascii")


def _coco_document(records: Sequence[Record], copies: Sequence[Path], dataset: Dataset) -> dict[str, Any]:
    images = []
    annotations: list[dict[str, Any]] = []
    for record, copy, image_id in zip(records, copies, image_ids(records), strict=True):
        width, height = record.size
        images.append({"id": image_id, "file_name": copy.name, "width": width, "height": height})
        boxes = to_xywh(record.boxes).round(4).tolist()
        areas = record.areas.round(4).tolist()
        for index, class_id in enumerate(record.classes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": dataset.category_ids[class_id],
                "bbox": boxes[index],
                "area": areas[index],
                "iscrowd": int(record.crowds[index]),
            }
            if record.ignored[index] and not record.crowds[index]:
                annotation["ignore"] = 1
            annotations.append(annotation)
    categories = [
        {"id": category_id, "name": name} for category_id, name in zip(dataset.category_ids, dataset.names, strict=True)
    ]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def _write_yolo(folder: Path, dataset: Dataset, scan_report: ScanReport) -> None:
    for split, records in dataset.splits.items():
        copies = _copy_images(records, folder / "images" / split, scan_report)
        label_folder = folder / "labels" / split
        label_folder.mkdir(parents=True)
        for record, copy in zip(records, copies, strict=True):
            boxes, classes = record.objects()
            (label_folder / f"{copy.stem}.txt").write_text(yolo_text(boxes, classes, record.size), encoding="ascii")
            for _ in range(record.ignored.sum()):
                scan_report.note(
                    "Crowd and difficult boxes were left out, as YOLO labels cannot mark them", record.path
                )
    split_paths = {split: f"images/{split}" for split in dataset.splits}
    data_yaml = split_paths | {"names": dict(enumerate(dataset.names))}
    (folder / "data.yaml").write_text(yaml_text(data_yaml), encoding="utf-8")
