"""How to add a head: an anchor-free head and its loss family, joined to IoULab by one entry in each of two tables."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import tensors_of
from torch import nn
from torch.nn import functional

import ioulab
from ioulab.checkpoints.checkpoint import load_checkpoint
from ioulab.models.blocks import Conv
from ioulab.models.heads.base import Head
from ioulab.models.heads.export_layout import ExportLayout
from ioulab.models.heads.registry import HEADS, HeadKind
from ioulab.utils.assign import Matches
from ioulab.utils.boxes import Candidates, sizes
from ioulab.utils.families import FAMILIES, LossFamily
from ioulab.utils.grid import grid_of
from ioulab.utils.head_output import HeadOutput, Logits
from ioulab.utils.loss import DetectionLoss, Loss, without_ignored_regions

pytestmark = pytest.mark.slow
POSITIVES_PER_OBJECT = 3


class PointOutput(HeadOutput):
    """Reads (batch, slots, 4 + classes) logits: the distances from a cell's centre to a box's edges, then classes."""

    def __init__(self, raw, spec, input_size):
        self.raw = raw.float()
        self.grid = grid_of(spec, input_size, raw.device)
        self.batch_size = len(raw)
        self.classes = raw.shape[2] - 4
        self.class_logits = self.raw[..., 4:]  # of every slot: with no objectness, the background trains these

    def logits(self, flat_slots):
        rows = self.raw.flatten(0, 1).index_select(0, flat_slots)
        return Logits(box=rows[:, :4], cls=rows[:, 4:])

    def decode(self, box_logits, slots=None):
        cell, stride, _ = self.grid.geometry(slots)
        distances = functional.softplus(box_logits)
        return torch.cat((cell + 0.5 - distances[..., :2], cell + 0.5 + distances[..., 2:]), -1) * stride

    def all_boxes(self):
        return self.decode(self.raw.detach()[..., :4])

    def all_scores(self):
        return self.class_logits.detach().sigmoid()


class PointHead(Head):
    """Has one tower for boxes and one for classes on each level."""

    def __init__(self, channels, classes, spec):
        super().__init__(channels, classes, spec)
        self.box_towers = nn.ModuleList(tower(level_channels, 4) for level_channels in channels)
        self.class_towers = nn.ModuleList(tower(level_channels, classes) for level_channels in channels)

    def level_logits(self, features):
        towers = zip(self.box_towers, self.class_towers, features, strict=True)
        return [torch.cat((box(level), classes(level)), 1) for box, classes, level in towers]

    def forward(self, features):
        return as_slots(self.level_logits(features))

    def read(self, raw, input_size):
        return PointOutput(raw, self.spec, input_size)

    def blank(self, batch_size, input_size):
        slots = len(grid_of(self.spec, input_size, torch.device("cpu")))
        return self.read(torch.zeros(batch_size, slots, 4 + self.classes), input_size)

    def candidates(self, raw, input_size, confidence):
        output = self.read(raw, input_size)
        scores = output.all_scores()
        images, slots = (scores.amax(2) > confidence).nonzero(as_tuple=True)
        return images, output.all_boxes()[images, slots], scores[images, slots]

    def for_export(self, fixed_size):
        return ExportedPointHead(self)

    def export_output(self, raw, input_size):
        output = self.read(raw, input_size)
        return torch.cat((output.all_boxes(), output.all_scores()), 2).cpu().numpy()

    def output_layers(self):
        return [layers[-1] for layers in (*self.box_towers, *self.class_towers)]

    @torch.no_grad()
    def init_biases(self, priors):
        positives = sum(len(slots) for _, slots in priors.batches)
        slots = sum(output.batch_size * len(output.grid) for output, _ in priors.batches)
        frequencies = torch.tensor(priors.class_counts / priors.class_counts.sum())
        for layers in self.class_towers:
            layers[-1].bias.copy_((frequencies * positives / slots).logit(1e-6))

    def load_from(self, other, classes):
        has_same_classes = classes == {class_id: class_id for class_id in range(other.classes)}
        has_same_shape = (other.spec, other.channels, other.classes) == (self.spec, self.channels, self.classes)
        if not (has_same_classes and has_same_shape):
            return []
        self.load_state_dict(other.state_dict())
        return list(self.spec.strides)


def tower(channels, outputs):
    return nn.Sequential(Conv(channels, 16, 3), nn.Conv2d(16, outputs, 1))


def as_slots(levels):
    return torch.cat([level.flatten(2) for level in levels], 2).transpose(1, 2)


class ExportedPointHead(nn.Module):
    """Gives (batch, slots, 4 + classes) rows of xyxy and scores, and then each level's logits."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, features):
        levels = self.head.level_logits(features)
        decoded = []
        for logits, stride in zip(levels, self.head.spec.strides, strict=True):
            ones = torch.ones_like(logits[:, :1])
            centres = torch.cat((ones.cumsum(3), ones.cumsum(2)), 1) - 0.5
            distances = functional.softplus(logits[:, :4])
            boxes = torch.cat((centres - distances[:, :2], centres + distances[:, 2:]), 1) * stride
            decoded.append(torch.cat((boxes, logits[:, 4:].sigmoid()), 1))
        return as_slots(decoded), *levels


class PointLayout(ExportLayout):
    """Reads the export's output in NumPy."""

    @property
    def shape(self):
        return None, 4 + self.classes

    def candidates(self, output, confidence):
        rows = output[output[:, 4:].max(axis=1) > confidence]
        return Candidates(rows[:, :4], rows[:, 4:])

    def largest_gap(self, outputs, expected):
        gaps = np.abs(outputs - expected)
        gaps[..., :4] /= np.tile(sizes(expected[..., :4]).clip(min=1), 2)
        return float(gaps.max())

    def slot_scores(self, outputs):
        return outputs[..., 4:].max(axis=-1)


class PointLoss(DetectionLoss):
    """Trains each object on the slots that already predict it best."""

    def assign(self, output, targets):
        device = output.grid.device
        images, classes, boxes = targets.on_device(device)
        iou = 1 - ioulab.box_loss(output.all_boxes()[images], boxes[:, None], "iou")  # (objects, slots)
        alignment = iou * output.all_scores()[images, :, classes] ** 0.1
        objects = torch.arange(len(boxes), device=device).repeat_interleave(POSITIVES_PER_OBJECT)
        return Matches(objects, alignment.topk(POSITIVES_PER_OBJECT).indices.flatten())

    def compute(self, output, targets, positives):
        count = max(len(positives.slots), 1)
        box = self.box_term(output, output.logits(positives.flat_slots), positives).loss.sum() / count
        class_logits = output.class_logits.flatten(0, 1)
        wanted = torch.zeros_like(class_logits)
        wanted[positives.flat_slots, positives.classes] = 1
        by_slot = self.bce(class_logits, wanted, self.settings.cls_pw).view_as(output.class_logits)
        cls = without_ignored_regions(by_slot, output, targets, positives).sum() / count
        terms = torch.stack((self.settings.box * box, self.settings.cls * cls))
        return Loss(terms.sum(), terms.detach())

    def weight_of_shard(self, share):
        return share


@pytest.fixture(autouse=True)
def _register(monkeypatch):
    """Add the two entries. In the package, they are lines in models/heads/registry.py and utils/families.py."""
    head = HeadKind(f"{__name__}:PointHead", PointLayout, has_anchors=False)
    family = LossFamily(
        head="point",
        criterion=f"{__name__}:PointLoss",
        terms=("box", "cls"),
        keys=("box_loss",),
        defaults={"box": 2.0, "cls": 1.0},
    )
    monkeypatch.setitem(HEADS, "point", head)
    monkeypatch.setitem(FAMILIES, "point", family)


@pytest.fixture
def train(cli, tiny_data):
    """The arguments of a short run under the new family."""
    Path("point.yaml").write_text("loss: point\nbox_loss: eiou")
    return ["train", "--data", tiny_data, "--hyp", "point.yaml", "--img", 64, "--device", "cpu"]


RUN = Path("runs/train/exp")
WEIGHTS = RUN / "weights/last.pt"


def read_table(path):
    with Path(path).open() as file:
        return [{key.strip(): value for key, value in row.items()} for row in csv.DictReader(file)]


def detected_scores(cli, weights, images, name):
    arguments = ["--source", images, "--conf", 0.001, "--max-det", 5, "--save-csv", "--name", name]
    assert cli("detect", "--weights", weights, *arguments).code == 0
    return [float(row["Confidence"]) for row in read_table(f"runs/detect/{name}/predictions.csv")]


def test_it_trains_validates_and_detects(cli, train, val_images):
    assert cli(*train, "--epochs", 4).code == 0
    first, *_, last = read_table(RUN / "results.csv")
    assert [column for column in last if column.startswith("train/")] == ["train/box_loss", "train/cls_loss"]
    assert float(last["train/box_loss"]) < float(first["train/box_loss"])
    assert (RUN / "labels.jpg").exists()
    assert (RUN / "results.png").exists()
    head = load_checkpoint(WEIGHTS).network.head
    assert isinstance(head, PointHead)
    assert head.spec.anchors == ()

    mean_ap = float(last["metrics/mAP_0.5:0.95"])
    assert mean_ap > 0
    assert ioulab.val(weights=WEIGHTS).metrics.coco["AP"] == pytest.approx(mean_ap, abs=1e-4)
    assert len(detected_scores(cli, WEIGHTS, val_images, "checkpoint")) == 4 * 5


def test_it_resumes_to_the_same_weights(cli, train, tiny_data):
    def stop(_row):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        ioulab.train(data=tiny_data, hyp="point.yaml", imgsz=64, device="cpu", epochs=2, noplots=True, on_epoch=stop)
    assert "1 of 2 epochs are done" in cli("train", "--resume", RUN).out
    cli(*train, "--epochs", 2, "--noplots", "--name", "whole")
    assert tensors_of(WEIGHTS) == tensors_of("runs/train/whole/weights/last.pt")


def test_weights_carry_over_between_the_heads(cli, train, quick):
    cli(*train, "--epochs", 1, "--noplots")
    assert "Head: loaded at strides 8, 16, 32" in cli(*train, "--epochs", 1, "--noplots", "--weights", WEIGHTS).out
    under_v5 = cli(*quick, "--weights", WEIGHTS)
    assert under_v5.code == 0
    assert "Head: not loaded" in under_v5.out


@pytest.mark.parametrize("line", ["anchors: 2", "obj: 2.0", "anchor_t: 3"])
def test_the_anchor_heads_keys_are_refused(refused, train, line):
    Path("point.yaml").write_text(f"loss: point\n{line}")
    refused(train, line.partition(":")[0], "loss point")


def test_its_exports_detect_the_same(cli, train, val_images):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("openvino")
    cli(*train, "--epochs", 1, "--noplots")
    outcome = cli("export", "--weights", WEIGHTS, "--include", "onnx", "openvino")
    assert outcome.code == 0, outcome.err
    expected = detected_scores(cli, WEIGHTS, val_images, "checkpoint")
    for name in ("last.onnx", "last_openvino_model"):
        assert detected_scores(cli, WEIGHTS.with_name(name), val_images, name) == pytest.approx(expected, abs=1e-4)
