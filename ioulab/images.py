"""Reading, resizing and writing pictures. In memory they are (height, width, 3) uint8 RGB, upright."""

import os
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

Pixels = NDArray[np.uint8]
SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})
UNREADABLE_SUFFIXES = frozenset({".avif", ".dcm", ".dng", ".gif", ".heic", ".heif", ".jxl", ".pfm"})
PIXEL_LIMIT = 175_000_000  # just under where Pillow refuses to open a file
GREY = 114  # of padding
ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations


class UnreadableImageError(IoULabError):
    def __init__(self, path: Path, reason: str = "it is damaged or is not an image") -> None:
        super().__init__(f"cannot read {path}: {reason}. Replace or remove the file.")


def is_picture(path: Path) -> bool:
    """By its name; of a format that we read or not, so that none is passed over in silence."""
    suffix = path.suffix.lower()
    return (suffix in SUFFIXES or suffix in UNREADABLE_SUFFIXES) and not path.name.startswith(".")


def read_size(path: Path) -> Size:
    """The upright size, from the header alone."""
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        raise UnreadableImageError(path, f"{path.suffix} is not supported; JPEG, PNG, TIFF, WebP and BMP are")
    too_large = UnreadableImageError(path, f"it has more than the limit of {PIXEL_LIMIT:,} pixels")
    try:
        with Image.open(path) as image:
            width, height = image.size
            # Pillow's size of a TIFF is upright already, and its PNG reader would decode the file to look for EXIF.
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in ON_ITS_SIDE
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None)
        raise (UnreadableImageError(path, reason.lower()) if reason else UnreadableImageError(path)) from None
    if width * height > PIXEL_LIMIT:
        raise too_large
    return (height, width) if turned else (width, height)


def ends_properly(path: Path) -> bool:
    """Whether a JPEG or PNG has its end marker last, which one that was cut short has not."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 8, 0))
        return file.read().endswith((b"\xff\xd9", b"IEND\xae\x42\x60\x82"))


def read_image(path: Path) -> Pixels:
    size = read_size(path)
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)  # imread fails on some Windows paths
    if pixels is None or size_of(cast(Pixels, pixels)) != size:
        raise UnreadableImageError(path)
    return cast(Pixels, pixels)


def write_image(path: Path, pixels: Pixels) -> None:
    """In the format of the path's suffix; .jfif and .mpo are JPEG."""
    suffix = path.suffix if cv2.haveImageWriter(path.suffix) else ".jpg"
    written, encoded = cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    if not written:
        raise IoULabError(f"cannot write {path}: the picture is too large for that format.")
    path.write_bytes(encoded.data)


def size_of(pixels: Pixels) -> Size:
    return pixels.shape[1], pixels.shape[0]


def fitted_size(size: Size, frame: Size) -> Size:
    """The largest size of the same shape within `frame`."""
    zoom = min(frame[0] / size[0], frame[1] / size[1])
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Bilinear, the same in training and detection, and as YOLOv5's checkpoints expect."""
    return pixels if size_of(pixels) == size else cast(Pixels, cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
