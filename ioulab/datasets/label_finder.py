"""Finding the label file that goes with an image, in the formats that have one per image.

Paths are plain strings here, because a Path for each label would take longer to make than the file takes to read.
"""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ioulab.datasets.paths import child_folder, names_in, prefix_of
from ioulab.datasets.scan_report import ScanReport
from ioulab.imaging.images import is_image_name

IMAGE_FOLDER = re.compile(r"(?i)(?P<prefix>.*[_ -])?(?:(?:jpeg)?images?|imgs?)")  # images, JPEGImages, train_images
CLASS_LISTS = ("classes.txt", "_classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
LabelsByStem = dict[str, str]


class LabelFinder:
    """This finds one format's label files: in a label folder, which often mirrors `images`, or beside the images."""

    def __init__(self, suffix: str, folder_names: tuple[str, ...]) -> None:
        self.suffix = suffix
        self.folder_names = folder_names
        # Thousands of image folders may share one parent, or one folder of labels.
        self._child_folder = functools.cache(child_folder)
        self._labels_in = functools.cache(self._list_labels)
        self._labels_for = functools.cache(self._find_labels)

    def find(self, images: Sequence[Path]) -> list[str | None]:
        """Return the path of each image's label file, or None where it has none."""
        return [self._label(folder, name) for folder, name in _folders_and_names(images)]

    def expected(self, image: Path) -> Path:
        """Return the likeliest path of the image's label file, to show in an error."""
        return self._label_folders(image.parent)[0] / (image.stem + self.suffix)

    def note_strays(self, images: Sequence[Path], scan_report: ScanReport) -> None:
        """Report each label file that has no image, or several. Otherwise a renamed image would go unnoticed."""
        folders = {folder for folder, _ in _folders_and_names(images)}
        image_counts: Counter[str | None] = Counter()
        for folder in folders:
            image_names = filter(is_image_name, names_in(Path(folder)))
            image_counts.update(self._label(folder, name) for name in image_names)
        strays = {label for label in self._possible_labels(folders) if image_counts[label] != 1}
        for label in sorted(strays):
            if image_counts[label]:
                scan_report.note("Label files serve several images of one name", label)
            elif not Path(label).name.lower().startswith("readme"):
                scan_report.note("Label files with no image of their name in the split were left out", label)

    def _label(self, image_folder: str, image_name: str) -> str | None:
        in_label_folder, beside_images = self._labels_for(image_folder)
        stem = image_name.rpartition(".")[0]
        return in_label_folder.get(stem) or beside_images.get(stem)

    def _possible_labels(self, image_folders: Iterable[str]) -> Iterator[str]:
        """Yield every label file that an image of those folders could have."""
        seen = set()
        for image_folder in image_folders:
            in_label_folder, beside_images = self._labels_for(image_folder)
            if id(in_label_folder) not in seen:  # image folders that share a label folder share one cached dict
                seen.add(id(in_label_folder))
                yield from in_label_folder.values()
            yield from (label for stem, label in beside_images.items() if stem not in in_label_folder)

    def _find_labels(self, image_folder: str) -> tuple[LabelsByStem, LabelsByStem]:
        """Return the labels in the first label folder that has any, and the labels beside the images."""
        beside_images = self._labels_in(Path(image_folder))
        for label_folder in self._label_folders(Path(image_folder)):
            if labels := self._labels_in(label_folder):
                return labels, beside_images
        return {}, beside_images

    def _label_folders(self, image_folder: Path) -> list[Path]:
        """Return where the labels of that folder's images may be, the likeliest first."""
        subfolder = child_folder(image_folder, *self.folder_names)
        subfolders = [subfolder] if subfolder else []
        for ancestor in (image_folder, *image_folder.parents):
            if match := IMAGE_FOLDER.fullmatch(ancestor.name):
                prefix = (match["prefix"] or "").lower()
                names = [prefix + name for name in self.folder_names]
                mirror = self._child_folder(ancestor.parent, *names) or ancestor.parent / names[0]
                return [mirror / image_folder.relative_to(ancestor), *subfolders, mirror / "xmls", mirror]
        return subfolders or [image_folder]

    def _list_labels(self, folder: Path) -> LabelsByStem:
        prefix = prefix_of(folder)
        return {
            name[: -len(self.suffix)]: prefix + name
            for name in names_in(folder)
            if name.lower().endswith(self.suffix) and not name.startswith(".") and name not in CLASS_LISTS
        }


def _folders_and_names(images: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for image in images:
        folder, separator, name = os.fspath(image).rpartition(os.sep)
        yield folder or separator, name  # the folder of '/a.jpg' is '/'
