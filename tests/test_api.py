import io
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import matplotlib as mpl
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from test_detection import RUN

import ioulab
from ioulab.datasets.yolo import yolo_text
from ioulab.imaging import fonts
from ioulab.imaging.drawing import Marks, annotate
from ioulab.imaging.images import read_image, read_size


@pytest.fixture(scope="module")
def detector(demo_weights):
    return ioulab.load(demo_weights)


def turned(picture, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return picture, {"exif": exif}


FORMS = {
    "plain.jpg": lambda picture: (picture, {}),
    "grey.jpg": lambda picture: (picture.convert("L"), {}),
    "cmyk.jpg": lambda picture: (picture.convert("CMYK"), {}),
    "cmyk.tif": lambda picture: (picture.convert("CMYK"), {}),
    "alpha.png": lambda picture: (picture.convert("RGBA"), {}),
    "grey-alpha.png": lambda picture: (picture.convert("LA"), {}),
    "palette.png": lambda picture: (picture.quantize(), {}),
    "bits.bmp": lambda picture: (picture.convert("1"), {}),
    "照片 é.webp": lambda picture: (picture, {}),
    **{f"turned{n}.jpg": lambda picture, n=n: turned(picture, n) for n in range(2, 9)},
    **{f"turned.{suffix}": lambda picture: turned(picture, 6) for suffix in ("png", "webp", "tiff", "avif")},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_kind_of_picture_gives_detect_pys_boxes_from_every_kind_of_input(
    cli, detector, demo_weights, val_images, name
):
    picture, options = FORMS[name](Image.open(val_images / "val0000.jpg"))
    picture.save(name, **options)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(name)).convert("RGB"))
    assert np.array_equal(read_image(Path(name)), upright)
    assert read_size(Path(name)) == upright.shape[1::-1]
    assert cli("detect", "--weights", demo_weights, "--source", name, "--save-conf").code == 0
    label = RUN / "labels" / Path(name).with_suffix(".txt")
    for result in (*detector([name, Path(name), Image.open(name), upright]), next(detector.stream(name))):
        text = yolo_text(result.boxes, result.classes, upright.shape[1::-1], result.scores)
        assert text == (label.read_text() if label.exists() else "")
    assert read_size(RUN / name) == upright.shape[1::-1]


@pytest.mark.parametrize(("suffix", "white", "dtype"), [("png", 65535, "u2"), ("tif", 4095, "u2"), ("tif", 1, "f4")])
def test_deep_pictures_are_scaled_from_the_bits_that_they_use(tmp_path, suffix, white, dtype):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    Image.fromarray((grey * (white / 255) + (white > 1) / 2).astype(dtype)).save(path := tmp_path / f"deep.{suffix}")
    assert np.array_equal(read_image(path), np.dstack([grey] * 3))


def test_a_result(detector, val_images, tmp_path):
    result = detector(val_images / "val0000.jpg")
    first = result.rows()[0]
    assert len(result) == len(result.rows()) == len(result.names) > 0
    assert [first[key] for key in ("x1", "y1", "x2", "y2", "score")] == [*result.boxes[0], result.scores[0]]
    assert first["name"] == detector.names[first["class_id"]]
    assert first["name"] in repr(result)
    assert np.array_equal(read_image(result.save(tmp_path / "new/drawn.png")), result.plot())
    assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), result.plot())
    assert not np.array_equal(result.plot(), result.image)


def test_threads_share_a_detector(detector, tiny_data):
    paths = sorted(tiny_data.parent.glob("images/train/*")) * 3
    with ThreadPoolExecutor(6) as pool:
        assert [result.rows() for result in pool.map(detector, paths)] == [result.rows() for result in detector(paths)]


def test_bad_input_raises(detector, demo_weights, val_images):
    for call, message in [
        (lambda: detector("nowhere.jpg"), "no such file"),
        (lambda: detector(val_images), r"use stream\(\)"),
        (lambda: detector(np.zeros((3, 64, 64))), "height, width"),
        (lambda: detector(None), "RGB array"),
        (lambda: ioulab.load(demo_weights, conf=2), "at most 1"),
        (lambda: ioulab.load(demo_weights, nms="soft", iou=0.5), "no threshold"),
        (lambda: ioulab.train(epoch=3), "Did you mean 'epochs'"),
        (lambda: ioulab.train(hyp={"box_loss": "nope"}), "unknown box loss"),
    ]:
        with pytest.raises(ioulab.IoULabError, match=message):
            call()


@pytest.mark.slow
def test_train_and_val_return_results_and_leave_the_process_alone(cli, tiny_data, capsys):
    def state():
        loggers = [(log.level, log.handlers[:]) for log in (logging.root, logging.getLogger("ioulab"))]
        return loggers, repr(mpl.rcParams), torch.get_rng_state().tolist(), torch.get_num_threads()

    before, rows = state(), []
    trained = ioulab.train(data=tiny_data, img=64, epochs=2, hyp={"box_loss": "eiou"}, on_epoch=rows.append)
    one, (other,) = ioulab.val(trained.best), ioulab.val([trained.best])
    assert [row["epoch"] for row in rows] == [0, 1]
    assert (one.loss, one.metrics.coco) == ("v5 eiou", trained.metrics.coco) == (other.loss, other.metrics.coco)
    assert state() == before
    assert capsys.readouterr().out == ""


def test_names_with_no_font_are_spelt_out_and_not_drawn_as_boxes(monkeypatch):
    assert fonts.legible("кошка é")[0] == "кошка é"
    monkeypatch.setattr(fonts, "_font_with", lambda characters: None if characters else fonts._usual_font())
    marks = [Marks.of_objects(np.array([[5.0, 30, 60, 60]]), np.array([0]), [name]) for name in ("红色", "HongSe")]
    assert np.array_equal(*(annotate(np.zeros((99, 99, 3), np.uint8), one) for one in marks))


def test_a_folder_streams_in_order(detector, val_images, tmp_path):
    shutil.copytree(val_images, tmp_path / "photos")
    assert [Path(result.source).name for result in detector.stream(tmp_path / "photos")] == sorted(
        path.name for path in val_images.iterdir()
    )


def test_twelve_bit_colour_a_hot_pixel_and_overshoot_darken_nothing(detector, val_images, tmp_path):
    pixels = read_image(val_images / "val0000.jpg")
    deep = (pixels * (4095 / 255)).round().astype(np.uint16)
    cv2.imwrite(str(tmp_path / "deep.png"), deep[..., ::-1])
    assert np.array_equal(read_image(tmp_path / "deep.png"), pixels)
    deep[0, 0] = 65535
    assert np.array_equal(detector(deep).image[1:], pixels[1:])
    assert detector(pixels / 250).image.mean() == pytest.approx(pixels.mean(), rel=0.03)
