"""The anchor-free family from end to end, on networks of a few layers."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import yaml
from conftest import run_main, table, tensors_of
from test_export import FORMATS, QUICK, SHAPES, assert_same
from tiny_networks import YOLO26, random_checkpoint, tiny_anchor_free_yaml

import ioulab
from ioulab.config.hyp import read_hyp
from ioulab.config.options.training import CompareOptions, TrainOptions
from ioulab.models.heads import anchor_free_export
from ioulab.models.heads.anchor_free import AnchorFreeHead
from ioulab.study.arm_reader import read_arms
from ioulab.training.job import open_run
from ioulab.utils.boxes import pairwise_iou
from ioulab.utils.head_spec import HeadSpec

pytestmark = pytest.mark.slow
LAST = Path("runs/train/exp/weights/last.pt")


@pytest.fixture(scope="module")
def trained(tiny_data, tmp_path_factory):
    """A checkpoint with two heads, which has begun to find the shapes."""
    folder = tmp_path_factory.mktemp("anchor_free")
    cfg = tiny_anchor_free_yaml(folder=folder, **YOLO26)
    flags = ["--img", 64, "--epochs", 20, "--batch", 4, "--val-period", 10, "--noplots", "--device", "cpu"]
    assert run_main("train", "--data", tiny_data, "--cfg", cfg, "--project", folder, *flags) == 0
    return folder / "exp/weights/last.pt"


def opened(tiny_data, **options):
    return open_run(TrainOptions(data=tiny_data, imgsz=64, device="cpu", **options))


def test_it_learns_and_val_agrees_with_training(cli, trained):
    first, *_, last = (
        {key.strip(): value for key, value in row.items()} for row in table(trained.parents[1] / "results.csv")
    )
    terms = [column for column in last if column.startswith("train/")]
    assert terms == ["train/box_loss", "train/cls_loss", "train/dfl_loss"]
    assert all(float(last[term]) < float(first[term]) for term in terms)
    assert float(last["metrics/mAP_0.5"]) > 0.02
    assert ioulab.val(trained).metrics.coco["AP"] == pytest.approx(float(last["metrics/mAP_0.5:0.95"]), abs=1e-4)


def test_the_family_and_the_head_go_together(cli, tiny_data, trained):
    anchor_free = Path(tiny_anchor_free_yaml())
    with_anchors = Path("yolov5n.yaml")
    for options, family in (
        ({"cfg": anchor_free, "hyp": Path("hyp.eiou.yaml")}, "v8"),
        ({"cfg": anchor_free, "hyp": {"dfl": 1}}, "v8"),
        ({"weights": trained}, "v8"),
        ({"weights": trained, "hyp": {"loss": "v5"}}, "v5"),
        ({"cfg": anchor_free, "hyp": Path("hyp.v4.yaml")}, "v4"),
        ({"cfg": with_anchors, "hyp": Path("hyp.v8.yaml")}, "v8"),
    ):
        run = opened(tiny_data, **options)
        assert run.spec.hyp.loss.loss == family
        assert isinstance(run.trainer.network.head, AnchorFreeHead) == (family == "v8")
    # Weights choose by the head that they have, and not by the yaml that they were built from.
    assert opened(tiny_data, weights=random_checkpoint(anchor_free, decode="v5")).spec.hyp.loss.loss == "v5"
    assert opened(tiny_data, weights=random_checkpoint(with_anchors, decode="v8")).spec.hyp.loss.loss == "v8"


@pytest.mark.parametrize("line", ["anchors: 2", "obj: 2.0", "anchor_t: 3", "label_smoothing: 0.1"])
def test_the_anchor_heads_keys_are_refused(refused, quick, line):
    Path("hyp.yaml").write_text(line)
    refused([*quick, "--cfg", "yolo11n.yaml", "--hyp", "hyp.yaml"], line.partition(":")[0], "this is loss v8")


def test_the_keys_of_v8_are_refused_for_a_model_with_anchors(refused, quick):
    Path("hyp.yaml").write_text("assign_topk: 5")
    refused([*quick, "--hyp", "hyp.yaml"], "assign_topk", "this is loss v5")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("box: 0.05", ("box", "suits loss v5", "7.5")),
        ("iou_t: 0.2\nobj: 1.0\nbox: 0.05", ("box", "suits loss v5")),
        ("box: much", ("box", "much")),
        ("box: 7.5\ncls_pw: 0.0", ("cls_pw", "Ultralytics' 0 is 1")),
    ],
)
def test_values_that_mean_something_else_in_the_peers_hyp_files_are_refused(refused, quick, text, words):
    Path("hyp.yaml").write_text(text)
    refused([*quick, "--cfg", "yolo11n.yaml", "--hyp", "hyp.yaml"], "hyp.yaml", *words)


@pytest.mark.parametrize("written", [{"box": 0}, {"box": 5}, {"loss": "v8", "box": 0.05}])
def test_a_box_gain_that_is_meant_is_kept(written):
    assert read_hyp(written, {}, lambda: "v8").loss.box == written["box"]


def test_every_arm_keeps_the_constants_of_the_assignment(cli):
    Path("hyp.yaml").write_text("assign_overlap: nwd\nnwd_pixels: 30")
    options = CompareOptions(cfg=Path("yolo11n.yaml"), hyp=(Path("hyp.yaml"),), box_loss=("ciou", "nwd"))
    assert [arm.hyp.loss.nwd_pixels for arm in read_arms(options)] == [30, 30]


def test_the_log_names_the_scale_and_the_keys_that_a_head_with_anchors_does_not_read(cli, quick):
    cfg = tiny_anchor_free_yaml(scales={"s": [1, 1, 64], "m": [1, 2, 64]}, **YOLO26)
    Path("hyp.yaml").write_text("loss: v5")
    out = cli(*quick, "--cfg", cfg, "--hyp", "hyp.yaml").out
    assert "anchor_free.yaml at scale s" in out
    assert "Without effect, as the head of loss v5 has anchors: reg_max, end2end" in out


def test_fine_tuning_on_tiles_resumes_to_the_same_weights(cli, tiny_data):
    def stop(_row):
        raise InterruptedError

    weights = random_checkpoint(tiny_anchor_free_yaml())  # with anchors, so that the whole head is new
    Path("hyp.yaml").write_text("loss: v8\nbox_loss: wiou3\nema_decay: 0.9")
    settings = {"data": tiny_data, "weights": weights, "cfg": tiny_anchor_free_yaml(**YOLO26), "hyp": "hyp.yaml"}
    settings |= {"tile": 128, "imgsz": 64, "device": "cpu", "epochs": 2, "noplots": True}
    with pytest.raises(InterruptedError):
        ioulab.train(on_epoch=stop, **settings)
    assert "1 of 2 epochs are done" in cli("train", "--resume", LAST, "--hyp", "hyp.yaml").out
    assert tensors_of(LAST) == tensors_of(ioulab.train(name="whole", **settings).last)


def peak_rates(run, module):
    """Return each optimizer's learning rates for the kernels within that module."""
    kernels = {parameter for parameter in module.parameters() if parameter.ndim == 4}
    return {
        (type(optimizer).__name__, group["peak_lr"])
        for optimizer in run.trainer.optimizer.optimizers
        for group in optimizer.param_groups
        if kernels & set(group["params"])
    }


def test_new_towers_learn_fast_and_trained_ones_slowly(cli, tiny_data, trained):
    hyp = {"loss": "v8", "lr0": 0.001, "new_rows_lr0": 0.03, "adamw_lr0": 0.005}
    run = opened(tiny_data, weights=trained, hyp=hyp)
    towers = run.trainer.network.head.levels[0].towers
    assert peak_rates(run, towers.cls[:-1]) == {("Muon", 0.001), ("AdamW", 0.0001)}  # the second is depthwise
    assert peak_rates(run, towers.cls[-1]) == {("AdamW", 0.005)}
    run = opened(tiny_data, weights=random_checkpoint(tiny_anchor_free_yaml()), hyp=hyp)
    assert peak_rates(run, run.trainer.network.head.levels[0].towers.cls[:-1]) == {("Muon", 0.03), ("AdamW", 0.005)}
    assert peak_rates(run, run.trainer.network.layers[0]) == {("Muon", 0.001)}


def test_other_classes_keep_the_boxes_the_shared_channels_and_the_classes_of_the_same_name():
    source = AnchorFreeHead((8, 16), 12, HeadSpec((8, 16), (), "v8"))
    target = AnchorFreeHead((8, 8, 16), 2, HeadSpec((4, 8, 16), (), "v8"), has_one_to_one=True)
    new_class = target.levels[2].towers.cls[-1].weight[0].clone()
    assert target.load_from(source, {1: 11}) == [8, 16]
    trained = source.levels[1].towers
    for towers in target.levels[2].all_towers():
        assert all(map(torch.equal, towers.box.parameters(), trained.box.parameters()))
        assert torch.equal(towers.cls[1].conv.weight, trained.cls[1].conv.weight[:8, :8])
        assert torch.equal(towers.cls[-1].weight, torch.stack((new_class, trained.cls[-1].weight[11, :8])))
    assert AnchorFreeHead((8, 16), 12, source.spec, bins=1).load_from(source, {}) == []


def has_overlaps(result):
    same_class = result.classes[:, None] == result.classes
    return bool(np.triu(same_class * pairwise_iou(result.boxes, result.boxes) > 0.5, k=1).any())


def test_nms_none_runs_the_second_head_and_suppresses_only_between_tiles(cli, trained, val_images):
    image = val_images / "val0000.jpg"
    without = ioulab.load(trained, conf=0.001, nms="none")(image)
    assert has_overlaps(without)
    assert without.scores[0] != ioulab.load(trained, conf=0.001)(image).scores[0]
    assert not has_overlaps(ioulab.load(trained, conf=0.01, nms="none", tile=96, imgsz=64)(image))
    assert len(ioulab.load(trained, conf=0.01, augment=True)(image)) > len(ioulab.load(trained, conf=0.01)(image))


def test_nms_none_is_refused_where_it_would_give_duplicates(refused, trained, val_images):
    detect = ["detect", "--source", val_images, "--nms", "none", "--weights"]
    one_head = random_checkpoint(tiny_anchor_free_yaml(), decode="v8")
    refused([*detect, one_head], "no one-to-one head")
    refused(["export", "--weights", one_head, "--nms", "none"], "no one-to-one head")
    refused([*detect, ioulab.export(one_head, opset=17)[0]], "need NMS")
    refused([*detect, trained, "--augment"], "merge")
    refused([*detect, trained, "--iou", 0.5], "no threshold")


def test_a_study_compares_the_families_on_one_backbone(cli, quick):
    Path("v5.yaml").write_text("loss: v5")
    arms = ["--hyp", "hyp.ciou.yaml", "v5.yaml", "--seeds", 2, "--jobs", 1]
    outcome = cli("compare", *quick[1:], "--cfg", tiny_anchor_free_yaml(), *arms)
    assert outcome.code == 0, outcome.err
    families = [yaml.safe_load(path.read_text())["loss"] for path in Path("runs/compare").rglob("hyp.yaml")]
    assert sorted(families) == ["v5", "v5", "v8", "v8"]


def output_shape(path):
    return [
        length.dim_param or length.dim_value for length in onnx.load(path).graph.output[0].type.tensor_type.shape.dim
    ]


@pytest.mark.parametrize(
    ("keys", "options", "shape"),
    [
        ({}, {"dynamic": True}, ["batch", 7, "anchors"]),
        ({}, {"opset": 12, "imgsz": (64, 96), "batch_size": 2}, [2, 7, 8 * 12 + 4 * 6]),
        (YOLO26, {"dynamic": True, "nms": "none", "opset": 17}, ["batch", 300, 6]),
    ],
)
def test_exports_have_ultralytics_layout_and_detect_the_same(cli, val_images, keys, options, shape):
    weights = random_checkpoint(tiny_anchor_free_yaml(**keys), SHAPES, "v8")
    paths = ioulab.export(weights, include=FORMATS, **options)
    assert output_shape(paths[0]) == shape
    metadata = {entry.key: entry.value for entry in onnx.load(paths[0]).metadata_props}
    assert (metadata["task"], metadata["end2end"]) == ("detect", str("nms" in options))
    if options.get("dynamic"):
        image = val_images / "val0000.jpg"
        expected = ioulab.load(weights, conf=1e-4, max_det=20, nms=options.get("nms"))(image)
        for path in paths:
            assert_same(ioulab.load(path, conf=1e-4, max_det=20)(image), expected)


@pytest.mark.parametrize("flags", [(), ("--nms", "none")])
def test_the_check_catches_a_wrong_decode(refused, monkeypatch, flags):
    points = anchor_free_export._points
    monkeypatch.setattr(anchor_free_export, "_points", lambda *arguments: points(*arguments) + 0.5)
    weights = random_checkpoint(tiny_anchor_free_yaml(**YOLO26), SHAPES, "v8")
    refused(["export", "--weights", weights, *QUICK, *flags], "does not match")


def test_int8_passes_its_check_and_leaves_the_decode_in_float(cli, trained, tiny_data):
    pytest.importorskip("nncf")
    from ioulab.inference.backends import runtimes

    Path("model.pt").write_bytes(trained.read_bytes())
    (folder,) = ioulab.export("model.pt", include="openvino", int8=True, data=tiny_data, opset=17)
    model = runtimes.openvino().Core().read_model(folder / "model.xml")
    quantised = [node.input_value(0).node for node in model.get_ops() if node.get_type_name() == "FakeQuantize"]
    assert len(quantised) > 20
    assert not any(node.outputs()[0].names & {"box_logits0", "class_logits0"} for node in quantised)
