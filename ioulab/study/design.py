"""A study's design: the factors in which its arms differ, and whether they are crossed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ioulab.study.arm_values import ArmValues
from ioulab.study.arms import Arm
from ioulab.training.spec import RunSpec
from ioulab.utils.families import default_family


@dataclass(frozen=True)
class Factor:
    """Holds one thing that the arms vary. Keys that always change together are one factor."""

    keys: tuple[str, ...]
    levels: list[tuple[Any, ...]]  # the keys' values, the first arm's first; None where an arm does not read a key
    level_of_arm: tuple[int, ...]

    def arms_at(self, level: int) -> list[int]:
        """Return the arms that have that level."""
        return [arm for arm, own in enumerate(self.level_of_arm) if own == level]


@dataclass(frozen=True)
class Design:
    """Holds a study's factors. They follow from the arms, so --vary and a file of the same arms give the same."""

    factors: list[Factor]

    @classmethod
    def of(cls, arms: Sequence[Arm], specs: Sequence[RunSpec], values: Sequence[ArmValues]) -> Design:
        """Find the factors among the keys that the user wrote."""
        written = dict.fromkeys(key for arm in arms for key in (*arm.options, *arm.hyp.written))
        if all(spec.hyp.loss.loss == default_family(not spec.model.is_anchor_free) for spec in specs):
            written.pop("loss", None)  # it only follows the model
        keys_by_pattern: dict[tuple[int, ...], list[str]] = {}
        for key in (key for key in dict.fromkeys(key for own in values for key in own) if key in written):
            by_arm = [own.get(key) for own in values]
            distinct = list(dict.fromkeys(by_arm))
            if len(set(distinct) - {None}) > 1 or (None in distinct and _is_unset(key, values)):
                keys_by_pattern.setdefault(tuple(map(distinct.index, by_arm)), []).append(key)
        factors = []
        for pattern, keys in keys_by_pattern.items():
            levels = dict.fromkeys(tuple(own.get(key) for key in keys) for own in values)
            factors.append(Factor(tuple(keys), list(levels), pattern))
        return cls([factor for factor in factors if len(factor.levels) > 1])

    @property
    def is_crossed(self) -> bool:
        """Tell whether there are two factors or more, and one arm for each combination of their levels."""
        combinations = list(zip(*(factor.level_of_arm for factor in self.factors), strict=True))
        possible = math.prod(len(factor.levels) for factor in self.factors)
        return len(self.factors) > 1 and len(combinations) == len(set(combinations)) == possible


def _is_unset(key: str, values: Sequence[ArmValues]) -> bool:
    """Tell whether some arm reads the key and leaves it empty. That is a level, unlike a key that it does not read."""
    return any(key in own and own[key] is None for own in values)
