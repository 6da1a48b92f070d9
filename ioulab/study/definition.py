"""What a study was asked to be: from the command, or with --resume from its folder."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ioulab.errors import IoULabError
from ioulab.hyp import build_hyp
from ioulab.options.training import CompareOptions, RunOptions
from ioulab.plugins import load_plugins
from ioulab.schema import entries
from ioulab.study.arms import Arm, read_arms
from ioulab.study.folder import StudyFolder

R = TypeVar("R", bound=RunOptions)
SEEDS = 5
ARM_OPTIONS = ("hyp", "box_loss", "loss", "optimizer", "cos_lr", "label_smoothing")
# What belongs to one command or one machine. A plugin runs only when its user names it.
NOT_SAVED = ("resume", "project", "name", "exist_ok", "plugin", "jobs", "noplots")


@dataclass(frozen=True)
class Definition:
    options: CompareOptions
    arms: list[Arm]
    folder: StudyFolder | None = None  # with --resume

    @property
    def seeds(self) -> range:
        first = self.options.seed or 0
        return range(first, first + (self.options.seeds or SEEDS))

    @property
    def split(self) -> str:
        return self.options.task or "val"

    def repeating_options(self) -> CompareOptions:
        defaults = {entry.key: entry.default for entry in entries(CompareOptions)}
        return dataclasses.replace(self.options, **{key: defaults[key] for key in ("resume", "exist_ok", "jobs")})

    def plain(self) -> dict[str, Any]:
        arms = [{"name": arm.name, "hyp": arm.hyp.written_values()} for arm in self.arms]
        return saved_options(self.options) | {"arms": arms, "seeds": list(self.seeds)}

    def extends(self, saved: dict[str, Any]) -> bool:
        """Whether its results would hold all of that earlier study's."""
        hyps, options = [arm.hyp.written_values() for arm in self.arms], saved["options"]
        return (
            saved["arms"][0]["hyp"] == hyps[0]
            and all(arm["hyp"] in hyps for arm in saved["arms"])
            and set(saved["seeds"]) <= set(self.seeds)
            and (options["task"] or "val", options["tune_gain"]) == (self.split, self.options.tune_gain)
        )


def define(options: CompareOptions) -> Definition:
    load_plugins(options.plugin)
    if not options.resume:
        return Definition(options, read_arms(options))
    folder, given = StudyFolder.named(options.resume, options.project), options.given()
    saved = folder.read("arms")
    options = resumed_options(options, saved)
    if given.keys() & set(ARM_OPTIONS):
        if "hyp" in given and "box_loss" not in given:
            options = dataclasses.replace(options, box_loss=(), loss=given.get("loss"))
        return Definition(options, read_arms(options), folder)
    return Definition(options, [Arm(arm["name"], build_hyp(arm["hyp"])) for arm in saved["arms"]], folder)


def saved_options(options: RunOptions) -> dict[str, Any]:
    return {
        "options": {key: value for key, value in options.plain().items() if key not in NOT_SAVED},
        "working_folder": str(Path.cwd()),
        "plugins": [path.name for path in options.plugin],
    }


def resumed_options(options: R, saved: dict[str, Any]) -> R:
    """The saved options, under those that this command gives."""
    if saved["plugins"] and not options.plugin:
        raise IoULabError(f"its runs use plugins. If you trust them, add --plugin {' '.join(saved['plugins'])}.")
    began_in = Path(saved["working_folder"])

    def from_here(path: Any) -> Any:
        if isinstance(path, list):
            return [from_here(one) for one in path]
        return (
            began_in / path if isinstance(path, str) and began_in != Path.cwd() and (began_in / path).exists() else path
        )

    paths = {key: from_here(saved["options"][key]) for key in ("data", "cfg", "weights", "hyp")}
    return type(options)(**saved["options"] | paths | options.given())
