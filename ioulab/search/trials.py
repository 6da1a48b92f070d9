"""One trial of a search, and the Optuna journal that all trials share."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ioulab.config.hyp import Hyp
from ioulab.search.space import hyp_of
from ioulab.study.store import RUNS
from ioulab.study.worker import Worker
from ioulab.training.history import AP
from ioulab.training.run import Run
from ioulab.training.trainer import DivergedError

JOURNAL = "trials.journal"
UNPRUNED_TRIALS = 5  # the first trials are never pruned
UNPRUNED_SHARE = 1 / 3  # of its epochs, which every trial runs
INDEX_KEY = "slot"  # under which the journal stores a trial's index
ENDED = (TrialState.COMPLETE, TrialState.PRUNED)


def open_journal(folder: Path, epochs: int, sampler_seed: int = 0) -> optuna.Study:
    """Open the Optuna study in the search's folder, or start one there."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    path = str(folder / JOURNAL)
    return optuna.create_study(
        storage=JournalStorage(JournalFileBackend(path, JournalFileOpenLock(path))),  # the other lock needs symlinks
        sampler=optuna.samplers.TPESampler(seed=sampler_seed % 2**32),
        pruner=optuna.pruners.MedianPruner(UNPRUNED_TRIALS, round(UNPRUNED_SHARE * epochs)),
        study_name="evolve",
        direction="maximize",
        load_if_exists=True,
    )


def ended_trials(journal: optuna.Study) -> dict[int, FrozenTrial]:
    """Return the trials that have ended, by index. Optuna's own numbers also count interrupted trials."""
    trials = journal.get_trials(deepcopy=False, states=ENDED)
    return dict(sorted((trial.user_attrs[INDEX_KEY], trial) for trial in trials))


@dataclass(frozen=True)
class TrialTask:
    """Runs the search's trial of one index. If that trial was interrupted, it continues with the same values."""

    index: int
    search: Path
    start: Hyp
    space: dict[str, BaseDistribution]
    seed: int

    def __call__(self, worker: Worker) -> None:
        sampler_seed = self.seed * 1_000_003 + self.index  # so that parallel trials draw different values
        journal = open_journal(self.search, worker.spec.settings.epochs, sampler_seed)
        if self.index in ended_trials(journal):
            return
        for interrupted in journal.get_trials(deepcopy=False, states=(TrialState.RUNNING,)):
            if interrupted.user_attrs.get(INDEX_KEY) == self.index:
                journal.enqueue_trial(interrupted.params)
                journal.tell(interrupted.number, state=TrialState.FAIL)
        trial = journal.ask(self.space)
        trial.set_user_attr(INDEX_KEY, self.index)
        hyp = worker.spec.fitted(hyp_of(self.start, trial.params), worker.shared.dataset)
        spec = worker.spec.with_hyp(hyp, self.seed)
        folder = self.search / RUNS / f"trial-{spec.key}"
        trial.set_user_attr("run", folder.name)
        run = worker.open_run(spec, folder)
        try:
            value = _train(run, trial)
        except DivergedError:
            trial.set_user_attr("diverged", True)
            value = 0.0
        trial.set_user_attr("epochs", len(run.history.rows))
        journal.tell(trial, value, TrialState.PRUNED if value is None else TrialState.COMPLETE)
        shutil.rmtree(run.folder.last.parent)  # hundreds of trials would leave gigabytes of weights


def _train(run: Run, trial: optuna.Trial) -> float | None:
    """Train the trial, and return its last epoch's mAP50-95, or None if it was pruned."""

    def report(row: dict[str, float]) -> None:
        if AP in row:
            trial.report(row[AP], int(row["epoch"]) + 1)

    with run.session():
        for row in run.history.rows:
            report(row)
        for row in run.epochs():
            report(row)
            is_last_epoch = row["epoch"] + 1 >= run.settings.epochs
            if AP in row and not is_last_epoch and trial.should_prune():
                return None
    return run.history.rows[-1][AP]
