"""What a study found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ioulab.checkpoints.checkpoint import is_intact
from ioulab.datasets.records import Dataset
from ioulab.evaluation.resampling import RESAMPLES, interval
from ioulab.study.arms import Arm, HypDiff
from ioulab.study.report.statistics import Difference, paired_difference, seeds_to_detect, spread
from ioulab.study.score import Score
from ioulab.study.worker import RunTask
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSettings
from ioulab.utils.boxes import Floats


@dataclass(frozen=True)
class StudyInfo:
    """Holds the conditions that all of a study's runs share."""

    settings: RunSettings  # the same for every run, except the seed
    dataset: Dataset
    split: str
    seeds: list[int]
    command: str  # that repeats the study


@dataclass(frozen=True)
class Comparison:
    """Holds the comparison of an arm's mAP50-95 with the baseline's."""

    hyp_diff: HypDiff
    gaps: Floats  # seed by seed
    difference: Difference
    over_images: tuple[float, float]  # where the mean gap lies in 95% of resampled splits
    seeds_for_one_point: int | None


@dataclass(frozen=True)
class ArmResult:
    """Holds one arm's runs and their scores. A metric's `key` is COCO's: 'AP' is mAP50-95, and 'AP50' is mAP50."""

    arm: Arm
    runs: list[Path]  # seed by seed
    scores: list[Score]
    gains_tried: Mapping[float, Score]  # by box gain; empty without --tune-gain
    comparison: Comparison | None = None  # None for the baseline

    @property
    def name(self) -> str:
        """Return the arm's name."""
        return self.arm.name

    @property
    def verdict(self) -> str:
        """Return 'baseline', 'better', 'worse', 'no detectable difference' or 'no verdict'."""
        return self.comparison.difference.verdict if self.comparison else "baseline"

    @property
    def diverged(self) -> int:
        """Return the number of runs that diverged."""
        return sum(score.diverged for score in self.scores)

    @property
    def weights(self) -> list[Path]:
        """Return each seed's checkpoint of the epoch that was scored."""
        return [RunFolder(run).last for run in self.runs]

    @property
    def usable_weights(self) -> Path | None:
        """Return the checkpoint of the first seed that did not diverge and whose file is intact.

        Picking the best seed would make its score optimistic.
        """
        pairs = zip(self.weights, self.scores, strict=True)
        return next((path for path, score in pairs if not score.diverged and is_intact(path)), None)

    def by_seed(self, key: str = "AP") -> Floats:
        """Return the metric of each seed's run."""
        return np.array([score.metric(key) for score in self.scores])

    def mean(self, key: str = "AP") -> float:
        """Return the metric's mean over the seeds."""
        return float(self.by_seed(key).mean())

    def sd(self, key: str = "AP") -> float | None:
        """Return the metric's standard deviation over the seeds, or None for one seed."""
        return spread(self.by_seed(key))

    def resampled(self) -> Floats:
        """Return the mean mAP50-95 over the seeds on each resampling of the images."""
        return np.asarray(np.mean([score.resampled or [0.0] * RESAMPLES for score in self.scores], axis=0))

    def against(self, baseline: ArmResult, comparisons: int) -> ArmResult:
        """Return this result with its comparison to the baseline, as one of `comparisons` in the study."""
        gaps = self.by_seed() - baseline.by_seed()
        baseline_hyp = baseline.arm.hyp.to_dict()
        own_hyp = self.arm.hyp.to_dict()
        if self.gains_tried:  # a gain that was tuned for each arm is part of its loss, and not a second difference
            del baseline_hyp["box"], own_hyp["box"]
        comparison = Comparison(
            hyp_diff=HypDiff.between(baseline_hyp, own_hyp),
            gaps=gaps,
            difference=paired_difference(gaps, comparisons),
            over_images=interval(self.resampled() - baseline.resampled()),
            seeds_for_one_point=seeds_to_detect(gaps, comparisons),
        )
        return replace(self, comparison=comparison)


@dataclass(frozen=True)
class StudyResult:
    """Holds a finished study. `ioulab.compare` returns it."""

    folder: Path
    info: StudyInfo
    arms: list[ArmResult]  # the baseline first

    @classmethod
    def of(
        cls,
        folder: Path,
        info: StudyInfo,
        arms: Sequence[Arm],
        tasks: Sequence[Sequence[RunTask]],
        gains_tried: Mapping[str, Mapping[float, Score]],
    ) -> StudyResult:
        """Read the scores of each arm's tasks, and compare each arm with the first."""
        results = []
        for arm, arm_tasks in zip(arms, tasks, strict=True):
            runs = [folder / task.folder.relative_to(folder.absolute()) for task in arm_tasks]
            scores = [Score.read(task.score_file) for task in arm_tasks]
            results.append(ArmResult(arm, runs, scores, gains_tried.get(arm.name, {})))
        baseline, *others = results
        return cls(folder, info, [baseline, *(other.against(baseline, len(others)) for other in others)])

    def __repr__(self) -> str:
        arms = ", ".join(f"{arm.name} mAP50-95 {arm.mean():.3f} ({arm.verdict})" for arm in self.arms)
        return f"<StudyResult: {arms}, in {self.folder}>"

    @property
    def baseline(self) -> ArmResult:
        """Return the arm with which the others are compared."""
        return self.arms[0]

    @property
    def compared(self) -> list[tuple[ArmResult, Comparison]]:
        """Return each arm after the baseline, with its comparison."""
        return [(arm, arm.comparison) for arm in self.arms if arm.comparison]

    @property
    def choice(self) -> ArmResult:
        """Return the highest of the arms that are better than the baseline, or else the baseline."""
        better = [arm for arm in self.arms if arm.verdict == "better"]
        return max(better, key=ArmResult.mean, default=self.baseline)
