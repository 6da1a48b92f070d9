"""Thermal, float and transparent images keep what shows in them, and `check` says what decoding changed."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from dataset_cases import jpeg_on_its_side, write
from PIL import Image

from ioulab.imaging.images import from_array, from_pil, read_image

BAR = np.s_[20:30, 10:50]


def with_bar(ground, bar, dtype, noise=0.0, bands=()):
    array = np.full((48, 64, *bands), ground, float)
    array[BAR] = bar
    return (array + np.random.default_rng(0).normal(0, noise, array.shape)).astype(dtype)


def with_pixel(array, value):
    array[0, 0] = value
    return array


FAINT = {
    "thermal.png": with_bar(51_500, 51_750, "u2", noise=20),
    "hot_pixel.png": with_pixel(with_bar(7_500, 7_700, "u2", noise=10), 65_535),
    "celsius.tif": with_bar(21.5, 36.5, "f4", noise=0.3),
    "decibels.tif": with_bar(-22, -8, "f4", noise=1),
    "no_data.tif": with_pixel(with_bar(-22, -8, "f4", noise=1), -3.4e38),
    "not_a_number.tif": with_pixel(with_bar(295, 310, "f4"), np.nan),
    "black_ink.png": with_bar(0, (0, 0, 0, 255), "u1", bands=[4]),
    "white_ink.png": with_bar((255, 255, 255, 0), 255, "u1", bands=[4]),
    "grey_ink.png": with_bar(0, (0, 255), "u1", bands=[2]),
}


def contrast(pixels):
    return abs(pixels[BAR].mean() - pixels[35:].mean())


@pytest.mark.parametrize("name", FAINT)
def test_a_faint_bar_shows_the_same_from_a_file_a_pil_image_and_an_array(tmp_path, name):
    image = Image.fromarray(FAINT[name])
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name)
    assert contrast(pixels) > 100
    assert np.array_equal(from_pil(image), pixels)
    assert np.array_equal(from_array(FAINT[name]), pixels)


def test_thermal_values_saved_as_colour_are_stretched(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([FAINT["thermal.png"]] * 3))
    assert contrast(read_image(tmp_path / "a.png")) > 100


def test_a_small_hot_object_stands_out_from_the_noise():
    array = np.random.default_rng(0).normal(30_000, 10, (512, 640)).astype("u2")
    array[100:104, 100:104] += 400
    pixels = from_array(array)
    assert pixels[101, 101, 0] - pixels[200:].max() > 150


@pytest.mark.parametrize("form", [lambda dark: dark, lambda dark: dark / 255, lambda dark: dark.astype(int)])
def test_a_dark_photo_stays_dark(form):
    dark = with_bar(10, 30, "u1", noise=2, bands=[3])
    assert np.array_equal(from_array(form(dark)), dark)


def test_a_fourth_band_of_infrared_is_not_transparency():
    array = np.random.default_rng(0).integers(0, 256, (48, 64, 4), np.uint8)
    assert np.array_equal(from_array(array), array[..., :3])


def test_check_reports_flat_images_lost_bands_and_turned_images(cli):
    picture = Image.fromarray(with_bar(50, 200, "u1"))
    picture.save("plain.png")
    picture.save("bands.tif", save_all=True, append_images=[picture] * 9)
    picture.save("preview.tif", save_all=True, append_images=[picture.reduce(4)])
    Image.new("RGB", (64, 48), "navy").save("flat.png")
    write(Path("turned.jpg"), jpeg_on_its_side(picture))
    for image in list(Path().iterdir()):
        write(image.with_suffix(".txt"), "0 0.5 0.5 0.5 0.2")
    outcome = cli("check", ".")
    assert outcome.code == 0
    for words, file in {"decode flat": "flat.png", "lose 9 bands": "bands.tif", "EXIF": "turned.jpg"}.items():
        notice, location, *_ = outcome.err.partition(words)[2].splitlines()
        assert notice.endswith("(1):")
        assert location.endswith(file)
    assert outcome.err.count("Images lose") == 1
