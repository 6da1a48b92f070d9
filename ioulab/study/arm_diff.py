"""What tells a study's arms apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.datasets.records import Dataset
from ioulab.study.arms import OWN_OPTIONS
from ioulab.system.files import unique_names
from ioulab.system.tables import counted
from ioulab.training.spec import RunSpec
from ioulab.utils.box_loss_names import constant_keys
from ioulab.utils.families import FAMILY_KEYS, differ_in_box_term_alone

ArmValues = dict[str, Any]  # an arm's value for each option that it may set, and for each hyp key that it reads
SCRATCH = "none"
FAMILY_DEFAULTS = {"loss", "box", "obj", "cls", *FAMILY_KEYS} - {"box_loss"}


def arm_values(specs: Sequence[RunSpec], dataset: Dataset) -> list[ArmValues]:
    """Return each arm's values. Files go by their content, so that one model has one name however it was given.

    Hyp defaults that follow a run's length or its start are the first arm's, as they are no change of their own.
    """
    networks = [repr((spec.model.layers, spec.model.settings, spec.model.anchors)) for spec in specs]
    models = _names_by_content(networks, [Path(spec.settings.cfg).name for spec in specs])
    checkpoints = [spec.digests.weights for spec in specs]
    weights = _names_by_content(checkpoints, [Path(spec.settings.weights).name or SCRATCH for spec in specs])
    all_values = []
    for spec, model, checkpoint in zip(specs, models, weights, strict=True):
        resolved = vars(spec.settings) | {"cfg": model, "weights": checkpoint}
        resolved["freeze"] = _spelt_layers(spec.settings.frozen_layers)
        options = {key: resolved[key] for key in OWN_OPTIONS}
        all_values.append(options | specs[0].fitted(spec.hyp, dataset).to_dict())
    return all_values


def _names_by_content(contents: Sequence[str], names: Sequence[str]) -> list[str]:
    first_names: dict[str, str] = {}
    for content, name in zip(contents, names, strict=True):
        first_names.setdefault(content, name)
    unique = dict(zip(first_names, unique_names(list(first_names.values())), strict=True))
    return [unique[content] for content in contents]


def _spelt_layers(layers: tuple[int, ...]) -> int | str:
    """Return frozen layers as --freeze takes them."""
    return len(layers) if layers == tuple(range(len(layers))) else " ".join(map(str, layers))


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
        return ", ".join(shown) or "the same as the baseline"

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


def training_length(specs: Sequence[RunSpec]) -> str:
    """Spell the arms' epochs and image sizes, as in '30 epochs at 320 px or at 640 px'."""
    epochs = sorted({spec.settings.epochs for spec in specs})
    counts = [*(f"{count:,}" for count in epochs[:-1]), counted(epochs[-1], "epoch")]
    geometries = dict.fromkeys(str(spec.settings.geometry) for spec in specs)
    return f"{' or '.join(counts)} {' or '.join(geometries)}"


def arms_table(names: Sequence[str], specs: Sequence[RunSpec], values: Sequence[ArmValues]) -> list[list[str]]:
    """Return the table of what differs between the arms."""
    diffs = [ArmDiff.between(values[0], own) for own in values[1:]]
    varied = [f"{key} {values[0][key]}" for key in OWN_OPTIONS if any(key in diff.keys for diff in diffs)]
    hyp = specs[0].hyp
    description = ", ".join([*varied, f"loss {hyp.loss.description}", f"recipe {hyp.recipe.recipe}"])
    rows = [["Arm", "What differs"], [names[0], f"the baseline: {description}"]]
    return rows + [[name, str(diff)] for name, diff in zip(names[1:], diffs, strict=True)]
