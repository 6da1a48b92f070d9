import itertools
import math

import numpy as np
import pytest
import torch

from ioulab.config.hyp import KEYS, build_hyp
from ioulab.models.heads.anchor import AnchorHead
from ioulab.models.heads.base import DataPriors
from ioulab.models.heads.registry import HEADS
from ioulab.utils.assign import Targets
from ioulab.utils.families import FAMILIES
from ioulab.utils.head_spec import HeadSpec
from ioulab.utils.loss import DetectionLoss, build_loss

STRIDES = (8, 16)
ANCHORS = (((10, 13), (16, 30)), ((30, 61), (62, 45)))
SIZE = (48, 32)
# Each slot's stride, row, column and anchor, in the order of the slots.
SLOTS = [
    (stride, *rest)
    for stride, anchors in zip(STRIDES, ANCHORS, strict=True)
    for rest in itertools.product(range(SIZE[1] // stride), range(SIZE[0] // stride), anchors)
]


def anchor_head(decode="v5", classes=3):
    return AnchorHead((4, 4), classes, HeadSpec(STRIDES, ANCHORS, decode))


def features():
    return [torch.randn(2, 4, SIZE[1] // stride, SIZE[0] // stride) for stride in STRIDES]


def sigmoid(logit):
    return 1 / (1 + math.exp(-logit))


@pytest.mark.parametrize("decode", ["v3", "v5"])
def test_all_boxes_and_scores_follow_the_formulas(decode):
    raw = torch.randn(2, len(SLOTS), 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output = anchor_head(decode).read(raw, SIZE)
    boxes, scores = output.all_boxes(), output.all_scores()
    assert not boxes.requires_grad
    assert not scores.requires_grad
    for slot, (stride, row, column, (anchor_width, anchor_height)) in enumerate(SLOTS):
        tx, ty, tw, th, objectness, *classes = raw[1, slot].tolist()
        if decode == "v3":
            x, y = (column + sigmoid(tx)) * stride, (row + sigmoid(ty)) * stride
            width, height = anchor_width * math.exp(tw), anchor_height * math.exp(th)
        else:
            x, y = (column + 2 * sigmoid(tx) - 0.5) * stride, (row + 2 * sigmoid(ty) - 0.5) * stride
            width, height = anchor_width * (2 * sigmoid(tw)) ** 2, anchor_height * (2 * sigmoid(th)) ** 2
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        assert boxes[1, slot].tolist() == pytest.approx(corners, abs=1e-3)
        assert scores[1, slot].tolist() == pytest.approx([sigmoid(objectness) * sigmoid(c) for c in classes], abs=1e-6)


@pytest.mark.parametrize(("classes", "score"), [(3, 0.25), (1, 0.5)])  # a lone class is certain
def test_a_blank_output_has_each_anchor_on_its_cells_centre(classes, score):
    output = anchor_head(classes=classes).blank(2, SIZE)
    centres = np.array([((column + 0.5) * stride, (row + 0.5) * stride) for stride, row, column, _ in SLOTS])
    halves = np.array([anchor for *_, anchor in SLOTS]) / 2
    assert output.all_boxes().tolist() == [np.hstack((centres - halves, centres + halves)).tolist()] * 2
    assert torch.equal(output.all_scores(), torch.full((2, len(SLOTS), classes), score))


def test_a_new_head_predicts_the_datas_rates():
    head = anchor_head()
    # Over four images, the first level's 24 cells have 3 and 1 positives by anchor, and the second's 6 have 0 and 2.
    batches = [(head.blank(2, SIZE), torch.tensor(slots)) for slots in ([0, 2, 5, 49], [46, 59])]
    head.init_biases(DataPriors(np.array([59, 29, 9]), batches, positive_target=0.5))
    raw = head(features())
    # Half a positive and one object of each class are added, so that no rate is zero.
    by_anchor = [3.5 / 96, 1.5 / 96] * 24 + [0.5 / 24, 2.5 / 24] * 6
    torch.testing.assert_close(raw[..., 4].sigmoid(), 0.5 * torch.tensor([by_anchor] * 2))
    torch.testing.assert_close(raw[..., 5:].sigmoid(), torch.tensor([0.6, 0.3, 0.1]).expand(2, len(SLOTS), 3))
    assert not raw[..., :4].any()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_entry_agrees_with_its_head_its_criterion_and_the_hyp_keys(name):
    family = FAMILIES[name]
    assert {*family.keys, *family.terms, *family.defaults} <= set(KEYS)
    assert family.baseline in (None, *FAMILIES)
    hyp = build_hyp({"loss": name})
    assert hyp.unread_keys().keys().isdisjoint({*family.keys, *family.terms, *family.defaults})

    kind = HEADS[family.head]
    assert kind.has_anchors == family.has_anchors
    head = kind.module_class()((4, 4), 3, HeadSpec(STRIDES, ANCHORS if kind.has_anchors else (), family.head))
    output = head.read(head(features()), SIZE)
    targets = Targets(np.array([1]), np.array([2]), np.array([[5, 5, 22, 30]], np.float32))
    criterion = build_loss(hyp.loss, 48)
    assert isinstance(criterion, DetectionLoss)
    terms = criterion(output, targets).terms
    assert terms.shape == (len(family.terms),)
    assert (terms > 0).all()
    for index, term in enumerate(family.terms):  # each gain scales the term of its own name, and no other
        doubled = build_hyp({"loss": name, term: 2 * getattr(hyp.loss, term)}).loss
        expected = terms.clone()
        expected[index] *= 2
        torch.testing.assert_close(build_loss(doubled, 48)(output, targets).terms, expected)
