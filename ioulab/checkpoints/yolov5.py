"""Reading YOLOv5's checkpoints, which pickle whole modules, without running any of their code.

Every class that the file names is replaced by an inert stand-in, and the network is rebuilt from the file's yaml.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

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
ALLOWED = re.compile(
    rf"(yolov5\.)?models\.(common|yolo)\.({'|'.join(PARTS)})"
    r"|torch\.nn\.modules\.\w+\.[A-Z]\w+"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|argparse\.Namespace"
)
BEHAVIOUR = (
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "eps",
    "negative_slope",
    "scale_factor",
    "mode",
)  # no tensor shows these
_ALLOW_LIST_LOCK = threading.Lock()  # torch keeps one list for the whole process


class StandIn:
    """Takes whatever a pickle gives it, and does nothing with it."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}


def load_inert(path: Path) -> Any:
    """The file's content, with stand-ins for the classes on the allow-list. Any other name is refused."""
    with _ALLOW_LIST_LOCK:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if refused := sorted(name for name in names if not ALLOWED.fullmatch(name)):
            raise IoULabError(
                f"{path} was not opened: it names {', '.join(refused)}, which is not on the allow-list, and a "
                "checkpoint never runs code. IoULab reads its own, and YOLOv5's with stock detection modules."
            )
        with torch.serialization.safe_globals([(type(name.split(".")[-1], (StandIn,), {}), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)


def is_yolov5(content: Any) -> bool:
    return isinstance(content, dict) and "yaml" in getattr(content.get("ema") or content.get("model"), "state", ())


def rebuild(content: dict[str, Any], path: Path) -> tuple[Network, tuple[str, ...], int]:
    """The network, its class names and its image size."""
    model = (content.get("ema") or content["model"]).state
    *layers, head = model["_modules"]["model"].state["_modules"].values()
    document = {key: value for key, value in model["yaml"].items() if key in SPEC_KEYS}
    anchors = head.state["_buffers"]["anchors"].float() * model["stride"].float().view(-1, 1, 1)  # stored in cells
    document["anchors"] = anchors.flatten(1).tolist()
    document["activation"] = next(_activations(layers[0]), "nn.SiLU()")  # older releases' yamls do not say theirs
    network = Network(parse_model_spec(document, str(path)), head.state["nc"], "v5", as_anchors(anchors.tolist()))
    for layer, theirs, ours in zip(network.spec.layers, [*layers, head], [*network.layers, network.head], strict=True):
        try:
            ours.load_state_dict(dict(_tensors(theirs, ours)))
        except (AttributeError, RuntimeError):
            raise IoULabError(
                f"{path}: {layer} is not built as stock YOLOv5 builds it, so it cannot be read."
            ) from None
    names = model.get("names") or [f"class{number}" for number in range(network.head.classes)]
    options = content.get("opt")
    size = options.get("imgsz") if isinstance(options, dict) else None
    return network, tuple(str(names[number]) for number in range(network.head.classes)), size or 640


def _activations(module: StandIn) -> Iterator[str]:
    for name, part in module.state["_modules"].items():
        if name == "act":
            yield f"nn.{type(part).__name__}({part.state.get('negative_slope', '')})"
        yield from _activations(part)


def _tensors(theirs: StandIn, ours: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Their tensors under our names. Raises AttributeError where the two modules would compute different things."""
    state, kind = theirs.state, type(theirs).__name__
    same_kind = kind == type(ours).__name__ or kind in PARTS
    if not same_kind or (kind not in PARTS and any(state.get(key) != getattr(ours, key, None) for key in BEHAVIOUR)):
        raise AttributeError(kind)
    for name, tensor in {**state["_parameters"], **state["_buffers"]}.items():
        if tensor is not None and not name.startswith("anchor"):
            yield prefix + name, tensor
    for name, part in state["_modules"].items():
        our_name = PARTS.get(kind, {}).get(name, name)
        yield from _tensors(part, ours.get_submodule(our_name), f"{prefix}{our_name}.")
