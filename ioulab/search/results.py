"""What a search has found so far."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from ioulab.config.hyp import Hyp
from ioulab.errors import IoULabError
from ioulab.search.space import hyp_of
from ioulab.system.files import write_atomically, write_unless_held_open
from ioulab.system.tables import counted, csv_text
from ioulab.system.yaml_files import yaml_text

log = logging.getLogger(__name__)
BEST_FILE = "hyp_evolve.yaml"


@dataclass(frozen=True)
class SearchResults:
    """Holds the trials that have ended, and writes and reports them."""

    folder: Path
    start: Hyp
    space: dict[str, BaseDistribution]
    ended: dict[int, FrozenTrial]  # by index

    @property
    def best(self) -> FrozenTrial | None:
        """Return the best of the trials that ran to their end, if there is one."""
        finished = (trial for trial in self.ended.values() if _state(trial) == "done")
        return max(finished, key=lambda trial: trial.value or 0, default=None)

    def save(self) -> None:
        """Write evolve.csv, and the best trial's hyp file."""
        header = ["trial", "state", "AP", "epochs", *self.space, "run"]
        rows = [self._row(index, trial) for index, trial in self.ended.items()]
        write_unless_held_open(self.folder / "evolve.csv", csv_text([header, *rows]))
        if best := self.best:
            note = f"# The best of {counted(len(rows), 'trial')}. Its mAP50-95 of {best.value:.3f} is optimistic.\n"
            values = hyp_of(self.start, best.params).written_values()
            write_atomically(self.folder / BEST_FILE, note + yaml_text(values))

    def _row(self, index: int, trial: FrozenTrial) -> list[object]:
        hyp = hyp_of(self.start, trial.params).to_dict()
        values = [hyp.get(key) for key in self.space]
        notes = trial.user_attrs
        return [index, _state(trial), f"{trial.value or 0:.6f}", notes["epochs"], *values, notes["run"]]

    def line(self, index: int) -> str:
        """Return the log line of a trial that has just ended."""
        ending = _ending(self.ended[index])
        best = self.best
        return f"{ending}; the best is {best.value:.3f}" if best else ending

    def conclude(self, start_parameters: dict[str, Any], noplots: bool) -> None:
        """Draw the charts, and log how the best trial compares with the start."""
        best = self.best
        if best is None:
            raise IoULabError("every trial diverged. Lower lr0 or the loss gains in the hyp file.")
        trials = list(self.ended.values())
        if not noplots:
            from ioulab.search.plots import plot_parameters, plot_progress

            plot_progress(self.folder / "evolve_progress.png", self.ended)
            plot_parameters(self.folder / "evolve.png", trials, best, self.space)
        start = next((_ending(trial) for trial in trials if trial.params == start_parameters), "not run")
        log.info("\nThe start: %s. The best trial: %s, with %s", start, _ending(best), self.folder / BEST_FILE)
        count = counted(len(trials), "trial")
        log.info("That score is optimistic: the best of %s is partly luck with this seed and these images.", count)


def _state(trial: FrozenTrial) -> str:
    if trial.state == TrialState.PRUNED:
        return "pruned"
    return "diverged" if trial.user_attrs.get("diverged") else "done"


def _ending(trial: FrozenTrial) -> str:
    """Say how the trial ended."""
    state = _state(trial)
    if state == "done":
        return f"mAP50-95 {trial.value:.3f}"
    return f"{state} after {counted(trial.user_attrs['epochs'], 'epoch')}"
