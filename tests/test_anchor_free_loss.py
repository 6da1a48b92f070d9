"""The v8 loss against its definition, point by point. benchmarks/parity.py checks it against Ultralytics."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import ioulab
from ioulab.config.hyp import build_hyp
from ioulab.models.heads.anchor_free import AnchorFreeHead
from ioulab.models.heads.base import DataPriors
from ioulab.plugins import loss_plugins
from ioulab.utils.assign import Regions, Targets
from ioulab.utils.box_loss import BoxLoss
from ioulab.utils.head_spec import HeadSpec
from ioulab.utils.iou import BOX_LOSSES, BoxLossSpec, Constants
from ioulab.utils.loss import build_loss

STRIDES = (8, 16, 32)
SIZE = (288, 64)
CLASSES = 3
POINTS = torch.tensor(
    [
        ((column + 0.5) * stride, (row + 0.5) * stride, stride)
        for stride in STRIDES
        for row in range(SIZE[1] // stride)
        for column in range(SIZE[0] // stride)
    ],
    dtype=torch.float64,
)
CASES = {  # the boxes of the second of two images
    "no objects": [],
    "a side under 16 px": [[101, 13, 106.5, 50], [201, 31, 203, 41]],
    "wider than 30 cells": [[11, 9, 281, 55]],
    "three that overlap": [[41, 9, 91, 53], [45, 13, 96, 48], [37, 10, 88, 61]],
    "twice the same, with edges on points": [[12, 12, 60, 44], [12, 12, 60, 44]],
    "a crowd": (np.random.default_rng(0).uniform(0, 40, (12, 4)) + np.array([0, 0, 40, 24])).tolist(),
}


def head_of(bins=16, two_heads=False):
    return AnchorFreeHead((8, 8, 8), CLASSES, HeadSpec(STRIDES, (), "v8"), bins, has_one_to_one=two_heads)


def targets_of(boxes):
    count = len(boxes)
    return Targets(np.ones(count, int), np.arange(count) % CLASSES, np.array(boxes, np.float32).reshape(-1, 4))


def random_logits(head):
    """Scores are low, and with no bins some boxes are inside out."""
    blank = head.blank(2, SIZE).raw - 4 * (torch.arange(4 * head.bins + CLASSES) >= 4 * head.bins)
    blank = blank.repeat(1, 1, 1 + head.has_one_to_one)
    return (blank + 1.5 * torch.randn(blank.shape, generator=torch.Generator().manual_seed(0))).requires_grad_()


def distances_of(box_logits, bins):
    if bins == 1:
        return box_logits
    return box_logits.unflatten(-1, (4, bins)).softmax(-1) @ torch.arange(bins, dtype=torch.float64)


def assigned_by_definition(boxes, scores, targets, top_k, best_only, floor, overlap_name):
    """Return the object and the weight of each positive point."""
    overlap = {}
    alignment = {}
    claims = {}
    for index, (box, class_id) in enumerate(zip(torch.tensor(targets.boxes).double(), targets.classes, strict=True)):
        reach = (box[2:] - box[:2]).clamp(min=floor) / 2
        is_inside = ((POINTS[:, :2] - (box[:2] + box[2:]) / 2).abs() < reach).all(1)
        is_box = (boxes[:, 2:] > boxes[:, :2]).all(1)
        overlap[index] = ((1 - ioulab.box_loss(boxes, box, overlap_name)).relu() * is_inside * is_box).tolist()
        alignment[index] = [math.sqrt(s) * u**6 for s, u in zip(scores[:, class_id], overlap[index], strict=True)]
        for point in sorted(range(len(POINTS)), key=lambda point: -alignment[index][point])[:top_k]:
            if alignment[index][point] > 0:
                claims.setdefault(point, []).append(index)
    owners = {
        point: claimants[0] if len(claimants) == 1 else max(overlap, key=lambda index: overlap[index][point])
        for point, claimants in claims.items()
    }
    positives = {}
    for index in set(owners.values()):
        points = sorted((point for point in owners if owners[point] == index), key=alignment[index].__getitem__)
        points = points[-1:] if best_only else points
        scale = max(overlap[index][point] for point in points) / (alignment[index][points[-1]] + 1e-9)
        positives |= {point: (index, alignment[index][point] * scale) for point in points}
    return positives


def terms_by_definition(raw, bins, targets, top_k=10, best_only=False, floor=16, box_loss="ciou", overlap="ciou"):
    box_logits, class_logits = raw.double().split((4 * bins, CLASSES), dim=2)
    signs = torch.tensor([-1, -1, 1, 1])
    boxes = POINTS[:, :2].repeat(1, 2) + signs * distances_of(box_logits[1], bins) * POINTS[:, 2:]
    scores = class_logits[1].detach().sigmoid().numpy()
    positives = assigned_by_definition(boxes.detach(), scores, targets, top_k, best_only, floor, overlap)
    class_targets = torch.zeros_like(class_logits)
    box = distance = torch.zeros((), dtype=torch.float64)
    for point, (index, weight) in positives.items():
        true_box = torch.tensor(targets.boxes[index]).double()
        class_targets[1, point, targets.classes[index]] = weight
        box = box + weight * ioulab.box_loss(boxes[point], true_box, box_loss, input_size=SIZE)
        stride = POINTS[point, 2]
        for side, cells in enumerate(signs * (true_box - POINTS[point, :2].repeat(2)) / stride):
            logits = box_logits[1, point, side * bins : (side + 1) * bins]
            if bins == 1:
                side_loss = (logits[0] - cells).abs() * stride / SIZE[side % 2]
            else:
                below, share = divmod(min(max(float(cells), 0), bins - 1.01), 1)
                log_p = logits.log_softmax(0)
                side_loss = -(1 - share) * log_p[int(below)] - share * log_p[int(below) + 1]
            distance = distance + weight * side_loss / 4
    cls = functional.binary_cross_entropy_with_logits(class_logits, class_targets, reduction="sum")
    return torch.stack((7.5 * box, 0.5 * cls, 1.5 * distance)) / max(float(class_targets.sum()), 1)


def loss_of(head, raw, targets, **hyp):
    return build_loss(build_hyp({"loss": "v8", **hyp}).loss, 640)(head.read(raw, SIZE), targets)


def assert_same_loss(total, expected, raw):
    assert total.item() == pytest.approx(expected.item(), rel=1e-5)
    found, wanted = (torch.autograd.grad(value, raw)[0] for value in (total, expected))
    assert (found - wanted).abs().max() <= 1e-4 * wanted.abs().max()


@pytest.mark.parametrize("bins", [16, 1])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_its_gradients_follow_the_definition(case, bins):
    head = head_of(bins)
    raw = random_logits(head)
    targets = targets_of(CASES[case])
    expected = terms_by_definition(raw, bins, targets)
    loss = loss_of(head, raw, targets)
    assert loss.terms.tolist() == pytest.approx(expected.tolist(), rel=1e-4)
    assert (expected > 0).tolist() == [bool(CASES[case]), True, bool(CASES[case])]
    assert_same_loss(loss.total, 2 * expected.sum(), raw)


@pytest.mark.parametrize(("epoch", "epochs", "share"), [(0, 11, 0.8), (5, 11, 0.45), (10, 11, 0.1), (0, 1, 0.8)])
def test_two_heads_share_the_loss_by_the_epoch(epoch, epochs, share):
    head = head_of(bins=1, two_heads=True)
    raw = random_logits(head)
    targets = targets_of(CASES["a crowd"])
    criterion = build_loss(build_hyp({"loss": "v8"}).loss, 640)
    criterion.begin_epoch(epoch, epochs)
    first, second = raw.chunk(2, dim=2)
    one_to_many = terms_by_definition(first, 1, targets).sum()
    one_to_one = terms_by_definition(second, 1, targets, top_k=7, best_only=True).sum()
    total = criterion(head.read(raw, SIZE), targets).total
    assert_same_loss(total, 2 * (share * one_to_many + (1 - share) * one_to_one), raw)


def test_the_one_to_one_head_starts_as_a_copy_and_trains_only_itself():
    head = head_of(bins=1, two_heads=True)
    features = [torch.randn(2, 8, 64 // stride, 64 // stride, requires_grad=True) for stride in STRIDES]
    first, second = head(features).chunk(2, dim=2)
    assert torch.equal(first, second)
    second.square().sum().backward()
    assert not any(level.grad.any() for level in features)
    assert head.levels[0].one_to_one.box[0].conv.weight.grad.any()


@pytest.mark.parametrize(
    ("hyp", "definition"),
    [
        ({"box_loss": "eiou"}, {"box_loss": "eiou"}),
        ({"box_loss": {"nwd": 0.5, "inner_mpdiou": 0.5}}, {"box_loss": "0.5*nwd + 0.5*inner_mpdiou"}),  # in pixels
        ({"assign_overlap": "nwd"}, {"overlap": "nwd"}),
        ({"assign_topk": 3}, {"top_k": 3}),
        ({"assign_floor": 0}, {"floor": 0}),
    ],
)
def test_each_key_changes_its_own_part_alone(hyp, definition):
    head = head_of(bins=1)
    raw = random_logits(head)
    targets = targets_of(CASES["three that overlap"] + CASES["a side under 16 px"])
    terms = loss_of(head, raw, targets, **hyp).terms
    assert terms.tolist() == pytest.approx(terms_by_definition(raw, 1, targets, **definition).tolist(), rel=1e-4)
    is_as_usual = (terms == loss_of(head, raw, targets).terms).tolist()
    assert is_as_usual == [False, "box_loss" in hyp, "box_loss" in hyp]


def test_no_box_loss_is_given_a_box_that_is_inside_out(monkeypatch):
    monkeypatch.setitem(BOX_LOSSES, "log_size", BoxLossSpec(lambda pairs: pairs.size.log().abs().sum(1) / 100))
    head = head_of(bins=1, two_heads=True)
    raw = random_logits(head)
    targets = targets_of(CASES["a side under 16 px"] + CASES["a crowd"])
    for name in BOX_LOSSES:
        total = loss_of(head, raw, targets, box_loss=name, assign_overlap=name, assign_topk=50).total
        assert torch.autograd.grad(total, raw)[0].isfinite().all(), name


@pytest.mark.parametrize("name", ["focal_eiou", "wiou3"])
def test_padding_counts_in_no_mean(name):
    pred = torch.tensor([[0.0, 0, 10, 10], [2, 2, 30, 12], [90, 90, 95, 95]])
    target = torch.tensor([[1.0, 1, 12, 12]]).expand(3, 4)
    levels = torch.ones(3, 1)
    padded, plain = BoxLoss(name, Constants()), BoxLoss(name, Constants())
    losses = padded(pred, target, SIZE, levels, torch.tensor([True, True, False])).loss
    torch.testing.assert_close(losses[:2], plain(pred[:2], target[:2], SIZE, levels[:2]).loss)
    padded(pred, target, SIZE, levels, torch.zeros(3, dtype=torch.bool))
    torch.testing.assert_close(padded.mean_iou_loss, plain.mean_iou_loss)


def test_padding_is_not_trained_as_background_in_an_ignored_region():
    head = head_of(bins=1)
    raw = random_logits(head)
    everywhere = Regions(np.array([0, 1]), np.array([[0, 0, *SIZE]] * 2, np.float32))
    targets = targets_of(CASES["a crowd"])._replace(ignored=everywhere)
    criterion = build_loss(build_hyp({"loss": "v8", "assign_topk": 30}).loss, 640)
    matches = criterion.assign(head.read(raw, SIZE), targets)
    criterion(head.read(raw, SIZE), targets).total.backward()
    positives = matches.slots[matches.weights > 0].tolist()
    assert set(matches.slots.tolist()) > set(positives)
    assert raw.grad.any(2).nonzero().tolist() == [[1, slot] for slot in sorted(positives)]


def test_focal_loss_and_the_positive_weight_apply_to_the_whole_class_term():
    head = head_of()
    raw = random_logits(head)
    targets = targets_of(CASES["three that overlap"])
    criterion = build_loss(build_hyp({"loss": "v8", "fl_gamma": 1.5, "cls_pw": 2}).loss, 640)
    objects, slots, weights = criterion.assign(head.read(raw, SIZE), targets)
    wanted = torch.zeros(2, len(POINTS), CLASSES)
    wanted[1].index_put_((slots, torch.tensor(targets.classes)[objects]), weights, accumulate=True)
    expected = 0.5 * criterion.bce(raw[..., -CLASSES:], wanted, 2).sum() / weights.sum()
    assert criterion(head.read(raw, SIZE), targets).terms[1].item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("bins", [16, 1])
def test_a_new_head_predicts_small_boxes_and_the_datas_rates_and_keeps_its_towers(bins):
    head = head_of(bins)
    # Two images have 288, 72 and 18 slots each by level, of which 3, 1 and 0 in all are positives.
    head.init_biases(DataPriors(np.array([59, 29, 9]), [(head.blank(2, SIZE), torch.tensor([0, 1, 287, 288]))], 0.5))
    for level, rate in zip(head.levels, (3.5 / 576, 1.5 / 144, 0.5 / 36), strict=True):
        box_layer, class_layer = level.towers.output_layers()
        torch.testing.assert_close(class_layer.bias.sigmoid(), 0.5 * rate * torch.tensor([0.6, 0.3, 0.1]))
        assert distances_of(box_layer.bias.double(), bins).tolist() == pytest.approx([2] * 4, abs=0.03)
    assert all(parameter.any() for name, parameter in head.named_parameters() if name.endswith("weight"))


def test_the_fixed_start_is_ultralytics():
    box_layer, class_layer = head_of().levels[1].towers.output_layers()
    assert box_layer.bias.tolist() == [2] * 64
    assert class_layer.bias.tolist() == pytest.approx([math.log(5 / (3 * 40**2))] * 3)


def test_a_lone_class_has_a_score_of_its_own():
    head = AnchorFreeHead((8,), 1, HeadSpec((32,), (), "v8"), bins=1)
    raw = torch.tensor([[[1, 1, 1, 1, -9], [0.5, 0.25, 1, 0.5, 0]]])
    _, boxes, scores = head.candidates(raw, (64, 32), 0.25)
    assert (boxes.tolist(), scores.tolist()) == ([[32, 8, 80, 32]], [[0.5]])


def test_the_assignments_loss_brings_its_constants_and_its_plugin(monkeypatch):
    assert build_hyp({"loss": "v8", "assign_overlap": "nwd", "nwd_pixels": 5}).to_dict()["nwd_pixels"] == 5
    monkeypatch.setitem(BOX_LOSSES, "mine", BoxLossSpec(BOX_LOSSES["iou"].formula, plugin="mine.py"))
    assert loss_plugins(build_hyp({"loss": "v8", "assign_overlap": "mine"}).loss) == ["mine.py"]


@pytest.mark.parametrize("family", ["v3", "v4", "v5"])
def test_the_other_families_hyps_and_so_their_runs_keys_hold_no_key_of_v8(family):
    values = build_hyp({"loss": family}).to_dict()
    assert values.keys().isdisjoint({"dfl", "assign_overlap", "assign_topk", "assign_floor"})
    assert values.keys() >= {"label_smoothing", "anchors"}
