"""A box loss by name: the object that training holds, and the public function around it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Rule, convert
from ioulab.utils.iou import KINDS, MODIFIERS, VANISHING, Constants, Context, Kind, Pairs, ratio

if TYPE_CHECKING:
    from torch import Tensor

MEAN_MOMENTUM = 0.01  # of WIoU's running mean


class PairLosses(NamedTuple):
    """One figure per pair."""

    loss: Tensor
    unfocused: Tensor  # the loss before any focusing weight
    iou: Tensor


def parse_mix(written: object) -> dict[str, float]:
    """Names and weights, from a name, a mapping such as {ciou: 0.5, nwd: 0.5}, or '0.5*ciou + 0.5*nwd'."""
    if isinstance(written, Mapping):
        parts = list(written.items())
    else:
        terms = (term.rpartition("*") for term in re.split(r"(?<!\de)\+", str(written)))
        parts = [(name, weight or 1) for weight, _, name in terms]
    mix = {_known_name(name): convert(weight, float, Rule("", above=0)) for name, weight in parts}
    if not mix or len(mix) < len(parts):
        raise IoULabError("name each loss of a mix once, as in {ciou: 0.5, nwd: 0.5}.")
    return mix


def parse_box_loss(written: object) -> str:
    """The one spelling of a loss or a mix."""
    return " + ".join(name if weight == 1 else f"{weight}*{name}" for name, weight in parse_mix(written).items())


def parse_box_losses(written: Iterable[object]) -> list[str]:
    """What --box-loss gives. People put commas between the names too."""
    try:
        return [
            parse_box_loss(name)
            for word in written
            for name in str(word).split(",")
            if name.strip() or not str(word).strip(", ")
        ]
    except IoULabError as error:
        raise IoULabError(f"--box-loss: {error}") from None


def _known_name(written: object) -> str:
    name = re.sub(r"[-\s]", "_", str(written).strip().lower())
    if name in KINDS:
        return name
    prefix = name.partition("_")[0]
    if prefix in MODIFIERS:
        raise IoULabError(f"unknown box loss {written!r}. '{prefix}_' goes before {', '.join(MODIFIERS[prefix][2])}.")
    plain = ", ".join(known for known in KINDS if known.partition("_")[0] not in MODIFIERS)
    raise IoULabError(
        f"unknown box loss {written!r}.{suggestion(name, KINDS)} Known: {plain}; some with inner_, focaler_ or "
        "alpha_ before them; and your own, with --plugin."
    )


def constants_of(box_loss: str) -> set[str]:
    return {constant for name in parse_mix(box_loss) for constant in KINDS[name].constants}


class BoxLoss:
    def __init__(self, written: object, constants: Constants) -> None:
        self.mix = [(KINDS[name], weight) for name, weight in parse_mix(written).items()]
        self.context = Context(constants)

    def __call__(
        self, pred: Tensor, target: Tensor, input_size: tuple[int, int], levels: Tensor | None = None
    ) -> PairLosses:
        """Boxes are (..., 4) pixel xyxy. In training, `levels` is (pairs, levels) with a 1 at each pair's level."""
        pairs = Pairs(pred, target, dataclasses.replace(self.context, input_size=input_size))
        unfocused = [kind.formula(pairs) if weight == 1 else weight * kind.formula(pairs) for kind, weight in self.mix]
        focused = [_focus(kind, part, pairs, levels) for (kind, _), part in zip(self.mix, unfocused, strict=True)]
        return PairLosses(sum(focused[1:], focused[0]), sum(unfocused[1:], unfocused[0]), pairs.iou)

    def remember(self, iou: Tensor) -> None:
        """After a training step, with the IoU of its positives."""
        if len(iou):
            mean = (1 - MEAN_MOMENTUM) * self.context.mean_iou_loss + MEAN_MOMENTUM * (1 - iou.detach().mean())
            self.context.mean_iou_loss = mean.clamp(min=VANISHING)


def _focus(kind: Kind, loss: Tensor, pairs: Pairs, levels: Tensor | None) -> Tensor:
    if kind.focus is None:
        return loss
    weight = kind.focus(pairs)
    if kind.focus_averages_one and levels is not None:
        weight = ratio(weight, levels @ ratio(weight @ levels, levels.sum(0)))
    return weight * loss


def box_loss(
    pred: Tensor,
    target: Tensor,
    kind: str | Mapping[str, float] = "ciou",
    *,
    input_size: tuple[int, int] = (640, 640),
    mean_iou_loss: float = 1.0,
    **constants: float,
) -> Tensor:
    """One loss per pair of (..., 4) pixel xyxy boxes, in float32 (float64 for float64 boxes).

    `kind` is any `box_loss` of a hyp file, and `constants` are that loss's hyp keys. `input_size` is the width and
    height that mpdiou divides by; `mean_iou_loss` is the running mean of 1 - IoU that wiou2 and wiou3 go by.
    """
    if pred.shape[-1:] != (4,) or target.shape[-1:] != (4,):
        raise IoULabError(f"boxes must have shape (..., 4), not {tuple(pred.shape)} and {tuple(target.shape)}.")
    for key in constants.keys() - constants_of(parse_box_loss(kind)) if constants else ():
        raise SettingError(key, f"is not a constant of the {parse_box_loss(kind)} loss.")
    loss = BoxLoss(kind, Constants(**constants))
    loss.context.mean_iou_loss = mean_iou_loss
    return loss(_upcast(pred), _upcast(target), input_size).loss


def _upcast(boxes: Tensor) -> Tensor:
    """A 256-pixel square's area already overflows float16."""
    return boxes if boxes.is_floating_point() and boxes.element_size() >= 4 else boxes.float()
