"""What tells a study's arms apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ioulab.study.arm_values import ArmValues
from ioulab.study.arms import OWN_OPTIONS
from ioulab.training.spec import RunSpec
from ioulab.utils.box_loss_names import constant_keys
from ioulab.utils.families import FAMILY_KEYS, differ_in_box_term_alone

FAMILY_DEFAULTS = {"loss", "box", "obj", "cls", *FAMILY_KEYS} - {"box_loss"}


@dataclass(frozen=True)
class ArmDiff:
    """Holds the options and the hyp keys in which an arm differs from another."""

    keys: dict[str, tuple[Any, Any]]  # the other's value and the arm's; None where one does not read the key

    @classmethod
    def between(cls, other: Mapping[str, Any], arm: Mapping[str, Any]) -> ArmDiff:
        """Compare two arms' values."""
        pairs = {key: (other.get(key), arm.get(key)) for key in {**other, **arm}}
        return cls({key: pair for key, pair in pairs.items() if pair[0] != pair[1]})

    def __str__(self) -> str:
        shown = [
            f"{key} {new} (not {old})" if old is not None else f"{key} {new}"
            for key, (old, new) in self.keys.items()
            if new is not None
        ]
        unset = [f"no {key}" for key in self.keys]  # it shows if no value does
        return ", ".join(shown or unset) or "the same as the baseline"

    def caution(self) -> str:
        """Say why a difference in mAP could have several causes, or return an empty string if it has one."""
        keys = set(self.keys)
        if "recipe" in keys:
            return "another recipe changes the optimizer, the schedule and more at once"
        if "loss" in keys and "cfg" in keys:  # a model comes with its head, and so with its family
            keys -= FAMILY_DEFAULTS
        elif "loss" in keys and not differ_in_box_term_alone(*self.keys["loss"]):
            return "another loss family changes the assignment, the decode and the gains at once"
        box_term = {"loss", "box_loss", "xy_loss", *constant_keys()}  # here, two families differ only in that
        if "optimizer" in keys:  # the keys that only one of the optimizers reads are part of that change
            one_sided = {key for key, pair in self.keys.items() if None in pair}
            keys -= one_sided - {*box_term, *FAMILY_KEYS}
        changes = {"the box term" if key in box_term else key for key in keys}
        return f"{', '.join(sorted(changes))} change at once" if len(changes) > 1 else ""


def cautions(values: Sequence[ArmValues]) -> list[str]:
    """Return each arm's caution against the first. A step of an ablation, one change from an earlier arm, has none."""
    found = [""]
    for index, own in enumerate(values[1:], 1):
        diffs = (ArmDiff.between(earlier, own) for earlier in reversed(values[:index]))
        is_a_step = any(not diff.caution() for diff in diffs if diff.keys)
        found.append("" if is_a_step else ArmDiff.between(values[0], own).caution())
    return found


def arms_table(names: Sequence[str], specs: Sequence[RunSpec], values: Sequence[ArmValues]) -> list[list[str]]:
    """Return the table of what differs between the arms."""
    diffs = [ArmDiff.between(values[0], own) for own in values[1:]]
    varied = [f"{key} {values[0][key]}" for key in OWN_OPTIONS if any(key in diff.keys for diff in diffs)]
    hyp = specs[0].hyp
    description = ", ".join([*varied, f"loss {hyp.loss.description}", f"recipe {hyp.recipe.recipe}"])
    rows = [["Arm", "What differs"], [names[0], f"the baseline: {description}"]]
    return rows + [[name, str(diff)] for name, diff in zip(names[1:], diffs, strict=True)]
