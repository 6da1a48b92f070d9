"""ioulab convert: write a dataset again as COCO or YOLO."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.config.options.datasets import ConvertOptions
from ioulab.datasets.loading import load_whole, settle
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
    out, scan_report = options.out.resolve(), ScanReport()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise IoULabError(
            f"--out {options.out} exists and is not an empty folder. Nothing is overwritten: choose another."
        )
    dataset = settle(load_whole(options.data, scan_report), scan_report, options.skip_bad)
    folders = {dataset.source} | {record.path.parent for records in dataset.splits.values() for record in records}
    if any(out.is_relative_to(folder.resolve()) for folder in folders):
        raise IoULabError(
            f"--out {options.out} is inside the dataset, which is never written to. Choose another place."
        )
    with naming(options.out), building(out) as folder:
        for split, records in dataset.splits.items():
            names = _copy_images(
                records, folder / split if options.to == "coco" else folder / "images" / split, scan_report
            )
            if options.to == "coco":
                _write_coco(folder / "annotations" / f"instances_{split}.json", records, names, dataset)
            else:
                _write_yolo(folder / "labels" / split, records, names, scan_report)
        if options.to == "yolo":
            description = {split: f"images/{split}" for split in dataset.splits} | {
                "names": dict(enumerate(dataset.names))
            }
            (folder / "data.yaml").write_text(yaml_text(description), encoding="utf-8")
    scan_report.log_repairs()
    counts = ", ".join(f"{len(records):,} {split}" for split, records in dataset.splits.items())
    log.info("Wrote %s images to %s", counts, options.out)


def _copy_images(records: Sequence[Record], folder: Path, scan_report: ScanReport) -> list[Path]:
    """Returns their new names."""
    folder.mkdir(parents=True)
    stems = unique_names([record.path.stem for record in records])
    names = [Path(stem + record.path.suffix) for stem, record in zip(stems, records, strict=True)]
    for record, name in progress(zip(records, names, strict=True), "Copying", len(names)):
        (folder / name).write_bytes(record.path.read_bytes())  # copyfile blames the source for a full disk
        if name.name != record.path.name:
            scan_report.note("Images that share a name were renamed", f"{record.path} to {name}")
    return names


def _write_coco(path: Path, records: Sequence[Record], names: Sequence[Path], dataset: Dataset) -> None:
    images, annotations = [], list[dict[str, Any]]()
    for record, name, image_id in zip(records, names, image_ids(records), strict=True):
        images.append({"id": image_id, "file_name": name.name, "width": record.size[0], "height": record.size[1]})
        columns = to_xywh(record.boxes).round(4), record.classes, record.areas.round(4), record.crowds, record.ignored
        for box, kind, area, crowd, ignored in zip(*(column.tolist() for column in columns), strict=True):
            keys = {"id": len(annotations) + 1, "image_id": image_id, "category_id": dataset.category_ids[kind]}
            flags = {"iscrowd": int(crowd)} | ({"ignore": 1} if ignored and not crowd else {})
            annotations.append(keys | {"bbox": box, "area": area} | flags)
    categories = [
        {"id": number, "name": name} for number, name in zip(dataset.category_ids, dataset.names, strict=True)
    ]
    path.parent.mkdir(exist_ok=True)
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(document), encoding="ascii")


def _write_yolo(folder: Path, records: Sequence[Record], names: Sequence[Path], scan_report: ScanReport) -> None:
    folder.mkdir(parents=True)
    for record, name in zip(records, names, strict=True):
        (folder / f"{name.stem}.txt").write_text(yolo_text(*record.objects(), record.size), encoding="ascii")
        for _ in range(record.ignored.sum()):
            scan_report.note("Crowd and difficult boxes were left out, as YOLO labels cannot mark them", record.path)
