"""train.py --evolve: a search for hyperparameters, with Optuna."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.config.options.training import HYP_FLAGS, CompareOptions, TrainOptions
from ioulab.datasets.loading import read_dataset_config
from ioulab.errors import IoULabError, needs_extra
from ioulab.plugins import load_plugins
from ioulab.schema import pick
from ioulab.study.arms import Arm
from ioulab.study.context import KeyOf, StudyContext, current_key
from ioulab.study.definition import resumed_options, stored_command
from ioulab.study.executor import Executor
from ioulab.study.store import StudyFolder, StudyStore
from ioulab.system.files import locked, write_atomically
from ioulab.system.tables import counted, printable
from ioulab.system.yaml_files import yaml_text
from ioulab.training.default_family import read_hyp_for_model
from ioulab.training.spec import RunSpec, digest_of
from ioulab.training.startup_log import idle_keys
from ioulab.utils.box_loss_names import parse_box_losses

with needs_extra("evolve"):
    from ioulab.search.results import BEST_FILE, SearchResults
    from ioulab.search.space import hyp_of, search_space
    from ioulab.search.trials import TrialTask, ended_trials, open_journal

if TYPE_CHECKING:
    import optuna

log = logging.getLogger(__name__)
SEARCHES = Path("runs/evolve")
START_FILE = "hyp_start.yaml"


class Search:
    """Trains trials with hyps that Optuna proposes, and writes the best as a hyp file."""

    def __init__(self, options: TrainOptions, trials: int) -> None:
        """Check the start and the data, and only then choose the folder."""
        load_plugins(options.plugin)
        project = options.project if "project" in options.given() else SEARCHES
        self.store = StudyStore.open("search", options, project, options.resume)
        if self.store.resumed:
            options = resumed_options(options, self.store.resumed.read("search"))
        self.start = read_hyp_for_model(options.hyp, options)
        box_losses = parse_box_losses(options.evolve_losses)
        if box_losses and not self.start.loss.family.has_box_loss:
            family = self.start.loss.loss
            raise IoULabError(f"--evolve-losses: the hyp file's loss {family} has no box loss. Use hyp.v4.yaml.")
        self.options = dataclasses.replace(options, hyp=self.start.written_values())
        self.trials = trials
        self.seed = options.seed or 0

        starts = [self.start, *(hyp_of(self.start, {"box_loss": name}) for name in box_losses)]
        context = StudyContext.resolve(options, [Arm("", hyp) for hyp in starts], trials, self.store)
        self.fitted_starts = [spec.hyp for spec in context.specs]
        idle = [key for keys in idle_keys(context.spec, len(context.dataset.names)).values() for key in keys]
        self.space = search_space(self.fitted_starts[0], box_losses, idle)
        self.folder, self.context = context.choose_folder(self.store, self._contents, _has_no_edits_since)

    def run(self) -> CompareOptions:
        """Run the trials that are missing. Return the options of the study that would confirm the best."""
        folder = self.folder.path
        settings = self.context.spec.settings
        contents = self._contents(self.context.specs, current_key)
        with locked(folder):
            command = stored_command(self.store, self.options)
            self.folder.write(command | {"automatic": self.context.machine_settings(), "contents": contents})
            self.context.code.write(folder)
            start_hyp = {"loss": self.start.loss.loss} | self.start.written_values()
            write_atomically(folder / START_FILE, yaml_text(start_hyp))
            journal = open_journal(folder, settings.epochs)
            start_parameters = {key: self.fitted_starts[0].to_dict()[key] for key in self.space}
            if not journal.get_trials(False):
                journal.enqueue_trial(start_parameters)
            length = f"{counted(settings.epochs, 'epoch')} {settings.geometry}"
            log.info("Each trial: %s. Searching %s", length, ", ".join(self.space))
            log.info("Saving to %s", folder)
            if missing := sorted(set(range(self.trials)) - ended_trials(journal).keys()):
                self._run_trials(missing, journal)
            self._save_results(journal).conclude(start_parameters, self.options.noplots)
        return self._confirming_study()

    def _contents(self, specs: Sequence[RunSpec], key_of: KeyOf) -> list[str]:
        """Return the search's one key: that of the runs it starts from, and of the validations that prune trials."""
        start_keys = [key_of(spec) for spec in specs]
        return [digest_of(start_keys, (specs[0].settings.noval, specs[0].settings.val_period))]

    def _run_trials(self, indices: Sequence[int], journal: optuna.Study) -> None:
        folder = self.folder.path.absolute()
        tasks = [TrialTask(index, folder, self.start, self.space, self.seed) for index in indices]
        with contextlib.closing(Executor(self.context, folder)) as executor:
            plan = executor.start(len(tasks), len(tasks) * self.context.spec.settings.epochs, bound="at most")
            log.info("%s to run, %s", counted(len(tasks), "trial"), plan)
            for task in executor.run(tasks):
                results = self._save_results(journal)  # so that a search that is stopped has its best so far
                log.info("[%d/%d] %s", len(results.ended), self.trials, results.line(task.index))

    def _save_results(self, journal: optuna.Study) -> SearchResults:
        results = SearchResults(self.folder.path, self.start, self.space, ended_trials(journal))
        results.save()
        return results

    def _confirming_study(self) -> CompareOptions:
        left_out = ("project", "name", "exist_ok", "resume", *HYP_FLAGS)  # the hyp files hold those flags' keys
        shared = {key: value for key, value in self.options.to_dict().items() if key not in left_out}
        task = "test" if "test" in read_dataset_config(self.context.dataset.source).splits else None
        hyps = [self.folder.path / name for name in (START_FILE, BEST_FILE)]
        return pick(CompareOptions, shared | {"hyp": hyps, "seed": self.seed + 1, "task": task})


def _has_no_edits_since(folder: StudyFolder, context: StudyContext) -> bool:
    """Tell whether a stored search may go on. An upgrade does not end it, since a study confirms its result."""
    changes = context.code.changes_since(folder.path)
    if changes.edits:
        log.info("The search in %s does not go on, because of changes in %s.", folder.path, printable(str(changes)))
    return not changes.edits
