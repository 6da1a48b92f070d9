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
CHECKSUM_BYTES = 4  # after the array, in an entry of the disk cache
FILLED_PIXELS, IMAGE_COST = 1_000_000_000, 100_000  # a few seconds' decoding; opening a file costs as that many pixels


class ImageCache:
    def __init__(
        self,
        records: Sequence[Record],
        geometry: InputGeometry,
        cache: Cache = "none",
        decoded: Mapping[Path, Pixels] = {},
        room: float = math.inf,
    ) -> None:
        """`decoded` holds images that are resized already. Memory keeps the first that fit `room` bytes."""
        self.records, self.geometry, self.cache = records, geometry, cache
        self.sizes = list(map(functools.cache(geometry.resized), (record.size for record in records)))
        self._in_memory = {
            index: decoded[one.path] for index, one in enumerate(records) if decoded and one.path in decoded
        }
        ends = np.cumsum([0, *(3 * width * height for width, height in self.sizes)])
        self._kept = len(records) if decoded else int((ends[1:] <= room).sum()) * (cache == "ram")
        self.whole_bytes, self.kept_bytes = int(ends[-1]), int(ends[self._kept])

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Pixels:
        """Shared between callers: never write to it."""
        if index in self._in_memory:
            return self._in_memory[index]
        pixels = self._from_disk_cache(index) if self.cache == "disk" else self._decode(index)
        if index < self._kept:
            self._in_memory[index] = pixels
        return pixels

    def read(self, indices: Sequence[int] | None = None) -> Iterable[Pixels]:
        """Those images, or all."""
        indices = range(len(self)) if indices is None else indices
        return progress(prefetch(self.__getitem__, indices, default_workers()), "Caching", len(indices))

    def fill(self, indices: Sequence[int]) -> None:
        """Cache them now, so that a damaged one stops a run before it starts. Many are left to be cached in passing."""
        wanted = [index for index in indices if self.cache == "disk" or index < self._kept]
        pixels = sum(math.prod(self.records[index].size) + math.prod(self.sizes[index]) for index in wanted)
        is_brief = pixels + IMAGE_COST * len(wanted) <= FILLED_PIXELS
        for _ in self.read(wanted) if is_brief else ():
            pass

    def box_sizes(self) -> Floats:
        """(n, 2) of all objects, once their images are resized."""
        images, boxes, _ = counted_objects(self.records)
        zooms = np.divide(self.sizes, [record.size for record in self.records])
        return sizes(boxes * np.tile(zooms, 2)[images])

    def _decode(self, index: int) -> Pixels:
        return resize(read_image(self.records[index].path), self.sizes[index])

    def _from_disk_cache(self, index: int) -> Pixels:
        key = hashlib.sha256(self.records[index].path.read_bytes()).hexdigest()
        path = cache_folder() / "images" / key[:2] / "{}-{}x{}.npy".format(key, *self.sizes[index])
        with contextlib.suppress(OSError):  # an entry that is absent or damaged is decoded again
            entry = path.read_bytes()
            if entry[-CHECKSUM_BYTES:] == _checksum(entry[:-CHECKSUM_BYTES]):
                return np.asarray(np.load(io.BytesIO(entry)))
        pixels = self._decode(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(array := io.BytesIO(), pixels)
        with replacing(path) as draft:
            draft.write_bytes(array.getvalue() + _checksum(array.getvalue()))
        return pixels


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(CHECKSUM_BYTES, "little")


def pack_images(path: Path, records: Sequence[Record], geometry: InputGeometry) -> None:
    """Write the resized images end to end, for `map_images`."""
    with path.open("wb") as file:
        for pixels in ImageCache(records, geometry).read():
            file.write(pixels.tobytes())


def map_images(path: Path, records: Sequence[Record], geometry: InputGeometry) -> dict[Path, Pixels]:
    """The system keeps one copy in memory, however many processes map the file."""
    packed, images, start = np.asarray(np.memmap(path, np.uint8, "c")), {}, 0
    for record in records:
        width, height = geometry.resized(record.size)
        images[record.path] = packed[start : (start := start + 3 * width * height)].reshape(height, width, 3)
    return images
