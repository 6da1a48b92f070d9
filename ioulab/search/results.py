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
    folder: Path
    start: Hyp
    space: dict[str, BaseDistribution]
    ended: dict[int, FrozenTrial]  # by index

    @property
    def best(self) -> FrozenTrial | None:
        whole = (trial for trial in self.ended.values() if _state(trial) == "done")
        return max(whole, key=lambda trial: trial.value or 0, default=None)

    def save(self) -> None:
        rows = [self._row(index, trial) for index, trial in self.ended.items()]
        header = ["trial", "state", "AP", "epochs", *self.space, "run"]
        write_unless_held_open(self.folder / "evolve.csv", csv_text([header, *rows]))
        if best := self.best:
            note = f"# The best of {counted(len(rows), 'trial')}. Its AP there, {best.value:.3f}, is optimistic.\n"
            write_atomically(
                self.folder / BEST_FILE, note + yaml_text(hyp_of(self.start, best.params).written_values())
            )

    def _row(self, index: int, trial: FrozenTrial) -> list[object]:
        values, notes = hyp_of(self.start, trial.params).to_dict(), trial.user_attrs
        return [
            index,
            _state(trial),
            f"{trial.value or 0:.6f}",
            notes["epochs"],
            *map(values.get, self.space),
            notes["run"],
        ]

    def line(self, index: int) -> str:
        best = self.best
        return _told(self.ended[index]) + (f"; the best is {best.value:.3f}" if best else "")

    def conclude(self, start_parameters: dict[str, Any], noplots: bool) -> None:
        if (best := self.best) is None:
            raise IoULabError("every trial diverged. Lower lr0 or the loss gains in the hyp file.")
        if not noplots:
            from ioulab.search.plots import plot_parameters, plot_progress

            plot_progress(self.folder / "evolve_progress.png", self.ended)
            plot_parameters(self.folder / "evolve.png", list(self.ended.values()), best, self.space)
        start = next((_told(one) for one in self.ended.values() if one.params == start_parameters), "not run")
        log.info("\nThe start: %s. The best trial: %s, with %s", start, _told(best), self.folder / BEST_FILE)
        trials = counted(len(self.ended), "trial")
        log.info("That is optimistic: the best of %s owes something to luck, with this seed and these images.", trials)


def _state(trial: FrozenTrial) -> str:
    return "pruned" if trial.state == TrialState.PRUNED else "diverged" if trial.user_attrs.get("diverged") else "done"


def _told(trial: FrozenTrial) -> str:
    epochs = counted(trial.user_attrs["epochs"], "epoch")
    return f"AP {trial.value:.3f}" if _state(trial) == "done" else f"{_state(trial)} after {epochs}"
