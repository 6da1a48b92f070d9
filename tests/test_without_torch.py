"""What must work where torch is not installed. Each command runs in a process that cannot import it."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import av
import cv2
import numpy as np
import onnx
import onnx.parser
import pytest

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.cli.commands import COMMANDS
from ioulab.imaging.images import write_image
from ioulab.utils.head_spec import HeadSpec

pytestmark = pytest.mark.slow  # each test starts Python anew
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from ioulab.cli.main import main; sys.exit(main())"
SIDE, CELL = 64, 32
CORNERS = [(0, 0), (32, 0), (0, 32), (32, 32)]
# It has a box on each of four cells, whose objectness is that cell's brightness.
DETECTOR = """
<ir_version: 8, opset_import: ["" : 17]>
bright_cells (float[1, 3, 64, 64] images) => (float[1, 4, 6] output0)
<float[1, 4, 4] boxes = {16, 16, 32, 32, 48, 16, 32, 32, 16, 48, 32, 32, 48, 48, 32, 32},
 float[1, 4, 1] classes = {1, 1, 1, 1}, int64[3] shape = {1, 4, 1}>
{
    grey = ReduceMean <axes = [1]> (images)
    cells = AveragePool <kernel_shape = [32, 32], strides = [32, 32]> (grey)
    objectness = Reshape (cells, shape)
    output0 = Concat <axis = 2> (boxes, objectness, classes)
}
"""


def lit(corner):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    x, y = corner
    pixels[y : y + CELL, x : x + CELL] = 255
    return pixels


def found_corners():
    rows = csv.DictReader(Path("runs/detect/exp/predictions.csv").read_text().splitlines())
    return [(float(row["x1"]), float(row["y1"])) for row in rows]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command that must succeed with nothing on stderr, in an empty folder, and gives its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


@pytest.fixture
def weights(tmp_path):
    spec = HeadSpec((CELL,), (((CELL, CELL),),), "v5")
    meta = ExportMeta(
        ("lamp",), SIDE, "v5 ciou", None, stride=CELL, frame=(SIDE, SIDE), is_fixed=True, batch_size=1, head_spec=spec
    )
    model = onnx.parser.parse_model(DETECTOR)
    onnx.helper.set_model_props(model, meta.metadata())
    onnx.save(model, tmp_path / "lamps.onnx")
    return tmp_path / "lamps.onnx"


@pytest.fixture
def lamps(tmp_path):
    """A dataset with an image for each cell."""
    for kind in ("images", "labels"):
        (tmp_path / kind).mkdir()
    for number, (x, y) in enumerate(CORNERS):
        write_image(tmp_path / f"images/{number}.png", lit((x, y)))
        (tmp_path / f"labels/{number}.txt").write_text(f"0 {x / SIDE + 0.25} {y / SIDE + 0.25} 0.5 0.5\n")
    (tmp_path / "lamps.yaml").write_text("val: images\nnames: [lamp]\n")
    return tmp_path / "lamps.yaml"


@pytest.mark.parametrize("command", COMMANDS)
def test_help(run, command):
    assert COMMANDS[command].summary in " ".join(run(command, "--help").split())


def test_a_converted_dataset_passes_the_check(run, tiny_data):
    run("convert", tiny_data, "--to", "coco", "--out", "coco")
    assert sum(len(json.loads(path.read_text())["images"]) for path in Path("coco").rglob("*.json")) == 20
    assert "triangle" in run("check", "coco")


def test_detect_with_onnx(run, weights, lamps):
    run("detect", "--weights", weights, "--source", "images", "--save-csv")
    assert found_corners() == CORNERS


def test_val_with_onnx(run, weights, lamps):
    run("val", "--weights", weights, "--data", lamps)
    assert json.loads(Path("runs/val/exp/metrics.json").read_text())["AP"] == pytest.approx(1)


def test_the_report_of_a_perfect_export_finds_nothing_and_says_what_it_lacks(run, weights, lamps):
    printed = run("val", "--weights", weights, "--data", lamps, "--report")
    assert "No one cause stands out" in Path("runs/val/exp/report.html").read_text(encoding="utf-8")
    assert "\n1. " not in printed
    assert "other image sizes, as this export takes only one size" in printed
    assert "as an export does not tell how it was trained" in printed


def test_the_label_audit_with_onnx(run, weights, lamps):
    Path("labels/3.txt").write_text("")
    run("check", lamps, "--weights", weights)
    (row,) = csv.DictReader(Path("runs/check/exp/suspects.csv").read_text().splitlines())
    assert (Path(row["label_file"]).name, row["kind"], row["model_x1"]) == ("3.txt", "missing", "32.0")


@pytest.mark.parametrize("title", [b"tea", b"t\xe9a"], ids=["plain", "a tag that is not UTF-8"])
def test_detect_reads_and_writes_a_video(run, weights, title):
    with av.open("clip.mp4", "w") as container:
        container.metadata["title"] = "TITLE-tea"
        stream = container.add_stream("mpeg4", 10, width=SIDE, height=SIDE)
        for corner in CORNERS:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(lit(corner), "rgb24")))
        container.mux(stream.encode())
    clip = Path("clip.mp4")
    clip.write_bytes(clip.read_bytes().replace(b"TITLE-tea", b"TITLE-" + title))

    run("detect", "--weights", weights, "--source", clip, "--save-csv")
    assert found_corners() == CORNERS
    written = cv2.VideoCapture("runs/detect/exp/clip.mp4")
    assert written.get(cv2.CAP_PROP_FPS) == 10
    assert [written.read()[0] for _ in range(5)] == [True, True, True, True, False]
