"""What a scan learns of an image file without decoding it."""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ioulab.imaging.images import PIXEL_LIMIT, UnreadableImageError, read_image, read_size
from ioulab.utils.boxes import Size

TAIL_BYTES, HEAD_BYTES = 64, 2048
END_MARKERS = (b"\xff\xd9", b"IEND\xae\x42\x60\x82")  # of a JPEG and a PNG, which one that was cut short lacks
JPEG_SUFFIXES = (".jpg", ".jpeg")
FRAME_MARKERS, EXIF_MARKER, SCAN_MARKER = (0xC0, 0xC1, 0xC2), 0xE1, 0xDA
KNOWN_MARKERS = frozenset((*FRAME_MARKERS, 0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0))) - {EXIF_MARKER}
SEGMENT = struct.Struct(">BBHBHHB")  # 0xFF, marker, length; and in a frame's, bits, height, width and channels


class Header(NamedTuple):
    size: Size  # upright
    file_bytes: int
    tail: int  # a checksum of the last bytes, by which copies are found without reading them all


def read_header(image: Path) -> Header:
    name = os.fspath(image).lower()
    try:
        with open(image, "rb", buffering=0) as file:  # noqa: PTH123, for speed
            size = _plain_jpeg_size(file) if name.endswith(JPEG_SUFFIXES) else None
            length = file.seek(0, os.SEEK_END)
            file.seek(max(length - TAIL_BYTES, 0))
            tail = file.read(TAIL_BYTES)
    except OSError as error:
        raise UnreadableImageError(image, str(error.strerror).lower()) from None
    size = size or read_size(image)
    if name.endswith((*JPEG_SUFFIXES, ".png")) and not tail.endswith(END_MARKERS):
        read_image(image)
    return Header(size, length, zlib.crc32(tail))


def _plain_jpeg_size(file: BinaryIO) -> Size | None:
    """Pillow takes ten times as long, which is most of a scan. Whatever has EXIF or is at all odd is left to it."""
    head, start, place, size = file.read(HEAD_BYTES), 0, 2, None
    if not head.startswith(b"\xff\xd8"):
        return None
    while True:
        if place + SEGMENT.size > start + len(head):
            start = file.seek(place)
            if len(head := file.read(HEAD_BYTES)) < SEGMENT.size:
                return None
        lead, marker, length, bits, height, width, channels = SEGMENT.unpack_from(head, place - start)
        if lead != 0xFF or marker not in KNOWN_MARKERS:
            return size if (lead, marker) == (0xFF, SCAN_MARKER) else None
        if marker in FRAME_MARKERS:
            size = (width, height) if bits == 8 and channels in (1, 3) and 0 < width * height <= PIXEL_LIMIT else None
        place += 2 + length
