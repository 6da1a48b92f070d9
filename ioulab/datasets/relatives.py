"""Finding the images that belong in one split: the copies of a photo, and the frames of a clip."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ioulab.datasets.file_names import named_copies, numbered_series
from ioulab.datasets.likeness import Likeness
from ioulab.datasets.records import Record
from ioulab.datasets.thumbnails import Thumbnails, cache_file, read_cache, thumbnails_of, write_cache
from ioulab.utils.boxes import Ints


class Relatives(NamedTuple):
    """Each field gives every image a number, which it shares with its relatives. Each includes the one before it."""

    copies: Ints  # the same picture, perhaps resized, compressed, flipped or brightened
    named_copies: Ints  # named as made from one photo, as Roboflow's augmented images and tiles are
    clips: Ints  # frames of one video


def find_relatives(splits: Sequence[Sequence[Record]]) -> Relatives:
    """Return the relatives among the images of all those splits, in their order. The result is cached."""
    records = [record for split in splits for record in split]
    path = cache_file("relatives", repr([str(split[0].path.parent) for split in splits if split]))
    stamp = _stamp(records)
    saved = read_cache(path)
    if saved and saved["stamp"] == stamp:
        return Relatives(*saved["relatives"])
    thumbnails = np.concatenate([thumbnails_of(split) for split in splits if split])
    relatives = _search(records, thumbnails)
    write_cache(path, stamp=np.array(stamp), relatives=np.array(relatives))
    return relatives


def _stamp(records: Sequence[Record]) -> str:
    """Return a digest that changes whenever an image or a box does."""
    paths = os.fsencode("\0".join(str(record.path) for record in records))
    facts = np.array([(record.tail_crc, record.change_time, len(record.boxes)) for record in records], np.int64)
    boxes = b"".join([record.boxes.tobytes() for record in records])
    return hashlib.sha256(paths + facts.tobytes() + boxes).hexdigest()


def _search(records: Sequence[Record], thumbnails: Thumbnails) -> Relatives:
    paths = [record.path for record in records]
    likeness = Likeness(records, thumbnails)
    groups = _Groups(len(records))

    for identical in _identical_files(records, thumbnails):
        groups.join(identical)
    for pair in likeness.lookalikes():
        if groups.leader(pair.first) != groups.leader(pair.second) and likeness.are_copies(pair):
            groups.join((pair.first, pair.second))
    copies = groups.leaders()

    for named_alike in named_copies(paths):
        groups.join(named_alike)
    with_named_copies = groups.leaders()

    for series in numbered_series(paths):
        for frames in [series.images] if series.is_named_as_clip else likeness.clips_in(series.images):
            groups.join(frames)
    return Relatives(copies, with_named_copies, groups.leaders())


def _identical_files(records: Sequence[Record], thumbnails: Thumbnails) -> Iterator[list[int]]:
    """Yield the indices of files with the same bytes. A file is read only if all that is known of another matches."""
    suspects = defaultdict(list)
    for index, (record, thumbnail) in enumerate(zip(records, thumbnails, strict=True)):
        suspects[record.file_bytes, record.tail_crc, hash(thumbnail.tobytes())].append(index)
    for indices in suspects.values():
        if len(indices) > 1:
            by_digest = defaultdict(list)
            for index in indices:
                with contextlib.suppress(OSError):
                    by_digest[hashlib.sha256(records[index].path.read_bytes()).digest()].append(index)
            yield from by_digest.values()


class _Groups:
    """This is a union-find structure over the images' indices."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def leader(self, image: int) -> int:
        """Return the index that stands for the image's group."""
        parents = self._parents
        while parents[image] != image:
            parents[image] = parents[parents[image]]
            image = parents[image]
        return image

    def leaders(self) -> Ints:
        """Return each image's leader."""
        return np.array([self.leader(image) for image in range(len(self._parents))])

    def join(self, images: Iterable[int]) -> None:
        """Make one group of those images' groups."""
        first, *others = map(self.leader, images)
        for leader in others:
            self._parents[leader] = first
