import json
import os
import pickle
import re
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
import yolov5_miniature as miniature
from conftest import serve
from test_detection import table
from test_metrics import by_pycocotools
from torch import nn

from ioulab.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from ioulab.checkpoints.inert import NotAllowedError, load_inert


@pytest.fixture
def official(shared):
    return shared / "weights/yolov5n.pt"


def test_its_ap_on_coco(cli, shared, official):
    data = shared / "datasets/coco-val"
    assert cli("val", "--weights", official, "--data", data, "--save-json").code == 0
    truth, found, metrics = (
        json.loads(Path(path).read_text())
        for path in (
            data / "annotations/instances_val2017.json",
            "runs/val/exp/predictions.json",
            "runs/val/exp/metrics.json",
        )
    )
    assert metrics["AP"] == pytest.approx(0.318, abs=0.005)
    assert by_pycocotools(truth, found).stats.tolist() == pytest.approx(list(metrics.values())[:12], abs=1e-6)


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


def test_an_official_name_is_downloaded(cli, refused, val_images, monkeypatch, tmp_path_factory):
    official = miniature.save(tmp_path_factory.mktemp("release") / "model.pt", model=miniature.build())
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


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Hardswish, lambda: nn.LeakyReLU(0.1)])
def test_a_checkpoint_predicts_what_its_own_modules_would(tmp_path, activation):
    model = miniature.build(activation)
    network = load_checkpoint(miniature.save(tmp_path / "best.pt", model=model)).network.eval()
    image = torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        (rows,) = network.head.export_output(network(image), (96, 64))
    np.testing.assert_allclose(rows, miniature.predict(model, image), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "names"),
    [(["cat", "dog"], ("cat", "dog")), ({1: "dog", 0: "cat"}, ("cat", "dog")), (None, ("class0", "class1"))],
)
def test_its_names_are_read(tmp_path, stored, names):
    checkpoint = load_checkpoint(miniature.save(tmp_path / "best.pt", model=miniature.build(names=stored)))
    assert (checkpoint.names, checkpoint.image_size) == (names, 640)


def test_an_unfinished_run_gives_its_ema_and_its_image_size(tmp_path):
    ema = miniature.build(seed=1)
    options = {"imgsz": 96, "data": PurePosixPath("a"), "hyp": PureWindowsPath("b"), "save_dir": tmp_path}
    extras = {"opt": options, "best_fitness": np.array([0.5]), "lr": np.float64(1)}
    checkpoint = load_checkpoint(miniature.save(tmp_path / "last.pt", model=miniature.build(), ema=ema, **extras))
    assert checkpoint.image_size == 96
    assert torch.equal(checkpoint.network.layers[1].conv.weight, ema.model[1].conv.weight.float())


@pytest.mark.parametrize(
    ("layer", "part", "replacement", "message"),
    [
        (3, "cv3", miniature.pickled("MyAttention"), "models.common.MyAttention"),
        (5, "m", nn.AvgPool2d(3, 1, 1), "layer 5 (SPPF)"),
        (2, "conv", nn.Conv2d(8, 16, 3, 2, 2, dilation=2, bias=False), "layer 2 (Conv)"),
        (2, "conv", nn.Conv2d(8, 16, 3, 2, 1, bias=True), "layer 2 (Conv)"),
        (4, "act", nn.ReLU(), "layer 4 (Conv)"),
        (4, "dropout", nn.Dropout(), "layer 4 (Conv)"),
        (3, "m.0.add", False, "layer 3 (C3)"),
    ],
)
def test_an_edited_architecture_is_refused_and_never_misread(refused, layer, part, replacement, message):
    model = miniature.build()
    owner, _, name = part.rpartition(".")
    setattr(model.model[layer].get_submodule(owner), name, replacement)
    refused(["val", "--weights", miniature.save("edited.pt", model=model)], "edited.pt", message)


def test_the_allow_list_is_the_callers(tmp_path):
    path = miniature.save(tmp_path / "other.pt", block=miniature.pickled("Gate", weight=nn.Parameter(torch.ones(2))))
    with pytest.raises(NotAllowedError) as refusal:
        load_inert(path, re.compile(r"models\.common\.Conv"))
    assert refusal.value.names == ["models.common.Gate"]
    block = load_inert(path, re.compile(r"models\.common\.Gate"))["block"]
    assert not isinstance(block, nn.Module)
    assert block.state["_parameters"]["weight"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ioulab_format": 99}, "later release"),
        ({"decode": "v99"}, "future.pt has a head called 'v99', which this release does not know. Upgrade IoULab."),
    ],
)
def test_a_later_releases_checkpoint_asks_for_an_upgrade(refused, changes, message):
    checkpoint = load_checkpoint(miniature.save(Path("yolov5.pt"), model=miniature.build()))
    save_checkpoint(Path("ours.pt"), checkpoint, {})
    torch.save(torch.load("ours.pt", weights_only=True) | changes, "future.pt")
    refused(["val", "--weights", "future.pt"], "future.pt", message)
