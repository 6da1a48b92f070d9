"""What reading a large source gave, kept in the user's cache folder until any of its files changes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ioulab import __version__
from ioulab.datasets.headers import Header
from ioulab.datasets.records import Part, Record, record_of, table_of
from ioulab.datasets.scan_report import ScanReport
from ioulab.system.files import cache_folder, replacing

SCAN_FORMAT = 1  # raise it when a reader changes
LEAST_IMAGES = 2000  # fewer are read in well under a second
SETTLED_NANOSECONDS = 2_000_000_000  # a younger file could change again within one tick of a coarse clock


def cached_part(
    origin: Path,
    settings: object,
    files: Sequence[str],
    images: Sequence[Path] | None,
    scan_report: ScanReport,
    read: Callable[[ScanReport], Part],
) -> Part:
    """`read` depends on the `settings`, the `files` and its images alone. `images` is None if the files name them."""
    name = hashlib.sha256(
        repr((__version__, SCAN_FORMAT, str(origin.absolute()), str(origin), settings)).encode()
    ).hexdigest()[:24]
    path, began = cache_folder() / "labels" / f"{name}.npz", time.time_ns()
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # absent, or damaged
        if part := _load(path, origin, files, images, scan_report):
            return part
    try:
        part = read(own := ScanReport())
    finally:
        scan_report.add(own.faults, own.repairs)
    if len(part.records) >= LEAST_IMAGES and not own.faults:  # a fault may pass, as a network's does
        with contextlib.suppress(OSError):  # a cache that cannot be written costs time alone
            _save(path, part, files, images, own, began)
    return part


def _stamp(files: Iterable[str]) -> tuple[str, int]:
    """A digest that any change to those files changes, and the time of the last one."""
    names = list(files)
    facts = np.array([(one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in map(os.stat, names)], np.int64)
    return hashlib.sha256(os.fsencode("\0".join(names)) + facts.tobytes()).hexdigest(), int(facts[:, 2].max())


def _save(
    path: Path, part: Part, files: Sequence[str], images: Sequence[Path] | None, scan_report: ScanReport, began: int
) -> None:
    records = part.records
    paths = [str(record.path) for record in records]
    stamp, changed = _stamp([*files, *(paths if images is None else map(str, images))])
    if changed > began - SETTLED_NANOSECONDS:
        return
    facts = {
        "stamp": stamp,
        "paths": paths,
        "ids": [record.id for record in records],
        "names": part.names,
        "category_ids": part.category_ids,
        "repairs": scan_report.repairs,
    }
    headers = np.array([(*one.size, one.file_bytes, one.tail, len(one.boxes)) for one in records], np.int64)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(
            file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), headers=headers, table=table_of(records)
        )


def _load(
    path: Path, origin: Path, files: Sequence[str], images: Sequence[Path] | None, scan_report: ScanReport
) -> Part | None:
    with path.open("rb") as file, np.load(file) as saved:
        facts = json.loads(saved["facts"].tobytes())
        known = {str(image): image for image in images or ()}
        if _stamp([*files, *(facts["paths"] if images is None else map(str, images))])[0] != facts["stamp"]:
            return None
        headers, make = saved["headers"], record_of(saved["table"])
    records: list[Record] = []
    ends = headers[:, 4].cumsum().tolist()
    for name, image_id, (width, height, length, tail, count), end in zip(
        facts["paths"], facts["ids"], headers.tolist(), ends, strict=True
    ):
        header = Header((width, height), length, tail)
        records.append(make(known.get(name) or Path(name), header, slice(end - count, end), image_id))
    scan_report.add({}, facts["repairs"])
    names, category_ids = (None if facts[key] is None else tuple(facts[key]) for key in ("names", "category_ids"))
    return Part(records, origin, names, category_ids)
