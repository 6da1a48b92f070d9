"""Finding a run's folder. Its name ends in the digest of the code that trains it, and then in the run's key."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ioulab.study.code import Code, CodeChanges
from ioulab.study.store import RUNS
from ioulab.system.files import building, safe_name


class RunFinder:
    """Finds each run in a study's folder, copies it from another study of the project, or names a new folder for it.

    With `accepts_other_code`, a finished run is taken though other code trained it. Without `copies`, nothing is
    written, and no other study is searched.
    """

    def __init__(self, study: Path, accepts_other_code: bool, copies: bool = True) -> None:
        self.runs = study.absolute() / RUNS
        self.accepts_other_code = accepts_other_code
        self.copies = copies
        self.passed_over: dict[Path, CodeChanges] = {}  # by the new folder of a run that other code had trained
        self.of_other_code: dict[Path, CodeChanges] = {}  # by the folder of such a run that was taken all the same
        self._found: dict[str, Path] = {}  # arms that are alike share their runs

    def folder(self, label: str, keys: Sequence[str], code: Code) -> Path:
        """Return the folder of the run that goes by any of these keys. A new one is named by the first."""
        ending = f"-{code.digest}-{keys[0]}"
        if ending not in self._found:
            new_folder = self.runs / (safe_name(label.replace(" ", "-")) + ending)
            self._found[ending] = self._find(keys, code, ending, new_folder)
        return self._found[ending]

    def _find(self, keys: Sequence[str], code: Code, ending: str, new_folder: Path) -> Path:
        own = [run for key in keys for run in sorted(self.runs.glob(f"*-{key}"))]
        project = self.runs.parent.parent
        others = [run for key in keys for run in sorted(project.glob(f"*/{RUNS}/*-{key}"))] if self.copies else []
        # A run that stopped halfway goes on only in its own study and with its own code.
        usable = [run for run in own if run.name.endswith(ending) or _is_finished(run)]
        usable += filter(_is_finished, others)
        for run in usable:
            if run.name.endswith(ending):
                return self._in_study(run)
        if not usable:
            return new_folder
        if not self.accepts_other_code:
            self.passed_over[new_folder] = min(map(code.changes_since, usable), key=len)
            return new_folder
        folder = self._in_study(usable[0])
        self.of_other_code[folder] = code.changes_since(folder)
        return folder

    def _in_study(self, run: Path) -> Path:
        """Return the run's folder in this study. A copy keeps its name, by which studies know that they share it."""
        folder = self.runs / run.name
        if not _is_finished(folder) and folder != run:
            shutil.rmtree(folder, ignore_errors=True)  # the same run, stopped halfway under other code
            with building(folder) as draft:
                shutil.copytree(run, draft, dirs_exist_ok=True)
        return folder


def holds_other_code(study: Path, codes: Iterable[Code]) -> bool:
    """Tell whether a study's folder has a run that none of these codes trained."""
    marks = [f"-{code.digest}-" for code in codes]
    return any(not any(mark in run.name for mark in marks) for run in study.glob(f"{RUNS}/[!.]*") if run.is_dir())


def _is_finished(run: Path) -> bool:
    return any(run.glob("score-*.json"))
