"""What --evolve may change, and how far from where it starts."""

from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from ioulab.config.hyp import Hyp
from ioulab.study.arms import varied

FACTORS = {"lr0": 5, "adamw_lr0": 5, "weight_decay": 10, "box": 4, "obj": 4, "cls": 4, "dfl": 4}  # up or down
RANGES = {
    "momentum": (0.6, 0.98),
    "scale": (0.0, 0.9),
    "translate": (0.0, 0.3),
    "hsv_s": (0.0, 0.9),
    "hsv_v": (0.0, 0.6),
    "mosaic": (0.0, 1.0),
}


def search_space(start: Hyp, box_losses: Sequence[str], idle_keys: Sequence[str]) -> dict[str, BaseDistribution]:
    """Return the range of each key to search.

    A key that starts at 0 is left out: whoever turned an augmentation off knows the data.
    """
    values = {key: value for key, value in start.to_dict().items() if value and key not in idle_keys}
    space: dict[str, BaseDistribution] = {}
    if box_losses:
        space["box_loss"] = CategoricalDistribution(list(dict.fromkeys((start.loss.box_loss, *box_losses))))
    for key, factor in FACTORS.items():
        if key in values:
            space[key] = FloatDistribution(values[key] / factor, values[key] * factor, log=True)
    for key, (low, high) in RANGES.items():
        if key in values:
            space[key] = FloatDistribution(min(low, values[key]), max(high, values[key]))
    return space


def hyp_of(start: Hyp, parameters: Mapping[str, Any]) -> Hyp:
    """Return a trial's hyp. Values are rounded to four significant digits, so the file trains just what was tried."""
    rounded = {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in parameters.items()}
    return varied(start, rounded)
