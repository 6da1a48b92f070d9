import json
import os
import pickle
import zipfile
from pathlib import Path, PosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from conftest import serve, tensors_of
from test_detection import table
from test_metrics import by_pycocotools

from ioulab.checkpoints.yolov5 import load_inert


@pytest.fixture
def official(shared):
    return shared / "weights/yolov5n.pt"


def test_its_ap_on_coco(cli, shared, official):
    data = shared / "datasets/coco-val"
    assert cli("val", "--weights", official, "--data", data, "--save-json").code == 0
    truth, found, figures = (
        json.loads(Path(path).read_text())
        for path in (
            data / "annotations/instances_val2017.json",
            "runs/val/exp/predictions.json",
            "runs/val/exp/metrics.json",
        )
    )
    assert figures["AP"] == pytest.approx(0.318, abs=0.005)
    assert by_pycocotools(truth, found).stats.tolist() == pytest.approx(list(figures.values())[:12], abs=1e-6)


def test_its_detections(cli, shared, official):
    cli("detect", "--weights", official, "--source", shared / "datasets/coco-val/val2017", "--save-csv", "--nosave")
    reference = json.loads((shared / "reference/yolov5n-detections.json").read_text())
    theirs = [(image, row[5], *row[:5]) for image, rows in reference.items() for row in rows]
    keys = ("x1", "y1", "x2", "y2", "Confidence")
    ours = [(row["Image Name"], row["Prediction"], *(float(row[key]) for key in keys)) for row in table()]
    for rows, others in ((theirs, ours), (ours, theirs)):
        for row in (row for row in rows if row[-1] > 0.26):
            gaps = np.abs(np.subtract([other[2:] for other in others if other[:2] == row[:2]], row[2:]))
            assert (gaps <= (1, 1, 1, 1, 0.01)).all(axis=1).any(), row


def test_fine_tuning_reports_what_was_loaded(cli, quick, official):
    out = cli(*quick, "--weights", official, "--cfg", "yolov5n-cbam.yaml", "--hyp", "hyp.v3.yaml").out
    for line in ("342 of the 348 tensors", "Not loaded: layer 10 (CBAM)", "0 of 3 classes", "decode as v3"):
        assert line in out


def test_an_official_name_is_downloaded(cli, refused, official, val_images, monkeypatch):
    command = ["detect", "--source", val_images, "--nosave", "--weights"]
    with serve({"yolov5n.pt": official.read_bytes(), "yolov5s.pt": b"cut"}, cut_short={"yolov5s.pt"}) as address:
        monkeypatch.setenv("IOULAB_MIRROR", address)
        refused([*command, "yolov5s.pt"], "closed early")
        refused([*command, "yolov5m.pt"], "404")
        assert not list(Path().iterdir())
        assert "licence" in cli(*command, "yolov5n.pt").out
    assert Path("yolov5n.pt").read_bytes() == official.read_bytes()
    assert cli(*command, "yolov5n.pt").code == 0


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_a_checkpoint_runs(refused):
    torch.save({"model": Payload()}, "zipped.pt")
    refused(["val", "--weights", "zipped.pt"], "mkdir", "allow-list")
    Path("bare.pt").write_bytes(pickle.dumps(Payload()))
    refused(["val", "--weights", "bare.pt"], "bare.pt")
    assert not Path("ran").exists()


def rewritten(source, old, new):
    with zipfile.ZipFile(source) as original, zipfile.ZipFile("edited.pt", "w") as edited:
        for name in original.namelist():
            edited.writestr(
                name, original.read(name).replace(old, new) if name.endswith("data.pkl") else original.read(name)
            )
    return "edited.pt"


def test_an_edited_architecture_is_refused_and_never_misread(refused, official):
    refused(
        ["val", "--weights", rewritten(official, b"\nBottleneck\n", b"\nMyAttention\n")], "models.common.MyAttention"
    )
    refused(
        ["val", "--weights", rewritten(official, b"pooling\nMaxPool2d\n", b"pooling\nAvgPool2d\n")], "layer 9 (SPPF)"
    )


def test_what_users_own_checkpoints_add_is_read_as_inert(tmp_path):
    extras = {
        "opt": {"data": PosixPath("a"), "hyp": PureWindowsPath("b")},
        "fitness": np.array([0.5]),
        "lr": np.float64(1),
    }
    torch.save(extras | {"tensor": torch.ones(2)}, tmp_path / "own.pt")
    assert load_inert(tmp_path / "own.pt")["tensor"].tolist() == [1, 1]


def test_our_checkpoints_are_plain(demo_weights, refused):
    assert len(tensors_of(demo_weights)) > 300
    torch.save(torch.load(demo_weights, weights_only=True) | {"ioulab_format": 99}, "future.pt")
    refused(["val", "--weights", "future.pt"], "later release")
