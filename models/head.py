"""The detection head: one 1 x 1 convolution per level."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.utils.boxes import Floats
from ioulab.utils.decode import Anchors, Layout

OBJECTS_PER_PIXEL = 8 / 640**2


class Detect(nn.Module):
    def __init__(self, channels: Sequence[int], classes: int, layout: Layout) -> None:
        super().__init__()
        self.classes, self.layout = classes, layout
        outputs = len(layout.anchors[0]) * (5 + classes)
        self.levels = nn.ModuleList(nn.Conv2d(width, outputs, 1) for width in channels)
        self._start_at_priors()

    @torch.no_grad()
    def _start_at_priors(self) -> None:
        for bias, stride in zip(self.biases(), self.layout.strides, strict=True):
            bias[:, 4] += math.log(OBJECTS_PER_PIXEL * stride**2)
            bias[:, 5:] += math.log(0.6 / max(self.classes - 1, 1))

    def set_anchors(self, anchors: Iterable[Iterable[Sequence[float]]]) -> None:
        levels = tuple(tuple((width, height) for width, height in level) for level in anchors)
        self.layout = dataclasses.replace(self.layout, anchors=levels)

    def biases(self) -> list[Tensor]:
        """Per level, an (anchors, 5 + classes) view."""
        return [cast(Tensor, level.bias).view(-1, 5 + self.classes) for level in self.levels]

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """(batch, slots, 5 + classes) logits, in the slot order of `Grid`."""
        maps = (level(feature) for level, feature in zip(self.levels, features, strict=True))
        return torch.cat([raw.permute(0, 2, 3, 1).reshape(len(raw), -1, 5 + self.classes) for raw in maps], dim=1)


def by_stride(anchors: Floats, strides: Sequence[int]) -> Anchors:
    """Give the levels of (levels, count, 2) anchors to the strides so that the smallest goes with the finest."""
    rising = anchors[anchors.prod(axis=2).mean(axis=1).argsort(kind="stable")]
    ordered = rising[np.argsort(strides, kind="stable").argsort()]
    return tuple(tuple((width, height) for width, height in level) for level in ordered.tolist())


def square_anchors(count: int, strides: Sequence[int]) -> Floats:
    """(levels, count, 2) stand-ins for a yaml that gives only a count, until they are fitted to a dataset."""
    sides = np.outer(strides, np.geomspace(2, 8, count + 2)[1:-1])
    return np.stack((sides, sides), axis=2)
