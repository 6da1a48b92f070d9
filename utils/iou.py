"""The box losses: a few lines each over shared geometry. docs/losses.md gives the formulas.

Only tensor methods are used, so that a hyp file is checked against these names without importing torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from ioulab.errors import SettingError
from ioulab.schema import Settings, setting

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.utils.plugin_loss import PluginLoss

VANISHING = 1e-12  # a length or area below this counts as none


@dataclass(frozen=True)
class Constants(Settings):
    """The constants in the formulas. Each is a hyp key."""

    focal_eiou_gamma: float = setting(0.5, "power of the IoU that weights each pair in focal_eiou", least=0)
    wiou_alpha: float = setting(1.9, "base of wiou3's focusing curve", above=0)
    wiou_delta: float = setting(3.0, "outlier degree at which wiou3's weight is 1", above=0)
    shape_scale: float = setting(0.0, "how much shape_iou weighs the target's longer side", least=0, most=5)
    piou_lambda: float = setting(1.3, "width of piou2's attention curve", above=0)
    nwd_pixels: float = setting(12.8, "nwd's distance constant, in pixels", above=0)
    inner_ratio: float = setting(0.7, "scale of the auxiliary boxes of inner_*", above=0)
    focaler_low: float = setting(0.0, "IoU up to which focaler_* counts none", least=0, below=1)
    focaler_high: float = setting(0.95, "IoU from which focaler_* counts all", above=0, most=1)
    alpha_power: float = setting(3.0, "power of alpha_*", above=0)
    plugin_values: ClassVar[Mapping[str, Any]] = {}  # of plugins' own keys; `set_plugin_values` sets it on an instance

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.focaler_low >= self.focaler_high:
            raise SettingError("focaler_low", f"must be below focaler_high, which is {self.focaler_high}.")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | dict(self.plugin_values)


@dataclass(frozen=True)
class Context:
    """The values other than the boxes that a formula may read."""

    constants: Constants
    input_size: tuple[int, int] = (640, 640)
    mean_iou_loss: Tensor | float = 1.0  # the running mean of 1 - IoU, for WIoU's weight


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0/0 as 0. An added epsilon would bend small boxes' values and blow up their gradients."""
    is_zero = denominator < VANISHING
    return numerator / (denominator + is_zero)


def power(base: Tensor, exponent: float) -> Tensor:
    """Raise to a power, with a gradient of 0 at 0. A root's own gradient is infinite there."""
    return base.clamp(min=VANISHING).pow(exponent) * (base >= VANISHING)


def area(size: Tensor) -> Tensor:
    """Return the area of (..., 2) widths and heights."""
    return size[..., 0] * size[..., 1]


class Pairs:
    """Holds the geometry of predictions and targets, both (..., 4) pixel xyxy. Sizes and offsets are (..., 2)."""

    def __init__(self, pred: Tensor, target: Tensor, context: Context) -> None:
        self.pred = pred
        self.target = target
        self.context = context
        self.constants = context.constants
        self.low = pred[..., :2]  # the top-left corner
        self.high = pred[..., 2:]  # the bottom-right corner
        self.target_low = target[..., :2]
        self.target_high = target[..., 2:]
        self.size = self.high - self.low
        self.target_size = self.target_high - self.target_low
        overlap = area((self.high.minimum(self.target_high) - self.low.maximum(self.target_low)).relu())
        self.union = area(self.size) + area(self.target_size) - overlap
        self.iou = ratio(overlap, self.union)

    @cached_property
    def enclosing(self) -> Tensor:
        """Return the size of the smallest box around both boxes."""
        return self.high.maximum(self.target_high) - self.low.minimum(self.target_low)

    @cached_property
    def offset(self) -> Tensor:
        """Return the offset from the target's centre to the prediction's."""
        return (self.low - self.target_low + (self.high - self.target_high)) / 2

    @cached_property
    def squared_distance(self) -> Tensor:
        """Return the squared distance between the centres."""
        return self.offset.square().sum(-1)

    @cached_property
    def squared_diagonal(self) -> Tensor:
        """Return the squared diagonal of the enclosing box."""
        return self.enclosing.square().sum(-1)

    @cached_property
    def size_gap(self) -> Tensor:
        """Return the difference of the widths and of the heights, each as a share of the larger."""
        return ratio((self.size - self.target_size).abs(), self.size.maximum(self.target_size))


Formula = Callable[[Pairs], "Tensor"]


def empty_share(pairs: Pairs) -> Tensor:
    """Return GIoU's term: the share of the enclosing box that neither box covers."""
    enclosing = area(pairs.enclosing)
    return ratio(enclosing - pairs.union, enclosing)


def centre_distance(pairs: Pairs) -> Tensor:
    """Return DIoU's term: the squared distance between the centres, over the squared enclosing diagonal."""
    return ratio(pairs.squared_distance, pairs.squared_diagonal)


def aspect_gap(pairs: Pairs) -> Tensor:
    """Return CIoU's term: the difference in aspect ratio, times a weight that has no gradient."""
    gap = 4 / math.pi**2 * (_aspect_angle(pairs.target_size) - _aspect_angle(pairs.size)).square()
    return ratio(gap, 1 - pairs.iou + gap).detach() * gap


def _aspect_angle(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    has_no_size = width + height < VANISHING  # the gradient of atan2(0, 0) is NaN
    return width.atan2(height + has_no_size)


def _side_gap(axis: int) -> Formula:
    """Return the formula of EIoU's term for the width (axis 0) or the height (axis 1)."""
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
    """Return the formula of one of the classic five losses."""
    return lambda pairs: sum((penalty(pairs) for penalty in PENALTIES[name]), start=1 - pairs.iou)


def focal_weight(pairs: Pairs) -> Tensor:
    """Return Focal-EIoU's weight, which is a power of the IoU."""
    # With a gradient this weight would push poorly matched boxes apart.
    return pairs.iou.detach().pow(pairs.constants.focal_eiou_gamma)


def siou(pairs: Pairs) -> Tensor:
    """Return the SIoU loss: 1 - IoU, plus a distance cost that depends on the angle, plus a shape cost."""
    angle = 2 - 2 * ratio(area(pairs.offset).abs(), pairs.squared_distance)
    distance = (1 - (-angle[..., None] * ratio(pairs.offset, pairs.enclosing).square()).exp()).sum(-1)
    shape = (1 - (-pairs.size_gap).exp()).pow(4).sum(-1)
    return 1 - pairs.iou + (distance + shape) / 2


def wiou1(pairs: Pairs) -> Tensor:
    """Return the Wise-IoU v1 loss: 1 - IoU, made larger by the distance between the centres."""
    return ratio(pairs.squared_distance, pairs.squared_diagonal.detach()).exp() * (1 - pairs.iou)


def _outlier_degree(pairs: Pairs) -> Tensor:
    """Return each pair's 1 - IoU as a multiple of its running mean."""
    return (1 - pairs.iou.detach()).relu() / pairs.context.mean_iou_loss


def wiou2_weight(pairs: Pairs) -> Tensor:
    """Return Wise-IoU v2's weight, which grows with the outlier degree."""
    return _outlier_degree(pairs).sqrt()


def wiou3_weight(pairs: Pairs) -> Tensor:
    """Return Wise-IoU v3's weight, which is low both for very good boxes and for outliers."""
    beta = _outlier_degree(pairs)
    alpha = pairs.constants.wiou_alpha
    delta = pairs.constants.wiou_delta
    return beta / delta * ((delta - beta) * math.log(alpha)).exp()


def mpdiou(pairs: Pairs) -> Tensor:
    """Return the MPDIoU loss: 1 - IoU, plus the squared corner distances over the input's squared diagonal."""
    width, height = pairs.context.input_size
    return 1 - pairs.iou + (pairs.pred - pairs.target).square().sum(-1) / (width**2 + height**2)


def shape_iou(pairs: Pairs) -> Tensor:
    """Return the Shape-IoU loss, whose distance and shape costs are weighted by the target's sides."""
    sides = pairs.target_size.clamp(min=math.sqrt(VANISHING)).pow(pairs.constants.shape_scale)
    weights = 2 * (sides / sides.sum(-1, keepdim=True)).flip(-1)  # each axis is weighted by the other side
    distance = ratio((weights * pairs.offset.square()).sum(-1), pairs.squared_diagonal)
    shape = (1 - (-weights * pairs.size_gap).exp()).pow(4).sum(-1)
    return 1 - pairs.iou + distance + shape / 2


def _edge_gap(pairs: Pairs) -> Tensor:
    """Return the mean distance between matching edges, as a share of the target's size."""
    gaps = (pairs.low - pairs.target_low).abs() + (pairs.high - pairs.target_high).abs()
    return ratio(gaps, pairs.target_size).sum(-1) / 4


def piou(pairs: Pairs) -> Tensor:
    """Return the Powerful-IoU loss: 1 - IoU, plus a penalty for the distances between matching edges."""
    return 2 - pairs.iou - (-_edge_gap(pairs).square()).exp()


def piou2_weight(pairs: Pairs) -> Tensor:
    """Return Powerful-IoU v2's weight, which is highest for boxes of medium quality."""
    quality = pairs.constants.piou_lambda * (-_edge_gap(pairs)).exp()
    return 3 * quality * (-quality.square()).exp()


def nwd(pairs: Pairs) -> Tensor:
    """Return 1 minus the normalised Wasserstein distance, which treats each box as a Gaussian."""
    squared_wasserstein = pairs.squared_distance + (pairs.size - pairs.target_size).square().sum(-1) / 4
    return 1 - (-power(squared_wasserstein, 0.5) / pairs.constants.nwd_pixels).exp()


def inner(name: str) -> Formula:
    """Return the formula of that loss, with its IoU taken between both boxes scaled about their own centres."""

    def formula(pairs: Pairs) -> Tensor:
        share = (1 + pairs.constants.inner_ratio) / 2  # each edge is a blend of itself and the opposite one
        pred = pairs.pred.roll(2, -1).lerp(pairs.pred, share)
        target = pairs.target.roll(2, -1).lerp(pairs.target, share)
        return BOX_LOSSES[name].formula(pairs) + pairs.iou - Pairs(pred, target, pairs.context).iou

    return formula


def focaler(name: str) -> Formula:
    """Return the formula of that loss, with the IoU from focaler_low to focaler_high stretched to 0..1."""

    def formula(pairs: Pairs) -> Tensor:
        low = pairs.constants.focaler_low
        high = pairs.constants.focaler_high
        return BOX_LOSSES[name].formula(pairs) + pairs.iou - ((pairs.iou - low) / (high - low)).clamp(0, 1)

    return formula


def alpha(name: str) -> Formula:
    """Return the formula of one of the classic five, with the IoU and each term raised to a power."""

    def formula(pairs: Pairs) -> Tensor:
        exponent = pairs.constants.alpha_power
        return sum((power(term(pairs), exponent) for term in PENALTIES[name]), start=1 - power(pairs.iou, exponent))

    return formula


@dataclass(frozen=True)
class BoxLossSpec:
    """A box loss: `formula`, times `focus` where it has one."""

    formula: Formula
    focus: Formula | None = None
    focus_averages_one: bool = False  # in training, `focus` is scaled to a mean of 1 over each level's positives
    constants: tuple[str, ...] = ()  # the hyp keys that it reads: `Constants`, or a plugin's own
    plugin: str | None = None  # the name of the file that defines it
    plugin_loss: PluginLoss | None = None  # which `formula` is, or modifies


@dataclass(frozen=True)
class Modifier:
    """A prefix that makes a new box loss from another, as 'inner' does in inner_ciou."""

    modify: Callable[[str], Formula]  # takes the other loss's name
    constants: tuple[str, ...]  # the `Constants` that it reads
    applies_to: tuple[str, ...]  # of the built-in losses

    def spec_for(self, name: str) -> BoxLossSpec:
        """Return the loss that this prefix makes from the loss of that name."""
        base = BOX_LOSSES[name]
        return replace(base, formula=self.modify(name), constants=base.constants + self.constants)


BOX_LOSSES: dict[str, BoxLossSpec] = {
    **{name: BoxLossSpec(classic(name)) for name in PENALTIES},
    "focal_eiou": BoxLossSpec(classic("eiou"), focal_weight, focus_averages_one=True, constants=("focal_eiou_gamma",)),
    "siou": BoxLossSpec(siou),
    "wiou1": BoxLossSpec(wiou1),
    "wiou2": BoxLossSpec(wiou1, wiou2_weight),
    "wiou3": BoxLossSpec(wiou1, wiou3_weight, constants=("wiou_alpha", "wiou_delta")),
    "mpdiou": BoxLossSpec(mpdiou),
    "shape_iou": BoxLossSpec(shape_iou, constants=("shape_scale",)),
    "piou": BoxLossSpec(piou),
    "piou2": BoxLossSpec(piou, piou2_weight, constants=("piou_lambda",)),
    "nwd": BoxLossSpec(nwd, constants=("nwd_pixels",)),
}
_IOU_PLUS_PENALTY = (*PENALTIES, "siou", "mpdiou", "shape_iou", "piou")
MODIFIERS = {
    "inner": Modifier(inner, ("inner_ratio",), _IOU_PLUS_PENALTY),
    "focaler": Modifier(focaler, ("focaler_low", "focaler_high"), _IOU_PLUS_PENALTY),
    "alpha": Modifier(alpha, ("alpha_power",), tuple(PENALTIES)),
}
BOX_LOSSES |= {
    f"{prefix}_{name}": modifier.spec_for(name)
    for prefix, modifier in MODIFIERS.items()
    for name in modifier.applies_to
}
