"""The module names of a model yaml, and how each one's arguments are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from ioulab.models import attention, blocks, ghost
from ioulab.models.backbone import Feature, Timm


@dataclass(frozen=True)
class Block:
    build: Callable[..., nn.Module]
    takes_channels: bool = True  # is given its input's channel count before the layer's arguments
    has_width: bool = True  # the layer's first argument is a channel count, scaled by width_multiple
    repeats_inside: bool = False  # is given the layer's number after that, and is not itself repeated
    plugin: str | None = None  # the name of the file that defines it


def _as_written(build: Callable[..., nn.Module]) -> Block:
    return Block(build, takes_channels=False, has_width=False)


BLOCKS: dict[str, Block] = {
    "Conv": Block(blocks.Conv),
    "Bottleneck": Block(blocks.Bottleneck),
    "C3": Block(blocks.C3, repeats_inside=True),
    "C3Ghost": Block(ghost.C3Ghost, repeats_inside=True),
    "C3TR": Block(attention.C3TR, repeats_inside=True),
    "BottleneckCSP": Block(blocks.BottleneckCSP, repeats_inside=True),
    "CSPStage": Block(blocks.CSPStage, repeats_inside=True),
    "Focus": Block(blocks.Focus),
    "DWConv": Block(blocks.DWConv),
    "GhostConv": Block(ghost.GhostConv),
    "GhostBottleneck": Block(ghost.GhostBottleneck),
    "SE": Block(attention.SE),
    "CBAM": Block(attention.CBAM),
    "SPP": Block(blocks.SPP),
    "SPPF": Block(blocks.SPPF),
    "Concat": _as_written(blocks.Concat),
    "Chunk": _as_written(blocks.Chunk),
    "Timm": _as_written(Timm),
    "Feature": _as_written(Feature),
    "nn.BatchNorm2d": Block(partial(nn.BatchNorm2d, eps=blocks.NORM_EPSILON), has_width=False),
    "nn.Identity": _as_written(nn.Identity),
    "nn.Upsample": _as_written(nn.Upsample),
    "nn.MaxPool2d": _as_written(nn.MaxPool2d),
    "nn.ZeroPad2d": _as_written(nn.ZeroPad2d),
}
