"""The dataset that training draws for itself when given none: overlapping shapes on clutter."""

from pathlib import Path
from typing import cast

import cv2
import numpy as np

from ioulab.datasets.yolo import yolo_text
from ioulab.imaging.images import Pixels, write_image
from ioulab.system.files import building, cache_folder
from ioulab.system.yaml_files import yaml_text
from ioulab.utils.boxes import Floats, Size

NAMES = ("ellipse", "rectangle", "triangle")
IMAGE_COUNTS = {"train": 480, "val": 96}
IMAGE_SIZE, EPOCHS = 160, 16  # enough to learn them
CANVAS: Size = (320, 240)
VERSION = 1  # names the folder: raise it when the drawing changes
LEAST_VISIBLE = 0.65


def shapes_dataset() -> Path:
    """Its yaml, in the user's cache folder."""
    folder = cache_folder() / f"shapes-{VERSION}"
    if not folder.exists():
        try:
            with building(folder) as draft:
                draw_dataset(draft, IMAGE_COUNTS)
        except OSError:
            if not folder.exists():  # or else another run drew it first
                raise
    return folder / "shapes.yaml"


def draw_dataset(folder: Path, image_counts: dict[str, int]) -> Path:
    for split_number, (split, count) in enumerate(image_counts.items()):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for number in range(count):
            pixels, classes, boxes = draw_scene(np.random.default_rng((split_number, number)))
            write_image(folder / "images" / split / f"{split}{number:04}.jpg", pixels)
            (folder / "labels" / split / f"{split}{number:04}.txt").write_text(
                yolo_text(boxes, np.array(classes), CANVAS)
            )
    description = {split: f"images/{split}" for split in image_counts} | {"names": list(NAMES)}
    (folder / "shapes.yaml").write_text(yaml_text(description), encoding="utf-8")
    return folder / "shapes.yaml"


def draw_scene(random: np.random.Generator) -> tuple[Pixels, list[int], Floats]:
    pixels = _clutter(random)
    owner = np.full(pixels.shape[:2], -1)  # which shape shows at each pixel
    classes, boxes, areas = [], [], list[int]()
    for _ in range(random.integers(3, 9)):
        kind = int(random.integers(len(NAMES)))
        outline = _outline(kind, random)
        covered = cv2.fillPoly(np.zeros(owner.shape, np.uint8), [outline], (1,)) > 0
        visible = np.bincount(owner[~covered] + 1, minlength=len(areas) + 1)[1:]
        if (visible >= LEAST_VISIBLE * np.array(areas)).all():
            cv2.fillPoly(pixels, [outline], _colour(random), cv2.LINE_AA)
            cv2.polylines(pixels, [outline], True, (25, 25, 25), 1, cv2.LINE_AA)
            owner[covered] = len(areas)
            classes.append(kind)
            boxes.append((*outline.min(axis=0), *outline.max(axis=0) + 1))
            areas.append(int(covered.sum()))
    return pixels, classes, np.array(boxes, float)


def _colour(random: np.random.Generator) -> list[int]:
    """Vivid, and no clue to the class."""
    return [int(value) for value in random.permutation(random.integers((0, 0, 170), (90, 256, 256)))]


def _clutter(random: np.random.Generator) -> Pixels:
    pixels = cv2.resize(random.integers(70, 190, (4, 5, 3), np.uint8), CANVAS, interpolation=cv2.INTER_CUBIC)
    for _ in range(random.integers(6, 14)):
        points = random.integers(0, CANVAS, (random.integers(2, 4), 2), np.int32)
        cv2.polylines(pixels, [points], False, _colour(random), int(random.integers(1, 3)), cv2.LINE_AA)
    for point in random.integers(0, CANVAS, (25, 2)).tolist():
        cv2.drawMarker(pixels, point, _colour(random), int(random.integers(3)), int(random.integers(4, 12)))
    return cast(Pixels, cv2.add(pixels, random.integers(0, 14, pixels.shape, np.uint8)))


def _outline(kind: int, random: np.random.Generator) -> np.ndarray:
    """(points, 2) whole pixels, within the canvas."""
    if NAMES[kind] == "ellipse":
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        unit = (1 + np.column_stack((np.cos(angles), np.sin(angles)))) / 2
    elif NAMES[kind] == "rectangle":
        unit = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    else:
        unit = np.array([(0, 1), (1, 1), (random.uniform(0.2, 0.8), 0)])
        unit = np.abs(unit - random.integers(2))[:, :: random.choice((1, -1))]  # pointing any of four ways
    side, stretch = np.exp(random.uniform(np.log(30), np.log(110))), np.exp(random.uniform(-0.45, 0.45))
    size = np.array((side * stretch, side / stretch))
    return np.asarray((unit * size + random.uniform(0, np.array(CANVAS) - 1 - size)).round(), np.int32)
