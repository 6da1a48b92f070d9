"""Finding a run's folder. Its name ends in the digest of the code that trains it, and then in the run's key."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ioulab.study.code import Code, CodeChanges
from ioulab.study.score import Score
from ioulab.study.store import RUNS
from ioulab.system.files import building, safe_name
from ioulab.training.run_folder import RunFolder

SCORES = "score-*.json"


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

    def folder(self, label: str, keys: Sequence[str], code: Code, score_name: str) -> Path:
        """Return the folder of the run that goes by any of these keys. A new one is named by the first."""
        ending = f"-{code.digest}-{keys[0]}"
        if ending not in self._found:
            new_folder = self.runs / (safe_name(label.replace(" ", "-")) + ending)
            stored = self._stored(keys)
            same = next((run for run in stored if run.name.endswith(ending)), None)
            other = next((run for run in stored if _needs_no_training(run, score_name)), None)
            self._found[ending] = self._in_study(same) if same else self._without_same_code(other, code, new_folder)
        return self._found[ending]

    def _stored(self, keys: Sequence[str]) -> list[Path]:
        """Return this study's runs of those keys, and then other studies' finished ones.

        The newest come first: older code may have had a fault that the user has mended since.
        """
        own = [run for key in keys for run in self.runs.glob(f"*-{key}")]
        project = self.runs.parent.parent
        others = [run for key in keys for run in project.glob(f"*/{RUNS}/*-{key}")] if self.copies else []
        finished_others = filter(_is_finished, others)
        return [run for runs in (own, finished_others) for run in sorted(runs, key=_scored_at, reverse=True)]

    def _without_same_code(self, other: Path | None, code: Code, new_folder: Path) -> Path:
        """Return the run that other code trained, if there is one and that is accepted, or else the new folder."""
        if other is None:
            return new_folder
        if not self.accepts_other_code:
            self.passed_over[new_folder] = code.changes_since(other)
            return new_folder
        folder = self._in_study(other)
        self.of_other_code[folder] = code.changes_since(other)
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
    return any(run.glob(SCORES))


def _scored_at(run: Path) -> int:
    return min((score.stat().st_mtime_ns for score in run.glob(SCORES)), default=0)


def _needs_no_training(run: Path, score_name: str) -> bool:
    """Tell whether the run has that score, or the finished weights from which to compute it."""
    if (run / score_name).exists():
        return True
    return RunFolder(run).last.exists() and any(not Score.read(score).diverged for score in run.glob(SCORES))
