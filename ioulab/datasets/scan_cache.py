"""The records of a large folder or file, kept in the user's cache folder until any of their files changes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioulab import __version__
from ioulab.datasets.headers import ImageHeader
from ioulab.datasets.records import ObjectTable, RecordGroup, object_rows
from ioulab.datasets.scan_report import ScanReport
from ioulab.system.files import cache_folder, replacing

SCAN_FORMAT = 3  # raise it when a reader changes
LEAST_IMAGES = 2000  # fewer are read in well under a second
LEAST_AGE_NANOSECONDS = 2_000_000_000  # a younger file could change again within one tick of a coarse clock
STAMPED = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")


class _Stamp(NamedTuple):
    digest: str  # changes whenever one of the files does
    last_change: int  # in nanoseconds


def read_with_cache(
    origin: Path,
    settings: object,
    files: Sequence[str],
    images: Sequence[Path] | None,
    scan_report: ScanReport,
    read: Callable[[ScanReport], RecordGroup],
) -> RecordGroup:
    """Return what `read` returns, from the cache if nothing has changed.

    The result of `read` must depend only on the `settings`, the `files` and the images. `images` is None if only
    reading the files tells which images there are.
    """
    if scan_report.keeps_sources:
        return read(scan_report)
    key = repr((__version__, SCAN_FORMAT, str(origin.absolute()), str(origin), settings))
    path = cache_folder() / "labels" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
    start_time = time.time_ns()
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # absent, or damaged
        if group := _load(path, origin, files, images, scan_report):
            return group

    own_report = ScanReport()
    try:
        group = read(own_report)
    finally:
        scan_report.add(own_report.faults, own_report.repairs)
    # Faults are never cached: one can be temporary, as on a network drive.
    if len(group.records) >= LEAST_IMAGES and not own_report.faults:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            _save(path, group, files, images, own_report, start_time)
    return group


def _stamp(files: Sequence[str], images: Sequence[Path] | None, record_paths: Sequence[str]) -> _Stamp:
    """Return the stamp of the files and of the images. With no `images`, the records' own are taken."""
    image_paths = record_paths if images is None else map(str, images)
    paths = [*files, *image_paths]
    stats = np.fromiter(map(STAMPED, map(os.stat, paths)), (np.int64, 3), len(paths))
    digest = hashlib.sha256(os.fsencode("\0".join(paths)) + stats.tobytes()).hexdigest()
    return _Stamp(digest, last_change=int(stats[:, 2].max()))


def _save(
    path: Path,
    group: RecordGroup,
    files: Sequence[str],
    images: Sequence[Path] | None,
    scan_report: ScanReport,
    start_time: int,
) -> None:
    records = group.records
    record_paths = [str(record.path) for record in records]
    stamp = _stamp(files, images, record_paths)
    if stamp.last_change > start_time - LEAST_AGE_NANOSECONDS:
        return
    facts = {
        "stamp": stamp.digest,
        "paths": record_paths,
        "ids": [record.id for record in records],
        "names": group.names,
        "category_ids": group.category_ids,
        "repairs": scan_report.repairs,
    }
    facts_bytes = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    headers = [
        (*record.size, record.file_bytes, record.tail_crc, record.change_time, len(record.boxes)) for record in records
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, facts=facts_bytes, headers=np.array(headers, np.int64), table=object_rows(records))


def _load(
    path: Path, origin: Path, files: Sequence[str], images: Sequence[Path] | None, scan_report: ScanReport
) -> RecordGroup | None:
    """Return the cached records, or None if a file has changed since they were saved."""
    with path.open("rb") as file, np.load(file) as saved:
        facts = json.loads(saved["facts"].tobytes())
        if _stamp(files, images, facts["paths"]).digest != facts["stamp"]:
            return None
        headers = saved["headers"].tolist()
        table = ObjectTable(saved["table"])

    if images is None or len(images) != len(headers):  # otherwise each image has its record, and a Path is slow to make
        images = list(map(Path, facts["paths"]))
    records = []
    start = 0
    for image, image_id, numbers in zip(images, facts["ids"], headers, strict=True):
        width, height, file_bytes, tail_crc, change_time, box_count = numbers
        header = ImageHeader((width, height), file_bytes, tail_crc, change_time)
        records.append(table.record(image, header, slice(start, start + box_count), image_id))
        start += box_count
    scan_report.add({}, facts["repairs"])
    names = None if facts["names"] is None else tuple(facts["names"])
    category_ids = None if facts["category_ids"] is None else tuple(facts["category_ids"])
    return RecordGroup(records, origin, names, category_ids)
