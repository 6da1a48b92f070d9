from pathlib import Path

import pytest
from conftest import ROOT, forget_plugins, tensors_of

import ioulab
from ioulab.utils.iou import BOX_LOSSES

LOSS = "import ioulab\n\n@ioulab.register_box_loss\ndef mine(pred, target):\n    return {}\n"
BLOCK = """
import torch, ioulab

@ioulab.register_block(has_width=True)
class Mixer(torch.nn.Conv2d):
    def __init__(self, channels_in, channels):
        super().__init__(channels_in, channels, 1)
"""


@pytest.fixture(autouse=True)
def _forget_plugins():
    yield
    forget_plugins()


@pytest.mark.slow
def test_a_plugin_loss_trains_exactly_as_a_built_in_one(cli, refused, quick):
    Path("my_loss.py").write_text(LOSS.format("ioulab.box_loss(pred, target, 'giou')"))
    Path("hyp.yaml").write_text("box_loss: mine")
    assert "box_loss mine" in cli(*quick, "--hyp", "hyp.yaml", "--plugin", "my_loss.py").out
    cli(*quick, "--hyp", "hyp.giou.yaml")
    assert tensors_of("runs/train/exp/weights/last.pt") == tensors_of("runs/train/exp2/weights/last.pt")
    forget_plugins()
    refused(["train", "--resume", "runs/train/exp"], "--plugin my_loss.py")
    assert cli("val", "--weights", "runs/train/exp/weights/best.pt").code == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("(pred - target).abs().mean()", "one loss per pair"),
        ("(pred - target).square().sum(1).sqrt()", "gradient of 'mine' is not finite for identical boxes"),
        ("(pred - target).sum(1).detach()", "no gradient"),
        ("1 - ioulab.box_loss(pred, target)", "such as 1 - IoU"),
        ("-(pred - target).square().sum(1)", "push boxes away"),
        ("oops", "line 5: NameError"),
        ("(", "line 5: SyntaxError"),
    ],
)
def test_a_faulty_plugin_is_refused(refused, quick, body, message):
    Path("my_loss.py").write_text(LOSS.format(body))
    refused([*quick, "--plugin", "my_loss.py"], "my_loss.py", message)


@pytest.mark.slow
def test_a_checkpoint_names_the_block_that_it_needs_and_never_runs_it(cli, refused, quick):
    Path("my_block.py").write_text(BLOCK)
    Path("model.yaml").write_text((ROOT / "models/yolov5n-se.yaml").read_text().replace("SE, []", "Mixer, [512]"))
    assert cli(*quick, "--cfg", "model.yaml", "--plugin", "my_block.py").code == 0
    forget_plugins()
    refused(["detect"], "Mixer", "--plugin my_block.py")
    assert cli("detect", "--plugin", "my_block.py").code == 0


@pytest.mark.parametrize(("result", "message"), [("oops", "layer 10 (Mixer)"), ("(features * 0).sqrt()", "not finite")])
def test_a_faulty_block_is_refused(refused, quick, result, message):
    Path("my_block.py").write_text(f"{BLOCK}\n    def forward(self, features):\n        return {result}\n")
    Path("model.yaml").write_text((ROOT / "models/yolov5n-se.yaml").read_text().replace("SE, []", "Mixer, [512]"))
    refused([*quick, "--cfg", "model.yaml", "--plugin", "my_block.py"], message)


def test_a_plugin_that_takes_corners_for_centres_is_told(cli, quick):
    as_centres = "(torch.cat((t[:, :2] - t[:, 2:] / 2, t[:, :2] + t[:, 2:] / 2), 1) for t in (pred, target))"
    Path("my_loss.py").write_text("import torch\n" + LOSS.format(f"ioulab.box_loss(*{as_centres})"))
    assert "Moving both boxes together changes the value of 'mine'" in cli(*quick, "--plugin", "my_loss.py").err


def test_every_built_in_loss_would_pass_as_a_plugin(caplog):
    for name in list(BOX_LOSSES):
        ioulab.register_box_loss(lambda pred, target, name=name: ioulab.box_loss(pred, target, name), name="mine")
    assert not caplog.records
