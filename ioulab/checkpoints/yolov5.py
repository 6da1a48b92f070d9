"""Rebuilding a network from one of YOLOv5's checkpoints, which `inert.load_inert` has read.

The network is built from the yaml in the file. Each pickled layer is then checked against ours, and gives its tensors.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ioulab.checkpoints.inert import StandIn
from ioulab.checkpoints.metadata import YOLOV5_LOSS, YOLOV5_SIZE, ModelMeta, numbered_names
from ioulab.errors import IoULabError
from ioulab.models.network import Network
from ioulab.models.spec import SPEC_KEYS, parse_model_spec
from ioulab.utils.head_spec import as_anchors

_CROSS_STAGE = {"cv1": "enter", "cv2": "bypass", "m": "chain", "cv3": "leave"}
_TWO_CONVS = {"cv1": "enter", "cv2": "leave"}
_CONV = {"bn": "norm", "act": "activation"}
# YOLOv5's classes, with our names for their parts.
PARTS: dict[str, dict[str, str]] = {
    "Conv": _CONV,
    "DWConv": _CONV,
    "Bottleneck": _TWO_CONVS,
    "SPP": _TWO_CONVS | {"m": "pools"},
    "SPPF": _TWO_CONVS | {"m": "pools.0"},
    "C3": _CROSS_STAGE,
    "C3Ghost": _CROSS_STAGE,
    "C3TR": _CROSS_STAGE,
    "BottleneckCSP": _CROSS_STAGE | _CONV | {"cv3": "project", "cv4": "leave"},
    "GhostConv": {"cv1": "enter", "cv2": "echo"},
    "GhostBottleneck": {"conv": "chain", "shortcut": "bypass"},
    "TransformerBlock": {"linear": "embed", "tr": "layers"},
    "TransformerLayer": {"q": "query", "k": "key", "v": "value", "ma": "attend", "fc1": "mix_in", "fc2": "mix_out"},
    "Focus": {},
    "Concat": {},
    "Detect": {"m": "levels"},
    "Model": {},
    "DetectionModel": {},
}
ALLOWED = re.compile(rf"(yolov5\.)?models\.(common|yolo)\.({'|'.join(PARTS)})")
# The attributes of torch's layers that change what they compute, and that no tensor shows.
LAYER_OPTIONS = ("kernel_size", "stride", "padding", "dilation", "eps", "negative_slope", "scale_factor", "mode")


def is_yolov5(content: Any) -> bool:
    """Tell whether a file's content is a checkpoint of YOLOv5."""
    return isinstance(content, dict) and "yaml" in getattr(_pickled_model(content), "state", ())


def rebuild(content: dict[str, Any], path: Path) -> tuple[Network, ModelMeta]:
    """Return the checkpoint's network, and what it was trained for."""
    model = _pickled_model(content).state
    pickled_layers = list(model["_modules"]["model"].state["_modules"].values())
    head = pickled_layers[-1].state
    anchors = head["_buffers"]["anchors"].float() * model["stride"].float().view(-1, 1, 1)  # from cells to pixels
    document = {key: value for key, value in model["yaml"].items() if key in SPEC_KEYS}
    document["anchors"] = anchors.flatten(1).tolist()
    document["activation"] = next(_activations(pickled_layers[0]), "nn.SiLU()")  # older yamls do not name theirs
    network = Network(parse_model_spec(document, str(path)), head["nc"], "v5", as_anchors(anchors.tolist()))
    _load_layers(network, pickled_layers, path)

    classes = network.head.classes
    stored_names = model.get("names") or numbered_names(classes)  # a list, or a dict by class id
    names = tuple(str(stored_names[class_id]) for class_id in range(classes))
    options = content.get("opt")
    image_size = options.get("imgsz") if isinstance(options, dict) else None
    return network, ModelMeta(names, image_size or YOLOV5_SIZE, YOLOV5_LOSS, None)


def _pickled_model(content: dict[str, Any]) -> Any:
    """Return the EMA, which the checkpoint of an unfinished run has, or else the model."""
    return content.get("ema") or content.get("model")


def _activations(module: StandIn) -> Iterator[str]:
    """Yield each activation within a pickled module, as a yaml would write it."""
    for name, part in module.state["_modules"].items():
        if name == "act":
            yield f"nn.{type(part).__name__}({part.state.get('negative_slope', '')})"
        yield from _activations(part)


def _load_layers(network: Network, pickled_layers: list[StandIn], path: Path) -> None:
    modules = [*network.layers, network.head]
    for layer, pickled, module in zip(network.spec.layers, pickled_layers, modules, strict=True):
        try:
            module.load_state_dict(dict(_tensors(pickled, module)))
        except (AttributeError, RuntimeError):
            raise IoULabError(
                f"{path}: {layer} is not built as stock YOLOv5 builds it, so it cannot be read."
            ) from None


def _tensors(pickled: StandIn, module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the pickled tensors under the keys of our module. Raise AttributeError if the two modules differ."""
    class_name = type(pickled).__name__
    if not _has_same_options(pickled, module):
        raise AttributeError(class_name)
    for name, tensor in {**pickled.state["_parameters"], **pickled.state["_buffers"]}.items():
        if tensor is not None and not name.startswith("anchor"):  # our head keeps its anchors in its spec
            yield prefix + name, tensor
    for name, part in pickled.state["_modules"].items():
        our_name = PARTS.get(class_name, {}).get(name, name)
        yield from _tensors(part, module.get_submodule(our_name), f"{prefix}{our_name}.")


def _has_same_options(pickled: StandIn, module: nn.Module) -> bool:
    """Tell whether two modules agree in what neither their tensors nor their parts show."""
    class_name = type(pickled).__name__
    if class_name == "Bottleneck":
        return bool(pickled.state["add"]) == module.residual
    if class_name in PARTS:
        return True
    if class_name != type(module).__name__:
        return False
    return all(pickled.state.get(option) == getattr(module, option, None) for option in LAYER_OPTIONS)
