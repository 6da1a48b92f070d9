"""A head with another layout exports and runs, with no change outside models/heads."""

import numpy as np
import onnx
import pytest
import torch
from test_export import FORMATS, assert_same
from tiny_networks import random_checkpoint, tiny_yaml

import ioulab
from ioulab.models.heads import anchor, registry
from ioulab.models.heads.export_layout import ExportLayout
from ioulab.utils.boxes import Candidates, from_cxcywh


def without_objectness(rows, maths):
    """From (batch, slots, 5 + classes) to (batch, 4 + classes, slots), as YOLOv8's exports have it."""
    return maths.concat((rows[..., :4], rows[..., 4:5] * rows[..., 5:]), -1).swapaxes(1, 2)


class SlotsLastLayout(ExportLayout):
    @property
    def shape(self):
        return 4 + self.classes, None

    def candidates(self, output, confidence):
        rows = output.T[output[4:].max(0) > confidence]
        return Candidates(from_cxcywh(rows[:, :4]), rows[:, 4:])

    def largest_gap(self, outputs, expected):
        return float((np.abs(outputs - expected) / np.abs(expected).clip(1)).max())

    def slot_scores(self, outputs):
        return outputs[:, 4:].max(1)


class SlotsLastExport(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, features):
        rows, *logits = self.inner(features)
        return without_objectness(rows, torch), *logits


class SlotsLastHead(anchor.AnchorHead):
    def for_export(self, fixed_size):
        return SlotsLastExport(super().for_export(fixed_size))

    def export_output(self, raw, input_size):
        return without_objectness(super().export_output(raw, input_size), np)


@pytest.mark.slow
def test_a_head_with_another_layout_exports_and_runs(cli, monkeypatch, tiny_data, val_images):
    monkeypatch.setitem(registry.HEADS, "last", registry.HeadKind(f"{__name__}:SlotsLastHead", SlotsLastLayout))
    weights = random_checkpoint(tiny_yaml(), ("ellipse", "rectangle", "triangle"), "last")
    paths = ioulab.export(weights, include=FORMATS, dynamic=True)
    image = val_images / "val0000.jpg"
    for path in paths:
        assert_same(*(ioulab.load(file, conf=0.01, max_det=3)(image) for file in (path, weights)))
    lengths = onnx.load("model.onnx").graph.output[0].type.tensor_type.shape.dim
    assert [length.dim_param or length.dim_value for length in lengths] == ["batch", 7, "anchors"]
    (int8,) = ioulab.export(weights, include="openvino", int8=True, data=tiny_data, opset=17)
    assert not ioulab.load(int8).predictor.backend.is_cut
