"""Tiny grey pictures of a dataset's images, kept in the user's cache folder so that each is decoded once."""

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ioulab.datasets.headers import JPEG_SUFFIXES
from ioulab.datasets.records import Record
from ioulab.errors import IoULabError
from ioulab.imaging.images import read_image
from ioulab.system.concurrency import default_workers, prefetch, progress
from ioulab.system.files import cache_folder, replacing

Thumbnails = NDArray[np.uint8]  # (n, SIDE, SIDE)
SIDE = 16
CACHE_FORMAT = 1  # raise it when the thumbnails change, or what counts as a copy or a clip
LEAST_DECODED_SIDE = 96  # with fewer pixels, a thumbnail's cells would shift with the image's size
REDUCTIONS = {8: cv2.IMREAD_REDUCED_GRAYSCALE_8, 4: cv2.IMREAD_REDUCED_GRAYSCALE_4, 2: cv2.IMREAD_REDUCED_GRAYSCALE_2}
IMAGES_AT_ONCE = 16
KEY_BYTES = 12


def thumbnails_of(records: Sequence[Record]) -> Thumbnails:
    """Return each image's thumbnail. That of an unreadable image is black: other code reports the fault."""
    path = cache_file("thumbnails", str(records[0].path.parent))
    saved = read_cache(path)
    known = dict(zip(map(bytes, saved["keys"]), saved["thumbnails"], strict=True)) if saved else {}
    keys = list(map(_file_key, records))
    missing = {key: record for key, record in zip(keys, records, strict=True) if key not in known}
    decoded = zip(missing, _decode_all(list(missing.values())), strict=True)
    if new := {key: thumbnail for key, thumbnail in decoded if thumbnail is not None}:
        known |= new
        key_rows = np.frombuffer(b"".join(known), np.uint8).reshape(-1, KEY_BYTES)
        write_cache(path, keys=key_rows, thumbnails=np.array(list(known.values())))
    black = np.zeros((SIDE, SIDE), np.uint8)
    return np.array([known.get(key, black) for key in keys])


def _file_key(record: Record) -> bytes:
    """Return a digest that changes whenever the image's file does."""
    facts = (str(record.path), record.file_bytes, record.tail_crc, record.change_time)
    return hashlib.blake2b(repr(facts).encode(), digest_size=KEY_BYTES).digest()


def _decode_all(records: Sequence[Record]) -> list[Thumbnails | None]:
    chunks = (records[start : start + IMAGES_AT_ONCE] for start in range(0, len(records), IMAGES_AT_ONCE))
    decoded = prefetch(lambda chunk: list(map(_thumbnail, chunk)), chunks, default_workers())
    thumbnails = (thumbnail for chunk in decoded for thumbnail in chunk)
    return list(progress(thumbnails, "Looking for copies", len(records))) if records else []


def _thumbnail(record: Record) -> Thumbnails | None:
    try:
        grey = _reduced_jpeg(record)
        if grey is None:
            grey = cv2.cvtColor(read_image(record.path), cv2.COLOR_RGB2GRAY)
    except (IoULabError, OSError):
        return None
    return np.asarray(cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA), np.uint8)


def _reduced_jpeg(record: Record) -> cv2.typing.MatLike | None:
    """Decode a JPEG at a fraction of its size, which is several times faster. Return None for any other file."""
    if not os.fspath(record.path).lower().endswith(JPEG_SUFFIXES):
        return None
    fitting = (flag for factor, flag in REDUCTIONS.items() if min(record.size) >= factor * LEAST_DECODED_SIDE)
    return cv2.imdecode(np.frombuffer(record.path.read_bytes(), np.uint8), next(fitting, cv2.IMREAD_GRAYSCALE))


def cache_file(kind: str, subject: str) -> Path:
    """Return the file that holds that kind of arrays for the subject, such as a folder."""
    digest = hashlib.sha256(os.fsencode(f"{CACHE_FORMAT} {subject}")).hexdigest()
    return cache_folder() / "labels" / f"{kind}-{digest[:24]}.npz"


def read_cache(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays, or none if it is absent or damaged."""
    try:
        with path.open("rb") as file, np.load(file) as saved:
            return dict(saved)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}


def write_cache(path: Path, **arrays: np.ndarray) -> None:
    """Save the arrays. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
