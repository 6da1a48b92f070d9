"""train.py --evolve: a search for hyperparameters, with Optuna."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from ioulab.datasets.loading import describe
from ioulab.errors import IoULabError, needs_extra
from ioulab.files import locked, write_atomically
from ioulab.hyp import read_hyp
from ioulab.options.training import HYP_FLAGS, CompareOptions, TrainOptions
from ioulab.plugins import load_plugins
from ioulab.schema import pick
from ioulab.study.definition import resumed_options, saved_options
from ioulab.study.folder import key_of
from ioulab.study.lab import Lab
from ioulab.study.shelf import Shelf
from ioulab.tables import counted
from ioulab.training.setup import idle_keys
from ioulab.utils.box_loss import parse_box_losses
from ioulab.yaml_files import yaml_text

with needs_extra("evolve"):
    from ioulab.study.search_results import BEST_FILE, SearchResults
    from ioulab.study.search_space import hyp_of, search_space
    from ioulab.study.trials import TrialTask, ended_trials, open_journal

log = logging.getLogger(__name__)
SEARCHES, START_FILE = Path("runs/evolve"), "hyp_start.yaml"


class Search:
    def __init__(self, options: TrainOptions, trials: int) -> None:
        load_plugins(options.plugin)
        project = options.project if "project" in options.given() else SEARCHES
        shelf = Shelf.of("search", options, project, options.resume)
        options = resumed_options(options, shelf.resumed.read("search")) if shelf.resumed else options
        self.start, losses = read_hyp(options.hyp, options.hyp_flags()), parse_box_losses(options.evolve_losses)
        if losses and self.start.loss.loss == "v3":
            raise IoULabError("--evolve-losses: the hyp file has loss v3, which has no box loss. Use hyp.v4.yaml.")
        self.options = dataclasses.replace(options, hyp=self.start.written_values())
        self.trials, self.seed = trials, options.seed or 0
        self.lab = lab = Lab(options, options, shelf, [self.start], trials)
        idle = [key for keys in idle_keys(lab.setup).values() for key in keys]
        self.space = search_space(lab.fitted(self.start), losses, idle)
        starts = (self.start, *(hyp_of(self.start, {"box_loss": loss}) for loss in losses))
        pruning = lab.setup.run.noval, lab.setup.run.val_period
        self.contents = [key_of([lab.conditions.run_key(lab.fitted(hyp), self.seed) for hyp in starts], pruning)]
        self.folder = shelf.claim(self.contents)

    def run(self) -> CompareOptions:
        """Returns the options of the study that would confirm the winner."""
        folder, run = self.folder.path, self.lab.setup.run
        with locked(folder):
            self.folder.write(self.lab.record(self.contents) | saved_options(self.options))
            start = {"loss": self.start.loss.loss} | self.start.written_values()
            write_atomically(folder / START_FILE, yaml_text(start))
            self.journal = open_journal(folder, run.epochs)
            start_parameters = {key: self.lab.fitted(self.start).plain()[key] for key in self.space}
            if not self.journal.get_trials(False):
                self.journal.enqueue_trial(start_parameters)
            log.info(
                "Each trial: %s %s. Searching %s", counted(run.epochs, "epoch"), run.framing, ", ".join(self.space)
            )
            log.info("Saving to %s", folder)
            if slots := sorted(set(range(self.trials)) - ended_trials(self.journal).keys()):
                self._fill(slots)
            self._saved_results().conclude(start_parameters, self.options.noplots)
        return self._confirming_study()

    def _fill(self, slots: Sequence[int]) -> None:
        folder, seats = self.folder.path, self.lab.seats(len(slots))
        log.info("%s to run, %s", counted(len(slots), "trial"), self.lab.describe_work(seats, len(slots), "at most"))
        with self.lab.pool(folder, seats) as pool:
            for task in pool.run(
                [TrialTask(slot, folder.absolute(), self.start, self.space, self.seed) for slot in slots]
            ):
                results = self._saved_results()  # so that a search that is stopped has its best so far
                log.info("[%d/%d] %s", len(results.ended), self.trials, results.line(task.slot))

    def _saved_results(self) -> SearchResults:
        results = SearchResults(self.folder.path, self.start, self.space, ended_trials(self.journal))
        results.save()
        return results

    def _confirming_study(self) -> CompareOptions:
        left_out = ("project", "name", "exist_ok", "resume", *HYP_FLAGS)  # the hyp files hold those flags' keys
        shared = {key: value for key, value in self.options.plain().items() if key not in left_out}
        task = "test" if "test" in describe(self.lab.dataset.source).splits else None
        hyps = [self.folder.path / name for name in (START_FILE, BEST_FILE)]
        return pick(CompareOptions, shared | {"hyp": hyps, "seed": self.seed + 1, "task": task})
