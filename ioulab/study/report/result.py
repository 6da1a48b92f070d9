"""What a study found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    settings: RunSettings  # all but the seed hold for every run
    dataset: Dataset
    split: str
    seeds: list[int]
    command: str  # that repeats the study


@dataclass(frozen=True)
class Comparison:
    """Of an arm's AP with the baseline's."""

    contrast: HypDiff
    gaps: Floats  # seed by seed
    difference: Difference
    over_images: tuple[float, float]  # where the mean gap lies in 95% of resampled splits
    seeds_for_one_point: int | None


@dataclass(frozen=True)
class ArmResult:
    arm: Arm
    runs: list[Path]  # seed by seed
    scores: list[Score]
    gains_tried: Mapping[float, Score]
    comparison: Comparison | None = None  # None for the baseline

    @property
    def name(self) -> str:
        return self.arm.name

    @property
    def verdict(self) -> str:
        return self.comparison.difference.verdict if self.comparison else "baseline"

    @property
    def diverged(self) -> int:
        return sum(score.diverged for score in self.scores)

    @property
    def weights(self) -> list[Path]:
        """Seed by seed, from the epoch that was scored."""
        return [RunFolder(run).last for run in self.runs]

    @property
    def usable_weights(self) -> Path | None:
        """The first seed's that did not diverge, and are whole. The best seed's score would be optimistic."""
        pairs = zip(self.weights, self.scores, strict=True)
        return next((path for path, score in pairs if not score.diverged and is_intact(path)), None)

    def figures(self, key: str = "AP") -> Floats:
        return np.array([score.figure(key) for score in self.scores])

    def mean(self, key: str = "AP") -> float:
        return float(self.figures(key).mean())

    def sd(self, key: str = "AP") -> float | None:
        return spread(self.figures(key))

    def resampled(self) -> Floats:
        return np.asarray(np.mean([score.resampled or [0.0] * RESAMPLES for score in self.scores], axis=0))

    def against(self, baseline: ArmResult, comparisons: int) -> ArmResult:
        gaps = self.figures() - baseline.figures()
        # A gain that the same search picked for each arm is part of its loss, and no second difference.
        hyps = [
            {key: value for key, value in one.arm.hyp.to_dict().items() if key != "box" or not self.gains_tried}
            for one in (baseline, self)
        ]
        comparison = Comparison(
            HypDiff.between(*hyps),
            gaps,
            paired_difference(gaps, comparisons),
            interval(self.resampled() - baseline.resampled()),
            seeds_to_detect(gaps, comparisons),
        )
        return ArmResult(self.arm, self.runs, self.scores, self.gains_tried, comparison)


@dataclass(frozen=True)
class StudyResult:
    folder: Path
    info: StudyInfo
    arms: list[ArmResult]  # the baseline first

    @classmethod
    def of(
        cls,
        folder: Path,
        setting: StudyInfo,
        arms: Sequence[Arm],
        tasks: Sequence[Sequence[RunTask]],
        gains_tried: Mapping[str, Mapping[float, Score]],
    ) -> StudyResult:
        baseline, *others = (
            ArmResult(
                arm,
                [folder / task.folder.relative_to(folder.absolute()) for task in of_arm],
                [Score.read(task.score_file) for task in of_arm],
                gains_tried.get(arm.name, {}),
            )
            for arm, of_arm in zip(arms, tasks, strict=True)
        )
        return cls(folder, setting, [baseline, *(other.against(baseline, len(others)) for other in others)])

    def __repr__(self) -> str:
        arms = ", ".join(f"{arm.name} AP {arm.mean():.3f} ({arm.verdict})" for arm in self.arms)
        return f"<Outcome: {arms}, in {self.folder}>"

    @property
    def baseline(self) -> ArmResult:
        return self.arms[0]

    @property
    def compared(self) -> list[tuple[ArmResult, Comparison]]:
        return [(arm, arm.comparison) for arm in self.arms if arm.comparison]

    @property
    def choice(self) -> ArmResult:
        """The highest of the arms that are better than the baseline, or else the baseline."""
        return max((arm for arm in self.arms if arm.verdict == "better"), key=ArmResult.mean, default=self.baseline)
