"""The benchmark's inputs, copied to the scratch folder because the peers write beside their data."""

import contextlib
import io
import json
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from harness import ROOT, SCRATCH, ours, output_flags, timed
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

sys.path.insert(0, str(ROOT))

from ioulab.checkpoints.metadata import numbered_names
from ioulab.imaging.images import read_image, resize, write_image
from ioulab.inference.video import USUAL_RATE, VideoWriter

VIDEO_SIZE = (1280, 720)
PHOTO_SIZE = (4000, 3000)
PHOTOS = 16
MOSAIC_TILE = (128, 96)
# COCO's proportions.
VAL_EVERY = 24
BOXES_PER_IMAGE = 860 / 120
CLASSES = 80


def _convert(source: Path, dataset_format: str) -> Path:
    out = SCRATCH / f"{source.name}-{dataset_format}"
    timed([sys.executable, "-m", "ioulab", "convert", source, "--to", dataset_format, "--out", out])
    return out


@cache
def dataset(source: Path, every: int = 1) -> Path:
    """Copy every Nth image in YOLO's format, and return the yaml. It has the absolute `path` that YOLOv5 needs."""
    folder = SCRATCH / f"{source.name}-{every}"
    shutil.move(_convert(source, "yolo"), folder)
    for index, image in enumerate(sorted(folder.glob("images/*/*"))):
        if index % every:
            image.unlink()
            (folder / "labels" / image.parent.name / f"{image.stem}.txt").unlink()
    description = yaml.safe_load((folder / "data.yaml").read_text())
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images/val", **description, "path": str(folder)}))
    return folder / "data.yaml"


@cache
def large_dataset(shared: Path, images: int) -> Path:
    """Make a YOLO dataset of COCO's proportions, with random boxes, and return its yaml.

    Each image is a mosaic of four photos, so that the search for leaks has no copies to skip.
    """
    folder = SCRATCH / f"large-{images}"
    rng = np.random.default_rng(0)
    photos = sorted(shared.glob("datasets/voc07-256/images/*/*"))
    tiles = np.array([resize(read_image(photo), MOSAIC_TILE) for photo in photos])
    for split, count in (("train", images - images // VAL_EVERY), ("val", images // VAL_EVERY)):
        image_folder = folder / "images" / split
        label_folder = folder / "labels" / split
        image_folder.mkdir(parents=True)
        label_folder.mkdir(parents=True)
        for index, boxes in enumerate(rng.geometric(1 / BOXES_PER_IMAGE, count)):
            rows = [np.hstack(tiles[rng.integers(len(tiles), size=2)]) for _ in range(2)]
            Image.fromarray(np.vstack(rows)).save(image_folder / f"{index:012}.jpg")
            (label_folder / f"{index:012}.txt").write_text(_random_labels(rng, boxes))
    description = {
        "path": str(folder),
        "train": "images/train",
        "val": "images/val",
        "names": list(numbered_names(CLASSES)),
    }
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


def _random_labels(rng: np.random.Generator, boxes: int) -> str:
    sizes = rng.uniform(0.15, 0.8, (boxes, 2)) ** 2
    classes = rng.integers(CLASSES, size=boxes)
    centres = rng.uniform(sizes / 2, 1 - sizes / 2)
    rows = np.column_stack((classes, centres, sizes)).tolist()
    return "".join("{:.0f} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)


def video(photos: list[Path], frames: int, size: tuple[int, int]) -> Path:
    """Write a video that shows each photo for three frames, over and over, and return its path."""
    path = SCRATCH / f"clip-{frames}.mp4"
    stills = [resize(read_image(photo), size) for photo in photos]
    with contextlib.closing(VideoWriter(path, size, USUAL_RATE)) as writer:
        for index in range(frames):
            writer.write(stills[index // 3 % len(stills)], float(index / USUAL_RATE))
    return path


@cache
def media(images: Path) -> dict[str, Path]:
    """Return sources to detect on, by title, made from a folder of photos."""
    files = sorted(images.iterdir())
    frames = 3 * len(files)
    photos = SCRATCH / "photos"
    photos.mkdir(exist_ok=True)
    for file in files[:PHOTOS]:
        write_image(photos / file.name, resize(read_image(file), PHOTO_SIZE))
    return {
        "One image": files[0],
        f"{len(files)} images": images,
        f"{frames} frames of 720p": video(files, frames, VIDEO_SIZE),
        f"{PHOTOS} photos of 12 megapixels": photos,
    }


@cache
def _as_coco(source: Path) -> Path:
    return _convert(source, "coco")


def coco_ap(weights: Path, source: Path, image_size: int, *flags: object) -> float:
    """Return the checkpoint's mAP50-95 on the val split, as pycocotools scores it. `flags` go to val.py."""
    data = _as_coco(source)  # val then saves its predictions under this copy's ids
    flags += ("--save-json", *output_flags("scored"))
    timed(ours("val", "--weights", weights, "--data", data, "--img", image_size, *flags))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(data / "annotations/instances_val.json"))
        found = truth.loadRes(json.loads((SCRATCH / "runs/scored/predictions.json").read_text()))
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])
