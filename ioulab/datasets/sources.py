"""Reading one source of a split, in whichever format it turns out to be."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.concurrency import progress
from ioulab.datasets.coco import read_coco
from ioulab.datasets.description import Description, Source
from ioulab.datasets.findings import Findings
from ioulab.datasets.lists import is_keras_list, listed_images, read_keras
from ioulab.datasets.paths import pictures_under
from ioulab.datasets.records import CLASS_LIMIT, Part
from ioulab.datasets.repair import checked_size, make_record
from ioulab.datasets.sidecars import Sidecars
from ioulab.datasets.voc import voc_boxes
from ioulab.datasets.yolo import yolo_boxes
from ioulab.errors import IoULabError
from ioulab.images import is_picture


@dataclass
class SourceReader:
    description: Description
    findings: Findings

    def __post_init__(self) -> None:
        self.class_count = len(self.description.names or ()) or CLASS_LIMIT
        self.yolo, self.voc = Sidecars(".txt", ("labels", "annotations")), Sidecars(".xml", ("annotations", "labels"))

    def read(self, source: Source) -> Part:
        if isinstance(source, list):
            return self._read_images(source, source[0].parent)
        if source.is_dir():
            return self._read_images(pictures_under(source), source)
        if source.suffix.lower() == ".json":
            return read_coco(source, self.findings)
        if is_picture(source):
            return self._read_images([source], source)
        if is_keras_list(source):
            return read_keras(source, self.description.root, self.class_count, self.findings)
        return self._read_images(listed_images(source, self.description.root, self.findings), source)

    def _read_images(self, images: Sequence[Path], origin: Path) -> Part:
        if not images:
            self.findings.stop_at_faults()
            raise IoULabError(f"no images in {origin}.")
        texts, xmls = (sum(map(bool, map(labels.find, images))) for labels in (self.yolo, self.voc))
        if texts or xmls:
            # Both are there after a conversion, and only the XML names its classes.
            return self._read_sidecars(
                images, origin, is_voc=xmls > texts or (xmls == texts and not self.description.names)
            )
        if (origin / "_annotations.txt").is_file():
            return self.read(origin / "_annotations.txt")
        holders = [origin / "_annotations.coco.json"]
        holders += [folder / "annotations" / f"instances_{origin.name}.json" for folder in origin.parents[:2]]
        for holder in filter(Path.is_file, holders):
            return read_coco(holder, self.findings, origin)
        expected = f"{self.yolo.expected(images[0])} (YOLO) or {self.voc.expected(images[0])} (VOC)"
        raise NoLabelsError(f"no labels found for {origin}. For {images[0].name}, expected {expected}.", images)

    def _read_sidecars(self, images: Sequence[Path], origin: Path, is_voc: bool) -> Part:
        findings, labels, classes, records = self.findings, self.voc if is_voc else self.yolo, dict[str, int](), []
        for image in progress(images, "Reading labels"):
            with findings.catching(image):
                size, label, boxes = checked_size(image, findings), labels.find(image), []
                if label is None and (other := (self.yolo if is_voc else self.voc).find(image)):
                    raise IoULabError(f"{other} is in another format than the labels around it. Save it as they are.")
                if label is None:
                    findings.note("Images with no label file count as background", image)
                elif is_voc:
                    boxes = voc_boxes(label, image, size, classes, findings)
                else:
                    boxes = yolo_boxes(label, image, size, self.class_count, self.description.has_keypoints, findings)
                records.append(make_record(image, size, boxes, findings))
        labels.note_strays(images, findings)
        return Part(records, origin, tuple(classes) if is_voc else None)

    def as_background(self, images: Sequence[Path]) -> Part:
        return self._read_sidecars(images, images[0].parent, is_voc=False)


class NoLabelsError(IoULabError):
    def __init__(self, message: str, images: Sequence[Path]) -> None:
        super().__init__(message)
        self.images = images
