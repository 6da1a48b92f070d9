"""What `ioulab check` learns by decoding an image: the ways in which it may differ from what its owner sees."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab.errors import IoULabError
from ioulab.imaging.images import dropped_bands, is_turned_by_exif, read_image
from ioulab.system.tables import counted

FLAT_BELOW = 16  # levels between the darkest and the brightest pixel


class ImageNotes(NamedTuple):
    """This holds why an image cannot be decoded, or else what to report of it."""

    fault: str | None
    notes: list[str]


def inspect_image(path: Path) -> ImageNotes:
    """Decode the image, and return what was found."""
    try:
        pixels = read_image(path)
        dropped = dropped_bands(path)
        is_turned = is_turned_by_exif(path)
    except IoULabError as fault:
        return ImageNotes(str(fault), [])
    notes = []
    if max(np.ptp(pixels[..., channel]) for channel in range(3)) < FLAT_BELOW:
        notes.append("Images decode flat, as nearly one colour, so nothing shows in them")
    if dropped:
        notes.append(f"Images lose {counted(dropped, 'band')}: all but the first page's colours are dropped")
    if is_turned:
        notes.append(
            "Images were turned upright by their EXIF orientation. If the boxes were drawn on the unturned pixels, "
            "they are misplaced on the sheet of samples: then remove the EXIF orientation"
        )
    return ImageNotes(None, notes)
