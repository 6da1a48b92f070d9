"""Reading the modules that YOLOv5 and Ultralytics pickle, as the stand-ins that `inert.load_inert` gives.

Each pickled module is checked against ours, and gives its tensors under our names.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ioulab.checkpoints.inert import StandIn
from ioulab.checkpoints.metadata import numbered_names
from ioulab.errors import IoULabError
from ioulab.models.network import Network

Parts = Mapping[str, Mapping[str, str]]  # for each of a program's classes, our names for its parts
CROSS_STAGE = {"cv1": "enter", "cv2": "bypass", "m": "chain", "cv3": "leave"}
TWO_CONVS = {"cv1": "enter", "cv2": "leave"}
_CONV = {"bn": "norm", "act": "activation"}
# The classes that both programs have.
COMMON_PARTS: Parts = {
    "Conv": _CONV,
    "DWConv": _CONV,
    "Bottleneck": TWO_CONVS,
    "SPP": TWO_CONVS | {"m": "pools"},
    "SPPF": TWO_CONVS | {"m": "pools.0"},
    "C3": CROSS_STAGE,
    "C3Ghost": CROSS_STAGE,
    "C3TR": CROSS_STAGE,
    "BottleneckCSP": CROSS_STAGE | _CONV | {"cv3": "project", "cv4": "leave"},
    "GhostConv": {"cv1": "enter", "cv2": "echo"},
    "GhostBottleneck": {"conv": "chain", "shortcut": "bypass"},
    "TransformerBlock": {"linear": "embed", "tr": "layers"},
    "TransformerLayer": {"q": "query", "k": "key", "v": "value", "ma": "attend", "fc1": "mix_in", "fc2": "mix_out"},
    "Focus": {},
    "Concat": {},
    "DetectionModel": {},
}
# The attributes that change what a block computes and that no tensor shows, with our names for them.
BLOCK_OPTIONS = {
    "Bottleneck": {"add": "residual"},
    "PSABlock": {"add": "residual"},
    "Attention": {"num_heads": "heads", "key_dim": "key_size"},
}
TORCH_OPTIONS = ("kernel_size", "stride", "padding", "dilation", "eps", "negative_slope", "scale_factor", "mode")


def pickled_model(content: Any) -> StandIn | None:
    """Return the network in a file's content: the EMA, which an unfinished run has, or else the model."""
    model = (content.get("ema") or content.get("model")) if isinstance(content, dict) else None
    return model if isinstance(model, StandIn) and "yaml" in getattr(model, "state", ()) else None


def part(module: StandIn, path: str) -> StandIn:
    """Return the submodule at a path such as 'cv1.act'."""
    for name in path.split("."):
        module = module.state["_modules"][name]
    return module


def parts_of(module: StandIn) -> list[StandIn]:
    """Return a module's own submodules, in order."""
    return list(module.state["_modules"].values())


def class_name(module: StandIn) -> str:
    """Return the name of the class that was pickled."""
    return type(module).__name__


def class_names(model: StandIn, count: int) -> tuple[str, ...]:
    """Return the names of the classes that the model detects."""
    stored = model.state.get("names") or numbered_names(count)  # a list, or a dict by class id
    return tuple(str(stored[class_id]) for class_id in range(count))


def first_activation(module: StandIn) -> str:
    """Return the first activation within a module, as a yaml would write it. Older yamls do not name theirs."""
    return next(_activations(module), "nn.SiLU()")


def _activations(module: StandIn) -> Iterator[str]:
    for name, child in module.state["_modules"].items():
        if name == "act":
            yield f"nn.{class_name(child)}({child.state.get('negative_slope', '')})"
        yield from _activations(child)


def load_layers(network: Network, layers: Sequence[StandIn], parts: Parts, path: Path, program: str) -> None:
    """Give each layer, and last the head, the tensors of its pickled form. Raise if the two are not built alike."""
    modules = [*network.layers, network.head]
    for layer, pickled, module in zip(network.spec.layers, layers, modules, strict=True):
        try:
            module.load_state_dict(dict(_tensors(pickled, module, parts)))
        except (AttributeError, RuntimeError):
            raise IoULabError(
                f"{path}: {layer} is not built as stock {program} builds it, so it cannot be read."
            ) from None


def _tensors(pickled: StandIn, module: nn.Module, parts: Parts, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the pickled tensors under the keys of our module. Raise AttributeError if the two modules differ."""
    if not _has_same_options(pickled, module, parts):
        raise AttributeError(class_name(pickled))
    for name, tensor in {**pickled.state["_parameters"], **pickled.state["_buffers"]}.items():
        if tensor is not None and not name.startswith("anchor"):  # our head keeps its anchors in its spec
            yield prefix + name, tensor
    for name, child in pickled.state["_modules"].items():
        our_name = parts.get(class_name(pickled), {}).get(name, name)
        yield from _tensors(child, module.get_submodule(our_name), parts, f"{prefix}{our_name}.")


def _has_same_options(pickled: StandIn, module: nn.Module, parts: Parts) -> bool:
    """Tell whether two modules agree in what neither their tensors nor their parts show."""
    name = class_name(pickled)
    if name in parts:
        options = BLOCK_OPTIONS.get(name, {})
        return all(pickled.state[option] == getattr(module, ours) for option, ours in options.items())
    if name != type(module).__name__:
        return False
    return all(pickled.state.get(option) == getattr(module, option, None) for option in TORCH_OPTIONS)
