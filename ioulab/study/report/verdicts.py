"""From each arm's scores to the verdicts, the arm to use, and a bound on how much better any other could be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ioulab.study.looks import Looks
from ioulab.study.report.statistics import Gap, SharedVariance
from ioulab.utils.boxes import Floats

Verdict = Literal["baseline", "better", "worse", "equivalent", "no detectable difference", "unstable", "no verdict"]
UNDECIDED: Verdict = "no detectable difference"
BARELY_LEARNT = 0.02  # a study whose every stable arm has a lower mAP50-95 gives no verdict


@dataclass(frozen=True)
class Difference:
    """Holds the mean gap between an arm and the baseline, and its confidence interval."""

    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None


class Judge:
    """Judges the arms of a study. `scores` has each arm's mAP50-95 by seed, with NaN for a run that diverged.

    Arms may have different numbers of seeds. Two arms are compared on the seeds that both have, at that look.
    """

    def __init__(self, scores: Sequence[Floats], looks: Looks, margin: float) -> None:
        self.scores = scores
        self.looks = looks
        self.margin = margin
        self.comparisons = max(len(scores) - 1, looks.comparisons)
        self.stable = [arm for arm, by_seed in enumerate(scores) if not np.isnan(by_seed).any()]
        self.baseline = self.stable[0] if self.stable else None  # no gap can be measured from an unstable arm
        self.has_learnt = any(scores[arm].mean() >= BARELY_LEARNT for arm in self.stable)
        self._variances: dict[int, SharedVariance] = {}  # by the number of seeds
        self.verdicts = [self._verdict(arm) for arm in range(len(scores))]

    @property
    def choice(self) -> int | None:
        """Return the arm that gains most among those that are better, or else the baseline."""
        better = [arm for arm, verdict in enumerate(self.verdicts) if verdict == "better"]
        return max(better, key=lambda arm: self.difference(arm).mean) if better else self.baseline

    def differences_by_seed(self, arm: int) -> Floats:
        """Return a stable arm's scores minus the baseline's."""
        assert self.baseline is not None
        seeds = self._common_seeds(arm, self.baseline)
        return self.scores[arm][:seeds] - self.scores[self.baseline][:seeds]

    def difference(self, arm: int) -> Difference:
        """Return a stable arm's gap over the baseline. The interval has Bonferroni's correction for the arms."""
        gap = self.gap(arm)
        if gap is None:
            return Difference(float(self.differences_by_seed(arm).mean()))
        return self.weigh(gap, self.comparisons)[0]

    def weigh(self, gap: Gap, comparisons: int) -> tuple[Difference, Verdict]:
        """Return the interval and the verdict of a gap that is one of that many which are tested together."""
        reach = self._half_interval(gap, comparisons)
        difference = Difference(gap.mean, gap.mean - reach, gap.mean + reach)
        if not self.has_learnt:
            return difference, "no verdict"
        if abs(gap.mean) > reach:
            return difference, "better" if gap.mean > 0 else "worse"
        low, high = self.equivalence_interval(gap)
        return difference, "equivalent" if -self.margin < low and high < self.margin else UNDECIDED

    def gap(self, arm: int, other: int | None = None) -> Gap | None:
        """Return a stable arm's gap over another, which is the baseline unless given. One seed gives None."""
        other = self.baseline if other is None else other
        assert other is not None
        seeds = self._common_seeds(arm, other)
        if seeds < 2:
            return None
        if seeds not in self._variances:
            rows = [self.scores[stable][:seeds] for stable in self.stable if len(self.scores[stable]) >= seeds]
            self._variances[seeds] = SharedVariance(np.array(rows))
        return self._variances[seeds].gap(self.scores[arm][:seeds], self.scores[other][:seeds])

    def equivalence_interval(self, gap: Gap) -> tuple[float, float]:
        """Return the interval of two one-sided tests. An arm is equivalent if this lies within the margin."""
        reach = gap.reach(self.looks.at(gap.seeds).margin_alpha)
        return gap.mean - reach, gap.mean + reach

    def upper_bound(self, arm: int) -> float | None:
        """Return how much better than the choice a stable arm can be, with 95% confidence, if it is the best arm.

        Only the truly best arm's bound has to hold. So the bounds on a fixed baseline need no correction for the number
        of arms. A choice that the scores made needs it, as in Hsu's comparisons with the best.
        """
        gap = self.gap(arm, self.choice)
        if gap is None:
            return None
        correction = 1 if self.choice == self.baseline else self.comparisons
        reach = gap.reach(self.looks.at(gap.seeds).margin_alpha / correction)
        verdict_reach = self._half_interval(gap, self.comparisons)
        if self.baseline in (arm, self.choice) and gap.mean + verdict_reach < 0:
            reach = min(reach, verdict_reach)  # a verdict has shown this arm to be behind
        return gap.mean + reach

    @property
    def bound(self) -> float | None:
        """Return the most by which any other stable arm can beat the choice, or None if nothing can be said."""
        if not self.has_learnt:
            return None
        bounds = [self.upper_bound(arm) for arm in self.stable if arm != self.choice]
        return max((bound for bound in bounds if bound is not None), default=None)

    def _verdict(self, arm: int) -> Verdict:
        if arm not in self.stable:
            return "unstable"
        if arm == self.baseline:
            return "baseline"
        gap = self.gap(arm)
        return "no verdict" if gap is None else self.weigh(gap, self.comparisons)[1]

    def _half_interval(self, gap: Gap, comparisons: int) -> float:
        return gap.reach(self.looks.at(gap.seeds).alpha / comparisons / 2)

    def _common_seeds(self, arm: int, other: int) -> int:
        return min(len(self.scores[arm]), len(self.scores[other]))


def next_seed_counts(judge: Judge, rounds: Sequence[int]) -> list[int]:
    """Return each arm's number of seeds after the next round of --seeds auto. With no change, the study is over."""
    counts = [len(by_seed) for by_seed in judge.scores]
    for arm, verdict in enumerate(judge.verdicts):
        if verdict == UNDECIDED:
            counts[arm] = next((seeds for seeds in rounds if seeds > counts[arm]), counts[arm])
    if judge.baseline is not None:
        counts[judge.baseline] = max(counts[arm] for arm in judge.stable)
    return counts
