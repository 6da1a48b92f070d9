import copy
import itertools
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from conftest import ROOT
from torch import nn

from ioulab import IoULabError
from ioulab.config.hyp import build_hyp
from ioulab.models.network import Network
from ioulab.models.spec import parse_model_spec, read_model_spec
from ioulab.models.transfer import transfer_layers
from ioulab.training.optimizer import Optimizer
from ioulab.training.pretrained import load_pretrained
from ioulab.training.schedule import StepSchedule
from ioulab.utils.assign import Targets
from ioulab.utils.families import FAMILIES
from ioulab.utils.grid import grid_of
from ioulab.utils.loss import build_loss

# At 80 classes, as published for YOLOv5's and darknet's own models.
PARAMETERS = {
    "yolov5n": 1_872_157,
    "yolov5s": 7_235_389,
    "yolov5m": 21_190_557,
    "yolov5l": 46_563_709,
    "yolov5x": 86_749_405,
    "yolov3": 61_949_149,
    "yolov3-spp": 62_998_749,
    "yolov3-tiny": 8_852_366,
    "yolov4": 64_363_101,
    "yolov4-tiny": 6_056_606,
}
# As YOLOv5 7.0 counts them, from its own yamls.
PARAMETERS |= {
    "yolov5n6": 3_246_940,
    "yolov5s6": 12_626_620,
    "yolov5m6": 35_731_932,
    "yolov5l6": 76_770_172,
    "yolov5x6": 140_794_780,
    "yolov5n-p2": 1_916_604,
    "yolov5s-p2": 7_394_684,
}
SE_PARAMETERS = (256 * 16 + 16) + (16 * 256 + 256)
PARAMETERS["yolov5n-se"] = PARAMETERS["yolov5n"] + SE_PARAMETERS
PARAMETERS["yolov5n-cbam"] = PARAMETERS["yolov5n"] + SE_PARAMETERS + (2 * 7 * 7 + 1)
PARAMETERS["yolov5-timm"] = (
    PARAMETERS["yolov5n"]
    - 1_046_368  # its layers 0 to 9, as YOLOv5 prints them
    + (11_689_512 - 513_000)  # ResNet-18 without its classifier
    + (512 * 256 + 2 * 256 + 1024 * 256 + 2 * 256)  # SPPF on 512 channels
    + (2 * 128 * 64 + 2 * 64 * 32)  # the C3 after each Concat with the backbone takes more channels
)
# As Ultralytics publishes them, at scales n to x.
SCALED = {
    "yolov8": (3_157_200, 11_166_560, 25_902_640, 43_691_520, 68_229_648),
    "yolo11": (2_624_080, 9_458_752, 20_114_688, 25_372_160, 56_966_176),
    "yolo26": (2_572_280, 10_009_784, 21_896_248, 26_299_704, 58_993_368),
}
PARAMETERS |= {name + scale: count for name in SCALED for scale, count in zip("nsmlx", SCALED[name], strict=True)}
PARAMETERS["yolov8n-p2"] = 3_354_144  # as Ultralytics 8.4.190 counts its own yaml
PARAMETERS["yolo11n-ca"] = PARAMETERS["yolo11n"] + (256 * 8 + 8) + 2 * 8 + 2 * (8 * 256 + 256)
PARAMETERS["yolo11n-p2"] = 2_740_032  # as Ultralytics 8.4.190 counts ours
SMALL_MODELS = ["yolov5n", "yolov5n6", "yolov5n-p2", "yolov5n-se", "yolov5n-cbam", "yolov3-tiny", "yolov4-tiny"]
SMALL_MODELS += ["yolo26n", "yolov8n-p2", "yolo11n-ca"]
NANO = read_model_spec(Path("yolov5n.yaml"))


def numbered_nano():
    return numbered(NANO)


def numbered(spec):
    """As YOLOv5 writes it, with no names."""
    document = copy.deepcopy(spec.document)
    for layer, written in zip(spec.layers, document["backbone"] + document["head"], strict=True):
        sources = list(layer.sources)
        if layer.module != "Detect":
            sources = [-1 if source == layer.index - 1 else source for source in sources]
        written[0] = sources if layer.takes_list else sources[0]
        del written[4:]
    return document


def incomplete_layers(transfer):
    return [index for index, total in transfer.totals.items() if transfer.loaded[index] < total]


def build(document, classes=3):
    return Network(parse_model_spec(document, "mine.yaml"), classes, "v5")


def shape_only(cfg, classes=80):
    """The network with its yaml's own kind of head and no values, so that large models cost nothing."""
    spec = read_model_spec(Path(cfg))
    with torch.device("meta"):
        return Network(spec, classes, "v8" if spec.is_anchor_free else "v5")


@pytest.mark.parametrize("name", PARAMETERS)
def test_every_shipped_model_has_its_size(name):
    assert shape_only(f"{name}.yaml").parameter_count() == PARAMETERS[name]


def test_no_shipped_model_is_left_uncounted():
    unscaled = {re.sub(r"(?<=\d)n", "", name) for name in PARAMETERS}
    assert {path.stem for path in (ROOT / "models").glob("*.yaml")} <= PARAMETERS.keys() | unscaled


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [("yolov8n", 3_011_433, 355), ("yolo11n", 2_590_425, 499), ("yolo26n", 2_504_970, 708)],
)
def test_the_class_towers_follow_the_classes(name, parameters, tensors):
    network = shape_only(f"{name}.yaml", classes=3)
    assert (network.parameter_count(), len(network.state_dict())) == (parameters, tensors)


@pytest.mark.parametrize(
    ("stored", "given", "scale"),
    [
        ("yolo11-mine.yaml", "yolo11m-mine.yaml", "m"),
        ("my_YOLOv8s.yaml", "my_YOLOv8s.yaml", "s"),
        ("yolo11-small.yaml", "yolo11-small.yaml", "n"),
    ],
)
def test_the_name_picks_the_scale_and_a_checkpoint_keeps_it(tmp_path, stored, given, scale):
    shutil.copy(ROOT / "models/yolo11.yaml", tmp_path / stored)
    spec = read_model_spec(tmp_path / given)
    assert spec.settings.scale == scale
    assert parse_model_spec(spec.document, "best.pt").layers == read_model_spec(Path(f"yolo11{scale}.yaml")).layers


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scale": "l"}, "its name means scale s, but it holds 'scale: l'"),
        ({"scales": {"n": [1, 1, 64]}}, "no scale s under 'scales:', only n"),
        ({"scales": {"s": [1, 1]}}, "three numbers"),
        ({"scales": [1, 1, 64]}, "a line for each scale"),
        ({"reg_max": 0}, "reg_max"),
    ],
)
def test_a_wrong_scale_is_named(tmp_path, keys, message):
    document = yaml.safe_load((ROOT / "models/yolo11.yaml").read_text())
    (tmp_path / "yolo11.yaml").write_text(yaml.safe_dump(document | keys))
    with pytest.raises(IoULabError, match=message):
        read_model_spec(tmp_path / "yolo11s.yaml")


@pytest.mark.parametrize(
    ("module", "keys", "task"),
    [
        ("Segment", {}, "segmentation"),
        ("Pose26", {"kpt_shape": [17, 3]}, "pose"),
        ("OBB", {}, "oriented-box"),
        ("Classify", {}, "classification"),
    ],
)
def test_the_yaml_of_another_task_is_refused_by_name(module, keys, task):
    document = yaml.safe_load((ROOT / "models/yolo11.yaml").read_text())
    document["head"][-1][2] = module
    with pytest.raises(IoULabError, match=f"mine.yaml: it is an? {task}"):
        parse_model_spec(document | keys, "mine.yaml")


def test_a_bottleneck_has_the_kernels_of_its_yamls_dialect():
    backbone = [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Bottleneck", [8]]]
    for args, kernel in ((["nc", 2], 1), (["nc"], 3)):
        network = build({"backbone": backbone, "head": [[[-1], 1, "Detect", args]]})
        assert network.layers[1].enter.conv.kernel_size == (kernel, kernel)


def test_only_yolo26s_sppf_is_linear_and_residual():
    blocks = [shape_only(f"{name}.yaml").layers[9] for name in ("yolo11n", "yolo26n")]
    assert [(type(block.enter.activation), block.residual) for block in blocks] == [
        (nn.SiLU, False),
        (nn.Identity, True),
    ]


@pytest.mark.parametrize(("name", "family"), list(zip(SMALL_MODELS, itertools.cycle(FAMILIES))))
def test_a_step_trains_every_layer(name, family):
    network = Network(read_model_spec(Path(f"{name}.yaml")), 8, FAMILIES[family].head)
    targets = Targets(np.array([0, 1]), np.array([0, 7]), np.array([[5, 5, 40, 50], [20, 30, 100, 60]], np.float32))
    optimizer = Optimizer(network, build_hyp({"optimizer": "SGD"}).recipe, 1, torch.float32)
    before = copy.deepcopy(network)
    output = network.head.read(network(torch.rand(2, 3, 64, 128)), (128, 64))
    loss = build_loss(build_hyp({"loss": family}).loss, 128)(output, targets)
    optimizer.backward(loss.total)
    optimizer.step(StepSchedule(1, 0, 0.9, 1))
    assert loss.total.isfinite()
    for old, new in zip([*before.layers, before.head], [*network.layers, network.head], strict=True):
        unchanged = list(map(torch.equal, old.parameters(), new.parameters()))
        assert not (unchanged and all(unchanged))


def test_slots_lie_where_the_grid_says():
    head = build(NANO.document).head
    features = [
        torch.zeros(1, level.in_channels, 64 // stride, 96 // stride)
        for level, stride in zip(head.levels, (8, 16, 32), strict=True)
    ]
    blank = head(features)
    features[1][0, :, 2, 5] = 1
    slots = (head(features) != blank).any(2)[0].nonzero()[:, 0]
    expected = [[5, 2, 16, *anchor] for anchor in head.spec.anchors[1]]
    assert grid_of(head.spec, (96, 64), torch.device("cpu")).table[slots].tolist() == expected


@pytest.mark.parametrize("module", ["C3", "BottleneckCSP", "C3Ghost", "C3TR", "CSPStage", "GhostConv", "DWConv"])
def test_fusing_changes_no_output(module):
    document = copy.deepcopy(NANO.document)
    document["backbone"][0][2:4], document["backbone"][8][2] = ("Focus", [64, 3]), module
    network, images = build(document), torch.rand(2, 3, 64, 64)
    network(images)  # moves the running statistics
    torch.testing.assert_close(network.fused()(images), network.eval()(images), atol=1e-4, rtol=1e-4)


def timm_model(*args):
    layers = [[-1, 1, "Timm", list(args)], [-1, 1, "Feature", [16]]]
    return build({"anchors": 2, "backbone": layers, "head": [[[-1], 1, "Detect", ["nc", "anchors"]]]})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "test_vit"])
def test_a_timm_backbone_takes_any_size(name):
    assert timm_model(name, False)(torch.rand(1, 3, 64, 96)).shape == (1, 4 * 6 * 2, 8)


@pytest.mark.slow
def test_timms_pretrained_weights_are_loaded_and_given_the_inputs_that_they_expect(tmp_path, monkeypatch):
    import timm

    # timm takes a model's `file` before its address on the hub, so nothing is downloaded.
    weights = tmp_path / "weights.pth"
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, pretrained_cfg_overlay={"file": str(weights)}))
    config = timm.models.get_pretrained_cfg("test_resnet")
    network = timm_model("test_resnet").eval()
    with pytest.raises(IoULabError, match=r"cannot get timm's weights.*\[test_resnet, False\]"):
        load_pretrained(network, "abc", None)

    classifier = timm.create_model("test_resnet").eval()
    torch.save(classifier.state_dict(), weights)
    load_pretrained(network, "abc", None)
    images = torch.rand(1, 3, 64, 64)
    mean, deviation = torch.tensor([config.mean, config.std])[..., None, None]
    expected = classifier.forward_features((images - mean) / deviation)
    torch.testing.assert_close(network.layers[0](images)[32], expected)

    from_scratch = timm_model("test_resnet", False)
    load_pretrained(from_scratch, "abc", None)
    assert not torch.equal(from_scratch.layers[0].body.layer1[0].conv1.weight, classifier.layer1[0].conv1.weight)


@pytest.mark.parametrize(
    ("section", "index", "written", "message"),
    [
        ("backbone", 2, [-1, 3, "C4", [128]], r"layer 2 \(C4\): unknown module"),
        ("backbone", 2, [7, 3, "C3", [128]], "layer 2.*not an earlier layer"),
        ("backbone", 2, ["stem", 3, "C3", [128]], "layer 2.*no earlier layer is named 'stem'"),
        ("backbone", 2, [-1, 3, "C3"], r"layer 2.*\[from, number, module"),
        ("backbone", 2, [-1, 3, "C3", []], r"layer 2 \(C3\)"),
        ("backbone", 2, [-1, 1, "Conv", ["__import__('os')"]], "layer 2.*channel count"),
        ("backbone", 2, [-1, 1, "C3", [128, "Flase"]], "layer 2.*True, False or None"),
        ("backbone", 2, [-1, 1, "SE", [64]], "layer 2.*keeps its input's 32 channels"),
        ("head", 2, [[-1, 4], 1, "Concat", [1]], r"layer 12 \(Concat\).*stride 16.*stride 8"),
        ("head", 14, [[17, 23], 1, "Detect", ["nc", "anchors"]], "takes 2 layers, but 'anchors' has 3"),
        ("head", 14, [[17, 19, 23], 1, "Conv", [8]], "last layer"),
    ],
)
def test_a_miswired_yaml_names_the_layer(section, index, written, message):
    document = numbered_nano()
    document[section][index] = written
    with pytest.raises(IoULabError, match=r"mine\.yaml.*" + message):
        build(document)


def test_forgetting_to_renumber_is_an_error():
    document = numbered_nano()
    document["backbone"].append([-1, 1, "SE", [1024]])
    with pytest.raises(IoULabError, match=r"no layer takes the output of layer 24 \(C3\).*renumber"):
        build(document)


@pytest.mark.parametrize("named_source", [False, True])
@pytest.mark.parametrize("position", [3, 5, 10])
def test_an_inserted_block_keeps_every_other_layers_weights(position, named_source):
    document = copy.deepcopy(NANO.document)
    document["backbone"].insert(position, [-1, 1, "CBAM", []])
    source, target = build(NANO.document if named_source else numbered_nano()), build(document)
    transfer = transfer_layers(source, target)
    assert target.head.load_from(source.head, {0: 2}) == [8, 16, 32]
    assert incomplete_layers(transfer) == [position]
    del target.layers[position]
    assert all(map(torch.equal, source.layers.parameters(), target.layers.parameters()))
    old, new = (network.head.levels[0].weight.view(3, 8, -1) for network in (source, target))
    assert torch.equal(new[:, :6], old[:, [0, 1, 2, 3, 4, 7]])
    assert not torch.equal(new[:, 6], old[:, 6])


def test_a_deeper_model_takes_what_fits():
    transfer = transfer_layers(build(numbered_nano()), build(NANO.document | {"depth_multiple": 0.67}))
    assert 0 < transfer.loaded[2] < transfer.totals[2]
    assert transfer.loaded[3] == transfer.totals[3]


def test_an_inserted_conv_does_not_take_the_weights_of_one_with_another_stride():
    document = copy.deepcopy(NANO.document)
    document["head"][7:8] = [[-1, 3, "C3", [256, "no"]], [-1, 1, "Conv", [256, 3, 1], "out8"]]
    transfer = transfer_layers(build(numbered_nano()), target := build(document))
    assert incomplete_layers(transfer) == [18]
    assert not target.layers[17].chain[0].residual


@pytest.mark.parametrize("renumbered", [False, True])
def test_inputs_that_were_not_renumbered_show_against_the_weights(renumbered):
    document = numbered_nano()
    document["backbone"].insert(9, [-1, 1, "CBAM", [1024]])
    document["head"][-1][0] = [18, 21, 24]
    if renumbered:
        document["head"][9][0] = [-1, 15]
        document["head"][12][0] = [-1, 11]
    stale = transfer_layers(build(numbered_nano()), build(document)).stale_inputs
    assert stale == ([] if renumbered else [(20, 14, 15), (23, 10, 11)])


@pytest.mark.parametrize("name", ["yolov5n-cbam", "yolov5n-se", "yolov5n-p2", "yolov5n6", "yolov5s", "yolov3-tiny"])
def test_shipped_models_have_no_stale_inputs(name):
    spec = read_model_spec(Path(f"{name}.yaml"))
    for document in (spec.document, numbered(spec)):
        assert transfer_layers(build(numbered_nano()), build(document)).stale_inputs == []
