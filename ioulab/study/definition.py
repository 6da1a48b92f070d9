"""What a study was asked to be: from the command, or with --resume from its record. Nothing here needs torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ioulab.config.options.training import HYP_FLAGS, LAST_SEED, CompareOptions, RunOptions
from ioulab.errors import IoULabError
from ioulab.plugins import load_plugins
from ioulab.schema import entries
from ioulab.study.arm_reader import read_arms
from ioulab.study.arms import Arm
from ioulab.study.store import StudyRecord, StudyStore
from ioulab.system.files import write_atomically
from ioulab.system.run_folders import Ledger
from ioulab.system.yaml_files import yaml_text

Options = TypeVar("Options", bound=RunOptions)
SEEDS = 5
MAX_SEEDS = 10
MARGIN = 0.01
ARM_OPTIONS = ("hyp", "box_loss", "loss", "arms", "vary", "cfg", "weights", *HYP_FLAGS)  # a model brings its family
PATH_OPTIONS = ("data", "cfg", "weights", "hyp", "arms")
OWN_ARMS = "study-arms.yaml"


@dataclass(frozen=True)
class StudyDefinition:
    """A study's options and arms, and the store that it goes into."""

    options: CompareOptions
    arms: list[Arm]
    store: StudyStore

    def __post_init__(self) -> None:
        if self.seeds[-1] > LAST_SEED:
            raise IoULabError(f"--seed: the study's seeds would pass {LAST_SEED}. Start lower.")

    @property
    def seeds(self) -> range:
        """Return the seeds with which each arm is trained. With --seeds auto, an arm may need only the first ones."""
        first = self.options.seed or 0
        count = self.max_seeds if self.options.seeds == "auto" else self.options.seeds or SEEDS
        return range(first, first + count)

    @property
    def max_seeds(self) -> int:
        """Return the number of seeds up to which the study plans its looks."""
        return self.options.max_seeds or MAX_SEEDS

    @property
    def margin(self) -> float:
        """Return the gap in mAP50-95 within which an arm is equivalent to the baseline."""
        return self.options.margin or MARGIN

    @property
    def split(self) -> str:
        """Return the split that scores the arms."""
        return self.options.task or "val"

    def repeating_options(self, folder: Path, machine_settings: dict[str, Any]) -> CompareOptions:
        """Return the options that repeat the study on any machine.

        If no file holds the arms as the study began with them, they are written to the folder, and that file is named.
        """
        place: dict[str, Any] = {"project": self.store.project, "name": self.store.name, "exist_ok": False}
        fixed = {key: machine_settings[key] for key in ("batch_size", "precision", "threads")}
        place |= {"resume": None, "jobs": None, "reuse": False}
        options = CompareOptions(**self.options.to_dict() | place | fixed)
        with contextlib.suppress(IoULabError, OSError):
            if not isinstance(options.arms, dict) and _stored_arms(read_arms(options)) == _stored_arms(self.arms):
                return options
        with Ledger(folder).writing(OWN_ARMS) as path:
            rows = {arm.name: {**arm.options, **arm.hyp.written_values()} for arm in self.arms}
            write_atomically(path, yaml_text(rows))
        return dataclasses.replace(options, arms=folder / OWN_ARMS, hyp=(), box_loss=(), loss=None, vary=())

    def to_dict(self) -> StudyRecord:
        """Return the definition as the study's record holds it."""
        return stored_command(self.store, self.options) | {"arms": _stored_arms(self.arms)}


def define_study(options: CompareOptions) -> StudyDefinition:
    """Read the arms that the command names, or those of the study that it resumes."""
    if options.max_seeds and isinstance(options.seeds, int) and options.seeds > options.max_seeds:
        raise IoULabError(f"--max-seeds {options.max_seeds} is below --seeds {options.seeds}. Raise it.")
    load_plugins(options.plugin, afresh=True)  # a notebook may have loaded them before an edit
    store = StudyStore.open("study", options, options.project, options.resume)
    if not store.resumed:
        return StudyDefinition(options, read_arms(options), store)
    given = options.given()
    record = store.resumed.read("study")
    options = resumed_options(options, record)
    if not given.keys() & set(ARM_OPTIONS):
        return StudyDefinition(options, _resumed_arms(record), store)
    # Arms that are given in one way replace those that were saved in the other.
    if given.keys() & {"arms", "box_loss"} or len(given.get("hyp", ())) > 1:
        options = dataclasses.replace(options, arms=given.get("arms"), vary=given.get("vary", ()))
    if "arms" in given:
        shared_hyp = options.hyp if "hyp" in given or len(options.hyp) == 1 else ()
        options = dataclasses.replace(options, hyp=shared_hyp, box_loss=given.get("box_loss", ()))
    elif "hyp" in given and "box_loss" not in given:
        options = dataclasses.replace(options, box_loss=(), loss=given.get("loss"))
    elif "hyp" not in given and len(options.hyp) > 1 and given.keys() & {"box_loss", "loss"}:
        options = dataclasses.replace(options, hyp=options.hyp[:1])
    return StudyDefinition(options, read_arms(options), store)


def _resumed_arms(record: StudyRecord) -> list[Arm]:
    """Return the arms as the study began with them, whatever has become of the files that named them."""
    arms = [Arm.from_dict(stored) for stored in record["arms"]]
    return [dataclasses.replace(arm, options=_with_paths_from_here(arm.options, record)) for arm in arms]


def stored_command(store: StudyStore, options: RunOptions) -> StudyRecord:
    """Return what --resume needs of a study's or a search's command."""
    lasting = {entry.key for entry in entries(type(options)) if not entry.rule.per_command}
    return {
        "kind": store.kind,
        "name": store.name,
        "options": {key: value for key, value in options.to_dict().items() if key in lasting},
        "working_folder": str(Path.cwd()),
        "plugins": [path.name for path in options.plugin],
    }


def resumed_options(options: Options, record: StudyRecord) -> Options:
    """Return the saved options, with those that this command gives in their place."""
    if record["plugins"] and not options.plugin:
        raise IoULabError(f"its runs use plugins. If you trust them, add --plugin {' '.join(record['plugins'])}.")
    return type(options)(**_with_paths_from_here(record["options"], record) | options.given())


def _with_paths_from_here(saved: Mapping[str, Any], record: StudyRecord) -> dict[str, Any]:
    began_in = Path(record["working_folder"])
    return {key: _from_here(value, began_in) if key in PATH_OPTIONS else value for key, value in saved.items()}


def _from_here(saved: Any, began_in: Path) -> Any:
    """Return a saved path, or a list of them, so that it leads to the same file from today's working folder."""
    if isinstance(saved, list):
        return [_from_here(path, began_in) for path in saved]
    if isinstance(saved, str) and began_in != Path.cwd() and (began_in / saved).exists():
        return str(began_in / saved)
    return saved


def _stored_arms(arms: list[Arm]) -> list[dict[str, Any]]:
    return [arm.to_dict() for arm in arms]
