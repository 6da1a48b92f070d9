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
from harness import ROOT, SCRATCH, into, ours, timed
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

sys.path.insert(0, str(ROOT))

from ioulab.checkpoints.metadata import numbered_names
from ioulab.cli.main import main
from ioulab.imaging.images import read_image, resize, write_image
from ioulab.inference.video import USUAL_RATE, VideoWriter

VIDEO_SIZE, PHOTO_SIZE, PHOTOS = (1280, 720), (4000, 3000), 16
VAL_EVERY, BOXES_PER_IMAGE, CLASSES = 24, 860 / 120, 80  # as in COCO


def _convert(source: Path, kind: str) -> Path:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if main(["convert", str(source), "--to", kind, "--out", str(out := SCRATCH / f"{source.name}-{kind}")]):
            raise SystemExit(f"cannot read {source}")
    return out


@cache
def dataset(source: Path, every: int = 1) -> Path:
    """A YOLO copy's yaml, with the absolute `path` that YOLOv5 needs, and with every Nth image."""
    folder = SCRATCH / f"{source.name}-{every}"
    shutil.move(_convert(source, "yolo"), folder)
    for number, image in enumerate(sorted(folder.glob("images/*/*"))):
        if number % every:
            image.unlink()
            (folder / "labels" / image.parent.name / f"{image.stem}.txt").unlink()
    description = yaml.safe_load((folder / "data.yaml").read_text())
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images/val", **description, "path": str(folder)}))
    return folder / "data.yaml"


def linked_dataset(shared: Path, images: int) -> Path:
    """The yaml of a YOLO dataset of COCO's proportions, whose images are links and whose boxes are random."""
    folder, random, voc = SCRATCH / f"linked-{images}", np.random.default_rng(0), shared / "datasets/voc07-256/images"
    pools = {
        "train": [*sorted(voc.glob("train/*")), *sorted(shared.glob("datasets/coco-val/val2017/*"))],
        "val": sorted(voc.glob("val/*")),
    }
    for split, count in (("train", images - images // VAL_EVERY), ("val", images // VAL_EVERY)):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number, boxes in enumerate(random.geometric(1 / BOXES_PER_IMAGE, count)):
            (folder / "images" / split / f"{number:012}.jpg").symlink_to(pools[split][number % len(pools[split])])
            sizes = random.uniform(0.15, 0.8, (boxes, 2)) ** 2
            rows = np.column_stack(
                (random.integers(CLASSES, size=boxes), random.uniform(sizes / 2, 1 - sizes / 2), sizes)
            )
            text = "".join("{:.0f} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows.tolist())
            (folder / "labels" / split / f"{number:012}.txt").write_text(text)
    description = {
        "path": str(folder),
        "train": "images/train",
        "val": "images/val",
        "names": list(numbered_names(CLASSES)),
    }
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


def video(photos: list[Path], frames: int, size: tuple[int, int]) -> Path:
    """Each photo for three frames, over and over."""
    path = SCRATCH / f"clip-{frames}.mp4"
    stills = [resize(read_image(photo), size) for photo in photos]
    with contextlib.closing(VideoWriter(path, size, USUAL_RATE)) as writer:
        for number in range(frames):
            writer.write(stills[number // 3 % len(stills)], float(number / USUAL_RATE))
    return path


@cache
def media(images: Path) -> dict[str, Path]:
    """Sources to detect on, made from a folder of photos."""
    files = sorted(images.iterdir())
    clip, photos = video(files, 3 * len(files), VIDEO_SIZE), SCRATCH / "photos"
    photos.mkdir(exist_ok=True)
    for file in files[:PHOTOS]:
        write_image(photos / file.name, resize(read_image(file), PHOTO_SIZE))
    names = "One image", f"{len(files)} images", f"{3 * len(files)} frames of 720p", f"{PHOTOS} photos of 12 megapixels"
    return dict(zip(names, (files[0], images, clip, photos), strict=True))


@cache
def _truth(source: Path) -> Path:
    return _convert(source, "coco") / "annotations/instances_val.json"


def coco_ap(weights: Path, source: Path, image_size: int) -> float:
    """By pycocotools, on the val split. Either program's checkpoint is run the same way."""
    timed(ours("val", "--weights", weights, "--data", source, "--img", image_size, "--save-json", *into("scored")))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(_truth(source)))
        found = truth.loadRes(json.loads((SCRATCH / "runs/scored/predictions.json").read_text()))
        evaluation = COCOeval(truth, found, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])
