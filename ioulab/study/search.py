"""train.py --evolve: a search for hyperparameters, with Optuna."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

from ioulab.datasets.loading import describe
from ioulab.errors import IoULabError, needs_extra
from ioulab.files import TRAINING_RUNS, locked, make_run_folder, write_atomically
from ioulab.hyp import read_hyp
from ioulab.options.training import CompareOptions, RunOptions, SpreadOptions, TrainOptions
from ioulab.plugins import load_plugins
from ioulab.schema import entries
from ioulab.study.definition import resumed_options, saved_options
from ioulab.study.folder import StudyFolder, key_of
from ioulab.study.lab import Lab
from ioulab.tables import counted, csv_text
from ioulab.training.setup import idle_keys
from ioulab.utils.box_loss import parse_box_losses
from ioulab.yaml_files import yaml_text

with needs_extra("evolve"):
    from optuna.trial import FrozenTrial, TrialState

    from ioulab.study.search_space import hyp_of, search_space
    from ioulab.study.trials import JOURNAL, TrialTask, ended_trials, open_journal

log = logging.getLogger(__name__)
SEARCHES = Path("runs/evolve")
START_FILE, BEST_FILE = "hyp_start.yaml", "hyp_evolve.yaml"


class Search:
    """In the folder of an earlier search of the same space and data, or else in a new one."""

    def __init__(self, options: TrainOptions) -> None:
        load_plugins(options.plugin)
        project, resumed = SEARCHES if options.project == TRAINING_RUNS else options.project, None
        if options.resume:
            resumed = StudyFolder.named(options.resume, project)
            options = resumed_options(options, resumed.read("search"))
        self.start, self.seed = read_hyp(options.hyp, options.hyp_flags()), options.seed or 0
        self.options, losses = (
            dataclasses.replace(options, hyp=self.start.written_values()),
            parse_box_losses(options.evolve_losses),
        )
        if losses and self.start.loss.loss == "v3":
            raise IoULabError(
                "--evolve-losses: the hyp file has loss v3, which has no box loss. Start from hyp.v4.yaml."
            )
        self.lab = Lab(options, options)
        self.key = key_of(
            self.lab.asked, self.start.written_values(), losses, self.seed, options.noval, options.val_period
        )
        project, name = (resumed.path.parent, resumed.path.name) if resumed else (project, options.name)
        earlier = [
            (folder, saved)
            for folder, saved in StudyFolder.readable_in(project, name)
            if saved.get("search") == self.key
        ]
        self.lab.settle(self.start, options.evolve or 1, earlier[0][1]["automatic"] if earlier else {})
        idle = [key for keys in idle_keys(self.lab.setup).values() for key in keys]
        self.space = search_space(self.lab.fitted(self.start), losses, idle)
        for loss in losses:
            self.lab.conditions.run_key(hyp_of(self.start, {"box_loss": loss}), self.seed)
        self.is_new = not earlier
        self.folder = earlier[0][0] if earlier else StudyFolder(make_run_folder(project, name, options.exist_ok))

    def run(self) -> CompareOptions:
        """Returns the options of the study that would confirm the winner."""
        folder, run = self.folder.path, self.lab.setup.run
        with locked(folder):
            self._take_folder()
            journal = open_journal(folder, run.epochs)
            if not journal.get_trials(False):
                journal.enqueue_trial({key: self.lab.fitted(self.start).plain()[key] for key in self.space})
            log.info(
                "Each trial: %s %s. Searching %s", counted(run.epochs, "epoch"), run.framing, ", ".join(self.space)
            )
            log.info("Saving to %s", folder)
            ended = ended_trials(journal)
            tasks = [
                TrialTask(slot, folder.absolute(), self.start, self.space, self.seed)
                for slot in range(self.options.evolve or 1)
                if slot not in ended
            ]
            if tasks:
                seats = self.lab.seats(len(tasks))
                log.info(
                    "%s to run, %s", counted(len(tasks), "trial"), self.lab.describe_work(seats, len(tasks), "at most")
                )
                with self.lab.pool(folder, seats) as pool:
                    for task in pool.run(tasks):
                        ended = ended_trials(journal)
                        best = self._save(ended)
                        log.info(
                            "[%d/%d] %s; the best is %.3f",
                            len(ended),
                            self.options.evolve,
                            _told(ended[task.slot]),
                            best.value if best else 0,
                        )
            return self._conclude(ended)

    def _take_folder(self) -> None:
        if self.is_new and (self.folder.path / JOURNAL).exists():
            raise IoULabError(f"{self.folder.path} holds a search with other settings or data. Choose another --name.")
        self.folder.write(saved_options(self.options) | {"search": self.key, "automatic": self.lab.automatic})
        write_atomically(
            self.folder.path / START_FILE, yaml_text({"loss": self.start.loss.loss} | self.start.written_values())
        )

    def _save(self, ended: dict[int, FrozenTrial]) -> FrozenTrial | None:
        """After each trial, so that a search that is stopped has its best so far."""
        rows = [
            [
                slot,
                _state(trial),
                f"{trial.value or 0:.6f}",
                trial.user_attrs["epochs"],
                *(hyp_of(self.start, trial.params).plain()[key] for key in self.space),
                trial.user_attrs["run"],
            ]
            for slot, trial in ended.items()
        ]
        write_atomically(
            self.folder.path / "evolve.csv", csv_text([["trial", "state", "AP", "epochs", *self.space, "run"], *rows])
        )
        best = max(
            (one for one in ended.values() if _state(one) == "done"), key=lambda one: one.value or 0, default=None
        )
        if best:
            note = f"# The best of {counted(len(ended), 'trial')}. Its AP there, {best.value:.3f}, is optimistic.\n"
            write_atomically(
                self.folder.path / BEST_FILE, note + yaml_text(hyp_of(self.start, best.params).written_values())
            )
        return best

    def _conclude(self, ended: dict[int, FrozenTrial]) -> CompareOptions:
        folder, best = self.folder.path, self._save(ended)
        if best is None:
            raise IoULabError("every trial diverged. Lower lr0 or the loss gains in the hyp file.")
        if not self.options.noplots:
            from ioulab.study.search_plots import plot_parameters, plot_progress

            plot_progress(folder / "evolve_progress.png", ended)
            plot_parameters(folder / "evolve.png", list(ended.values()), best, self.space)
        log.info(
            "\nThe best trial has AP %.3f, and the start %s. Its hyp file is %s",
            best.value,
            _told(min(ended.values(), key=lambda one: one.number)).replace("AP ", ""),
            folder / BEST_FILE,
        )
        log.info(
            "That score is optimistic: the highest of %s owes something to luck, with this seed and these images.",
            counted(len(ended), "trial"),
        )
        shared: dict[str, Any] = {
            entry.key: getattr(self.options, entry.key)
            for base in (RunOptions, SpreadOptions)
            for entry in entries(base)
        }
        left_out = ("name", "exist_ok", "optimizer", "cos_lr", "label_smoothing")  # the hyp files hold the last three
        has_test = "test" in describe(self.lab.dataset.source).splits
        own: dict[str, Any] = {
            "hyp": (folder / START_FILE, folder / BEST_FILE),
            "seed": self.seed + 1,
            "task": "test" if has_test else None,
        }
        return CompareOptions(**{key: value for key, value in shared.items() if key not in left_out} | own)


def _state(trial: FrozenTrial) -> str:
    return "pruned" if trial.state == TrialState.PRUNED else "diverged" if trial.user_attrs.get("diverged") else "done"


def _told(trial: FrozenTrial) -> str:
    state = _state(trial)
    return (
        f"AP {trial.value:.3f}" if state == "done" else f"{state} after {counted(trial.user_attrs['epochs'], 'epoch')}"
    )
