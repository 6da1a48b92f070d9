"""A box loss by name: the module that a criterion holds, and the public function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ioulab.errors import IoULabError, SettingError
from ioulab.schema import pick
from ioulab.utils.box_loss_names import constants_of, parse_box_loss, parse_mix, set_plugin_values
from ioulab.utils.iou import BOX_LOSSES, VANISHING, BoxLossSpec, Constants, Context, Pairs, ratio

MEAN_MOMENTUM = 0.01  # of WIoU's running mean
Mix = list[tuple[BoxLossSpec, float]]  # each loss with its weight


class PairLosses(NamedTuple):
    """One value per pair of a prediction and its target."""

    loss: Tensor
    unfocused: Tensor  # the loss before any focusing weight
    iou: Tensor


class BoxLoss(nn.Module):
    """A box loss or a weighted mix of them. In training mode it keeps the running mean for WIoU's weight."""

    mean_iou_loss: Tensor

    def __init__(self, written: object, constants: Constants) -> None:
        super().__init__()
        self.mix = _mix(written)
        self.constants = constants
        self.register_buffer("mean_iou_loss", torch.ones(()))

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        input_size: tuple[int, int],
        levels: Tensor | None = None,
        is_real: Tensor | None = None,
    ) -> PairLosses:
        """Compare (..., 4) pixel xyxy boxes.

        In training, `levels` is (pairs, levels) with a 1 at each pair's level. If some pairs are padding, `is_real`
        marks the others, and only those count in any mean.
        """
        if is_real is not None:
            pred = torch.where(is_real[:, None], pred, target)  # padding may be inside out, which no loss expects
            levels = None if levels is None else levels * is_real[:, None]
        pairs = Pairs(pred, target, Context(self.constants, input_size, self.mean_iou_loss))
        losses = _evaluate(self.mix, pairs, levels)
        if self.training and pairs.iou.numel():
            self._update_mean(pairs.iou.detach(), is_real)
        return losses

    def _update_mean(self, iou: Tensor, is_real: Tensor | None) -> None:
        if is_real is None:
            latest = 1 - iou.mean()
        else:
            mean_iou = (iou * is_real).sum() / is_real.sum().clamp(min=1)
            latest = torch.where(is_real.any(), 1 - mean_iou, self.mean_iou_loss)
        mean = (1 - MEAN_MOMENTUM) * self.mean_iou_loss + MEAN_MOMENTUM * latest
        self.mean_iou_loss = mean.clamp(min=VANISHING)


def box_overlap(written: object, pred: Tensor, target: Tensor, context: Context) -> Tensor:
    """Return how well (n, 4) boxes agree, from 0 to 1: 1 minus that box loss, before any focusing weight."""
    pairs = Pairs(pred, target, context)
    loss = sum(weight * spec.formula(pairs) for spec, weight in _mix(written))
    is_box = pairs.size.amin(-1) > 0  # a head that predicts plain distances can turn a box inside out
    return torch.where(is_box, 1 - loss, 0).clamp(0, 1).nan_to_num(0)


def _mix(written: object) -> Mix:
    return [(BOX_LOSSES[name], weight) for name, weight in parse_mix(written).items()]


def _evaluate(mix: Mix, pairs: Pairs, levels: Tensor | None) -> PairLosses:
    # A weight of 1 and a sum's start of 0 are left out, as each would cost an operation in every step.
    unfocused = [spec.formula(pairs) if weight == 1 else weight * spec.formula(pairs) for spec, weight in mix]
    focused = [_focus(spec, part, pairs, levels) for (spec, _), part in zip(mix, unfocused, strict=True)]
    return PairLosses(sum(focused[1:], focused[0]), sum(unfocused[1:], unfocused[0]), pairs.iou)


def _focus(spec: BoxLossSpec, loss: Tensor, pairs: Pairs, levels: Tensor | None) -> Tensor:
    """Multiply the loss by its focusing weight, if it has one."""
    if spec.focus is None:
        return loss
    weight = spec.focus(pairs)
    if spec.focus_averages_one and levels is not None:
        level_means = ratio(weight @ levels, levels.sum(0))
        weight = ratio(weight, levels @ level_means)
    return weight * loss


def box_loss(
    pred: Tensor,
    target: Tensor,
    kind: str | Mapping[str, float] = "ciou",
    *,
    input_size: tuple[int, int] = (640, 640),
    mean_iou_loss: float = 1.0,
    **constants: Any,
) -> Tensor:
    """Return one loss per pair of (..., 4) pixel xyxy boxes, in float32 (float64 for float64 boxes).

    `kind` is any `box_loss` of a hyp file, and `constants` are that loss's hyp keys. `input_size` is the width and
    height that mpdiou divides by; `mean_iou_loss` is the running mean of 1 - IoU that wiou2 and wiou3 use.
    """
    if pred.shape[-1:] != (4,) or target.shape[-1:] != (4,):
        raise IoULabError(f"boxes must have shape (..., 4), not {tuple(pred.shape)} and {tuple(target.shape)}.")
    context = Context(_checked_constants(parse_box_loss(kind), constants), input_size, mean_iou_loss)
    return _evaluate(_mix(kind), Pairs(_upcast(pred), _upcast(target), context), None).loss


def _checked_constants(name: str, written: Mapping[str, Any]) -> Constants:
    unread = sorted(written.keys() - constants_of(name))
    if unread:
        raise SettingError(unread[0], f"is not a constant of the {name} loss.")
    constants = pick(Constants, written)
    set_plugin_values(constants, [name], written)
    return constants


def _upcast(boxes: Tensor) -> Tensor:
    """Return the boxes in float32 at least. The area of a 256-pixel square already overflows float16."""
    return boxes if boxes.is_floating_point() and boxes.element_size() >= 4 else boxes.float()
