"""A model yaml, read and checked. Nothing in it is evaluated."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.errors import IoULabError, suggestion
from ioulab.schema import TRUTH, Rule, Settings, convert, entries, pick, setting
from ioulab.system.files import locate
from ioulab.system.yaml_files import read_yaml
from ioulab.utils.anchors import by_stride, square_anchors
from ioulab.utils.head_spec import Anchors

HEAD = "Detect"
IMAGE = -1  # the first layer's source
LAYER_LIMIT = 1000
LEVEL_LIMIT = 5
ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Mish", "Hardswish", "GELU", "ELU")
WORDS = dict.fromkeys(("none", "null", "~")) | {word: truth for word, truth in TRUTH.items() if word.isalpha()}


def parse_anchors(written: Any) -> Anchors | int:
    """A count per level, or each level's flat list of widths and heights."""
    if not isinstance(written, list | tuple):
        return round(float(convert(written, float, Rule("", least=1, most=32))))
    levels = [convert(level, tuple[float, ...], Rule("", above=0)) for level in written]
    if len({len(level) for level in levels}) != 1 or len(levels[0]) % 2 or not levels[0]:
        raise IoULabError("give each level the same number of width, height pairs, as in [10,13, 16,30, 33,23].")
    return tuple(tuple(zip(level[::2], level[1::2], strict=True)) for level in levels)


def parse_activation(written: str) -> tuple[str, tuple[float, ...]]:
    """The name and arguments in text such as 'nn.LeakyReLU(0.1)'."""
    match = re.fullmatch(r"(?:nn\.)?(\w+)(?:\((?:\w+=)?(\d*\.?\d+)?\))?", re.sub(r"\s|,?\s*inplace=\w+", "", written))
    if not match or match[1] not in ACTIVATIONS or (match[2] and match[1] not in ("LeakyReLU", "ELU")):
        raise IoULabError(f"{written!r} is not known. Write nn.LeakyReLU(0.1), or one of {', '.join(ACTIVATIONS)}.")
    return match[1], (float(match[2]),) if match[2] else ()


def _checked_activation(written: object) -> str:
    parse_activation(str(written))
    return str(written)


@dataclass(frozen=True)
class Header(Settings):
    """The keys beside `backbone`, `head` and `anchors`."""

    nc: int = setting(80, "classes; training replaces it with the dataset's count", least=1)
    depth_multiple: float = setting(1.0, "scales each layer's number", above=0, most=10)
    width_multiple: float = setting(1.0, "scales each layer's channels", above=0, most=10)
    ch: int = setting(3, "input channels; every image is read as RGB", least=3, most=3)
    activation: str = setting("nn.SiLU()", "of every Conv", parse=_checked_activation)
    head_activation: str | None = setting(None, "of the head's layers, if another", parse=_checked_activation)


SPEC_KEYS = ("backbone", "head", "anchors", *(entry.key for entry in entries(Header)))


@dataclass(frozen=True)
class LayerSpec:
    number: int
    name: str | None
    sources: tuple[int, ...]  # layer numbers
    joins: bool  # `from` is a list, and so is the module's input
    repeats: int
    module: str
    args: tuple[Any, ...]
    in_head: bool

    def __str__(self) -> str:
        return f"layer {self.number} ({self.module}" + (f", '{self.name}')" if self.name else ")")


@dataclass(frozen=True)
class ModelSpec:
    origin: str  # names the yaml in messages
    document: dict[str, Any]  # as written, for checkpoints
    header: Header
    anchors: Anchors | int
    layers: tuple[LayerSpec, ...]

    @property
    def has_pretrained_backbone(self) -> bool:
        """Tell whether a layer is a timm backbone that starts from timm's weights."""
        return any(layer.module == "Timm" and layer.args[1:2] != (False,) for layer in self.layers)

    def anchors_for(self, strides: Sequence[int]) -> Anchors:
        """Return the yaml's anchors for levels of those strides, or stand-ins if it gives only a count."""
        written = square_anchors(self.anchors, strides) if isinstance(self.anchors, int) else np.array(self.anchors)
        return by_stride(written, strides)

    def is_named(self, layer: int, source: int) -> bool:
        """Tell whether the layer's 'from' gives that input by its name, and not by a number."""
        written = (self.document["backbone"] + self.document["head"])[layer][0]
        return source < len(self.layers) and self.layers[source].name in (
            written if isinstance(written, list) else [written]
        )


def read_model_spec(cfg: Path) -> ModelSpec:
    return parse_model_spec(read_yaml(locate(cfg, "model")).values, str(cfg))


def with_anchors(spec: ModelSpec, anchors: object) -> ModelSpec:
    """Return the same model with other anchors, also where the yaml writes its anchors in the head's own layer."""
    *layers, head = spec.document["head"]
    head = [*head[:3], [head[3][0], "anchors"], *head[4:]]
    return parse_model_spec(spec.document | {"anchors": anchors, "head": [*layers, head]}, spec.origin)


def parse_model_spec(document: Mapping[str, Any], origin: str) -> ModelSpec:
    try:
        _check_keys(document)
        header = pick(Header, document)
        layers = _parse_layers(document, header)
        _check_wiring(layers)
        anchors = _head_anchors(document, layers[-1])
    except IoULabError as error:
        raise IoULabError(f"{origin}: {error}") from None
    return ModelSpec(origin, dict(document), header, anchors, layers)


def _check_keys(document: Mapping[str, Any]) -> None:
    for section in ("backbone", "head"):
        if not isinstance(document.get(section), list) or not document[section]:
            raise IoULabError(f"a model yaml needs '{section}:' with layers of [from, number, module, args].")
    for key in document:
        if key not in SPEC_KEYS:
            raise IoULabError(f"unknown key '{key}'.{suggestion(key, SPEC_KEYS)} Known: {', '.join(SPEC_KEYS)}.")
    if len(document["backbone"]) + len(document["head"]) > LAYER_LIMIT:
        raise IoULabError(f"a model may have at most {LAYER_LIMIT} layers.")


def _parse_layers(document: Mapping[str, Any], header: Header) -> tuple[LayerSpec, ...]:
    layers: list[LayerSpec] = []
    for number, written in enumerate(document["backbone"] + document["head"]):
        try:
            layers.append(_parse_layer(written, layers, header, in_head=number >= len(document["backbone"])))
        except IoULabError as error:
            raise IoULabError(f"layer {number}, {_shown(written)}: {error}") from None
    return tuple(layers)


def _shown(written: Any) -> str:
    return f"[{', '.join(map(_shown, written))}]" if isinstance(written, list) else str(written)


def _parse_layer(written: Any, earlier: list[LayerSpec], header: Header, in_head: bool) -> LayerSpec:
    if not isinstance(written, list) or len(written) not in (4, 5) or not isinstance(written[3], list):
        raise IoULabError("a layer is [from, number, module, [args]], and may end with a name.")
    origin, count, module, args, *named = written
    name = str(named[0]) if named else None
    if name is not None and (not name.isidentifier() or any(layer.name == name for layer in earlier)):
        raise IoULabError(f"the name '{name}' must be one word that starts with a letter and names no other layer.")
    joins = isinstance(origin, list)
    sources = tuple(_source(str(one), earlier) for one in (origin if joins else [origin]))
    if not sources:
        raise IoULabError("'from' names no layer.")
    repeats = convert(count, int, Rule("", least=1, most=100))
    repeats = max(round(repeats * header.depth_multiple), 1) if repeats > 1 else 1
    return LayerSpec(len(earlier), name, sources, joins, repeats, str(module), tuple(map(_argument, args)), in_head)


def _source(written: str, earlier: list[LayerSpec]) -> int:
    names = {layer.name: layer.number for layer in earlier if layer.name}
    if written in names:
        return names[written]
    if not re.fullmatch(r"-?\d{1,9}", written):
        raise IoULabError(f"no earlier layer is named '{written}'.{suggestion(written, names)}")
    number = int(written) + (len(earlier) if int(written) < 0 else 0)
    if not (0 <= number < len(earlier) or (number == IMAGE and not earlier)):
        raise IoULabError(f"'from' is {written}, which is not an earlier layer.")
    return number


def _argument(written: Any) -> Any:
    if isinstance(written, list):
        return [_argument(item) for item in written]
    if not isinstance(written, str):
        return written
    try:
        return WORDS[written.lower()] if written.lower() in WORDS else ast.literal_eval(written[:200])
    except (ValueError, SyntaxError, TypeError):
        return written


def _check_wiring(layers: tuple[LayerSpec, ...]) -> None:
    if [layer for layer in layers if layer.module == HEAD] != [layers[-1]]:
        raise IoULabError(f"the last layer, and no other, must be {HEAD}.")
    used = {source for layer in layers for source in layer.sources}
    for layer in layers[:-1]:
        if layer.number not in used:
            raise IoULabError(
                f"no layer takes the output of {layer}. After inserting or removing a layer, renumber each later 'from', "
                "or name the layers and refer to them by name."
            )


def _head_anchors(document: Mapping[str, Any], head: LayerSpec) -> Anchors | int:
    written = head.args[1] if len(head.args) == 2 else None
    written = document.get("anchors") if written == "anchors" else written
    if written is None:
        raise IoULabError(f"{head} needs the arguments [nc, anchors], and the file an 'anchors:' key.")
    try:
        anchors = parse_anchors(written)
    except IoULabError as error:
        raise IoULabError(f"anchors: {error}") from None
    if len(head.sources) > LEVEL_LIMIT:
        raise IoULabError(f"{head} takes {len(head.sources)} levels; the limit is {LEVEL_LIMIT}.")
    if not isinstance(anchors, int) and len(anchors) != len(head.sources):
        raise IoULabError(f"{head} takes {len(head.sources)} layers, but 'anchors' has {len(anchors)} levels.")
    return anchors
