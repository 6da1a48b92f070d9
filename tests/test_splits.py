"""Our own split, the leaks between given splits, and which images val scores."""

import re
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from conftest import snapshot
from PIL import Image, ImageEnhance, ImageOps
from pycocotools.coco import COCO

from ioulab.datasets import relatives, thumbnails
from ioulab.datasets.file_names import named_copies, numbered_series
from ioulab.datasets.held_out import Trained, held_out_marks, with_unseen_val
from ioulab.datasets.loading import load_all_splits, load_dataset
from ioulab.datasets.records import SPLITS
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.splits import hold_out, hold_out_ungrouped

SIDE = 128
OBJECT_SIDE = 24


def backdrop(seed, side=SIDE):
    coarse = np.random.default_rng(seed).integers(30, 200, (side // 8, side // 8, 3), np.uint8)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def save(path, picture, box, class_id=0, **options):
    """Saves a picture and, beside it, the label of one box that is given as relative cx, cy, w and h."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    path.with_suffix(".txt").write_text(" ".join(map(str, (class_id, *box))))
    return picture, box


def scene(path, pixels, corner, side=OBJECT_SIDE, colour=(250, 250, 30), class_id=0):
    left, top = corner
    pixels = pixels.copy()
    pixels[top : top + side, left : left + side] = colour
    box = np.array((left + side / 2, top + side / 2, side, side)) / SIDE
    return save(path, Image.fromarray(pixels), box, class_id)


def photo(path, seed, class_id=0):
    return scene(
        path, backdrop(seed), np.random.default_rng(seed).integers(SIDE - OBJECT_SIDE, size=2), class_id=class_id
    )


def photos(folder, seeds, name="IMG_{:04}.png"):
    for seed in seeds:
        photo(Path(folder, name.format(seed)), seed)


def clip(path_of_frame, seed, frames=12):
    """The camera pans while the object moves."""
    wide = backdrop(seed, 2 * SIDE)
    for frame in range(frames):
        scene(path_of_frame(frame), wide[:SIDE, 2 * frame : 2 * frame + SIDE], (10 + 3 * frame, 10 + 9 * seed))


def names_by_split(data):
    dataset = load_dataset(Path(data), ("train", "val"))
    return [[record.path.name for record in dataset.splits[split]] for split in ("train", "val")]


def leaks(data, splits=("train", "val")):
    return [warning for warning in load_dataset(Path(data), splits).warnings if "too high" in warning]


COPIES = {
    "compressed": lambda path, picture, box: save(path, picture, box, quality=30),
    "shrunk": lambda path, picture, box: save(path, picture.resize((80, 80)), box),
    "stretched": lambda path, picture, box: save(path, picture.resize((640, 400)), box),
    "darkened": lambda path, picture, box: save(path, ImageEnhance.Brightness(picture).enhance(0.75), box),
    "grey": lambda path, picture, box: save(path, picture.convert("L"), box),
    "mirrored": lambda path, picture, box: save(path, ImageOps.mirror(picture), (1 - box[0], *box[1:])),
    "turned": lambda path, picture, box: save(path, picture.rotate(90), (box[1], 1 - box[0], box[3], box[2])),
    "labelled anew": lambda path, picture, _: save(path, picture, (0.5, 0.5, 0.05, 0.05)),
}


@pytest.mark.usefixtures("cli")
def test_near_copies_stay_on_one_side():
    for seed, make_copy in enumerate([*COPIES.values()] * 4):
        make_copy(f"data/other_{seed * 7 % 32}_of_{seed}.jpg", *photo(f"data/photo_of_{seed}.png", seed))
    train, val = ({Path(name).stem.rpartition("_")[2] for name in names} for names in names_by_split("data"))
    assert (train & val, len(val) > 1) == (set(), True)
    assert leaks("data") == []


@pytest.mark.parametrize("kind", COPIES)
def test_a_near_copy_in_another_split_is_reported_with_its_original(cli, kind):
    photos("data/train", range(6))
    photos("data/val", range(6, 9))
    COPIES[kind]("data/val/other.jpg", *photo("data/train/original.png", 99))
    warning = cli("check", "data").err.partition("Validation images are also training images")[2]
    assert re.match(r".*\(1\):\n.*other\.jpg = .*original\.png\n", warning)


@pytest.mark.parametrize(
    "name",
    ["clip{}_frame{:03}.png", "video_{}/{}.png", "cam{}_mp4-{}_jpg.rf.0f.png", "take{}-{:04}.png", "IMG_{}{:02}.png"],
)
@pytest.mark.usefixtures("cli")
def test_the_frames_of_a_clip_stay_on_one_side(name):
    clip_of = {}
    for seed in range(5):
        clip(lambda frame, seed=seed: Path("data", name.format(seed, frame)), seed)
        clip_of |= {Path("data", name.format(seed, frame)).absolute(): seed for frame in range(12)}
    dataset = load_dataset(Path("data"), ("train", "val"))
    assert list(Counter(clip_of[record.path] for record in dataset.splits["val"]).values()) == [12]
    assert leaks("data") == []


@pytest.mark.parametrize(
    ("first", "second", "is_clip"),
    [
        ("a/clip1_frame001.jpg", "b/clip1_frame002.jpg", True),
        ("a/clip1_frame001.jpg", "a/clip2_frame002.jpg", False),
        ("a/frame_000001.PNG", "a/frame_000002.PNG", True),
        ("a/frame_000001.PNG", "b/frame_000001.PNG", False),
        ("VID_20240101.mp4_17.jpg", "VID_20240101.mp4_18.jpg", True),
        ("MVI_20011_img00001.jpg", "MVI_20011_img00002.jpg", True),
        ("seq-03/000001.jpg", "seq-03/000002.jpg", True),
        ("seq-03/000001.jpg", "seq-04/000002.jpg", False),
        ("train/video1/1.jpg", "val/video1/2.jpg", True),
        ("train/video1/1.jpg", "val/video1/1.jpg", False),
        ("video1/images/1.jpg", "video1/images/2.jpg", True),
        ("train/images/frame_1.jpg", "valid/images/frame_2.jpg", True),
        ("walk/frame_1.jpg", "run/frame_2.jpg", False),
        ("walk_frame_0012_0.48s.jpg", "walk_frame_0013_0.52s.jpg", True),
        ("frame_0012_cam1.jpg", "frame_0013_cam1.jpg", True),
        ("frame_0012_video1.jpg", "frame_0013_video2.jpg", False),
        ("IMG_0001.jpg", "IMG_0002.jpg", False),
        ("raccoon-12.jpg", "raccoon-13.jpg", False),
        ("BloodImage_00012.jpg", "BloodImage_00013.jpg", False),
        ("covid19_1.jpg", "covid19_2.jpg", False),
        ("wireframe_1.jpg", "wireframe_2.jpg", False),
    ],
)
def test_names_that_make_a_clip(first, second, is_clip):
    assert (([0, 1], True) in numbered_series([Path(first), Path(second)])) == is_clip


@pytest.mark.parametrize(
    ("first", "second", "are_copies"),
    [
        ("train/cat_jpg.rf.0a.jpg", "val/cat_jpg.rf.1b.jpg", True),
        ("cat.JPG", "cat_JPG.rf.1b.jpg", True),
        ("cat_jpg.rf.0a.jpg", "cat_jpg-rf-0a_jpg.rf.1b.jpg", True),
        ("cat.jpg", "cat_aug3.jpg", True),
        ("cat.jpg", "aug_3_cat.jpg", True),
        ("cat.jpg", "cat_flip_rot15.jpg", True),
        ("P0001__1024__0___0.png", "P0001__1024__0___824.png", True),
        ("P0001__1024__0___0.png", "P0002__1024__0___0.png", False),
        ("cat_jpg.rf.0a.jpg", "cat2_jpg.rf.0a.jpg", False),
        ("train/1.jpg", "val/1.jpg", False),
        ("cam_aug_12.jpg", "cam_aug_13.jpg", False),
    ],
)
def test_names_that_make_copies(first, second, are_copies):
    assert ((0, 1) in named_copies([Path(first), Path(second)])) == are_copies


@pytest.mark.parametrize("kind", ["large objects", "tiny objects", "plain background", "parts in one place"])
@pytest.mark.usefixtures("cli")
def test_a_fixed_cameras_scenes_are_neither_copies_nor_a_clip(kind):
    rng = np.random.default_rng(0)
    view = np.full((SIDE, SIDE, 3), 90, np.uint8) if kind == "plain background" else backdrop(0)
    corners = rng.permutation([(left, top) for left in range(4, 100, 12) for top in range(4, 100, 12)])
    for number, corner in enumerate(corners):
        path = f"data/{'val' if number % 4 == 0 else 'train'}/cam_{number:03}.png"
        if kind == "parts in one place":
            scene(path, view, (40, 40), 32, backdrop(100 + number, 32))
        else:
            scene(path, view, corner, 3 if kind == "tiny objects" else OBJECT_SIDE)
    assert leaks("data") == []


@pytest.mark.parametrize("name", ["take_{}/frame_{:04}.png", "take_{}/{:04}.png"])
@pytest.mark.usefixtures("cli")
def test_clips_in_folders_may_start_at_any_frame(name):
    for seed in range(5):
        clip(lambda frame, seed=seed: Path("data", name.format(seed, frame + seed)), seed, frames=8)
    val = load_dataset(Path("data"), ("train", "val")).splits["val"]
    assert list(Counter(record.path.parent for record in val).values()) == [8]


@pytest.mark.usefixtures("cli")
def test_only_held_out_images_of_a_part_of_the_training_data_are_unseen(caplog):
    for number in range(60):
        photo(f"data/day{number // 15}/IMG_{number % 15}.png", number)
    whole = load_dataset(Path("data"), ("train", "val"))
    model = Trained(Path("best.pt"), SimpleNamespace(data=whole.source, held_out=held_out_marks(whole)))

    def unseen(data):
        dataset = with_unseen_val(load_all_splits(Path(data), ScanReport()), [model])
        return dataset and [record.path.name for record in dataset.splits["val"]]

    for day in sorted(Path("data").iterdir()):
        held_out = [record.path.name for record in whole.splits["val"] if record.path.parent.name == day.name]
        assert unseen(day) == (held_out or None)
        if len(held_out) > 1:
            assert unseen(shutil.copytree(day, day.name)) == held_out
    for folder, is_warned in (("data/later", True), ("data/test/images", False)):
        photos(folder, range(100, 103))
        caplog.clear()
        assert (unseen(folder), "may have trained" in caplog.text) == (None, is_warned)


def test_one_clip_is_still_split_with_a_warning(cli):
    clip(lambda frame: f"data/frame{frame}.png", 0, frames=15)
    assert "15 images, from frame0.png to frame14.png, are one clip" in cli("check", "data").err
    assert sorted(names_by_split("data")[1]) == ["frame12.png", "frame13.png", "frame14.png"]
    assert "frames of the same clips as training images" in leaks("data")[0]


@pytest.mark.usefixtures("cli")
def test_a_clip_that_is_cut_keeps_each_frame_with_its_copies():
    clip(lambda frame: f"data/frame{frame}.png", 0, frames=5)
    clip(lambda frame: f"data/aug_frame{frame}.png", 1, frames=5)
    assert sorted(names_by_split("data")[1]) == ["aug_frame4.png", "frame4.png"]


@pytest.mark.usefixtures("cli")
def test_unrelated_photos_keep_the_split_of_earlier_releases():
    photos("data", range(30))
    records = load_all_splits(Path("data"), ScanReport()).splits["train"]
    for salt in (b"", b"tuning"):
        new, old = ([record.path for record in divide(records, salt)[1]] for divide in (hold_out, hold_out_ungrouped))
        assert new == old


@pytest.mark.parametrize(("earlier", "later"), [("train", "val"), ("train", "test"), ("val", "test")])
def test_a_leak_between_any_two_splits_is_a_warning_of_every_load(cli, earlier, later):
    for number, split in enumerate(SPLITS):
        photos(f"data/{split}", range(3 * number, 3 * number + 3))
    assert leaks("data") == []
    photo(f"data/{earlier}/clip1_frame1.png", 40)
    photo(f"data/{later}/clip1_frame2.png", 41)
    photo(f"data/{earlier}/cat_jpg.rf.0a.png", 50)
    photo(f"data/{later}/cat_jpg.rf.1b.png", 51)
    photo(f"data/{earlier}/a.png", 52)
    photo(f"data/{later}/b.png", 52)
    expected = leaks("data")
    assert len(expected) == 3
    assert all(leaks("data", (split,)) == expected for split in SPLITS)
    assert all(f"data/{later}/{name}" in cli("check", "data").err for name in ("b.png", "cat_jpg", "clip1_frame2"))


@pytest.mark.usefixtures("cli")
def test_a_second_search_decodes_only_what_has_changed(monkeypatch):
    photos("data/train", range(4))
    photos("data/val", range(4, 6))
    assert leaks("data") == []
    decoded = []
    decode = thumbnails._thumbnail
    monkeypatch.setattr(thumbnails, "_thumbnail", lambda record: decoded.append(record.path.name) or decode(record))
    with monkeypatch.context() as patch:
        patch.setattr(relatives, "_search", None)
        assert leaks("data") == []
    photo("data/val/IMG_0005.png", 0)
    assert (len(leaks("data")), decoded) == (1, ["IMG_0005.png"])
    for file in thumbnails.cache_file("any", "").parent.glob("[rt]*-*.npz"):
        file.write_bytes(file.read_bytes()[:100])
    assert len(leaks("data")) == 1


def test_real_datasets_have_only_their_true_copies(shared):
    expected = {
        "bccd": [["BloodImage_00037", "BloodImage_00038"]],
        "coco-val": [],
        "raccoon": [
            [f"raccoon-{number}" for number in numbers]
            for numbers in ((11, 116), (120, 83), (21, 45), (50, 52, 74), (65, 98))
        ],
    }
    for name, copies in expected.items():
        splits = list(load_all_splits(shared / "datasets" / name, ScanReport()).splits.values())
        stems = np.array([record.path.stem for split in splits for record in split])
        groups = relatives.find_relatives(splits).clips
        assert sorted(sorted(stems[groups == key]) for key, count in Counter(groups).items() if count > 1) == copies


@pytest.mark.parametrize("seed", range(3))
def test_convert_splits_by_shares_classes_and_groups(cli, seed):
    for number in range(40):
        photo(f"data/IMG_{number}.png", number, class_id=(number >= 27) + (number >= 37))
    for number in range(5):
        clip(lambda frame, number=number: f"data/clip{number}_frame{frame}.png", number, frames=4)
    command = ["convert", "data", "--to", "coco", "--split", "8:1:1"]
    outcome = cli(*command, "--seed", seed, "--out", "out")
    assert ("48 train, 6 val, 6 test" in outcome.out, "too high" in outcome.err) == (True, False)
    names = []
    for split, middling in zip(SPLITS, (8, 1, 1), strict=True):
        coco = COCO(f"out/annotations/instances_{split}.json")
        assert [len(coco.getImgIds(catIds=[category])) for category in (2, 3)] == [middling, 1]
        assert sorted(coco.imgs) == list(range(1, len(coco.imgs) + 1))
        assert all(Path("out/images", split, image["file_name"]).is_file() for image in coco.imgs.values())
        names += {image["file_name"].partition("_frame")[0] for image in coco.imgs.values()}
    assert len(names) == len(set(names)) == 45
    cli(*command, "--seed", seed, "--out", "again")
    cli(*command, "--seed", seed + 1, "--out", "other")
    assert snapshot("again") == snapshot("out") != snapshot("other")


def test_convert_cuts_one_clip_in_order_and_pools_given_splits(cli):
    clip(lambda frame: f"data/{SPLITS[frame % 2]}/frame{frame}.png", 0, frames=10)
    assert "one clip" in cli("convert", "data", "--to", "yolo", "--split", "0.6:0.2:0.2", "--out", "out").err
    held_out = sorted(sorted(snapshot(f"out/images/{split}")) for split in ("val", "test"))
    assert held_out == [["frame6.png", "frame7.png"], ["frame8.png", "frame9.png"]]
    assert "8 train, 2 test" in cli("convert", "data", "--to", "yolo", "--split", "80:0:20", "--out", "two").out


def test_convert_refuses_what_it_cannot_split(refused):
    photos("data/images/train", range(2))
    Path("data.yaml").write_text("train: data/images/train\nnames: [a]")
    command = ["convert", "data.yaml", "--to", "yolo", "--out"]
    for shares in ("8", "8:1:1:1", "a:b", "0:1:1", "1:0", "8:-1:3", "1:nan", "1:inf"):
        refused([*command, "out", "--split", shares], "--split", "8:1:1")
    refused([*command, "out", "--split", "8:1:1"], "too few labelled images")
    refused([*command, "out", "--seed", 1], "--seed", "--split")
    refused([*command, "data/images/copy"], "inside the dataset")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with no splits in `data`, and a run on it with its export in `exp`."""
    import ioulab

    folder = tmp_path_factory.mktemp("trained")
    for seed in range(5):
        clip(lambda frame, seed=seed: folder / f"data/video{seed}/{frame}.png", seed, frames=4)
    run = ioulab.train(data=folder / "data", imgsz=64, epochs=1, noplots=True, device="cpu", project=folder)
    ioulab.export(run.best, imgsz=64)
    return folder


def scored(cli, weights, data, *flags):
    """Returns the corners of the boxes in the images that val scored, which tell the images apart."""
    from ioulab.evaluation import job

    corners = []
    match_split = job.match_split

    def spy(predictor, dataset, split, *others):
        corners.extend(tuple(record.boxes[0, :2] * SIDE // record.size) for record in dataset.splits[split])
        return match_split(predictor, dataset, split, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "match_split", spy)
        patch.setattr(job.report, "draw_all", lambda *_: None)
        outcome = cli("val", "--weights", weights, "--data", data, *flags)
    assert outcome.code == 0, outcome
    return sorted(corners)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["best.pt", "best.onnx"])
def test_val_scores_the_runs_own_images_wherever_they_go(cli, trained, model):
    weights = shutil.copy(trained / "exp/weights" / model, ".")
    held_out = scored(cli, weights, trained / "data")
    (video,) = {Path(line).parent.name for line in (trained / "exp/val_images.txt").read_text().splitlines()}
    assert held_out == [(10 + 3 * frame, 10 + 9 * int(video[-1])) for frame in range(4)]
    assert len(scored(cli, weights, trained / "data", "--task", "train")) == 16

    for number, image in enumerate(sorted(trained.glob("data/*/*.png"), reverse=True)):
        box = image.with_suffix(".txt").read_text().split()[1:]
        save(f"saved_again/{image.parent.name}/{image.stem}.jpg", Image.open(image).resize((256, 256)), box)
        save(f"renamed/{number}.png", Image.open(image), box)
    photos("saved_again/more", range(10))
    assert scored(cli, weights, "saved_again") == scored(cli, weights, "renamed") == held_out


@pytest.mark.slow
def test_val_scores_all_of_another_folder_even_with_the_same_names(cli, trained):
    for number in range(20):
        photo(f"data/video{number // 4}/{number % 4}.png", number)
    for task in ("val", "train"):
        assert len(scored(cli, trained / "exp/weights/best.pt", "data", "--task", task)) == 20


@pytest.mark.slow
def test_val_reports_a_leak_into_the_test_split(cli, trained):
    photos("data/train", range(3))
    photos("data/val", range(3, 6))
    shutil.copytree("data/train", "data/test")
    outcome = cli("val", "--weights", trained / "exp/weights/best.onnx", "--data", "data", "--task", "test")
    assert re.search(r"Test images are also training images.*\(3\):\n.*IMG_0000.png = ", outcome.err)


@pytest.mark.slow
def test_val_says_when_it_scores_a_train_split(cli, trained):
    photos("data/train", range(2))
    photos("data/test", range(2, 4))
    outcome = cli("val", "--weights", trained / "exp/weights/best.onnx", "--data", "data", "--task", "speed")
    assert re.search("2 images of its train split are scored.*--task test", outcome.err)


@pytest.mark.slow
def test_convert_refuses_the_pictures_of_detect(cli, refused, trained):
    detect = ["detect", "--weights", trained / "exp/weights/best.onnx", "--source", trained / "data/video0"]
    cli(*detect, "--save-txt", "--conf", 0.0001, "--max-det", 2)
    refused(["convert", "runs/detect/exp", "--to", "coco", "--out", "out"], "boxes painted on", "original photos")
    Path("data.yaml").write_text("train: runs/detect/exp\nnames: [a]")
    refused(["convert", "data.yaml", "--to", "coco", "--out", "out"], "boxes painted on")
    for image in trained.glob("data/video0/*.png"):
        shutil.copy(image, "runs/detect/exp")
    assert cli("convert", "runs/detect/exp", "--to", "coco", "--out", "out").code == 0
