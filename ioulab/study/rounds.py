"""Which runs a study needs, and in what order: those that tune the gains, and then the seeds, round by round."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ioulab.config.hyp import build_hyp
from ioulab.datasets.records import fingerprint
from ioulab.study.arms import Arm
from ioulab.study.code import Code
from ioulab.study.context import StudyContext
from ioulab.study.definition import StudyDefinition
from ioulab.study.looks import Looks
from ioulab.study.run_finder import RunFinder
from ioulab.study.run_task import RunTask
from ioulab.study.score import Basis, Score
from ioulab.study.store import RUNS
from ioulab.study.worker import TUNING, tuning_dataset
from ioulab.training.inputs import dataset_digest
from ioulab.training.spec import Digests, RunSpec

GAIN_FACTORS = (1.0, 0.4, 2.5)  # of equal scores, the first wins
TUNING_SEED = 2**31  # none of a study's own
VAL_SCORE = "score-val.json"
GainScores = dict[str, dict[float, Score]]  # by arm, and by the box gain that was tried
Complete = Callable[[Sequence[RunTask], int], None]  # gives each task a score; that many more tasks may follow


@dataclass(frozen=True)
class Outcome:
    """Holds a study's runs when its last round is over."""

    tasks: list[list[RunTask]]  # by arm and by seed
    scores: list[list[Score]]
    gain_scores: GainScores
    looks: Looks


@dataclass(frozen=True)
class Rounds:
    """Asks for a study's runs. The same stored scores always lead to the same rounds, so a study resumes by replay."""

    definition: StudyDefinition
    context: StudyContext
    arms: list[Arm]
    codes: Mapping[str, Code]  # by the arm's name
    score_name: str
    finder: RunFinder
    own_looks: Looks  # that the study's folder records

    def run(self, complete: Complete, record: Callable[[Looks], None]) -> Outcome:
        """Have every run completed that the study needs. `record` is given the looks after each round."""
        definition = self.definition
        arms, gain_scores = self._tune_gains(complete) if definition.options.tune_gain else (self.arms, {})
        is_automatic = definition.options.seeds == "auto"
        shared_looks = self._shared_looks(arms)
        looks = self.own_looks
        rounds = looks.plan_rounds(definition.max_seeds) if is_automatic else [len(definition.seeds)]
        tasks: list[list[RunTask]] = [[] for _ in arms]
        scores: list[list[Score]] = [[] for _ in arms]
        counts = [rounds[0] for _ in arms]
        while new_tasks := self._extend(tasks, arms, counts):
            complete(new_tasks, len(arms) * rounds[-1] - sum(counts))
            for arm_scores, arm_tasks in zip(scores, tasks, strict=True):
                arm_scores += [Score.read(task.score_file) for task in arm_tasks[len(arm_scores) :]]
            for seeds in sorted(set(counts)):
                looks = looks.catching_up(shared_looks, seeds)
                looks = looks.including(seeds, len(arms) - 1, definition.max_seeds, is_automatic)
            record(dataclasses.replace(looks, rounds=tuple(seeds for seeds in rounds if seeds <= max(counts))))
            if is_automatic:
                counts = self._next_counts(scores, looks, rounds)
        return Outcome(tasks, scores, gain_scores, looks)

    def _next_counts(self, scores: list[list[Score]], looks: Looks, rounds: Sequence[int]) -> list[int]:
        from ioulab.study.report.verdicts import Judge, next_seed_counts  # SciPy is slow to import

        judge = Judge(Basis.of(scores).by_arm(scores), looks, self.definition.margin)
        return next_seed_counts(judge, rounds)

    def _extend(self, tasks: list[list[RunTask]], arms: Sequence[Arm], counts: Sequence[int]) -> list[RunTask]:
        """Give each arm that many tasks. Return the new ones seed by seed, so that paired runs end together."""
        new_tasks = []
        for index, seed in enumerate(self.definition.seeds):
            for arm_tasks, arm, count in zip(tasks, arms, counts, strict=True):
                if len(arm_tasks) == index < count:
                    arm_tasks.append(self._task(arm, seed))
                    new_tasks.append(arm_tasks[-1])
        return _distinct(new_tasks)

    def _shared_looks(self, arms: Sequence[Arm]) -> Looks:
        """Return the looks that have been taken at these runs, by this study or by another that shares two arms."""
        first_runs = {self._task(arm, self.definition.seeds[0]).folder.name for arm in arms}
        return Looks.longest(
            record
            for folder, record in self.definition.store.earlier()
            if sum((folder.path / RUNS / name).exists() for name in first_runs) >= 2
        )

    def _task(self, arm: Arm, seed: int) -> RunTask:
        label = f"{arm.name} seed {seed}"
        spec = self._specs[arm.name].with_hyp(arm.hyp, seed)
        code = self.codes[arm.name]
        folder = self.finder.folder(label, (spec.key, self.context.format1_key(spec)), code, self.score_name)
        return RunTask(arm.name, label, spec, code, folder, self.definition.split, folder / self.score_name)

    def _tuning_task(self, arm: Arm) -> RunTask:
        """Return a run that is trained on part of the training split, and scored on the rest of it."""
        label = f"{arm.name} gain {arm.hyp.loss.box:g}"
        whole = self._specs[arm.name].with_hyp(arm.hyp, TUNING_SEED)
        spec = dataclasses.replace(
            whole, digests=dataclasses.replace(self._tuning_digests, weights=whole.digests.weights)
        )
        code = self.codes[arm.name]
        folder = self.finder.folder(label, (spec.key, self.context.format1_key(whole, TUNING)), code, VAL_SCORE)
        return RunTask(arm.name, label, spec, code, folder, TUNING, folder / VAL_SCORE)

    @cached_property
    def _specs(self) -> dict[str, RunSpec]:
        return {arm.name: spec for arm, spec in zip(self.arms, self.context.specs, strict=True)}

    @cached_property
    def _tuning_digests(self) -> Digests:
        dataset = tuning_dataset(self.context.dataset, self.context.spec)
        return Digests(fingerprint(dataset), dataset_digest(dataset))

    def _tune_gains(self, complete: Complete) -> tuple[list[Arm], GainScores]:
        """Return the arms with their best box gains, and the score of each gain that was tried."""
        variants = {arm.name: [self._with_gain(arm, factor) for factor in GAIN_FACTORS] for arm in self.arms}
        tasks = {name: [self._tuning_task(variant) for variant in of_arm] for name, of_arm in variants.items()}
        later_runs = len(self.arms) * len(self.definition.seeds)
        complete(_distinct(task for of_arm in tasks.values() for task in of_arm), later_runs)
        scores = {
            name: {task.spec.hyp.loss.box: Score.read(task.score_file) for task in of_arm}
            for name, of_arm in tasks.items()
        }

        def tuning_ap(variant: Arm) -> float:
            return scores[variant.name][variant.hyp.loss.box].metric("AP")

        return [max(of_arm, key=tuning_ap) for of_arm in variants.values()], scores

    def _with_gain(self, arm: Arm, factor: float) -> Arm:
        hyp = build_hyp(arm.hyp.written | {"box": float(f"{arm.hyp.loss.box * factor:.6g}")})
        return dataclasses.replace(arm, hyp=self._specs[arm.name].fitted(hyp, self.context.dataset))


def _distinct(tasks: Iterable[RunTask]) -> list[RunTask]:
    """Return the first task of each folder, as arms that are alike share their runs."""
    by_folder = {}
    for task in tasks:
        if task.folder not in by_folder:
            by_folder[task.folder] = task
    return list(by_folder.values())
