"""Reading one folder or file of a split, in whichever of the `label_formats` it has."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ioulab.datasets.coco import read_coco
from ioulab.datasets.dataset_config import DatasetConfig, SplitSource
from ioulab.datasets.formats import AnnotationFileFormat, ReadContext
from ioulab.datasets.label_formats import annotation_file_format, new_label_finder, usual_format
from ioulab.datasets.label_search import LabelSearch
from ioulab.datasets.lists import listed_images, starts_with_image
from ioulab.datasets.paths import images_under
from ioulab.datasets.per_image import ImageLabels, choose_labels, scan
from ioulab.datasets.records import CLASS_LIMIT, Record, RecordGroup
from ioulab.datasets.scan_cache import read_with_cache
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.unread_formats import LABEL_SUFFIXES, not_read_message, unread_format
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name


class NoLabelsError(IoULabError):
    """None of these images has a label in a format that is read."""

    def __init__(self, message: str, images: Sequence[Path], has_unread_labels: bool) -> None:
        super().__init__(message)
        self.images = images
        self.has_unread_labels = has_unread_labels  # so the images are not background


class SourceReader:
    """This reads the folders and files that make up a dataset's splits."""

    def __init__(self, config: DatasetConfig, scan_report: ScanReport) -> None:
        self.config = config
        self.scan_report = scan_report
        self._class_count = len(config.names or ()) or CLASS_LIMIT
        self._finder = new_label_finder()
        self._search = LabelSearch(config.root)
        self._read_once = functools.cache(self._read_apart)  # one file may label the images of several splits

    def read_split(self, split: str) -> list[RecordGroup]:
        """Read each source of a split. A source with no labels is background, as long as another source has labels."""
        groups = []
        unlabelled = []
        for source in self.config.splits[split]:
            try:
                groups += self._read_source(source)
            except NoLabelsError as error:
                if error.has_unread_labels:
                    raise
                unlabelled.append(error)
        if not groups:
            raise unlabelled[0]
        return groups + [self._read_as_background(error.images) for error in unlabelled]

    def _read_source(self, source: SplitSource) -> list[RecordGroup]:
        """Return the records of one source. Raise `NoLabelsError` if it has images and no labels."""
        if isinstance(source, list):
            return self._read_images(source, Path(os.path.commonpath((source[0].parent, source[-1].parent))))
        if source.is_dir():
            return self._read_images(images_under(source), source)
        if is_image_name(source):
            return self._read_images([source], source)
        return self._read_file(source)

    def _read_as_background(self, images: Sequence[Path]) -> RecordGroup:
        """Return records with no objects for those images."""
        no_files = [None] * len(images)
        group = self._read_label_files(images, ImageLabels(usual_format(".txt"), no_files, no_files), images[0].parent)
        return RecordGroup(group.records, group.origin, names=())

    def _read_file(self, path: Path, image_folder: Path | None = None) -> list[RecordGroup]:
        """Read an annotation file, or the images that a list names."""
        context = self._context(self.scan_report, image_folder)
        if file_format := annotation_file_format(path):
            return [file_format.read(path, context)]
        suffix = path.suffix.lower()
        if unread_format(path):
            raise IoULabError(not_read_message(path))
        if suffix == ".json":
            return [read_coco(path, context)]  # its error says what the file lacks
        if suffix != ".txt" and suffix in LABEL_SUFFIXES and not starts_with_image(path):
            raise IoULabError(not_read_message(path))
        return self._read_images(listed_images(path, self.config.root, self.scan_report), path)

    def _read_images(self, images: Sequence[Path], origin: Path) -> list[RecordGroup]:
        """Find the labels of those images, and read them."""
        if not images:
            self.scan_report.stop_at_faults()
            raise IoULabError(f"no images in {origin}.")
        found = self._finder.find(images)
        labels = choose_labels(found, needs_names=not self.config.names)
        if labels and labels.are_few() and self._annotated_count(images) > 2 * labels.file_count():
            for file in filter(None, labels.files):
                self.scan_report.note("Files were passed over, as an annotation file labels far more images", file)
        elif labels:
            return [self._read_label_files(images, self._with_other_files(images, labels), origin)]
        if annotation_file := _usual_annotation_file(origin):
            return self._read_file(annotation_file, image_folder=origin)
        if groups := self._read_from_annotation_files(images):
            return groups

        first_files = [Path(next(filter(None, files))) for files in found.values()]
        unread = next(filter(unread_format, first_files), None) or self._search.unread_file_of(images)
        if unread:
            raise NoLabelsError(not_read_message(unread), images, has_unread_labels=True)
        raise NoLabelsError(self._search.why_unlabelled(images, origin, self._finder), images, has_unread_labels=False)

    def _annotated_count(self, images: Sequence[Path]) -> int:
        """Count the images that have boxes in the dataset's annotation files. A faulty file may be a stray one."""
        annotated: set[Path] = set()
        for path in self._search.annotation_files_for(images):
            with suppress(IoULabError):
                _, group, _ = self._read_once(path)
                annotated.update(record.path for record in group.records if len(record.boxes))
        return len(annotated.intersection(images))

    def _with_other_files(self, images: Sequence[Path], labels: ImageLabels) -> ImageLabels:
        """Add the file that labels a whole folder in another format, so that its images are not background."""
        if all(labels.files):
            return labels
        folders = [os.path.dirname(image) for image in images]  # noqa: PTH120, for speed
        labelled_folders = {folder for folder, file in zip(folders, labels.files, strict=True) if file}
        unlabelled = (image for folder, image in zip(folders, images, strict=True) if folder not in labelled_folders)
        by_folder = {str(folder): str(file) for folder, file in self._search.files_that_name(unlabelled).items()}
        other_files = [file or by_folder.get(folder) for folder, file in zip(folders, labels.other_files, strict=True)]
        return labels._replace(other_files=other_files)

    def _read_label_files(self, images: Sequence[Path], labels: ImageLabels, origin: Path) -> RecordGroup:
        """Read each image's label file, or take the result from the cache."""
        label_format = labels.label_format

        def read(scan_report: ScanReport) -> RecordGroup:
            context = self._context(scan_report)
            category_ids = tuple(context.class_id_of(name, origin) + 1 for name in label_format.fixed_names)
            records = scan(images, labels, context)
            names = tuple(context.class_ids) if label_format.has_class_names else None
            return RecordGroup(records, origin, names, category_ids or None)

        settings = (label_format.name, self._class_count, self.config.has_keypoints)
        files = list(filter(None, (*labels.files, *labels.other_files)))
        group = read_with_cache(origin, settings, files, images, self.scan_report, read)
        self._finder.note_strays(images, labels.files, label_format.suffix, self.scan_report)
        return group

    def _read_from_annotation_files(self, images: Sequence[Path]) -> list[RecordGroup]:
        """Return the records that the dataset's annotation files have for those images, if any."""
        wanted = set(images)
        files_by_image: dict[Path, Path] = {}
        groups = []
        lists_backgrounds = False
        for path in self._search.annotation_files_for(images):
            file_format, group, own_report = self._read_once(path)
            records = [record for record in group.records if record.path in wanted]
            labelled = {record.path for record in records} | (wanted & own_report.faults.keys())
            if not labelled:
                continue
            for image in sorted(labelled):
                if files_by_image.setdefault(image, path) != path:
                    raise IoULabError(
                        f"{files_by_image[image]} and {path} both label {image.name}. "
                        "Name the one to use, as --data or in a data yaml."
                    )
            self.scan_report.take_from(own_report)
            groups.append(dataclasses.replace(group, records=records))
            lists_backgrounds |= file_format.lists_backgrounds

        unlisted = [image for image in images if image not in files_by_image]
        if groups and unlisted and not lists_backgrounds:
            if unread := self._search.unread_file_of(unlisted):
                raise IoULabError(not_read_message(unread))
            groups.append(self._read_as_background(unlisted))
        elif groups and not self.config.is_discovered:  # a discovered dataset reports all of its unused images
            for image in unlisted:
                self.scan_report.note("Images that no annotation file lists were left out", image)
        return groups

    def _read_apart(self, path: Path) -> tuple[AnnotationFileFormat, RecordGroup, ScanReport]:
        """Read an annotation file with a report of its own, as it may turn out to be about other images."""
        file_format = annotation_file_format(path)
        assert file_format
        own_report = ScanReport(self.scan_report.keeps_sources)
        return file_format, file_format.read(path, self._context(own_report)), own_report

    def _context(self, scan_report: ScanReport, image_folder: Path | None = None) -> ReadContext:
        return ReadContext(self.config.root, self._class_count, self.config.has_keypoints, scan_report, image_folder)


def readable_records(config: DatasetConfig, split: str) -> list[Record]:
    """Return what can be read of a split that the command does not use, and that may therefore be faulty."""
    try:
        groups = SourceReader(config, ScanReport()).read_split(split)
    except IoULabError:
        return []
    return [record for group in groups for record in group.records]


def _usual_annotation_file(image_folder: Path) -> Path | None:
    """Return the file that labels a folder of images, where Roboflow or COCO puts it."""
    candidates = [image_folder / "_annotations.txt", image_folder / "_annotations.coco.json"]
    for parent in image_folder.parents[:2]:
        candidates.append(parent / "annotations" / f"instances_{image_folder.name}.json")
    return next(filter(Path.is_file, candidates), None)
