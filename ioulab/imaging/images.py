"""Reading, resizing and writing pictures. In memory they are (height, width, 3) uint8 RGB, upright."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ioulab.errors import IoULabError
from ioulab.system.run_folders import naming
from ioulab.utils.boxes import Size

Pixels = NDArray[np.uint8]
SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})
UNREADABLE_SUFFIXES = frozenset({".dcm", ".dng", ".gif", ".heic", ".heif", ".jxl", ".pfm"})
PICTURE_SUFFIXES = tuple(SUFFIXES | UNREADABLE_SUFFIXES)
PIXEL_LIMIT = 175_000_000  # just under where Pillow refuses to open a file
GREY = 114  # of padding
ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's flip code for an orientation, after any transposing
WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")  # whatever a file's suffix says


class UnreadableImageError(IoULabError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}. Replace or remove the file.")


def is_picture(file: Path | str) -> bool:
    """By its name; of a format that we read or not, so that none is passed over in silence."""
    name = file if isinstance(file, str) else file.name
    return name.lower().endswith(PICTURE_SUFFIXES) and not name.startswith(".")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        raise UnreadableImageError(path, f"{path.suffix} is not supported; JPEG, PNG, TIFF, WebP and BMP are")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(path, f"it has more than the limit of {PIXEL_LIMIT:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged or is not an image"
        raise UnreadableImageError(path, reason.lower()) from None


def read_size(path: Path) -> Size:
    """The upright size, from the header alone."""
    with _opened(path) as image:
        # Pillow's size of a TIFF is upright already, and its PNG reader would decode the file to look for EXIF.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in ON_ITS_SIDE
        return (image.height, image.width) if turned else image.size


def read_image(path: Path) -> Pixels:
    with _opened(path) as image:
        if image.format not in ("JPEG", "MPO") or image.mode != "RGB":
            pixels = from_pil(image)
            is_dark = image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF") and pixels.max() < 64
            return _in_full_depth(path, pixels) if is_dark else pixels
        # The commonest case, to which OpenCV gives the same pixels sooner. Its imread fails on some Windows paths.
        decoded = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return from_pil(image) if decoded is None else _upright(cast(Pixels, decoded), image)


def _in_full_depth(path: Path, top_bytes: Pixels) -> Pixels:
    """Pillow keeps only the top byte of 16-bit colour, which leaves nothing of a 12-bit camera's picture."""
    deep = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    return (
        from_array(deep)
        if deep is not None and deep.dtype == np.uint16 and deep.shape == top_bytes.shape
        else top_bytes
    )


def from_pil(image: Image.Image) -> Pixels:
    had_exif = "exif" in image.info  # as `read_size` saw it
    keeps_mode = image.mode in ("RGB", "L", "F") or image.mode.startswith("I")
    pixels = from_array(np.asarray(image if keeps_mode else image.convert("RGBA")))
    return _upright(pixels, image) if had_exif else pixels


def from_array(array: NDArray[Any]) -> Pixels:
    """From grey, RGB or RGBA of any depth. Alpha is dropped."""
    array = array[..., None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[2] > 4 or not array.size or array.dtype.kind not in "buif":
        raise IoULabError(
            f"an image array is (height, width) or (height, width, channels), not {array.shape} {array.dtype}."
        )
    array = array[..., :3] if array.shape[2] >= 3 else array[..., :1]
    if array.dtype != np.uint8:
        # Cameras keep 10 to 14 bits in a 16-bit file, which would be near black at full scale.
        array = np.nan_to_num(array.astype(np.float32), posinf=0).clip(0)
        peak = float(np.percentile(array, 99.9))  # not a hot pixel's, nor an interpolation's overshoot
        white = next((white for white in WHITES if peak <= 1.25 * white), peak)
        array = (array * np.float32(255 / white)).clip(max=255).round().astype(np.uint8)
    return np.ascontiguousarray(array if array.shape[2] == 3 else array.repeat(3, axis=2))


def _upright(pixels: Pixels, image: Image.Image) -> Pixels:
    orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    if orientation in ON_ITS_SIDE:
        pixels = cast(Pixels, cv2.transpose(pixels))
    return cast(Pixels, cv2.flip(pixels, FLIPS[orientation])) if orientation in FLIPS else pixels


def write_image(path: Path, pixels: Pixels) -> None:
    """In the format of the path's suffix; JPEG where OpenCV has no such writer."""
    suffix = path.suffix if cv2.haveImageWriter(path.suffix) else ".jpg"
    written, encoded = cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    if not written:
        raise IoULabError(f"cannot write {path}: the picture is too large for that format.")
    with naming(path):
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
