"""What labelling tools save by default is read rightly, and any other label file is named."""

import json
import math
import random
from pathlib import Path

import cv2
import label_cases as cases
import numpy as np
import pytest
from dataset_cases import write
from label_cases import BOXES, READ, REFUSED, write_images
from test_datasets import assert_damage_is_read_or_refused, objects_of

from ioulab import IoULabError
from ioulab.datasets.keypoints import has_keypoints
from ioulab.datasets.loading import load_all_splits, load_dataset
from ioulab.datasets.records import fingerprint
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.split_names import splits_of


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(data="."):
    """The dataset, and what its scan reported."""
    scan_report = ScanReport()
    dataset = load_all_splits(Path(data), scan_report)
    scan_report.stop_at_faults()
    return dataset, " ".join(scan_report.repairs)


def boxes_of(dataset):
    return {name: boxes for split in dataset.splits for name, boxes in objects_of(dataset, split).items()}


def sizes_of(dataset):
    return {split: len(records) for split, records in dataset.splits.items()}


def assert_boxes(dataset, expected, tolerance=0.01):
    assert boxes_of(dataset) == {
        name: [pytest.approx(tuple(box), abs=tolerance) for box in sorted(boxes)] for name, boxes in expected.items()
    }


@pytest.mark.parametrize("case", READ)
def test_a_form_that_is_read(case):
    write_form, warning = READ[case]
    write_form()
    dataset, reported = read()
    assert_boxes(dataset, BOXES)
    assert warning in reported if warning else not reported
    assert dataset.names[3:5] == cases.NAMES if case == "visdrone" else dataset.names == cases.NAMES
    splits = {"darknet": {"train": 2, "val": 1}, "chinese_splits": {"train": 1, "val": 1, "test": 1}}
    assert sizes_of(dataset) == splits.get(case, {"train": 3})


@pytest.mark.parametrize("case", REFUSED)
def test_a_form_that_is_refused(case):
    write_form, words = REFUSED[case]
    write_form()
    with pytest.raises(IoULabError, match=words):
        read()


def test_the_reported_cases_give_their_results(shared):
    folders = sorted((shared / "cases/labels").iterdir())
    assert folders
    for folder in folders:
        expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
        words = expected.get("refused") or expected.get("or_refused")
        try:
            dataset, _ = read(folder / "data")
        except IoULabError as error:
            message = str(error).replace(str(folder), "").lower()
        else:
            assert "refused" not in expected, folder.name
            assert_boxes(dataset, expected["boxes"], tolerance=1)
            assert sizes_of(dataset) == expected.get("splits", sizes_of(dataset))
            continue
        assert words, message
        assert all(word.lower() in message for word in words), message


def test_airport_is_read_as_published(shared):
    dataset, _ = read(shared / "datasets/airport")
    assert dataset.names == ("airplane",)
    assert sizes_of(dataset) == {"train": 236, "val": 68, "test": 34}


@pytest.mark.parametrize(
    ("write_form", "file"),
    [
        (cases.cvat, "annotations.xml"),
        (cases.label_studio, "project-1.json"),
        (cases.tensorflow_csv, "train/_annotations.csv"),
        (cases.darknet, "obj.data"),
    ],
)
def test_the_file_itself_may_be_named(write_form, file):
    write_form()
    assert_boxes(read(file)[0], BOXES)


def opencv_hull(centre, size, degrees):
    points = cv2.boxPoints((centre, size, degrees))
    return (*points.min(axis=0), *points.max(axis=0)), points


@pytest.mark.parametrize("seed", range(5))
def test_turned_boxes_have_opencvs_hulls(seed):
    generator = random.Random(seed)
    width, height, degrees = generator.uniform(10, 70), generator.uniform(10, 70), generator.uniform(0, 360)
    hull, points = opencv_hull((80, 60), (width, height), degrees)
    left, top = points[1].tolist()  # the corner that was at the top left
    write_images(".", ["a.jpg"])
    box = cases.cvat_box("car", 80 - width / 2, 60 - height / 2, 80 + width / 2, 60 + height / 2, degrees)
    write(Path("cvat.xml"), cases.cvat_file({"a.jpg": box}))
    region = cases.studio_region("car", left, top, left + width, top + height, degrees)
    write(Path("studio.json"), json.dumps([cases.studio_task("a.jpg", [region])]))
    for file in ("cvat.xml", "studio.json"):
        assert_boxes(read(file)[0], {"a.jpg": [("car", *hull)]})


def test_labelmes_shapes():
    write_images(".", ["a.jpg"])
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "cat", "shape_type": "polygon", "group_id": 0, "points": [[1, 2], [9, 2], [5, 8]]},
        {"label": "cat", "shape_type": "polygon", "group_id": 0, "points": [[20, 2], [29, 2], [25, 18]]},
        {"label": "dog", "shape_type": "rotation", "points": [[60, 10], [80, 30], [70, 40], [50, 20]]},
        {"label": "dog", "shape_type": "rectangle", "difficult": True, "points": [[1, 1], [9, 1], [9, 9], [1, 9]]},
        {"label": "nose", "shape_type": "point", "points": [[5, 5]]},
        {"label": "__ignore__", "points": [[100, 100], [120, 100], [110, 110]]},
    ]
    write(Path("a.json"), cases.labelme_file(shapes))
    dataset, reported = read()
    assert_boxes(dataset, {"a.jpg": [("ball", 45, 45, 55, 55), ("cat", 1, 2, 29, 18), ("dog", 50, 10, 80, 40)]})
    (record,) = dataset.splits["train"]
    assert record.classes[record.crowds].tolist() == [0, 1, 2]
    assert record.ignored.sum() == 4
    assert "Turned boxes" in reported
    assert "points and lines" in reported


def test_a_cvat_project_has_its_subsets_and_shapes():
    write_images("images/Train", ["a.jpg", "frame_000001.PNG"])
    write_images("images/Validation", ["b.jpg"])
    shapes = {
        "a.jpg": '<polygon label="cat" points="1,2;9,2;5,8"/><tag label="night"/><points label="eye" points="3,3"/>',
        "frame_000001": "",
        "b.jpg": '<ellipse label="cat" cx="50" cy="50" rx="20" ry="5" rotation="90"/>'
        '<mask label="dog" rle="0, 12" left="4" top="5" width="3" height="4"/>',
    }
    write(Path("annotations.xml"), cases.cvat_file(shapes, lambda name: "Validation" if name == "b.jpg" else "Train"))
    dataset = load_dataset(Path(), ("train", "val"))
    expected = {
        "a.jpg": [("cat", 1, 2, 9, 8)],
        "frame_000001.PNG": [],
        "b.jpg": [("cat", 45, 30, 55, 70), ("dog", 4, 5, 7, 9)],
    }
    assert_boxes(dataset, expected)
    assert sizes_of(dataset) == {"train": 2, "val": 1}
    assert dataset.warnings == ("Shapes that outline no object, such as points and lines, were left out (1 case).",)


def test_label_studios_tasks():
    write_images("photos", ["裂 缝.jpg", "b.jpg", "skipped.jpg"])
    place = {"x": 25, "y": 25, "width": 25, "height": 50}
    in_two_results = [
        {"id": "r", "type": "rectangle", "value": place},
        {"id": "r", "value": place | {"labels": ["cat"]}},
    ]
    polygon = {"value": {"points": [[0, 0], [50, 0], [25, 50]], "polygonlabels": ["dog"]}}
    redone = cases.studio_task("https://host/bucket/b.jpg?signature=1", [cases.studio_region("cat", 1, 1, 9, 9)])
    redone["annotations"].append({"updated_at": "2024-05-07", "result": [polygon, {"value": {"choices": ["night"]}}]})
    tasks = [
        cases.studio_task("/data/local-files/?d=set/%E8%A3%82%20%E7%BC%9D.jpg", in_two_results),
        redone,
        {"annotations": [{"result": [], "was_cancelled": True}], "data": {"photo": "skipped.jpg"}},
    ]
    write(Path("export.json"), json.dumps(tasks))
    dataset, reported = read()
    assert_boxes(dataset, {"裂 缝.jpg": [("cat", 40, 30, 80, 90)], "b.jpg": [("dog", 0, 0, 80, 60)]})
    assert "skipped" in reported


@pytest.mark.parametrize(
    "resaved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\nMy boxes;;\n" + text.replace(",", ";").replace("44", "44,0") + ";;;;;;;\n",
        lambda text: text.replace(",", "\t").replace("filename", "File Name").replace("xmin", "x_min"),
        lambda text: "\n".join(
            f'{n},"{line}"'.replace(",", '", "').replace('", ""', ',"') for n, line in enumerate(text.split())
        ),
        lambda text: text.replace(".jpg", ""),
    ],
)
def test_a_csv_reads_the_same_however_it_is_saved(resaved):
    cases.beside_images("boxes.csv", resaved(cases.csv_text()), "images")
    assert_boxes(read()[0], BOXES)


def test_csv_files_give_the_splits_of_one_folder_of_images():
    write_images("images")
    for name, files in {"train": ["a.jpg", "b.jpg"], "val": ["c.jpg"], "all": BOXES}.items():
        write(Path(f"data/{name}_labels.csv"), cases.csv_text(files))
    assert sizes_of(read()[0]) == {"train": 2, "val": 1}


def test_an_image_that_a_csv_does_not_name_is_background():
    cases.tensorflow_csv()
    write_images("train", ["empty.jpg"])
    write(Path("data.yaml"), "train: train")
    assert_boxes(read()[0], BOXES | {"empty.jpg": []})


def test_visdrones_ignored_regions_hold_for_every_class():
    cases.visdrone()
    write(Path("Drone-DET-train/annotations/c.txt"), "0,0,50,40,0,0,0,0\n60,0,9,9,0,11,0,0\n80,0,9,9,0,4,0,0\n")
    record = read()[0].splits["train"][2]
    assert record.ignored.all()
    assert record.classes[record.crowds].tolist() == [*range(10), *range(10)]
    assert record.classes[~record.crowds].tolist() == [3]


@pytest.mark.parametrize("gap", [", ", ";", "\t", ".0,"])
def test_visdrone_rows_read_the_same_with_any_separator(gap):
    cases.visdrone()
    for label in Path().rglob("*.txt"):
        write(label, label.read_text().replace(",", gap).replace("\n", "\r"))
    assert_boxes(read()[0], BOXES)


def test_dotas_difficult_objects_and_empty_splits():
    cases.dota()
    write(Path("train/labelTxt/c.txt"), "1 1 9 1 9 9 1 9 small vehicle 1\n1 1 19 1 19 9 1 9 car\n")
    cases.beside_images("test/labelTxt/a.txt", "", "test/images")
    dataset, _ = read()
    assert dataset.names == ("car", "small vehicle", "van")
    assert dataset.splits["train"][2].ignored.tolist() == [True, False]


@pytest.mark.parametrize("has_names", [True, False])
def test_labels_in_a_second_format_change_no_fingerprint(has_names):
    cases.yolo(".", ".")
    write_images(".", ["empty.jpg"])
    if not has_names:
        Path("classes.txt").unlink()
    before = fingerprint(read()[0])
    cases.write_each(".", ".json", cases.labelme_boxes)
    write(Path("empty.json"), cases.labelme_file([]))
    write(Path("train_labels.csv"), cases.csv_text())
    assert fingerprint(read()[0]) == before


def test_an_unread_folder_of_a_split_is_not_background():
    cases.yolo("day1", "day1")
    cases.beside_images("day2/boxes.json", json.dumps(cases.CREATEML), "day2")
    write(Path("data.yaml"), "train: [day1, day2]")
    with pytest.raises(IoULabError, match="holds CreateML"):
        read()


def test_label_studio_takes_the_punctuation_out_of_an_uploads_name():
    write_images("photos", ["crack (1).jpg", "crack (2).jpg"])
    task = cases.studio_task("/data/upload/1/0a1b2c3d-crack_2.jpg", [cases.studio_region("cat", 1, 1, 9, 9)])
    write(Path("export.json"), json.dumps([task]))
    assert_boxes(read()[0], {"crack (2).jpg": [("cat", 1, 1, 9, 9)]})


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("train/cars.tfrecord", "", "cars.tfrecord holds TFRecord"),
        ("data/train-00000.parquet", "", "00000.parquet seems to hold labels"),
        ("a.json", cases.labelme_boxes(BOXES["a.jpg"]), "a.json holds labels, but there are no images"),
        ("default.json", json.dumps({"categories": {}, "items": [{"label_id": 0}] * 20_000}), "holds Datumaro"),
    ],
    ids=["TFRecord", "Parquet", "labelme", "Datumaro"],
)
def test_a_label_file_with_no_images_is_named(file, text, words):
    write(Path(file), text)
    with pytest.raises(IoULabError, match=words):
        read()


def test_coco_files_are_found_among_many_other_json_files():
    write_images(".")
    for number in range(150):
        write(Path(f"{number}.json"), "{}")
    for split, name in (("train", "a.jpg"), ("val", "b.jpg")):
        document = {"images": [{"id": 1, "file_name": name}], "annotations": [], "categories": [{"id": 1, "name": "a"}]}
        write(Path(f"{split}.json"), json.dumps(document))
    assert sizes_of(read()[0]) == {"train": 1, "val": 1}


@pytest.mark.parametrize(
    ("stray", "text"), [("a.txt", ""), ("a.txt", "blurry"), ("a.txt", "0 .5 .5 .1 .1"), ("a.xml", "<camera/>")]
)
def test_a_stray_file_beside_an_image_does_not_hide_the_annotation_files(stray, text):
    write_images("images")
    write(Path("images", stray), text)
    write(Path("boxes.csv"), cases.csv_text())
    dataset, reported = read()
    assert_boxes(dataset, BOXES)
    assert "passed over" in reported
    write(Path("train.csv"), cases.csv_text(["a.jpg", "b.jpg"]))
    write(Path("val.csv"), cases.csv_text(["c.jpg"]))
    assert sizes_of(read()[0]) == {"train": 2, "val": 1}


def test_labels_of_one_class_that_were_picked_from_an_annotation_file_are_no_strays():
    names = [f"{number}.jpg" for number in range(13)]
    write_images("images", names)
    write(Path("all.csv"), "filename,class,xmin,ymin,xmax,ymax\n" + "".join(f"{name},car,1,1,9,9\n" for name in names))
    for number in range(6):
        write(Path(f"labels/{number}.txt"), "0 .5 .5 .1 .1")
    assert sum(len(record.boxes) for record in read()[0].splits["train"]) == 6


def test_a_cvat_project_that_was_exported_without_images_keeps_its_subsets():
    write_images("photos")
    shapes = {name: "".join(cases.cvat_box(*box) for box in boxes) for name, boxes in BOXES.items()}
    write(Path("annotations.xml"), cases.cvat_file(shapes, {"a.jpg": "Test", "b.jpg": "Train", "c.jpg": "Val"}.get))
    dataset, _ = read()
    assert_boxes(dataset, BOXES)
    assert [dataset.splits[split][0].path.stem for split in ("train", "val", "test")] == ["b", "c", "a"]


def test_darknet_files_are_a_question_only_if_their_lists_differ():
    cases.darknet()
    write(Path("colab.data"), Path("obj.data").read_text().replace("= ", "= /content/").replace("classes", "#"))
    assert sizes_of(read()[0]) == {"train": 2, "val": 1}
    write(Path("colab.data"), "train = train.txt")
    with pytest.raises(IoULabError, match="several darknet"):
        read()


def test_a_list_of_a_few_images_is_a_note():
    cases.yolo(".", ".")
    write(Path("blurry.txt"), "a.jpg\n")
    assert_boxes(read()[0], BOXES)
    write(Path("blurry.txt"), "a.jpg\nb.jpg\n")
    assert sizes_of(read()[0]) == {"train": 2}


def test_a_neighbouring_dataset_is_not_searched_for_labels():
    cases.cvat()
    write_images("fish_images")
    with pytest.raises(IoULabError, match="no labels found"):
        read("fish_images")
    assert_boxes(read("images")[0], BOXES)


def random_rows(generator, points_of, count):
    """The text of that many YOLO rows, each of an object somewhere in the image."""
    lines = []
    for _ in range(count):
        size = generator.uniform(0.03, 0.6, 2)
        centre = generator.uniform(size / 2, 1 - size / 2)
        lines.append(" ".join(["0", *(f"{value:.6f}" for value in points_of(centre, size))]))
    return "\n".join(lines)


@pytest.mark.parametrize("corners", [3, 4, 5, 8, 17])
def test_polygons_are_never_taken_for_keypoints(corners):
    generator = np.random.default_rng(corners)

    def outline(centre, size):
        angles = (np.arange(corners) + generator.uniform(0, 0.6, corners)) * math.tau / corners + generator.uniform(
            0, 7
        )
        unit = np.column_stack((np.cos(angles), np.sin(angles))) * generator.uniform(0.5, 1, (corners, 1))
        return (centre + unit * size / 2).ravel()

    assert not any(has_keypoints(random_rows(generator, outline, count)) for count in (1, 3, 30) * 20)


@pytest.mark.parametrize("points", [1, 2, 4, 5, 17])
def test_keypoints_are_never_taken_for_polygons(points):
    generator = np.random.default_rng(points)

    def pose(centre, size):
        return (*centre, *size, *(centre + generator.uniform(-0.5, 0.5, (points, 2)) * size).ravel())

    assert all(has_keypoints(random_rows(generator, pose, 30)) for _ in range(20))


@pytest.mark.parametrize(
    "expected",
    [
        {"test_tube": None, "beaker": None},
        {"freight_train": None, "bus": None},
        {"valid_parts": None, "broken_parts": None},
        {"train": "train", "val": "val", "test_tube": None},
        {"train": "train", "train_extra": "train"},
        {"fish/images": None, "fish_val/images": "val"},
        {"fish.json": None, "fish_test.json": "test"},
        {"tube": None, "test_tube": None},
        {"train": "train", "test_A": "test", "test_public": "test"},
        {"trainset": "train", "ValImages": "val", "test-dev2017": "test"},
        {"Drone-DET-train": "train", "Drone-DET-test-dev": "test", "Drone-DET-test-challenge": None},
        {"train_fish": "train", "test_fish": "test", "val_night": "val"},
        {"images/train/test_track": "train", "obj_Validation_data": "val"},
    ],
)
def test_a_folder_is_a_split_only_if_it_is_named_for_one(expected):
    assert splits_of(map(Path, expected), Path()) == {Path(name): split for name, split in expected.items()}


def test_pooled_folders_are_listed(cli):
    for folder in ("beaker", "test_tube"):
        cases.yolo(f"set/{folder}", f"set/{folder}")
    listed = cli("convert", "set", "--to", "yolo", "--out", "out").err.partition("pooled into train (2)")[2]
    assert "beaker" in listed
    assert "test_tube" in listed


@pytest.mark.parametrize(("images", "labels"), [("images/{}", "labels/{}"), ("{}/images", "{}/labels"), ("{}", "{}")])
def test_a_labelled_folder_that_the_yaml_leaves_out_is_reported(images, labels):
    for folder in ("train", "valid"):
        cases.yolo(images.format(folder), labels.format(folder))
    write_images(images.format("unlabelled"), ["new.jpg"])
    write(Path("data.yaml"), f"train: {images.format('train')}\nnames: [car, van]")
    scan_report = ScanReport()
    load_all_splits(Path("data.yaml"), scan_report)
    (folder,) = scan_report.repairs["Labelled folders that the data yaml does not name were left out"]
    assert Path(folder).name == "valid"


def test_a_sixth_column_is_reported_with_both_readings():
    cases.yolo(row_of=lambda *box: cases.yolo_row(*box) + " 0.5")
    _, reported = read()
    assert "confidence" in reported
    assert "angle" in reported


def test_names_that_differ_only_in_case_or_spacing_are_reported(cli):
    cases.yolo()
    write(Path("classes.txt"), "big dog\nBig\u00a0Dog\nbig_dog\ncat\n1\n-1\n")
    assert "separate classes (1):\n  'big dog', 'Big\\xa0Dog', 'big_dog'" in cli("check", ".").err


@pytest.mark.parametrize("case", ["labelme", "cvat", "label_studio", "tensorflow_csv", "dota", "visdrone", "darknet"])
def test_damaged_files_are_read_or_refused_and_never_crash(case):
    READ[case][0]()
    assert_damage_is_read_or_refused(lambda: read()[0], tries=60)
