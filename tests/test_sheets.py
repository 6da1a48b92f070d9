from pathlib import Path

import numpy as np
import pytest

from ioulab.datasets.records import Record
from ioulab.datasets.shapes import draw_dataset
from ioulab.evaluation.confident_mistakes import confident_mistakes
from ioulab.evaluation.contact_sheets import draw_worst
from ioulab.evaluation.matching import Matching
from ioulab.imaging import drawing
from ioulab.imaging.caption_layout import MOST_HIDDEN
from ioulab.imaging.drawing import CAPTIONS_SHARE, Marks, Panel, annotate, class_colour, sample_sheet
from ioulab.imaging.images import read_image, write_image
from ioulab.imaging.sample_choice import MOST_SHEET_IMAGES, SHEET_IMAGES, choose_samples
from ioulab.utils.boxes import Detections, areas

NAMES = ("airplane", "car", "a class with a long name")


@pytest.mark.parametrize("seed", range(20))
def test_the_samples_hold_every_class(seed):
    rng = np.random.default_rng(seed)
    class_count = rng.integers(1, 60)
    image_classes = [rng.zipf(1.5, rng.integers(0, 6)) % class_count for _ in range(rng.integers(1, 300))]
    chosen = choose_samples(image_classes)
    assert chosen == sorted(set(chosen))
    assert len(chosen) >= min(SHEET_IMAGES, len(image_classes))
    assert set(np.concatenate([image_classes[index] for index in chosen])) == set(np.concatenate(image_classes))


def test_a_sheet_grows_only_for_its_classes_and_only_to_the_limit():
    assert len(choose_samples([np.array([index % 3]) for index in range(500)])) == SHEET_IMAGES
    assert len(choose_samples([np.array([index]) for index in range(500)])) == MOST_SHEET_IMAGES
    assert choose_samples([np.zeros(0, int)] * 3) == [0, 1, 2]


@pytest.mark.slow
def test_the_sheets_of_check_train_and_val_show_a_rare_class(cli, monkeypatch):
    data = draw_dataset(Path("data"), {"train": 40, "val": 20})
    for split in ("train", "val"):
        for path in Path("data/labels", split).iterdir():
            class_id = 1 if path.stem.endswith("0018") else 0
            path.write_text(f"{class_id} 0.5 0.5 0.4 0.4")
    legends = []
    monkeypatch.setattr(drawing, "_legend_rows", lambda legend, _width: legends.append(legend) or [])
    assert cli("check", data).code == 0
    assert cli("train", "--data", data, "--img", 64, "--epochs", 1, "--batch-size", 2, "--device", "cpu").code == 0
    check, first_batch, _, _, val_labels, *_ = legends
    for legend in (check, first_batch, val_labels):
        assert set(legend.values()) == {class_colour(0), class_colour(1)}


def caption_pixels(side, found):
    """Return where the captions lie, by drawing with and without them."""
    blank = np.full((side, side, 3), 1, np.uint8)
    with_captions = annotate(blank, Marks.of_detections(found, NAMES))
    return (with_captions != annotate(blank, Marks.of_objects(found.boxes, found.classes, ["", "", ""]))).any(axis=2)


@pytest.mark.parametrize("seed", range(30))
def test_captions_hide_no_object(seed):
    rng = np.random.default_rng(seed)
    side = rng.choice([200, 640])
    count = rng.choice([3, 30, 150])
    sizes = rng.integers(4, rng.choice([15, 40, 120]), (count, 2))
    starts = rng.integers(0, side - sizes)
    boxes = np.hstack((starts, starts + sizes))
    is_covered = caption_pixels(side, Detections(boxes.astype(float), rng.random(count), rng.integers(0, 3, count)))
    assert is_covered.mean() < 2 * CAPTIONS_SHARE
    for left, top, right, bottom in boxes:
        assert is_covered[top:bottom, left:right].mean() <= MOST_HIDDEN


def test_a_box_with_room_has_its_whole_caption_above_it_and_a_crowd_has_its_name_once(monkeypatch):
    lone = Detections(np.array([[50.0, 100, 58, 108]]), np.array([0.9]), np.array([0]))
    rows, columns = caption_pixels(200, lone).nonzero()
    assert (columns.min(), rows.max()) == (50, 99)
    texts = []
    tag = drawing._tag
    monkeypatch.setattr(drawing, "_tag", lambda text, *style: texts.append(text) or tag(text, *style))
    starts = np.indices((8, 8)).reshape(2, -1).T * 80.0
    caption_pixels(640, Detections(np.hstack((starts, starts + 50)), np.full(64, 0.5), np.arange(64) // 63))
    assert texts[:2] == [("airplane", "0.50"), ("car", "0.50")]
    assert set(texts[2:]) == {("", "0.50")}


def test_a_box_at_the_images_corner_has_all_four_lines():
    drawn = annotate(np.zeros((200, 200, 3), np.uint8), Marks.plain(np.array([[180.0, 180, 200, 200]]), (9, 9, 9)))
    assert drawn[(180, 199, 190, 190), (190, 190, 180, 199)].all()


def test_a_name_that_ends_like_a_score_stays_whole(monkeypatch):
    names = ("0.10", "0.50", "bolt 1.25", "bolt 1.50")
    texts = []
    tag = drawing._tag
    monkeypatch.setattr(drawing, "_tag", lambda text, *style: texts.append(text) or tag(text, *style))
    starts = np.indices((2, 2)).reshape(2, -1).T * 100.0 + 30
    marks = Marks.of_objects(np.hstack((starts, starts + 50)), np.arange(4), names)
    sample_sheet([Panel(np.zeros((240, 240, 3), np.uint8), marks)])
    assert texts == [(name, "") for name in names] * 2  # at the boxes, and in the legend


def test_a_few_small_objects_in_a_phones_photo_show_without_zooming_in():
    starts = np.array([[500.0, 500], [1500, 900], [2500, 2000]])
    is_caption = caption_pixels(3500, Detections(np.hstack((starts, starts + 70)), np.full(3, 0.5), np.zeros(3, int)))
    caption_height = is_caption[:600].any(axis=1).sum()
    assert caption_height * 1000 / 3500 > 12  # on a screen that is 1,000 pixels high


def test_the_worst_sheet_finds_each_kind_of_label_error_beside_crowded_images(tmp_path):
    image = tmp_path / "image.jpg"
    write_image(image, np.zeros((300, 400, 3), np.uint8))
    records = []
    detections = []

    def add(labels, found):
        """Add an image whose rows are x1, y1, x2, y2 and the class, and for a detection then the score."""
        labels = np.reshape(labels, (-1, 5)).astype(float)
        found = np.reshape(found, (-1, 6)).astype(float)
        no = np.zeros(len(labels), bool)
        classes = labels[:, 4].astype(int)
        records.append(Record(image, (400, 300), labels[:, :4], classes, no, no, areas(labels), id=len(records)))
        detections.append(Detections(found[:, :4], found[:, 5], found[:, 4].astype(int)))

    box = (100, 100, 160, 160)
    tiny_labels = [(left, 0, left + 5, 5, 0) for left in range(0, 300, 10)]
    for _ in range(30):  # each has tiny objects that the model never finds, and a doubtful detection
        add([(*box, 0), *tiny_labels], [(*box, 0, 0.9), (300, 200, 340, 240, 0, 0.4)])
    add([], [(*box, 0, 0.8)])
    add([(*box, 1)], [(*box, 0, 0.8)])
    add([(80, 80, 180, 180, 0)], [(*box, 0, 0.8)])
    add([(*box, 0)], [])
    matching = Matching(records, detections, 2)
    mistakes = confident_mistakes(matching, matching.matches.fp, matching.matches.object_scores == 0, 4)
    found = [(mistake.kind, mistake.image) for mistake in mistakes]
    assert found == [("false", 30), ("wrong class", 31), ("misplaced", 32), ("missed", 33)]
    draw_worst(tmp_path / "worst.png", matching, NAMES, 0.25)
    assert read_image(tmp_path / "worst.png").shape[1] == 5 * 388
