import dataclasses
import functools

import numpy as np
import pytest
from scipy import stats

from ioulab.datasets.records import Record
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.resampling import image_f1, interval, resampled_ap, weighted_ap
from ioulab.study.report import statistics
from ioulab.study.report.statistics import SEED_LIMIT, paired_difference, seeds_to_detect
from ioulab.utils.boxes import Detections, areas

STUDIES = 4000


@pytest.fixture
def remembered_critical_t(monkeypatch):
    """SciPy's quantile is most of a simulated study's time, and it is the same in each."""
    critical_t = statistics._critical_t
    remembered = functools.cache(lambda seeds, comparisons: critical_t(np.asarray(seeds), comparisons))
    monkeypatch.setattr(statistics, "_critical_t", lambda seeds, comparisons: remembered(int(seeds), comparisons))


def verdicts(rng, seeds, deviations, gap=0.0, shared=0.0, noise="normal"):
    """Of each arm after the baseline, in simulated studies. The second arm alone is truly `gap` higher."""
    shape = STUDIES, len(deviations), seeds
    own = rng.normal(size=shape) if noise == "normal" else rng.standard_t(3, shape)
    scores = own * np.array(deviations)[:, None] + shared * rng.normal(size=(STUDIES, 1, seeds))
    scores[:, 1] += gap
    gaps = scores[:, 1:] - scores[:, :1]
    return np.array([[paired_difference(arm, len(study)).verdict for arm in study] for study in gaps])


@pytest.mark.parametrize(
    ("seeds", "deviations", "shared", "noise"),
    [
        (5, [1, 1], 0, "normal"),
        (5, [1] * 5, 0, "normal"),
        (3, [1] * 6, 2, "normal"),
        (2, [1] * 3, 0, "normal"),
        (5, [1, 1, 1, 8], 0, "normal"),
        (5, [1] * 4, 0, "heavy"),
    ],
)
@pytest.mark.usefixtures("remembered_critical_t")
def test_equal_arms_get_a_winner_in_at_most_one_study_of_twenty(seeds, deviations, shared, noise):
    found = verdicts(np.random.default_rng(seeds), seeds, deviations, shared=shared, noise=noise)
    assert np.isin(found, ("better", "worse")).any(axis=1).mean() <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / STUDIES)


@pytest.mark.parametrize(("arms", "least"), [(2, 0.9), (3, 0.75), (5, 0.6)])
@pytest.mark.usefixtures("remembered_critical_t")
def test_three_deviations_are_found_in_most_studies_of_five_seeds(arms, least):
    assert (verdicts(np.random.default_rng(0), 5, [1] * arms, gap=3)[:, 0] == "better").mean() >= least


def test_the_interval_is_scipys_paired_one_at_the_corrected_level():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    difference = paired_difference(second - first, comparisons=4)
    assert (difference.low, difference.high) == pytest.approx(
        stats.ttest_rel(second, first).confidence_interval(0.9875)
    )


def test_one_seed_has_no_verdict_and_equal_runs_tie():
    assert paired_difference([0.3], 1).verdict == "no verdict"
    assert paired_difference([0, 0, 0], 1).verdict == "no detectable difference"
    assert seeds_to_detect([0.3], 1) is None
    assert (seeds_to_detect([0, 1e-9], 1), seeds_to_detect([0, 1], 1)) == (2, SEED_LIMIT)


def test_the_advised_seeds_detect_one_point_four_times_in_five():
    seeds = seeds_to_detect([-0.012, 0, 0.012], comparisons=3)
    rng = np.random.default_rng(0)
    found = [paired_difference(gaps, 3).verdict == "better" for gaps in rng.normal(0.01, 0.012, (2000, seeds))]
    assert 0.78 < np.mean(found) < 0.86


def scene(rng, path):
    """Some objects, crowds among them, and detections of every quality."""
    corners = rng.uniform(0, 80, (count := rng.integers(0, 6), 2))
    boxes, classes = np.hstack((corners, corners + rng.uniform(8, 40, (count, 2)))), rng.integers(3, size=count)
    ignored = rng.random(count) < 0.2
    record = Record(path, (128, 128), boxes, classes, ignored, ignored & (rng.random(count) < 0.5), areas(boxes))
    copies = rng.integers(max(count, 1), size=2 * count)
    found = boxes[copies] + rng.normal(0, 1.5, (len(copies), 4))
    kinds = np.where(rng.random(len(copies)) < 0.8, classes[copies], 2)
    return record, Detections(found, np.sort(rng.random(len(copies)))[::-1], kinds)


def matching_of(scenes):
    records = [dataclasses.replace(record, id=number) for number, (record, _) in enumerate(scenes)]
    return Matching(records, [found for _, found in scenes], 4)


@pytest.mark.parametrize("seed", range(5))
def test_weighted_ap_is_cocos_on_the_repeated_images(seed, tmp_path):
    rng = np.random.default_rng(seed)
    scenes = [scene(rng, tmp_path) for _ in range(12)]
    rankings = list(matching_of(scenes).rankings())
    for draw in (np.arange(12), *rng.integers(12, size=(3, 12))):
        expected = matching_of([scenes[index] for index in draw]).coco_metrics()["AP"]
        assert weighted_ap(rankings, np.bincount(draw, minlength=12)[None]) == pytest.approx([expected])


def test_the_resampled_interval_is_as_wide_as_fresh_splits_vary(tmp_path):
    rng = np.random.default_rng(0)
    splits = [matching_of([scene(rng, tmp_path) for _ in range(60)]) for _ in range(60)]
    widths = [np.diff(interval(resampled_ap(list(split.rankings())))) for split in splits[:6]]
    assert np.mean(widths) == pytest.approx(3.92 * np.std([split.coco_metrics()["AP"] for split in splits]), rel=0.2)


def test_image_f1_and_error_costs_of_known_mistakes(tmp_path):
    box, no = np.array([[0.0, 0, 100, 100]]), np.zeros(1, bool)
    record = Record(tmp_path, (200, 200), box, np.zeros(1, int), no, no, areas(box))
    heights = (100, 72, 30)  # exact; right up to IoU 0.7, which is five thresholds of ten; badly placed
    found = [Detections(np.array([[0.0, 0, 100, tall]]), np.array([tall / 200]), np.zeros(1, int)) for tall in heights]
    matching = matching_of([(record, detections) for detections in found])
    assert image_f1(list(matching.rankings()), 0.1) == pytest.approx([1, 0.5, 0])
    costs = matching.error_costs()
    assert costs.pop("localisation") == pytest.approx(1 - 67 / 101)
    assert not any(costs.values())
