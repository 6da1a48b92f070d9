"""Rebuilding a network from one of Ultralytics' detection checkpoints.

Its releases build different networks from one yaml. So wherever they differ, the yaml in the file is rewritten to say
what the pickled modules hold, and the network is built from that.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.checkpoints.inert import StandIn, stand_in
from ioulab.checkpoints.metadata import ULTRALYTICS_LOSS, YOLOV5_SIZE, ModelMeta
from ioulab.checkpoints.pickled_modules import (
    COMMON_PARTS,
    CROSS_STAGE,
    TWO_CONVS,
    class_name,
    class_names,
    first_activation,
    load_layers,
    part,
    parts_of,
)
from ioulab.models.heads.anchor_free import usual_class_width
from ioulab.models.network import Network
from ioulab.models.other_tasks import OTHER_TASKS
from ioulab.models.spec import SPEC_KEYS, parse_model_spec

HEAD = "v8"
_SPLIT = TWO_CONVS | {"m": "chain"}
PARTS = {
    **COMMON_PARTS,
    "C2f": _SPLIT,
    "C3k2": _SPLIT,
    "C2PSA": _SPLIT,
    "C3k": CROSS_STAGE,
    "PSABlock": {"attn": "attention", "ffn": "mix"},
    "Attention": {"proj": "leave", "pe": "position"},
    "Detect": {},
    "DFL": {},
}
ALLOWED = (
    rf"ultralytics\.nn\.(tasks|modules(\.\w+)?)\.({'|'.join(PARTS)})"
    # A run's settings and its loss, which users edit. They are no part of the network.
    r"|ultralytics\.(yolo\.)?(utils|v8\.detect)(\.\w+)+"
)
SPPF_POOLINGS = 3
C3K2_EXPANSION = 0.5


def is_ultralytics(model: StandIn) -> bool:
    """Tell whether a pickled model is Ultralytics', and not YOLOv5's."""
    return type(model).__module__.startswith("ultralytics.")


def other_task(pickled_names: Sequence[str]) -> str | None:
    """Return what a file that names those classes is, if it is plainly not a detector."""
    short_names = [name.rpartition(".")[2] for name in pickled_names]
    return next((task.description for task in OTHER_TASKS if task.in_checkpoint in short_names), None)


def rebuild(model: StandIn, content: dict[str, Any], path: Path) -> tuple[Network, ModelMeta]:
    """Return the network of the model that was pickled in that content, and what it was trained for."""
    *layers, head = parts_of(part(model, "model"))
    classes = head.state["nc"]
    document = _document(model.state["yaml"], layers, head)
    network = Network(parse_model_spec(document, str(path)), classes, HEAD)
    load_layers(network, [*layers, _level_by_level(head)], PARTS | {"Level": {}, "Towers": {}}, path, "Ultralytics")

    options = content.get("train_args")
    image_size = options.get("imgsz") if isinstance(options, dict) else None
    if isinstance(image_size, list | tuple):
        image_size = max(image_size)
    return network, ModelMeta(class_names(model, classes), image_size or YOLOV5_SIZE, ULTRALYTICS_LOSS, None)


def _document(yaml: dict[str, Any], layers: Sequence[StandIn], head: StandIn) -> dict[str, Any]:
    """Return the yaml that builds the pickled network."""
    document = {key: value for key, value in yaml.items() if key in SPEC_KEYS and key != "anchors"}
    if not (document.get("scales") and document.get("scale")):
        document.pop("scale", None)
    *rows, head_row = list(yaml["backbone"] + yaml["head"])
    rows = [[*row[:3], _arguments(layer, list(row[3]))] for row, layer in zip(rows, layers, strict=True)]
    document["backbone"] = rows[: len(yaml["backbone"])]
    document["head"] = [*rows[len(yaml["backbone"]) :], [*head_row[:3], ["nc"]]]
    document["activation"] = first_activation(layers[0])
    return document | _head_keys(head)


def _arguments(layer: StandIn, written: list[Any]) -> list[Any]:
    """Return a layer's arguments, with those that a release may have read otherwise taken from its module."""
    if class_name(layer) == "SPPF":
        poolings = layer.state.get("n", SPPF_POOLINGS)
        has_shortcut = bool(layer.state.get("add", False))
        has_activation = class_name(part(layer, "cv1.act")) != "Identity"
        plain = [written[0], part(layer, "m").state["kernel_size"]]
        if has_activation and not has_shortcut and poolings == SPPF_POOLINGS:
            return plain
        return [*plain, poolings, has_shortcut, True] if has_activation else [*plain, poolings, has_shortcut]
    if class_name(layer) == "C3k2":
        member = part(layer, "m.0")
        has_attention = class_name(member) == "Sequential"
        bottleneck = {"Sequential": "m.0.0", "C3k": "m.0.m.0"}.get(class_name(member), "m.0")
        groups = part(layer, f"{bottleneck}.cv2.conv").state["groups"]
        has_shortcut = bool(part(layer, bottleneck).state["add"])
        expansion = written[2] if len(written) > 2 else C3K2_EXPANSION
        return [written[0], class_name(member) != "Bottleneck", expansion, has_attention, groups, has_shortcut]
    return written


def _head_keys(head: StandIn) -> dict[str, Any]:
    """Return the yaml's keys that describe the pickled head."""
    keys: dict[str, Any] = {
        "reg_max": head.state["reg_max"],
        "end2end": "one2one_cv2" in head.state["_modules"],
        "separable": class_name(part(head, "cv3.0.0")) == "Sequential",
    }
    class_width = part(head, "cv3.0.2").state["in_channels"]
    finest_channels = part(head, "cv2.0.0.conv").state["in_channels"]
    if class_width != usual_class_width(finest_channels, head.state["nc"]):  # early releases had no cap on it
        keys["class_width"] = class_width
    return keys


def _level_by_level(head: StandIn) -> StandIn:
    """Regroup the pickled head, which lists each kind of tower over all levels, as our head is grouped."""
    modules = dict(head.state["_modules"])
    bins = modules.pop("dfl")
    pairs = {"towers": (modules.pop("cv2"), modules.pop("cv3"))}
    if "one2one_cv2" in modules:
        pairs["one_to_one"] = (modules.pop("one2one_cv2"), modules.pop("one2one_cv3"))

    def towers(box: StandIn, cls: StandIn, level: str) -> StandIn:
        return stand_in("Towers", {"box": part(box, level), "cls": part(cls, level)})

    levels = {
        level: stand_in("Level", {name: towers(*pair, level) for name, pair in pairs.items()})
        for level in part(head, "cv2").state["_modules"]
    }
    tensors = dict(head.state["_parameters"])
    if class_name(bins) == "DFL":
        tensors["bin_distances"] = part(bins, "conv").state["_parameters"]["weight"].flatten()
    # Whatever else the head holds is passed on, so that an edited head is refused.
    return stand_in("Detect", modules | {"levels": stand_in("ModuleList", levels)}, tensors)
