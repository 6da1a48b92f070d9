"""What a scan learns of an image file without decoding it.

There are two readers of an image's size, for speed. `imaging.images.read_size` uses Pillow and reads every format.
`_plain_jpeg_size` reads only ordinary JPEGs, in a tenth of the time. A test checks that the two agree.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ioulab.imaging.images import PIXEL_LIMIT, UnreadableImageError, read_image, read_size
from ioulab.utils.boxes import Size

TAIL_BYTES = 64
CHUNK_BYTES = 2048
JPEG_SUFFIXES = (".jpg", ".jpeg")
JPEG_START = b"\xff\xd8"
END_MARKERS = (b"\xff\xd9", b"IEND\xae\x42\x60\x82")  # of a JPEG and a PNG; a file that was cut short has none

# A JPEG is a series of segments, and a marker says what each one holds.
FRAME_MARKERS = (0xC0, 0xC1, 0xC2)
EXIF_MARKER = 0xE1
SCAN_MARKER = 0xDA  # the pixels start here
PLAIN_MARKERS = frozenset((*FRAME_MARKERS, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))) - {EXIF_MARKER}
SEGMENT = struct.Struct(">BBHBHHB")  # 0xFF, marker and length; a frame goes on with bits, height, width and channels


class ImageHeader(NamedTuple):
    """This is what the two ends of an image file tell."""

    size: Size  # after the EXIF rotation
    file_bytes: int
    tail_crc: int  # a checksum of the last bytes, which finds likely copies without reading whole files
    change_time: int  # in nanoseconds


def read_header(image: Path) -> ImageHeader:
    """Return the image's header. Raise if the file is unreadable or was cut short."""
    name = os.fspath(image).lower()
    try:
        with open(image, "rb", buffering=0) as file:  # noqa: PTH123, for speed
            size = _plain_jpeg_size(file) if name.endswith(JPEG_SUFFIXES) else None
            stat = os.fstat(file.fileno())
            file.seek(max(stat.st_size - TAIL_BYTES, 0))
            tail = file.read(TAIL_BYTES)
    except OSError as error:
        raise UnreadableImageError(image, str(error.strerror).lower()) from None
    size = size or read_size(image)
    if name.endswith((*JPEG_SUFFIXES, ".png")) and not tail.endswith(END_MARKERS):
        read_image(image)  # only decoding tells a damaged file from one with a camera's extra bytes at its end
    return ImageHeader(size, stat.st_size, zlib.crc32(tail), max(stat.st_mtime_ns, stat.st_ctime_ns))


def _plain_jpeg_size(file: BinaryIO) -> Size | None:
    """Return the JPEG's size. Return None if it has EXIF data or anything unusual, so that Pillow reads it."""
    chunk = file.read(CHUNK_BYTES)
    if not chunk.startswith(JPEG_START):
        return None
    chunk_start = 0
    offset = len(JPEG_START)
    size = None
    while True:
        if offset + SEGMENT.size > chunk_start + len(chunk):
            chunk_start = file.seek(offset)
            chunk = file.read(CHUNK_BYTES)
            if len(chunk) < SEGMENT.size:
                return None
        lead, marker, length, bits, height, width, channels = SEGMENT.unpack_from(chunk, offset - chunk_start)
        if lead != 0xFF or marker not in PLAIN_MARKERS:
            return size if (lead, marker) == (0xFF, SCAN_MARKER) else None
        if marker in FRAME_MARKERS:
            is_plain = bits == 8 and channels in (1, 3) and 0 < width * height <= PIXEL_LIMIT
            size = (width, height) if is_plain else None
        offset += 2 + length  # the length leaves out the 0xFF and the marker
