"""The box losses: a few lines each over shared geometry. docs/losses.md gives the formulas.

Only tensor methods are used, so that a hyp file is checked against these names without importing torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from ioulab.schema import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

VANISHING = 1e-12  # a length or area below this counts as none


@dataclass(frozen=True)
class Constants(Settings):
    """The constants in the formulas. Each is a hyp key."""

    focal_eiou_gamma: float = setting(0.5, "power of the IoU that weights each pair in focal_eiou", least=0)


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Division in which 0/0 is 0. An added epsilon would bend small boxes' values and blow up their gradients."""
    return numerator / (denominator + (denominator < VANISHING))


def area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


class Pairs:
    """Geometry of predictions and their targets, both (..., 4) pixel xyxy. Sizes and offsets are (..., 2)."""

    def __init__(self, pred: Tensor, target: Tensor, constants: Constants) -> None:
        self.pred, self.target, self.constants = pred, target, constants
        self.low, self.high = pred[..., :2], pred[..., 2:]
        self.target_low, self.target_high = target[..., :2], target[..., 2:]
        self.size, self.target_size = self.high - self.low, self.target_high - self.target_low
        overlap = area((self.high.minimum(self.target_high) - self.low.maximum(self.target_low)).relu())
        self.union = area(self.size) + area(self.target_size) - overlap
        self.iou = ratio(overlap, self.union)

    @cached_property
    def enclosing(self) -> Tensor:
        """Size of the smallest box around both."""
        return self.high.maximum(self.target_high) - self.low.minimum(self.target_low)

    @cached_property
    def offset(self) -> Tensor:
        """From the target's centre to the prediction's."""
        return (self.low - self.target_low + (self.high - self.target_high)) / 2

    @cached_property
    def distance2(self) -> Tensor:
        return self.offset.square().sum(-1)

    @cached_property
    def diagonal2(self) -> Tensor:
        return self.enclosing.square().sum(-1)


Formula = Callable[[Pairs], "Tensor"]


def empty_share(pairs: Pairs) -> Tensor:
    """GIoU's term: the share of the enclosing box that neither box covers."""
    enclosing = area(pairs.enclosing)
    return ratio(enclosing - pairs.union, enclosing)


def centre_distance(pairs: Pairs) -> Tensor:
    """DIoU's term."""
    return ratio(pairs.distance2, pairs.diagonal2)


def aspect_gap(pairs: Pairs) -> Tensor:
    """CIoU's term."""
    gap = 4 / math.pi**2 * (_aspect_angle(pairs.target_size) - _aspect_angle(pairs.size)).square()
    return ratio(gap, 1 - pairs.iou + gap).detach() * gap


def _aspect_angle(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return width.atan2(height + (width + height < VANISHING))


def _side_gap(axis: int) -> Formula:
    """EIoU's term for the width (0) or the height (1)."""
    return lambda pairs: ratio((pairs.size - pairs.target_size)[..., axis], pairs.enclosing[..., axis]).square()


# The classic five are 1 - IoU plus these terms.
PENALTIES: dict[str, tuple[Formula, ...]] = {
    "iou": (),
    "giou": (empty_share,),
    "diou": (centre_distance,),
    "ciou": (centre_distance, aspect_gap),
    "eiou": (centre_distance, _side_gap(0), _side_gap(1)),
}


def classic(name: str) -> Formula:
    return lambda pairs: sum((penalty(pairs) for penalty in PENALTIES[name]), start=1 - pairs.iou)


def focal_weight(pairs: Pairs) -> Tensor:
    # With a gradient this weight would push poorly matched boxes apart.
    return pairs.iou.detach().pow(pairs.constants.focal_eiou_gamma)


@dataclass(frozen=True)
class Kind:
    """A box loss: `formula`, times `focus` where it has one."""

    formula: Formula
    focus: Formula | None = None
    focus_averages_one: bool = False  # in training, over each level's positives
    constants: tuple[str, ...] = ()  # the `Constants` that it reads


KINDS: dict[str, Kind] = {
    **{name: Kind(classic(name)) for name in PENALTIES},
    "focal_eiou": Kind(classic("eiou"), focal_weight, focus_averages_one=True, constants=("focal_eiou_gamma",)),
}
