import cv2
import numpy as np
import pytest
import torch

from ioulab.imaging.images import resize
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.heads.anchor_free_layout import DetectionsLayout
from ioulab.utils.boxes import Candidates, from_cxcywh
from ioulab.utils.nms import NmsConfig, select


def candidates_of(rows):
    """From rows of cx, cy, w, h, objectness and class probabilities."""
    return Candidates(from_cxcywh(rows[:, :4]), rows[:, 4:5] * rows[:, 5:])


@pytest.mark.parametrize("limit", [5, 300])
@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_equals_torchvision(seed, agnostic, limit):
    ops, random = pytest.importorskip("torchvision.ops"), np.random.default_rng(seed)
    rows = np.column_stack(
        (random.uniform(-20, 60, (900, 2)), random.uniform(40, 90, (900, 2)), random.random((900, 4)))
    )
    scores, classes = torch.tensor(rows[:, 4:5] * rows[:, 5:]).max(dim=1)
    boxes = torch.tensor(from_cxcywh(rows[:, :4])) + 1000 * (classes * (not agnostic))[:, None]
    kept = ops.nms(boxes, scores, 0.3)
    kept = kept[scores[kept] > 0.1][:limit]
    result = select(candidates_of(rows), NmsConfig(0.1, 0.3, limit, agnostic=agnostic))
    assert result.scores.tolist() == scores[kept].tolist()
    assert result.classes.tolist() == classes[kept].tolist()


def test_validation_keeps_every_class_and_detection_the_best():
    rows = np.array([[50, 50, 20, 20, 1, 0.9, 0.4, 0.1]])
    assert select(candidates_of(rows), NmsConfig(0.25, 0.5, 10, every_class=True)).classes.tolist() == [0, 1]
    assert select(candidates_of(rows), NmsConfig(0.25, 0.5, 10)).classes.tolist() == [0]
    assert not select(candidates_of(rows), NmsConfig(0.25, 0.5, 10, classes=(1,)))


@pytest.mark.parametrize("seed", range(20))
def test_letterboxed_boxes_follow_their_pixels_and_map_back(seed):
    width, height = np.random.default_rng(seed).integers(60, 900, 2).tolist()
    box = np.array([[width // 4, height // 3, width // 2, height - 9]], float)
    image = np.zeros((height, width, 3), np.uint8)
    image[height // 3 : height - 9, width // 4 : width // 2] = 255
    (letterbox,) = InputGeometry.square(320).letterboxes((width, height), 32)
    rows, columns = np.nonzero(letterbox.apply(resize(image, letterbox.resized))[..., 0] > 127)
    assert max(letterbox.padded) == 320
    assert min(letterbox.padded) - min(letterbox.resized) < 32
    assert letterbox.to_input(box)[0] == pytest.approx(
        [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.6
    )
    assert letterbox.to_source(letterbox.to_input(box)) == pytest.approx(box)


def test_diou_nms_spares_a_neighbour_with_another_centre():
    rows = np.array([[50, 50, 100, 100, 1, 0.9], [80, 50, 100, 100, 1, 0.8], [50, 50, 74, 73, 1, 0.7]])
    # Both rivals have an IoU of 0.54, but the first's DIoU is 0.54 - 30^2 / (130^2 + 100^2) = 0.505.
    assert select(candidates_of(rows), NmsConfig(0.1, 0.52, 9)).scores.tolist() == [0.9]
    assert select(candidates_of(rows), NmsConfig(0.1, 0.52, 9, method="diou")).scores.tolist() == [0.9, 0.8]


@pytest.mark.parametrize("seed", range(3))
def test_soft_nms_equals_opencvs(seed):
    random = np.random.default_rng(seed)
    xywh, scores = random.integers(20, 80, (60, 4)), random.random(60)
    expected, _ = cv2.dnn.softNMSBoxes(xywh.tolist(), scores.tolist(), 0.05, 0, sigma=0.5)
    rows = np.column_stack((xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:], scores, np.ones(60)))
    assert select(candidates_of(rows), NmsConfig(0.05, 0.5, 99, method="soft")).scores == pytest.approx(
        expected, abs=1e-5
    )


def test_without_nms_a_class_agnostic_box_has_only_its_best_class():
    box, other = [0, 0, 9, 9], [1, 0, 9, 9]
    rows = np.array([[*box, 0.9, 1], [*other, 0.8, 0], [*box, 0.7, 0]], np.float32)  # of an NMS-free export
    candidates = DetectionsLayout(2, None).candidates(rows, 0.25)
    assert select(candidates, NmsConfig(0.25, 0.5, None, method="none")).classes.tolist() == [1, 0, 0]
    assert select(candidates, NmsConfig(0.25, 0.5, None, method="none", agnostic=True)).boxes.tolist() == [box, other]
