"""detect --save-dataset, with a network that finds the bright quarters of an image."""

import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import snapshot
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from test_without_torch import CORNERS, SIDE, lit, weights  # noqa: F401, a fixture

from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.scan_report import ScanReport
from ioulab.imaging.images import write_image
from ioulab.inference import prelabels
from ioulab.inference.video import USUAL_RATE, VideoWriter

DATASET = Path("runs/detect/exp/dataset")
PHOTOS = {  # the lit corner, and the paths under images/ as COCO and as YOLO
    "a.jpg": (0, "train/a.jpg", "train/a.jpg"),
    "a.png": (1, "train/a-2.png", "train/a-2.png"),
    "val/a.jpg": (2, "train/val/a.jpg", "val/a.jpg"),
    "north/images/猫 1.v2.jpg": (3, "train/north/images/猫 1.v2.jpg", "north-images_/猫 1.v2.jpg"),
    "north/dark.jpg": (None, "train/north/dark.jpg", "north/dark.jpg"),
}


@pytest.fixture
def detect(cli, weights):  # noqa: F811
    for name, (corner, *_) in PHOTOS.items():
        path = Path("photos", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_image(path, lit((SIDE, SIDE) if corner is None else CORNERS[corner]))
    return lambda *flags: cli("detect", "--weights", weights, "--nosave", "--save-dataset", *flags)


def corners_by_image():
    """Also checks that each box lies on the bright pixels, as a tool that knows no EXIF shows them."""
    scan_report = ScanReport()
    dataset = load_all_splits(DATASET, scan_report)
    assert (dataset.names, list(dataset.splits), dict(scan_report.faults)) == (("lamp",), ["train"], {})
    found = {}
    for record in dataset.splits["train"]:
        boxes = record.boxes.round().astype(int).tolist()
        with Image.open(record.path) as image:
            assert all(np.asarray(image.crop(box)).mean() > 240 for box in boxes)
        found[record.path.relative_to(DATASET.absolute() / "images").as_posix()] = [tuple(box[:2]) for box in boxes]
    return found


@pytest.mark.parametrize(("label_format", "column"), [("coco", 1), ("yolo", 2)])
def test_photos_keep_their_bytes_and_their_folders(cli, detect, label_format, column):
    assert detect(label_format, "--source", "photos").code == 0
    assert corners_by_image() == {row[column]: [] if row[0] is None else [CORNERS[row[0]]] for row in PHOTOS.values()}
    originals = snapshot("photos")
    assert snapshot(DATASET / "images") == {row[column]: originals[name] for name, row in PHOTOS.items()}
    assert cli("check", DATASET).code == 0
    assert cli("convert", DATASET, "--to", "coco", "--out", "copy").code == 0
    description = DATASET / ("data.yaml" if label_format == "yolo" else "annotations/instances_train.json")
    assert "Model-labelled, by lamps.onnx" in description.read_text(encoding="utf-8")


def test_a_photo_named_like_a_class_list_keeps_its_labels(cli, detect):
    write_image(Path("labels.jpg"), lit(CORNERS[1]))
    assert detect("yolo", "--source", "labels.jpg").code == 0
    assert corners_by_image() == {"train/labels_.jpg": [CORNERS[1]]}
    assert detect("coco", "--source", "labels.jpg", "--name", "coco").code == 0
    assert cli("convert", "runs/detect/coco/dataset", "--to", "yolo", "--out", "copy").code == 0
    (record,) = load_all_splits(Path("copy"), ScanReport()).splits["train"]
    assert len(record.boxes) == 1


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_turned_photos_and_video_frames(detect, label_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(lit(CORNERS[0])).save("turned.jpg", exif=exif)
    with contextlib.closing(VideoWriter(Path("clip.mp4"), (SIDE, SIDE), USUAL_RATE)) as video:
        for number, corner in enumerate(CORNERS):
            video.write(lit(corner), number / USUAL_RATE)
    assert "Saved upright" in detect(label_format, "--source", "turned.jpg", "clip.mp4", "--vid-stride", 2).out
    frames = "train/clip_mp4" if label_format == "coco" else "clip_mp4"
    assert corners_by_image() == {
        "train/turned.jpg": [CORNERS[1]],
        f"{frames}/clip_000001.jpg": [CORNERS[0]],
        f"{frames}/clip_000003.jpg": [CORNERS[2]],
    }


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_ctrl_c_leaves_a_whole_dataset_of_the_images_so_far(detect, monkeypatch, label_format):
    write_bytes = Path.write_bytes

    def interrupted(path, content):
        write_bytes(path, content[:100] if path.name == "dark.jpg" else content)
        if path.name == "dark.jpg":
            raise KeyboardInterrupt

    monkeypatch.setattr(prelabels.Path, "write_bytes", interrupted)
    assert detect(label_format, "--source", "photos").code == 130
    assert set(corners_by_image()) == set(snapshot(DATASET / "images")) == {"train/a.jpg", "train/a-2.png"}


def test_an_unreadable_file_is_left_out_and_a_dataset_is_never_replaced(detect):
    Path("photos/broken.jpg").write_text("no")
    assert detect("coco", "--source", "photos").code == 1
    path = DATASET / "annotations/instances_train.json"
    assert (len(COCO(path).imgs), len(json.loads(path.read_text())["annotations"])) == (5, 4)
    before = snapshot(DATASET)
    assert "may have been corrected" in detect("yolo", "--source", "photos", "--exist-ok").err
    assert snapshot(DATASET) == before
    assert detect("coco", "--source", "photos/broken.jpg").code == 1
    assert not list(Path("runs/detect/exp2").glob("*dataset*"))
