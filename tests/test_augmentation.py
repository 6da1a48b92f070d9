from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import DEVICES

from ioulab.config.hyp import AugmentSettings
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Record
from ioulab.imaging.letterbox import InputGeometry
from ioulab.training.augment.plan import Augmenter
from ioulab.training.augment.render_opencv import render_batch
from ioulab.training.augment.render_torch import DeviceRenderer
from ioulab.utils.anchors import best_possible_recall, fit_anchors
from ioulab.utils.boxes import areas

SIDE = 192
STILL = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "translate": 0, "scale": 0, "fliplr": 0, "mosaic": 0}


class Scene:
    """Black images with one white object each, stored at half their own size."""

    def __init__(self, random, **settings):
        self.images, records, sizes = [], [], [(SIDE, 128), (96, SIDE), (SIDE, SIDE)]
        for width, height in sizes:
            left, top = random.integers(5, 40, 2)
            self.images.append(np.zeros((height, width, 3), np.uint8))
            self.images[-1][top : top + 60, left : left + 44] = 255
            box = 2.0 * np.array([[left, top, left + 44, top + 60]])
            records.append(
                Record(Path(), (2 * width, 2 * height), box, np.zeros(1, int), *np.zeros((2, 1), bool), areas(box))
            )
        self.random = random
        self.augmenter = Augmenter(records, sizes, SIDE, AugmentSettings(**STILL | settings))

    def sample(self, image=0, size=(SIDE, SIDE), zoom=1.0):
        plan = self.augmenter.plan(image, size, zoom, True, self.random)
        return render_batch([plan], self.images)[0], self.augmenter.targets([plan]).boxes


def covered(boxes, shape, margin):
    mask = np.zeros(shape[:2], bool)
    for left, top, right, bottom in (boxes + np.array([-1, -1, 1, 1]) * margin).round().astype(int).clip(0):
        mask[top:bottom, left:right] = True
    return mask


def test_with_no_augmentation_the_image_is_centred_and_untouched():
    scene = Scene(np.random.default_rng(0))
    pixels, boxes = scene.sample()
    assert np.array_equal(pixels[32:160], scene.images[0])
    assert (pixels[:32] == 114).all()
    assert boxes == pytest.approx(scene.augmenter.records[0].boxes / 2 + (0, 32, 0, 32))


@pytest.mark.parametrize("seed", range(30))
def test_a_box_is_its_objects_outline_under_every_warp(seed):
    warps = {"degrees": 40, "shear": 8, "scale": 0.3, "translate": 0.1, "fliplr": 0.5, "flipud": 0.5}
    scene = Scene(np.random.default_rng(seed), perspective=0.001 * (seed % 2), **warps)
    pixels, (box,) = scene.sample(seed % 3, (352, 320), zoom=0.9)
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.6)


@pytest.mark.parametrize("seed", range(30))
def test_mosaic_boxes_follow_their_pixels(seed):
    pixels, boxes = Scene(np.random.default_rng(seed), mosaic=1, scale=0.5, translate=0.1, fliplr=0.5).sample()
    white = pixels[..., 0] > 127
    assert white[covered(boxes, pixels.shape, margin=-1)].all()
    slivers = 4 * 0.1 * 44 * 60 * 1.5**2  # what may be left of objects that were cut away
    assert white[~covered(boxes, pixels.shape, margin=1)].sum() <= slivers


def test_mixup_blends_two_mosaics_and_keeps_the_boxes_of_both():
    scene = Scene(np.random.default_rng(1), mosaic=1, mixup=1)
    samples = [scene.sample() for _ in range(10)]
    assert max(len(boxes) for _, boxes in samples) > 4
    for pixels, boxes in samples:
        assert (pixels[covered(boxes, pixels.shape, margin=-1)] > 60).all()


def test_colour_gains_change_pixels_and_not_boxes():
    plain, tinted = (Scene(np.random.default_rng(0), hsv_v=gain).sample() for gain in (0, 0.9))
    assert not np.array_equal(plain[0], tinted[0])
    assert np.array_equal(plain[1], tinted[1])


@pytest.mark.parametrize("seed", range(3))
def test_fitted_anchors_cover_rare_shapes(seed):
    random = np.random.default_rng(seed)
    sizes = np.vstack((random.uniform(20, 40, (400, 2)), random.uniform((200, 3), (300, 5), (20, 2))))
    anchors = fit_anchors(sizes, 9, 4)
    assert best_possible_recall(sizes, anchors, 4) == 1
    assert (np.diff(anchors.prod(axis=1)) >= 0).all()


def test_anchors_can_be_fitted_to_one_box():
    assert len(np.unique(fit_anchors(np.array([[30.0, 30.0]]), 9, 4), axis=0)) == 9


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
@pytest.mark.parametrize("tile", [0, 128])
@pytest.mark.parametrize(
    "settings", [{}, {"mosaic": 0.5, "mixup": 0.5, "degrees": 30, "shear": 5, "perspective": 0.001, "flipud": 0.5}]
)
def test_the_two_renderers_paint_the_same(tiny_data, settings, tile, device):
    images = ImageCache(load_dataset(tiny_data, ("train",)).splits["train"], InputGeometry.square(128, tile))
    augmenter = Augmenter(images.records, images.sizes, 128, AugmentSettings(**settings))
    random = np.random.default_rng(0)
    plans = [augmenter.plan(image, (160, 128), 1, True, random) for image in range(16)]
    gaps = np.abs(
        DeviceRenderer(images, torch.device(device))(plans).cpu().numpy() - render_batch(plans, images).astype(int)
    )
    assert gaps.mean(axis=(1, 2, 3)).max() < 2.0  # OpenCV rounds hue to two degrees
    assert (gaps > 10).mean() < 0.015  # at the patches' edges
