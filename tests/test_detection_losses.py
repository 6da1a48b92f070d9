import itertools
import math

import numpy as np
import pytest
import torch

import ioulab
from ioulab.config.hyp import build_hyp
from ioulab.models.heads.anchor import AnchorOutput
from ioulab.utils.assign import Targets, assign_best_anchor, assign_by_ratio
from ioulab.utils.cross_entropy import cross_entropy
from ioulab.utils.grid import grid_of
from ioulab.utils.head_spec import HeadSpec
from ioulab.utils.loss import build_loss, ignored_slots

STRIDES = (8, 16, 32)
ANCHORS = (((10, 13), (16, 30), (33, 23)), ((30, 61), (62, 45), (59, 119)), ((116, 90), (156, 198), (373, 326)))
CPU = torch.device("cpu")
ZEROS, MIXED = (0.0,) * 7, (0.5, -0.5, 0.2, 0.1, -2, 1, -1)


def targets_of(*rows):
    """Rows of image, class and corners."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Targets(table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2:])


def output_of(raw, size, decode="v3"):
    return AnchorOutput(raw, HeadSpec(STRIDES, ANCHORS, decode), (size, size))


def make_loss(size, **written):
    return build_loss(build_hyp(written).loss, size)


def loss_of(criterion, raw, targets):
    return criterion(output_of(raw, criterion.image_size, criterion.settings.family.head), targets)


def grid(size, decode="v3"):
    return grid_of(HeadSpec(STRIDES, ANCHORS, decode), (size, size), CPU)


WORKED_OBJECT = targets_of((0, 0, 150, 150, 230, 220))


def worked_terms(logits, **written):
    return loss_of(make_loss(416, **written), torch.tensor(logits).expand(1, 10647, 7), WORKED_OBJECT).terms.tolist()


@pytest.mark.parametrize(
    ("logits", "xy", "wh", "v4_box", "cls", "obj", "ignored"),
    [
        (ZEROS, 2.727729, 0.197963, 0.937494, 1.386294, 7379.244884, 1),
        (MIXED, 2.695725, 0.442824, 1.203452, 0.626523, 1352.514037, 7),
    ],
)
def test_worked_example(logits, xy, wh, v4_box, cls, obj, ignored):
    assert worked_terms(logits, loss="v3") == pytest.approx([xy + wh, obj, cls], rel=2e-6)
    assert worked_terms(logits, loss="v4") == pytest.approx([v4_box, obj, cls], rel=2e-6)
    mask = ignored_slots(output_of(torch.tensor(logits).expand(1, 10647, 7), 416).all_boxes(), WORKED_OBJECT, 0.5)[0]
    mask[assign_best_anchor(WORKED_OBJECT, grid(416)).slots] = False
    assert mask.sum() == ignored


def test_the_papers_xy_term():
    xy = 1.967641 * 0.5 * ((0.5 - 0.9375) ** 2 + (0.5 - 0.78125) ** 2)
    assert worked_terms(ZEROS, loss="v3", xy_loss="mse")[0] == pytest.approx(xy + 0.197963, abs=1e-6)


def test_lambda_noobj_weighs_the_background_alone():
    background = 10647 - 1 - 1  # less the positive and the ignored slot
    assert worked_terms(ZEROS, loss="v3", lambda_noobj=0.5)[1] == pytest.approx(math.log(2) * (1 + 0.5 * background))


def test_v3_gives_a_shared_slot_to_the_later_object():
    targets = targets_of((0, 0, 150, 150, 230, 220), (0, 1, 151, 151, 231, 221), (1, 0, 150, 150, 230, 220))
    assert sorted(assign_best_anchor(targets, grid(416)).objects) == [1, 2]


@pytest.mark.parametrize(
    ("centre", "cells"),
    [
        ((42, 46), {(5, 5), (4, 5), (5, 6)}),
        ((44, 46), {(5, 5), (5, 6)}),  # at a fraction of exactly 0.5 neither neighbour is nearer
        ((3, 62), {(0, 7)}),  # both would be off the grid
    ],
)
def test_v5_neighbours(centre, cells):
    x, y = centre
    slots = assign_by_ratio(targets_of((0, 0, x - 2, y - 2, x + 2, y + 2)), grid(64), 4).slots
    assert {tuple(cell) for cell in grid(64).table[slots, :2].tolist()} == cells


def random_batch(seed, size=64, classes=3):
    random = np.random.default_rng(seed)
    corners = np.sort(random.uniform(0, size, (12, 2, 2)), axis=1).reshape(12, 4)
    targets = targets_of(
        *np.column_stack((np.sort(random.integers(2, size=12)), random.integers(classes, size=12), corners))
    )
    return torch.tensor(random.normal(size=(2, len(grid(size)), 5 + classes)), dtype=torch.float32), targets


def v5_by_the_definition(raw, targets, size, settings, spec):
    """One slot at a time, sharing only the box loss with the code under test."""

    def bce(logits, wanted, weight):
        p = logits.sigmoid()
        loss = -weight * wanted * p.log() - (1 - wanted) * (1 - p).log()
        p_t, a_t = wanted * p + (1 - wanted) * (1 - p), wanted * 0.25 + (1 - wanted) * 0.75
        return loss * a_t * (1 - p_t) ** settings.fl_gamma if settings.fl_gamma else loss

    classes, box, obj, cls = raw.shape[2] - 5, 0, 0, 0
    maps = raw.double().split([3 * (size // stride) ** 2 for stride in spec.strides], dim=1)
    balances = {2: (4, 1), 3: (4, 1, 0.4), 4: (4, 1, 0.25, 0.06)}[len(maps)]
    for level, stride, anchors, balance in zip(maps, spec.strides, spec.anchors, balances, strict=True):
        level = level.reshape(len(raw), size // stride, size // stride, 3, -1)
        wanted, boxes, labels = torch.zeros_like(level[..., 4]), [], []
        for (image, kind, corners), (number, anchor) in itertools.product(
            zip(targets.images, targets.classes, targets.boxes, strict=True), enumerate(anchors)
        ):
            ratios = (corners[2:] - corners[:2]) / anchor
            x, y = (corners[:2] + corners[2:]) / 2 / stride
            cells = [(x, y), (x + (1 if x % 1 > 0.5 else -1), y), (x, y + (1 if y % 1 > 0.5 else -1))]
            for column, row in np.floor(cells).astype(int) if ((ratios > 1 / 4) & (ratios < 4)).all() else ():
                if min(column, row) >= 0 and max(column, row) < size // stride:
                    t = level[image, row, column, number]
                    centre = (2 * t[:2].sigmoid() - 0.5 + torch.tensor([column, row])) * stride
                    half = torch.tensor(anchor) * (2 * t[2:4].sigmoid()) ** 2 / 2
                    pair = torch.cat((centre - half, centre + half)), torch.tensor(corners).double()
                    boxes.append(ioulab.box_loss(*pair, settings.box_loss))
                    quality = 1 - (boxes[-1] if settings.obj_target == "score" else ioulab.box_loss(*pair, "iou"))
                    wanted[image, row, column, number] = max(quality, wanted[image, row, column, number])
                    one_hot = torch.eye(classes)[kind] * (1 - settings.label_smoothing) + settings.label_smoothing / 2
                    labels.append(bce(t[5:], one_hot, settings.cls_pw).mean())
        box, cls = box + sum(boxes) / max(len(boxes), 1), cls + sum(labels) / max(len(labels), 1)
        obj += balance * bce(level[..., 4], wanted, settings.obj_pw).mean()
    terms = [0.05 * float(box), (size / 640) ** 2 * float(obj), 0.5 * classes / 80 * float(cls)]
    return [term * 3 / len(maps) for term in terms]


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"box_loss": "eiou", "obj_target": "score"},
        {"box_loss": "giou", "fl_gamma": 1.5, "label_smoothing": 0.1, "obj_pw": 2, "cls_pw": 0.6},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_v5_follows_its_definition(seed, written):
    (raw, targets), loss = random_batch(seed), make_loss(64, **written)
    result = loss_of(loss, raw, targets)
    expected = v5_by_the_definition(raw, targets, 64, loss.settings, HeadSpec(STRIDES, ANCHORS, "v5"))
    assert result.terms.tolist() == pytest.approx(expected, rel=1e-5)
    assert result.total.item() == pytest.approx(len(raw) * result.terms.sum().item())


@pytest.mark.parametrize("strides", [(16, 32), (8, 16, 32, 64)])
def test_v5_follows_its_definition_with_two_and_four_levels(strides):
    anchors = tuple(((stride, stride), (stride, 2 * stride), (2 * stride, stride)) for stride in strides)
    spec = HeadSpec(strides, anchors, "v5")
    raw = torch.randn(2, len(grid_of(spec, (64, 64), CPU)), 8, generator=torch.Generator().manual_seed(0))
    _, targets = random_batch(0)
    criterion = make_loss(64)
    output = AnchorOutput(raw, spec, (64, 64))
    assert output.grid.level_one_hot[criterion.assign(output, targets).slots].any(0).all()  # positives on every level
    expected = v5_by_the_definition(raw, targets, 64, criterion.settings, spec)
    assert criterion(output, targets).terms.tolist() == pytest.approx(expected, rel=1e-5)


def test_the_ignore_mask_is_the_iou_test_in_crowded_images():
    raw, _ = random_batch(0)
    corners = np.sort(np.random.default_rng(0).uniform(0, 64, (70, 2, 2)), axis=1).reshape(70, 4)
    targets = targets_of(*np.column_stack((np.zeros((70, 2)), corners)))
    iou = 1 - ioulab.box_loss(output_of(raw, 64).all_boxes()[0][:, None], torch.tensor(targets.boxes), "iou")
    mask = ignored_slots(output_of(raw, 64).all_boxes(), targets, 0.5)
    assert torch.equal(mask[0], iou.amax(1) >= 0.5)
    assert mask[0].any()
    assert not mask[1].any()


def test_by_default_the_box_loss_changes_the_box_term_alone():
    raw, targets = random_batch(0)
    ciou, eiou = (loss_of(make_loss(64, box_loss=kind), raw, targets).terms for kind in ("ciou", "eiou"))
    assert ciou[0] != eiou[0]
    assert torch.equal(ciou[1:], eiou[1:])


def test_v5_has_no_class_term_with_one_class():
    assert loss_of(make_loss(64), *random_batch(0, classes=1)).terms[2] == 0


def test_wiou_remembers_training_steps_with_positives_only():
    (raw, targets), loss = random_batch(0), make_loss(64, box_loss="wiou3")
    loss_of(loss.eval(), raw, targets)
    loss_of(loss.train(), raw, targets_of())
    assert loss.box_loss.mean_iou_loss == 1
    loss_of(loss, raw, targets)
    assert 0.99 < loss.state_dict()["box_loss.mean_iou_loss"] < 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize(
    "objects", [(), ((0, 0, 9, 9, 9, 9), (0, 1, 9, 9, 9.01, 9.01), (1, 2, 0, 0, 64, 64), (1, 2, 0, 0, 64, 64))]
)
@pytest.mark.parametrize(
    "written",
    [
        {"loss": "v3"},
        {"loss": "v4"},
        {"loss": "v4", "box_loss": "focal_eiou"},
        {"box_loss": "focal_eiou", "fl_gamma": 0.5},
    ],
)
def test_finite_for_no_objects_awkward_ones_wild_logits_and_half_precision(written, objects, scale, dtype):
    raw = (random_batch(1)[0] * scale).to(dtype).requires_grad_()
    total = loss_of(make_loss(64, **written), raw, targets_of(*objects)).total
    total.backward()
    assert total.isfinite()
    assert raw.grad.isfinite().all()


def test_the_written_out_gradients_are_torchs_own():
    torch.manual_seed(0)
    raw, places = (torch.randn(2, 9, 7) * 30).requires_grad_(), torch.tensor([3, 3, 17])
    target, weights = torch.rand(3, 7), torch.rand(2, 9)
    box, classes, objectness, _ = output_of(raw, 64).logits(places)
    rows = torch.cat((box, objectness.flatten()[places, None], classes), dim=1)
    ours = (weights * objectness).sum() + cross_entropy(rows, target).sum()
    bce = torch.nn.functional.binary_cross_entropy_with_logits(raw.flatten(0, 1)[places], target, reduction="sum")
    theirs = (weights * raw[..., 4]).sum() + bce
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(total, raw) for total in (ours, theirs)))
