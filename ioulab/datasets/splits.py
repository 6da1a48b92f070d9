"""Keeping training and validation images apart."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ioulab.datasets.records import Record
from ioulab.errors import IoULabError

HELD_OUT_SHARE = 0.2
SAMPLED_BYTES = 1 << 16


def hold_out(records: Sequence[Record], salt: bytes = b"") -> tuple[list[Record], list[Record]]:
    """Divide the records into train and val. Another `salt` gives an unrelated division.

    An image's split follows from a hash of that image, so adding images moves none of the old ones. Stored runs rely
    on this division, so the way it is computed must not change.
    """
    hashes = [_unit_hash(record.path, salt) for record in records]
    labelled = sorted({value for value, record in zip(hashes, records, strict=True) if not record.ignored.all()})
    if len(labelled) < 2:
        raise IoULabError("the training split has too few labelled images to hold some out for validation. Add more.")
    # With a handful of images, chance could leave a split with no labels.
    threshold = min(max(HELD_OUT_SHARE, labelled[0]), labelled[-2])
    train = [record for value, record in zip(hashes, records, strict=True) if value > threshold]
    val = [record for value, record in zip(hashes, records, strict=True) if value <= threshold]
    return train, val


def _unit_hash(image: Path, salt: bytes) -> float:
    """Return a number from 0 to 1. Copies of one photo get the same number, and so the same split."""
    original_name, roboflow_mark, _ = image.name.partition(".rf.")  # Roboflow names its augmented copies so
    if roboflow_mark:
        key = os.fsencode(original_name)
    else:
        with image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - SAMPLED_BYTES, 0) // 2)
            key = b"%d:" % size + file.read(SAMPLED_BYTES)
    return int.from_bytes(hashlib.sha256(salt + key).digest()[:6], "big") / 2**48


def shared_images(train: Sequence[Record], val: Sequence[Record]) -> list[tuple[Path, Path]]:
    """Return a (val image, train image) pair for each val image that is in the train split too, byte for byte."""
    # A file is read only if the other split has another file with the same signature.
    val_signatures = set(map(_signature, val))
    train_by_signature = defaultdict(list)
    for record in train:
        if _signature(record) in val_signatures:
            train_by_signature[_signature(record)].append(record.path)
    train_paths = {path for paths in train_by_signature.values() for path in paths}

    pairs = []
    train_by_digest: dict[bytes, Path] = {}
    for record in val:
        if _signature(record) not in train_by_signature:
            continue
        if record.path in train_paths:
            pairs.append((record.path, record.path))
            continue
        unread = train_by_signature[_signature(record)]
        train_by_digest.update((_digest(path), path) for path in unread)
        unread.clear()
        if copy := train_by_digest.get(_digest(record.path)):
            pairs.append((record.path, copy))
    return pairs


def _signature(record: Record) -> tuple[int, int]:
    """Return two numbers that copies of a file share, and that the scan has read already."""
    return record.file_bytes, record.tail_crc


def _digest(path: Path) -> bytes:
    return hashlib.sha1(path.read_bytes(), usedforsecurity=False).digest()
