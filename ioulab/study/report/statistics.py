"""Whether an arm differs from the baseline: a paired t interval over seeds, widened for the number of arms.

Each pair has a variance of its own. Pooling them would be stronger, and wrong as soon as one arm is erratic.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Verdict = Literal["better", "worse", "no detectable difference", "no verdict"]
TIE: Verdict = "no detectable difference"
ALPHA = 0.05  # the chance that a study of equal arms calls any of them better or worse
POWER = 0.8  # the chance of detecting a true gap, for which `seeds_to_detect` plans
ONE_POINT = 0.01  # of mAP
SEED_LIMIT = 1000


@dataclass(frozen=True)
class Difference:
    """Holds the mean gap between an arm and the baseline, and its confidence interval."""

    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None

    @property
    def verdict(self) -> Verdict:
        """Call the arm better or worse only if the interval excludes zero."""
        if self.low is None or self.high is None:
            return "no verdict"
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else TIE


def spread(values: ArrayLike) -> float | None:
    """Return the sample standard deviation, or None for a single value."""
    return float(np.std(values, ddof=1)) if np.size(values) > 1 else None  # type: ignore[arg-type]


def paired_difference(gaps: ArrayLike, comparisons: int) -> Difference:
    """Return the paired t interval of `gaps`: the arm's score minus the baseline's, seed by seed."""
    mean = float(np.asarray(gaps).mean())
    deviation = spread(gaps)
    seeds = np.size(gaps)
    if deviation is None:
        return Difference(mean)
    margin = float(_critical_t(np.asarray(seeds), comparisons)) * deviation / math.sqrt(seeds)
    return Difference(mean, mean - margin, mean + margin)


def seeds_to_detect(gaps: ArrayLike, comparisons: int, effect: float = ONE_POINT) -> int | None:
    """Return the fewest seeds that detect a true gap of `effect` four times in five, up to SEED_LIMIT.

    Return None if the gaps have no spread to estimate it from.
    """
    deviation = spread(gaps)
    if not deviation:
        return None
    seeds = np.arange(2, SEED_LIMIT)
    noncentrality = np.minimum(effect / deviation * np.sqrt(seeds), 1e4)  # SciPy fails on larger values
    power = stats.nct.sf(_critical_t(seeds, comparisons), seeds - 1, noncentrality)
    return int(seeds[power >= POWER].min(initial=SEED_LIMIT))


def _critical_t(seeds: np.ndarray, comparisons: int) -> np.ndarray:
    """Return the critical t with Bonferroni's correction, which holds even if the comparisons are dependent."""
    return np.asarray(stats.t.isf(ALPHA / comparisons / 2, seeds - 1))
