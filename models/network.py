"""A network built from a model yaml."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ioulab.errors import IoULabError, first_line, suggestion
from ioulab.models.blocks import Conv
from ioulab.models.heads.base import Head
from ioulab.models.heads.registry import head_kind
from ioulab.models.registry import BLOCKS
from ioulab.models.spec import IMAGE, LayerSpec, ModelSpec, parse_activation
from ioulab.utils.head_spec import Anchors, HeadSpec

PROBE_SIZE = 128  # also the largest stride that a model can have
CHANNEL_LIMIT = 16_384


class Network(nn.Module):
    """Each layer is run on a blank image as it is built, which gives its channels and stride and finds miswiring."""

    def __init__(self, spec: ModelSpec, classes: int, head: str, anchors: Anchors | None = None) -> None:
        """`head` is a name in the registry of heads. `anchors` replace the yaml's, level by level."""
        super().__init__()
        self.spec = spec
        self.layers = nn.ModuleList()
        probes: dict[int, Any] = {IMAGE: torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)}
        for layer in spec.layers:
            try:
                if layer is spec.layers[-1]:
                    features = [probes[source] for source in layer.sources]
                    self.head = _build_head(spec, features, classes, head, anchors)
                else:
                    module, probes[layer.number] = _build_layer(spec, layer, _input_of(layer, probes))
                    self.layers.append(module)
            except Exception as error:  # noqa: BLE001, a layer's arguments and a plugin's block can raise anything
                inputs = ", ".join(_describe(spec, source, probes[source]) for source in layer.sources)
                raise IoULabError(
                    f"{spec.origin}: {layer}: {first_line(error).rstrip('.')}. It takes {inputs}."
                ) from None
        self.stride = max(_stride(probe) for probe in probes.values() if isinstance(probe, Tensor))
        self.last_reader = {source: layer.number for layer in spec.layers for source in layer.sources}
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """Turn (batch, 3, height, width) RGB in 0..1 into the head's raw predictions."""
        raw: Tensor = self.head(self.features(images))
        return raw

    def features(self, images: Tensor) -> list[Tensor]:
        """What the head takes, level by level."""
        outputs = {IMAGE: images}
        for layer, module in zip(self.spec.layers, self.layers, strict=False):
            outputs[layer.number] = module(_input_of(layer, outputs))
            for source in layer.sources:
                if self.last_reader[source] == layer.number:
                    outputs.pop(source, None)
        return [outputs[source] for source in self.spec.layers[-1].sources]

    def fused(self) -> Network:
        """A copy for inference only."""
        network = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(network.modules()):
            if isinstance(module, Conv):
                module.fuse()
        return network

    def plugin_blocks(self) -> dict[str, str]:
        """Those that it uses, each with the name of the file that defines it."""
        return {layer.module: file for layer in self.spec.layers[:-1] if (file := BLOCKS[layer.module].plugin)}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


def _check_join(layer: LayerSpec, probe: Any) -> None:
    if layer.module == "Concat" and (not layer.joins or len({one.shape[2:] for one in probe}) > 1):
        raise IoULabError("it needs a list of layers with one stride. Check the layer's 'from'.")


def _input_of(layer: LayerSpec, outputs: dict[int, Any]) -> Any:
    return [outputs[source] for source in layer.sources] if layer.joins else outputs[layer.sources[0]]


def _stride(probe: Tensor) -> int:
    return PROBE_SIZE // probe.shape[-1]


def _describe(spec: ModelSpec, source: int, probe: Any) -> str:
    if source == IMAGE:
        return "the image"
    shape = f" with {probe.shape[1]} channels at stride {_stride(probe)}" if isinstance(probe, Tensor) else ""
    return f"{spec.layers[source]}{shape}"


@torch.no_grad()
def _build_layer(spec: ModelSpec, layer: LayerSpec, probe: Any) -> tuple[nn.Module, Any]:
    if layer.module not in BLOCKS:
        raise IoULabError(
            f"unknown module.{suggestion(layer.module, BLOCKS)} Known: {', '.join(BLOCKS)}; or use --plugin."
        )
    _check_join(layer, probe)
    block, args = BLOCKS[layer.module], list(layer.args)
    if block.has_width and args:
        if not block.plugin and any(isinstance(arg, str) for arg in args[1:]):
            raise IoULabError(f"its arguments are numbers, True, False or None, not {layer.args[1:]}.")
        if not isinstance(args[0], int | float) or not 0 < args[0] <= CHANNEL_LIMIT:
            raise IoULabError(f"the first argument is the channel count, from 1 to {CHANNEL_LIMIT:,}.")
        args[0] = math.ceil(args[0] * spec.header.width_multiple / 8) * 8
    if block.repeats_inside:
        args.insert(1, layer.repeats)
    copies = []
    for _ in range(1 if block.repeats_inside else layer.repeats):
        module = block.build(_channels(probe), *args) if block.takes_channels else block.build(*args)
        _set_activation(module, (layer.in_head and spec.header.head_activation) or spec.header.activation)
        probe = module.eval()(probe)
        copies.append(module)
    return copies[0] if len(copies) == 1 else nn.Sequential(*copies), probe


def _channels(probe: Any) -> Any:
    if isinstance(probe, dict):
        raise IoULabError(
            "a Timm layer gives several maps: pick one with a Feature layer, as in [-1, 1, Feature, [32]]."
        )
    return [_channels(one) for one in probe] if isinstance(probe, list) else probe.shape[1]


def _set_activation(block: nn.Module, written: str) -> None:
    name, args = parse_activation(written)
    for module in block.modules():
        if isinstance(module, Conv) and not isinstance(module.activation, nn.Identity):
            module.activation = getattr(nn, name)(*args)


def _build_head(spec: ModelSpec, probes: list[Tensor], classes: int, name: str, anchors: Anchors | None) -> Head:
    if any(PROBE_SIZE % probe.shape[-1] or probe.shape[-1] != probe.shape[-2] for probe in probes):
        raise IoULabError("each level's map must be the image's size divided by a power of two. Check the paddings.")
    strides = tuple(_stride(probe) for probe in probes)
    if len(set(strides)) < len(strides):
        raise IoULabError("two levels have the same stride. Check the layer's 'from'.")
    channels = [probe.shape[1] for probe in probes]
    head = head_kind(name).module_class()(
        channels, classes, HeadSpec(strides, anchors or spec.anchors_for(strides), name)
    )
    _set_activation(head, spec.header.head_activation or spec.header.activation)
    return head
