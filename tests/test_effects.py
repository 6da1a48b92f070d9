"""The error rates and the power of a crossed study's effects, on simulated studies."""

import itertools

import numpy as np
import pytest
from scipy import stats
from test_verdicts import POINT, judged, studies

from ioulab.study.design import Design, Factor
from ioulab.study.looks import FIRST_ALPHA
from ioulab.study.report.effects import main_effects


def crossed(*level_counts):
    by_factor = zip(*itertools.product(*map(range, level_counts)), strict=True)
    return Design([Factor((f"key{max(own)}",), [(level,) for level in sorted(set(own))], own) for own in by_factor])


def simulated(levels, seeds, count, deviations=None, gaps=None, noise="normal"):
    """Each simulated study's effects."""
    design = crossed(*levels)
    arms = int(np.prod(levels))
    all_scores = studies(count, seeds, deviations or [1] * arms, gaps or [0] * arms, noise)
    return [main_effects(design, judged(scores)) for scores in all_scores]


def false_rate(*arguments, **keywords):
    found = simulated(*arguments, **keywords)
    return np.mean([any(effect.verdict in ("better", "worse") for effect in effects) for effects in found])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("levels", "seeds", "keywords", "most"),
    [
        ((2, 2), 3, {}, 0.05),
        ((2, 3), 2, {}, 0.05),
        ((2, 2, 2), 5, {"noise": "heavy"}, 0.05),
        ((2, 2), 3, {"gaps": (5, -5, -5, 5)}, 0.05),  # the factors interact, and neither has an effect on average
        ((2, 2), 5, {"deviations": (3, 1, 1, 1)}, 0.07),
        ((2, 3), 3, {"deviations": (3, 1, 1, 3, 1, 1)}, 0.09),  # as with a small share of the data
    ],
)
def test_equal_levels_seldom_get_a_false_verdict(levels, seeds, keywords, most):
    assert false_rate(levels, seeds, 600, **keywords) <= most


@pytest.mark.slow
def test_intervals_cover_the_true_effects_and_find_more_than_one_arm_does():
    found = simulated((2, 2), 3, 400, gaps=(0, 1, 2, 3))
    covered = [
        all(
            effect.difference.low < truth < effect.difference.high
            for effect, truth in zip(effects, (2 * POINT, POINT), strict=True)
        )
        for effects in found
    ]
    assert np.mean(covered) >= 0.95
    by_one_arm = [judged(scores).verdicts[2] == "better" for scores in studies(400, 3, [1] * 4, (0, 1, 2, 3))]
    assert np.mean([effects[0].verdict == "better" for effects in found]) > 1.5 * np.mean(by_one_arm)


def test_an_effect_is_the_contrast_of_a_blocked_analysis_of_variance():
    scores = studies(1, 4, [1] * 4, (0, 1, 2, 5))[0]
    scores[2:] -= (scores[2:].mean(axis=0) - scores[:2].mean(axis=0)) - 3 * POINT  # no noise of its own is left
    columns = np.column_stack([np.repeat(np.eye(4), 4, axis=0), np.tile(np.eye(4), (4, 1))[:, 1:]])
    _, (squares,), _, _ = np.linalg.lstsq(columns, scores.ravel(), rcond=None)
    reach = stats.t.isf(FIRST_ALPHA / 2 / 2, 9) * np.sqrt(squares / 9 * 2 / 8)
    difference = main_effects(crossed(2, 2), judged(scores))[0].difference
    assert (difference.mean, difference.high) == pytest.approx((3 * POINT, 3 * POINT + reach))


def test_a_diverged_run_leaves_no_effects_and_one_seed_no_verdict():
    scores = studies(1, 3, [1] * 4)[0]
    assert [effect.verdict for effect in main_effects(crossed(2, 2), judged(scores[:, :1]))] == ["no verdict"] * 2
    scores[1, 1] = np.nan
    assert main_effects(crossed(2, 2), judged(scores)) == []
