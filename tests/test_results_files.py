"""val on another tool's predictions.json."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from test_metrics import by_pycocotools, coco_document, from_xywh, record

import ioulab
from ioulab.config.options.validation import ValOptions
from ioulab.datasets.records import Dataset
from ioulab.evaluation.matching import COCO_KEYS, Matching
from ioulab.evaluation.results_file import read_results
from ioulab.evaluation.results_ids import place_results
from ioulab.utils.boxes import to_cxcywh, to_xywh

NAMES = ("cat", "dog", "fox")
IMAGES = 12


def dataset_of(name="photo{}.jpg".format, ids=None, category_ids=(0, 1, 2)):
    random = np.random.default_rng(0)
    records = []
    for index in range(IMAGES):
        boxes = from_xywh(np.hstack((random.uniform(50, 450, (6, 2)), random.uniform(30, 90, (6, 2)))))
        records.append(dataclasses.replace(record(boxes, [0, 1, 2] * 2, name=name(index)), id=ids and ids[index]))
    return Dataset(Path("data"), NAMES, {"val": records}, category_ids)


def detections(dataset, image_id=lambda index: f"photo{index}", categories=(0, 1, 2), form=to_xywh):
    """A good box on each object, and a poor one with a low score."""
    random = np.random.default_rng(1)
    entries = []
    for index, image in enumerate(dataset.splits["val"]):
        for jitter, scores in ((3, (0.4, 1)), (25, (0, 0.5))):
            boxes = form(image.boxes + np.tile(random.normal(0, jitter, (6, 2)), 2))
            entries += [
                {"image_id": image_id(index), "category_id": categories[kind], "bbox": box, "score": score}
                for box, kind, score in zip(
                    boxes.tolist(), image.classes, random.uniform(*scores, 6).round(2).tolist(), strict=True
                )
            ]
    return entries


@pytest.fixture
def scored(tmp_path):
    def score(dataset, content, **options):
        path = tmp_path / "predictions.json"
        path.write_text(json.dumps(content))
        placed = place_results(read_results(path), dataset, "val", ValOptions(weights=(path,), **options))
        metrics = Matching(dataset.splits["val"], placed.image_detections, len(dataset.names)).coco_metrics()
        return [metrics[key] for key in COCO_KEYS]

    return score


@pytest.fixture(scope="module")
def right():
    dataset = dataset_of()
    stats = by_pycocotools(coco_document(dataset.splits["val"], 3), detections(dataset)).stats
    assert 0.4 < stats[0] < 0.9
    return pytest.approx(stats.tolist(), abs=0.003)  # equal scores are ordered by image id, and the ids differ


SHUFFLED = [3, 7, 0, 9, 1, 11, 4, 2, 10, 6, 8, 5]
IMAGE_IDS = {
    "stems": ({}, lambda index: f"photo{index}"),
    "names": ({}, lambda index: f"photo{index}.jpg"),
    "Windows paths": ({}, lambda index: rf"C:\data\photo{index}.jpg"),
    "stems with dots": ({"name": "a_jpg.rf.{}.jpg".format}, lambda index: f"a_jpg.rf.{index}"),
    "stems as numbers": ({"name": "{:06d}.jpg".format, "ids": range(100, 112)}, lambda index: index),
    "own ids": ({"ids": range(100, 112)}, lambda index: 100 + index),
    "own ids from pandas": ({"ids": range(100, 112)}, lambda index: 100.0 + index),
    "own ids that are also stems": ({"name": "{}.jpg".format, "ids": SHUFFLED}, SHUFFLED.__getitem__),
    "stems that are also own ids": ({"name": "{}.jpg".format, "ids": SHUFFLED}, lambda index: index),
    "equal names by folder": ({"name": "{}/a.jpg".format}, lambda index: f"val/{index}/a.jpg"),
    "equal names, as --save-json": ({"name": "{}/a.jpg".format}, lambda index: f"a-{index + 1}" if index else "a"),
}


@pytest.mark.parametrize("case", IMAGE_IDS)
def test_image_ids(scored, right, case):
    keywords, image_id = IMAGE_IDS[case]
    dataset = dataset_of(**keywords)
    assert scored(dataset, detections(dataset, image_id)) == right


@pytest.mark.parametrize("own_ids", [(0, 1, 2), (1, 2, 3), (1, 5, 9), (2, 0, 1)])
@pytest.mark.parametrize("written", ["own", (0, 1, 2), (1, 2, 3), ("Cat", "dog", "fox")])
def test_category_ids(scored, right, own_ids, written):
    dataset = dataset_of(category_ids=own_ids)
    assert scored(dataset, detections(dataset, categories=own_ids if written == "own" else written)) == right


def test_names_in_the_file_come_before_its_ids(scored, right):
    dataset = dataset_of()
    entries = detections(dataset, SHUFFLED.__getitem__, (2, 0, 1))
    document = {
        "images": [{"id": number, "file_name": f"photo{index}.jpg"} for index, number in enumerate(SHUFFLED)],
        "categories": [{"id": number, "name": name} for number, name in zip((2, 0, 1), NAMES, strict=True)],
        "annotations": entries,
    }
    assert scored(dataset, document) == right


@pytest.mark.parametrize(("first", "flag"), [(0, "from-0"), (1, "from-1")])
def test_the_labels_settle_ids_that_fit_two_numberings_or_else_the_user_does(scored, first, flag):
    dataset = dataset_of()
    entries = [entry for entry in detections(dataset, categories=range(first, 4)) if entry["category_id"] in (1, 2)]
    assert scored(dataset, entries) == scored(dataset, entries, category_ids=flag)
    assert scored(dataset, entries)[1] > 0.6
    with pytest.raises(ioulab.IoULabError, match="Say which with --category-ids dataset or from-1"):
        scored(dataset, entries[:2], image_ids="names")


MISREADINGS = {
    "corners": ({"form": lambda boxes: boxes}, r"look like \[x1, y1, x2, y2\]"),
    "centres": ({"form": to_cxcywh}, r"look like \[centre x"),
    "fractions": ({"form": lambda boxes: to_xywh(boxes) / 640}, "fractions of the image"),
    "resized": ({"form": lambda boxes: to_xywh(boxes) / 2}, "resized images"),
    "another copy's ids": ({"image_id": lambda index: f"photo{SHUFFLED[index]}"}, "another copy"),
    "two classes swapped": ({"categories": (0, 2, 1)}, "another order.*'(dog|fox)' lie on '(fox|dog)'"),
    "an unknown category": ({"categories": (0, 1, 7)}, "do not fit the dataset's 3 classes.*have no 7"),
    "counted images": ({"image_id": lambda index: index + 1}, "12 images that the val split lacks: '1'.*'photo0'"),
    "a part of the split": ({"image_id": lambda index: f"photo{index % 3}"}, "no detection in 9 of.*--image-ids"),
    "one more image": ({"image_id": lambda index: f"photo{index + 1}"}, "'photo12'.*--skip-bad"),
}


@pytest.mark.parametrize("case", MISREADINGS)
def test_what_would_give_a_wrong_map_is_refused(scored, case):
    keywords, cause = MISREADINGS[case]
    dataset = dataset_of()
    with pytest.raises(ioulab.IoULabError, match=cause):
        scored(dataset, detections(dataset, **keywords))


def test_a_name_that_two_images_share_is_refused(scored):
    dataset = dataset_of("{}/a.jpg".format)
    with pytest.raises(ioulab.IoULabError, match=r"'a' may be 0.a\.jpg or 1.a\.jpg"):
        scored(dataset, detections(dataset, lambda _: "a"))


def test_a_poor_file_can_be_scored_as_it_is_and_gaps_are_told(scored, right, caplog):
    dataset = dataset_of()
    assert scored(dataset, detections(dataset, categories=(0, 2, 1)), category_ids="from-0")[1] < 0.4
    assert "another order" in caplog.text
    entries = detections(dataset)
    assert scored(dataset, [*entries, entries[0] | {"image_id": "other"}], skip_bad=True) == right
    scored(dataset, [entry for entry in entries[12:] if entry["score"] > 0.25])
    assert "no detection in 1 of the split's 12 images" in caplog.text
    assert "no score below 0.2" in caplog.text


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"score": None}, 'detection 1 has no "score"'),
        ({"score": 87}, "from 0 to 1"),
        ({"bbox": [1, 2, 3]}, "four numbers"),
        ({"bbox": [9, 9, -3, 5]}, "negative size"),
        ({"bbox": [9, 9, float("nan"), 5]}, "not a number"),
    ],
)
def test_a_faulty_detection_is_named(scored, change, cause):
    dataset = dataset_of()
    with pytest.raises(ioulab.IoULabError, match=cause):
        scored(dataset, [detections(dataset)[0] | change])


def test_options_that_nothing_would_use_are_refused(refused):
    Path("p.json").write_text(json.dumps(detections(dataset_of())))
    refused(["val", "--weights", "p.json"], "give --data")
    refused(["val", "--weights", "p.json", "--conf", 0.5], "--conf-thres", "applies to a model")
    refused(["val", "--weights", "p.json", "--task", "speed"], "cannot be timed")
    refused(["val", "--weights", "best.pt", "--image-ids", "names"], "--weights names none")


def test_cocos_own_example_gives_cocos_figures(cli, shared, monkeypatch):
    monkeypatch.setattr("ioulab.evaluation.report.draw_all", lambda *_: None)
    folder = shared / "reference/coco-eval"
    truth = json.loads((folder / "instances_val2014_100.json").read_text())
    Path("data/annotations").mkdir(parents=True)
    Path("data/val2014").mkdir()
    Path("data/annotations/instances_val2014.json").write_text(json.dumps(truth))
    for image in truth["images"]:
        Image.new("L", (image["width"], image["height"])).save(Path("data/val2014", image["file_name"]))
    results = folder / "instances_val2014_fakebbox100_results.json"
    metrics = ioulab.val(results, data="data").metrics.coco
    expected = by_pycocotools(truth, json.loads(results.read_text())).stats
    assert [metrics[key] for key in COCO_KEYS] == pytest.approx(expected.tolist(), abs=1e-4)
    assert metrics["AP"] == pytest.approx(0.505, abs=0.0005)


def test_a_models_saved_file_scores_as_the_model_beside_it(cli, demo_weights, tiny_data, monkeypatch):
    monkeypatch.setattr("ioulab.evaluation.report.draw_all", lambda *_: None)
    saved = ioulab.val(demo_weights, data=tiny_data, save_json=True).folder / "predictions.json"
    model, file = ioulab.val([demo_weights, saved], data=tiny_data)
    assert file.metrics.coco == pytest.approx(model.metrics.coco)
    assert (file.folder.name, file.loss) == ("exp-predictions", None)
    both = json.loads((file.folder.parent / "metrics.json").read_text())["models"]
    assert both[1]["AP_diff_images"] == pytest.approx([0, 0], abs=1e-6)
