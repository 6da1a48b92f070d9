"""A model yaml, read and checked. Nothing in it is evaluated."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.errors import IoULabError, suggestion
from ioulab.models.other_tasks import OTHER_TASKS
from ioulab.models.scales import read_model_yaml, scale_settings
from ioulab.schema import TRUTH, Rule, Settings, convert, entries, pick, setting
from ioulab.utils.anchors import by_stride, square_anchors
from ioulab.utils.head_spec import Anchors

HEAD = "Detect"  # the module name of the last layer. The loss family chooses which head that is
IMAGE = -1  # the index that stands for the input image, which the first layer takes
LAYER_LIMIT = 1000
LEVEL_LIMIT = 5
LITERAL_LENGTH_LIMIT = 200
FITTED_ANCHORS = 3  # per level, where an anchor loss trains a yaml that gives none
C3K_SCALES = ("m", "l", "x")  # at these scales, every C3k2 has c3k on
ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Mish", "Hardswish", "GELU", "ELU")
ACTIVATIONS_WITH_ARGUMENT = ("LeakyReLU", "ELU")
ACTIVATION_CALL = re.compile(r"(?:nn\.)?(?P<name>\w+)(?:\((?:\w+=)?(?P<argument>\d*\.?\d+)?\))?")
NONE_WORDS = ("none", "null", "~")


def parse_anchors(written: Any) -> Anchors | int:
    """Read a count of anchors per level, or each level's flat list of widths and heights."""
    if not isinstance(written, list | tuple):
        return round(float(convert(written, float, Rule("", least=1, most=32))))
    levels = [convert(level, tuple[float, ...], Rule("", above=0)) for level in written]
    if len({len(level) for level in levels}) != 1 or len(levels[0]) % 2 or not levels[0]:
        raise IoULabError("give each level the same number of width, height pairs, as in [10,13, 16,30, 33,23].")
    return tuple(tuple(zip(level[::2], level[1::2], strict=True)) for level in levels)


def parse_activation(written: str) -> tuple[str, tuple[float, ...]]:
    """Return the name and the arguments in text such as 'nn.LeakyReLU(0.1)'."""
    call = ACTIVATION_CALL.fullmatch(re.sub(r"\s|,?\s*inplace=\w+", "", written))
    if not call or call["name"] not in (ACTIVATIONS_WITH_ARGUMENT if call["argument"] else ACTIVATIONS):
        raise IoULabError(f"{written!r} is not known. Write nn.LeakyReLU(0.1), or one of {', '.join(ACTIVATIONS)}.")
    arguments = (float(call["argument"]),) if call["argument"] else ()
    return call["name"], arguments


def _checked_activation(written: object) -> str:
    parse_activation(str(written))
    return str(written)


@dataclass(frozen=True)
class ModelSettings(Settings):
    """The keys of a model yaml other than `backbone`, `head`, `anchors` and `scales`.

    Nothing reads `nc` and `ch`. They are accepted and checked so that YOLOv5's yamls load as they are.
    """

    nc: int = setting(80, "the number of classes; training uses the dataset's count instead", least=1)
    depth_multiple: float = setting(1.0, "scales each layer's number of repeats", above=0, most=10)
    width_multiple: float = setting(1.0, "scales each layer's channels", above=0, most=10)
    max_channels: int | None = setting(None, "caps each layer's channels, before they are scaled", least=1)
    scale: str | None = setting(None, "the line of 'scales' that sets the three keys above")
    ch: int = setting(3, "the number of input channels; every image is read as RGB", least=3, most=3)
    activation: str = setting("nn.SiLU()", "the activation of every Conv", parse=_checked_activation)
    head_activation: str | None = setting(None, "the activation under 'head:', if another", parse=_checked_activation)
    # Only an anchor-free head reads these.
    reg_max: int = setting(16, "the bins for each side of a box; 1 predicts the distance itself", least=1, most=256)
    end2end: bool = setting(False, "add the one-to-one head, which needs no NMS")
    separable: bool | None = setting(None, "depthwise class towers; default: if the model has a C3k2")
    class_width: int | None = setting(None, "the class towers' channels; default: by the classes", least=1, most=16_384)


SPEC_KEYS = ("backbone", "head", "anchors", "scales", *(entry.key for entry in entries(ModelSettings)))


@dataclass(frozen=True)
class LayerSpec:
    """One `[from, number, module, args]` line of a model yaml."""

    index: int  # counted from 0 through the backbone and the head
    name: str | None
    sources: tuple[int, ...]  # the indices of the layers in `from`
    takes_list: bool  # `from` is a list, and so is the module's input
    repeats: int  # `number`, scaled by depth_multiple
    module: str
    args: tuple[Any, ...]
    in_head: bool  # it is listed under `head:`, which holds the neck too

    def __str__(self) -> str:
        if self.name:
            return f"layer {self.index} ({self.module}, '{self.name}')"
        return f"layer {self.index} ({self.module})"


@dataclass(frozen=True)
class ModelSpec:
    """A checked model yaml, from which a `Network` is built."""

    origin: str  # names the yaml in messages
    document: dict[str, Any]  # the yaml as written, for checkpoints
    settings: ModelSettings
    anchors: Anchors | int  # a number is a count per level, to be fitted to the dataset
    layers: tuple[LayerSpec, ...]  # the last is the detection head

    @property
    def has_pretrained_backbone(self) -> bool:
        """Tell whether a layer is a timm backbone that starts from timm's weights."""
        return any(layer.module == "Timm" and layer.args[1:2] != (False,) for layer in self.layers)

    @property
    def body(self) -> tuple[tuple[LayerSpec, ...], float]:
        """Return the layers before the head and their width. Their names are left out, as they change nothing."""
        return tuple(replace(layer, name=None) for layer in self.layers[:-1]), self.settings.width_multiple

    @property
    def is_anchor_free(self) -> bool:
        """Tell whether the yaml is written for an anchor-free head, as Ultralytics' are."""
        return _is_anchor_free(self.layers[-1])

    @property
    def has_separable_head(self) -> bool:
        """Tell whether an anchor-free head's class towers are depthwise, as they are from YOLO11 on."""
        if self.settings.separable is None:
            return any(layer.module == "C3k2" for layer in self.layers)
        return self.settings.separable

    def activation_of(self, layer: LayerSpec) -> str:
        """Return the activation of that layer's Conv blocks, as the yaml writes it."""
        if layer.in_head and self.settings.head_activation:
            return self.settings.head_activation
        return self.settings.activation

    def anchors_for(self, strides: Sequence[int]) -> Anchors:
        """Return the yaml's anchors for levels of those strides, or stand-ins if it gives only a count."""
        written = square_anchors(self.anchors, strides) if isinstance(self.anchors, int) else np.array(self.anchors)
        return by_stride(written, strides)

    def refers_by_name(self, index: int, source: int) -> bool:
        """Tell whether the 'from' of layer `index` gives layer `source` by its name, and not by a number."""
        written = _written_layers(self.document)[index][0]
        return source < len(self.layers) and self.layers[source].name in _as_list(written)


def read_model_spec(cfg: Path) -> ModelSpec:
    """Read the model yaml at that path, or the bundled one of that name. yolo11s.yaml is yolo11.yaml at scale s."""
    return parse_model_spec(read_model_yaml(cfg), str(cfg))


def with_anchors(spec: ModelSpec, anchors: object) -> ModelSpec:
    """Return the same model with other anchors, also where the yaml writes its anchors in the head's own layer."""
    if spec.is_anchor_free:
        return parse_model_spec(spec.document | {"anchors": anchors}, spec.origin)
    *neck, head = spec.document["head"]
    sources, repeats, module, args, *name = head
    head = [sources, repeats, module, [args[0], "anchors"], *name]
    return parse_model_spec(spec.document | {"anchors": anchors, "head": [*neck, head]}, spec.origin)


def parse_model_spec(document: Mapping[str, Any], origin: str) -> ModelSpec:
    """Check the content of a model yaml. Each error starts with `origin`."""
    try:
        _refuse_other_tasks(document)
        _check_keys(document)
        settings = pick(ModelSettings, {**document, **scale_settings(document)})
        layers = _parse_layers(document, settings.depth_multiple)
        _check_wiring(layers)
        if _is_anchor_free(layers[-1]):
            layers = tuple(_as_ultralytics_reads(layer, settings.scale) for layer in layers)
        anchors = _head_anchors(document, layers[-1])
    except IoULabError as error:
        raise IoULabError(f"{origin}: {error}") from None
    return ModelSpec(origin, dict(document), settings, anchors, layers)


def _refuse_other_tasks(document: Mapping[str, Any]) -> None:
    """Name the task of a yaml that is no detector's. This comes first, as such a yaml has keys of its own."""
    match document.get("head"):
        case [*_, [_, _, str(module), *_]]:
            for task in OTHER_TASKS:
                if task.in_yaml in module:  # as in Segment26 and YOLOESegment
                    raise IoULabError(f"it is {task.description}. IoULab trains only detectors of upright boxes.")


def _check_keys(document: Mapping[str, Any]) -> None:
    for section in ("backbone", "head"):
        if not isinstance(document.get(section), list) or not document[section]:
            raise IoULabError(f"a model yaml needs '{section}:' with layers of [from, number, module, args].")
    for key in document:
        if key not in SPEC_KEYS:
            raise IoULabError(f"unknown key '{key}'.{suggestion(key, SPEC_KEYS)} Known: {', '.join(SPEC_KEYS)}.")
    if len(_written_layers(document)) > LAYER_LIMIT:
        raise IoULabError(f"a model may have at most {LAYER_LIMIT} layers.")


def _written_layers(document: Mapping[str, Any]) -> list[Any]:
    return [*document["backbone"], *document["head"]]


def _as_list(written: Any) -> list[Any]:
    return written if isinstance(written, list) else [written]


def _parse_layers(document: Mapping[str, Any], depth_multiple: float) -> tuple[LayerSpec, ...]:
    layers: list[LayerSpec] = []
    for index, written in enumerate(_written_layers(document)):
        try:
            layers.append(_parse_layer(written, layers, depth_multiple, in_head=index >= len(document["backbone"])))
        except IoULabError as error:
            raise IoULabError(f"layer {index}, {_as_yaml(written)}: {error}") from None
    return tuple(layers)


def _as_yaml(written: Any) -> str:
    return f"[{', '.join(map(_as_yaml, written))}]" if isinstance(written, list) else str(written)


def _parse_layer(written: Any, earlier: list[LayerSpec], depth_multiple: float, in_head: bool) -> LayerSpec:
    if not isinstance(written, list) or len(written) not in (4, 5) or not isinstance(written[3], list):
        raise IoULabError("a layer is [from, number, module, [args]], and may end with a name.")
    written_from, number, module, args = written[:4]
    name = str(written[4]) if len(written) == 5 else None
    if name is not None and (not name.isidentifier() or any(layer.name == name for layer in earlier)):
        raise IoULabError(f"the name '{name}' must be one word that starts with a letter and names no other layer.")
    sources = tuple(_parse_source(str(source), earlier) for source in _as_list(written_from))
    if not sources:
        raise IoULabError("'from' names no layer.")
    repeats = convert(number, int, Rule("", least=1, most=100))
    if repeats > 1:
        repeats = max(round(repeats * depth_multiple), 1)
    return LayerSpec(
        index=len(earlier),
        name=name,
        sources=sources,
        takes_list=isinstance(written_from, list),
        repeats=repeats,
        module=str(module),
        args=tuple(map(_parse_argument, args)),
        in_head=in_head,
    )


def _parse_source(written: str, earlier: list[LayerSpec]) -> int:
    """Return the index of the layer that a name, an index or a negative offset in 'from' means."""
    index_by_name = {layer.name: layer.index for layer in earlier if layer.name}
    if written in index_by_name:
        return index_by_name[written]
    if not re.fullmatch(r"-?\d{1,9}", written):
        raise IoULabError(f"no earlier layer is named '{written}'.{suggestion(written, index_by_name)}")
    index = int(written)
    if index < 0:
        index += len(earlier)
    is_the_image = index == IMAGE and not earlier
    if not (is_the_image or 0 <= index < len(earlier)):
        raise IoULabError(f"'from' is {written}, which is not an earlier layer.")
    return index


def _parse_argument(written: Any) -> Any:
    """Turn text into None, a bool or a Python literal. Any other text, such as 'nearest', stays text."""
    if isinstance(written, list):
        return [_parse_argument(item) for item in written]
    if not isinstance(written, str):
        return written
    word = written.lower()
    if word in NONE_WORDS:
        return None
    if word.isalpha() and word in TRUTH:
        return TRUTH[word]
    try:
        return ast.literal_eval(written[:LITERAL_LENGTH_LIMIT])
    except (ValueError, SyntaxError, TypeError):
        return written


def _check_wiring(layers: tuple[LayerSpec, ...]) -> None:
    if [layer for layer in layers if layer.module == HEAD] != [layers[-1]]:
        raise IoULabError(f"the last layer, and no other, must be {HEAD}.")
    used = {source for layer in layers for source in layer.sources}
    for layer in layers[:-1]:
        if layer.index not in used:
            raise IoULabError(
                f"no layer takes the output of {layer}. After inserting or removing a layer, renumber each later "
                "'from'. Or name the layers, and refer to them by name."
            )


def _is_anchor_free(head: LayerSpec) -> bool:
    return len(head.args) == 1


def _as_ultralytics_reads(layer: LayerSpec, scale: str | None) -> LayerSpec:
    """Apply the two rules of Ultralytics' yamls that no layer states."""
    if layer.module == "C3k2" and scale in C3K_SCALES and layer.args:
        return dataclasses.replace(layer, args=(layer.args[0], True, *layer.args[2:]))
    if layer.module == "Bottleneck":
        return dataclasses.replace(layer, module="Bottleneck3x3")
    return layer


def _head_anchors(document: Mapping[str, Any], head: LayerSpec) -> Anchors | int:
    written = head.args[1] if len(head.args) == 2 else None
    if written == "anchors":
        written = document.get("anchors")
    if _is_anchor_free(head):
        written = document.get("anchors", FITTED_ANCHORS)
    if written is None:
        raise IoULabError(f"{head} needs the arguments [nc], or [nc, anchors] and an 'anchors:' key in the file.")
    try:
        anchors = parse_anchors(written)
    except IoULabError as error:
        raise IoULabError(f"anchors: {error}") from None
    if len(head.sources) > LEVEL_LIMIT:
        raise IoULabError(f"{head} takes {len(head.sources)} levels; the limit is {LEVEL_LIMIT}.")
    if not isinstance(anchors, int) and len(anchors) != len(head.sources):
        raise IoULabError(f"{head} takes {len(head.sources)} layers, but 'anchors' has {len(anchors)} levels.")
    return anchors
