"""Drawing boxes and labels on images."""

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
WHITE = (255, 255, 255)
BLACK = (0, 0, 0)
CHARCOAL = (36, 36, 40)
SCORE = re.compile(r"\d\.\d\d")
SHEET_SIDE = 1920  # pixels, as are the four sizes below
PANEL_SIDE = 640
TITLE_HEIGHT = 22
TITLE_FONT_SIZE = 14
GUTTER = 4
LONGEST_LABEL = 100  # characters


@dataclass(frozen=True)
class Marks:
    """The boxes to draw on one image, the most important first."""

    boxes: Floats
    colours: Sequence[Colour]
    labels: Sequence[str]  # "" for none

    @classmethod
    def of_objects(cls, boxes: Floats, classes: Ints, names: Sequence[str]) -> "Marks":
        """Return marks for ground-truth boxes, each labelled with its class."""
        class_ids = classes.tolist()
        colours = [class_colour(class_id) for class_id in class_ids]
        return cls(boxes, colours, [names[class_id] for class_id in class_ids])

    @classmethod
    def of_detections(cls, found: Detections, names: Sequence[str], label: str = "{name} {score:.2f}") -> "Marks":
        """Return marks for detections. `label` is a format string, which may use `name` and `score`."""
        pairs = zip(found.classes, found.scores, strict=True)
        labels = [label.format(name=names[class_id], score=score) for class_id, score in pairs]
        colours = [class_colour(class_id) for class_id in found.classes.tolist()]
        return cls(found.boxes, colours, labels)


@dataclass(frozen=True)
class Panel:
    """One cell of a contact sheet: an image, its marks and a title."""

    pixels: Pixels
    marks: Marks
    title: str = ""

    @classmethod
    def shrunk(cls, pixels: Pixels, marks: Marks, title: str) -> "Panel":
        """Return a panel no larger than a sheet shows it, so that a sheet of large images needs little memory."""
        return cls(pixels, marks, title).fitted(PANEL_SIDE)

    def fitted(self, side: int) -> "Panel":
        """Return the panel resized, with its boxes, to fit a square of that side."""
        size = fitted_size(size_of(self.pixels), (side, side))
        zoom = np.divide(size, size_of(self.pixels))
        boxes = self.marks.boxes * np.tile(zoom, 2)
        return Panel(resize(self.pixels, size), Marks(boxes, self.marks.colours, self.marks.labels), self.title)


def class_colour(class_id: int) -> Colour:
    """Return a class's RGB colour, which is the same in every image and chart."""
    if class_id < len(PALETTE):
        return PALETTE[class_id]
    golden_turn = (math.sqrt(5) - 1) / 2  # keeps neighbouring classes far apart in hue
    red, green, blue = colorsys.hsv_to_rgb(class_id * golden_turn % 1, 0.8, 0.95 - 0.2 * (class_id % 2))
    return round(255 * red), round(255 * green), round(255 * blue)


def annotate(pixels: Pixels, marks: Marks, thickness: int | None = None) -> Pixels:
    """Return a copy with the boxes drawn. Labels lie above all boxes, and move aside for more important ones."""
    canvas = pixels.copy()
    side = math.sqrt(pixels.shape[0] * pixels.shape[1])
    if len(marks.boxes):  # in a large image of small objects, labels that suit the image would hide them all
        side = min(side, max(PANEL_SIDE, 7 * math.sqrt(np.median(areas(marks.boxes)))))
    font_size = max(11, round(side / 45), 4 * (thickness or 0))
    thickness = thickness or math.ceil(side / 360)
    corners = marks.boxes.round().astype(int).tolist()
    for (left, top, right, bottom), colour in zip(corners[::-1], marks.colours[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, thickness)
    tag_boxes = np.zeros((0, 4), int)
    tags = []
    for box, colour, label in zip(corners, marks.colours, marks.labels, strict=True):
        if label:
            tag = _tag(label, colour, font_size)[: canvas.shape[0], : canvas.shape[1]]
            tags.append(tag)
            tag_boxes = np.vstack((tag_boxes, _tag_box(box, thickness // 2, tag, canvas, tag_boxes)))
    for (left, top, right, bottom), tag in zip(tag_boxes[::-1], tags[::-1], strict=True):
        canvas[top:bottom, left:right] = tag
    return canvas


def _tag_box(box: list[int], outset: int, tag: Pixels, canvas: Pixels, taken: Ints) -> Ints:
    """Choose where a box's tag goes: above the box, inside its top or below it, whichever hides least of `taken`."""
    left, top, _, bottom = box
    size = np.array(size_of(tag))
    starts = np.array([(left - outset, tag_top) for tag_top in (top - size[1], top, bottom)])
    starts = starts.clip(0, size_of(canvas) - size)
    overlaps = np.minimum((starts + size)[:, None], taken[:, 2:]) - np.maximum(starts[:, None], taken[:, :2])
    hidden_areas = overlaps.clip(0).prod(axis=2).sum(axis=1)
    start = starts[hidden_areas.argmin()]
    return np.concatenate((start, start + size))


_font = lru_cache(maxsize=32)(ImageFont.truetype)


@lru_cache(maxsize=1024)
def _tag(text: str, background: Colour, font_size: int) -> Pixels:
    """Return the image of a label's text on its background."""
    line = " ".join(text.split())[:LONGEST_LABEL]
    # A name and a score are cached apart: each comes again and again, and their pairs seldom do.
    name, _, score = line.rpartition(" ")
    parts = (name, f" {score}") if SCORE.fullmatch(score) else (line,)
    margin = max(2, font_size // 4)
    cover = np.hstack([_lettering(part, font_size) for part in parts])
    cover = np.pad(cover, ((0, 0), (margin, margin)))
    return np.asarray(_shades(background).take(cover, axis=0))


@lru_cache(maxsize=4096)
def _lettering(text: str, font_size: int) -> Pixels:
    """Return the (height, width) share of each pixel that the text covers, from 0 to 255."""
    text, font_file = legible(text)
    font = _font(font_file, font_size)
    cover = Image.new("L", (math.ceil(font.getlength(text)), round(font_size * 1.3)))
    ImageDraw.Draw(cover).text((0, font_size), text, 255, font, anchor="ls")
    return np.asarray(cover)


@lru_cache(maxsize=1024)
def _shades(background: Colour) -> Pixels:
    """Return (256, 3) colours, from the background to the ink that shows best on it."""
    brightness = np.dot(background, (0.299, 0.587, 0.114))
    ink = BLACK if brightness > 145 else WHITE
    return np.asarray(np.linspace(background, ink, 256).round(), np.uint8)


def contact_sheet(panels: Sequence[Panel], side: int = PANEL_SIDE) -> Pixels:
    """Draw the panels in a grid, each under its title."""
    columns = math.ceil(math.sqrt(len(panels)))
    panels = [panel.fitted(min(side, SHEET_SIDE // columns)) for panel in panels]
    title_height = TITLE_HEIGHT if any(panel.title for panel in panels) else 0
    widest, tallest = np.max([size_of(panel.pixels) for panel in panels], axis=0)
    cell_width = widest + GUTTER
    cell_height = title_height + tallest + GUTTER
    rows = math.ceil(len(panels) / columns)
    sheet = np.full((rows * cell_height, columns * cell_width, 3), CHARCOAL, np.uint8)
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left = column * cell_width
        cell = sheet[row * cell_height :, left : left + widest]
        if panel.title:
            _paste(cell[2:], _tag(panel.title, CHARCOAL, TITLE_FONT_SIZE))
        _paste(cell[title_height:], annotate(panel.pixels, panel.marks, 2))
    return sheet


def _paste(canvas: Pixels, pixels: Pixels) -> None:
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels[: canvas.shape[0], : canvas.shape[1]]
