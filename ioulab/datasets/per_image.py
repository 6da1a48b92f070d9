"""Reading images that each have their own label file: choosing among the files' formats, and scanning them."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ioulab.datasets.formats import PerImageFormat, ReadContext
from ioulab.datasets.headers import read_header
from ioulab.datasets.label_finder import LabelFiles
from ioulab.datasets.label_formats import per_image_format, usual_format
from ioulab.datasets.records import Record
from ioulab.datasets.repair import make_record
from ioulab.datasets.unread_formats import may_hold_boxes, unread_format
from ioulab.errors import IoULabError
from ioulab.imaging.images import UNREADABLE_SUFFIXES
from ioulab.system.concurrency import progress

IMAGES_AT_ONCE = 1000
MOST_STRAYS = 5  # more files were made on purpose, as when one class was picked out of COCO's labels


class ImageLabels(NamedTuple):
    """These are some images' label files in one format."""

    label_format: PerImageFormat
    files: LabelFiles
    other_files: LabelFiles  # for an image with none of those files, its labels in another format

    def file_count(self) -> int:
        """Return how many of the images have a label file."""
        return len(self.files) - self.files.count(None)

    def are_few(self) -> bool:
        """Tell whether so few images have a label file that the files may be strays."""
        return self.file_count() <= MOST_STRAYS and 2 * self.file_count() < len(self.files)


def choose_labels(found: Mapping[str, LabelFiles], needs_names: bool) -> ImageLabels | None:
    """Return the labels in the format that leaves out the fewest images, or None if no reader takes any.

    A converted dataset has two formats for every image. The first suffix then wins, except that VOC wins if the dataset
    does not list its classes.
    """
    recognised = {suffix: per_image_format(suffix, files) for suffix, files in found.items()}
    formats = list(filter(None, recognised.values()))
    formats = formats or [usual_format(suffix) for suffix, files in found.items() if _may_be_faulty(suffix, files)]
    choices = [ImageLabels(each, found[each.suffix], _other_files(found, each.suffix)) for each in formats]

    def merit(labels: ImageLabels) -> tuple[int, bool]:
        return labels.other_files.count(None), needs_names and labels.label_format.name == "VOC"

    return max(choices, key=merit, default=None)


def _may_be_faulty(suffix: str, files: LabelFiles) -> bool:
    """Tell whether files that no format recognises should go to a reader, which says what is wrong with them."""
    return suffix != ".json" and not unread_format(Path(next(filter(None, files))))


def _other_files(found: Mapping[str, LabelFiles], suffix: str) -> LabelFiles:
    other_files: list[str | None] = [None] * len(found[suffix])
    for other_suffix in sorted(found.keys() - {suffix}):
        for index, (own, other) in enumerate(zip(found[suffix], found[other_suffix], strict=True)):
            # A JSON file beside an image is often a camera's or a scraper's, or has an empty list of shapes.
            if other and not own and (other_suffix != ".json" or may_hold_boxes(Path(other))):
                other_files[index] = other
    return other_files


def scan(images: Sequence[Path], labels: ImageLabels, context: ReadContext) -> list[Record]:
    """Return the images' records. The format's fast path reads what it can, and the rest is read box by box."""
    label_format = labels.label_format
    records = []
    rows = zip(images, labels.files, labels.other_files, strict=True)
    remaining = iter(progress(rows, "Reading labels", len(images)))
    while chunk := list(islice(remaining, IMAGES_AT_ONCE)):
        if label_format.read_in_bulk and not context.scan_report.keeps_sources:
            in_bulk = label_format.read_in_bulk([(image, label) for image, label, _ in chunk], context.class_count)
        else:
            in_bulk = [None] * len(chunk)
        for (image, label, other_label), bulk_record in zip(chunk, in_bulk, strict=True):
            record = bulk_record or _read_record(label_format, image, label, other_label, context)
            if record:
                records.append(record)
    return records


def _read_record(
    label_format: PerImageFormat, image: Path, label: str | None, other_label: str | None, context: ReadContext
) -> Record | None:
    """Read one image's labels, and note every repair and fault. Return None if there is nothing to read."""
    if not (label or other_label) and image.suffix.lower() in UNREADABLE_SUFFIXES:
        context.scan_report.note("Images with no label file, in a format that is not read, were left out", image)
        return None
    with context.scan_report.catching(image):
        header = read_header(image)
        if label:
            boxes = label_format.read_boxes(Path(label), image, header.size, context)
        elif other_label:
            raise IoULabError(
                f"{other_label} is in another format than the labels around it. Save it as {label_format.name}."
            )
        else:
            context.scan_report.note("Images with no label file count as background", image)
            boxes = []
        return make_record(image, header, boxes, context.scan_report, label_file=Path(label) if label else None)
    return None
