"""A plugin's box loss: its own hyp keys, its trial on sample boxes, and its call in training."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ioulab.errors import IoULabError, SettingError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.utils.iou import Pairs

log = logging.getLogger(__name__)
LossFunction = Callable[["Tensor", "Tensor"], "Tensor"]
# Each new box loss is tried on these pairs of a prediction and a target.
SAMPLE_PAIRS = {
    "overlapping": ([100, 100, 210, 210], [150, 150, 230, 220]),
    "disjoint": ([0, 0, 40, 20], [60, 30, 80, 90]),
    "nested": ([40, 45, 60, 55], [20, 35, 80, 65]),
    "identical": ([10, 10, 50, 90], [10, 10, 50, 90]),
    "shifted": ([22, 34, 62, 114], [10, 10, 50, 90]),  # the identical pair's target, missed by a third
    "tiny": ([5, 5, 5.01, 5.01], [4, 4, 9, 8]),
    "moved": ([356, 228, 466, 338], [406, 278, 486, 348]),  # the overlapping pair, elsewhere in the image
}


class PluginLoss:
    """The formula of a user's function or class. A function gets its hyp keys in each call, and a class when built."""

    def __init__(self, name: str, definition: Any, defaults: Mapping[str, Any]) -> None:
        """Raise if the loss could not train a network with the defaults of its hyp keys."""
        self.name = name
        self.definition = definition
        self.defaults = defaults
        _warn_if_position_matters(_checked_sample_losses(self._build(defaults), name), name)
        # Each is a new instance, in which the samples have left no state.
        self._functions = {tuple(defaults.values()): self._build(defaults)}

    def __call__(self, pairs: Pairs) -> Tensor:
        if not pairs.iou.numel():  # a batch with no objects, which a plugin need not think of
            return pairs.iou
        return self.function_for(pairs.constants.plugin_values)(pairs.pred, pairs.target)

    def function_for(self, values: Mapping[str, Any]) -> LossFunction:
        """Return the loss with those values for its hyp keys. Raise if it could not train a network with them."""
        own_values = {key: values.get(key, default) for key, default in self.defaults.items()}
        signature = tuple(own_values.values())
        if signature not in self._functions:
            self._try(own_values)
            self._functions[signature] = self._build(own_values)
        return self._functions[signature]

    def _try(self, values: Mapping[str, Any]) -> None:
        try:
            _checked_sample_losses(self._build(values), self.name)
        except Exception as error:  # noqa: BLE001, a plugin can raise anything
            changed = {key: value for key, value in values.items() if value != self.defaults[key]}
            shown = " and ".join(f"{key} {value}" for key, value in changed.items())
            problem = f"the {self.name} loss fails on sample boxes with {shown}: {describe_error(error)}"
            raise SettingError(next(iter(changed)), problem) from None

    def _build(self, values: Mapping[str, Any]) -> LossFunction:
        if inspect.isclass(self.definition):
            return partial(_call, self.definition(**values), {})
        return partial(_call, self.definition, values)


def describe_error(error: Exception) -> str:
    """Return one line for an error that a plugin raised."""
    error_type = "" if isinstance(error, IoULabError) else f"{type(error).__name__}: "
    return error_type + first_line(error)


def _call(function: Any, keywords: Mapping[str, Any], pred: Tensor, target: Tensor) -> Tensor:
    if hasattr(function, "to"):
        function = function.to(pred.device)
    loss: Tensor = function(pred, target, **keywords)
    return loss


def _checked_sample_losses(function: LossFunction, name: str) -> dict[str, float]:
    """Return the loss of each sample pair. Refuse a loss whose shape, values or gradients could not train a network."""
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        pred, target = torch.tensor(list(SAMPLE_PAIRS.values()), dtype=torch.float32).unbind(1)
        loss = function(pred.requires_grad_(), target)
        if not isinstance(loss, torch.Tensor) or loss.shape != pred.shape[:1]:
            given = tuple(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise IoULabError(f"'{name}' must return one loss per pair, of shape ({len(pred)},) here, not {given}.")
        if not loss.requires_grad:
            raise IoULabError(f"'{name}' has no gradient. Compute it from the prediction with torch operations.")
        (gradients,) = torch.autograd.grad(loss.sum(), pred)
    for case, value, gradient in zip(SAMPLE_PAIRS, loss, gradients, strict=True):
        if not (value.isfinite() and gradient.isfinite().all()):
            part = "gradient" if value.isfinite() else "value"
            raise IoULabError(f"the {part} of '{name}' is not finite for {case} boxes. Guard its divisions and roots.")
    losses = dict(zip(SAMPLE_PAIRS, loss.tolist(), strict=True))
    if losses["identical"] > losses["shifted"]:
        raise IoULabError(
            f"'{name}' gives {losses['identical']:.3g} for a perfect box and {losses['shifted']:.3g} for a shifted "
            "one, so training would push boxes away. Return a loss, such as 1 - IoU, and not the IoU."
        )
    return losses


def _warn_if_position_matters(losses: Mapping[str, float], name: str) -> None:
    if not math.isclose(losses["overlapping"], losses["moved"], rel_tol=1e-3, abs_tol=1e-5):
        log.warning(
            "Moving both boxes together changes the value of '%s', from %.4g to %.4g. "
            "Check that it reads each box as the corners x1, y1, x2, y2, and not as a centre and a size.",
            name,
            losses["overlapping"],
            losses["moved"],
        )
