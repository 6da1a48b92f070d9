"""ioulab check --weights lists the labels that a model says are wrong, and where they are written."""

import dataclasses
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import snapshot, table
from dataset_cases import write
from label_cases import READ

from ioulab.audit import overlaps
from ioulab.audit.opinion import averaged
from ioulab.audit.suspects import audit_labels
from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.records import Record, fingerprint
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.shapes import NAMES, draw_dataset
from ioulab.utils.boxes import Detections, areas, pairwise_iou

RESULTS = Path("runs/check/exp")


def record_of(boxes, classes, ignored=(), crowds=()):
    boxes = np.array(boxes, float).reshape(-1, 4)
    rows = np.arange(len(boxes))
    flags = (np.isin(rows, (*ignored, *crowds)), np.isin(rows, crowds))
    return Record(Path("a.jpg"), (1000, 1000), boxes, np.array(classes, int), *flags, areas(boxes))


def grid(rng):
    """Twenty-five objects of three classes that lie apart, and a good model's detections of them."""
    corners = np.array([(x, y) for x in range(50, 1000, 200) for y in range(50, 1000, 200)], float)
    boxes = np.hstack((corners, corners + rng.uniform(40, 70, (25, 2))))
    classes = rng.permutation(25) % 3
    scores = np.sort(rng.uniform(0.6, 0.9, 25))[::-1]
    return boxes, classes, Detections(boxes + rng.uniform(-2, 2, (25, 4)), scores, classes.copy())


@pytest.mark.parametrize("seed", range(10))
def test_each_kind_of_error_is_named_and_right_labels_are_not(seed):
    rng = np.random.default_rng(seed)
    boxes, classes, found = grid(rng)
    assert audit_labels([record_of(boxes, classes)], [found]).suspects == []

    relabelled, loosened, replaced = rng.choice(25, 3, replace=False)
    deleted_box = boxes[replaced].copy()
    classes[relabelled] = (classes[relabelled] + 1) % 3
    boxes[loosened] += (-15, -15, 25, 25)
    boxes[replaced] += 90
    suspects = audit_labels([record_of(boxes, classes)], [found]).suspects
    assert {(each.kind, each.label) for each in suspects} == {
        ("wrong class", relabelled),
        ("loose box", loosened),
        ("nothing there", replaced),
        ("missing", None),
    }
    (missing,) = (each for each in suspects if each.kind == "missing")
    assert missing.found.box == pytest.approx(deleted_box, abs=2)
    assert [each.score for each in suspects] == sorted((each.score for each in suspects), reverse=True)


def test_crowds_and_difficult_objects_excuse_the_model_and_are_never_suspects():
    record = record_of([(0, 0, 500, 500), (600, 600, 650, 650), (800, 800, 850, 850)], [0, 0, 0], (1, 2), crowds=(0,))
    boxes = np.array([(10, 10, 60, 60), (600, 600, 650, 650), (100, 100, 150, 150)], float)
    found = Detections(boxes, np.array([0.9, 0.9, 0.9]), np.array([0, 1, 1]))
    (suspect,) = audit_labels([record], [found]).suspects  # a crowd of one class excuses no other
    assert (suspect.kind, suspect.found.box.tolist()) == ("missing", [100, 100, 150, 150])


def test_a_class_that_the_model_never_sees_is_not_called_empty():
    boxes, classes, found = grid(np.random.default_rng(0))
    assert audit_labels([record_of(boxes, classes)], [found[found.classes != 2]]).suspects == []


def test_a_label_that_the_model_has_half_learnt_by_heart_is_still_listed():
    boxes, classes, found = grid(np.random.default_rng(0))
    found.scores[-1] = 0.3
    (suspect,) = audit_labels([record_of(boxes, classes)], [found]).suspects
    assert (suspect.kind, suspect.label, suspect.found.confidence) == ("nothing there", 24, 0.3)


def test_one_common_kind_does_not_hide_another():
    boxes, classes, found = grid(np.random.default_rng(0))
    unlabelled = [record_of([], [])] * 8
    classes[-1] = (classes[-1] + 1) % 3  # the least confident object
    suspects = audit_labels([*unlabelled, record_of(boxes, classes)], [found] * 9).suspects
    assert len(suspects) == 8 * 25 + 1
    assert "wrong class" in [each.kind for each in suspects[:5]]


def test_views_are_averaged():
    box = np.array([[0.0, 0, 100, 100]])
    steady = [Detections(box + shift, np.array([0.8]), np.array([0])) for shift in (0, 4)]
    lucky = Detections(box + 500, np.array([0.9]), np.array([0]))
    found = averaged((Detections.join([lucky, steady[0]]), steady[1]))
    assert found.scores == pytest.approx([0.8, 0.45])
    assert found.boxes == pytest.approx(np.vstack((box + 2, box + 500)))
    assert len(averaged((lucky[:0], lucky[:0]))) == 0


def test_overlaps_are_the_same_in_parts(monkeypatch):
    corners = np.random.default_rng(0).uniform(0, 100, (2, 40, 2))
    first, second = np.concatenate((corners, corners + 30), axis=2)
    monkeypatch.setattr(overlaps, "CELLS_AT_ONCE", 130)
    rows, columns, ious = overlaps.overlaps(first, second, 0.2)
    expected = pairwise_iou(first, second)
    assert np.array_equal(np.column_stack((rows, columns)), np.argwhere(expected > 0.2))
    assert np.array_equal(ious, expected[rows, columns])


@pytest.mark.parametrize("case", READ)
def test_every_format_says_where_each_label_is(case, cli):
    READ[case][0]()
    usual = load_all_splits(Path(), ScanReport())
    located = load_all_splits(Path(), ScanReport(keeps_sources=True))
    assert fingerprint(located) == fingerprint(usual)
    assert {record.source for records in usual.splits.values() for record in records} == {None}
    for record in (record for records in located.splits.values() for record in records):
        file, locations = record.source
        assert len(locations) == len(record.boxes)
        assert all(re.fullmatch(re.escape(str(file)) + r", \w+ \d.*", location) for location in locations)


def test_an_ignored_region_does_not_shift_the_lines(cli, val_images):
    write(
        Path("annotations/a.txt"),
        "0,0,50,50,0,0,0,0\n\n60,60,20,20,1,4,0,0\n60,60,20,20,1,4,0,0\n90,90,20,20,1,1,0,0\n",
    )
    Path("images").mkdir()
    shutil.copy(val_images / "val0000.jpg", "images/a.jpg")
    (record,) = load_all_splits(Path(), ScanReport(keeps_sources=True)).splits["train"]
    lines = [location.rpartition(" ")[2] for location in record.source.locations]
    assert dict(zip(record.boxes[:, 0].tolist(), lines, strict=True)) == {0: "1", 60: "3", 90: "5"}


@pytest.fixture
def spoilt(cli):
    """A dataset with one error of each kind. Its classes are in another order than the demo model's."""
    data = draw_dataset(Path("data").absolute(), {"train": 12, "val": 4})
    names = NAMES[::-1]
    data.write_text(yaml.safe_dump({"train": "images/train", "val": "images/val", "names": list(names)}))
    rows = {}
    for label in data.parent.glob("labels/*/*.txt"):
        rows[label] = np.loadtxt(label)
        rows[label][:, 0] = 2 - rows[label][:, 0]
    missing, relabelled, loose, invented = (
        data.parent / f"labels/{name}.txt"
        for name in ("train/train0000", "train/train0001", "val/val0000", "val/val0001")
    )
    rows[missing] = rows[missing][:-1]
    rows[relabelled][-1, 0] = (rows[relabelled][-1, 0] + 1) % 3
    rows[loose][-1, 3:] *= 1.5
    rows[invented] = np.vstack((rows[invented], (0, 0.08, 0.1, 0.14, 0.18)))
    for label, values in rows.items():
        lines = [" ".join(f"{value:g}" for value in row) for row in values]
        # A comment, a duplicate and a box with no area come before the last label, and are dropped.
        label.write_text("\n".join(["# by hand", lines[0], "0 0.5 0.5 0 0", "", *lines]))
    last_line = {label: str(len(values) + 4) for label, values in rows.items()}
    errors = {"wrong class": relabelled, "loose box": loose, "nothing there": invented}
    return data, {("missing", str(missing), "")} | {(kind, str(file), last_line[file]) for kind, file in errors.items()}


def test_planted_errors_are_found_by_file_and_line(cli, spoilt, demo_weights):
    data, planted = spoilt
    before = snapshot(data.parent)
    outcome = cli("check", data, "--weights", demo_weights)
    assert outcome.code == 0, outcome
    assert snapshot(data.parent) == before
    rows = table(RESULTS / "suspects.csv")
    assert planted <= {(row["kind"], row["label_file"], row["line"]) for row in rows[:6]}
    for row in filter(lambda row: row["line"], rows):
        class_id, x, _, width, _ = map(
            float, Path(row["label_file"]).read_text().split("\n")[int(row["line"]) - 1].split()
        )
        assert row["label_class"] == NAMES[::-1][int(class_id)]
        assert float(row["label_x1"]) == pytest.approx(max(320 * (x - width / 2), 0), abs=0.1)
    page = (RESULTS / "suspects.html").read_text(encoding="utf-8")
    assert page.count("data:image/jpeg") == len(rows)

    (RESULTS / "suspects.csv").write_text("my notes")
    outcome = cli("check", data, "--weights", demo_weights, "--exist-ok")
    assert (outcome.code, (RESULTS / "suspects.csv").read_text()) == (1, "my notes")


def test_coco_with_a_fault_and_a_class_that_the_model_lacks(cli, spoilt, demo_weights):
    cli("convert", spoilt[0], "--to", "coco", "--out", "coco")
    shutil.rmtree("coco/images/val")
    Path("coco/annotations/instances_val.json").unlink()
    file = Path("coco/annotations/instances_train.json")
    document = json.loads(file.read_text())
    odd_name = "=<b>star"
    document["categories"].append({"id": 9, "name": odd_name})
    document["annotations"][0]["category_id"] = 9
    document["annotations"][-1]["bbox"] = "none"
    for annotation in document["annotations"]:
        annotation["id"] += 500
    file.write_text(json.dumps(document))

    outcome = cli("check", "coco", "--weights", demo_weights, "--tile", 256, "--img", 128)
    assert outcome.code == 1
    assert "1 fault" in outcome.err
    assert f"not audited: {odd_name}" in outcome.err
    rows = table(RESULTS / "suspects.csv")
    assert not any(odd_name in row["label_class"] for row in rows)
    row = next(row for row in rows if row["kind"] == "wrong class")
    number, annotation_id = map(int, re.fullmatch(r"annotation (\d+) \(id (\d+)\)", row["entry"]).groups())
    annotation = document["annotations"][number - 1]
    assert (Path(row["image"]).name, Path(row["label_file"])) == ("train0001.jpg", file.absolute())
    assert (annotation["id"], annotation["bbox"][0]) == (annotation_id, pytest.approx(float(row["label_x1"]), abs=0.1))


def test_names_stay_text(tmp_path, val_images):
    from ioulab.audit.page import suspects_page
    from ioulab.audit.rows import Row, suspects_csv
    from ioulab.audit.suspects import Suspect

    record = dataclasses.replace(record_of([(0, 0, 9, 9)], [0]), path=val_images / "val0000.jpg", size=(320, 240))
    row = Row(Suspect("nothing there", 0.9, 0, 0, None), record, "val", Path("<i>.txt"), "line 1", "=<b>", "")
    assert ",'=<b>," in suspects_csv([row])
    page = suspects_page([row], tmp_path, Path("<u>.pt"), "", None)
    assert all(html.escape(text) in page for text in ("=<b>", "<i>.txt", "<u>.pt"))


def test_what_cannot_be_audited_is_refused(refused, own_data, demo_weights):
    refused(["check", own_data, "--tile", 128], "--tile", "Add --weights")
    refused(["check", own_data, "--single-cls"], "--single-cls", "Add --weights")
    refused(["check", own_data, "--weights", "none.pt"], "not found")
    own_data.write_text(own_data.read_text().replace("ellipse", "cat").replace("angle", "dog"))
    refused(["check", own_data, "--weights", demo_weights], "knows none of the dataset's classes")
