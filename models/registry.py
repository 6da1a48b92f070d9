"""The module names of a model yaml, and how each one's arguments are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from ioulab.models import attention, blocks, ghost, neck_blocks, split_blocks
from ioulab.models.backbone import Feature, Timm
from ioulab.models.spec import ModelSpec


@dataclass(frozen=True)
class BlockSpec:
    """How a block is built from a layer of a model yaml."""

    build: Callable[..., nn.Module]
    takes_channels: bool = True  # the block is given its input's channel count before the layer's arguments
    has_width: bool = True  # the layer's first argument is a channel count, scaled by width_multiple
    repeats_inside: bool = False  # the block is given the number of repeats after that count, and is built once
    plugin: str | None = None  # the name of the file that defines the block


def _as_written(build: Callable[..., nn.Module]) -> BlockSpec:
    """Describe a block that takes the layer's arguments unchanged, and nothing else."""
    return BlockSpec(build, takes_channels=False, has_width=False)


BLOCKS: dict[str, BlockSpec] = {
    "Conv": BlockSpec(blocks.Conv),
    "Bottleneck": BlockSpec(blocks.Bottleneck),
    "C3": BlockSpec(blocks.C3, repeats_inside=True),
    "C3Ghost": BlockSpec(ghost.C3Ghost, repeats_inside=True),
    "C3TR": BlockSpec(attention.C3TR, repeats_inside=True),
    "BottleneckCSP": BlockSpec(blocks.BottleneckCSP, repeats_inside=True),
    "CSPStage": BlockSpec(blocks.CSPStage, repeats_inside=True),
    "Focus": BlockSpec(blocks.Focus),
    "DWConv": BlockSpec(blocks.DWConv),
    "GhostConv": BlockSpec(ghost.GhostConv),
    "GhostBottleneck": BlockSpec(ghost.GhostBottleneck),
    "SE": BlockSpec(attention.SE),
    "CBAM": BlockSpec(attention.CBAM),
    "SPP": BlockSpec(blocks.SPP),
    "SPPF": BlockSpec(blocks.SPPF),
    "Concat": _as_written(blocks.Concat),
    "Chunk": _as_written(blocks.Chunk),
    "Timm": _as_written(Timm),
    "Feature": _as_written(Feature),
    "nn.BatchNorm2d": BlockSpec(partial(nn.BatchNorm2d, eps=blocks.NORM_EPSILON), has_width=False),
    "nn.Identity": _as_written(nn.Identity),
    "nn.Upsample": _as_written(nn.Upsample),
    "nn.MaxPool2d": _as_written(nn.MaxPool2d),
    "nn.ZeroPad2d": _as_written(nn.ZeroPad2d),
}
# A plugin may not take the names above. It may take those below, as checkpoints from before they were built in do.
RESERVED_NAMES = frozenset(BLOCKS)
BLOCKS |= {
    "Bottleneck3x3": BlockSpec(split_blocks.Bottleneck3x3),
    "C2f": BlockSpec(split_blocks.C2f, repeats_inside=True),
    "C3k": BlockSpec(split_blocks.C3k, repeats_inside=True),
    "C3k2": BlockSpec(split_blocks.C3k2, repeats_inside=True),
    "C2PSA": BlockSpec(split_blocks.C2PSA, repeats_inside=True),
    "ECA": BlockSpec(attention.ECA),
    "CoordAtt": BlockSpec(attention.CoordAtt),
    "SimAM": BlockSpec(attention.SimAM),
    "EMA": BlockSpec(attention.EMA),
    "PConv": BlockSpec(blocks.PConv),
    "BiFPN": BlockSpec(neck_blocks.BiFPN, has_width=False),
    "BiFPNConcat": BlockSpec(neck_blocks.BiFPNConcat, has_width=False),
    "DySample": BlockSpec(neck_blocks.DySample, has_width=False),
}


def plugin_blocks(model: ModelSpec) -> list[tuple[str, str]]:
    """Return the module name and the plugin's file name for each layer that a plugin defines."""
    files = [(layer.module, BLOCKS[layer.module].plugin) for layer in model.layers[:-1]]
    return [(module, file) for module, file in files if file]
