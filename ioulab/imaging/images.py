"""Reading, resizing and writing images. In memory they are (height, width, 3) uint8 RGB, upright."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from ioulab.errors import IoULabError
from ioulab.imaging.pixel_values import is_transparency, on_grey, to_uint8
from ioulab.system.run_folders import naming
from ioulab.utils.boxes import Size

Pixels = NDArray[np.uint8]
ImageFile = Path | bytes  # an image file, or its content
SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})
UNREADABLE_SUFFIXES = frozenset({".dcm", ".dng", ".gif", ".heic", ".heif", ".jxl", ".pfm"})
IMAGE_SUFFIXES = tuple(SUFFIXES | UNREADABLE_SUFFIXES)
PIXEL_LIMIT = 175_000_000  # just under where Pillow refuses to open a file
ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # OpenCV's flip code for an orientation, after any transposing
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")  # whatever a file's suffix says


class UnreadableImageError(IoULabError):
    """Raised for an image file that is missing, damaged, too large or of an unsupported format."""

    def __init__(self, file: ImageFile, reason: str) -> None:
        if isinstance(file, bytes):
            super().__init__(f"cannot read the image: {reason}.")
        else:
            super().__init__(f"cannot read {file}: {reason}. Replace or remove the file.")


def is_image_name(file: Path | str) -> bool:
    """Tell by its name whether a file is an image. Unsupported formats count, so that they are reported."""
    name = file if isinstance(file, str) else file.name
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.startswith(".")


@contextmanager
def _opened(file: ImageFile) -> Iterator[Image.Image]:
    suffix = "" if isinstance(file, bytes) else file.suffix
    if suffix.lower() in UNREADABLE_SUFFIXES:
        raise UnreadableImageError(file, f"{suffix} is not supported; JPEG, PNG, TIFF, WebP and BMP are")
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImageError(file, f"it has more than the limit of {PIXEL_LIMIT:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged or is not an image"
        if isinstance(error, UnidentifiedImageError) and suffix.lower() in (".tif", ".tiff"):
            reason += ", or has bands that are not read, such as more than four or several of floats"
        raise UnreadableImageError(file, reason.lower()) from None


def _content(file: ImageFile) -> NDArray[np.uint8]:
    return np.frombuffer(file, np.uint8) if isinstance(file, bytes) else np.fromfile(file, np.uint8)


def read_size(path: Path) -> Size:
    """Return the upright width and height, from the header alone."""
    with _opened(path) as image:
        is_turned = _orientation(image) in ON_ITS_SIDE
        return (image.height, image.width) if is_turned else image.size


def read_image(file: ImageFile) -> Pixels:
    """Decode an image file into upright RGB pixels."""
    with _opened(file) as image:
        if image.format not in ("JPEG", "MPO") or image.mode != "RGB":
            pixels = from_pil(image)
            is_faint = image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF") and np.ptp(pixels) < 64
            return _in_full_depth(file, pixels) if is_faint else pixels
        # OpenCV decodes an RGB JPEG to the same pixels, and faster. Its imread fails on some Windows paths.
        decoded = cv2.imdecode(_content(file), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        return from_pil(image) if decoded is None else _upright(cast(Pixels, decoded), image)


def is_turned_by_exif(path: Path) -> bool:
    """Tell whether `read_image` turns or mirrors the pixels that the file stores."""
    with _opened(path) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation) if image.format == "TIFF" else _orientation(image)
        return orientation in (*FLIPS, *ON_ITS_SIDE)


def dropped_bands(path: Path) -> int:
    """Return how many bands `read_image` leaves out: those of later pages, and any that is not a colour or alpha."""
    with _opened(path) as image:
        dropped = 0
        if image.mode in ("RGBA", "LA"):
            band = np.asarray(image.getchannel("A"))
            dropped += int(np.ptp(band) > 0 and not is_transparency(band))
        if image.format == "TIFF":
            size = image.size  # a smaller page is a preview
            pages = (page for page in ImageSequence.Iterator(image) if page.size == size)
            kept = len(image.getbands())
            dropped += sum(page.getexif().get(ExifTags.Base.SamplesPerPixel, 1) for page in pages) - kept
        return max(dropped, 0)


def _in_full_depth(file: ImageFile, top_bytes: Pixels) -> Pixels:
    """Decode a faint image again, with all its bits.

    Pillow keeps only the top byte of 16-bit colour, which leaves almost nothing of a 12-bit camera's image.
    """
    deep = cv2.imdecode(_content(file), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if deep is None or deep.dtype != np.uint16 or deep.shape != top_bytes.shape:
        return top_bytes
    return from_array(deep)


def from_pil(image: Image.Image) -> Pixels:
    """Convert a PIL image to upright RGB pixels."""
    had_exif = "exif" in image.info  # as `read_size` saw it
    keeps_mode = image.mode in ("RGB", "L", "F") or image.mode.startswith("I")
    pixels = from_array(np.asarray(image if keeps_mode else image.convert("RGBA")))
    return _upright(pixels, image) if had_exif else pixels


def from_array(array: NDArray[Any]) -> Pixels:
    """Convert a grey, RGB or RGBA array of any bit depth to uint8 RGB."""
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or array.shape[2] > 4 or not array.size or array.dtype.kind not in "buif":
        raise IoULabError(
            f"an image array is (height, width) or (height, width, channels), not {array.shape} {array.dtype}."
        )
    colours = array[..., :3] if array.shape[2] >= 3 else array[..., :1]
    if colours.dtype != np.uint8:
        colours = to_uint8(colours)
    if array.shape[2] in (2, 4) and is_transparency(array[..., -1]):
        colours = on_grey(colours, array[..., -1])
    return np.ascontiguousarray(colours if colours.shape[2] == 3 else colours.repeat(3, axis=2))


def _orientation(image: Image.Image) -> int | None:
    # Pillow gives a TIFF upright already, and its PNG reader would decode the file to look for EXIF.
    return image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None


def _upright(pixels: Pixels, image: Image.Image) -> Pixels:
    orientation = _orientation(image)
    if orientation in ON_ITS_SIDE:
        pixels = cast(Pixels, cv2.transpose(pixels))
    return cast(Pixels, cv2.flip(pixels, FLIPS[orientation])) if orientation in FLIPS else pixels


def write_image(path: Path, pixels: Pixels) -> None:
    """Write the image in the format of the path's suffix, or as JPEG if OpenCV cannot write that format."""
    suffix = path.suffix if cv2.haveImageWriter(path.suffix) else ".jpg"
    written, encoded = cv2.imencode(suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    if not written:
        raise IoULabError(f"cannot write {path}: the image is too large for that format.")
    with naming(path):
        path.write_bytes(encoded.data)


def size_of(pixels: Pixels) -> Size:
    """Return an image's width and height."""
    return pixels.shape[1], pixels.shape[0]


def fitted_size(size: Size, frame: Size) -> Size:
    """Return the largest size with the same aspect ratio that fits within `frame`."""
    zoom = min(frame[0] / size[0], frame[1] / size[1])
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Resize bilinearly. Training and detection both use this, and YOLOv5's checkpoints expect it."""
    return pixels if size_of(pixels) == size else cast(Pixels, cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
