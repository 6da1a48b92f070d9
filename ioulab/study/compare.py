"""compare.py: a study from its definition to its report."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ioulab.config.options.training import CompareOptions
from ioulab.errors import IoULabError
from ioulab.study.arm_diff import arms_table, cautions
from ioulab.study.arm_values import arm_values, training_length
from ioulab.study.code import CodeChanges
from ioulab.study.context import KeyOf, StudyContext, current_key
from ioulab.study.definition import StudyDefinition
from ioulab.study.executor import Executor
from ioulab.study.looks import Looks
from ioulab.study.progress import Progress
from ioulab.study.rounds import VAL_SCORE, Rounds
from ioulab.study.run_finder import RunFinder, holds_other_code
from ioulab.study.run_task import RunTask
from ioulab.study.score import Score
from ioulab.study.shared_inputs import TestSplit
from ioulab.study.store import OUTPUTS, RECORD, StudyFolder
from ioulab.study.worker import TUNING
from ioulab.system.files import locked
from ioulab.system.run_folders import Ledger
from ioulab.system.tables import counted, format_table, printable
from ioulab.training.inputs import dataset_digest
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSpec

if TYPE_CHECKING:
    from ioulab.study.report.result import StudyResult

log = logging.getLogger(__name__)
OnRun = Callable[[dict[str, Any]], object]


class _RunIsMissingError(Exception):
    """Ends a trial of a study's rounds that may train nothing."""


class Study:
    """Trains each arm with each seed, unless that run is stored already, and reports which arms differ."""

    def __init__(self, definition: StudyDefinition) -> None:
        """Check the arms and the splits, and only then choose the folder."""
        self.definition = definition
        self.options = definition.options
        runs = len(definition.arms) * len(definition.seeds)
        context = StudyContext.resolve(self.options, definition.arms, runs, definition.store)
        dataset = context.dataset
        specs = dict(zip((arm.name for arm in definition.arms), context.specs, strict=True))
        self.arms = [dataclasses.replace(arm, hyp=specs[arm.name].hyp) for arm in definition.arms]
        self.values = arm_values(context.specs, dataset)
        self.codes = {name: context.code.of_run(spec) for name, spec in specs.items()}
        self.test_split = TestSplit.read(context.spec.settings, dataset.names) if definition.split == "test" else None
        self.score_name = f"score-test-{dataset_digest(self.test_split.dataset)}.json" if self.test_split else VAL_SCORE
        self.folder, self.context = context.choose_folder(definition.store, self._contents, self._suits_code)

    def run(self, command_for: Callable[[CompareOptions], str], on_run: OnRun | None = None) -> StudyResult:
        """Train what is missing, and publish the result. `command_for` spells the command that has those options."""
        folder = self.folder
        with locked(folder.path):
            Ledger(folder.path).reserve(OUTPUTS["study"])  # an earlier release's folder has reserved fewer
            is_reopened = self._is_resumed_and_finished(folder, self.context)
            finder = RunFinder(folder.path, self.options.reuse or is_reopened, copies=not is_reopened)
            self._write_record(_recorded_looks(folder))
            self._log_plan()
            with contextlib.closing(Executor(self.context, folder.path, self.test_split)) as executor:
                rounds = self._rounds(folder, self.context, finder)
                outcome = rounds.run(partial(self._complete, executor, finder, on_run), self._write_record)

            from ioulab.study.report.outputs import publish  # matplotlib and tabulate are slow to import
            from ioulab.study.report.result import StudyInfo, StudyResult

            trained_on = self.context.dataset
            scored_on = self.test_split.dataset if self.test_split else trained_on
            info = StudyInfo(
                settings=self.context.spec.settings,
                trained_on=trained_on,
                local_device=self.context.local_device,
                dataset=scored_on,
                split=self.definition.split,
                seeds=list(self.definition.seeds[: max(map(len, outcome.tasks))]),
                seeds_are_automatic=self.options.seeds == "auto",
                names_are_generated=bool(self.options.vary) and not self.options.arms and len(self.options.hyp) < 2,
                max_seeds=self.definition.max_seeds,
                margin=self.definition.margin,
                command=command_for(self.definition.repeating_options(folder.path, self.context.machine_settings())),
                dataset_warnings=tuple(dict.fromkeys((*trained_on.warnings, *scored_on.warnings))),
                other_code=finder.of_other_code,
            )
            result = StudyResult.of(folder.path, info, self.arms, self.values, outcome)
            publish(result, self.options.noplots)
        if all(arm.diverged == len(arm.scores) for arm in result.arms):
            raise IoULabError("every run diverged. Lower lr0 or the box gain, or check your own loss.")
        return result

    def _rounds(self, folder: StudyFolder, context: StudyContext, finder: RunFinder) -> Rounds:
        return Rounds(self.definition, context, self.arms, self.codes, self.score_name, finder, _recorded_looks(folder))

    def _contents(self, specs: Sequence[RunSpec], key_of: KeyOf) -> list[str]:
        """Return the key of the study's question (its baseline, its split and any tuning), and those of its runs."""
        question = key_of(specs[0].with_settings(seed=0), self.score_name, self.options.tune_gain)
        return [
            question,
            *(key_of(spec.with_settings(seed=seed)) for spec in specs for seed in self.definition.seeds),
        ]

    def _suits_code(self, folder: StudyFolder, context: StudyContext) -> bool:
        """Tell whether the study can go on in that folder without mixing in runs of other code unknowingly."""
        if self.options.reuse or not holds_other_code(folder.path, self.codes.values()):
            return True
        return self._is_resumed_and_finished(folder, context)

    def _is_resumed_and_finished(self, folder: StudyFolder, context: StudyContext) -> bool:
        """Tell whether --resume names a study that lacks no run, so that only its report is left to write."""

        def refuse_to_train(tasks: Sequence[RunTask], _later_runs: int) -> None:
            if not all(task.score_file.exists() for task in tasks):
                raise _RunIsMissingError

        if folder != self.definition.store.resumed:
            return False
        finder = RunFinder(folder.path, accepts_other_code=True, copies=False)
        try:
            self._rounds(folder, context, finder).run(refuse_to_train, lambda _looks: None)
        except _RunIsMissingError:
            return False
        return True

    def _write_record(self, looks: Looks) -> None:
        state = {
            "automatic": self.context.machine_settings(),
            "contents": self._contents(self.context.specs, current_key),
        }
        self.folder.write(self.definition.to_dict() | state | looks.to_dict())

    def _log_plan(self) -> None:
        settings = self.context.spec.settings
        specs = self.context.specs
        log.info("Each run: %s, batch %d, %s", training_length(specs), settings.batch_size, settings.precision)
        names = [arm.name for arm in self.arms]
        log.info("\n%s\n", format_table(arms_table(names, specs, self.values), text_columns=2))
        for name, caution in zip(names, cautions(self.values), strict=True):
            if caution:
                log.warning("%s differs from the baseline in more than one thing: %s.", printable(name), caution)
        log.info("Saving to %s", self.folder.path)

    def _complete(
        self, executor: Executor, finder: RunFinder, on_run: OnRun | None, tasks: Sequence[RunTask], later_runs: int
    ) -> None:
        """Train and score the tasks that have no score yet. `later_runs` more may follow in the same processes."""
        missing = [task for task in tasks if not task.score_file.exists()]
        if len(missing) < len(tasks):
            log.info("%d of %s are done already.", len(tasks) - len(missing), counted(len(tasks), "run"))
        for task in tasks:
            if task.score_file.exists():
                _call_back(on_run, task, was_stored=True)
        if not missing:
            return
        if changes := [finder.passed_over[task.folder] for task in missing if task.folder in finder.passed_over]:
            log.info(
                "The code has changed since the stored runs were trained: %s. So %s will be trained again. "
                "If that change does not affect training, stop and add --reuse.",
                printable(str(CodeChanges.join(changes))),
                counted(len(changes), "run"),
            )
        progress = Progress({task.folder: task.spec.settings.epochs for task in missing})
        if not executor.is_started:
            runs = len(missing) + later_runs
            is_open_ended = self.options.seeds == "auto" and later_runs > 0
            mean_epochs = statistics.fmean(spec.settings.epochs for spec in self.context.specs)
            epochs = progress.total + round(later_runs * mean_epochs)
            plan = executor.start(runs, epochs, bound="at most" if is_open_ended else "about")
            log.info("%s%s to train, %s", "Up to " if is_open_ended else "", counted(runs, "run"), plan)
        with progress.shown():
            for count, task in enumerate(executor.run(missing), 1):
                progress.finish(task.folder)
                ending = _ending(Score.read(task.score_file))
                log.info("[%d/%d] %s: %s%s", count, len(missing), printable(task.label), ending, progress.time_left())
                _call_back(on_run, task, was_stored=False)


def _call_back(on_run: OnRun | None, task: RunTask, was_stored: bool) -> None:
    """Give the caller a run's result. A run that only tunes a gain is none of the study's own."""
    if on_run and task.split != TUNING:
        score = Score.read(task.score_file)
        run = {
            "arm": task.arm,
            "seed": task.spec.settings.seed,
            **score.to_row(),
            "P": score.precision,
            "R": score.recall,
        }
        on_run(run | {"weights": RunFolder(task.folder).last, "was_stored": was_stored})


def _recorded_looks(folder: StudyFolder) -> Looks:
    return Looks.of_record(folder.read("study")) if (folder.path / RECORD).exists() else Looks()


def _ending(score: Score) -> str:
    return f"diverged in epoch {len(score.history) + 1}" if score.diverged else f"mAP50-95 {score.metric('AP'):.3f}"
