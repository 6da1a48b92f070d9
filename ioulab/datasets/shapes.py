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
IMAGE_SIZE = 160
EPOCHS = 16  # enough to learn the shapes
CANVAS: Size = (320, 240)
VERSION = 1  # names the folder: raise it when the drawing changes
LEAST_VISIBLE = 0.65  # of each shape's area
OUTLINE_COLOUR = (25, 25, 25)


def shapes_dataset() -> Path:
    """Return the dataset's yaml. The dataset is drawn into the user's cache folder the first time."""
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
    """Write a YOLO dataset with that many images in each split, and return its yaml."""
    for split_index, (split, count) in enumerate(image_counts.items()):
        image_folder = folder / "images" / split
        label_folder = folder / "labels" / split
        image_folder.mkdir(parents=True)
        label_folder.mkdir(parents=True)
        for index in range(count):
            pixels, classes, boxes = draw_scene(np.random.default_rng((split_index, index)))
            stem = f"{split}{index:04}"
            write_image(image_folder / f"{stem}.jpg", pixels)
            (label_folder / f"{stem}.txt").write_text(yolo_text(boxes, np.array(classes), CANVAS))
    data_yaml = {split: f"images/{split}" for split in image_counts} | {"names": list(NAMES)}
    (folder / "shapes.yaml").write_text(yaml_text(data_yaml), encoding="utf-8")
    return folder / "shapes.yaml"


def draw_scene(rng: np.random.Generator) -> tuple[Pixels, list[int], Floats]:
    """Return one image, with its shapes' class ids and pixel xyxy boxes."""
    pixels = _clutter(rng)
    top_shape = np.full(pixels.shape[:2], -1)  # the index of the shape that shows at each pixel
    classes = []
    boxes = []
    areas: list[int] = []
    for _ in range(rng.integers(3, 9)):
        class_id = int(rng.integers(len(NAMES)))
        outline = _outline(NAMES[class_id], rng)
        covered = cv2.fillPoly(np.zeros(top_shape.shape, np.uint8), [outline], (1,)) > 0
        visible_areas = np.bincount(top_shape[~covered] + 1, minlength=len(areas) + 1)[1:]
        if (visible_areas < LEAST_VISIBLE * np.array(areas)).any():
            continue  # this shape would hide too much of an earlier one
        cv2.fillPoly(pixels, [outline], _colour(rng), cv2.LINE_AA)
        cv2.polylines(pixels, [outline], True, OUTLINE_COLOUR, 1, cv2.LINE_AA)
        top_shape[covered] = len(areas)
        classes.append(class_id)
        boxes.append(np.concatenate((outline.min(axis=0), outline.max(axis=0) + 1)))
        areas.append(int(covered.sum()))
    return pixels, classes, np.array(boxes, float)


def _colour(rng: np.random.Generator) -> list[int]:
    """Return a vivid colour, which gives no clue to the class."""
    return [int(value) for value in rng.permutation(rng.integers((0, 0, 170), (90, 256, 256)))]


def _clutter(rng: np.random.Generator) -> Pixels:
    """Return a background of smooth colours, with lines, small marks and noise."""
    pixels = cv2.resize(rng.integers(70, 190, (4, 5, 3), np.uint8), CANVAS, interpolation=cv2.INTER_CUBIC)
    for _ in range(rng.integers(6, 14)):
        points = rng.integers(0, CANVAS, (rng.integers(2, 4), 2), np.int32)
        cv2.polylines(pixels, [points], False, _colour(rng), int(rng.integers(1, 3)), cv2.LINE_AA)
    for point in rng.integers(0, CANVAS, (25, 2)).tolist():
        cv2.drawMarker(pixels, point, _colour(rng), int(rng.integers(3)), int(rng.integers(4, 12)))
    return cast(Pixels, cv2.add(pixels, rng.integers(0, 14, pixels.shape, np.uint8)))


def _outline(name: str, rng: np.random.Generator) -> np.ndarray:
    """Return a shape's (points, 2) polygon in whole pixels, at a random size and position within the canvas."""
    if name == "ellipse":
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        unit = (1 + np.column_stack((np.cos(angles), np.sin(angles)))) / 2
    elif name == "rectangle":
        unit = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    else:
        unit = np.array([(0, 1), (1, 1), (rng.uniform(0.2, 0.8), 0)])
        unit = np.abs(unit - rng.integers(2))  # half of the triangles are flipped
        unit = unit[:, :: rng.choice((1, -1))]  # half have x and y swapped
    side = np.exp(rng.uniform(np.log(30), np.log(110)))
    stretch = np.exp(rng.uniform(-0.45, 0.45))
    size = np.array((side * stretch, side / stretch))
    top_left = rng.uniform(0, np.array(CANVAS) - 1 - size)
    return np.asarray((unit * size + top_left).round(), np.int32)
