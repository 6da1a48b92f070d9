"""Reading one source of a split, in whichever format it turns out to be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ioulab.datasets.coco import read_coco
from ioulab.datasets.dataset_config import DatasetConfig, Source
from ioulab.datasets.headers import read_header
from ioulab.datasets.label_finder import LabelFinder
from ioulab.datasets.lists import is_keras_list, listed_images, read_keras
from ioulab.datasets.paths import pictures_under
from ioulab.datasets.records import CLASS_LIMIT, Part, Record
from ioulab.datasets.repair import make_record
from ioulab.datasets.scan_cache import cached_part
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.voc import voc_boxes
from ioulab.datasets.yolo import plain_records, yolo_boxes
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_picture
from ioulab.system.concurrency import progress

IMAGES_AT_ONCE = 1000
Labels = Sequence[str | None]  # each image's file, if it has one
Entry = tuple[Path, str | None, str | None]  # an image, its label file, and any in the other format


@dataclass
class SourceReader:
    description: DatasetConfig
    scan_report: ScanReport

    def __post_init__(self) -> None:
        self.class_count = len(self.description.names or ()) or CLASS_LIMIT
        self.yolo, self.voc = (
            LabelFinder(".txt", ("labels", "annotations")),
            LabelFinder(".xml", ("annotations", "labels")),
        )

    def read(self, source: Source) -> Part:
        if isinstance(source, list):
            return self._read_images(source, source[0].parent)
        if source.is_dir():
            return self._read_images(pictures_under(source), source)
        if source.suffix.lower() == ".json":
            return read_coco(source, self.scan_report)
        if is_picture(source):
            return self._read_images([source], source)
        if is_keras_list(source):
            return read_keras(source, self.description.root, self.class_count, self.scan_report)
        return self._read_images(listed_images(source, self.description.root, self.scan_report), source)

    def _read_images(self, images: Sequence[Path], origin: Path) -> Part:
        if not images:
            self.scan_report.stop_at_faults()
            raise IoULabError(f"no images in {origin}.")
        texts, xmls = self.yolo.find(images), self.voc.find(images)
        if any(texts) or any(xmls):
            return self._read_sidecars(images, origin, texts, xmls)
        if (origin / "_annotations.txt").is_file():
            return self.read(origin / "_annotations.txt")
        holders = [origin / "_annotations.coco.json"]
        holders += [folder / "annotations" / f"instances_{origin.name}.json" for folder in origin.parents[:2]]
        for holder in filter(Path.is_file, holders):
            return read_coco(holder, self.scan_report, origin)
        expected = f"{self.yolo.expected(images[0])} (YOLO) or {self.voc.expected(images[0])} (VOC)"
        raise NoLabelsError(f"no labels found for {origin}. For {images[0].name}, expected {expected}.", images)

    def _read_sidecars(self, images: Sequence[Path], origin: Path, texts: Labels, xmls: Labels) -> Part:
        # Both are there after a conversion, and only the XML names its classes.
        lead = texts.count(None) - xmls.count(None)
        is_voc = lead > 0 or (lead == 0 and any(xmls) and not self.description.names)
        labels, others = (xmls, texts) if is_voc else (texts, xmls)
        settings, files = (
            (is_voc, self.class_count, self.description.has_keypoints),
            list(filter(None, (*labels, *others))),
        )

        def read(scan_report: ScanReport) -> Part:
            return self._scan(zip(images, labels, others, strict=True), len(images), origin, is_voc, scan_report)

        part = cached_part(origin, settings, files, images, self.scan_report, read)
        (self.voc if is_voc else self.yolo).note_strays(images, self.scan_report)
        return part

    def _scan(self, entries: Iterator[Entry], count: int, origin: Path, is_voc: bool, scan_report: ScanReport) -> Part:
        classes, records, remaining = dict[str, int](), [], iter(progress(entries, "Reading labels", count))
        while chunk := list(islice(remaining, IMAGES_AT_ONCE)):
            pairs = [(image, None if is_voc else label) for image, label, _ in chunk]
            for entry, plain in zip(chunk, plain_records(pairs, self.class_count), strict=True):
                if record := plain or self._with_care(entry, classes if is_voc else None, scan_report):
                    records.append(record)
        return Part(records, origin, tuple(classes) if is_voc else None)

    def _with_care(self, entry: Entry, voc_classes: dict[str, int] | None, scan_report: ScanReport) -> Record | None:
        """Box by box, with every repair and fault noted."""
        image, label, other = entry
        with scan_report.catching(image):
            header, boxes = read_header(image), []
            if label is None and other:
                raise IoULabError(f"{other} is in another format than the labels around it. Save it as they are.")
            if label is None:
                scan_report.note("Images with no label file count as background", image)
            elif voc_classes is not None:
                boxes = voc_boxes(Path(label), image, header.size, voc_classes, scan_report)
            else:
                boxes = yolo_boxes(
                    Path(label), image, header.size, self.class_count, self.description.has_keypoints, scan_report
                )
            return make_record(image, header, boxes, scan_report)
        return None

    def as_background(self, images: Sequence[Path]) -> Part:
        return self._read_sidecars(images, images[0].parent, [None] * len(images), [None] * len(images))


class NoLabelsError(IoULabError):
    def __init__(self, message: str, images: Sequence[Path]) -> None:
        super().__init__(message)
        self.images = images
