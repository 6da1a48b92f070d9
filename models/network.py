"""A network built from a model yaml."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.errors import IoULabError, first_line, suggestion
from ioulab.models.blocks import Conv
from ioulab.models.catalogue import BLOCKS
from ioulab.models.head import Detect, by_stride, square_anchors
from ioulab.models.spec import IMAGE, ModelSpec, Row, parse_activation
from ioulab.utils.decode import Decode, Layout

PROBE_SIZE = 128  # also the largest stride that a model can have
CHANNEL_LIMIT = 16_384


class Network(nn.Module):
    """Each row is run on a blank image as it is built, which gives its channels and stride and finds miswiring."""

    def __init__(self, spec: ModelSpec, classes: int, decode: Decode) -> None:
        super().__init__()
        self.spec = spec
        self.rows = nn.ModuleList()
        probes: dict[int, Any] = {IMAGE: torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE)}
        for row in spec.rows:
            try:
                if row is spec.rows[-1]:
                    self.head = _build_head(spec, [probes[source] for source in row.sources], classes, decode)
                else:
                    module, probes[row.number] = _build_row(spec, row, _input_of(row, probes))
                    self.rows.append(module)
            except Exception as error:  # noqa: BLE001, a row's arguments and a plugin's block can raise anything
                inputs = ", ".join(_describe(spec, source, probes[source]) for source in row.sources)
                raise IoULabError(
                    f"{spec.origin}: {row}: {first_line(error).rstrip('.')}. It takes {inputs}."
                ) from None
        self.stride = max(_stride(probe) for probe in probes.values() if isinstance(probe, Tensor))
        self.last_reader = {source: row.number for row in spec.rows for source in row.sources}
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) RGB in 0..1, to (batch, slots, 5 + classes) logits."""
        raw: Tensor = self.head(self.features(images))
        return raw

    def features(self, images: Tensor) -> list[Tensor]:
        """What the head takes, level by level."""
        outputs = {IMAGE: images}
        for row, module in zip(self.spec.rows, self.rows, strict=False):
            outputs[row.number] = module(_input_of(row, outputs))
            for source in row.sources:
                if self.last_reader[source] == row.number:
                    outputs.pop(source, None)
        return [outputs[source] for source in self.spec.rows[-1].sources]

    def fused(self) -> Network:
        """A copy for inference only."""
        network = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(network.modules()):
            if isinstance(module, Conv):
                module.fuse()
        return network

    def plugin_blocks(self) -> dict[str, str]:
        """Those that it uses, each with the name of the file that defines it."""
        return {row.module: file for row in self.spec.rows[:-1] if (file := BLOCKS[row.module].plugin)}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


def _check_join(row: Row, probe: Any) -> None:
    if row.module == "Concat" and (not row.joins or len({one.shape[2:] for one in probe}) > 1):
        raise IoULabError("it needs a list of rows with one stride. Check the row's 'from'.")


def _input_of(row: Row, outputs: dict[int, Any]) -> Any:
    return [outputs[source] for source in row.sources] if row.joins else outputs[row.sources[0]]


def _stride(probe: Tensor) -> int:
    return PROBE_SIZE // probe.shape[-1]


def _describe(spec: ModelSpec, source: int, probe: Any) -> str:
    if source == IMAGE:
        return "the image"
    shape = f" with {probe.shape[1]} channels at stride {_stride(probe)}" if isinstance(probe, Tensor) else ""
    return f"{spec.rows[source]}{shape}"


@torch.no_grad()
def _build_row(spec: ModelSpec, row: Row, probe: Any) -> tuple[nn.Module, Any]:
    if row.module not in BLOCKS:
        raise IoULabError(
            f"unknown module.{suggestion(row.module, BLOCKS)} Known: {', '.join(BLOCKS)}; or use --plugin."
        )
    _check_join(row, probe)
    block, args = BLOCKS[row.module], list(row.args)
    if block.has_width and args:
        if not block.plugin and any(isinstance(arg, str) for arg in args[1:]):
            raise IoULabError(f"its arguments are numbers, True, False or None, not {row.args[1:]}.")
        if not isinstance(args[0], int | float) or not 0 < args[0] <= CHANNEL_LIMIT:
            raise IoULabError(f"the first argument is the channel count, from 1 to {CHANNEL_LIMIT:,}.")
        args[0] = math.ceil(args[0] * spec.header.width_multiple / 8) * 8
    if block.repeats_inside:
        args.insert(1, row.repeats)
    copies = []
    for _ in range(1 if block.repeats_inside else row.repeats):
        module = block.build(_channels(probe), *args) if block.takes_channels else block.build(*args)
        _set_activation(module, (row.in_head and spec.header.head_activation) or spec.header.activation)
        probe = module.eval()(probe)
        copies.append(module)
    return copies[0] if len(copies) == 1 else nn.Sequential(*copies), probe


def _channels(probe: Any) -> Any:
    if isinstance(probe, dict):
        raise IoULabError("a Timm row gives several maps: pick one with a Feature row, as in [-1, 1, Feature, [32]].")
    return [_channels(one) for one in probe] if isinstance(probe, list) else probe.shape[1]


def _set_activation(block: nn.Module, written: str) -> None:
    name, args = parse_activation(written)
    for module in block.modules():
        if isinstance(module, Conv) and not isinstance(module.activation, nn.Identity):
            module.activation = getattr(nn, name)(*args)


def _build_head(spec: ModelSpec, probes: list[Tensor], classes: int, decode: Decode) -> Detect:
    if any(PROBE_SIZE % probe.shape[-1] or probe.shape[-1] != probe.shape[-2] for probe in probes):
        raise IoULabError("each level's map must be the image's size divided by a power of two. Check the paddings.")
    strides = tuple(_stride(probe) for probe in probes)
    if len(set(strides)) < len(strides):
        raise IoULabError("two levels have the same stride. Check the row's 'from'.")
    anchors = square_anchors(spec.anchors, strides) if isinstance(spec.anchors, int) else np.array(spec.anchors)
    return Detect([probe.shape[1] for probe in probes], classes, Layout(strides, by_stride(anchors, strides), decode))
