"""A split's images at the size that a network takes. They are resized the same way, cached or not."""

import contextlib
import functools
import hashlib
import io
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ioulab.datasets.records import Record, counted_objects
from ioulab.imaging.images import Pixels, read_image, resize
from ioulab.imaging.letterbox import InputGeometry
from ioulab.system.concurrency import default_workers, prefetch, progress
from ioulab.system.files import cache_folder, replacing
from ioulab.utils.boxes import Floats, sizes

Cache = Literal["ram", "device", "disk", "none"]
DECODING = 2  # names the disk cache's files: raise it when an image comes to decode differently
CHECKSUM_BYTES = 4  # they follow the array in a file of the disk cache
FILL_LIMIT_PIXELS = 1_000_000_000  # a few seconds of decoding
FILE_COST_PIXELS = 100_000  # opening a file takes as long as decoding this many pixels


class ImageCache:
    """This gives each record's resized image by index, from RAM, from the disk cache or by decoding it.

    `decoded` holds images that are resized already. With the "ram" cache, the first images that fit in `room` bytes
    are kept.
    """

    def __init__(
        self,
        records: Sequence[Record],
        geometry: InputGeometry,
        cache: Cache = "none",
        decoded: Mapping[Path, Pixels] = {},
        room: float = math.inf,
    ) -> None:
        self.records = records
        self.geometry = geometry
        self.cache = cache
        resized = functools.cache(geometry.resized)  # most images share a few sizes
        self.sizes = [resized(record.size) for record in records]

        bytes_before = np.cumsum([0, *(3 * width * height for width, height in self.sizes)])
        self._in_memory: dict[int, Pixels] = {}
        if decoded:
            self._in_memory = {
                index: decoded[record.path] for index, record in enumerate(records) if record.path in decoded
            }
            self._kept_count = len(records)
        elif cache == "ram":
            self._kept_count = int((bytes_before[1:] <= room).sum())
        else:
            self._kept_count = 0
        self.total_bytes = int(bytes_before[-1])
        self.kept_bytes = int(bytes_before[self._kept_count])

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Pixels:
        """Return a resized image. Callers share the array, so never write to it."""
        if index in self._in_memory:
            return self._in_memory[index]
        pixels = self._from_disk_cache(index) if self.cache == "disk" else self._decode(index)
        if index < self._kept_count:
            self._in_memory[index] = pixels
        return pixels

    def read(self, indices: Sequence[int] | None = None) -> Iterable[Pixels]:
        """Yield those images, or all of them. Threads read ahead, and a progress bar is shown."""
        indices = range(len(self)) if indices is None else indices
        return progress(prefetch(self.__getitem__, indices, default_workers()), "Caching", len(indices))

    def fill(self, indices: Sequence[int]) -> None:
        """Cache those images now, so that a damaged one stops a run before it starts.

        If that would take long, nothing is done, and each image is cached when it is first used.
        """
        wanted = [index for index in indices if self.cache == "disk" or index < self._kept_count]
        pixels = sum(math.prod(self.records[index].size) + math.prod(self.sizes[index]) for index in wanted)
        if pixels + FILE_COST_PIXELS * len(wanted) <= FILL_LIMIT_PIXELS:
            for _ in self.read(wanted):
                pass

    def box_sizes(self) -> Floats:
        """Return the (n, 2) widths and heights of all objects, in pixels of the resized images."""
        image_indices, boxes, _ = counted_objects(self.records)
        scales = np.divide(self.sizes, [record.size for record in self.records])
        return sizes(boxes * np.tile(scales, 2)[image_indices])

    def _decode(self, index: int) -> Pixels:
        return resize(read_image(self.records[index].path), self.sizes[index])

    def _from_disk_cache(self, index: int) -> Pixels:
        key = hashlib.sha256(self.records[index].path.read_bytes()).hexdigest()
        width, height = self.sizes[index]
        path = cache_folder() / "images" / key[:2] / f"{key}-{width}x{height}-{DECODING}.npy"
        with contextlib.suppress(OSError):  # an image whose file is absent or damaged is decoded again
            content = path.read_bytes()
            if content[-CHECKSUM_BYTES:] == _checksum(content[:-CHECKSUM_BYTES]):
                return np.asarray(np.load(io.BytesIO(content)))

        pixels = self._decode(index)
        buffer = io.BytesIO()
        np.save(buffer, pixels)
        content = buffer.getvalue()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content + _checksum(content))
        return pixels


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "little")


def pack_images(path: Path, records: Sequence[Record], geometry: InputGeometry) -> None:
    """Write the resized images end to end, for `map_images`."""
    with path.open("wb") as file:
        for pixels in ImageCache(records, geometry).read():
            file.write(pixels.tobytes())


def map_images(path: Path, records: Sequence[Record], geometry: InputGeometry) -> dict[Path, Pixels]:
    """Return the images that `pack_images` wrote, memory-mapped, so that all processes share one copy."""
    packed = np.asarray(np.memmap(path, np.uint8, mode="c"))
    images = {}
    start = 0
    for record in records:
        width, height = geometry.resized(record.size)
        end = start + 3 * width * height
        images[record.path] = packed[start:end].reshape(height, width, 3)
        start = end
    return images
