"""Finding the label file that goes with an image, in the formats that have one per image."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from ioulab.datasets.findings import Findings
from ioulab.datasets.paths import child_folder
from ioulab.images import is_picture

IMAGE_FOLDERS = ("images", "jpegimages", "image", "img", "imgs")
CLASS_LISTS = ("classes.txt", "_classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


class Sidecars:
    """Labels lie in a folder that mirrors `images`, or else beside the images."""

    def __init__(self, suffix: str, folder_names: tuple[str, ...]) -> None:
        self.suffix, self.folder_names = suffix, folder_names
        self._labels_for = functools.cache(self._list_labels)

    def find(self, image: Path) -> Path | None:
        return self._labels_for(image.parent).get(image.stem)

    def expected(self, image: Path) -> Path:
        return self._folders(image.parent)[0] / (image.stem + self.suffix)

    def note_strays(self, images: Sequence[Path], findings: Findings) -> None:
        """A label whose image was renamed or lost would otherwise vanish without a word."""
        for folder in dict.fromkeys(image.parent for image in images):
            stems = {path.stem for path in folder.iterdir() if is_picture(path)}
            for stem, label in sorted(self._labels_for(folder).items()):
                if stem not in stems and label.name not in CLASS_LISTS and label.parent != folder:
                    findings.note("Label files with no image of their name were left out", label)

    def _folders(self, folder: Path) -> list[Path]:
        for images in (folder, *folder.parents):
            if images.name.lower() in IMAGE_FOLDERS:
                mirror = child_folder(images.parent, *self.folder_names) or images.parent / self.folder_names[0]
                return [mirror / folder.relative_to(images), folder]
        return [child_folder(folder, *self.folder_names) or folder, folder]

    def _list_labels(self, folder: Path) -> dict[str, Path]:
        labels = {}
        for place in reversed(self._folders(folder)):
            for name in os.listdir(place) if place.is_dir() else ():  # noqa: PTH208, for speed
                if name.lower().endswith(self.suffix) and not name.startswith("."):
                    labels[name[: -len(self.suffix)]] = place / name
        return labels
