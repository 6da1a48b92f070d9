"""Boxes and labels on pictures."""

import colorsys
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ioulab.imaging.fonts import legible
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of
from ioulab.utils.boxes import Detections, Floats, Ints, areas

Colour = tuple[int, int, int]
PALETTE: tuple[Colour, ...] = (
    (0, 114, 255),
    (255, 128, 0),
    (0, 190, 110),
    (235, 45, 75),
    (150, 80, 240),
    (0, 200, 225),
    (245, 205, 0),
    (240, 90, 200),
    (140, 200, 30),
    (150, 95, 60),
)
WHITE, BLACK, CHARCOAL = (255, 255, 255), (0, 0, 0), (36, 36, 40)
SCORE = re.compile(r"\d\.\d\d")
SHEET_SIDE, PANEL_SIDE, TITLE_HEIGHT, GUTTER = 1920, 640, 22, 4


@dataclass(frozen=True)
class Marks:
    """Boxes to draw, the most important first."""

    boxes: Floats
    colours: Sequence[Colour]
    labels: Sequence[str]  # "" for none

    @classmethod
    def of_objects(cls, boxes: Floats, classes: Ints, names: Sequence[str]) -> "Marks":
        return cls(boxes, [class_colour(number) for number in classes.tolist()], [names[one] for one in classes])

    @classmethod
    def of_detections(cls, found: Detections, names: Sequence[str], label: str = "{name} {score:.2f}") -> "Marks":
        pairs = zip(found.classes, found.scores, strict=True)
        labels = [label.format(name=names[number], score=score) for number, score in pairs]
        return cls(found.boxes, [class_colour(number) for number in found.classes.tolist()], labels)


@dataclass(frozen=True)
class Panel:
    pixels: Pixels
    marks: Marks
    title: str = ""

    @classmethod
    def shrunk(cls, pixels: Pixels, marks: Marks, title: str) -> "Panel":
        """No larger than a sheet shows it, so that a sheet of large photos stays small in memory."""
        return cls(pixels, marks, title).fitted(PANEL_SIDE)

    def fitted(self, side: int) -> "Panel":
        size = fitted_size(size_of(self.pixels), (side, side))
        boxes = self.marks.boxes * np.divide(size * 2, size_of(self.pixels) * 2)
        return Panel(resize(self.pixels, size), Marks(boxes, self.marks.colours, self.marks.labels), self.title)


def class_colour(number: int) -> Colour:
    if number < len(PALETTE):
        return PALETTE[number]
    golden_turn = (math.sqrt(5) - 1) / 2  # keeps neighbouring classes far apart in hue
    red, green, blue = colorsys.hsv_to_rgb(number * golden_turn % 1, 0.8, 0.95 - 0.2 * (number % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


def annotate(pixels: Pixels, marks: Marks, thickness: int | None = None) -> Pixels:
    """A copy with the boxes drawn. Labels lie above all boxes, and move aside for more important ones."""
    canvas, side = pixels.copy(), math.sqrt(pixels.shape[0] * pixels.shape[1])
    if len(marks.boxes):  # in a large picture of small objects, labels that suit the picture would hide them all
        side = min(side, max(PANEL_SIDE, 7 * math.sqrt(np.median(areas(marks.boxes)))))
    font_size = max(11, round(side / 45), 4 * (thickness or 0))
    thickness = thickness or math.ceil(side / 360)
    corners = marks.boxes.round().astype(int).tolist()
    for (left, top, right, bottom), colour in zip(corners[::-1], marks.colours[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, thickness)
    placed = np.zeros((0, 4), int)
    tags = []
    for box, colour, label in zip(corners, marks.colours, marks.labels, strict=True):
        if label:
            tags.append(_tag(label, colour, font_size)[: canvas.shape[0], : canvas.shape[1]])
            placed = np.vstack((placed, _tag_place(box, thickness // 2, tags[-1], canvas, placed)))
    for (left, top, right, bottom), tag in zip(placed[::-1], tags[::-1], strict=True):
        canvas[top:bottom, left:right] = tag
    return canvas


def _tag_place(box: list[int], outset: int, tag: Pixels, canvas: Pixels, placed: Ints) -> Ints:
    """Above the box, inside its top or below it: the first that hides least of the tags already placed."""
    size = np.array(size_of(tag))
    starts = np.array([(box[0] - outset, top) for top in (box[1] - size[1], box[1], box[3])])
    starts = starts.clip(0, size_of(canvas) - size)
    hidden = np.minimum((starts + size)[:, None], placed[:, 2:]) - np.maximum(starts[:, None], placed[:, :2])
    start = starts[hidden.clip(0).prod(axis=2).sum(axis=1).argmin()]
    return np.concatenate((start, start + size))


_font = lru_cache(maxsize=32)(ImageFont.truetype)


@lru_cache(maxsize=1024)
def _tag(text: str, background: Colour, font_size: int) -> Pixels:
    # A name and a score are set apart: each comes again and again, and their pairs seldom do.
    line = " ".join(text.split())[:100]
    name, _, score = line.rpartition(" ")
    parts = (name, f" {score}") if SCORE.fullmatch(score) else (line,)
    cover = np.pad(np.hstack([_lettering(part, font_size) for part in parts]), ((0, 0), (max(2, font_size // 4),) * 2))
    return np.asarray(_shades(background).take(cover, axis=0))


@lru_cache(maxsize=4096)
def _lettering(text: str, font_size: int) -> Pixels:
    """(height, width): how much of each pixel the ink covers."""
    text, font_file = legible(text)
    font = _font(font_file, font_size)
    cover = Image.new("L", (math.ceil(font.getlength(text)), round(font_size * 1.3)))
    ImageDraw.Draw(cover).text((0, font_size), text, 255, font, anchor="ls")
    return np.asarray(cover)


@lru_cache(maxsize=1024)
def _shades(background: Colour) -> Pixels:
    """(256, 3), from it to the ink that shows best on it."""
    ink = BLACK if np.dot(background, (0.299, 0.587, 0.114)) > 145 else WHITE
    return np.asarray(np.linspace(background, ink, 256).round(), np.uint8)


def contact_sheet(panels: Sequence[Panel], side: int = PANEL_SIDE) -> Pixels:
    """The panels in a grid, each under its title."""
    columns = math.ceil(math.sqrt(len(panels)))
    panels = [panel.fitted(min(side, SHEET_SIDE // columns)) for panel in panels]
    title_height = TITLE_HEIGHT if any(panel.title for panel in panels) else 0
    cell_width, cell_height = (
        np.max([size_of(panel.pixels) for panel in panels], axis=0) + np.array((0, title_height)) + GUTTER
    )
    sheet = np.full((math.ceil(len(panels) / columns) * cell_height, columns * cell_width, 3), CHARCOAL, np.uint8)
    for number, panel in enumerate(panels):
        cell = sheet[number // columns * cell_height :, number % columns * cell_width :][:, : cell_width - GUTTER]
        if panel.title:
            _paste(cell[2:], _tag(panel.title, CHARCOAL, 14))
        _paste(cell[title_height:], annotate(panel.pixels, panel.marks, 2))
    return sheet


def _paste(canvas: Pixels, pixels: Pixels) -> None:
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels[: canvas.shape[0], : canvas.shape[1]]
