import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import snapshot
from dataset_cases import CASES

from ioulab import IoULabError
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.shapes import NAMES, draw_dataset
from ioulab.evaluation.matching import Matching
from ioulab.utils.boxes import Detections


@pytest.mark.parametrize("case", CASES)
def test_each_form_of_a_dataset_is_read_or_refused(cli, case):
    expected = CASES[case](Path("case"))
    before = snapshot("case")
    outcome = cli("convert", Path("case", expected["data"]), "--to", "coco", "--out", "out")
    assert snapshot("case") == before
    assert outcome.code == (1 if "refused" in expected else 0), outcome
    for word in (*expected.get("refused", ()), *expected.get("warns", ())):
        assert word.lower() in outcome.err.lower()
    if "refused" in expected:
        assert [path.name for path in Path().iterdir()] == ["case"]
        return
    document = json.loads(Path("out/annotations/instances_val.json").read_text())
    names = {category["id"]: category["name"] for category in document["categories"]}
    assert [names[key] for key in sorted(names)] == expected["names"]
    assert (
        {image["file_name"] for image in document["images"]}
        == expected["boxes"].keys()
        == set(snapshot("out/images/val"))
    )
    for image in document["images"]:
        rows = [
            (names[one["category_id"]], *one["bbox"])
            for one in document["annotations"]
            if one["image_id"] == image["id"]
        ]
        corners = sorted([name, x, y, x + width, y + height] for name, x, y, width, height in rows)
        assert corners == [pytest.approx(row, abs=0.05) for row in sorted(expected["boxes"][image["file_name"]])]


def objects_of(dataset, split):
    return {
        record.path.name: sorted(
            (dataset.names[kind], *box.round(2).tolist()) for box, kind in zip(*record.objects(), strict=True)
        )
        for record in dataset.splits[split]
    }


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def copy(record, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(record.path, folder))


def label_of(record):
    return (record.path.parents[2] / "labels" / record.path.parent.name / f"{record.path.stem}.txt").read_text()


def xml_of(record, extra=""):
    objects = "".join(
        f"<object><name>{NAMES[kind]}</name>{extra}<bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
        f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>"
        for box, kind in zip(*record.objects(), strict=True)
    )
    return f"<annotation><size><width>320</width><height>240</height></size>{objects}</annotation>"


def json_of(records, prefix=""):
    images = [
        {"id": n, "file_name": prefix + one.path.name, "width": 320, "height": 240} for n, one in enumerate(records)
    ]
    annotations = [
        {"image_id": n, "category_id": int(kind) + 1, "bbox": [*box[:2], *(box[2:] - box[:2])]}
        for n, one in enumerate(records)
        for box, kind in zip(*one.objects(), strict=True)
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(NAMES, 1)]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def cvat_yolo(split, records):
    write("obj.names", "\n".join(NAMES))
    write(f"{split}.txt", "".join(f"data/obj_{split}_data/{one.path.name}\n" for one in records))
    for one in records:
        write(copy(one, f"obj_{split}_data").with_suffix(".txt"), label_of(one))


def cvat_coco(split, records):
    write(f"annotations/instances_{split.title()}.json", json_of(records))
    for one in records:
        copy(one, f"images/{split.title()}")


def label_studio_coco(split, records):
    write(f"{split}/result.json", json_of(records, "..\\..\\label-studio\\media\\upload\\4\\"))
    for one in records:
        copy(one, f"{split}/images")


def roboflow_voc(split, records):
    for one in records:
        write(copy(one, split).with_suffix(".xml"), xml_of(one))


def roboflow_keras(split, records):
    write(f"{split}/_classes.txt", "\n".join(NAMES))
    rows = [
        [copy(one, split).name, *(",".join(map(str, (*box, kind))) for box, kind in zip(*one.objects(), strict=True))]
        for one in records
    ]
    write(f"{split}/_annotations.txt", "\n".join(map(" ".join, rows)))


def vocdevkit(split, records):
    write(f"VOCdevkit/VOC2007/ImageSets/Main/{split}.txt", "\n".join(one.path.stem for one in records))
    write("VOCdevkit/VOC2007/ImageSets/Main/cat_train.txt", "x -1")
    for one in records:
        copy(one, "VOCdevkit/VOC2007/JPEGImages")
        copy(one, "VOCdevkit/VOC2007/SegmentationClass")
        write(f"VOCdevkit/VOC2007/Annotations/{one.path.stem}.xml", xml_of(one))


@pytest.fixture(scope="module")
def original(tiny_data):
    return load_dataset(tiny_data, ("train", "val"))


@pytest.mark.parametrize("export", [cvat_yolo, cvat_coco, label_studio_coco, roboflow_voc, roboflow_keras, vocdevkit])
def test_tools_exports_as_folders(cli, original, export):
    export("train", original.splits["train"])
    export("valid", original.splits["val"])
    dataset = load_dataset(Path(), ("train", "val"))
    assert dataset.names == NAMES
    assert [objects_of(dataset, split) for split in dataset.splits] == [
        objects_of(original, split) for split in original.splits
    ]


def test_a_round_trip_through_both_formats_changes_nothing(cli, refused, original):
    assert cli("convert", original.source, "--to", "coco", "--out", "coco").code == 0
    assert cli("convert", "--data", "coco", "--to", "yolo", "--out", "yolo").code == 0
    assert objects_of(load_dataset(Path("yolo"), ("val",)), "val") == objects_of(original, "val")
    before = snapshot(".")
    refused(["convert", "coco", "--to", "yolo", "--out", "yolo"], "Nothing is overwritten")
    refused(["convert", "coco", "--to", "yolo", "--out", "coco/again"], "inside the dataset")
    assert snapshot(".") == before


@pytest.mark.parametrize("seed", range(20))
def test_labels_read_the_same_however_they_are_typed(own_data, seed):
    choose, clean = random.Random(seed).choice, objects_of(load_dataset(own_data, ("val",)), "val")
    for label in own_data.parent.glob("labels/val/*.txt"):
        gap, end, form = (
            choose([" ", "\t", "  ", ", ", ";"]),
            choose(["\n", "\r\n", "\r", " \n\n"]),
            choose([".9f", ".9e"]),
        )
        rows = [[float(cell) for cell in row.split()] for row in label.read_text().splitlines()]
        text = end.join(
            gap.join([choose(["%d", "%.1f"]) % row[0], *(format(cell, form) for cell in row[1:])]) for row in rows
        )
        if form == ".9f" and "," not in gap:
            text = text.replace(".", choose(".,"))
        label.write_bytes((choose(["", "# mine\n"]) + text).encode(choose(["utf-8", "utf-8-sig"])))
    assert objects_of(load_dataset(own_data, ("val",)), "val") == clean


@pytest.mark.parametrize("export", [cvat_yolo, cvat_coco, roboflow_voc, roboflow_keras])
def test_damaged_labels_are_read_or_refused_and_never_crash(cli, original, export):
    export("valid", original.splits["val"][:2])
    assert_damage_is_read_or_refused(lambda: load_dataset(Path(), ("val",)), tries=150)


def assert_damage_is_read_or_refused(load, tries):
    """Damages the current folder's label files, one at a time."""
    files = [path for path in sorted(Path().rglob("*.*")) if path.suffix != ".jpg"]
    generator = random.Random(0)
    refusals = 0
    for _ in range(tries):
        path = generator.choice(files)
        content = path.read_bytes()
        start = generator.randrange(len(content))
        insert = generator.choice([b"", b"-", b'"', b"\xff", b"\0", b"1e999", b"\n", b"null", b"<", b"[", b","])
        path.write_bytes(content[:start] + insert + content[start + generator.choice([0, 1, 5, 999]) :])
        try:
            for record in (record for records in load().splits.values() for record in records):
                assert ((record.boxes >= 0) & (record.boxes <= record.size * 2)).all()
        except IoULabError:
            refusals += 1
        path.write_bytes(content)
    assert 0 < refusals < tries


@pytest.mark.slow
def test_a_held_out_split_is_stable_and_keeps_copies_together(cli, quick):
    draw_dataset(Path("few"), {"train": 30})
    draw_dataset(Path("more"), {"train": 60})
    for folder, suffix in (("images", ".jpg"), ("labels", ".txt")):
        for path in sorted(Path("more", folder, "train").glob(f"*{suffix}")):
            shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    few, more = (
        {one.path.name for one in load_dataset(Path(name), ("val",)).splits["val"]} for name in ("few", "more")
    )
    assert few == {name for name in more if name.startswith("train") and name < "train0030"}
    assert 2 * len({name.removeprefix("copy of ") for name in more}) == len(more)
    assert "held out" in cli(*quick, "--data", "few").out
    assert {Path(line).name for line in Path("runs/train/exp/val_images.txt").read_text().splitlines()} == few
    cli("convert", "few", "--to", "coco", "--out", "whole")
    assert len(snapshot("whole/images/train")) == 30


@pytest.mark.slow
def test_validating_on_training_images_is_never_silent(cli, quick, own_data):
    own_data.write_text(own_data.read_text().replace("images/val", "images/train"))
    assert "also training images" in cli(*quick, "--data", own_data).err


def test_a_copy_of_a_training_image_in_val_is_reported(cli, own_data):
    train, val = own_data.parent / "images/train", own_data.parent / "images/val"
    shutil.copy(train / "train0001.jpg", val / "val0000.jpg")
    warning = cli("check", own_data).err.partition("also training images")[2]
    assert "(1)" in warning
    assert f"{val / 'val0000.jpg'} = {train / 'train0001.jpg'}" in warning


def test_a_difficult_box_is_neither_wanted_nor_a_cover_for_false_alarms(cli, original):
    easy, hard = original.splits["val"][:2]
    roboflow_voc("val", [easy])
    write(copy(hard, "val").with_suffix(".xml"), xml_of(hard, "<difficult>1</difficult>"))
    records = load_dataset(Path(), ("val",)).splits["val"]
    exact = [Detections(one.boxes, np.full(len(one.boxes), 0.5 + one.ignored[0] / 4), one.classes) for one in records]
    speck = Detections(hard.boxes[:, [0, 1, 0, 1]] + (1, 1, 3, 3), exact[1].scores, exact[1].classes)
    nothing = exact[1][np.zeros(0, int)]
    scores = [Matching(records, [exact[0], second], 3).coco_metrics()["AP"] for second in (exact[1], nothing, speck)]
    assert scores[:2] == pytest.approx([1, 1])
    assert scores[2] < 1


def test_resized_images_with_pixel_labels_are_a_fault(cli, refused, original):
    record = original.splits["val"][0]
    write(copy(record, "voc").with_suffix(".xml"), xml_of(record).replace(">320<", ">640<"))
    refused(["convert", "voc", "--to", "yolo", "--out", "out"], "640 x 240", "320 x 240")


@pytest.mark.slow
def test_check_lists_every_fault_and_skip_bad_goes_on(cli, quick, own_data):
    labels = own_data.parent / "labels"
    write(labels / "train/train0000.txt", "9 0.5 0.5 0.1 0.1\n0 0.5 0.5 0.1 0.1\n0 50 50 10 10\n0 1.5 0.5 0.1 0.1")
    write(labels / "train/lost.txt", "0 0.5 0.5 0.1 0.1")
    write(own_data.parent / "images/val/val0001.jpg", "not a picture")
    outcome = cli("check", own_data)
    assert (outcome.code, outcome.err.splitlines()[-1][:16]) == (1, "error: 4 faults.")
    for words in (
        "train0000.txt, line 1",
        "line 3",
        "line 4",
        "val0001.jpg",
        "best possible recall",
        "Width",
        "triangle",
    ):
        assert words in outcome.out
    assert "lost.txt" in outcome.err
    assert Path("runs/check/exp/samples.jpg").exists()
    assert "3 train images" in cli(*quick, "--data", own_data, "--skip-bad").out
    assert len(Path("runs/train/exp/skipped.txt").read_text().splitlines()) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/train\nvall: images/val\nnames: [a, b, c]", "line 2: vall: unknown key. Did you mean 'val'"),
        ("train: images/train\nval: images/nope\nnames: [a, b, c]", "line 2: val: nothing at"),
        ("train: gone\nnames: [a]\ndownload: mkdir ran", "never run"),
        ("train: images/train\nnames: [a, b, a]", "'a' is listed twice"),
        ("train: images/train\nnames: {1: a, 2: b, 3: c}", "from 0 to 2"),
    ],
)
def test_a_bad_data_yaml(refused, quick, own_data, text, message):
    own_data.write_text(text)
    refused([*quick, "--data", own_data], message)
    assert not Path("ran").exists()


def test_raccoon_trains_as_its_author_published_it(cli, quick, shared):
    outcome = cli(*quick, "--data", shared / "datasets/raccoon")
    assert (outcome.code, outcome.err) == (0, "")
    assert "1 class" in outcome.out


def prefixed_folders(split, records):
    for one in records:
        copy(one, f"{split}_images")
        write(f"{split}_labels/{one.path.stem}.txt", label_of(one))
    write("classes.txt", "\n".join(NAMES))
    write("dataset-metadata.json", '{"keywords": ["images"]}')


def flat_annotations(split, records):
    for one in records:
        copy(one, f"images/{split}/test_track")
        write(f"annotations/xmls/{one.path.stem}.xml", xml_of(one))


def trainval_and_val(split, records):
    vocdevkit(split, records)
    lists = Path("VOCdevkit/VOC2007/ImageSets/Main")
    if split == "valid":
        write(lists / "trainval.txt", (lists / "train.txt").read_text() + "\n" + (lists / "valid.txt").read_text())
        (lists / "train.txt").unlink()


def keypoints(split, records):
    write("README.md", "")
    write("set/data.yaml", f"Train: train\nValidation: valid\nname: x\nkpt_shape: [2, 2]\nnames: {list(NAMES)}")
    for one in records:
        write(copy(one, f"set/{split}").with_suffix(".txt"), label_of(one).replace("\n", " 0.1 0.1 0.9 0.9\n"))


@pytest.mark.parametrize("export", [prefixed_folders, flat_annotations, trainval_and_val, keypoints])
def test_hand_made_layouts(cli, original, export):
    test_tools_exports_as_folders(cli, original, export)


@pytest.mark.slow
def test_a_run_inside_the_datasets_folder_is_no_part_of_it(cli, original):
    roboflow_voc(".", original.splits["train"])
    assert cli("check", ".").code == cli("train", "--data", ".", "--img", 64, "--epochs", 1).code == 0
    outcome = cli("train", "--resume")
    assert (outcome.code, outcome.err) == (0, "")


def test_what_a_folder_passes_over_is_reported(cli, original):
    cvat_coco("train", original.splits["train"])
    roboflow_voc("valid", original.splits["val"])
    assert "no split lists were left out (4)" in cli("check", ".").err


def test_a_roboflow_export_never_takes_a_neighbours_val_split(cli, original):
    roboflow_voc("mine/train/images", original.splits["train"])
    roboflow_voc("valid/images", original.splits["val"])
    write("mine/data.yaml", "train: ../train/images\nval: ../valid/images")
    assert load_dataset(Path("mine"), ("train", "val")).held_out


def test_ambiguous_folders_are_refused(cli, original):
    first, second = original.splits["val"][:2]
    write(
        "twice/result.json",
        json_of([first, second], "day1/").replace(f"day1/{second.path.name}", f"day2/{first.path.name}"),
    )
    copy(first, "twice/images")
    assert "matches two entries" in cli("check", "twice").out
    roboflow_voc("mixed", original.splits["train"])
    write(copy(first, "mixed").with_suffix(".txt"), label_of(first))
    assert "another format" in cli("check", "mixed").out


def test_a_class_list_has_no_comments_and_no_gaps(cli, original):
    cvat_yolo("valid", original.splits["val"])
    write("obj.names", "#\nA\nB\n\n")
    assert load_dataset(Path(), ("val",)).names == ("#", "A", "B")
    write("obj.names", "A\n\nB\nC")
    assert "each with a name" in cli("check", ".").err
