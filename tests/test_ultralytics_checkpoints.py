from pathlib import Path

import numpy as np
import pytest
import torch
import ultralytics_miniature as miniature
from conftest import serve
from torch import nn

from ioulab.checkpoints.checkpoint import load_checkpoint, save_checkpoint
from ioulab.checkpoints.official import release_of

FORMS = {
    "YOLO11": {},
    "dense towers beside a C3k2": {"separable": False},
    "a class tower of another width": {"class_width": 24},
    "an SPPF that lost its activation": {"sppf_act": nn.Identity, "n": 3, "add": False},
    "an SPPF with a residual and an activation": {"add": True},
    "YOLO26": {"bins": 1, "two_heads": True, "sppf_act": nn.Identity, "n": 3, "add": True},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_checkpoint_predicts_what_its_own_modules_would_also_once_saved_as_ours(tmp_path, form):
    model = miniature.build(**FORMS[form])
    save_checkpoint(tmp_path / "ours.pt", load_checkpoint(miniature.save(tmp_path / "best.pt", model=model)), {})
    network = load_checkpoint(tmp_path / "ours.pt").network
    image = torch.rand(1, 3, 48, 64)
    for prefix in ("", "one2one_") if form == "YOLO26" else ("",):
        fused = network.fused(nms_free=bool(prefix))
        output = fused.head.read(fused(image), (64, 48))
        (rows,) = torch.cat((output.all_boxes(), output.all_scores()), 2)
        np.testing.assert_allclose(rows, miniature.predict(model, image, prefix), rtol=1e-4, atol=1e-4)


def test_an_unfinished_run_gives_its_ema_its_names_and_its_image_size(tmp_path):
    ema = miniature.build()
    assigner = miniature.pickled("TaskAlignedAssigner", "ultralytics.utils.tal")
    ema.criterion = miniature.pickled("MyOwnLoss", "ultralytics.utils.loss", assigner=assigner)
    path = miniature.save(tmp_path / "last.pt", model=None, ema=ema, train_args={"imgsz": [64, 96]})
    checkpoint = load_checkpoint(path)
    assert (checkpoint.names, checkpoint.image_size) == (("cat", "dog"), 96)


@pytest.mark.parametrize(
    ("layer", "part", "replacement", "message"),
    [
        (1, "cv2", miniature.pickled("A2C2f"), "ultralytics.nn.modules.block.A2C2f"),
        (1, "m.1.add", False, "layer 1 (C2f)"),
        (6, "m.0.add", False, "layer 6 (C2PSA)"),
        (6, "m.0.attn.num_heads", 4, "layer 6 (C2PSA)"),
        (6, "m.0.ffn.1.act", nn.SiLU(), "layer 6 (C2PSA)"),
        (8, "cv2.1.0.act", nn.ReLU(), "layer 8 (Detect)"),
        (8, "gate", nn.Sigmoid(), "layer 8 (Detect)"),
        (8, "cv3", None, "does not fit"),
    ],
)
def test_an_edited_architecture_is_refused_and_never_misread(refused, layer, part, replacement, message):
    model = miniature.build()
    owner, _, name = part.rpartition(".")
    setattr(model.model[layer].get_submodule(owner), name, replacement)
    refused(["val", "--weights", miniature.save("edited.pt", model=model)], "edited.pt", message)


@pytest.mark.parametrize(
    ("name", "word"), [("SegmentationModel", "segmentation"), ("PoseModel", "pose"), ("OBBModel", "oriented")]
)
def test_other_tasks_are_refused_by_name(refused, name, word):
    path = miniature.save("other.pt", model=miniature.pickled(name, "ultralytics.nn.tasks"))
    refused(["train", "--weights", path], "other.pt is a", word)


def test_an_official_name_is_downloaded_and_fine_tuned_under_v8(cli, quick, monkeypatch, tmp_path_factory):
    official = miniature.save(tmp_path_factory.mktemp("release") / "model.pt", model=miniature.build())
    with serve({"yolo11n.pt": official.read_bytes()}) as address:
        monkeypatch.setenv("IOULAB_MIRROR", address)
        out = cli(*quick, "--weights", "yolo11n.pt", "--hyp", "hyp.eiou.yaml").out
    for line in ("Ultralytics' yolo11n.pt", "licence", "Loss: v8, box_loss eiou", "strides 8, 16, with 0 of 3"):
        assert line in out
    assert load_checkpoint(Path("runs/train/exp/weights/best.pt")).loss == "v8 eiou"
    assert all(map(release_of, ("yolov8x.pt", "yolo26s.pt", "yolov5nu.pt", "yolov5m6u.pt")))
    assert not any(map(release_of, ("yolo11n-seg.pt", "yolo12n.pt", "my-yolo11n.pt")))
