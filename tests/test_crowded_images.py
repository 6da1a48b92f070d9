"""The limits on detections follow the data, so that a perfect detector scores 1 however crowded the images are."""

import contextlib
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
from conftest import table
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from test_metrics import coco_document, found, from_xywh, record

from ioulab.config.options.inference import DetectorOptions
from ioulab.config.options.validation import ValOptions
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.yolo import yolo_text
from ioulab.evaluation.limits import detection_limit, fitted_to_split, limit_notice
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.predictions import match_split
from ioulab.evaluation.report import coco_predictions
from ioulab.evaluation.resampling import resampled_ap
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Candidates, areas, clip

PITCH = 8  # pixels from one object to the next


def lattice(count, class_count=1):
    """Returns the side of a square image, and the boxes and classes of that many objects in rows."""
    columns = 4 * math.ceil(math.sqrt(count) / 4)
    corners = np.column_stack(np.divmod(np.arange(count), columns)[::-1]) * PITCH
    return columns * PITCH, np.hstack((corners + 1.0, corners + 7.0)), np.arange(count) % class_count


def write_dataset(folder, count, class_count=1):
    """Has one image. Each object is a square whose red value is 1 + its class."""
    side, boxes, classes = lattice(count, class_count)
    pixels = np.zeros((side, side, 3), np.uint8)
    for (left, top, right, bottom), class_id in zip(boxes.astype(int), classes, strict=True):
        pixels[top:bottom, left:right, 0] = 1 + class_id
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    write_image(folder / "images/0.png", pixels)
    (folder / "labels/0.txt").write_text(yolo_text(boxes, classes, (side, side)))
    splits = dict.fromkeys(("train", "val"), "images")
    (folder / "data.yaml").write_text(json.dumps(splits | {"names": list("abcdefghij"[:class_count])}))
    return folder / "data.yaml"


class SquareFinder(Backend):
    """Finds every square. As a network does, it gives several candidates for each, whose scores are alike."""

    stride = 32
    threads = 1

    def __init__(self, class_count=1, copies=1):
        self.class_count = class_count
        self.copies = copies

    def share_cores(self, parallel_batches):
        pass

    def without_nms(self):
        raise NotImplementedError

    def forward(self, pixels):
        return pixels[..., 0]

    def candidates(self, raw, input_size, _confidence):
        return [self._squares(red, input_size) for red in raw]

    def _squares(self, red, input_size):
        padded = np.pad(red, ((1, 0), (1, 0)))
        rows, columns = np.nonzero((red > 0) & (padded[:-1, 1:] == 0) & (padded[1:, :-1] == 0))
        boxes = clip(np.column_stack((columns, rows, columns + 6, rows + 6)).astype(float), input_size)
        scores = np.eye(self.class_count)[red[rows, columns] - 1] * np.linspace(0.9, 0.5, len(boxes))[:, None]
        return Candidates(boxes.repeat(self.copies, axis=0), scores.repeat(self.copies, axis=0))


def score_squares(folder, count, class_count=1, tile=0, copies=1):
    dataset = load_dataset(write_dataset(folder, count, class_count), ("val",))
    geometry = InputGeometry.square(tile or lattice(count)[0], tile)
    predictor = Predictor(SquareFinder(class_count, copies), geometry, ValOptions().nms_config())
    return match_split(predictor, dataset, "val", {number: number for number in range(class_count)}, None, 0)


@pytest.mark.parametrize(
    ("count", "class_count", "tile", "copies"),
    [
        (101, 1, 0, 1),
        (256, 1, 0, 1),
        (300, 1, 0, 1),
        (900, 10, 0, 1),
        (400, 1, 0, 90),  # 36,000 candidates
        (1024, 1, 160, 1),  # 400 objects in each of four tiles
        pytest.param(3000, 1, 0, 1, marks=pytest.mark.slow),
    ],
)
def test_a_perfect_detector_scores_1(tmp_path, count, class_count, tile, copies):
    matching = score_squares(tmp_path, count, class_count, tile, copies)
    metrics = measure(matching, "abcdefghij"[:class_count])
    assert (metrics.coco["AP"], metrics.coco["AR100"], metrics.overall.R) == pytest.approx((1, 1, 1))
    assert f"{count:,} objects, up to {3 * count:,} detections" in limit_notice(matching.records)
    assert matching.detection_limit == 3 * count


def test_up_to_100_objects_the_limits_are_cocos():
    _, boxes, classes = lattice(150)
    records = [record(boxes, classes, ignored=np.arange(150) >= 100)]  # crowds are not objects
    predictor = Predictor(SquareFinder(), InputGeometry.square(640), ValOptions().nms_config())
    assert fitted_to_split(predictor, records).nms_config == predictor.nms_config
    assert (predictor.nms_config.max_detections, predictor.nms_config.max_candidates) == (300, 30_000)
    assert detection_limit(records, predictor) == 100
    assert limit_notice(records) is None

    tiled = Predictor(SquareFinder(), InputGeometry.square(384, 384), ValOptions().nms_config())
    assert limit_notice(records, detection_limit(records, tiled)).startswith("With tiles, up to 400 detections")


def test_a_tiles_limit_follows_the_objects_in_a_tile():
    _, boxes, classes = lattice(6400)
    predictor = Predictor(SquareFinder(), InputGeometry.square(128, 128), ValOptions().nms_config())
    assert 3 * 16**2 <= fitted_to_split(predictor, [record(boxes, classes)]).nms_config.max_detections <= 3 * 17**2


def noisy_case(seed):
    """Crowds, tied scores, an image with no objects, one with no detections, and one with more than the limit."""
    random = np.random.default_rng(seed)
    records, detections = [], []
    for number, count, guesses in zip(random.permutation(5), (120, 0, 30, 60, 9), (500, 20, 0, 90, 40), strict=True):
        xywh = np.hstack((random.uniform(0, 500, (count + 1, 2)), random.uniform(10, 120, (count + 1, 2))))
        classes = (random.random(count + 1) < 0.1).astype(int)
        is_crowd = np.arange(count) < 2
        records.append(record(from_xywh(xywh[:count]), classes[:count], is_crowd, name=f"{number}.jpg"))
        copies = random.integers(count + 1, size=guesses)
        boxes = from_xywh(xywh[copies] + random.uniform(-4, 4, (guesses, 4)))
        detections.append(found(boxes, random.integers(1, 20, guesses) / 20, classes[copies]))
    return records, detections


@pytest.mark.parametrize("pairs_at_once", [10**9, 300])
def test_equals_pycocotools_with_the_same_limit(monkeypatch, pairs_at_once):
    monkeypatch.setattr("ioulab.evaluation.matching.PAIRS_AT_ONCE", pairs_at_once)
    records, detections = noisy_case(0)
    matching = Matching(records, detections, 2)
    assert np.count_nonzero(detections[0].classes == 0) > matching.detection_limit == 3 * 118
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {"info": {}} | coco_document(records, 2)
        truth.createIndex()
        oracle = COCOeval(truth, truth.loadRes(coco_predictions(matching, range(2))), "bbox")
        oracle.params.maxDets = [1, 10, matching.detection_limit]
        oracle.evaluate()
        oracle.accumulate()
        oracle.summarize()
    # The first figure of pycocotools' summary is fixed to 100 detections.
    expected = [oracle.eval["precision"][..., 0, -1].mean(), *oracle.stats[1:]]
    assert list(matching.coco_metrics().values()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(2))
def test_matching_in_groups_of_images_gives_the_same_scores(monkeypatch, seed):
    def results():
        matching = Matching(*noisy_case(seed), 2)
        rankings = resampled_ap(list(matching.rankings())).tolist()
        return measure(matching, "ab").to_dict(), rankings, matching.error_costs()

    *whole, whole_costs = results()
    monkeypatch.setattr("ioulab.evaluation.matching.PAIRS_AT_ONCE", 5000)
    *grouped, grouped_costs = results()
    assert grouped == whole
    assert grouped_costs != whole_costs
    assert grouped_costs == pytest.approx(whole_costs, abs=0.05)


def test_detection_has_no_limit_by_default(tmp_path):
    side, *_ = lattice(1600)
    pixels = read_image(write_dataset(tmp_path, 1600).with_name("images") / "0.png")
    predictor = Predictor(SquareFinder(copies=20), InputGeometry.square(side), DetectorOptions().nms_config(None))
    ((_, detections),) = predictor.predict([(None, predictor.prepare(pixels, (side, side)))])
    assert areas(detections.boxes).tolist() == [36] * 1600


@pytest.fixture
def dense(shared):
    """The flags for four images of 256 objects, and for an ONNX file that gives just those."""
    folder = shared / "cases/other/dense_objects"
    return ["--weights", folder / "perfect.onnx", "--data", folder / "data/data.yaml"]


def test_val_says_once_that_the_limit_is_raised(cli, dense):
    outcome = cli("val", *dense[:2], *dense[1:])  # two models
    saved = json.loads(Path("runs/val/exp/metrics.json").read_text())
    assert (saved["AP"], saved["detection_limit"]) == (1, 768)
    assert outcome.out.count("up to 768 detections") == 1
    assert "--max-det" not in outcome.err


def test_a_given_max_det_is_obeyed_with_a_warning_if_it_caps_recall(cli, dense):
    assert "--max-det 128 caps recall" in cli("val", *dense, "--max-det", 128).err
    assert json.loads(Path("runs/val/exp/metrics.json").read_text())["AR100"] == 0.5
    capped = cli("detect", *dense, "--nosave", "--max-det", 128)
    assert (capped.out.count(": 128 "), capped.err.count("--max-det 128")) == (4, 1)
    roomy = cli("detect", *dense, "--nosave", "--max-det", 500)
    assert (roomy.out.count(": 256 "), roomy.err.count("--max-det")) == (4, 0)


@pytest.mark.slow
def test_training_validates_with_the_raised_limits(cli, monkeypatch):
    pytest.importorskip("torch")
    data = write_dataset(Path("squares"), 400)
    side, boxes, _ = lattice(400)
    perfect = Candidates(boxes, np.full((400, 1), 0.9))
    monkeypatch.setattr("ioulab.inference.backends.torch_backend.TorchBackend.candidates", lambda *_: [perfect])
    outcome = cli("train", "--data", data, "--img", side, "--epochs", 1, "--batch", 2, "--noplots", "--device", "cpu")
    assert outcome.out.count("up to 1,200 detections") == 1
    assert float(table("runs/train/exp/results.csv")[0]["metrics/mAP_0.5:0.95"]) == 1
