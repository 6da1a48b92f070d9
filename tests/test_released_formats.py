"""What a release stored must open in every later one. Each release is run from the repository's history."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, snapshot, table

import ioulab

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
CHECKPOINT_FORMAT_1 = "1e8a2d1"
STUDY_AND_EXPORT_FORMAT_1 = "b93c10f"
STUDY_FORMAT_2_AND_ANCHOR_FREE = "c7b2610"
# Small enough to train and export in a moment. The depthwise layer trains otherwise since 0.3.0, when it is pretrained.
MODEL = """
anchors: [[8, 8, 16, 16], [24, 24, 40, 40]]
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, DWConv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]]]
head: [[[2, 3], 1, Detect, [nc, anchors]]]
"""
RUNS = """
import json, sys, ioulab
settings = dict(data=sys.argv[1], imgsz=64, epochs=2, noplots=True, device="cpu")
settings["hyp"] = {"box_loss": "wiou3", "ema_decay": 0.9}
whole = ioulab.train(name="whole", cfg="model.yaml", **settings)
detector = ioulab.load(whole.best, conf=0.001, max_det=5)
json.dump(detector(sys.argv[2]).boxes.tolist(), open("boxes.json", "w"))
ioulab.train(name="tuned", weights=whole.best, **settings)
ioulab.train(name="cut", weights=whole.best, on_epoch=lambda row: sys.exit(), **settings)
"""
STUDIES_AND_EXPORTS = """
import json, sys, torch, ioulab
from ioulab.cli.main import main
settings = dict(data=sys.argv[1], imgsz=64, epochs=1, noplots=True, device="cpu")
best = ioulab.train(cfg="model.yaml", **settings).best
settings |= dict(box_loss=["ciou", "eiou"], seeds=2, jobs=1)
ioulab.compare(name="scratch", cfg="model.yaml", tune_gain=True, **settings)
ioulab.compare(name="tuned", weights=best, **settings)
formats = ["onnx", "openvino", *(["torchscript"] if hasattr(torch.jit, "trace") else [])]
ioulab.export(best, include=formats, dynamic=True)
flags = ["--data", sys.argv[1], "--cfg", "model.yaml", "--img", "64", "--epochs", "1", "--device", "cpu", "--noplots"]
sys.exit(main(["train", *flags, "--evolve", "2", "--jobs", "1"]))
"""
ANCHOR_FREE = """
import json, sys, ioulab
settings = dict(data=sys.argv[1], cfg="model.yaml", imgsz=64, noplots=True, device="cpu")
best = ioulab.train(hyp={"loss": "v8"}, epochs=1, **settings).best
detectors = {path.name: ioulab.load(path, conf=0.001, max_det=5) for path in (best, *ioulab.export(best, opset=17))}
json.dump({name: find(sys.argv[2]).boxes.tolist() for name, find in detectors.items()}, open("boxes.json", "w"))
ioulab.compare(loss="v8", box_loss=["ciou", "eiou"], seeds=2, jobs=1, epochs=1, tune_gain=True, **settings)
ioulab.train(name="cut", hyp={"loss": "v8"}, epochs=2, on_epoch=lambda row: sys.exit(), **settings)
"""


def stored_by(commit, script, folder, tiny_data):
    """Runs the script with that commit's IoULab, and returns the folder that it wrote to."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    (folder / "model.yaml").write_text(MODEL)
    image = tiny_data.parent / "images/val/val0000.jpg"
    done = subprocess.run([sys.executable, "-c", script, tiny_data, image], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def release_0_2(tmp_path_factory, tiny_data):
    return stored_by(STUDY_AND_EXPORT_FORMAT_1, STUDIES_AND_EXPORTS, tmp_path_factory.mktemp("release"), tiny_data)


@pytest.fixture
def old_runs(cli, release_0_2):
    """A copy of what release 0.2.0 stored, in the working folder."""
    shutil.copy(release_0_2 / "model.yaml", ".")
    return Path(shutil.copytree(release_0_2 / "runs", "runs"))


def test_runs_of_format_1_open_predict_and_resume(cli, tiny_data, val_images):
    old = stored_by(CHECKPOINT_FORMAT_1, RUNS, Path("old"), tiny_data)
    runs = old / "runs/train"
    found = ioulab.load(runs / "whole/weights/best.pt", conf=0.001, max_det=5)(val_images / "val0000.jpg")
    assert len(found) == 5
    assert found.boxes.tolist() == [
        pytest.approx(box, abs=0.01) for box in json.loads((old / "boxes.json").read_text())
    ]
    assert ioulab.val(runs / "whole/weights/best.pt").loss == "v5 wiou3"
    assert cli("train", "--resume", runs / "cut").code == 0
    resumed, unbroken = (table(runs / name / "results.csv") for name in ("cut", "tuned"))
    assert len(resumed) == 2
    assert float(resumed[1]["train/box_loss"]) == pytest.approx(float(unbroken[1]["train/box_loss"]), rel=0.1)


@pytest.mark.parametrize("name", ["scratch", "tuned"])
def test_a_study_of_format_1_is_reported_again_and_extended(cli, old_runs, name):
    study = old_runs / "compare" / name
    runs = [{"views_AP": "", "P": "", "R": ""} | run for run in table(study / "runs.csv")]
    means = [(row["arm"], row["AP"], row["AP_sd"], row["AP_diff"]) for row in table(study / "summary.csv")]
    (study / "summary.csv").unlink()
    for _ in range(2):  # the second time, the record is of today's format
        outcome = cli("compare", "--resume", study, "--jobs", 1, "--noplots")
        assert (outcome.code, "to train" in outcome.out) == (0, False), outcome
        assert table(study / "runs.csv") == runs
        assert [(row["arm"], row["AP"], row["AP_sd"], row["AP_diff"]) for row in table(study / "summary.csv")] == means
    outcome = cli("compare", "--resume", study, "--jobs", 1, "--seeds", 3, "--noplots", "--reuse")
    assert "4 of 6 runs are done already" in outcome.out
    assert "4 of the 6 runs were reused" in (study / "table.md").read_text(encoding="utf-8")
    assert [look["seeds"] for look in json.loads((study / "study.json").read_text())["looks"]] == [2, 3]
    assert len(table(study / "runs.csv")) == 6
    assert sorted(path.name for path in study.parent.iterdir()) == ["scratch", "tuned"]


def test_anchor_free_models_and_a_study_of_format_2_open(cli, tiny_data, val_images):
    stored_by(STUDY_FORMAT_2_AND_ANCHOR_FREE, ANCHOR_FREE, Path("old"), tiny_data)
    boxes = json.loads(Path("old/boxes.json").read_text())
    for name in ("best.pt", "best.onnx"):
        detector = ioulab.load(Path("old/runs/train/exp/weights", name), conf=0.001, max_det=5)
        assert detector(val_images / "val0000.jpg").boxes == pytest.approx(np.array(boxes[name]), abs=0.05)
    assert cli("train", "--resume", "old/runs/train/cut").code == 0
    assert len(table("old/runs/train/cut/results.csv")) == 2

    study = Path("old/runs/compare/exp")
    before = table(study / "summary.csv")
    outcome = cli("compare", "--resume", study, "--jobs", 1)
    assert (outcome.code, "to train" in outcome.out) == (0, False), outcome
    for old_row, row in zip(before, table(study / "summary.csv"), strict=True):
        assert all(row[key] == value for key, value in old_row.items() if key != "warnings")
        assert (row["P"], int(row["params"]) > 0) == ("", True)


def test_a_search_of_format_1_goes_on(cli, old_runs):
    before = table(old_runs / "evolve/exp/evolve.csv")
    assert "1 trial to run" in cli("train", "--evolve", 3, "--resume", "--jobs", 1, "--noplots").out
    assert table(old_runs / "evolve/exp/evolve.csv")[:2] == before


def test_exports_of_format_1_give_their_checkpoints_boxes(old_runs, val_images):
    weights = old_runs / "train/exp/weights"
    image = val_images / "val0000.jpg"
    expected = ioulab.load(weights / "best.pt", conf=0.001, max_det=5)(image)
    exports = [path for path in weights.iterdir() if path.suffix != ".pt"]
    assert (len(expected), len(exports) >= 2) == (5, True)
    before = snapshot(weights)
    for export in exports:
        found = ioulab.load(export, conf=0.001, max_det=5)(image)
        assert found.boxes == pytest.approx(expected.boxes, abs=0.05)
        assert found.class_names == expected.class_names
    assert snapshot(weights) == before
