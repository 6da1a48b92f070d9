"""The label formats, and reading one folder or file of a split in whichever format it has.

To add a format, write a module like `voc` (a label file for each image) or `lists` (one file for many images), and
add it to one of the two tables below.
"""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

from ioulab.datasets.coco import is_json, read_coco
from ioulab.datasets.dataset_config import DatasetConfig, SplitSource
from ioulab.datasets.formats import AnnotationFileFormat, PerImageFormat, ReadContext
from ioulab.datasets.headers import read_header
from ioulab.datasets.label_finder import LabelFinder
from ioulab.datasets.lists import is_keras_list, listed_images, read_keras
from ioulab.datasets.paths import images_under
from ioulab.datasets.records import CLASS_LIMIT, Record, RecordGroup
from ioulab.datasets.repair import make_record
from ioulab.datasets.scan_cache import read_with_cache
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.voc import read_voc_boxes
from ioulab.datasets.yolo import read_yolo_boxes, read_yolo_in_bulk
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name
from ioulab.system.concurrency import progress

PER_IMAGE_FORMATS = (  # the format that labels the most images reads them
    PerImageFormat(
        name="YOLO",
        suffix=".txt",
        folder_names=("labels", "annotations"),
        has_class_names=False,
        read_boxes=read_yolo_boxes,
        read_in_bulk=read_yolo_in_bulk,
    ),
    PerImageFormat(
        name="VOC",
        suffix=".xml",
        folder_names=("annotations", "labels"),
        has_class_names=True,
        read_boxes=read_voc_boxes,
    ),
)
ANNOTATION_FILE_FORMATS = (  # the first format that recognises a file reads it
    AnnotationFileFormat(recognises=is_json, read=read_coco),
    AnnotationFileFormat(recognises=is_keras_list, read=read_keras),
)

IMAGES_AT_ONCE = 1000
LabelFiles = Sequence[str | None]  # each image's label file, if it has one


class NoLabelsError(IoULabError):
    """None of these images has a label in any format."""

    def __init__(self, message: str, images: Sequence[Path]) -> None:
        super().__init__(message)
        self.images = images


class SourceReader:
    """This reads the folders and files that make up a dataset's splits."""

    def __init__(self, config: DatasetConfig, scan_report: ScanReport) -> None:
        self.config = config
        self.scan_report = scan_report
        self._class_count = len(config.names or ()) or CLASS_LIMIT
        self._finders = {
            label_format: LabelFinder(label_format.suffix, label_format.folder_names)
            for label_format in PER_IMAGE_FORMATS
        }

    def read(self, source: SplitSource) -> RecordGroup:
        """Return the records of one source. Raise `NoLabelsError` if it has images and no labels."""
        if isinstance(source, list):
            return self._read_images(source, source[0].parent)
        if source.is_dir():
            return self._read_images(images_under(source), source)
        if is_image_name(source):
            return self._read_images([source], source)
        return self._read_file(source)

    def read_as_background(self, images: Sequence[Path]) -> RecordGroup:
        """Return records with no objects for those images."""
        no_labels = [None] * len(images)
        group = self._read_label_files(PER_IMAGE_FORMATS[0], images, no_labels, no_labels, images[0].parent)
        return RecordGroup(group.records, group.origin, names=())

    def _read_file(self, path: Path, image_folder: Path | None = None) -> RecordGroup:
        """Read an annotation file. A file that no format recognises is taken for a list of images."""
        for file_format in ANNOTATION_FILE_FORMATS:
            if file_format.recognises(path):
                return file_format.read(path, self._context(self.scan_report, image_folder))
        return self._read_images(listed_images(path, self.config.root, self.scan_report), path)

    def _read_images(self, images: Sequence[Path], origin: Path) -> RecordGroup:
        """Find the labels of those images, and read them."""
        if not images:
            self.scan_report.stop_at_faults()
            raise IoULabError(f"no images in {origin}.")
        found = {label_format: finder.find(images) for label_format, finder in self._finders.items()}
        if any(map(any, found.values())):
            label_format = self._choose_format(found)
            labels = found.pop(label_format)
            other_labels = _first_of_each_image(list(found.values()))
            return self._read_label_files(label_format, images, labels, other_labels, origin)

        annotation_file = _annotation_file_of(origin)
        if annotation_file:
            return self._read_file(annotation_file, image_folder=origin)
        expected = " or ".join(
            f"{finder.expected(images[0])} ({label_format.name})" for label_format, finder in self._finders.items()
        )
        raise NoLabelsError(f"no labels found for {origin}. For {images[0].name}, expected {expected}.", images)

    def _choose_format(self, found: Mapping[PerImageFormat, LabelFiles]) -> PerImageFormat:
        """Return the format that labels the most images.

        A converted dataset has two formats for every image. Labels with class names then win only if the dataset
        does not list its classes.
        """
        needs_names = not self.config.names

        def merit(label_format: PerImageFormat) -> tuple[int, bool]:
            labels = found[label_format]
            return len(labels) - labels.count(None), label_format.has_class_names == needs_names

        return max(found, key=merit)

    def _read_label_files(
        self,
        label_format: PerImageFormat,
        images: Sequence[Path],
        labels: LabelFiles,
        other_labels: LabelFiles,
        origin: Path,
    ) -> RecordGroup:
        """Read each image's label file, or take the result from the cache. `other_labels` are in other formats."""

        def read(scan_report: ScanReport) -> RecordGroup:
            context = self._context(scan_report)
            records = _scan(label_format, images, labels, other_labels, context)
            return RecordGroup(records, origin, tuple(context.class_ids) if label_format.has_class_names else None)

        settings = (label_format.name, self._class_count, self.config.has_keypoints)
        files = list(filter(None, (*labels, *other_labels)))
        group = read_with_cache(origin, settings, files, images, self.scan_report, read)
        self._finders[label_format].note_strays(images, self.scan_report)
        return group

    def _context(self, scan_report: ScanReport, image_folder: Path | None = None) -> ReadContext:
        return ReadContext(self.config.root, self._class_count, self.config.has_keypoints, scan_report, image_folder)


def _annotation_file_of(image_folder: Path) -> Path | None:
    """Return the file that labels a folder of images, where Roboflow or COCO puts it."""
    candidates = [image_folder / "_annotations.txt", image_folder / "_annotations.coco.json"]
    for parent in image_folder.parents[:2]:
        candidates.append(parent / "annotations" / f"instances_{image_folder.name}.json")
    return next(filter(Path.is_file, candidates), None)


def _first_of_each_image(label_lists: Sequence[LabelFiles]) -> LabelFiles:
    merged = label_lists[0]
    for labels in label_lists[1:]:
        merged = [earlier or label for earlier, label in zip(merged, labels, strict=True)]
    return merged


def _scan(
    label_format: PerImageFormat,
    images: Sequence[Path],
    labels: LabelFiles,
    other_labels: LabelFiles,
    context: ReadContext,
) -> list[Record]:
    """Return the images' records. The format's fast path reads what it can, and the rest is read box by box."""
    records = []
    remaining = iter(progress(zip(images, labels, other_labels, strict=True), "Reading labels", len(images)))
    while chunk := list(islice(remaining, IMAGES_AT_ONCE)):
        if label_format.read_in_bulk:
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
    """Read one image's labels, and note every repair and fault. Return None if a fault leaves nothing to read."""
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
        return make_record(image, header, boxes, context.scan_report)
    return None
