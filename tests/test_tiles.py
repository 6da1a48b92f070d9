import json
from pathlib import Path

import numpy as np
import pytest

import ioulab
from ioulab.checkpoints.checkpoint import load_checkpoint
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.yolo import yolo_text
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.utils.boxes import Detections, areas, intersection
from ioulab.utils.nms import NmsConfig, suppress
from ioulab.utils.tile_merge import join_tiles


def write_sheets(data, folder, split="val", side=4):
    """The split's images, joined into sheets of side x side."""
    dataset = load_dataset(data, (split,))
    records = dataset.splits[split]
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for number in range(len(records) // side**2):
        group = records[number * side**2 :][: side**2]
        pixels = np.vstack([np.hstack([read_image(one.path) for one in group[row::side]]) for row in range(side)])
        boxes = np.vstack(
            [one.boxes + np.multiply(divmod(place, side) * 2, one.size * 2) for place, one in enumerate(group)]
        )
        write_image(folder / f"images/{number}.png", pixels)
        text = yolo_text(boxes, np.concatenate([one.classes for one in group]), pixels.shape[1::-1])
        (folder / f"labels/{number}.txt").write_text(text)
    (folder / "data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": dataset.names}))
    return folder / "data.yaml"


@pytest.mark.parametrize("seed", range(20))
def test_objects_of_any_size_are_joined_whole_across_seams(seed):
    random = np.random.default_rng(seed)
    size = tuple(random.integers(400, 1500, 2).tolist())
    low = random.uniform(0, np.subtract(size, 40), (30, 2))
    truth = np.hstack((low, np.minimum(low + np.exp(random.uniform(2.5, 6.5, (30, 2))), size)))
    letterboxes = InputGeometry.square(320, 320).letterboxes(size, 32)
    windows, found = np.array([letterbox.window() for letterbox in letterboxes]), []
    for window in windows:
        seen = intersection(truth, window)
        found.append(Detections(seen, np.sort(random.uniform(0.5, 1, 30))[::-1], np.arange(30))[areas(seen) > 0])
    joined = suppress(join_tiles(found, windows), NmsConfig(0.25, 0.45, 1000))
    assert joined.boxes[joined.classes.argsort()] == pytest.approx(truth)


def test_tiles_score_as_single_images_do(cli, demo_weights):
    sheets = write_sheets(load_checkpoint(demo_weights).data, Path("sheets"))
    single, shrunk, tiled = (
        ioulab.val(demo_weights, **options).metrics.coco["AP"]
        for options in ({}, {"data": sheets}, {"data": sheets, "tile": 320, "imgsz": 160})
    )
    assert tiled > single - 0.03
    assert tiled > shrunk + 0.3


@pytest.mark.slow
def test_training_suggests_tiles_and_the_checkpoint_remembers_them(cli, quick, tiny_data):
    sheets = write_sheets(tiny_data, Path("sheets"), "train")
    assert "Try --tile 64" in cli(*quick, "--data", sheets).err
    assert cli("train", "--data", sheets, "--tile", 256, "--epochs", 1, "--noplots").code == 0
    assert "tiles of 256 at 256 px" in cli("val").out
    assert "tiles of" not in cli("detect", "--tile", 0, "--nosave").out
    assert len(ioulab.load(conf=0, max_det=7)("sheets/images/0.png")) == 7


def test_tiling_a_model_of_whole_images_is_noted_at_any_tile_size(cli, demo_weights, val_images):
    detect = ["detect", "--weights", demo_weights, "--source", val_images / "val0000.jpg", "--nosave"]
    size = load_checkpoint(demo_weights).image_size
    for tile in (size - 32, size, size + 32):
        assert f"--imgsz as {tile} x {size} / their longer side" in cli(*detect, "--tile", tile).out
    assert "full resolution" not in cli(*detect, "--tile", size, "--img", 96).out
    assert "full resolution" not in cli(*detect).out


def test_augmented_views_find_the_same_objects(cli, demo_weights):
    plain, augmented = (ioulab.val(demo_weights, augment=augment).metrics.coco for augment in (False, True))
    assert plain != augmented
    assert augmented["AP50"] > plain["AP50"] - 0.03
