"""Drawing boxes and labels on images."""

import colorsys
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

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
CAPTIONS_SHARE = 0.1  # of an image; captions that need more would hide what has no box, so they repeat no name
LINES_PER_SIDE = 12  # a line is never thicker than one such part of the usual box's side
SHEET_SIDE = 1920  # pixels, as are the six sizes below
PANEL_SIDE = 640
LEAST_PANEL_SIDE = 384  # a sheet with more panels than fit at this size gets more rows
PANEL_LINE = 2
TITLE_HEIGHT = 22
TITLE_FONT_SIZE = 14
GUTTER = 4
LONGEST_LABEL = 100  # characters


class Caption(NamedTuple):
    """What is written at a box. Either part may be empty."""

    name: str = ""
    score: str = ""


@dataclass(frozen=True)
class Marks:
    """The boxes to draw on one image, the most important first."""

    boxes: Floats
    colours: Sequence[Colour]
    labels: Sequence[str]  # "" for none
    scores: Sequence[str] = ()  # to write after the labels, if there are any

    @classmethod
    def of_objects(cls, boxes: Floats, classes: Ints, names: Sequence[str]) -> "Marks":
        """Return marks that are each labelled with their class."""
        class_ids = classes.tolist()
        colours = [class_colour(class_id) for class_id in class_ids]
        return cls(boxes, colours, [names[class_id] for class_id in class_ids])

    @classmethod
    def of_detections(cls, found: Detections, names: Sequence[str]) -> "Marks":
        """Return marks for detections, each labelled with its class and its score."""
        marks = cls.of_objects(found.boxes, found.classes, names)
        return dataclasses.replace(marks, scores=[f"{score:.2f}" for score in found.scores])

    @classmethod
    def plain(cls, boxes: Floats, colour: Colour, label: str = "") -> "Marks":
        """Return marks that all have one colour and one label."""
        return cls(boxes, [colour] * len(boxes), [label] * len(boxes))

    @property
    def captions(self) -> list[Caption]:
        """Return each box's label with its score."""
        return [Caption(label, score) for label, score in zip_longest(self.labels, self.scores, fillvalue="")]

    def __add__(self, other: "Marks") -> "Marks":
        boxes = np.concatenate((self.boxes, other.boxes))
        scores = [caption.score for caption in self.captions + other.captions]
        return Marks(boxes, [*self.colours, *other.colours], [*self.labels, *other.labels], scores)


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
        marks = dataclasses.replace(self.marks, boxes=self.marks.boxes * np.tile(zoom, 2))
        return Panel(resize(self.pixels, size), marks, self.title)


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
    side = _side_to_draw_for(size_of(pixels), box_side, len(marks.boxes))
    font_size = max(11, round(side / 45), 4 * (thickness or 0))
    thickness = thickness or min(math.ceil(side / 360), _thickest_line(box_side))
    corners = marks.boxes.round().astype(int)
    lines = corners - (corners == size_of(canvas) * 2)  # a thin line on the image's far edge would lie outside it
    for (left, top, right, bottom), colour in zip(lines[::-1].tolist(), marks.colours[::-1], strict=True):
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, thickness)
    layout = CaptionLayout(corners.clip(0, size_of(canvas) * 2), size_of(canvas), thickness // 2)
    _draw_captions(canvas, marks, layout, font_size)
    return canvas


def _usual_side(boxes: Floats) -> float:
    return math.sqrt(max(statistics.median(areas(boxes).tolist() or [0]), 0))


def _thickest_line(box_side: float) -> int:
    return max(int(box_side / LINES_PER_SIDE), 1)


def _side_to_draw_for(image_size: Size, box_side: float, box_count: int) -> float:
    """Return the side of the square image that the lines and the captions should suit.

    Among many small objects, captions that suit a large image find no room. But a few must show without zooming in.
    """
    image_side = math.sqrt(math.prod(image_size))
    side_per_box = image_side / max(math.sqrt(box_count), 2)
    return min(image_side, max(PANEL_SIDE, 7 * box_side, side_per_box))


def _draw_captions(canvas: Pixels, marks: Marks, layout: CaptionLayout, font_size: int) -> None:
    """Draw the captions that have room. Each name is written once before any is repeated."""

    def draw(index: int, caption: Caption) -> int:
        """Draw a caption if it has room, and return the number of pixels that it covers."""
        place = layout.place(index, _tag_size(caption, font_size))
        if place is None:
            return 0
        left, top, _, _ = place
        _paste(canvas[top:, left:], _tag(caption, marks.colours[index], font_size))
        return _tag_area(caption, font_size)

    captions = {index: caption for index, caption in enumerate(marks.captions) if caption.name or caption.score}
    room = CAPTIONS_SHARE * canvas.shape[0] * canvas.shape[1]
    is_crowded = sum(_tag_area(caption, font_size) for caption in captions.values()) > room
    named = set()
    for index, caption in list(captions.items()):
        if caption.name not in named and (covered := draw(index, caption)):
            named.add(caption.name)
            room -= covered
            del captions[index]
    box_areas = areas(marks.boxes).tolist()
    for index, caption in captions.items():
        if room <= 0:
            break
        shortest = Caption(score=caption.score) if caption.score else caption
        # A score alone, or a name that is known already, is not worth a caption that dwarfs its box.
        dwarfs_box = _tag_area(shortest, font_size) > box_areas[index]
        covered = 0
        if not is_crowded and (caption.score or not dwarfs_box):
            covered = draw(index, caption)
        if not covered and caption.score and not dwarfs_box:
            covered = draw(index, shortest)
        room -= covered


_font = lru_cache(maxsize=32)(ImageFont.truetype)


def _letterings(caption: Caption, font_size: int) -> list[Pixels]:
    """Return a caption's name and score, lettered apart: each comes again and again, and their pairs seldom do."""
    name = " ".join(caption.name.split())[:LONGEST_LABEL]
    parts = (name, f" {caption.score}") if name and caption.score else (name or caption.score,)
    return [_lettering(part, font_size) for part in parts]


def _margin(font_size: int) -> int:
    return max(2, font_size // 4)


@lru_cache(maxsize=4096)
def _tag_size(caption: Caption, font_size: int) -> Size:
    letterings = _letterings(caption, font_size)
    return sum(lettering.shape[1] for lettering in letterings) + 2 * _margin(font_size), len(letterings[0])


def _tag_area(caption: Caption, font_size: int) -> int:
    return math.prod(_tag_size(caption, font_size))


@lru_cache(maxsize=1024)
def _tag(caption: Caption, background: Colour, font_size: int) -> Pixels:
    """Return the image of a caption on its background."""
    letterings = _letterings(caption, font_size)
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
        label: colour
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
            _paste(cell[2:], _tag(Caption(panel.title), CHARCOAL, TITLE_FONT_SIZE))
        thickness = min(PANEL_LINE, _thickest_line(_usual_side(panel.marks.boxes)))
        _paste(cell[title_height:], annotate(panel.pixels, panel.marks, thickness))
    return np.vstack([sheet, *_legend_rows(legend, sheet.shape[1])])


def _legend_rows(legend: Mapping[str, Colour], width: int) -> list[Pixels]:
    rows = []
    left = width
    for text, colour in legend.items():
        tag = _tag(Caption(text), colour, TITLE_FONT_SIZE)
        if left + tag.shape[1] > width:
            rows.append(np.full((TITLE_HEIGHT, width, 3), CHARCOAL, np.uint8))
            left = 0
        _paste(rows[-1][:, left:], tag)
        left += tag.shape[1] + GUTTER
    return rows


def _paste(canvas: Pixels, pixels: Pixels) -> None:
    canvas[: pixels.shape[0], : pixels.shape[1]] = pixels[: canvas.shape[0], : canvas.shape[1]]
