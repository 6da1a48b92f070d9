import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ioulab
from ioulab.imaging.images import read_image
from ioulab.utils.boxes import from_cxcywh

RUN = Path("runs/detect/exp")


@pytest.fixture
def detect(cli, demo_weights):
    return lambda *flags: cli("detect", "--weights", demo_weights, *flags)


def table(run=RUN):
    return list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))


def test_the_saved_files_agree_with_each_other_and_with_the_truth(detect, val_images):
    assert detect("--source", val_images, "--save-txt", "--save-conf", "--save-csv", "--save-crop").code == 0
    rows = np.vstack([np.loadtxt(path, ndmin=2) for path in sorted(RUN.glob("labels/*.txt"))])
    corners = np.array([[float(row[key]) for key in ("x1", "y1", "x2", "y2")] for row in table()])
    assert from_cxcywh(rows[:, 1:5]) * (320, 240, 320, 240) == pytest.approx(corners, abs=0.01)
    assert len(list(RUN.glob("crops/*/*.jpg"))) == len(rows)
    assert {path.name for path in RUN.glob("crops/*")} == {row["Prediction"] for row in table()}
    assert read_image(RUN / "val0000.jpg").shape == (240, 320, 3)
    truth, found = (
        torch.tensor(from_cxcywh(np.loadtxt(folder / "val0000.txt", ndmin=2)[:, 1:5]))
        for folder in (val_images.parents[1] / "labels/val", RUN / "labels")
    )
    assert ioulab.box_loss(found[:, None], truth, "iou").amin(0).median() < 0.25


def test_a_file_a_glob_a_list_and_a_folder_give_the_same(detect, val_images):
    Path("list.txt").write_text(f"{val_images / 'val0001.jpg'}\n")
    Path("a [folder]").mkdir()
    shutil.copy(val_images / "val0001.jpg", "a [folder]")
    found = set()
    for index, source in enumerate((val_images / "val0001.jpg", val_images / "*1.jpg", "list.txt", "a [folder]")):
        run = RUN.with_name(f"run{index}")
        assert detect("--source", source, "--save-txt", "--nosave", "--name", run.name).code == 0
        assert [path.name for path in run.rglob("[!.]*.*")] == ["val0001.txt"]
        found.add((run / "labels/val0001.txt").read_text())
    assert len(found) == 1


def test_filters(detect, val_images):
    def rows(*flags):
        assert detect("--source", val_images, "--save-csv", "--nosave", "--exist-ok", *flags).code == 0
        return table()

    usual = rows()
    wanted = [row for row in usual if row["Prediction"] != "rectangle"]
    assert rows("--classes", 0, "triangle") == wanted != usual
    assert rows("--conf", 0.6) == [row for row in usual if float(row["Confidence"]) > 0.6]
    assert len(rows("--max-det", 1)) == 4
    assert len(rows("--iou", 0.95)) > len(usual)
    assert len(rows("--conf", 0.001, "--agnostic-nms")) < len(rows("--conf", 0.001))
    assert rows("--imgsz", 128, 160) == usual != rows("--imgsz", 160, 128)


def test_drawing_flags_change_the_picture(detect, val_images):
    pictures = set()
    for flags in ([], ["--hide-labels"], ["--hide-conf"], ["--line-thickness", 5]):
        assert detect("--source", val_images / "val0000.jpg", "--exist-ok", *flags).code == 0
        pictures.add((RUN / "val0000.jpg").read_bytes())
    assert len(pictures) == 4


def test_an_unreadable_file_is_named_and_the_rest_are_done(detect, val_images):
    shutil.copytree(val_images, "photos")
    Path("photos/val0001.jpg").write_text("<html>404</html>")
    Path("photos/empty.png").touch()
    outcome = detect("--source", "photos")
    assert outcome.code == 1
    assert "val0001.jpg" in outcome.err
    assert "2 of 5 files could not be read" in outcome.err
    assert len(list(RUN.glob("*.jpg"))) == 3


def test_sources_with_one_stem_overwrite_nothing(detect, refused, demo_weights, val_images):
    Path("photos/more").mkdir(parents=True)
    for name in ("a.jpg", "a.png", "more/a.jpg", "a-2.jpg"):
        Image.open(val_images / "val0000.jpg").save(f"photos/{name}")
    detect("--source", "photos", "--save-txt")
    assert len(list(RUN.glob("[!.]*.*"))) == len(list(RUN.glob("labels/*"))) == 4
    refused(
        ["detect", "--weights", demo_weights, "--source", "photos", "--project", ".", "--name", "photos", "--exist-ok"],
        "overwrite",
    )


def test_class_names_stay_text_in_paths_and_tables(cli, demo_weights, val_images):
    content = torch.load(demo_weights, weights_only=True)
    torch.save(content | {"names": ["../../up", "=SUM(A1)", "a/b"]}, "named.pt")
    cli("detect", "--weights", "named.pt", "--source", val_images, "--save-crop", "--save-csv")
    assert len([path for path in (RUN / "crops").iterdir() if any(path.glob("*.jpg"))]) == 3
    assert "'=SUM(A1)" in {row["Prediction"] for row in table()}


def test_bad_input(refused, demo_weights, val_images):
    command = ["detect", "--weights", demo_weights, "--source"]
    refused([*command, "nowhere"], "nowhere")
    refused([*command, "*.jpg"], "no images")
    refused([*command, val_images, "--classes", 3], "0 ellipse")
