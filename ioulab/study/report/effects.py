"""In a crossed study, each factor's effect averaged over the other factors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ioulab.study.design import Design, Factor
from ioulab.study.report.statistics import SharedVariance
from ioulab.study.report.verdicts import Difference, Judge, Verdict


@dataclass(frozen=True)
class Effect:
    """Holds how much mAP50-95 one level of a factor gains over the factor's first level."""

    factor: Factor
    level: int
    difference: Difference
    verdict: Verdict
    spread: tuple[float, float]  # the least and the most that it gains at any one setting of the other factors


def main_effects(design: Design, judge: Judge) -> list[Effect]:
    """Return the effects, on the seeds that all arms have. A study with an unstable arm has none.

    Together they get the chance of a false verdict that the look gives the arms together.
    """
    if not design.is_crossed or len(judge.stable) < len(judge.scores):
        return []
    seeds = min(map(len, judge.scores))
    scores = np.array([by_seed[:seeds] for by_seed in judge.scores])
    variance = SharedVariance(scores) if seeds > 1 else None
    tested = [(factor, level) for factor in design.factors for level in range(1, len(factor.levels))]
    effects = []
    for factor, level in tested:
        own = scores[_in_order(factor.arms_at(level), design)]
        first = scores[_in_order(factor.arms_at(0), design)]
        gains = (own - first).mean(axis=1)
        gap = variance.gap(own, first) if variance else None
        difference, verdict = judge.weigh(gap, len(tested)) if gap else (Difference(float(gains.mean())), "no verdict")
        effects.append(Effect(factor, level, difference, verdict, (float(gains.min()), float(gains.max()))))
    return effects


def _in_order(arms: Sequence[int], design: Design) -> list[int]:
    """Sort the arms of one level by their other levels, so that they pair up with another level's arms."""
    return sorted(arms, key=lambda arm: [factor.level_of_arm[arm] for factor in design.factors])
