"""What a study was asked to be: from the command, or with --resume from its folder."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ioulab.errors import IoULabError
from ioulab.files import safe_name, unique_names, write_atomically
from ioulab.hyp import build_hyp
from ioulab.options.training import HYP_FLAGS, LAST_SEED, CompareOptions, RunOptions
from ioulab.plugins import load_plugins
from ioulab.run_folders import Ledger
from ioulab.study.arms import Arm, read_arms
from ioulab.study.shelf import Shelf
from ioulab.yaml_files import yaml_text

R = TypeVar("R", bound=RunOptions)
SEEDS = 5
ARM_OPTIONS = ("hyp", "box_loss", "loss", *HYP_FLAGS)
# What belongs to one command or one machine. A plugin runs only when its user names it.
NOT_SAVED = ("resume", "project", "name", "exist_ok", "plugin", "jobs", "noplots")


@dataclass(frozen=True)
class Definition:
    options: CompareOptions
    arms: list[Arm]
    shelf: Shelf

    def __post_init__(self) -> None:
        if self.seeds[-1] > LAST_SEED:
            raise IoULabError(f"--seed: the study's seeds would pass {LAST_SEED}. Start lower.")

    @property
    def seeds(self) -> range:
        first = self.options.seed or 0
        return range(first, first + (self.options.seeds or SEEDS))

    @property
    def split(self) -> str:
        return self.options.task or "val"

    def repeating_options(self, folder: Path, automatic: dict[str, Any]) -> CompareOptions:
        """If the hyp files have changed since the study began, its own copies are written to the folder."""
        place: dict[str, Any] = {
            "project": self.shelf.project,
            "name": self.shelf.name,
            "resume": None,
            "exist_ok": False,
            "jobs": None,
        }
        settled = {key: automatic[key] for key in ("batch_size", "precision", "threads")}
        options = CompareOptions(**self.options.plain() | place | settled)
        with contextlib.suppress(IoULabError, OSError):
            if _plain(read_arms(options)) == _plain(self.arms):
                return options
        files = [folder / f"hyp.{name}.yaml" for name in unique_names([safe_name(arm.name) for arm in self.arms])]
        ledger = Ledger(folder)
        for file, arm in zip(files, self.arms, strict=True):
            with ledger.writing(file.name):
                write_atomically(file, yaml_text(arm.hyp.written_values()))
        return dataclasses.replace(options, hyp=tuple(files), box_loss=(), loss=None)

    def plain(self) -> dict[str, Any]:
        return saved_options(self.options) | {"arms": _plain(self.arms)}


def _plain(arms: list[Arm]) -> list[dict[str, Any]]:
    return [{"name": arm.name, "hyp": arm.hyp.written_values()} for arm in arms]


def define(options: CompareOptions) -> Definition:
    load_plugins(options.plugin)
    shelf, given = Shelf.of("study", options, options.project, options.resume), options.given()
    if not shelf.resumed:
        return Definition(options, read_arms(options), shelf)
    saved = shelf.resumed.read("study")
    options = resumed_options(options, saved)
    if not given.keys() & set(ARM_OPTIONS):
        return Definition(options, [Arm(arm["name"], build_hyp(arm["hyp"])) for arm in saved["arms"]], shelf)
    # Arms that are given in one way replace those that were saved in the other.
    if "hyp" in given and "box_loss" not in given:
        options = dataclasses.replace(options, box_loss=(), loss=given.get("loss"))
    elif "hyp" not in given and len(options.hyp) > 1 and given.keys() & {"box_loss", "loss"}:
        options = dataclasses.replace(options, hyp=options.hyp[:1])
    return Definition(options, read_arms(options), shelf)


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
