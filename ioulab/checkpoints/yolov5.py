"""Rebuilding a network from one of YOLOv5's checkpoints. It is built from the yaml in the file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ioulab.checkpoints.inert import StandIn
from ioulab.checkpoints.metadata import YOLOV5_LOSS, YOLOV5_SIZE, ModelMeta
from ioulab.checkpoints.pickled_modules import COMMON_PARTS, class_names, first_activation, load_layers, part, parts_of
from ioulab.models.network import Network
from ioulab.models.spec import SPEC_KEYS, parse_model_spec
from ioulab.utils.head_spec import as_anchors

HEAD = "v5"
PARTS = {**COMMON_PARTS, "Detect": {"m": "levels"}, "Model": {}}
ALLOWED = rf"(yolov5\.)?models\.(common|yolo)\.({'|'.join(PARTS)})"


def rebuild(model: StandIn, content: dict[str, Any], path: Path) -> tuple[Network, ModelMeta]:
    """Return the network of the model that was pickled in that content, and what it was trained for."""
    layers = parts_of(part(model, "model"))
    head = layers[-1].state
    anchors = head["_buffers"]["anchors"].float() * model.state["stride"].float().view(-1, 1, 1)  # from cells to pixels
    document = {key: value for key, value in model.state["yaml"].items() if key in SPEC_KEYS}
    document["anchors"] = anchors.flatten(1).tolist()
    document["activation"] = first_activation(layers[0])
    network = Network(parse_model_spec(document, str(path)), head["nc"], HEAD, as_anchors(anchors.tolist()))
    load_layers(network, layers, PARTS, path, "YOLOv5")

    options = content.get("opt")
    image_size = options.get("imgsz") if isinstance(options, dict) else None
    return network, ModelMeta(class_names(model, head["nc"]), image_size or YOLOV5_SIZE, YOLOV5_LOSS, None)
