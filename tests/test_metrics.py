import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ioulab.datasets.classes import match_classes
from ioulab.datasets.records import Record, image_ids
from ioulab.evaluation.matching import COCO_KEYS, Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.report import coco_predictions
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
        truth.dataset = document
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
def test_equals_pycocotools_on_random_cases(seed):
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
    figures = list(Matching(records, detections, len(classes)).coco_figures().values())
    assert figures == pytest.approx(by_pycocotools(document, predictions).stats.tolist(), abs=1e-12)
    assert figures[:3] == pytest.approx([0.505, 0.697, 0.573], abs=5e-4)


def test_one_of_two_objects_found_is_0_505():
    truth = record([[0, 0, 50, 50], [100, 100, 150, 150]], [0, 0])
    assert Matching([truth], [found([[0, 0, 50, 50]], [0.9], [0])], 1).coco_figures()["AP"] == pytest.approx(51 / 101)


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
    assert matching.outcomes.finder_scores[:2].tolist() == [0.9, 0.6]
    assert matching.confusion(0.25).tolist() == [[2, 0, 0], [0, 0, 0], [1, 1, 0]]


def test_classes_match_by_name():
    assert match_classes(["cat", "traffic light", "dog"], ["Dog", "traffic_light"]) == {1: 1, 2: 0}
    assert match_classes(["cat", "dog"], ["class0", "class1"]) == {0: 0, 1: 1}
    with pytest.raises(ValueError, match=r"Model: cat, dog\. Dataset: cat, puppy"):
        match_classes(["cat", "dog"], ["cat", "puppy"])
