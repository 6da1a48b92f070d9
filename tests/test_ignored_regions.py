"""Crowds, difficult boxes and other ignored regions are trained as neither objects nor background."""

import dataclasses

import numpy as np
import pytest
import torch
from device_checks import META, ReadBacks

from ioulab.config.hyp import AugmentSettings, build_hyp
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Record
from ioulab.imaging.images import write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.heads.registry import HEADS
from ioulab.training.augment.plan import Augmenter
from ioulab.training.augment.render_opencv import render_batch
from ioulab.training.augment.render_torch import DeviceRenderer
from ioulab.training.validator import _targets_in
from ioulab.utils.assign import Regions, Targets, assign_best_anchor, assign_by_ratio, slots_in_regions
from ioulab.utils.boxes import areas, whole_pixels
from ioulab.utils.families import FAMILIES
from ioulab.utils.grid import grid_of
from ioulab.utils.head_spec import HeadSpec
from ioulab.utils.loss import build_loss

CPU = torch.device("cpu")
STRIDES = (8, 16, 32)
ANCHORS = (((10, 13), (16, 30)), ((30, 61), (62, 45)), ((116, 90), (156, 198)))
SIZE = (128, 96)
CROWD = [40, 20, 200, 140]
OBJECT_IN_CROWD = [100, 60, 130, 100]


@pytest.fixture
def crowd(tmp_path):
    """The record of a black image with a red crowd, which has a labelled object inside."""
    pixels = np.zeros((192, 256, 3), np.uint8)
    pixels[20:140, 40:200, 0] = 255
    write_image(tmp_path / "crowd.png", pixels)
    boxes = np.array([CROWD, OBJECT_IN_CROWD], float)
    is_crowd = np.array([True, False])
    return Record(tmp_path / "crowd.png", (256, 192), boxes, np.zeros(2, int), is_crowd, is_crowd, areas(boxes))


@pytest.mark.parametrize("renderer", ["opencv", "torch"])
@pytest.mark.parametrize("tile", [0, 96])
@pytest.mark.parametrize("turns", [{}, {"degrees": 30, "shear": 5, "perspective": 0.001}])
def test_regions_follow_their_pixels_and_change_no_object(crowd, turns, tile, renderer):
    settings = AugmentSettings(hsv_h=0, hsv_s=0, hsv_v=0, mosaic=0.7, mixup=0.5, flipud=0.5, **turns)
    images = ImageCache([crowd], InputGeometry.square(96, tile))
    augmenter = Augmenter([crowd], images.sizes, 96, settings)
    random = np.random.default_rng(0)
    plans = [augmenter.plan(0, (96, 96), 1, True, random) for _ in range(24)]
    pixels = render_batch(plans, images) if renderer == "opencv" else DeviceRenderer(images, CPU)(plans).numpy()
    is_red = pixels[..., 0].astype(int) - pixels[..., 1] > 80
    targets = augmenter.targets(plans)

    in_region = np.zeros_like(is_red)
    for image, (left, top, right, bottom) in zip(
        targets.ignored.images, whole_pixels(targets.ignored.boxes), strict=True
    ):
        in_region[image, top:bottom, left:right] = True
    assert (is_red & ~in_region).sum() < 0.002 * is_red.sum()  # interpolation blurs the edges
    assert is_red[in_region].mean() > (0.6 if turns else 0.9)

    rows = {name: getattr(crowd, name)[1:] for name in ("boxes", "classes", "ignored", "crowds", "areas")}
    without_crowd = Augmenter([dataclasses.replace(crowd, **rows)], images.sizes, 96, settings).targets(plans)
    assert np.array_equal(targets.boxes, without_crowd.boxes)
    assert len(without_crowd.boxes) > 10
    assert len(without_crowd.ignored.boxes) == 0


def test_the_validation_loss_gets_the_regions_of_each_tile(crowd):
    first, *_, last = InputGeometry.square(128, 128).letterboxes(crowd.size, 32)
    targets = _targets_in([first, last], [crowd, crowd])
    assert targets.ignored.images.tolist() == [0, 1]
    assert targets.ignored.boxes.tolist() == [[40, 20, 128, 128], [0, 0, 72, 76]]
    assert targets.boxes.tolist() == [[100, 60, 128, 100], [0, 0, 2, 36]]


def test_a_region_of_every_class_is_one_region():
    is_region = np.ones(4, bool)
    targets = Targets.select(
        np.array([0, 0, 0, 1]), np.array([0, 1, 2, 0]), np.array([CROWD] * 4), ~is_region, is_region
    )
    assert (targets.ignored.images.tolist(), targets.ignored.boxes.tolist()) == ([0, 1], [CROWD, CROWD])


def test_a_region_covers_the_cells_that_it_touches():
    grid = grid_of(HeadSpec(STRIDES, (), "any"), SIZE, CPU)
    marked = slots_in_regions(Regions(np.array([1]), np.array([[20.0, 0, 60, 30]])), grid, 2)
    assert not marked[0].any()
    cells, strides, _ = grid.geometry(torch.tensor(np.flatnonzero(marked[1])))
    assert cells[strides[:, 0] == 8].tolist() == [[column, row] for row in range(4) for column in range(2, 8)]
    assert cells[strides[:, 0] == 32].tolist() == [[0, 0], [1, 0]]


def test_no_slot_that_a_difficult_box_would_get_is_background():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 90, (200, 2))
    boxes = np.hstack((corners, np.minimum(corners + np.exp(random.uniform(1, 4.5, (200, 2))), SIZE)))
    images = np.arange(200)
    grid = grid_of(HeadSpec(STRIDES, ANCHORS, "v5"), SIZE, CPU)
    marked = slots_in_regions(Regions(images, boxes), grid, 200)
    as_objects = Targets(images, np.zeros(200, int), boxes)
    for matches in (assign_by_ratio(as_objects, grid, 4), assign_best_anchor(as_objects, grid)):
        assert marked[matches.objects, matches.slots].all()


def loss_and_gradient(family, targets, device=CPU):
    """Of three images' random predictions."""
    torch.manual_seed(0)
    name = FAMILIES[family].head
    spec = HeadSpec(STRIDES, ANCHORS if HEADS[name].has_anchors else (), name)
    head = HEADS[name].module_class()((16, 16, 16), 3, spec)
    features = [torch.randn(3, 16, SIZE[1] // stride, SIZE[0] // stride) for stride in STRIDES]
    raw = head(features).detach().to(device).requires_grad_()
    loss = build_loss(build_hyp({"loss": family}).loss, 128).to(device)(head.to(device).read(raw, SIZE), targets)
    loss.total.backward()
    return loss.terms, raw.grad


OBJECT = Targets(np.array([1]), np.array([2]), np.array([[35, 25, 62, 70]], np.float32))
FIRST_TWO_IMAGES = Regions(np.array([0, 1]), np.array([[0, 0, *SIZE], [0, 0, *SIZE]], np.float32))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_the_objects_in_a_region_and_nothing_else_there(family):
    plain_terms, plain = loss_and_gradient(family, OBJECT)
    terms, gradient = loss_and_gradient(family, OBJECT._replace(ignored=FIRST_TWO_IMAGES))
    assert plain[0].any()
    assert not gradient[0].any()
    assert torch.equal(gradient[2], plain[2])
    assert terms[0] == plain_terms[0] > 0  # the box term

    # What is left in the object's image is all that pulls a prediction up, and it is as it was.
    is_trained = gradient[1] != 0
    assert is_trained.sum() < (plain[1] != 0).sum()
    assert is_trained[plain[1] < 0].all()
    torch.testing.assert_close(gradient[1][is_trained], plain[1][is_trained])


@pytest.mark.parametrize("family", FAMILIES)
def test_regions_read_nothing_back_from_the_device(family):
    with ReadBacks() as mode:
        terms, _ = loss_and_gradient(family, OBJECT._replace(ignored=FIRST_TWO_IMAGES), META)
        assert mode.faults == []
        terms.tolist()
    assert len(mode.faults) == 1
