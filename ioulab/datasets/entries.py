"""What the readers of annotation files share: from each image's entry in the file to its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ioulab.datasets.formats import ReadContext
from ioulab.datasets.headers import read_header
from ioulab.datasets.image_finder import ImageFinder
from ioulab.datasets.records import RecordGroup
from ioulab.datasets.repair import RawBox, make_record
from ioulab.system.concurrency import progress
from ioulab.utils.boxes import Size

Labels = TypeVar("Labels")


@dataclass(frozen=True)
class Entry(Generic[Labels]):
    """This is what an annotation file holds on one image."""

    location: str
    written_path: str  # the image's path or address, as the file gives it
    labels: Labels  # in any form that the format's `read_boxes` takes


def read_entries(
    path: Path,
    entries: Sequence[Entry[Labels]],
    read_boxes: Callable[[Entry[Labels], Path, Size, ReadContext], list[RawBox]],
    context: ReadContext,
) -> RecordGroup:
    """Find each entry's image, and return the records. `read_boxes` takes the entry, its image and that size."""
    scan_report = context.scan_report
    finder = ImageFinder(path, context.root)
    records = []
    for entry in progress(entries, "Reading labels"):
        with scan_report.catching(Path(entry.location)):
            image = finder.find(entry.written_path, entry.location)
            with scan_report.catching(image):
                header = read_header(image)
                boxes = read_boxes(entry, image, header.size, context)
                records.append(make_record(image, header, boxes, scan_report, label_file=path))
    return RecordGroup(records, path, tuple(context.class_ids))
