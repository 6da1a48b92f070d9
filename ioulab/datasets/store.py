"""A split's images at the size that a network takes. They are resized the same way, cached or not."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ioulab.concurrency import default_workers, prefetch, progress
from ioulab.datasets.records import Record
from ioulab.files import cache_folder, replacing
from ioulab.framing import Framing
from ioulab.images import Pixels, read_image, resize
from ioulab.utils.boxes import Floats, sizes

Cache = Literal["ram", "device", "disk", "none"]


class ImageStore:
    def __init__(
        self, records: Sequence[Record], framing: Framing, cache: Cache = "none", decoded: Mapping[Path, Pixels] = {}
    ) -> None:
        """`decoded` holds images that are resized already."""
        self.records, self.framing, self.cache = records, framing, cache
        self.sizes = [framing.resized(record.size) for record in records]
        self._in_memory = {index: decoded[one.path] for index, one in enumerate(records) if one.path in decoded}

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Pixels:
        """Shared between callers: never write to it."""
        if index in self._in_memory:
            return self._in_memory[index]
        pixels = self._from_disk_cache(index) if self.cache == "disk" else self._decode(index)
        if self.cache == "ram":
            self._in_memory[index] = pixels
        return pixels

    def read_all(self) -> Iterable[Pixels]:
        return progress(prefetch(self.__getitem__, range(len(self)), default_workers()), "Caching", len(self))

    def fill(self) -> None:
        """Fill the cache now, so that a damaged image stops a run before it starts."""
        for _ in self.read_all() if self.cache in ("ram", "disk") else ():
            pass

    def box_sizes(self) -> Floats:
        """(n, 2) of all objects, once their images are resized."""
        pairs = zip(self.records, self.sizes, strict=True)
        return np.concatenate([sizes(record.objects(size)[0]) for record, size in pairs])

    def _decode(self, index: int) -> Pixels:
        return resize(read_image(self.records[index].path), self.sizes[index])

    def _from_disk_cache(self, index: int) -> Pixels:
        key = hashlib.sha256(self.records[index].path.read_bytes()).hexdigest()
        path = cache_folder() / "images" / key[:2] / "{}-{}x{}.npy".format(key, *self.sizes[index])
        if path.exists():
            return np.asarray(np.load(path))
        pixels = self._decode(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("wb") as file:
            np.save(file, pixels)
        return pixels


def cache_bytes(records: Sequence[Record], framing: Framing) -> int:
    return sum(3 * width * height for width, height in (framing.resized(record.size) for record in records))


def pack_images(path: Path, records: Sequence[Record], framing: Framing) -> None:
    """Write the resized images end to end, for `map_images`."""
    with path.open("wb") as file:
        for pixels in ImageStore(records, framing).read_all():
            file.write(pixels.tobytes())


def map_images(path: Path, records: Sequence[Record], framing: Framing) -> dict[Path, Pixels]:
    """The system keeps one copy in memory, however many processes map the file."""
    packed, images, start = np.asarray(np.memmap(path, np.uint8, "c")), {}, 0
    for record in records:
        width, height = framing.resized(record.size)
        images[record.path] = packed[start : (start := start + 3 * width * height)].reshape(height, width, 3)
    return images
