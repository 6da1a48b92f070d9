import contextlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import ROOT, forget_plugins, snapshot
from tiny_networks import INSERTED_BLOCKS, YOLO26, random_checkpoint, tiny_anchor_free_yaml, tiny_yaml

import ioulab
from ioulab.imaging.images import read_image, size_of
from ioulab.imaging.pixel_values import GREY
from ioulab.inference.heat_maps import HeatMapper, heat_map
from ioulab.inference.video import USUAL_RATE, VideoWriter
from ioulab.utils.boxes import to_cxcywh, whole_pixels

RUNS = Path("runs/detect")
NOISE = np.random.default_rng(0).integers(0, 256, (70, 128, 3), np.uint8)
PLUGIN = """
import torch, ioulab

@ioulab.register_block
class InPlace(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, features):
        return features.mul_(2)
"""


@pytest.fixture
def image(val_images):
    return read_image(val_images / "val0000.jpg")


def heat_of(weights, pixels, **options):
    detector = ioulab.load(weights, **options)
    result = detector(pixels)
    return HeatMapper(detector).heat(result), result


def covered_by(boxes, heat):
    is_covered = np.zeros(heat.shape, bool)
    for left, top, right, bottom in whole_pixels(boxes):
        is_covered[top:bottom, left:right] = True
    return is_covered


@pytest.mark.parametrize(
    ("margins", "options"),
    [
        (((0, 0), (0, 0)), {}),
        (((0, 0), (0, 0)), {"augment": True}),
        (((0, 20), (320, 0)), {"imgsz": 320}),  # padded above and below
        (((400, 0), (0, 20)), {"imgsz": 320}),  # padded left and right
        (((350, 0), (500, 90)), {"imgsz": 160, "tile": 320}),
    ],
)
def test_the_heat_lies_on_the_detected_objects(demo_weights, image, margins, options):
    pixels = np.pad(image, (*margins, (0, 0)), mode="edge")
    heat, result = heat_of(demo_weights, pixels, conf=0.5, **options)
    is_covered = covered_by(result.boxes, heat)
    assert heat.shape == pixels.shape[:2]
    assert (heat.min() >= 0, heat.max()) == (True, 1)
    assert heat[is_covered].sum() > 0.5 * heat.sum()
    assert heat[is_covered].mean() > 5 * heat[~is_covered].mean()
    assert all(heat[covered_by(box[None], heat)].max() > 0.15 for box in result.boxes)


def test_the_letterbox_is_undone_to_the_pixel(demo_weights, image):
    """An image that is padded by hand gives the network the same input."""
    small = cv2.resize(image, (160, 102))
    heat, _ = heat_of(demo_weights, small)
    padded_heat, _ = heat_of(demo_weights, np.pad(small, ((13, 13), (0, 0), (0, 0)), constant_values=GREY))
    assert heat.max() == 1
    assert heat == pytest.approx(padded_heat[13:-13], abs=1e-4)


def test_the_heat_follows_the_classes(demo_weights, image):
    everything = ioulab.load(demo_weights, conf=0.5)(image)
    assert len(set(everything.names)) > 1
    for name in set(everything.names):
        heat, result = heat_of(demo_weights, image, conf=0.5, classes=name)
        assert heat[covered_by(result.boxes, heat)].sum() > 0.5 * heat.sum()
        for x, y in to_cxcywh(everything.boxes[np.array(everything.names) != name])[:, :2].astype(int):
            assert heat[y, x] < 0.1


def test_the_overlay_is_red_at_the_peak_and_blue_with_no_detections(demo_weights, image):
    heat, _ = heat_of(demo_weights, image)
    overlay = heat_map(demo_weights, image, hide_boxes=True)
    peak = np.unravel_index(heat.argmax(), heat.shape)
    assert 2.0 * overlay[peak] - image[peak] == pytest.approx((128, 0, 0), abs=2)
    assert (heat_map(demo_weights, image) != overlay).any()
    cold = heat_map(ioulab.load(demo_weights, conf=1), image)
    assert np.abs(2.0 * cold - image - (0, 0, 128)).max() <= 2


def test_the_flag_adds_heat_maps_and_changes_nothing_else(cli, demo_weights, val_images):
    command = ("detect", "--weights", demo_weights, "--source", val_images, "--save-conf", "--save-csv")
    assert cli(*command).code == cli(*command, "--visualize").code == 0
    plain = snapshot(RUNS / "exp")
    visualized = snapshot(RUNS / "exp2")
    del plain[".ioulab-files"], visualized[".ioulab-files"]
    assert visualized.keys() - plain.keys() == {f"heat_maps/{path.name}" for path in val_images.iterdir()}
    assert plain.items() < visualized.items()


def test_a_video_gives_a_map_for_each_detected_frame_and_replaces_no_file_of_the_users(
    cli, refused, demo_weights, image
):
    with contextlib.closing(VideoWriter(Path("clip.mp4"), size_of(image), USUAL_RATE)) as video:
        for second in range(3):
            video.write(image, second)
    command = ("detect", "--weights", demo_weights, "--source", "clip.mp4", "--visualize", "--vid-stride", 2)
    assert cli(*command, "--nosave").code == 0
    assert sorted(RUNS.rglob("[!.]*.*")) == [RUNS / f"exp/heat_maps/clip_{frame}.jpg" for frame in (1, 3)]
    (RUNS / "exp/heat_maps/clip_3.jpg").write_text("mine")
    refused([*command, "--exist-ok"], "clip_3.jpg")


@pytest.mark.slow
def test_an_export_is_refused(cli, refused):
    (export,) = ioulab.export(random_checkpoint(tiny_yaml()), opset=17)
    refused(["detect", "--weights", export, "--source", "photo.jpg", "--visualize"], "need gradients", "checkpoint")


def timm_yaml():
    text = (ROOT / "models/yolov5-timm.yaml").read_text()
    Path("timm.yaml").write_text(text.replace("resnet18.a1_in1k", "tf_mobilenetv3_small_minimal_100"))
    return "timm.yaml"


@pytest.mark.parametrize(
    ("write_yaml", "decode", "options"),
    [
        (tiny_yaml, "v3", {}),
        (tiny_yaml, "v5", {"nms": "soft"}),
        (lambda: tiny_yaml(("InPlace", [])), "v5", {}),
        (lambda: tiny_anchor_free_yaml(*INSERTED_BLOCKS), "v8", {}),
        (lambda: tiny_anchor_free_yaml(**YOLO26), "v8", {"nms": "none"}),
        pytest.param(timm_yaml, "v5", {}, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_network_gives_heat(cli, request, write_yaml, decode, options):
    request.addfinalizer(forget_plugins)
    exec(PLUGIN, {})
    heat, result = heat_of(random_checkpoint(write_yaml(), decode=decode), NOISE, conf=0, max_det=1, **options)
    assert len(result) == 1
    assert (heat.min() >= 0, heat.max()) == (True, 1)
