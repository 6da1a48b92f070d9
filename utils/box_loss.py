"""A box loss by name: the object that training holds, and the public function around it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ioulab.errors import IoULabError, suggestion
from ioulab.utils.iou import KINDS, Constants, Pairs, ratio

if TYPE_CHECKING:
    from torch import Tensor


class PairLosses(NamedTuple):
    """One figure per pair."""

    loss: Tensor
    unfocused: Tensor  # the loss before any focusing weight
    iou: Tensor


def parse_box_loss(written: object) -> str:
    """The name as it is listed, from any case and with '-' for '_'."""
    name = str(written).strip().lower().replace("-", "_")
    if name not in KINDS:
        raise IoULabError(f"unknown box loss {written!r}.{suggestion(name, KINDS)} Known: {', '.join(KINDS)}.")
    return name


class BoxLoss:
    def __init__(self, name: str, constants: Constants) -> None:
        self.kind = KINDS[name]
        self.constants = constants

    def __call__(self, pred: Tensor, target: Tensor, levels: Tensor | None = None) -> PairLosses:
        """Boxes are (..., 4) pixel xyxy. In training, `levels` is (pairs, levels) with a 1 at each pair's level."""
        pairs = Pairs(pred, target, self.constants)
        loss = unfocused = self.kind.formula(pairs)
        if self.kind.focus:
            focus = self.kind.focus(pairs)
            if self.kind.focus_averages_one and levels is not None:
                focus = ratio(focus, levels @ ratio(focus @ levels, levels.sum(0)))
            loss = focus * unfocused
        return PairLosses(loss, unfocused, pairs.iou)


def box_loss(pred: Tensor, target: Tensor, kind: str = "ciou", **constants: float) -> Tensor:
    """One loss per pair of (..., 4) pixel xyxy boxes, in float32 (float64 for float64 boxes).

    `kind` is any `box_loss` of a hyp file, and `constants` are that loss's hyp keys.
    """
    if pred.shape[-1:] != (4,) or target.shape[-1:] != (4,):
        raise IoULabError(f"boxes must have shape (..., 4), not {tuple(pred.shape)} and {tuple(target.shape)}.")
    loss = BoxLoss(parse_box_loss(kind), Constants(**constants))
    return loss(_upcast(pred), _upcast(target)).loss


def _upcast(boxes: Tensor) -> Tensor:
    """A 256-pixel square's area already overflows float16."""
    return boxes if boxes.is_floating_point() and boxes.element_size() >= 4 else boxes.float()
