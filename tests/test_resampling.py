import dataclasses

import numpy as np
import pytest

from ioulab.datasets.records import Record
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.resampling import image_f1, interval, resampled_ap, weighted_ap
from ioulab.utils.boxes import Detections, areas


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
