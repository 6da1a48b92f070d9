"""Writing a dataset's labels as COCO or YOLO, for images that are in place already."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.datasets.label_finder import CLASS_LISTS
from ioulab.datasets.records import Dataset, Record, image_ids
from ioulab.datasets.yolo import yolo_text
from ioulab.system.tables import printable
from ioulab.system.yaml_files import yaml_text
from ioulab.utils.boxes import to_xywh

IMAGES = "images"


def write_labels_as(label_format: str, folder: Path, dataset: Dataset, description: str = "") -> None:
    """Write the labels into the folder. The images lie below its `images`, and for COCO below `images/<split>`."""
    write = _write_coco if label_format == "coco" else _write_yolo
    write(folder, dataset, description)


def image_stem_for(label_format: str, stem: str) -> str:
    """Return the stem to store an image under. Readers would take the YOLO label of classes.jpg for class names."""
    return f"{stem}_" if label_format == "yolo" and f"{stem}.txt" in CLASS_LISTS else stem


def _write_coco(folder: Path, dataset: Dataset, description: str) -> None:
    (folder / "annotations").mkdir(parents=True)
    info = {"description": description} if description else {}
    for split, records in dataset.splits.items():
        document = {"info": info} | _coco_document(records, folder / IMAGES / split, dataset)
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(document), encoding="ascii")


def _coco_document(records: Sequence[Record], image_folder: Path, dataset: Dataset) -> dict[str, Any]:
    category_ids: Sequence[int] = dataset.category_ids
    if min(category_ids, default=1) < 1:  # Datumaro takes category 0 for no category
        category_ids = range(1, len(category_ids) + 1)
    images = []
    annotations: list[dict[str, Any]] = []
    for record, image_id in zip(records, _integer_ids(records), strict=True):
        width, height = record.size
        file_name = record.path.relative_to(image_folder).as_posix()
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        boxes = to_xywh(record.boxes).round(4).tolist()
        areas = record.areas.round(4).tolist()
        for index, class_id in enumerate(record.classes.tolist()):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": category_ids[class_id],
                "bbox": boxes[index],
                "segmentation": [],
                "area": areas[index],
                "iscrowd": int(record.crowds[index]),
            }
            if record.ignored[index] and not record.crowds[index]:
                annotation["ignore"] = 1
            annotations.append(annotation)
    categories = [
        {"id": category_id, "name": name} for category_id, name in zip(category_ids, dataset.names, strict=True)
    ]
    return {"images": images, "annotations": annotations, "categories": categories}


def _integer_ids(records: Sequence[Record]) -> Sequence[int | str]:
    """Return the ids that val gives the images if those are integers, as COCO's readers need, or else count from 1."""
    ids = image_ids(records)
    return ids if all(isinstance(image_id, int) for image_id in ids) else range(1, len(ids) + 1)


def _write_yolo(folder: Path, dataset: Dataset, description: str) -> None:
    data_yaml: dict[str, Any] = {}
    for split, records in dataset.splits.items():
        for record in records:
            label = folder / "labels" / record.path.relative_to(folder / IMAGES).with_suffix(".txt")
            label.parent.mkdir(parents=True, exist_ok=True)
            label.write_text(yolo_text(*record.objects(), record.size), encoding="ascii")
        image_folders = sorted({record.path.parent.relative_to(folder).as_posix() for record in records})
        data_yaml[split] = image_folders if len(image_folders) > 1 else next(iter(image_folders), f"{IMAGES}/{split}")
    data_yaml["names"] = dict(enumerate(dataset.names))
    comment = f"# {printable(description)}\n" if description else ""
    (folder / "data.yaml").write_text(comment + yaml_text(data_yaml), encoding="utf-8", errors="backslashreplace")
