"""Finding the label file that goes with an image, in the formats that have one per image."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ioulab.datasets.paths import child_folder, names_in, prefix_of
from ioulab.datasets.scan_report import ScanReport
from ioulab.imaging.images import is_picture

IMAGE_FOLDER = re.compile(r"(?i)(.*[_ -])?(?:(?:jpeg)?images?|imgs?)")  # also with a prefix, as train_images
CLASS_LISTS = ("classes.txt", "_classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")


class LabelFinder:
    """Labels lie in a folder of their own, most often one that mirrors `images`, or else beside the images."""

    def __init__(self, suffix: str, folder_names: tuple[str, ...]) -> None:
        self.suffix, self.folder_names = suffix, folder_names
        # Thousands of image folders may share one parent, or one folder of labels.
        self._listing, self._child = functools.cache(self._list), functools.cache(child_folder)
        self._listings_for = functools.cache(self._find_listings)

    def find(self, images: Sequence[Path]) -> list[str | None]:
        """As text, since a Path for each would take longer to make than the file does to read."""
        places = (os.fspath(image).rpartition(os.sep) for image in images)
        return [self._label(folder or slash, name) for folder, slash, name in places]

    def expected(self, image: Path) -> Path:
        return self._folders(image.parent)[0] / (image.stem + self.suffix)

    def note_strays(self, images: Sequence[Path], scan_report: ScanReport) -> None:
        """A label whose image was renamed or lost would otherwise vanish without a word."""
        folders = {folder or slash for folder, slash, _ in (os.fspath(image).rpartition(os.sep) for image in images)}
        users = Counter(
            self._label(folder, name) for folder in folders for name in filter(is_picture, names_in(Path(folder)))
        )
        for label in sorted({label for label in self._offered(folders) if users[label] != 1}):
            if users[label]:
                scan_report.note("Label files serve several images of one name", label)
            elif not Path(label).name.lower().startswith("readme"):
                scan_report.note("Label files with no image of their name in the split were left out", label)

    def _folders(self, folder: Path) -> list[Path]:
        """Where the labels of that folder's images may be, the likeliest first."""
        inner = [child for child in [child_folder(folder, *self.folder_names)] if child]
        for images in (folder, *folder.parents):
            if match := IMAGE_FOLDER.fullmatch(images.name):
                names = [(match[1] or "").lower() + name for name in self.folder_names]
                mirror = self._child(images.parent, *names) or images.parent / names[0]
                return [mirror / folder.relative_to(images), *inner, mirror / "xmls", mirror]
        return inner or [folder]

    def _label(self, folder: str, image_name: str) -> str | None:
        apart, beside = self._listings_for(folder)
        return apart.get(stem := image_name.rpartition(".")[0]) or beside.get(stem)

    def _offered(self, folders: Iterable[str]) -> Iterator[str]:
        """Every label that an image of those folders could have."""
        pairs = [self._listings_for(folder) for folder in folders]
        yield from (label for apart in {id(apart): apart for apart, _ in pairs}.values() for label in apart.values())
        yield from (label for apart, beside in pairs for stem, label in beside.items() if stem not in apart)

    def _find_listings(self, folder: str) -> tuple[dict[str, str], dict[str, str]]:
        """The labels in a folder of their own, and those beside the images."""
        apart = next(filter(None, map(self._listing, self._folders(Path(folder)))), dict[str, str]())
        return apart, self._listing(Path(folder))

    def _list(self, folder: Path) -> dict[str, str]:
        """By stem."""
        prefix = prefix_of(folder)
        wanted = (name for name in names_in(folder) if name.lower().endswith(self.suffix) and not name.startswith("."))
        return {name[: -len(self.suffix)]: prefix + name for name in wanted if name not in CLASS_LISTS}
