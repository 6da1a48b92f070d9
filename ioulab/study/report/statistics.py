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
POWER, ONE_POINT, SEED_LIMIT = 0.8, 0.01, 1000


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float | None = None  # one seed gives no interval
    high: float | None = None

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return "no verdict"
        return "better" if self.low > 0 else "worse" if self.high < 0 else TIE


def spread(values: ArrayLike) -> float | None:
    """The sample standard deviation."""
    return float(np.std(values, ddof=1)) if np.size(values) > 1 else None  # type: ignore[arg-type]


def paired_difference(gaps: ArrayLike, comparisons: int) -> Difference:
    """`gaps` is the arm's figure less the baseline's, seed by seed."""
    mean, deviation, seeds = float(np.asarray(gaps).mean()), spread(gaps), np.size(gaps)
    if deviation is None:
        return Difference(mean)
    margin = float(_critical_t(np.asarray(seeds), comparisons)) * deviation / math.sqrt(seeds)
    return Difference(mean, mean - margin, mean + margin)


def seeds_to_detect(gaps: ArrayLike, comparisons: int, effect: float = ONE_POINT) -> int | None:
    """The fewest with which a true gap of that size gets its verdict four times in five; SEED_LIMIT for any more."""
    if not (deviation := spread(gaps)):
        return None
    seeds = np.arange(2, SEED_LIMIT)
    shift = np.minimum(effect / deviation * np.sqrt(seeds), 1e4)  # SciPy's series fails far beyond certainty
    power = stats.nct.sf(_critical_t(seeds, comparisons), seeds - 1, shift)
    return int(seeds[power >= POWER].min(initial=SEED_LIMIT))


def _critical_t(seeds: np.ndarray, comparisons: int) -> np.ndarray:
    """Bonferroni's correction, which holds however the comparisons depend on each other."""
    return np.asarray(stats.t.isf(ALPHA / comparisons / 2, seeds - 1))
