"""The gap between two arms and its uncertainty: a paired t interval whose variance all the arms share, with a guard."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ioulab.config.options.training import SEED_LIMIT
from ioulab.study.looks import FIRST_ALPHA
from ioulab.utils.boxes import Floats

ERRATIC_ALPHA = 0.005  # the chance that one of several equally noisy arms is taken for erratic
SEEDS_TO_TELL_ERRATIC = 4  # with fewer, leaving an arm out gives more false verdicts than it is worth
POWER = 0.8  # the chance of detecting a true gap, for which `seeds_to_detect` plans
ONE_POINT = 0.01  # of mAP


@dataclass(frozen=True)
class Gap:
    """Holds the mean difference between two arms over the same seeds."""

    mean: float
    deviation: float  # of one seed's difference
    seeds: int
    sharing_arms: int  # the number of arms from which the deviation is estimated

    def reach(self, alpha: float) -> float:
        """Return the distance from the mean that the true gap passes, on one side, with a chance of `alpha`."""
        degrees_of_freedom = (self.sharing_arms - 1) * (self.seeds - 1)
        return _critical_t(alpha, degrees_of_freedom) * self.deviation / math.sqrt(self.seeds)

    def seeds_to_detect(self, comparisons: int, effect: float = ONE_POINT) -> int | None:
        """Return the fewest seeds with which a new study detects a true gap of `effect` four times in five."""
        if not self.deviation:
            return None
        seeds = np.arange(2, SEED_LIMIT)
        degrees_of_freedom = (self.sharing_arms - 1) * (seeds - 1)
        critical = stats.t.isf(FIRST_ALPHA / comparisons / 2, degrees_of_freedom)
        noncentrality = np.minimum(effect / self.deviation * np.sqrt(seeds), 1e4)  # SciPy fails on larger values
        power = stats.nct.sf(critical, degrees_of_freedom, noncentrality)
        return int(seeds[power >= POWER].min(initial=SEED_LIMIT))


class SharedVariance:
    """Estimates the noise between seeds from all the arms, which gives each pair more degrees of freedom.

    The guard is that a pair's own variance is used where it is the larger. An arm that is far noisier than the others
    shares nothing, as it would hide every other gap.
    """

    def __init__(self, scores: Floats) -> None:
        """`scores` is (arms, seeds), with at least two seeds."""
        distinct = np.array(list({row.tobytes(): row for row in scores}.values()))  # twins are the same runs
        erratic = _erratic_arm(distinct)
        self.erratic = None if erratic is None else distinct[erratic]
        sharing = distinct if erratic is None else np.delete(distinct, erratic, axis=0)
        self.sharing_arms = len(sharing)
        self.run_variance = _residual_variance(sharing) if len(sharing) > 1 else 0.0

    def gap(self, arm: Floats, other: Floats) -> Gap:
        """Return the gap of one arm's scores over another's, or with (arms, seeds) the gap of two groups' means."""
        groups = np.atleast_2d(arm, other)
        differences = groups[0].mean(axis=0) - groups[1].mean(axis=0)
        weights: defaultdict[bytes, float] = defaultdict(float)  # of each distinct arm in the differences
        for group, sign in zip(groups, (1, -1), strict=True):
            for row in group:
                weights[row.tobytes()] += sign / len(group)
        own_variance = float(differences.var(ddof=1))
        has_erratic_arm = self.erratic is not None and self.erratic.tobytes() in weights
        if has_erratic_arm or not differences.any():
            return Gap(float(differences.mean()), math.sqrt(own_variance), len(differences), sharing_arms=2)
        shared_variance = self.run_variance * sum(weight**2 for weight in weights.values())
        deviation = math.sqrt(max(own_variance, shared_variance))
        return Gap(float(differences.mean()), deviation, len(differences), self.sharing_arms)


def _residual_variance(scores: Floats) -> float:
    """Return the residual mean square of a two-way analysis of variance, with arms and seeds as the factors."""
    arms, seeds = scores.shape
    return float(_residual_squares(scores).sum() / ((arms - 1) * (seeds - 1)))


def _residual_squares(scores: Floats) -> Floats:
    """Return each arm's sum of squares, after taking out each arm's mean and each seed's mean."""
    centred = scores - scores.mean(axis=1, keepdims=True)
    return np.asarray(((centred - centred.mean(axis=0)) ** 2).sum(axis=1))


def _erratic_arm(scores: Floats) -> int | None:
    """Return the noisiest arm, if an F test finds it noisier than the others."""
    arms, seeds = scores.shape
    if arms < 3 or seeds < SEEDS_TO_TELL_ERRATIC:
        return None
    squares = _residual_squares(scores)
    noisiest = int(squares.argmax())
    own_variance = squares[noisiest] / (seeds - 1) * arms / (arms - 1)  # a residual is shrunk by the seed's mean
    others_variance = _residual_variance(np.delete(scores, noisiest, axis=0))
    critical = _critical_f(ERRATIC_ALPHA / arms, seeds - 1, (arms - 2) * (seeds - 1))
    return noisiest if own_variance > critical * others_variance else None


@functools.cache
def _critical_t(alpha: float, degrees_of_freedom: int) -> float:
    return float(stats.t.isf(alpha, degrees_of_freedom))


@functools.cache
def _critical_f(alpha: float, numerator: int, denominator: int) -> float:
    return float(stats.f.isf(alpha, numerator, denominator))
