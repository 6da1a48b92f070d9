"""The arms of a study, and what tells them apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.config.hyp import Hyp, build_hyp, read_hyp
from ioulab.config.options.common import CLASSIC_FIVE
from ioulab.config.options.training import CompareOptions
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import entries
from ioulab.system.files import locate, unique_names
from ioulab.utils.box_loss_names import parse_box_losses
from ioulab.utils.families import FAMILIES, FAMILY_KEYS, differ_in_box_term_alone
from ioulab.utils.iou import Constants

ARM_LIMIT = 100
BOX_TERM = ("box_loss", "xy_loss", *(entry.key for entry in entries(Constants)))


@dataclass(frozen=True)
class Arm:
    name: str
    hyp: Hyp


def read_arms(options: CompareOptions) -> list[Arm]:
    """The baseline comes first."""
    if max(len(options.hyp), len(options.box_loss)) > ARM_LIMIT:
        raise IoULabError(f"a study has at most {ARM_LIMIT} arms.")
    if options.hyp and not (options.box_loss or options.loss):
        names, hyps = _file_names(options.hyp), [read_hyp(path, options.hyp_flags()) for path in options.hyp]
    else:
        if len(options.hyp) > 1:
            raise IoULabError(
                "--box-loss and --loss vary one hyp file. Give one, or leave them out to compare the files."
            )
        hyps = _variations(read_hyp(next(iter(options.hyp), None), options.hyp_flags()), options)
        names = [hyp.loss.box_loss if hyp.loss.family.has_box_loss else hyp.loss.loss for hyp in hyps]
    return [Arm(name, hyp) for name, hyp in zip(unique_names(names), hyps, strict=True)]


def _file_names(paths: Sequence[Path]) -> list[str]:
    """'eiou' for hyp.eiou.yaml. Files of one name go by their folders too."""
    files = [locate(path, "hyp").absolute() for path in paths]
    stems = [file.stem.removeprefix("hyp.") or file.stem for file in files]
    folders = {stem: {file.parent for file, other in zip(files, stems, strict=True) if other == stem} for stem in stems}
    return [
        f"{file.parent.name}/{stem}" if len(folders[stem]) > 1 else stem
        for file, stem in zip(files, stems, strict=True)
    ]


def _variations(base: Hyp, options: CompareOptions) -> list[Hyp]:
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
    """Without those of the base's keys that the changed loss does not read."""
    loss = {key: value for key, value in {**base.written, **change}.items() if key in ("loss", "box_loss")}
    if not build_hyp({"loss": loss.get("loss", base.loss.loss)}).loss.family.has_box_loss:
        loss.pop("box_loss", None)
    unread = build_hyp(loss).loss.unread_keys()
    try:
        return build_hyp({key: value for key, value in {**base.written, **change}.items() if key not in unread})
    except SettingError as error:
        raise IoULabError(f"the hyp file does not suit {build_hyp(loss).loss.label}: {error}") from None


@dataclass(frozen=True)
class HypDiff:
    """How an arm's hyp differs from the baseline's."""

    keys: dict[str, tuple[Any, Any]]  # the baseline's value and the arm's; None where one does not read the key

    @classmethod
    def between(cls, baseline: Mapping[str, Any], arm: Mapping[str, Any]) -> HypDiff:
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
        """Why a difference in AP could not be put down to one cause; or nothing."""
        keys = set(self.keys)
        if "recipe" in keys:
            return "another recipe changes the optimiser, the schedule and more at once"
        if "loss" in keys and not differ_in_box_term_alone(*self.keys["loss"]):
            return "another loss family changes the assignment, the decode and the gains at once"
        if "optimizer" in keys:
            keys -= {key for key, pair in self.keys.items() if None in pair and key not in (*BOX_TERM, *FAMILY_KEYS)}
        things = {"the box term" if key in (*BOX_TERM, "loss") else key for key in keys}  # v3 and v4 differ in no more
        return f"{', '.join(sorted(things))} change at once" if len(things) > 1 else ""


def arms_table(arms: Sequence[Arm], contrasts: Sequence[HypDiff]) -> list[list[str]]:
    """`contrasts` are of the arms after the baseline."""
    hyp = arms[0].hyp
    baseline = [arms[0].name, f"the baseline: loss {hyp.loss.description}, recipe {hyp.recipe.recipe}"]
    return [
        ["Arm", "What differs"],
        baseline,
        *([arm.name, str(one)] for arm, one in zip(arms[1:], contrasts, strict=True)),
    ]
