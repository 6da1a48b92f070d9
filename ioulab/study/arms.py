"""The arms of a study: each is the command's run with some changes."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ioulab.config.hyp import Hyp, build_hyp, read_hyp, refuse_gains_for_anchors
from ioulab.config.options.training import CompareOptions, RunOptions
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import pick
from ioulab.training.default_family import read_hyp_for_model
from ioulab.utils.families import FAMILIES, default_family, differ_in_box_term_alone
from ioulab.utils.loss_settings import LossSettings

Options = TypeVar("Options", bound=RunOptions)
# The options that an arm may set for itself. Any hyp key may be set too, and `hyp` names a file of them.
OWN_OPTIONS = (
    "cfg",
    "weights",
    "imgsz",
    "tile",
    "epochs",
    "fraction",
    "freeze",
    "rect",
    "multi_scale",
    "noautoanchor",
    "patience",
)


@dataclass(frozen=True)
class Arm:
    """Names one of the runs that a study compares."""

    name: str
    hyp: Hyp
    options: Mapping[str, Any] = field(default_factory=dict)  # plain values that replace the command's

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Arm:
        """Read what `to_dict` wrote. Before study format 3, an arm had no options."""
        return cls(stored["name"], build_hyp(stored["hyp"]), stored.get("options", {}))

    def to_dict(self) -> dict[str, Any]:
        """Return the arm as a study's record holds it."""
        return {"name": self.name, "hyp": self.hyp.written_values(), "options": dict(self.options)}

    def applied_to(self, options: Options) -> Options:
        """Return the command's options with this arm's own in their place."""
        return dataclasses.replace(options, **self.options) if self.options else options


def build_arm(name: str, changes: Mapping[str, Any], options: CompareOptions) -> Arm:
    """Return the arm that makes those changes to the command. Hyp keys that its loss does not read are left out."""
    own_options = {key: value for key, value in changes.items() if key in OWN_OPTIONS}
    checked = pick(RunOptions, own_options).to_dict()
    own_options = {key: checked[key] for key in own_options}
    hyp_changes = {key: value for key, value in changes.items() if key not in (*OWN_OPTIONS, "hyp")}

    # As a flag, an optimizer drops the file's values that suit another optimizer.
    as_flags = {key: value for key, value in hyp_changes.items() if key == "optimizer"}
    options = dataclasses.replace(options, **own_options, **as_flags)
    file = changes.get("hyp")
    if "loss" not in hyp_changes:
        base = read_hyp_for_model(file, options)
        if "box" in hyp_changes and not base.loss.family.has_anchors:
            refuse_gains_for_anchors(hyp_changes, base.loss.loss)
    else:
        base = _read_for_family(file, options, hyp_changes)
    return Arm(name, varied(base, hyp_changes) if hyp_changes else base, own_options)


def _read_for_family(file: Path | None, options: CompareOptions, changes: Mapping[str, Any]) -> Hyp:
    """Read the hyp file of an arm that names its loss family. That family, and not the model, decides what suits it."""
    family = pick(LossSettings, {"loss": changes["loss"]}).loss
    base = read_hyp(file, options.hyp_flags(), lambda: default_family(FAMILIES[family].has_anchors))
    gains = sorted(base.written.keys() & set(base.loss.family.terms) - changes.keys())
    if gains and not differ_in_box_term_alone(base.loss.loss, family):
        raise IoULabError(
            f"--loss {family}: the hyp file's {', '.join(gains)} are gains of loss {base.loss.loss}, and do not "
            f"carry over. Remove them, or write 'loss: {family}' in the file."
        )
    return base


def varied(base: Hyp, change: Mapping[str, Any]) -> Hyp:
    """Return the base with the change, and without the keys that the changed run does not read."""
    written = {**base.written, **change}
    family = pick(LossSettings, {"loss": written.get("loss", base.loss.loss)})
    deciding = ("recipe", "optimizer", *family.family.box_loss_keys)  # these decide which other keys are read
    bare = build_hyp({"loss": family.loss} | {key: written[key] for key in deciding if key in written})
    unread = bare.unread_keys()
    try:
        hyp = build_hyp({key: value for key, value in written.items() if key not in unread})
    except SettingError as error:
        if error.key in change:
            raise
        raise IoULabError(f"the hyp file does not suit {bare.loss.label}: {error}") from None
    return dataclasses.replace(hyp, notes=base.notes)


def names_told_apart(files: Sequence[Path], names: Sequence[str]) -> list[str]:
    """Return the files' names, each after its folder's where it stands for files in several folders."""
    parents = [file.absolute().parent for file in files]
    folders = [parent.parent if parent.name == "weights" else parent for parent in parents]  # a run names its weights
    folders_of_name = defaultdict(set)
    for folder, name in zip(folders, names, strict=True):
        folders_of_name[name].add(folder)
    return [
        f"{folder.name}/{name}" if len(folders_of_name[name]) > 1 else name
        for folder, name in zip(folders, names, strict=True)
    ]
