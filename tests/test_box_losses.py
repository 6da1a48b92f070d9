import subprocess
import sys

import pytest
import torch
from conftest import ROOT

import ioulab
from ioulab.utils.box_loss import BoxLoss
from ioulab.utils.box_loss_names import parse_box_loss
from ioulab.utils.iou import BOX_LOSSES, Constants

PAIRS = {
    "A": ([100, 100, 210, 210], [150, 150, 230, 220]),
    "B": ([0, 0, 40, 20], [60, 30, 80, 90]),  # disjoint
    "C": ([40, 45, 60, 55], [20, 35, 80, 65]),  # nested
    "D": ([10, 10, 50, 90], [15, 30, 75, 80]),
}
PRED, TARGET = torch.tensor(list(PAIRS.values()), dtype=torch.float64).unbind(1)
EXTRAS = {"wiou2": {"mean_iou_loss": 0.5}, "wiou3": {"mean_iou_loss": 0.5}, "shape_iou": {"shape_scale": 1}}
VALUES = {
    "iou": (0.744681, 1.000000, 0.888889, 0.606742),
    "giou": (0.840835, 1.722222, 0.888889, 0.750972),
    "diou": (0.812572, 1.344828, 0.888889, 0.630271),
    "ciou": (0.812577, 1.394828, 0.888889, 0.637303),
    "eiou": (0.976938, 1.604858, 1.777778, 0.865571),
    "focal_eiou": (0.493638, 0.000000, 0.592593, 0.542802),
    "siou": (0.816618, 1.334474, 0.944946, 0.653401),
    "wiou1": (0.796994, 1.411746, 0.888889, 0.621187),
    "wiou2": (0.972647, 1.996511, 1.185185, 0.684289),
    "wiou3": (1.043350, 1.788212, 1.154257, 0.790921),
    "mpdiou": (0.751395, 1.013428, 0.890110, 0.608145),
    "shape_iou": (0.818498, 1.386808, 0.957309, 0.637249),
    "piou": (0.915668, 1.937823, 0.994050, 0.679578),
    "piou2": (1.137718, 1.343914, 1.166491, 0.759305),
    "nwd": (0.983376, 0.996954, 0.825691, 0.846395),
    "alpha_ciou": (0.983669, 1.041127, 0.998628, 0.939195),
    "inner_ciou": (0.931720, 1.394828, 0.888889, 0.731161),
    "focaler_ciou": (0.799139, 1.394828, 0.883041, 0.616606),
}
# 1000 * dLoss / d(x, y, w, h) of the prediction
GRADIENTS = {
    ("D", "iou"): (-15.65459, 0, -0.75748, 3.53491),
    ("D", "giou"): (-19.20488, 0, -4.75156, 6.53971),
    ("D", "diou"): (-18.19023, -0.94118, -0.90142, 3.18058),
    ("D", "ciou"): (-18.19023, -0.94118, -1.24246, 3.35110),
    ("D", "eiou"): (-15.27717, -0.94118, -11.82541, 9.03996),
    ("D", "focal_eiou"): (-9.58036, -0.59021, -7.41575, 5.66899),
    ("D", "wiou1"): (-17.78124, -0.58465, -0.77551, 3.61907),
    ("D", "wiou2"): (-19.58750, -0.64404, -0.85429, 3.98670),
    ("D", "wiou3"): (-22.63980, -0.74440, -0.98742, 4.60794),
    ("D", "piou2"): (-28.25094, 0, -0.84635, 10.40548),
    ("B", "ciou"): (-3.09156, -2.61593, -0.62926, -4.68679),
    ("B", "eiou"): (-1.52906, 1.77364, 3.56625, -14.21164),
    ("B", "wiou1"): (-9.73618, -9.73618, 0, 0),
}
AWKWARD = [
    [10, 10, 50, 40],
    [300, 300, 1200, 900],  # its area overflows float16
    [0, 0, 1e-3, 1e-3],
    [10, 10, 10.01, 10.01],
    [10, 10, 10, 10],
    [0, 0, 0, 0],
    [10, 10, 10, 40],
    [10, 10, 50, 10],
]


def loss_of(pred, target, kind):
    return ioulab.box_loss(torch.tensor(pred).double(), torch.tensor(target).double(), kind).item()


def gradient_of(pair, kind):
    pred, target = torch.tensor(PAIRS[pair], dtype=torch.float64)
    centre, size = ((pred[:2] + pred[2:]) / 2).requires_grad_(), (pred[2:] - pred[:2]).requires_grad_()
    ioulab.box_loss(torch.cat((centre - size / 2, centre + size / 2)), target, kind, **EXTRAS.get(kind, {})).backward()
    return (1000 * torch.cat((centre.grad, size.grad))).tolist()


def random_boxes(seed, count=500):
    corner, size = torch.rand(2, count, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * 100
    return torch.cat((corner, corner + size + 0.1), dim=1)


@pytest.mark.parametrize("kind", VALUES)
def test_values(kind):
    assert ioulab.box_loss(PRED, TARGET, kind, **EXTRAS.get(kind, {})).tolist() == pytest.approx(VALUES[kind], abs=1e-6)


@pytest.mark.parametrize(("pair", "kind"), GRADIENTS)
def test_gradients(pair, kind):
    assert gradient_of(pair, kind) == pytest.approx(GRADIENTS[pair, kind], abs=1e-5)


@pytest.mark.parametrize(("kind", "name"), [("giou", "generalized"), ("diou", "distance"), ("ciou", "complete")])
def test_agrees_with_torchvision(kind, name):
    oracle = getattr(pytest.importorskip("torchvision.ops"), f"{name}_box_iou_loss")
    pred, target = random_boxes(0).requires_grad_(), random_boxes(1)
    ours, theirs = ioulab.box_loss(pred, target, kind), oracle(pred, target)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), pred) for loss in (ours, theirs)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", BOX_LOSSES)
def test_finite_on_every_pair_of_awkward_boxes(kind, dtype):
    boxes = torch.tensor(AWKWARD, dtype=dtype)
    pred = boxes.repeat_interleave(len(boxes), dim=0).requires_grad_()
    loss = ioulab.box_loss(pred, boxes.repeat(len(boxes), 1), kind)
    loss.sum().backward()
    assert loss.isfinite().all()
    assert pred.grad.isfinite().all()


@pytest.mark.parametrize("kind", BOX_LOSSES)
def test_zero_on_a_match_never_negative_and_blind_to_position(kind):
    pred, target = random_boxes(2), random_boxes(3)
    loss = ioulab.box_loss(pred, target, kind)
    assert ioulab.box_loss(target, target, kind).abs().max() < 1e-9
    assert loss.min() >= 0
    torch.testing.assert_close(ioulab.box_loss(pred + 317, target + 317, kind), loss)


@pytest.mark.parametrize("kind", [kind for kind in BOX_LOSSES if "nwd" not in kind and "mpdiou" not in kind])
def test_tiny_boxes_score_as_large_ones(kind):
    torch.testing.assert_close(ioulab.box_loss(PRED / 1e5, TARGET / 1e5, kind), ioulab.box_loss(PRED, TARGET, kind))


def test_no_pairs_still_back_propagate():
    pred = torch.zeros(0, 4, requires_grad=True)
    ioulab.box_loss(pred, torch.zeros(0, 4), "eiou").sum().backward()
    assert pred.grad.shape == (0, 4)


def test_iou_has_no_gradient_for_disjoint_boxes_and_giou_has():
    assert gradient_of("B", "iou") == [0, 0, 0, 0]
    assert gradient_of("B", "giou")[0] < 0


def test_giou_equals_iou_for_nested_boxes_and_diou_prefers_the_centred_one():
    target, centred, cornered = [0, 0, 100, 100], [30, 30, 70, 70], [0, 0, 40, 40]
    assert loss_of(centred, target, "giou") == loss_of(cornered, target, "giou") == loss_of(cornered, target, "iou")
    assert loss_of(centred, target, "diou") < loss_of(cornered, target, "diou")


def test_diou_is_blind_to_shape_and_ciou_is_not():
    target, square, strip = [0, 0, 100, 100], [30, 30, 70, 70], [10, 40, 90, 60]
    assert loss_of(square, target, "diou") == loss_of(strip, target, "diou")
    assert loss_of(square, target, "ciou") < loss_of(strip, target, "ciou")


def test_ciou_has_no_shape_term_at_equal_ratios_and_eiou_has():
    assert loss_of(*PAIRS["C"], "ciou") == loss_of(*PAIRS["C"], "diou")
    assert loss_of(*PAIRS["C"], "eiou") == pytest.approx(loss_of(*PAIRS["C"], "diou") + 2 * (2 / 3) ** 2)


def test_focal_weights_average_one_on_each_level():
    levels = torch.eye(3, dtype=torch.float64)[[0, 1, 0, 0]]  # the disjoint pair is alone on its level
    losses = BoxLoss("focal_eiou", Constants())(PRED, TARGET, (640, 640), levels)
    weights = losses.loss / losses.unfocused
    assert weights[[0, 2, 3]].mean().item() == pytest.approx(1)
    assert weights[1] == 0


@pytest.mark.parametrize("written", [{"ciou": 0.5, "nwd": 0.5}, {"CIoU": ".5", "NWD": "5e-1"}, "0.5*ciou+0.5 * nwd"])
def test_a_mix_is_the_weighted_sum(written):
    expected = [(ciou + nwd) / 2 for ciou, nwd in zip(VALUES["ciou"], VALUES["nwd"], strict=True)]
    assert ioulab.box_loss(PRED, TARGET, written).tolist() == pytest.approx(expected, abs=1e-6)
    assert parse_box_loss(written) == "0.5*ciou + 0.5*nwd"


@pytest.mark.parametrize(
    ("kind", "constants", "message"),
    [
        ("eiuo", {}, "Did you mean 'eiou'"),
        ("alpha_siou", {}, "goes before iou, giou"),
        ({"ciou": -1}, {}, "above 0"),
        ("ciou", {"inner_ratio": 0.5}, "not a constant of the ciou loss"),
    ],
)
def test_refusals(kind, constants, message):
    with pytest.raises(ioulab.IoULabError, match=message):
        ioulab.box_loss(PRED, TARGET, kind, **constants)


@pytest.mark.slow
def test_a_checkout_still_answers_to_utils_loss():
    subprocess.run([sys.executable, "-c", "from utils.loss import build_loss"], cwd=ROOT, check=True)
