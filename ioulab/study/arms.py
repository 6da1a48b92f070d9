"""The arms of a study, and what tells them apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.config.hyp import Hyp, build_hyp
from ioulab.config.options.common import CLASSIC_FIVE
from ioulab.config.options.training import CompareOptions
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import entries
from ioulab.system.files import locate, unique_names
from ioulab.training.default_family import read_hyp_for_model
from ioulab.utils.box_loss_names import parse_box_losses
from ioulab.utils.families import FAMILIES, FAMILY_KEYS, differ_in_box_term_alone
from ioulab.utils.iou import Constants

ARM_LIMIT = 100
BOX_TERM = ("box_loss", "xy_loss", *(entry.key for entry in entries(Constants)))


@dataclass(frozen=True)
class Arm:
    """Names one of the hyps that a study compares."""

    name: str
    hyp: Hyp


def read_arms(options: CompareOptions) -> list[Arm]:
    """Return the arms that the options name, with the baseline first."""
    if max(len(options.hyp), len(options.box_loss)) > ARM_LIMIT:
        raise IoULabError(f"a study has at most {ARM_LIMIT} arms.")
    if options.hyp and not (options.box_loss or options.loss):
        names = _file_names(options.hyp)
        hyps = [read_hyp_for_model(path, options) for path in options.hyp]
    else:
        if len(options.hyp) > 1:
            raise IoULabError(
                "--box-loss and --loss vary one hyp file. Give one file, or leave those flags out to compare the files."
            )
        base = read_hyp_for_model(options.hyp[0] if options.hyp else None, options)
        hyps = _variations(base, options)
        names = [hyp.loss.box_loss if hyp.loss.family.has_box_loss else hyp.loss.loss for hyp in hyps]
    return [Arm(name, hyp) for name, hyp in zip(unique_names(names), hyps, strict=True)]


def _file_names(paths: Sequence[Path]) -> list[str]:
    """Name each arm after its file: 'eiou' for hyp.eiou.yaml. Where names clash, put the folder's name first."""
    files = [locate(path, "hyp").absolute() for path in paths]
    stems = [file.stem.removeprefix("hyp.") or file.stem for file in files]
    folders_of_stem = defaultdict(set)
    for file, stem in zip(files, stems, strict=True):
        folders_of_stem[stem].add(file.parent)
    return [
        f"{file.parent.name}/{stem}" if len(folders_of_stem[stem]) > 1 else stem
        for file, stem in zip(files, stems, strict=True)
    ]


def _variations(base: Hyp, options: CompareOptions) -> list[Hyp]:
    """Return the base once for each box loss, after the family's own baseline if --loss names one that has it."""
    family = options.loss or base.loss.loss
    if not FAMILIES[family].has_box_loss:
        raise IoULabError(f"--box-loss: the hyp file has loss {family}, which has no box loss. Add --loss v4.")
    changes = [{"loss": family, "box_loss": name} for name in parse_box_losses(options.box_loss or CLASSIC_FIVE)]
    gains = sorted(base.written.keys() & set(base.loss.family.terms))
    if gains and not differ_in_box_term_alone(base.loss.loss, family):
        raise IoULabError(
            f"--loss {family}: the hyp file's {', '.join(gains)} are gains of loss {base.loss.loss}, and do not "
            f"carry over. Remove them, or write 'loss: {family}' in the file."
        )
    if options.loss and (baseline := FAMILIES[options.loss].baseline):
        changes.insert(0, {"loss": baseline})
    return [varied(base, change) for change in changes]


def varied(base: Hyp, change: Mapping[str, Any]) -> Hyp:
    """Return the base with the change, and without the keys that the changed loss does not read."""
    written = {**base.written, **change}
    family = written.get("loss", base.loss.loss)
    box_losses = {key: written[key] for key in FAMILIES[family].box_loss_keys if key in written}
    loss = build_hyp({"loss": family, **box_losses}).loss
    unread = loss.unread_keys()
    try:
        return build_hyp({key: value for key, value in written.items() if key not in unread})
    except SettingError as error:
        raise IoULabError(f"the hyp file does not suit {loss.label}: {error}") from None


@dataclass(frozen=True)
class HypDiff:
    """Holds the keys in which an arm's hyp differs from the baseline's."""

    keys: dict[str, tuple[Any, Any]]  # the baseline's value and the arm's; None where one does not read the key

    @classmethod
    def between(cls, baseline: Mapping[str, Any], arm: Mapping[str, Any]) -> HypDiff:
        """Compare two complete hyps, given as dicts."""
        pairs = {key: (baseline.get(key), arm.get(key)) for key in {**baseline, **arm}}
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
        if "loss" in keys and not differ_in_box_term_alone(*self.keys["loss"]):
            return "another loss family changes the assignment, the decode and the gains at once"
        if "optimizer" in keys:  # the keys that only one of the optimizers reads are part of that change
            one_sided = {key for key, pair in self.keys.items() if None in pair}
            keys -= one_sided - {*BOX_TERM, *FAMILY_KEYS}
        # Here, two families differ only in their box term.
        changes = {"the box term" if key in (*BOX_TERM, "loss") else key for key in keys}
        return f"{', '.join(sorted(changes))} change at once" if len(changes) > 1 else ""


def arms_table(arms: Sequence[Arm], diffs: Sequence[HypDiff]) -> list[list[str]]:
    """Return the table of what differs between the arms. `diffs` has one item for each arm after the baseline."""
    baseline, *others = arms
    description = f"the baseline: loss {baseline.hyp.loss.description}, recipe {baseline.hyp.recipe.recipe}"
    rows = [["Arm", "What differs"], [baseline.name, description]]
    rows += [[arm.name, str(diff)] for arm, diff in zip(others, diffs, strict=True)]
    return rows
