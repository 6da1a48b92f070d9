"""Drawing boxes and labels on images."""

import colorsys
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ioulab.imaging.caption_layout import CaptionLayout
from ioulab.imaging.fonts import legible
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of
from ioulab.utils.boxes import Detections, Floats, Ints, Size, areas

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
CAPTIONS_SHARE = 0.1  # of an image; captions that need more would hide what has no box, so they repeat no name
TINY_BOX = 24  # pixels, as are the six sizes below; boxes with a shorter side get the thinnest line
SHEET_SIDE = 1920
PANEL_SIDE = 640
LEAST_PANEL_SIDE = 384  # a sheet with more panels than fit at this size gets more rows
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

    @classmethod
    def plain(cls, boxes: Floats, colour: Colour, label: str = "") -> "Marks":
        """Return marks that all have one colour and one label."""
        return cls(boxes, [colour] * len(boxes), [label] * len(boxes))

    def __add__(self, other: "Marks") -> "Marks":
        boxes = np.concatenate((self.boxes, other.boxes))
        return Marks(boxes, [*self.colours, *other.colours], [*self.labels, *other.labels])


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
    """Return a copy with the boxes drawn. A caption that would hide an object is cut to its score, or left out."""
    canvas = pixels.copy()
    if not len(marks.boxes):
        return canvas
    box_side = _usual_side(marks.boxes)
    # In a large image of small objects, captions that suit the image would find no room.
    side = min(math.sqrt(pixels.shape[0] * pixels.shape[1]), max(PANEL_SIDE, 7 * box_side))
    font_size = max(11, round(side / 45), 4 * (thickness or 0))
    thickness = thickness or (math.ceil(side / 360) if box_side >= TINY_BOX else 1)
    corners = marks.boxes.round().astype(int)
    for (left, top, right, bottom), colour in zip(corners[::-1].tolist(), marks.colours[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, thickness)
    layout = CaptionLayout(corners.clip(0, size_of(canvas) * 2), size_of(canvas), thickness // 2)
    _draw_captions(canvas, marks, layout, font_size)
    return canvas


def _usual_side(boxes: Floats) -> float:
    return math.sqrt(max(statistics.median(areas(boxes).tolist()), 0))


def _draw_captions(canvas: Pixels, marks: Marks, layout: CaptionLayout, font_size: int) -> None:
    """Draw the captions that have room. Each name is written once before any is repeated."""

    def draw(index: int, text: str) -> int:
        """Draw a caption if it has room, and return the number of pixels that it covers."""
        place = layout.place(index, _tag_size(text, font_size))
        if place is None:
            return 0
        left, top, _, _ = place
        _paste(canvas[top:, left:], _tag(text, marks.colours[index], font_size))
        return _tag_area(text, font_size)

    labels = {index: label for index, label in enumerate(marks.labels) if label}
    room = CAPTIONS_SHARE * canvas.shape[0] * canvas.shape[1]
    is_crowded = sum(_tag_area(label, font_size) for label in labels.values()) > room
    named = set()
    for index, label in list(labels.items()):
        name, _ = _name_and_score(label)
        if name not in named and (covered := draw(index, label)):
            named.add(name)
            room -= covered
            del labels[index]
    box_areas = areas(marks.boxes).tolist()
    for index, label in labels.items():
        if room <= 0:
            break
        _, score = _name_and_score(label)
        # A score alone, or a name that is known already, is not worth a caption that dwarfs its box.
        dwarfs_box = _tag_area(score or label, font_size) > box_areas[index]
        covered = 0
        if not is_crowded and (score or not dwarfs_box):
            covered = draw(index, label)
        if not covered and score and not dwarfs_box:
            covered = draw(index, score)
        room -= covered


_font = lru_cache(maxsize=32)(ImageFont.truetype)


@lru_cache(maxsize=4096)
def _name_and_score(label: str) -> tuple[str, str]:
    """Split a label, as one line, into its name and its score. Either may be empty."""
    line = " ".join(label.split())[:LONGEST_LABEL]
    name, _, score = line.rpartition(" ")
    return (name, score) if SCORE.fullmatch(score) else (line, "")


def _letterings(text: str, font_size: int) -> list[Pixels]:
    """Return a label's name and score, lettered apart: each comes again and again, and their pairs seldom do."""
    name, score = _name_and_score(text)
    parts = (name, f" {score}") if name and score else (name or score,)
    return [_lettering(part, font_size) for part in parts]


def _margin(font_size: int) -> int:
    return max(2, font_size // 4)


@lru_cache(maxsize=4096)
def _tag_size(text: str, font_size: int) -> Size:
    letterings = _letterings(text, font_size)
    return sum(lettering.shape[1] for lettering in letterings) + 2 * _margin(font_size), len(letterings[0])


def _tag_area(text: str, font_size: int) -> int:
    return math.prod(_tag_size(text, font_size))


@lru_cache(maxsize=1024)
def _tag(text: str, background: Colour, font_size: int) -> Pixels:
    """Return the image of a label's text on its background."""
    letterings = _letterings(text, font_size)
    margin = np.zeros((len(letterings[0]), _margin(font_size)), np.uint8)
    return np.asarray(_shades(background).take(np.hstack([margin, *letterings, margin]), axis=0))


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


def sample_sheet(panels: Sequence[Panel]) -> Pixels:
    """Draw a contact sheet whose legend gives the colour of each name in it."""
    legend = {
        _name_and_score(label)[0]: colour
        for panel in panels
        for label, colour in zip(panel.marks.labels, panel.marks.colours, strict=True)
        if label
    }
    return contact_sheet(panels, legend=dict(sorted(legend.items())))


def contact_sheet(panels: Sequence[Panel], side: int = PANEL_SIDE, legend: Mapping[str, Colour] = {}) -> Pixels:
    """Draw the panels in a grid, each under its title, and the legend below them."""
    columns = min(math.ceil(math.sqrt(len(panels))), SHEET_SIDE // min(side, LEAST_PANEL_SIDE))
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
        has_tiny_boxes = len(panel.marks.boxes) and _usual_side(panel.marks.boxes) < TINY_BOX
        _paste(cell[title_height:], annotate(panel.pixels, panel.marks, 1 if has_tiny_boxes else 2))
    return np.vstack([sheet, *_legend_rows(legend, sheet.shape[1])])


def _legend_rows(legend: Mapping[str, Colour], width: int) -> list[Pixels]:
    rows = []
    left = width
    for text, colour in legend.items():
        tag = _tag(text, colour, TITLE_FONT_SIZE)
        if left + tag.shape[1] > width:
            rows.append(np.full((TITLE_HEIGHT, width, 3), CHARCOAL, np.uint8))
            left = 0
        _paste(rows[-1][:, left:], tag)
        left += tag.shape[1] + GUTTER
    return rows


def _paste(canvas: Pixels, pixels: Pixels) -> None:
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels[: canvas.shape[0], : canvas.shape[1]]
