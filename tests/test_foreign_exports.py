"""Other projects' files are refused, and YOLOv5's and Ultralytics' own are read."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from test_export import needs_torchscript

import ioulab
from ioulab.imaging.images import write_image
from ioulab.imaging.pixel_values import GREY
from ioulab.inference.backends import runtimes

SIDE = 128
ROWS = 3 * (16**2 + 8**2 + 4**2)
KINDS = ["onnx", "openvino", pytest.param("torchscript", marks=needs_torchscript)]


def rows_of(count=ROWS, classes=2):
    """One sure box among boxes of background."""
    rows = np.zeros((1, count, 5 + classes), np.float32)
    rows[..., :4] = (64, 64, 20, 20)
    rows[0, 0, 4:6] = 0.9
    return rows


def changed(rows, columns, value):
    rows[..., columns] = value
    return rows


class Constant(torch.nn.Module):
    def __init__(self, outputs, gain):
        super().__init__()
        self.outputs = [torch.tensor(output) for output in outputs]
        self.gain = torch.tensor(gain)

    def forward(self, images):
        mean = images.mean()
        return self.outputs[0] + self.gain * (mean - GREY / 255), *(output + mean for output in self.outputs[1:])


def miniature(kind, outputs, names=None, gain=0.0, **metadata):
    """Writes a file that gives those outputs. The first grows by `gain` as an image gets brighter than the padding."""
    gain = np.asarray(gain, np.float32)
    if kind == "torchscript":
        names = names or [f"class{number}" for number in range(outputs[0].shape[2] - 5)]
        config = json.dumps({"shape": [1, 3, SIDE, SIDE], "stride": 32, "names": names})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            traced = torch.jit.trace(Constant(outputs, gain), torch.zeros(1, 3, SIDE, SIDE))
            torch.jit.save(traced, "other.torchscript", {"config.txt": config})
        return "other.torchscript"
    constants = {f"value{number}": output for number, output in enumerate(outputs)}
    constants |= {"gain": gain, "grey": np.float32(GREY / 255)}
    nodes = [
        helper.make_node("ReduceMean", ["images"], ["mean"], keepdims=0),
        helper.make_node("Sub", ["mean", "grey"], ["brightness"]),
        helper.make_node("Mul", ["brightness", "gain"], ["shift"]),
        helper.make_node("Add", ["value0", "shift"], ["output0"]),
        *(helper.make_node("Add", [f"value{n}", "mean"], [f"output{n}"]) for n in range(1, len(outputs))),
    ]
    graph = helper.make_graph(
        nodes,
        "other",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info(f"output{n}", TensorProto.FLOAT, out.shape) for n, out in enumerate(outputs)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    if names:
        helper.set_model_props(model, {"stride": "32", "names": repr(dict(enumerate(names))), **metadata})
    onnx.save(model, "other.onnx")
    if kind == "onnx":
        return "other.onnx"
    openvino = runtimes.openvino()
    openvino.save_model(openvino.Core().read_model("other.onnx"), "other.xml", compress_to_fp16=False)
    return "other.xml"


@pytest.fixture
def picture(cli):
    write_image(Path("white.png"), np.full((SIDE, SIDE, 3), 255, np.uint8))
    return Path("white.png")


FOREIGN = {
    "landmarks in pixels": ([changed(rows_of(classes=11), slice(5, 15), 70)], "probability"),
    "mask coefficients": ([changed(rows_of(classes=33), slice(6, None), -1.5)], "probability"),
    "mask prototypes": ([rows_of(classes=33), np.zeros((1, 32, 32, 32), np.float32)], "further outputs"),
    "YOLOv8's layout": ([rows_of(count=6, classes=ROWS // 3 - 5)], "grids"),
    "no anchors": ([rows_of(count=ROWS // 3)], "grids"),
    "NMS inside": ([rows_of(count=300, classes=1)], "grids"),
    "logits": ([changed(rows_of(), 4, -7)], "probability"),
    "boxes not decoded": ([changed(rows_of(), slice(0, 4), 0.5)], "pixels"),
    "not a number": ([changed(rows_of(), 5, np.nan)], "probability"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", FOREIGN)
def test_other_projects_files_are_refused_as_they_are_opened(refused, picture, kind, case):
    outputs, reason = FOREIGN[case]
    path = miniature(kind, outputs)
    refused(["detect", "--weights", path, "--source", picture], "YOLOv5's form", reason)
    with pytest.raises(ValueError, match=reason):
        ioulab.load(path)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_that_leave_their_range_only_on_a_real_image_are_refused(picture, kind):
    detector = ioulab.load(miniature(kind, [rows_of()], gain=[0, 0, 0, 0, 0, 0, 600]))
    with pytest.raises(ValueError, match="probability"):
        detector(picture)


YOLOV5S = {
    "no names": ([rows_of()], None),
    "two levels": ([rows_of(count=3 * (8**2 + 4**2))], None),
    "four levels": ([rows_of(count=ROWS + 3 * 2**2)], None),
    "four anchors": ([rows_of(count=ROWS // 3 * 4)], ["cat", "dog"]),
    "raw levels too": ([rows_of(), np.zeros((1, 3, 16, 16, 7), np.float32)], None),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", YOLOV5S)
def test_yolov5s_own_forms_are_read(picture, kind, case):
    found = ioulab.load(miniature(kind, *YOLOV5S[case]))(picture)
    assert found.boxes.tolist() == [[54, 54, 74, 74]]
    assert found.scores == pytest.approx([0.81])


def columns_of(slots, classes=2):
    """Ultralytics' usual output, with the same sure box."""
    output = np.delete(rows_of(slots, classes), 4, axis=2)
    output[0, 0, 4] = 0.81
    return output.transpose(0, 2, 1)


def detections_of(*rows, count=300):
    return np.pad(np.array([rows], np.float32), ((0, 0), (0, count - len(rows)), (0, 0)))


SURE_ROW = (54, 54, 74, 74, 0.81, 0)
ULTRALYTICS = {
    "usual": (columns_of(336), {"task": "detect", "end2end": "False", "args": "{'nms': None}"}),
    "as many slots as a row has columns": (columns_of(6), {"task": "detect", "end2end": "False"}),
    "of the first releases": (columns_of(336), {}),
    "NMS-free": (detections_of(SURE_ROW, count=6), {"task": "detect", "end2end": "True"}),
    "NMS-free, and not saying so": (detections_of(SURE_ROW), {"task": "detect"}),
    "NMS inside": (detections_of(SURE_ROW), {"task": "detect", "end2end": "False", "args": "{'nms': True}"}),
}


@pytest.mark.parametrize("case", ULTRALYTICS)
def test_ultralytics_forms_are_read(picture, case):
    output, metadata = ULTRALYTICS[case]
    found = ioulab.load(miniature("onnx", [output], ["cat", "dog"], **metadata))(picture)
    assert (found.boxes.tolist(), found.classes.tolist()) == ([[54, 54, 74, 74]], [0])
    assert found.scores == pytest.approx([0.81])


@pytest.mark.parametrize(("output", "end2end"), [(columns_of(6), "false"), (detections_of(SURE_ROW, count=6), "true")])
def test_ultralytics_openvino_models_are_read_by_the_yaml_beside_them(picture, output, end2end):
    path = miniature("openvino", [output])
    Path("metadata.yaml").write_text(
        f"task: detect\nnames: {{0: cat, 1: dog}}\nargs: {{nms: null}}\nend2end: {end2end}"
    )
    assert ioulab.load(path)(picture).boxes.tolist() == [[54, 54, 74, 74]]


def test_final_detections_get_nms_only_when_it_is_asked_for(picture):
    output = detections_of(SURE_ROW, (55, 54, 74, 74, 0.7, 0))
    path = miniature("onnx", [output], ["cat", "dog"], task="detect", end2end="True")
    options = ({}, {"nms": "none"}, {"nms": "standard"}, {"iou": 0.5})
    assert [len(ioulab.load(path, **asked)(picture)) for asked in options] == [2, 2, 1, 1]


@pytest.mark.parametrize(
    ("output", "metadata", "reason"),
    [
        (columns_of(336, 34), {"task": "segment"}, "segmentation"),
        (columns_of(336, 5), {"task": "pose"}, "pose"),
        (columns_of(336, 3), {"task": "obb"}, "oriented"),
        (columns_of(336, 3), {"task": "detect"}, "(7, 336)"),
        (columns_of(336) / 128, {"task": "detect"}, "pixels"),
        (detections_of((0.5, 0.5, 0.1, 0.1, 0.8, 0)), {"task": "detect", "head": "RTDETRDecoder"}, "RTDETR"),
        (detections_of((54, 54, 74, 74, 0.8, 0.1)), {"task": "detect"}, "number of a class"),
        (columns_of(336), {"task": "detect", "args": "[]"}, "damaged"),
    ],
)
def test_ultralytics_other_models_are_refused(refused, picture, output, metadata, reason):
    refused(
        ["detect", "--weights", miniature("onnx", [output], ["cat", "dog"], **metadata), "--source", picture], reason
    )


@pytest.mark.parametrize("name", ["landmarks.onnx", "segment.onnx", "v8.onnx"])
def test_the_shared_cases_are_refused(refused, shared, name):
    folder = shared / "cases/other/foreign_onnx"
    refused(["detect", "--weights", folder / name, "--source", folder / "picture.png"], "YOLOv5's form")
