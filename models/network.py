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
from ioulab.models.layer_seeds import LayerSeeds
from ioulab.models.registry import BLOCKS, BlockSpec, plugin_blocks
from ioulab.models.spec import IMAGE, LayerSpec, ModelSettings, ModelSpec, parse_activation
from ioulab.utils.head_spec import Anchors, HeadSpec

PROBE_SIZE = 128  # also the largest stride that a model can have
CHANNEL_LIMIT = 16_384
CHANNEL_MULTIPLE = 8  # scaled channel counts are rounded up to a multiple of this, as in YOLOv5
JOINING = ("Concat", "BiFPN", "BiFPNConcat")


class Network(nn.Module):
    """The layers of a model yaml, and a detection head.

    A blank image is passed through each layer as it is built. The layer's output, its probe, gives the channel count
    and the stride for the next layers, and a layer that is wired wrongly fails at once.
    """

    def __init__(
        self, spec: ModelSpec, classes: int, head: str, anchors: Anchors | None = None, seed: int | None = None
    ) -> None:
        """`head` is a name in the registry of heads. `anchors` replace the yaml's, level by level.

        With a `seed`, a layer's initial weights do not depend on the layers around it.
        """
        super().__init__()
        seeds = LayerSeeds(seed)
        self.spec = spec
        self.layers = nn.ModuleList()
        probes: dict[int, Any] = {IMAGE: torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)}
        for layer in spec.layers:
            try:
                if layer is spec.layers[-1]:
                    features = [probes[source] for source in layer.sources]
                    seeds.start("head")
                    self.head = _build_head(spec, features, classes, head, anchors)
                else:
                    module, probe = _build_layer(spec, layer, _input_of(layer, probes), seeds)
                    self.layers.append(module)
                    probes[layer.index] = probe
            except Exception as error:  # noqa: BLE001, a layer's arguments and a plugin's block can raise anything
                problem = first_line(error).rstrip(".")
                inputs = ", ".join(_describe(spec, source, probes[source]) for source in layer.sources)
                raise IoULabError(f"{spec.origin}: {layer}: {problem}. It takes {inputs}.") from None
        self.stride = max(_stride(probe) for probe in probes.values() if isinstance(probe, Tensor))
        # The last layer that takes each output. After that layer, the output's memory is freed.
        self.last_reader = {source: layer.index for layer in spec.layers for source in layer.sources}
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """Turn (batch, 3, height, width) RGB in 0..1 into the head's raw predictions."""
        raw: Tensor = self.head(self.features(images))
        return raw

    def features(self, images: Tensor) -> list[Tensor]:
        """Run the layers before the head, and return the feature map of each level."""
        outputs = {IMAGE: images}
        for layer, module in zip(self.spec.layers, self.layers, strict=False):
            outputs[layer.index] = module(_input_of(layer, outputs))
            for source in layer.sources:
                if self.last_reader[source] == layer.index:
                    outputs.pop(source, None)
        return [outputs[source] for source in self.spec.layers[-1].sources]

    def fused(self, nms_free: bool = False) -> Network:
        """Return a copy for inference only, with each Conv's BatchNorm folded into its convolution.

        Of a head with two branches, the copy has the one for NMS, or with `nms_free` the other.
        """
        if nms_free and not self.head.has_one_to_one:
            raise IoULabError(
                f"--nms none: {self.spec.origin} has no one-to-one head, so its boxes need NMS. "
                "YOLO26 has one, and so does any anchor-free model that was trained with 'end2end: True' in its yaml."
            )
        network = copy.deepcopy(self).eval().requires_grad_(False)
        network.head.drop_unused_branch(nms_free)
        for module in list(network.modules()):
            if isinstance(module, Conv):
                module.fuse()
        return network

    def plugin_blocks(self) -> dict[str, str]:
        """Return the plugin blocks that the network uses, each with the name of the file that defines it."""
        return dict(plugin_blocks(self.spec))

    def parameter_count(self) -> int:
        """Return the number of parameters, frozen ones included."""
        return sum(parameter.numel() for parameter in self.parameters())


def _input_of(layer: LayerSpec, outputs: dict[int, Any]) -> Any:
    return [outputs[source] for source in layer.sources] if layer.takes_list else outputs[layer.sources[0]]


def _stride(probe: Tensor) -> int:
    return PROBE_SIZE // probe.shape[-1]


def _shapes(probe: Any) -> object:
    """Return the shape of a feature map, or the shapes of several."""
    if isinstance(probe, Tensor):
        return tuple(probe.shape)
    return [_shapes(features) for features in (probe.values() if isinstance(probe, dict) else probe)]


def _describe(spec: ModelSpec, source: int, probe: Any) -> str:
    if source == IMAGE:
        return "the image"
    shape = f" with {probe.shape[1]} channels at stride {_stride(probe)}" if isinstance(probe, Tensor) else ""
    return f"{spec.layers[source]}{shape}"


@torch.no_grad()
def _build_layer(spec: ModelSpec, layer: LayerSpec, probe: Any, seeds: LayerSeeds) -> tuple[nn.Module, Any]:
    """Return the layer's module, and its output for that input."""
    if layer.module not in BLOCKS:
        nearest = suggestion(layer.module, BLOCKS)
        raise IoULabError(f"unknown module.{nearest} Known: {', '.join(BLOCKS)}; or use --plugin.")
    if layer.module in JOINING and not BLOCKS[layer.module].plugin:
        _check_concat(layer, probe)
    block = BLOCKS[layer.module]
    args = _block_arguments(block, layer, spec.settings)
    copies = 1 if block.repeats_inside else layer.repeats
    seeds.start(layer.module, layer.in_head, args, _shapes(probe))
    modules = []
    for _ in range(copies):
        module = block.build(_channels(probe), *args) if block.takes_channels else block.build(*args)
        _set_activation(module, spec.activation_of(layer))
        probe = module.eval()(probe)
        modules.append(module)
    return modules[0] if copies == 1 else nn.Sequential(*modules), probe


def _check_concat(layer: LayerSpec, probes: Any) -> None:
    if not layer.takes_list or len({probe.shape[2:] for probe in probes}) > 1:
        raise IoULabError(f"{layer.module} needs a list of layers with one stride. Check this layer's 'from'.")


def _block_arguments(block: BlockSpec, layer: LayerSpec, settings: ModelSettings) -> list[Any]:
    """Return the layer's arguments, with the channel count scaled and the repeats put in where the block takes them."""
    args = list(layer.args)
    if block.has_width and args:
        if not block.plugin and any(isinstance(arg, str) for arg in args[1:]):
            raise IoULabError(f"its arguments are numbers, True, False or None, not {layer.args[1:]}.")
        if not isinstance(args[0], int | float) or not 0 < args[0] <= CHANNEL_LIMIT:
            raise IoULabError(f"the first argument is the channel count, from 1 to {CHANNEL_LIMIT:,}.")
        capped = min(args[0], settings.max_channels or CHANNEL_LIMIT)
        args[0] = math.ceil(capped * settings.width_multiple / CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
    if block.repeats_inside:
        args.insert(1, layer.repeats)
    return args


def _channels(probe: Any) -> Any:
    """Return the channel count of a feature map, or the counts of a list of them."""
    if isinstance(probe, dict):
        raise IoULabError(
            "a Timm layer gives several feature maps. Pick one with a Feature layer, as in [-1, 1, Feature, [32]]."
        )
    if isinstance(probe, list):
        return [_channels(features) for features in probe]
    return probe.shape[1]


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
        raise IoULabError("two levels have the same stride. Check this layer's 'from'.")
    kind = head_kind(name)
    if not kind.has_anchors:
        anchors = ()
    elif not anchors:
        anchors = spec.anchors_for(strides)
    head_class = kind.module_class()
    head = head_class.build(_channels(probes), classes, HeadSpec(strides, anchors, name), spec)
    _set_activation(head, spec.activation_of(spec.layers[-1]))
    return head
