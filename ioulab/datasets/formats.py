"""The two kinds of label format, and what their readers are given. `label_formats` lists the formats themselves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ioulab.datasets.records import Record, RecordGroup
from ioulab.datasets.repair import RawBox
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.utils.boxes import Size

ImagesAndLabels = Sequence[tuple[Path, str | None]]  # each image, with its label file if it has one


@dataclass(frozen=True)
class ReadContext:
    """This tells a reader about the dataset, and collects what the reader finds in one folder or file."""

    root: Path  # the dataset's folder
    class_count: int  # class ids must be below this
    has_keypoints: bool
    scan_report: ScanReport
    image_folder: Path | None = None  # where an annotation file's images are, if that is known
    class_ids: dict[str, int] = field(default_factory=dict)  # filled by `class_id_of`

    def class_id_of(self, name: str, location: object) -> int:
        """Return the id of a class that a label names. Classes are numbered in the order that they are met."""
        if not name.strip():
            raise IoULabError(f"{location} has no name for its class. Give it one, or remove it.")
        return self.class_ids.setdefault(name.strip(), len(self.class_ids))


@dataclass(frozen=True)
class PerImageFormat:
    """In a format of this kind each image has its own label file, with the same stem."""

    name: str
    suffix: str
    recognises: Callable[[str], bool]  # takes the starts of some label files, one after another
    read_boxes: Callable[[Path, Path, Size, ReadContext], list[RawBox]]  # takes the label, its image and that size
    has_class_names: bool = True  # the labels hold names, which `read_boxes` passes to `ReadContext.class_id_of`
    fixed_names: tuple[str, ...] = ()  # the classes in their order, if the format has its own
    # An optional fast path for many images at once. It gives None for each image that it leaves to `read_boxes`.
    read_in_bulk: Callable[[ImagesAndLabels, int], list[Record | None]] | None = None


@dataclass(frozen=True)
class AnnotationFileFormat:
    """In a format of this kind one file names many images and holds all their boxes."""

    recognises: Callable[[Path], bool]
    read: Callable[[Path, ReadContext], RecordGroup]
    lists_backgrounds: bool = True  # if not, an image that the file does not name has no objects
