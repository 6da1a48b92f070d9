"""A plugin's own hyp keys."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import forget_plugins, tensors_of

import ioulab
from ioulab.config.hyp import build_hyp, hyp_keys
from ioulab.errors import IoULabError
from ioulab.plugins import load_plugins, loss_plugins
from ioulab.system.yaml_files import read_yaml
from ioulab.utils.box_loss import BoxLoss

PLUGIN = """
import ioulab

@ioulab.register_box_loss(hyp={"my_pixels": 12.8})
def mine(pred, target, my_pixels):
    return ioulab.box_loss(pred, target, "nwd", nwd_pixels=my_pixels)

@ioulab.register_box_loss(hyp={"gain": 1.0, "times": 1, "base": "giou", "halved": False}, takes_prefixes=True)
class Scaled:
    def __init__(self, gain, times, base, halved):
        if gain <= 0:
            raise ValueError("gain must be positive")
        self.factor = gain * times / (1 + halved)
        self.base = base

    def __call__(self, pred, target):
        return self.factor * ioulab.box_loss(pred, target, self.base)

@ioulab.register_box_loss
def undeclared(pred, target, eps=1e-7, *, box=2.0):
    return box * ioulab.box_loss(pred, target, "iou")
"""
PRED = torch.tensor([[10.0, 10, 50, 60], [0, 0, 20, 20]])
TARGET = torch.tensor([[15.0, 5, 60, 50], [30, 30, 45, 60]])


@pytest.fixture(autouse=True)
def plugin(cli):
    Path("mine.py").write_text(PLUGIN)
    load_plugins([Path("mine.py")])
    yield
    forget_plugins()


def losses_of(hyp):
    return BoxLoss(hyp.loss.box_loss, hyp.loss)(PRED, TARGET, (640, 640)).loss


@pytest.mark.parametrize(
    ("written", "built_in"),
    [
        ({"box_loss": "mine"}, {"box_loss": "nwd"}),
        ({"box_loss": "mine", "my_pixels": "30"}, {"box_loss": "nwd", "nwd_pixels": 30}),
        ({"box_loss": "scaled", "gain": "1.5", "times": "4", "base": "eiou", "halved": "yes"}, {"box_loss": "3*eiou"}),
        ({"box_loss": "undeclared", "box": 0.1}, {"box_loss": "2*iou"}),
        (
            {"box_loss": "0.5*mine + inner_scaled + alpha_iou", "my_pixels": 5, "base": "ciou", "inner_ratio": 1.2},
            {"box_loss": "0.5*nwd + inner_ciou + alpha_iou", "nwd_pixels": 5, "inner_ratio": 1.2},
        ),
    ],
)
def test_the_values_reach_the_loss_in_any_process(written, built_in):
    stored = pickle.dumps(build_hyp(written))
    forget_plugins()
    hyp = pickle.loads(stored)
    load_plugins([Path("mine.py")], afresh=True)
    assert losses_of(hyp) == pytest.approx(losses_of(build_hyp(built_in)))
    assert build_hyp(hyp.to_dict()) == hyp
    assert set(loss_plugins(hyp.loss)) == {"mine.py"}


def test_the_public_function_takes_the_keys():
    assert ioulab.box_loss(PRED, TARGET, "mine", my_pixels=3).equal(ioulab.box_loss(PRED, TARGET, "nwd", nwd_pixels=3))
    with pytest.raises(IoULabError, match="not a constant of the ciou loss"):
        ioulab.box_loss(PRED, TARGET, "ciou", my_pixels=3)


def test_a_key_belongs_only_to_the_runs_that_use_its_loss():
    hyp = build_hyp({"box_loss": "mine", "my_pixels": "30"})
    assert hyp.written_values() == {"box_loss": "mine", "my_pixels": 30.0}
    assert hyp.fitted(10, 100, pretrained=True).to_dict()["my_pixels"] == 30
    assert hyp != build_hyp({"box_loss": "mine"})
    assert hyp.to_dict().keys() - build_hyp({}).to_dict().keys() == {"my_pixels"}
    assert build_hyp({"loss": "v8", "assign_overlap": "mine"}).to_dict()["my_pixels"] == 12.8
    keys_with_plugin = set(hyp_keys())
    usual_hyp = build_hyp({}).to_dict()
    forget_plugins()
    assert keys_with_plugin - set(hyp_keys()) == {"my_pixels", "gain", "times", "base", "halved"}
    assert build_hyp({}).to_dict() == usual_hyp


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("box_loss: mine\nmy_pixel: 3", "Did you mean 'my_pixels'?"),
        ("box_loss: undeclared\neps: 3", "register_box_loss(hyp="),
        ("box_loss: eiou\nmy_pixels: 3", "is not part of the v5 eiou loss"),
        ("box_loss: mine\nmy_pixels: 0,3", "expected a number"),
        ("box_loss: mine\nmy_pixels:", "needs a value"),
        ("box_loss: scaled\ntimes: 2.5", "a default such as 2.0"),
        ("box_loss: scaled\ngain: -1", "ValueError: gain must be positive"),
        ("their_key: 1\nbox_loss: theirs", "use --plugin"),
        ("my_pixels: 3\nbox_loss: inner_mine", "takes_prefixes=True"),
    ],
)
def test_a_mistake_in_the_hyp_file_is_named(refused, text, words):
    Path("hyp.yaml").write_text(text)
    refused(["train", "--hyp", "hyp.yaml", "--plugin", "mine.py"], "hyp.yaml", "line 2", words)


@pytest.mark.parametrize(
    ("hyp", "words"),
    [
        *(({key: 1.0}, "built-in") for key in ("box", "inner_ratio", "iou_t", "epochs", "seeds")),
        ({"my key": 1.0}, "cannot be called"),
        ({"sizes": [1, 2]}, "must be a number"),
        ({"limit": float("inf")}, "expected a number"),
        (["my_alpha"], "with its default"),
    ],
)
def test_a_faulty_declaration_is_refused(hyp, words):
    with pytest.raises(IoULabError, match=words):
        ioulab.register_box_loss(lambda pred, target, **_: ioulab.box_loss(pred, target), name="other", hyp=hyp)


def test_losses_in_a_mix_share_a_key_only_with_one_default():
    def other(pred, target, my_pixels):
        return my_pixels * ioulab.box_loss(pred, target)

    ioulab.register_box_loss(other, hyp={"my_pixels": np.float64(12.8)})
    assert type(build_hyp({"box_loss": "other + mine"}).to_dict()["my_pixels"]) is float
    ioulab.register_box_loss(other, hyp={"my_pixels": 1.0})
    assert build_hyp({"box_loss": "other"}).to_dict()["my_pixels"] == 1
    with pytest.raises(IoULabError, match="two of the losses declare it"):
        build_hyp({"box_loss": "other + mine"})


def test_a_search_keeps_the_values_where_their_loss_is_used():
    pytest.importorskip("optuna")
    from ioulab.search.space import hyp_of

    start = build_hyp({"box_loss": "mine", "my_pixels": 30})
    assert hyp_of(start, {"lr0": 0.01}).written_values()["my_pixels"] == 30
    assert "my_pixels" not in hyp_of(start, {"box_loss": "eiou"}).to_dict()


@pytest.mark.slow
def test_a_run_trains_and_resumes_with_its_values_and_opens_without_the_plugin(cli, refused, tiny_data):
    def stop(_row):
        raise KeyboardInterrupt

    options = {"data": tiny_data, "img": 64, "epochs": 2, "noplots": True, "device": "cpu"}
    ioulab.train(hyp={"box_loss": "nwd", "nwd_pixels": 30}, name="built_in", **options)
    with pytest.raises(KeyboardInterrupt):
        ioulab.train(hyp={"box_loss": "mine", "my_pixels": 30}, plugin="mine.py", on_epoch=stop, **options)
    assert float(read_yaml(Path("runs/train/exp/hyp.yaml")).values["my_pixels"]) == 30
    forget_plugins()
    resume = ["train", "--resume", "runs/train/exp"]
    refused(resume, "--plugin mine.py")
    Path("other.yaml").write_text("box_loss: mine\nmy_pixels: 31")
    refused([*resume, "--plugin", "mine.py", "--hyp", "other.yaml"], "my_pixels")
    assert cli(*resume, "--plugin", "mine.py").code == 0
    weights = "runs/train/exp/weights/last.pt"
    assert tensors_of(weights) == tensors_of("runs/train/built_in/weights/last.pt")
    forget_plugins()
    assert cli("val", "--weights", weights).code == cli("detect", "--weights", weights).code == 0
