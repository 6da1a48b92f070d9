"""What a study found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ioulab.checkpoints.checkpoint import is_intact
from ioulab.datasets.records import Dataset, counted_objects
from ioulab.evaluation.resampling import interval
from ioulab.study.arm_diff import cautions
from ioulab.study.arm_values import ArmValues
from ioulab.study.arms import Arm
from ioulab.study.code import CodeChanges
from ioulab.study.design import Design
from ioulab.study.looks import Looks
from ioulab.study.report.costs import Cost, measure_costs, unbeaten
from ioulab.study.report.effects import Effect, main_effects
from ioulab.study.report.titles import arm_titles
from ioulab.study.report.verdicts import Difference, Judge, Verdict
from ioulab.study.rounds import Outcome
from ioulab.study.score import Basis, Score
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSettings, RunSpec
from ioulab.utils.boxes import Floats

IMAGES_TO_RESAMPLE = 10  # with fewer, the resamples are so alike that their interval would read as certainty


@dataclass(frozen=True)
class StudyInfo:
    """Holds the conditions that all of a study's runs share."""

    settings: RunSettings  # the first arm's; those that follow the machine hold for all arms
    trained_on: Dataset
    local_device: torch.device  # on which the report runs a network
    dataset: Dataset  # that scores the runs
    split: str
    seeds: list[int]  # of the arm that has the most
    seeds_are_automatic: bool
    names_are_generated: bool  # by --vary, so they only repeat the arms' values
    max_seeds: int
    margin: float
    command: str  # that repeats the study
    dataset_warnings: tuple[str, ...]
    other_code: Mapping[Path, CodeChanges]  # by the folder of each run that was not trained by today's code

    @property
    def images(self) -> int:
        """Return the number of images on which the runs are scored."""
        return len(self.dataset.splits[self.split])


@dataclass(frozen=True)
class Comparison:
    """Holds the comparison of a stable arm's mAP50-95 with the baseline's."""

    gaps: Floats  # seed by seed, on the study's basis
    difference: Difference  # on the study's basis, so this gives the verdict
    equivalence_interval: tuple[float, float] | None
    plain_difference: Difference  # of COCO's mAP50-95 on the images as they are
    plain_over_images: tuple[float, float] | None  # where that lies in 95% of resampled splits
    upper_bound: float | None  # the most by which the arm can beat the study's choice
    seeds_for_one_point: int | None

    @property
    def over_images(self) -> tuple[float, float] | None:
        """Return the interval over images, laid around `difference`. Only the plain images are resampled."""
        if self.plain_over_images is None:
            return None
        low, high = self.plain_over_images
        shift = self.difference.mean - self.plain_difference.mean
        return low + shift, high + shift


@dataclass(frozen=True)
class ArmResult:
    """Holds one arm's runs and their scores. A metric's `key` is 'P', 'R' or COCO's, in which 'AP' is mAP50-95."""

    arm: Arm
    title: str  # its name as a paper prints it
    spec: RunSpec  # of its first seed, with the box gain that it was trained with
    values: ArmValues
    runs: list[Path]  # seed by seed
    scores: list[Score]
    judged_ap: Floats  # seed by seed, on the study's basis; NaN for a run that diverged
    verdict: Verdict
    caution: str  # why its difference from the first arm may have several causes, if it may
    gains_tried: Mapping[float, Score]  # by box gain; empty without --tune-gain
    usable_weights: Path | None  # of its first seed that did not diverge and whose file is intact
    cost: Cost | None  # None if no run of its network has left weights
    comparison: Comparison | None = None  # None for the baseline and for an unstable arm

    @property
    def name(self) -> str:
        """Return the arm's name."""
        return self.arm.name

    @property
    def finished(self) -> list[Score]:
        """Return the scores of the runs that did not diverge."""
        return [score for score in self.scores if not score.diverged]

    @property
    def diverged(self) -> int:
        """Return the number of runs that diverged."""
        return len(self.scores) - len(self.finished)

    @property
    def weights(self) -> list[Path]:
        """Return each seed's checkpoint of the epoch that was scored."""
        return [RunFolder(run).last for run in self.runs]

    def by_seed(self, key: str = "AP") -> Floats:
        """Return the metric of each run that did not diverge."""
        return np.array([score.metric(key) for score in self.finished])

    def has(self, key: str) -> bool:
        """Tell whether the metric has a mean. Runs of releases before 0.4.0 have no 'P' and 'R'."""
        return bool(self.finished) and not np.isnan(self.by_seed(key)).any()

    def class_means(self, key: str, classes: int) -> Floats:
        """Return the mean 'AP' or 'AP50' of each of that many classes, or NaN where there is none."""
        by_seed = [score.by_class if key == "AP" else score.ap50_by_class for score in self.finished]
        return np.array(by_seed, float).mean(axis=0) if by_seed and all(by_seed) else np.full(classes, np.nan)

    @property
    def training_seconds(self) -> float | None:
        """Return the mean time of a run that did not diverge, beside whatever else ran then."""
        return float(np.mean([score.seconds for score in self.finished])) if self.finished else None

    def mean(self, key: str = "AP") -> float:
        """Return the metric's mean over the runs that did not diverge, or 0 if all did."""
        return float(self.by_seed(key).mean()) if self.finished else 0.0

    def sd(self, key: str = "AP") -> float | None:
        """Return the metric's standard deviation over the runs that did not diverge, if there are two."""
        return float(self.by_seed(key).std(ddof=1)) if len(self.finished) > 1 else None

    def judged_mean(self) -> float:
        """Return the mean mAP50-95 on the study's basis."""
        return float(np.nanmean(self.judged_ap)) if self.finished else 0.0


@dataclass(frozen=True)
class StudyResult:
    """Holds a finished study. `ioulab.compare` returns it."""

    folder: Path
    info: StudyInfo
    arms: list[ArmResult]  # in the order in which they were given
    basis: Basis
    looks: Looks
    design: Design
    effects: list[Effect]  # of a crossed study
    choice: ArmResult | None  # the arm to use, or None if every arm is unstable
    bound: float | None  # with 95% confidence, no other stable arm beats the choice by more mAP50-95
    has_learnt: bool  # if not, there are no verdicts, and the choice is not worth shipping

    @classmethod
    def of(
        cls, folder: Path, info: StudyInfo, given: Sequence[Arm], values: Sequence[ArmValues], outcome: Outcome
    ) -> StudyResult:
        """Judge the arms, and measure what they cost. `given` and `values` are from before any gain was tuned."""
        basis = Basis.of(outcome.scores)
        judge = Judge(basis.by_arm(outcome.scores), outcome.looks, info.margin)
        plain_judge = Judge(Basis.PLAIN.by_arm(outcome.scores), outcome.looks, info.margin)
        arms = []
        first_runs = [tasks[0] for tasks in outcome.tasks]
        specs = [run.spec for run in first_runs]
        if outcome.gain_scores:  # a gain that was tuned for each arm is part of its loss, and not a difference
            values = [{key: value for key, value in own.items() if key != "box"} for own in values]
        design = Design.of(given, specs, values)
        titles = arm_titles([arm.name for arm in given], design, info.names_are_generated)
        runs = [[folder / task.folder.relative_to(folder.absolute()) for task in tasks] for tasks in outcome.tasks]
        weights = list(map(_usable_weights, runs, outcome.scores))
        costs = measure_costs(folder, first_runs, weights, info.dataset.splits[info.split], info.local_device)
        for index, (arm, caution) in enumerate(zip(given, cautions(values), strict=True)):
            result = ArmResult(
                arm=replace(arm, hyp=specs[index].hyp),
                title=titles[index],
                spec=specs[index],
                values=values[index],
                runs=runs[index],
                scores=outcome.scores[index],
                judged_ap=judge.scores[index],
                verdict=judge.verdicts[index],
                caution=caution,
                gains_tried=outcome.gain_scores.get(arm.name, {}),
                usable_weights=weights[index],
                cost=costs[index],
            )
            if index in judge.stable and index != judge.baseline:
                result = replace(result, comparison=_compare(index, judge, plain_judge, outcome.scores, info.images))
            arms.append(result)
        effects = main_effects(design, judge)
        choice = None if judge.choice is None else arms[judge.choice]
        return cls(folder, info, arms, basis, outcome.looks, design, effects, choice, judge.bound, judge.has_learnt)

    def __repr__(self) -> str:
        arms = ", ".join(f"{arm.name} mAP50-95 {arm.mean():.3f} ({arm.verdict})" for arm in self.arms)
        return f"<StudyResult: {arms}, in {self.folder}>"

    @property
    def baseline(self) -> ArmResult:
        """Return the arm with which the others are compared: the first one that is stable."""
        return next((arm for arm in self.arms if arm.verdict == "baseline"), self.arms[0])

    @property
    def compared(self) -> list[tuple[ArmResult, Comparison]]:
        """Return each stable arm but the baseline, with its comparison."""
        return [(arm, arm.comparison) for arm in self.arms if arm.comparison]

    @property
    def scored_classes(self) -> list[int]:
        """Return the classes that have objects in the images which score the runs."""
        return list(map(int, np.unique(counted_objects(self.info.dataset.splits[self.info.split])[2])))

    @property
    def timed_on(self) -> str | None:
        """Return the machine on which the arms were timed."""
        return next((arm.cost.machine for arm in self.arms if arm.cost), None)

    @property
    def unbeaten(self) -> list[ArmResult]:
        """Return the stable arms that no other beats on both mean mAP50-95 and latency, or none if costs are equal."""
        timed = [(arm, arm.cost) for arm in self.arms if arm.cost and not arm.diverged]
        if len({cost for _, cost in timed}) < 2:
            return []
        flags = unbeaten([arm.mean() for arm, _ in timed], [cost.ms for _, cost in timed])
        return [arm for (arm, _), is_unbeaten in zip(timed, flags, strict=True) if is_unbeaten]

    def with_verdict(self, verdict: Verdict) -> list[ArmResult]:
        """Return the arms that have that verdict."""
        return [arm for arm in self.arms if arm.verdict == verdict]


def _usable_weights(runs: Sequence[Path], scores: Sequence[Score]) -> Path | None:
    """Return the checkpoint of the first seed that did not diverge and whose file is intact.

    Picking the best seed would make its score optimistic.
    """
    finished = (RunFolder(run).last for run, score in zip(runs, scores, strict=True) if not score.diverged)
    return next(filter(is_intact, finished), None)


def _compare(arm: int, judge: Judge, plain_judge: Judge, scores: Sequence[Sequence[Score]], images: int) -> Comparison:
    assert judge.baseline is not None
    gaps = judge.differences_by_seed(arm)
    own, baseline = ([score.resampled for score in scores[index][: len(gaps)]] for index in (arm, judge.baseline))
    gap = judge.gap(arm)
    return Comparison(
        gaps=gaps,
        difference=judge.difference(arm),
        equivalence_interval=judge.equivalence_interval(gap) if gap else None,
        plain_difference=plain_judge.difference(arm),
        plain_over_images=interval(np.subtract(own, baseline).mean(axis=0)) if images >= IMAGES_TO_RESAMPLE else None,
        upper_bound=judge.upper_bound(arm),
        seeds_for_one_point=gap.seeds_to_detect(judge.comparisons) if gap else None,
    )
