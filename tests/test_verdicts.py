"""The error rates and the power of the verdicts, on simulated studies. A deviation of 1 is one mAP point."""

import numpy as np
import pytest
from scipy import stats

from ioulab.config.options.training import SEED_LIMIT
from ioulab.study.looks import ALPHA, Looks
from ioulab.study.report.statistics import Gap, SharedVariance
from ioulab.study.report.verdicts import Judge, next_seed_counts

POINT = 0.01
EQUAL = (1, 1, 1, 1, 1)


def studies(count, seeds, deviations=EQUAL, gaps=(0, 0, 0, 0, 0), noise="normal"):
    """The (studies, arms, seeds) scores. Each seed also moves all arms alike, as the real ones do."""
    rng = np.random.default_rng(seeds)
    shape = count, len(deviations), seeds
    own = rng.normal(size=shape) if noise == "normal" else rng.standard_t(3, shape)
    shared = rng.normal(size=(count, 1, seeds))
    return 0.5 + POINT * (own * np.array(deviations)[:, None] + np.array(gaps)[: len(deviations), None] + shared)


def looks_at(*seed_counts, arms=5):
    looks = Looks()
    for seeds in seed_counts:
        looks = looks.including(seeds, arms - 1, max_seeds=10)
    return looks


def judged(scores, margin=POINT):
    return Judge(list(scores), looks_at(scores.shape[1], arms=len(scores)), margin)


def judged_seed_by_seed(scores, margin=POINT):
    looks = looks_at(*range(3, 11))
    return [Judge(list(scores[:, :seeds]), looks, margin) for seeds in range(3, 11)]


def judged_automatically(scores, margin=POINT):
    looks = Looks()
    rounds = looks.plan_rounds(10)
    counts = [rounds[0]] * len(scores)
    while True:
        for seeds in sorted(set(counts)):
            looks = looks.including(seeds, len(scores) - 1, 10, is_automatic=True)
        judge = Judge([row[:count] for row, count in zip(scores, counts, strict=True)], looks, margin)
        if (more := next_seed_counts(judge, rounds)) == counts:
            return judge
        counts = more


def finds_a_gap(judge):
    return bool({"better", "worse"} & set(judge.verdicts))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "deviations", "noise", "most"),
    [
        (3, EQUAL, "normal", 0.05),
        (5, EQUAL, "heavy", 0.05),
        (2, (1, 1, 1), "normal", 0.05),
        (5, (1, 1), "normal", 0.05),
        (3, (1, 1, 1, 1, 3), "normal", 0.05),
        (5, (1, 1, 1, 1, 3), "normal", 0.05),
        (5, (1, 1, 1, 1, 8), "normal", 0.05),
        (3, (3, 1, 1, 1, 1), "normal", 0.09),
        (5, (3, 1, 1, 1, 1), "normal", 0.09),
    ],
)
def test_equal_arms_seldom_get_a_verdict_at_one_look(seeds, deviations, noise, most):
    assert np.mean([finds_a_gap(judged(scores)) for scores in studies(3000, seeds, deviations, noise=noise)]) <= most


@pytest.mark.slow
def test_equal_arms_seldom_get_a_verdict_when_seeds_are_added():
    all_scores = studies(1000, 10)
    assert np.mean([any(map(finds_a_gap, judged_seed_by_seed(scores))) for scores in all_scores]) <= 0.05
    assert np.mean([finds_a_gap(judged_automatically(scores)) for scores in all_scores]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seeds", "deviations", "least"), [(3, EQUAL, 0.5), (5, EQUAL, 0.85), (5, (1, 1, 1, 1, 8), 0.8)]
)
def test_a_gap_of_three_deviations_is_found(seeds, deviations, least):
    all_scores = studies(3000, seeds, deviations, gaps=(0, 3, 0, 0, 0))
    assert np.mean([judged(scores).verdicts[1] == "better" for scores in all_scores]) >= least


@pytest.mark.slow
@pytest.mark.parametrize("margin", [1, 2, 4])
def test_an_arm_a_margin_away_is_seldom_equivalent(margin):
    def is_equivalent(judge):
        return judge.verdicts[1] == "equivalent"

    all_scores = studies(400, 10, gaps=(0, margin, 0, 0, 0))
    by_hand = [any(map(is_equivalent, judged_seed_by_seed(scores, margin * POINT))) for scores in all_scores]
    assert np.mean(by_hand) <= 0.05
    assert np.mean([is_equivalent(judged_automatically(scores, margin * POINT)) for scores in all_scores]) <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [(0, 0, 0, 0, 0), (0, 1, 0, 0, 0), (0, 3, 3, 3, 3.5), (0, 2, 2, 1, -3)])
def test_the_bound_holds_in_19_studies_of_20(gaps):
    judges = [judged_automatically(scores, 2 * POINT) for scores in studies(500, 10, gaps=gaps)]
    assert np.mean([(max(gaps) - gaps[judge.choice]) * POINT > max(judge.bound, 0) for judge in judges]) <= 0.05


def test_automatic_seeds_stop_paying_for_decided_arms():
    (scores,) = studies(1, 10, (0.2, 0.2, 0.2, 0.2), gaps=(0, -9, 0, 1))
    scores[3] = scores[0] + 0.001 * np.resize([9, -8], 10)  # too noisy to decide
    scores[2, 4] = np.nan  # which this arm never reaches
    judge = judged_automatically(scores, margin=3 * POINT)
    assert (judge.verdicts[:3], len(judge.scores[1])) == (["baseline", "worse", "equivalent"], 3)
    judge = judged_automatically(scores, margin=0.1 * POINT)
    assert judge.verdicts == ["baseline", "worse", "unstable", "no detectable difference"]
    assert [len(by_seed) for by_seed in judge.scores] == [10, 3, 5, 10]


def test_a_baseline_that_diverges_late_hands_over_to_an_arm_that_had_stopped():
    (scores,) = studies(1, 10, (0.2, 0.2, 0.2), gaps=(0, -9, 0))
    scores[0, 6] = np.nan
    judge = judged_automatically(scores, margin=0.01 * POINT)
    assert (judge.verdicts, judge.choice) == (["unstable", "baseline", "better"], 2)
    assert len(judge.scores[1]) == len(judge.scores[2]) == 7


def test_an_unstable_arm_never_wins_and_changes_no_other_verdict():
    scores = np.array([[0.5, 0.501, 0.499], [0.9, np.nan, 0.9], [0.4, 0.402, 0.401]])
    assert (judged(scores).verdicts, judged(scores).choice) == (["baseline", "unstable", "worse"], 0)
    assert (judged(scores[1:]).verdicts, judged(scores[1:]).choice) == (["unstable", "baseline"], 1)
    assert (judged(scores[1:2]).choice, judged(scores[1:2]).bound) == (None, None)


def test_one_seed_and_models_that_barely_learnt_give_no_verdict():
    for scores in ([[0.3], [0.6]], [[0.004, 0.004, 0.004], [0.009, 0.009, 0.0091]]):
        judge = judged(np.array(scores))
        assert (judge.verdicts, judge.bound) == (["baseline", "no verdict"], None)


def test_better_comes_before_equivalent():
    assert judged(np.array([[0.5, 0.51, 0.52], [0.502, 0.5121, 0.522]])).verdicts[1] == "better"


def test_an_arm_that_a_verdict_puts_behind_never_raises_the_bound():
    scores = np.array([[0.45, 0.458], [0.4755, 0.4845]])
    assert (judged(scores).verdicts[1], judged(scores).bound < 0) == ("better", True)
    assert (judged(scores[::-1]).verdicts[1], judged(scores[::-1]).bound < 0) == ("worse", True)


def test_two_arms_get_scipys_paired_interval():
    (scores,) = studies(1, 5, (1, 1))
    difference = judged(scores).difference(1)
    expected = stats.ttest_rel(scores[1], scores[0]).confidence_interval(1 - looks_at(5).at(5).alpha)
    assert (difference.low, difference.high) == pytest.approx(expected)


def test_the_shared_variance_is_the_mean_of_all_pairs_and_twins_add_nothing():
    (scores,) = studies(1, 6)
    pairs = [np.var(first - second, ddof=1) for index, first in enumerate(scores) for second in scores[:index]]
    shared = SharedVariance(np.vstack((scores, scores[:2])))
    assert (2 * shared.run_variance, shared.sharing_arms) == (pytest.approx(np.mean(pairs)), 5)


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_looks_spends_less_than_the_5_percent(seed):
    rng = np.random.default_rng(seed)
    looks = Looks()
    for _ in range(30):
        before = looks
        seeds = int(rng.integers(1, 40))
        looks = looks.including(seeds, 4, int(rng.integers(2, 40)), bool(rng.integers(2)))
        assert looks.including(seeds, 4, 10) == looks
        assert looks.taken[: len(before.taken)] == before.taken
    for alphas in ([look.alpha for look in looks.taken], [look.margin_alpha for look in looks.taken]):
        assert (min(alphas) > 0, sum(alphas) < ALPHA) == (True, True)


def test_the_rounds_and_their_even_shares():
    assert Looks().plan_rounds(10) == [3, 5, 7, 10]
    assert Looks().plan_rounds(2) == [2]
    assert Looks(rounds=(6,)).plan_rounds(14) == [6, 8, 11, 14]
    assert [look.margin_alpha for look in looks_at(*range(3, 11)).taken] == pytest.approx([ALPHA / 9] * 8)


def test_the_advised_seeds_detect_one_point_four_times_in_five():
    seeds = Gap(0, 1.2 * POINT, 3, sharing_arms=2).seeds_to_detect(comparisons=1)
    all_scores = studies(1500, seeds, (0, 1.2), gaps=(0, 1))
    assert 0.78 < np.mean([judged(scores).verdicts[1] == "better" for scores in all_scores]) < 0.86
    assert [Gap(0, deviation, 2, 2).seeds_to_detect(1) for deviation in (0, 1e-9, 1)] == [None, 2, SEED_LIMIT]
