import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ioulab.datasets.classes import match_classes
from ioulab.datasets.records import Record, image_ids
from ioulab.evaluation.matching import COCO_KEYS, Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.plots import plot_confusion, plot_curves
from ioulab.evaluation.report import coco_predictions
from ioulab.evaluation.resampling import resampled_ap
from ioulab.utils.boxes import Detections, areas, to_xywh


def from_xywh(xywh):
    return np.hstack((xywh[:, :2], xywh[:, :2] + xywh[:, 2:]))


def record(boxes=(), classes=(), ignored=None, area=None, name="image.jpg"):
    boxes = np.array(boxes, float).reshape(-1, 4)
    ignored = np.zeros(len(boxes), bool) if ignored is None else np.array(ignored, bool)
    return Record(
        Path(name),
        (640, 640),
        boxes,
        np.array(classes, int),
        ignored,
        ignored,
        areas(boxes) if area is None else np.array(area),
    )


def found(boxes=(), scores=(), classes=()):
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), np.array(classes, int))


def coco_document(records, class_count):
    objects = [
        {"image_id": image, "category_id": int(kind), "bbox": box.tolist(), "area": area, "iscrowd": int(crowd)}
        for image, one in zip(image_ids(records), records, strict=True)
        for box, kind, area, crowd in zip(to_xywh(one.boxes), one.classes, one.areas, one.ignored, strict=True)
    ]
    return {
        "images": [{"id": image} for image in image_ids(records)],
        "categories": [{"id": number} for number in range(class_count)],
        "annotations": [{"id": number, **one} for number, one in enumerate(objects, 1)],
    }


def by_pycocotools(document, predictions):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}} | document  # pycocotools 2.0.10 needs this key
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(predictions), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def random_case(random):
    """Crowds, tied scores and IoUs, empty images, over 100 detections, and a class (3) with no objects."""
    records, detections = [], []
    for number in random.permutation(12):  # the ids do not rise, and ties are broken by id
        count = random.integers(8) if records else 5
        xywh = np.column_stack((random.integers(0, 20, (count, 2)), random.integers(1, 18, (count, 2)))) * 8
        classes = random.integers(3, size=count)
        records.append(record(from_xywh(xywh), classes, random.random(count) < 0.15, name=f"{number}.jpg"))
        copies = random.integers(count, size=random.choice((0, 6, 20, 450))) if count else []
        boxes = np.vstack((xywh[copies] + random.integers(0, 3, (len(copies), 4)) * 4, random.integers(1, 150, (3, 4))))
        kinds = np.append(classes[copies], random.integers(4, size=3))
        detections.append(found(from_xywh(boxes), random.integers(1, 10, len(boxes)) / 10, kinds))
    detections[-1] = found()
    return records, detections


@pytest.mark.parametrize("seed", range(12))
def test_equals_pycocotools_on_random_cases(seed, monkeypatch):
    monkeypatch.setattr("ioulab.evaluation.matching.CLASSES_AT_ONCE", 1 + seed % 3)
    records, detections = random_case(np.random.default_rng(seed))
    matching = Matching(records, detections, 4)
    oracle = by_pycocotools(coco_document(records, 4), coco_predictions(matching, range(4)))
    metrics = measure(matching, list("abcd"))
    assert [metrics.coco[key] for key in COCO_KEYS] == pytest.approx(oracle.stats.tolist(), abs=1e-12)
    for number, one in enumerate(metrics.classes):
        expected = oracle.eval["precision"][:, :, number, 0, -1].mean()
        assert (None if expected == -1 else pytest.approx(expected)) == one.AP


def test_equals_pycocotools_on_cocos_own_example(shared):
    folder = shared / "reference" / "coco-eval"
    document = json.loads((folder / "instances_val2014_100.json").read_text())
    predictions = json.loads((folder / "instances_val2014_fakebbox100_results.json").read_text())
    classes = {category["id"]: number for number, category in enumerate(document["categories"])}
    records, detections = [], []
    for image in document["images"]:
        truth, guesses = (
            [one for one in rows if one["image_id"] == image["id"]] for rows in (document["annotations"], predictions)
        )
        boxes, guessed = (from_xywh(np.reshape([one["bbox"] for one in rows], (-1, 4))) for rows in (truth, guesses))
        kinds, guessed_kinds = ([classes[one["category_id"]] for one in rows] for rows in (truth, guesses))
        crowds, sizes = [one["iscrowd"] for one in truth], [one["area"] for one in truth]
        records.append(record(boxes, kinds, crowds, sizes, f"{image['id']}.jpg"))
        detections.append(found(guessed, [one["score"] for one in guesses], guessed_kinds))
    figures = list(Matching(records, detections, len(classes)).coco_metrics().values())
    assert figures == pytest.approx(by_pycocotools(document, predictions).stats.tolist(), abs=1e-12)
    assert figures[:3] == pytest.approx([0.505, 0.697, 0.573], abs=5e-4)


def test_one_of_two_objects_found_is_0_505():
    truth = record([[0, 0, 50, 50], [100, 100, 150, 150]], [0, 0])
    assert Matching([truth], [found([[0, 0, 50, 50]], [0.9], [0])], 1).coco_metrics()["AP"] == pytest.approx(51 / 101)


def test_no_detections_score_zero():
    metrics = measure(Matching([record([[0, 0, 50, 50]], [0])], [found()], 1), ["a"])
    assert (metrics.coco["AP"], metrics.overall.R, metrics.overall.best_f1_threshold) == (0, 0, None)


def test_threshold_false_alarms_and_confusion():
    left, right, crowd = [0, 0, 50, 50], [100, 100, 150, 150], [300, 300, 600, 600]
    records = [record([left, right, crowd], [0, 0, 0], [0, 0, 1]), record(), record()]
    detections = [
        found([left, [310, 310, 330, 330], right, left], [0.9, 0.8, 0.6, 0.3], [0, 0, 0, 1]),
        found([left, right], [0.7, 0.2], [0, 0]),
        found(),
    ]
    matching = Matching(records, detections, 2)
    first, second = measure(matching, ["a", "b"]).classes
    # Between 0.2 and 0.6 both objects are found with one false alarm; the detection on the crowd counts neither way.
    assert first.best_f1_threshold == pytest.approx(0.4, abs=0.002)
    assert (first.P, first.R, first.best_f1) == pytest.approx((2 / 3, 1, 0.8))
    assert (first.images, first.instances, first.false_alarms_per_background_image) == (1, 2, 0.5)
    assert (second.instances, second.AP) == (0, None)
    assert matching.matches.object_scores[:2].tolist() == [0.9, 0.6]
    assert matching.confusion(0.25, [0, 1]).tolist() == [[2, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [1, 1, 0, 0]]
    assert matching.confusion(0.25, [1]).tolist() == [[0, 0, 0], [0, 2, 0], [1, 1, 0]]


def many_classes(objects_per_image):
    """Of 20,000 classes, on 16 images. Each has 300 detections, of which some have another class."""
    random = np.random.default_rng(0)
    records, detections = [], []
    for number, classes in enumerate(random.permutation(20_000).reshape(16, -1)[:, :objects_per_image]):
        boxes = from_xywh(random.uniform(20, 300, (objects_per_image, 4)))
        records.append(record(boxes, classes, name=f"{number}.jpg"))
        copies = random.integers(objects_per_image, size=300)
        kinds = np.where(random.random(300) < 0.5, classes[copies], random.integers(20_000, size=300))
        detections.append(found(boxes[copies] + random.normal(0, 3, (300, 4)), random.random(300), kinds))
    return records, detections


def score_and_plot_many_classes(objects_per_image, folder):
    matching = Matching(*many_classes(objects_per_image), 20_000)
    metrics = measure(matching, [str(number) for number in range(20_000)])
    plot_curves(folder, matching, metrics)
    plot_confusion(folder / "confusion.png", matching, metrics)
    return metrics, matching.error_costs(), resampled_ap(list(matching.rankings()))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("objects_per_image", [3, 1250])
@pytest.mark.slow
def test_20000_classes_are_scored_and_plotted_in_little_memory(tmp_path, objects_per_image):
    program = (
        "import pathlib, test_metrics\n"
        f"metrics, *_ = test_metrics.score_and_plot_many_classes({objects_per_image}, pathlib.Path())\n"
        "print(metrics.overall.instances, open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    instances, kilobytes = map(int, output.split())
    assert instances == 16 * objects_per_image
    assert kilobytes < 1_200_000
    assert len(list(tmp_path.glob("*.png"))) == 5


def test_classes_with_no_objects_change_no_metric():
    records, detections = random_case(np.random.default_rng(0))
    spread = np.array([7, 300, 15_000, 19_999])
    few = Matching(records, detections, 4)
    many = Matching(
        [dataclasses.replace(image, classes=spread[image.classes]) for image in records],
        [Detections(image.boxes, image.scores, spread[image.classes]) for image in detections],
        20_000,
    )
    expected, metrics = measure(few, ["a"] * 4), measure(many, ["a"] * 20_000)
    assert (metrics.coco, metrics.overall) == (expected.coco, expected.overall)
    assert [metrics.classes[number] for number in spread] == expected.classes
    assert many.error_costs() == few.error_costs()
    assert np.array_equal(many.confusion(0.25, spread), few.confusion(0.25, range(4)))


def test_classes_match_by_name():
    assert match_classes(["cat", "traffic light", "dog"], ["Dog", "traffic_light"]) == {1: 1, 2: 0}
    assert match_classes(["cat", "dog"], ["class0", "class1"]) == {0: 0, 1: 1}
    with pytest.raises(ValueError, match=r"Model: cat, dog\. Dataset: cat, puppy"):
        match_classes(["cat", "dog"], ["cat", "puppy"])


def test_a_region_that_is_a_crowd_of_each_class_excuses_detections_of_every_class():
    """A region with no class, as VisDrone has, is recorded in this way. The last class has no objects."""
    region, inside, outside = [0, 0, 200, 200], [20, 20, 60, 60], [300, 300, 340, 340]
    objects = [[100, 100, 150, 150], [400, 400, 450, 450]]
    truth = record([*objects, region, region, region], [0, 1, 0, 1, 2], ignored=[0, 0, 1, 1, 1])
    scores = [0.9, 0.9, 0.9, 0.5, 0.5, 0.1]
    matching = Matching([truth], [found([inside, inside, inside, *objects, outside], scores, [0, 1, 2, 0, 1, 2])], 3)
    assert matching.matches.tp.tolist() == [False, False, False, True, True, False]
    assert matching.matches.fp.tolist() == [False, False, False, False, False, True]
    assert matching.coco_metrics()["AP"] == pytest.approx(1)
