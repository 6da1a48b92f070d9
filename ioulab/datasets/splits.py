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
    """Train and val. An image's side follows from that image alone, so adding images moves none of the old ones.

    With another `salt` the split is unrelated to this one.
    """
    draws = [_draw(record.path, salt) for record in records]
    labelled = sorted({draw for draw, record in zip(draws, records, strict=True) if not record.ignored.all()})
    if len(labelled) < 2:
        raise IoULabError("the training split has too few labelled images to hold some out for validation. Add more.")
    # In a handful of images chance could leave one side with none.
    cut = min(max(HELD_OUT_SHARE, labelled[0]), labelled[-2])
    train, val = (
        [one for draw, one in zip(draws, records, strict=True) if (draw <= cut) == side] for side in (False, True)
    )
    return train, val


def _draw(image: Path, salt: bytes) -> float:
    """From 0 to 1. Copies of one photo draw alike, so that none is trained on while another is scored."""
    original, is_augmented, _ = image.name.partition(".rf.")  # as Roboflow names its variants
    if is_augmented:
        key = os.fsencode(original)
    else:
        with image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - SAMPLED_BYTES, 0) // 2)
            key = b"%d:" % size + file.read(SAMPLED_BYTES)
    return int.from_bytes(hashlib.sha256(salt + key).digest()[:6], "big") / 2**48


def shared_images(train: Sequence[Record], val: Sequence[Record]) -> list[tuple[Path, Path]]:
    """Each val image that is also a training image, byte for byte, with that one."""
    marks, alike = {(record.file_bytes, record.tail) for record in val}, defaultdict(list)
    for record in train:
        if (record.file_bytes, record.tail) in marks:
            alike[record.file_bytes, record.tail].append(record.path)
    in_both = {path for paths in alike.values() for path in paths} & {record.path for record in val}
    suspects = [record for record in val if (record.file_bytes, record.tail) in alike and record.path not in in_both]
    rivals = {(record.file_bytes, record.tail) for record in suspects}
    by_content = {_digest(path): path for mark in rivals for path in alike[mark]}
    twins = {path: path for path in in_both} | {one.path: by_content.get(_digest(one.path)) for one in suspects}
    return [(record.path, twin) for record in val if (twin := twins.get(record.path))]


def _digest(path: Path) -> bytes:
    return hashlib.sha1(path.read_bytes(), usedforsecurity=False).digest()
