import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from conftest import ROOT, forget_plugins, run_main, snapshot
from test_nms import candidates_of
from tiny_networks import random_checkpoint, tiny_yaml

import ioulab
from ioulab.imaging.images import read_image, resize, size_of, write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends import runtimes
from ioulab.models.heads import anchor_export
from ioulab.utils.nms import select

pytestmark = pytest.mark.slow
QUICK = ("--opset", 17)  # the older exporter takes a twentieth of the time
SHAPES = ("ellipse", "rectangle", "triangle")
HAS_TORCHSCRIPT = hasattr(torch.jit, "load")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
FORMATS = ("onnx", "openvino", "torchscript") if HAS_TORCHSCRIPT else ("onnx", "openvino")
FILES = ("best.onnx", "best_openvino_model", pytest.param("best.torchscript", marks=needs_torchscript))


def exported(weights, folder, *flags):
    assert run_main("export", "--weights", shutil.copy(weights, folder), "--include", *FORMATS, *flags) == 0
    return folder


@pytest.fixture(scope="module")
def dynamic(demo_weights, tmp_path_factory):
    return exported(demo_weights, tmp_path_factory.mktemp("dynamic"), "--dynamic")


@pytest.fixture(scope="module")
def fixed(demo_weights, tmp_path_factory):
    return exported(
        demo_weights, tmp_path_factory.mktemp("fixed"), "--img", 192, 160, "--batch", 3, "--simplify", "--opset", 12
    )


@pytest.fixture(scope="module")
def by_default(demo_weights, tmp_path_factory):
    """The folder and the outcome of an export with no flags, in a process of its own."""
    folder = tmp_path_factory.mktemp("default")
    command = [sys.executable, "-W", "default", ROOT / "export.py", "--weights", shutil.copy(demo_weights, folder)]
    return folder, subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def tiny(cli):
    return random_checkpoint(tiny_yaml(), SHAPES)


@pytest.fixture
def own(demo_weights, cli):
    return Path(shutil.copy(demo_weights, "best.pt"))


def narrow(cfg):
    """The built-in model with an eighth of its channels."""
    text, count = re.subn(r"width_multiple: 1\.0", "width_multiple: 0.125", (ROOT / "models" / cfg).read_text())
    assert count == 1
    Path("narrow.yaml").write_text(text)
    return "narrow.yaml"


def assert_same(found, expected):
    assert len(expected) > 0
    assert found.classes.tolist() == expected.classes.tolist()
    assert found.boxes == pytest.approx(expected.boxes, abs=0.01)
    assert found.scores == pytest.approx(expected.scores, abs=1e-4)


@pytest.mark.parametrize("name", [*FILES, "best_openvino_model/best.xml"])
@pytest.mark.parametrize("options", [{}, {"imgsz": 224, "augment": True}, {"tile": 128}])
def test_a_dynamic_export_gives_the_checkpoints_boxes(dynamic, val_images, name, options):
    images = sorted(val_images.iterdir())
    found, expected = (ioulab.load(dynamic / file, **options)(images) for file in (name, "best.pt"))
    for pair in zip(found, expected, strict=True):
        assert_same(*pair)
    assert found[0].class_names == expected[0].class_names


@pytest.mark.parametrize("name", FILES)
def test_a_fixed_export_equals_the_checkpoint_at_its_padding(fixed, val_images, name):
    images, checkpoint = sorted(val_images.iterdir()), ioulab.load(fixed / "best.pt")
    checkpoint.predictor.geometry = InputGeometry((160, 192), fills_frame=True)
    for pair in zip(ioulab.load(fixed / name)(images), checkpoint(images), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_opencv_reads_the_onnx_file_as_it_would_yolov5s(by_default, dynamic, val_images, is_dynamic):
    if is_dynamic and cv2.__version__.startswith("4."):
        pytest.skip("OpenCV 4 reads only a fixed size")
    folder = dynamic if is_dynamic else by_default[0]
    pixels = resize(read_image(val_images / "val0000.jpg"), (160, 160))
    network = cv2.dnn.readNetFromONNX(str(folder / "best.onnx"))
    checkpoint = ioulab.load(folder / "best.pt", conf=0.1)
    network.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255), "images")
    rows = network.forward("output0")
    assert rows.shape == (1, 3 * (20**2 + 10**2 + 5**2), 5 + 3)
    found = select(candidates_of(rows[0]), checkpoint.predictor.nms_config)
    assert_same(type(found)(found.boxes.clip(0, size_of(pixels) * 2), found.scores, found.classes), checkpoint(pixels))


NETWORKS = {
    "cbam": lambda: tiny_yaml(("CBAM", [])),
    "yolov3-tiny": lambda: narrow("yolov3-tiny.yaml"),
    "yolov4-tiny": lambda: narrow("yolov4-tiny.yaml"),
    "yolov5n6": lambda: "yolov5n6.yaml",
}


@pytest.mark.parametrize(
    ("name", "classes", "decode", "flags"),
    [("cbam", 1, "v5", []), ("yolov3-tiny", 2, "v3", []), ("cbam", 2, "v3", ["--dynamic"])],
)
def test_opencv_and_onnx_runtime_agree_on_other_networks(cli, name, classes, decode, flags):
    if flags and cv2.__version__.startswith("4."):
        pytest.skip("OpenCV 4 reads only a fixed size")
    assert cli("export", "--weights", random_checkpoint(NETWORKS[name](), SHAPES[:classes], decode), *flags).code == 0
    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    network = cv2.dnn.readNetFromONNX("model.onnx")
    network.setInput(cv2.dnn.blobFromImage(pixels, 1 / 255))
    expected = ioulab.load("model.onnx").predictor.backend.forward(pixels[None])
    np.testing.assert_allclose(network.forward(), expected, rtol=0.002, atol=0.01)


@pytest.mark.parametrize(
    ("name", "classes", "decode", "flags"),
    [
        ("yolov3-tiny", 1, "v3", ["--dynamic"]),
        ("yolov4-tiny", 2, "v3", ["--half"]),
        ("cbam", 2, "v5", ["--dynamic", "--simplify"]),
        ("yolov5n6", 1, "v5", QUICK),
    ],
)
def test_other_networks_and_odd_names(cli, name, classes, decode, flags):
    names = ('it\'s "<a&b>" {猫}\\', "no")[:classes]
    outcome = cli(
        "export", "--weights", random_checkpoint(NETWORKS[name](), names, decode), "--include", *FORMATS, *flags
    )
    assert (outcome.code, outcome.err) == (0, "")
    assert ioulab.load("model_openvino_model").names == names


@pytest.mark.parametrize("flags", [["--dynamic"], ["--half", "--simplify"]])
def test_the_rarer_blocks(cli, flags):
    blocks = [(block, [32]) for block in ("C3Ghost", "BottleneckCSP", "C3TR", "SPP")]
    checkpoint = random_checkpoint(tiny_yaml(*blocks, stem=("Focus", [8, 3])))
    outcome = cli("export", "--weights", checkpoint, "--include", *FORMATS, *flags)
    assert (outcome.code, outcome.err) == (0, "")
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    wanted = onnx.TensorProto.FLOAT16 if "--half" in flags else onnx.TensorProto.FLOAT
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Conv"} == {wanted}


@pytest.mark.parametrize("flags", [["--dynamic"], []])
def test_a_timm_backbone(cli, flags):
    text = (ROOT / "models/yolov5-timm.yaml").read_text()
    Path("timm.yaml").write_text(text.replace("resnet18.a1_in1k", "tf_mobilenetv3_small_minimal_100"))
    checkpoint = random_checkpoint("timm.yaml")
    outcome = cli("export", "--weights", checkpoint, "--include", *FORMATS, *flags)
    assert (outcome.code, outcome.err) == (0, "")


def test_the_default_is_onnx_and_only_ioulab_speaks(by_default):
    folder, result = by_default
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:3] == ["Writing and checking best.onnx", ""]
    assert len(result.stdout.splitlines()) == 10
    model = onnx.load(folder / "best.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (18, 8)
    assert [output.name for output in model.graph.output] == ["output0"]


def test_a_dynamic_file_names_its_lengths_as_yolov5_does(dynamic):
    graph = onnx.load(dynamic / "best.onnx").graph
    shapes = [
        [side.dim_param or side.dim_value for side in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]
    assert shapes == [["batch", 3, "height", "width"], ["batch", "anchors", 8]]


@pytest.mark.parametrize("opset", range(11, 21))
def test_each_opset_is_written_as_asked(cli, tiny, opset):
    flags = ["--dynamic"] if opset % 2 else []
    assert cli("export", "--weights", tiny, "--opset", opset, *flags).code == 0
    assert [(entry.domain, entry.version) for entry in onnx.load("model.onnx").opset_import] == [("", opset)]


def test_a_block_that_an_exporter_cannot_take_gives_one_line(capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("moody.py").write_text(
        "import ioulab, torch\n@ioulab.register_block\nclass Moody(torch.nn.Module):\n"
        "    def __init__(self, channels): super().__init__()\n"
        "    def forward(self, x): return x.tril() if x.abs().max() >= 0 else x\n"
    )
    try:
        ioulab.plugins.load_plugins([Path("moody.py")])
        export = ["export", "--weights", random_checkpoint(tiny_yaml(("Moody", [])))]
        for flags, advice in (([], "--opset 17"), (["--opset", 11], "Try --opset 18")):
            capfd.readouterr()
            assert run_main(*export, *flags) == 1
            out, err = capfd.readouterr()
            assert (len(out.splitlines()), len(err.splitlines())) == (2, 1), (out, err)
            assert advice in err
        assert run_main(*export, "--opset", 17, "--include", "onnx", "openvino") == 0
    finally:
        forget_plugins()


@pytest.mark.parametrize(
    ("model", "convolutions", "flags"), [("tiny", 14, []), ("tiny", 14, ["--dynamic"]), ("own", 60, QUICK)]
)
def test_int8_quantises_every_convolution_and_none_of_the_decode(cli, request, own_data, model, convolutions, flags):
    weights = request.getfixturevalue(model)
    assert cli("export", "--weights", weights, "--include", "openvino", "--int8", "--data", own_data, *flags).code == 0
    assert ioulab.load(f"{weights.stem}_int8_openvino_model").predictor.backend.is_cut
    model = runtimes.openvino().Core().read_model(f"{weights.stem}_int8_openvino_model/{weights.stem}.xml")
    kernels = [node.input_value(1).node for node in model.get_ops() if node.get_type_name() == "Convolution"]
    assert len(kernels) == convolutions
    assert "Constant" not in {kernel.get_type_name() for kernel in kernels}
    pending = [model.get_result()]
    decode = set()
    while pending:
        node = pending.pop()
        decode.add(node.get_type_name())
        if node.get_type_name() not in ("Convolution", "ShapeOf"):
            pending += [source.node for source in node.input_values()]
    assert "Sigmoid" in decode
    assert "FakeQuantize" not in decode


def test_a_loaded_export_outlives_its_file(cli, dynamic, val_images):
    detector, images = ioulab.load(shutil.copy(dynamic / "best.onnx", ".")), sorted(val_images.iterdir())
    Path("best.onnx").unlink()
    assert_same(detector(images)[0], detector(images[0]))


def test_a_dead_int8_model_is_caught_where_ap_cannot_tell(refused, own, own_data):
    for image in own_data.parent.glob("images/train/*"):
        write_image(image, np.zeros((256, 256, 3), np.uint8))
    for label in own_data.parent.glob("labels/val/*"):
        label.write_text("0 0.01 0.01 0.01 0.01")
    int8 = ["--include", "openvino", "--int8", "--data", own_data]
    refused(["export", "--weights", own, *int8, "--img", 256, *QUICK], "objectness")


def test_files_have_yolov5s_form_and_tell_nothing_of_this_machine(dynamic, fixed):
    model = onnx.load(fixed / "best.onnx")
    shapes = {
        entry.name: [side.dim_value for side in entry.type.tensor_type.shape.dim]
        for entry in (*model.graph.input, *model.graph.output)
    }
    assert shapes == {"images": [3, 3, 192, 160], "output0": [3, 1890, 8]}
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 12)]
    assert {entry.key: entry.value for entry in model.metadata_props}["names"].startswith("{0: '")
    contents = [
        content for folder in (dynamic, fixed) for name, content in snapshot(folder).items() if name != "best.pt"
    ]
    if HAS_TORCHSCRIPT:
        with zipfile.ZipFile(dynamic / "best.torchscript") as archive:
            config = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("config.txt"))))
            contents += [archive.read(name) for name in archive.namelist()]
        assert (config["stride"], list(config["names"])) == (32, ["0", "1", "2"])
    places = (ROOT, sys.prefix, os.environ["XDG_CACHE_HOME"], dynamic.parent)
    assert not [place for place in places for content in contents if os.fsencode(place) + b"/" in content]


@pytest.mark.parametrize("kept", [("stride", "names"), ()])
def test_yolov5s_own_onnx_files_are_read(cli, dynamic, val_images, kept):
    model = onnx.load(dynamic / "best.onnx")
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props if entry.key in kept})
    onnx.save(model, "theirs.onnx")
    image, theirs = val_images / "val0000.jpg", ioulab.load("theirs.onnx", imgsz=160)
    assert_same(theirs(image), ioulab.load(dynamic / "best.pt", imgsz=160)(image))
    assert (theirs.names == ioulab.load(dynamic / "best.pt").names) == bool(kept)


def test_a_wrong_decode_is_caught_and_earlier_exports_stay(cli, tiny, monkeypatch):
    assert cli("export", "--weights", tiny, "--include", *FORMATS, *QUICK).code == 0
    before, right = snapshot("."), anchor_export.decode
    monkeypatch.setattr(anchor_export, "decode", lambda _, *arguments: right("v3", *arguments))
    for kind in FORMATS:
        outcome = cli("export", "--weights", tiny, "--include", kind)
        assert (outcome.code, "does not match the checkpoint" in outcome.err) == (1, True)
        assert snapshot(".") == before


def test_a_block_that_traces_wrongly_is_caught(cli):
    Path("sized.py").write_text(
        "import ioulab, torch\n@ioulab.register_block\nclass Sized(torch.nn.Module):\n"
        "    def __init__(self, channels): super().__init__()\n"
        "    def forward(self, x): return x if x.shape[2] == x.shape[3] else -x\n"
    )
    try:
        ioulab.plugins.load_plugins([Path("sized.py")])
        flags = ["export", "--weights", random_checkpoint(tiny_yaml(("Sized", []))), "--include", "onnx"]
        assert "does not match" in cli(*flags, "--dynamic").err
        assert not Path("model.onnx").exists()
        assert cli(*flags).code == 0
    finally:
        forget_plugins()
    assert ioulab.load("model.onnx").names == ("a", "b")


def test_val_and_detect_need_no_flags_and_speed_compares_the_exports(cli, dynamic, tiny_data):
    outcome = cli("val", "--weights", dynamic / "best.pt", "--task", "speed", "--data", tiny_data)
    models = json.loads(Path("runs/val/exp/metrics.json").read_text())["models"]
    assert {Path(model["weights"]).name for model in models} == {path.name for path in dynamic.iterdir()}
    assert [model["AP"] for model in models] == pytest.approx([models[0]["AP"]] * (1 + len(FORMATS)), abs=1e-3)
    assert outcome.code == 0
    assert "validation images of" in cli("detect", "--weights", dynamic / "best.onnx", "--nosave").out


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_export_or_runtime_opens_a_connection_or_needs_torch(tiny, tiny_data, val_images, tmp_path):
    def run(*words):
        (home := tmp_path / "home").mkdir(exist_ok=True)
        # The libraries keep quiet by themselves where they see CI.
        environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT)}
        trace = [
            "strace",
            "-f",
            "--seccomp-bpf",
            "-e",
            "trace=socket",
            "-e",
            "inject=socket:error=ENETDOWN",
            "-o",
            "calls",
        ]
        result = subprocess.run(
            [*trace, sys.executable, *map(str, words)], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "AF_INET" not in Path("calls").read_text()
        assert not [path for path in home.rglob("*") if path.is_file() and "matplotlib" not in path.parts]

    int8 = ["--int8", "--data", tiny_data]
    run("-m", "ioulab", "export", "--weights", tiny, "--include", "onnx", "openvino", *int8)
    code = "import sys; from ioulab.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    for name in ("model.onnx", "model_int8_openvino_model"):
        run("-c", code, "detect", "--weights", name, "--source", val_images)


def test_mistakes_are_refused(refused, own, fixed, monkeypatch, val_images):
    export = ["export", "--weights", own]
    refused([*export, "--include", "engine"], "trtexec")
    refused([*export, "--include", "onxx"], "Did you mean 'onnx'")
    refused([*export, "--include", "openvino", "--int8"], "--data")
    refused([*export, "--include", "torchscript", "--opset", 12], "--include onnx")
    refused([*export, "--nms"], "NMSBoxes")
    refused(["export", "--weights", fixed / "best.onnx"], "is an export")
    detect = ["detect", "--source", val_images, "--weights"]
    refused([*detect, fixed / "best.onnx", "--img", 640], "192 x 160", "--dynamic")
    refused([*detect, fixed / "best.onnx", "--augment"], "--augment")
    refused([*detect, fixed / "best.onnx", "--tile", 128], "--imgsz")
    refused([*detect, fixed / "best_openvino_model/best.bin"], "its folder")
    content = torch.load(own)
    content["tensors"]["rows.0.conv.weight"].fill_(torch.nan)
    torch.save(content, "nan.pt")
    refused(["export", "--weights", "nan.pt", *QUICK], "not finite")
    refused([*detect, "gone.onnx"], "not found")
    for name in ("bad.onnx", "bad.xml", "bad.torchscript"):
        Path(name).write_bytes((fixed / "best.onnx").read_bytes()[:999])
        refused([*detect, name], name if HAS_TORCHSCRIPT or name != "bad.torchscript" else "TorchScript")
    model = onnx.load(fixed / "best.onnx")
    onnx.helper.set_model_props(model, {"names": "__import__('os').getpid()"})
    onnx.save(model, "code.onnx")
    refused([*detect, "code.onnx"], "damaged")
    onnx.helper.set_model_props(model, {"names": "['one']"})
    onnx.save(model, "other.onnx")
    refused([*detect, "other.onnx"], "YOLOv5's form")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused(export, "pip install onnxruntime")


def test_yolov5n_keeps_its_ap_on_coco(cli, shared):
    data, weights = shared / "datasets/coco-val", shutil.copy(shared / "weights/yolov5n.pt", ".")
    paths = ioulab.export(weights, include=["onnx", "openvino"], dynamic=True)
    paths += ioulab.export(weights, include="openvino", dynamic=True, int8=True, data=data, opset=17)
    checkpoint, *scores = (result.metrics.coco["AP"] for result in ioulab.val([weights, *paths], data=data))
    assert (np.abs(np.subtract(scores, checkpoint)) <= (0.002, 0.002, 0.01)).all()
