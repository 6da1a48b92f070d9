"""A new label format needs only its reader and an entry in a table of `label_formats`."""

import csv
import json
from pathlib import Path

import pytest
from test_datasets import copy, objects_of, write

from ioulab import IoULabError
from ioulab.datasets import label_formats
from ioulab.datasets.formats import AnnotationFileFormat, PerImageFormat
from ioulab.datasets.headers import read_header
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.paths import find_image
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import RawBox, make_record


def read_json_boxes(label, _image, _size, context):
    rows = json.loads(label.read_text())
    return [RawBox(str(label), context.class_id_of(name, label), tuple(corners)) for name, *corners in rows]


def read_csv(path, context):
    boxes = {}
    for number, (file, name, *corners) in enumerate(csv.reader(path.read_text().splitlines()), 1):
        location = f"{path}, line {number}"
        box = RawBox(location, context.class_id_of(name, location), tuple(map(float, corners)))
        boxes.setdefault(find_image(file, [path.parent], location), []).append(box)
    records = [make_record(image, read_header(image), boxes[image], context.scan_report) for image in boxes]
    return RecordGroup(records, path, tuple(context.class_ids))


@pytest.fixture
def expected(cli, tiny_data):
    """The objects of the images that are copied into `val`."""
    dataset = load_dataset(tiny_data, ("val",))
    for record in dataset.splits["val"]:
        copy(record, "val")
    return objects_of(dataset, "val")


def test_a_format_with_a_file_for_each_image(expected, monkeypatch):
    added = PerImageFormat("JSON", ".json", lambda text: text.startswith("[["), read_json_boxes)
    monkeypatch.setattr(label_formats, "PER_IMAGE_FORMATS", (*label_formats.PER_IMAGE_FORMATS, added))
    for name, rows in expected.items():
        write(Path("val", name).with_suffix(".json"), json.dumps(rows))
    assert objects_of(load_dataset(Path(), ("val",)), "val") == expected
    Path("val/val0000.json").rename("val/val0000.xml")
    with pytest.raises(IoULabError, match=r"val0000\.xml is in another format .* Save it as JSON"):
        load_dataset(Path(), ("val",))


def test_a_format_with_one_file_for_all_images(expected, monkeypatch):
    added = AnnotationFileFormat(lambda path: path.suffix == ".csv", read_csv)
    monkeypatch.setattr(label_formats, "ANNOTATION_FILE_FORMATS", (*label_formats.ANNOTATION_FILE_FORMATS, added))
    lines = [",".join(map(str, (name, *row))) for name, rows in expected.items() for row in rows]
    write("val/boxes.csv", "\n".join(lines))
    write("data.yaml", "val: val/boxes.csv")
    assert objects_of(load_dataset(Path("data.yaml"), ("val",)), "val") == expected
