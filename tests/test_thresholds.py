"""A threshold for each class: val finds them, and detect, load and export take them."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import table
from test_metrics import by_pycocotools, coco_document, found, record

import ioulab
from ioulab.config.operating_point import OperatingPoint
from ioulab.config.options.inference import DetectorOptions
from ioulab.datasets.loading import load_dataset
from ioulab.evaluation import report
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.operating_point import ClassCurve, SplitDetector, Tally, Target, Trial
from ioulab.inference.thresholds import read_thresholds, thresholds_text
from ioulab.utils.boxes import Candidates
from ioulab.utils.nms import NmsConfig, select

SHAPES = ("ellipse", "rectangle", "triangle")
FILE = Path("runs/val/exp/thresholds.yaml")


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(report, "draw_all", lambda *_: None)


def detected_by_pycocotools(records, as_one_class):
    """Each class's precision and recall at IoU 0.5, from the table that detect wrote."""
    truth = coco_document(records, len(SHAPES))
    entries = []
    for row in table("runs/detect/exp/predictions.csv"):
        x1, y1, x2, y2, score = (float(row[key]) for key in ("x1", "y1", "x2", "y2", "Confidence"))
        ids = {"image_id": Path(row["Image Name"]).stem, "category_id": SHAPES.index(row["Prediction"])}
        entries.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score})
    for entry in [*entries, *truth["annotations"]] if as_one_class else []:
        entry["category_id"] = 0
    images = [image for image in by_pycocotools(truth, entries).evalImgs if image and image["aRng"] == [0, 1e10]]
    figures = []
    for category in sorted({image["category_id"] for image in images}):
        own = [image for image in images if image["category_id"] == category]
        is_right = np.concatenate([image["dtMatches"][0] > 0 for image in own])
        figures.append((is_right.mean(), is_right.sum() / sum(len(image["gtIds"]) for image in own)))
    return figures


@pytest.mark.parametrize(
    "flags",
    [
        "--target-precision 0.9 --img 96",
        "--target-recall 0.7 --img 96 --augment --nms soft",
        "--target-precision 0.9 --tile 224 --img 96 --iou 0.6",
        "--target-recall 0.7 --img 96 --single-cls --max-det 6",
    ],
)
def test_detect_with_the_file_alone_gives_what_val_printed(cli, demo_weights, tiny_data, flags):
    out = cli("val", "--weights", demo_weights, "--data", tiny_data, "--task", "train", *flags.split()).out
    printed = re.findall(r"(?m)^(?!all)\w+ +\d+ +\d+ +(\S+) +(\S+) +\S+$", out.partition("Thresholds for")[2])
    images = tiny_data.parent / "images/train"
    assert (
        cli("detect", "--weights", demo_weights, "--conf", FILE, "--source", images, "--save-csv", "--nosave").code == 0
    )
    figures = detected_by_pycocotools(load_dataset(tiny_data, ("train",)).splits["train"], "single" in flags)
    assert [(f"{precision:.3f}", f"{recall:.3f}") for precision, recall in figures] == printed
    reached = [pair["recall" in flags] >= float(flags.split()[1]) for pair in figures]
    assert any(reached)
    assert all(reached) == ("short of the target" not in FILE.read_text())


def test_classes_that_fall_short_are_named_and_an_edited_file_is_kept(cli, refused, demo_weights, own_data):
    with (own_data.parent / "labels/val/val0000.txt").open("a") as label:
        label.write("1 0.01 0.01 0.01 0.01\n")  # nothing is there
    command = ["val", "--weights", demo_weights, "--data", own_data, "--exist-ok"]
    outcome = cli(*command, "--target-recall", 1)
    assert re.search(r"cannot reach recall 1\..*rectangle \(0\.\d+\)", outcome.err)
    first = json.loads(FILE.with_name("metrics.json").read_text())
    assert cli(*command, "--conf", FILE).code == 0
    again = json.loads(FILE.with_name("metrics.json").read_text())
    assert (again["at_thresholds"], again["AP"]) == (first["at_thresholds"], first["AP"])
    FILE.write_text(FILE.read_text() + "max_det: 5\n")
    refused([*command, "--target-recall", 1], "thresholds.yaml", "changed")
    refused([*command, "--target-recall", 1, "--target-precision", 1], "only one")
    refused([*command, "--target-recall", 90], "at most 1")


def test_a_class_that_falls_short_when_tried_out_aims_higher(monkeypatch):
    """Joining tiles can give other boxes at a threshold than the search saw."""
    scores = np.array([0.9, 0.7, 0.5, 0.3])
    curve = ClassCurve(scores, scores - 0.2, aimed=np.array([1, 0.97, 0.92, 0.8]), other=np.arange(4))
    actual = {0.4: Tally(88, 12, 100), 0.6: Tally(46, 4, 100)}
    monkeypatch.setattr(SplitDetector, "_curves", lambda *_: {0: curve})
    monkeypatch.setattr(SplitDetector, "try_out", lambda _, point: Trial(point, [actual[point.confidences[0]]]))
    model = SimpleNamespace(meta=SimpleNamespace(names=("a",)))
    trial = SplitDetector(model, None, "val", {0: 0}, DetectorOptions(), 0).search(Target("precision", 0.9))
    assert (trial.point.confidences, trial.total.precision) == ((0.6,), 0.92)


@pytest.mark.parametrize("metric", ["precision", "recall"])
@pytest.mark.parametrize("seed", range(5))
def test_no_other_threshold_does_better(seed, metric):
    random = np.random.default_rng(seed)
    scores = np.float32(random.integers(1, 30, 40) / 30 - random.integers(2, size=40) * 6e-8)  # ties, and neighbours
    is_right = random.random(40) < scores
    box, elsewhere = [0, 0, 9, 9], [50, 50, 59, 59]
    records = [record([box], [0], name=f"{index}.jpg") for index in range(40)]
    boxes = [found([box if right else elsewhere], [score], [0]) for score, right in zip(scores, is_right, strict=True)]
    aim = random.uniform(0.3, 1)
    curve = ClassCurve.of(Matching(records, boxes, 1), 0, Target(metric, aim), floor=0.001)

    def rank(threshold):
        kept = is_right[scores > np.float32(threshold)]
        aimed, other = (kept.mean(), kept.sum() / 40)[:: 1 if metric == "precision" else -1]
        return min(aimed, aim), other, aimed

    assert rank(curve.threshold(curve.cut_for(aim))) == max(map(rank, [0, *scores[scores < scores.max()]]))


def test_a_recall_target_keeps_the_right_detections_that_cost_no_precision():
    box, elsewhere = [0, 0, 9, 9], [50, 50, 59, 59]
    records = [record([box], [0], name=f"{index}.jpg") for index in range(4)]
    boxes = [found([place], [score], [0]) for place, score in [(box, 0.9), (box, 0.8), (box, 0.7), (elsewhere, 0.3)]]
    curve = ClassCurve.of(Matching(records, boxes, 1), 0, Target("recall", 0.5), floor=0.001)
    assert curve.threshold(curve.cut_for(0.5)) == 0.5  # 0.75 has the same precision, and finds one object fewer


@pytest.mark.parametrize("method", ["standard", "diou", "soft", "none"])
@pytest.mark.parametrize("agnostic", [False, True])
def test_a_class_gets_the_boxes_that_its_threshold_would_give_for_all(method, agnostic):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 100, (200, 2))
    candidates = Candidates(np.hstack((corners, corners + 30)), np.float32(random.random((200, 3)) ** 3))
    config = NmsConfig(0.25, 0.45, None, agnostic=agnostic, method=method)
    thresholds = (0.2, 0.8, 0.5)
    together = select(candidates, config.with_confidences(thresholds))
    for class_id, threshold in enumerate(thresholds):
        alone = select(candidates, config.with_confidences(threshold))
        assert class_id in alone.classes
        assert together.boxes[together.classes == class_id].tolist() == alone.boxes[alone.classes == class_id].tolist()
    limited = select(candidates, NmsConfig(0, 0.45, 9, agnostic=agnostic, method=method).with_confidences(thresholds))
    assert limited.scores.tolist() == together.scores[:9].tolist()


def test_each_row_of_the_table_is_at_its_own_threshold(caplog):
    box, elsewhere = [0, 0, 9, 9], [50, 50, 59, 59]
    detections = found([box, box, elsewhere], [0.9, 0.2, 0.6], [0, 1, 0])
    metrics = measure(Matching([record([box, box], [0, 1])], [detections], 2), ["a", "b"])
    with caplog.at_level("INFO", "ioulab"):
        report.log_table(metrics)
    row = next(line.split() for line in caplog.text.splitlines() if line.startswith("a "))
    assert (row[3], row[4], row[8]) == ("1.000", "1.000", "0.750")
    assert (metrics.classes[0].P, metrics.overall.P) == (0.5, 0.75)  # these stay at the threshold of all classes


def read(tmp_path, text, names=SHAPES):
    (tmp_path / "t.yaml").write_text(text, encoding="utf-8")
    return read_thresholds(tmp_path / "t.yaml", names)


def test_a_flag_that_the_thresholds_are_not_for_gives_a_warning(cli, demo_weights, val_images):
    Path("t.yaml").write_text("conf: {0: 0.5}\nother_classes: 0.4\nimgsz: 96\nagnostic_nms: true")
    image = val_images / "val0000.jpg"
    command = ["detect", "--weights", demo_weights, "--conf", "t.yaml", "--source", image, "--nosave"]
    assert not cli(*command, "--img", 96, 96, "--iou", 0.45, "--max-det", 1000).err
    outcome = cli(*command, "--img", 64, "--iou", 0.6)
    assert "those of t.yaml, with agnostic_nms: true\n" in outcome.out
    assert re.findall(r"not for this (\S+),", outcome.err) == ["--imgsz", "--iou-thres"]


def test_vals_second_table_names_the_options_that_the_file_brings(cli, demo_weights, tiny_data, monkeypatch):
    monkeypatch.setattr("ioulab.evaluation.report.draw_all", lambda *_: None)
    Path("t.yaml").write_text("conf: {0: 0.5}\nother_classes: 0.4\nimgsz: 96")
    command = ["val", "--weights", demo_weights, "--data", tiny_data, "--conf", "t.yaml"]
    assert "With the thresholds of t.yaml and their options (imgsz: [96]):" in cli(*command).out
    assert "With the thresholds of t.yaml:" in cli(*command, "--img", 64).out


def test_any_class_name_survives_the_file(tmp_path):
    names = ("no", "1", "0", "a: b # c", "猫", "null", " x", "two\nlines", "conf", "long " * 40, "'")
    point = OperatingPoint(
        tuple(np.linspace(1e-5, 1, len(names)).tolist()), {"imgsz": [96], "tile": 0, "augment": True}
    )
    assert read(tmp_path, thresholds_text(point, names, "a\nb", dict.fromkeys(range(11), "note")), names) == point


def test_a_file_written_by_hand(tmp_path):
    point = read(tmp_path, "\ufeffconf:\r\n    Triangle: .5\r\n    0: '1e-1'\r\nother_classes: 0.3\r\nimgsz: 96\r\n")
    assert point == OperatingPoint((0.1, 0.3, 0.5), {"imgsz": [96]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no thresholds"),
        ("ellipse: 0.5", "Write 'conf:'"),
        ("conf: {ellipse: 0.5}", "no threshold for rectangle, triangle.*other_classes"),
        ("conf: {elipse: 0.5}", "no class 'elipse'. Did you mean 'ellipse'"),
        ("conf: {ellipse: 0.5, 0: 0.4}", "given twice"),
        ("conf:\n  ellipse: 0,5", "ellipse: expected a number such as 0.5, not '0,5'"),
        ("conf:\n  ellipse: 50", "ellipse: must be at least 0 and at most 1"),
        ("conf:\n  ellipse: 0.5\ntriangle: 0.5", "line 3: triangle: unknown key.*indented"),
        ("conf: {ellipse: 0.5}\ntile: 3", "line 2: tile: must be at least 64"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ioulab.IoULabError, match=cause):
        read(tmp_path, text)


@pytest.mark.slow
def test_every_export_remembers_its_thresholds(cli, refused, val_images):
    from test_export import FORMATS, QUICK
    from tiny_networks import random_checkpoint, tiny_yaml

    image = val_images / "val0000.jpg"
    weights = random_checkpoint(tiny_yaml(), SHAPES)
    everything = ioulab.load(weights, conf=0, imgsz=96, iou=0.3)(image)
    scores = everything.scores[everything.classes == everything.classes[0]]
    threshold = float(scores[3:5].mean())
    Path("t.yaml").write_text(
        f"conf: {{{everything.names[0]}: {threshold}}}\nother_classes: 1\nimgsz: 96\niou_thres: 0.3"
    )
    expected = ioulab.load(weights, conf="t.yaml")
    assert expected(image).scores.tolist() == scores[:4].tolist()

    for export in ioulab.export(weights, include=FORMATS, conf="t.yaml", dynamic=True, opset=QUICK[1]):
        detector = ioulab.load(export, threads=2)
        assert (detector.thresholds, detector.predictor.backend.threads) == (expected.thresholds, 2)
        assert detector(image).boxes == pytest.approx(expected(image).boxes, abs=0.05)
        assert len(ioulab.load(export, conf=0)(image)) > 4
        assert json.loads(detector.model.meta.metadata()["ioulab"])["format"] == 2  # earlier releases refuse it

    Path("t.yaml").write_text("conf: {0: 0.5}\nother_classes: 1\naugment: true")
    refused(["export", "--weights", weights, "--conf", "t.yaml"], "--dynamic")
    refused(["export", "--weights", weights, "--conf", "t.yaml", "--dynamic", "--nms", "none"], "another head")
    refused(["detect", "--weights", weights, "--conf", "t.yaml", "--nms", "none"], "come with", "augment: true")
    refused(["detect", "--weights", weights, "--conf", "absent.yaml"], "not found")
    Path("t.yaml").write_text("conf: {0: 0.5}\nother_classes: 1\nimgsz: 96")
    resized = cli("export", "--weights", weights, "--conf", "t.yaml", "--img", 64, *QUICK)
    assert "not for this --imgsz" in resized.err
    (plain,) = ioulab.export(weights, opset=QUICK[1])
    assert json.loads(ioulab.load(plain).model.meta.metadata()["ioulab"])["format"] == 1
