"""suspects.html: a crop around each of the likeliest suspects."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.audit.rows import Row
from ioulab.audit.suspects import KINDS
from ioulab.imaging.drawing import WHITE, Marks, Panel, annotate
from ioulab.imaging.images import read_image
from ioulab.imaging.pages.rendering import picture_url, render_page
from ioulab.system.concurrency import default_workers, prefetch
from ioulab.utils.boxes import Floats, Ints, Size, clip, from_cxcywh, sizes, whole_pixels

SHOWN = 120
CROP_PIXELS = 320
LEAST_WINDOW = 64  # pixels of the image, so that a tiny object is shown with its surroundings
WINDOW_FACTOR = 2  # the window's side over the boxes'
LABEL_COLOUR = (255, 128, 0)
MODEL_COLOUR = (0, 114, 255)


def suspects_page(rows: Sequence[Row], data: Path, weights: Path, summary: str, caveat: str | None) -> str:
    """Return the page of the first rows. `data` is the dataset's yaml or folder."""
    shown = rows[:SHOWN]
    folder = data if data.is_dir() else data.parent
    counts = Counter(row.suspect.kind for row in shown)

    def short(path: Path) -> Path:
        return path.relative_to(folder) if path.is_relative_to(folder) else path

    return render_page(
        Path(__file__).with_name("suspects.html"),
        cards=list(zip(shown, prefetch(_crop, shown, default_workers()), strict=True)),
        row_count=len(rows),
        kinds={kind: counts[kind] for kind in KINDS if counts[kind]},
        data=data,
        weights=weights,
        summary=summary,
        caveat=caveat,
        short=short,
        label_colour=LABEL_COLOUR,
        model_colour=MODEL_COLOUR,
    )


def _crop(row: Row) -> str:
    """Return the picture of the suspect's two boxes. The image's other labels are drawn thinly."""
    coloured = ((row.label_box, LABEL_COLOUR), (row.model_box, MODEL_COLOUR))
    boxes = np.array([box for box, _ in coloured if box is not None])
    colours = [colour for box, colour in coloured if box is not None]
    left, top, right, bottom = _window(boxes, row.record.size)
    pixels = np.ascontiguousarray(read_image(row.record.path)[top:bottom, left:right])
    corner = np.array((left, top, left, top))

    others = Panel(pixels, Marks.plain(row.record.boxes - corner, WHITE)).fitted(CROP_PIXELS)
    own = Panel(pixels, Marks(boxes - corner, colours, [""] * len(boxes))).fitted(CROP_PIXELS)
    return picture_url(annotate(annotate(others.pixels, others.marks, 1), own.marks, 2))


def _window(boxes: Floats, size: Size) -> Ints:
    """Return a square around the boxes, which is moved and then cut to lie within the image."""
    hull = np.concatenate((boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)))
    sides = np.minimum(max(WINDOW_FACTOR * sizes(hull).max(), LEAST_WINDOW), size)
    centre = np.clip((hull[:2] + hull[2:]) / 2, sides / 2, size - sides / 2)
    return whole_pixels(clip(from_cxcywh(np.concatenate((centre, sides))), size))
