"""compare.py: every arm with every seed, and then the verdicts."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.config.hyp import build_hyp
from ioulab.config.options.training import CompareOptions
from ioulab.datasets.records import fingerprint
from ioulab.study.arms import Arm, HypDiff, arms_table
from ioulab.study.context import KeyOf, StudyContext, current_key
from ioulab.study.definition import StudyDefinition
from ioulab.study.executor import Executor
from ioulab.study.progress import Progress
from ioulab.study.score import Score
from ioulab.study.worker import TUNING, RunTask, read_test_split, tuning_dataset
from ioulab.system.files import locked
from ioulab.system.tables import counted, format_table, printable
from ioulab.training.inputs import dataset_digest
from ioulab.training.spec import Digests, RunSpec

if TYPE_CHECKING:
    from ioulab.study.report.result import StudyResult

log = logging.getLogger(__name__)
GAIN_FACTORS = (1.0, 0.4, 2.5)  # of equal scores, the first wins
TUNING_SEED = 2**31  # none of a study's own
VAL_SCORE = "score-val.json"
GainScores = dict[str, dict[float, Score]]  # by arm, and by the box gain that was tried


class Study:
    """Trains each arm with each seed, unless that run is stored already, and reports which arms differ."""

    def __init__(self, definition: StudyDefinition) -> None:
        """Check the arms and the splits, and only then choose the folder."""
        self.definition = definition
        self.options = definition.options
        hyps = [arm.hyp for arm in definition.arms]
        context = StudyContext.resolve(self.options, hyps, len(hyps) * len(definition.seeds))
        self.arms = [Arm(arm.name, context.spec.fitted(arm.hyp, context.inputs.dataset)) for arm in definition.arms]
        self.tuning_digests = _tuning_digests(context) if self.options.tune_gain else None
        self.scored_dataset = context.inputs.dataset
        self.score_name = VAL_SCORE
        if definition.split == "test":
            self.scored_dataset, _ = read_test_split(context.spec.settings, context.inputs.dataset.names)
            self.score_name = f"score-test-{dataset_digest(self.scored_dataset)}.json"
        self.folder, self.context = context.choose_folder(definition.store, self._contents)
        self._run_folders: dict[str, Path] = {}  # by key, as arms that are alike share their runs

    def run(self, command_for: Callable[[CompareOptions], str]) -> StudyResult:
        """Train what is missing, and publish the result. `command_for` spells the command that has those options."""
        definition = self.definition
        machine_settings = self.context.machine_settings()
        contents = self._contents(self.context.spec, current_key)
        with locked(self.folder.path):
            self.folder.write(definition.to_dict() | {"automatic": machine_settings, "contents": contents})
            self._log_plan()
            with contextlib.closing(Executor(self.context, self.folder.path)) as executor:
                arms, gain_scores = self._tune_gains(executor) if self.options.tune_gain else (self.arms, {})
                tasks = [[self._task(arm, seed) for seed in definition.seeds] for arm in arms]
                # Seed by seed, so that the runs which are paired end together.
                self._complete([task for of_seed in zip(*tasks, strict=True) for task in of_seed], executor)

            from ioulab.study.report.outputs import publish  # SciPy and matplotlib are slow to import
            from ioulab.study.report.result import StudyInfo, StudyResult

            command = command_for(definition.repeating_options(self.folder.path, machine_settings))
            settings = self.context.spec.settings
            info = StudyInfo(settings, self.scored_dataset, definition.split, list(definition.seeds), command)
            result = StudyResult.of(self.folder.path, info, arms, tasks, gain_scores)
            publish(result, self.options.noplots)
        return result

    def _contents(self, spec: RunSpec, key_of: KeyOf) -> list[str]:
        """Return the key of the study's question (its baseline, its split and any tuning), and those of its runs."""
        question = key_of(spec.with_hyp(self.arms[0].hyp, 0), self.score_name, self.options.tune_gain)
        return [
            question,
            *(key_of(spec.with_hyp(arm.hyp, seed)) for arm in self.arms for seed in self.definition.seeds),
        ]

    def _log_plan(self) -> None:
        settings = self.context.spec.settings
        length = f"{counted(settings.epochs, 'epoch')} {settings.geometry}"
        log.info("Each run: %s, batch %d, %s", length, settings.batch_size, settings.precision)
        baseline, *others = self.arms
        diffs = [HypDiff.between(baseline.hyp.to_dict(), arm.hyp.to_dict()) for arm in others]
        log.info("\n%s\n", format_table(arms_table(self.arms, diffs), text_columns=2))
        for arm, diff in zip(others, diffs, strict=True):
            if caution := diff.caution():
                log.warning("%s differs from the baseline in more than one thing: %s.", printable(arm.name), caution)
        log.info("Saving to %s", self.folder.path)

    def _task(self, arm: Arm, seed: int) -> RunTask:
        label = f"{arm.name} seed {seed}"
        spec = self.context.spec.with_hyp(arm.hyp, seed)
        folder = self._run_folder(label, spec.key, self.context.format1_key(spec))
        return RunTask(label, spec, folder, self.definition.split, folder / self.score_name)

    def _tuning_task(self, arm: Arm) -> RunTask:
        """Return a run that is trained on part of the training split, and scored on the rest of it."""
        assert self.tuning_digests is not None
        label = f"{arm.name} gain {arm.hyp.loss.box:g}"
        whole = self.context.spec.with_hyp(arm.hyp, TUNING_SEED)
        spec = dataclasses.replace(whole, digests=self.tuning_digests).with_hyp(arm.hyp, TUNING_SEED)
        folder = self._run_folder(label, spec.key, self.context.format1_key(whole, TUNING))
        return RunTask(label, spec, folder, TUNING, folder / VAL_SCORE)

    def _run_folder(self, label: str, key: str, format1_key: str) -> Path:
        if key not in self._run_folders:
            self._run_folders[key] = self.folder.run_folder((key, format1_key), label.replace(" ", "-")).absolute()
        return self._run_folders[key]

    def _tune_gains(self, executor: Executor) -> tuple[list[Arm], GainScores]:
        """Return the arms with their best box gains, and the score of each gain that was tried."""
        variants = {arm.name: [_with_gain(arm, factor) for factor in GAIN_FACTORS] for arm in self.arms}
        tasks = {name: [self._tuning_task(variant) for variant in of_arm] for name, of_arm in variants.items()}
        later_runs = len(self.arms) * len(self.definition.seeds)
        self._complete([task for of_arm in tasks.values() for task in of_arm], executor, later_runs)
        scores = {
            name: {task.spec.hyp.loss.box: Score.read(task.score_file) for task in of_arm}
            for name, of_arm in tasks.items()
        }

        def tuning_ap(variant: Arm) -> float:
            return scores[variant.name][variant.hyp.loss.box].metric("AP")

        return [max(of_arm, key=tuning_ap) for of_arm in variants.values()], scores

    def _complete(self, tasks: Sequence[RunTask], executor: Executor, later_runs: int = 0) -> None:
        """Train and score the tasks that have no score yet. `later_runs` more may follow in the same processes."""
        distinct: dict[Path, RunTask] = {}
        for task in tasks:
            distinct.setdefault(task.folder, task)
        missing = [task for task in distinct.values() if not task.score_file.exists()]
        if len(missing) < len(distinct):
            log.info("%d of %s are done already.", len(distinct) - len(missing), counted(len(distinct), "run"))
        if not missing:
            return
        progress = Progress([task.folder for task in missing], self.context.spec.settings.epochs)
        if not executor.is_started:
            runs = len(missing) + later_runs
            plan = executor.start(runs, epochs=progress.total + later_runs * progress.epochs_per_run)
            log.info("%s to train, %s", counted(runs, "run"), plan)
        with progress.shown():
            for count, task in enumerate(executor.run(missing), 1):
                progress.finish(task.folder)
                ending = _ending(Score.read(task.score_file))
                log.info("[%d/%d] %s: %s%s", count, len(missing), printable(task.label), ending, progress.time_left())


def _tuning_digests(context: StudyContext) -> Digests:
    dataset = tuning_dataset(context.inputs.dataset)
    return dataclasses.replace(context.spec.digests, labels=fingerprint(dataset), dataset=dataset_digest(dataset))


def _with_gain(arm: Arm, factor: float) -> Arm:
    gain = float(f"{arm.hyp.loss.box * factor:.6g}")
    return Arm(arm.name, build_hyp(arm.hyp.to_dict() | {"box": gain}))


def _ending(score: Score) -> str:
    return f"diverged in epoch {len(score.history) + 1}" if score.diverged else f"mAP50-95 {score.metric('AP'):.3f}"
