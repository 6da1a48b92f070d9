"""Untrained networks of a few layers, for tests whose time grows with the number of operators."""

import json
from pathlib import Path

import torch

from ioulab.checkpoints.checkpoint import Checkpoint, save_checkpoint
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec

YOLO26 = {"reg_max": 1, "end2end": True}
INSERTED_BLOCKS = [
    *([-1, 1, name, []] for name in ("ECA", "CoordAtt", "SimAM", "EMA", "PConv")),
    [[-1, -2], 1, "BiFPN", []],
    [[-1, -2], 1, "BiFPNConcat", []],
    [-1, 1, "DySample", []],
    [-1, 1, "Conv", [16, 3, 2]],
]


def tiny_yaml(*blocks, stem=("Conv", [8, 6, 2, 2])):
    """Writes tiny.yaml, which has each of yolov5n's kinds of layer, and then those (module, args) at stride 32."""
    down = [-1, 1, "Conv", [16, 3, 2]]
    model = {
        "nc": 2,
        "anchors": [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]],
        "backbone": [[-1, 1, *stem], down, down, down, [-1, 1, "C3", [16], "features16"], down],
        "head": [
            *([-1, 1, *block] for block in blocks),
            [-1, 1, "SPPF", [16, 5], "out32"],
            [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
            [[-1, "features16"], 1, "Concat", [1]],
            [[-1, "out32"], 1, "Detect", ["nc", "anchors"]],
        ],
    }
    Path("tiny.yaml").write_text(json.dumps(model))
    return "tiny.yaml"


def tiny_anchor_free_yaml(*layers, folder=Path(), **keys):
    """Writes a yaml with those keys, which has yolo11n's kinds of layer, and then those layers at stride 16."""
    down = [-1, 1, "Conv", [16, 3, 2]]
    backbone = [[-1, 1, "Conv", [8, 3, 2]], down, down, [-1, 1, "C3k2", [16], "out8"], down, [-1, 1, "C2PSA", [16]]]
    path = folder / "anchor_free.yaml"
    path.write_text(json.dumps({"backbone": backbone, "head": [*layers, [["out8", -1], 1, "Detect", ["nc"]]], **keys}))
    return path


def random_checkpoint(cfg, names=("a", "b"), decode="v5"):
    """Writes model.pt, with norms and a head that make every output depend on the image."""
    torch.manual_seed(0)
    network = Network(read_model_spec(Path(cfg)), len(names), decode)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(torch.rand(4, 3, 128, 128))
    save_checkpoint(Path("model.pt"), Checkpoint(names, 128, decode, None, network=network), {})
    return Path("model.pt")
