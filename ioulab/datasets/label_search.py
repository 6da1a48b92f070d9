"""Looking through a dataset's folders for files that label many images, or that hold labels of any kind."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ioulab.datasets.documents import file_start
from ioulab.datasets.label_finder import CLASS_LISTS, IMAGE_FOLDER, LabelFinder
from ioulab.datasets.label_formats import annotation_file_format, per_image_format
from ioulab.datasets.paths import FolderTree, walk
from ioulab.datasets.split_names import split_mentioned_by
from ioulab.datasets.unread_formats import LABEL_SUFFIXES, may_hold_boxes, not_read_message, unread_format

DEPTH = 4  # enough to reach VOCdevkit/VOC2007/ImageSets/Main
MOST_ANNOTATION_FILES = 100  # a folder with more files of one suffix has a file for each image
ANNOTATION_FILE_NAME = re.compile(r"(?i)annot|instances|coco|result|project|train|val|test")
BETWEEN_NAMES = re.compile(r'["/\\,;\t\n]')


def possible_label_files(tree: FolderTree) -> Iterator[Path]:
    """Yield the files whose suffix a label file could have. A folder of per-image files yields only its first few."""
    for folder, names in tree.items():
        names_by_suffix = defaultdict(list)
        for name in names:
            if name.lower().endswith(LABEL_SUFFIXES) and name not in CLASS_LISTS:
                names_by_suffix[name.rpartition(".")[2]].append(name)
        for suffix, same_suffix in names_by_suffix.items():
            if suffix == "json" and len(same_suffix) > MOST_ANNOTATION_FILES:  # a COCO file may lie among labelme's
                same_suffix.sort(key=lambda name: (not ANNOTATION_FILE_NAME.search(name), len(name)))
            yield from (folder / name for name in same_suffix[:MOST_ANNOTATION_FILES])


def annotation_files(tree: FolderTree) -> list[Path]:
    """Return the files that label many images, in a format that is read. Text files are found as lists."""
    return [
        path for path in possible_label_files(tree) if path.suffix.lower() != ".txt" and annotation_file_format(path)
    ]


class LabelSearch:
    """This searches a dataset's folder on behalf of images that have no label files of their own."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree = functools.cache(lambda top: dict(walk(top, DEPTH if top == root else 1)))
        self._annotation_files = functools.cache(lambda top: annotation_files(self._tree(top)))
        self._files_of_boxes = functools.cache(_files_of_boxes)

    def _top_folder(self, image: Path) -> Path:
        """Return the folder to search for an image's labels. A data yaml may name a folder outside its own."""
        top = self._root if image.is_relative_to(self._root) else image.parent
        return _outside_images(top)

    def annotation_files_for(self, images: Sequence[Path]) -> list[Path]:
        """Return the annotation files that are named for the images' split, or else those named for none."""
        top = self._top_folder(images[0])
        files_by_split = defaultdict(list)
        for path in self._annotation_files(top):
            files_by_split[split_mentioned_by(path.relative_to(top).parts)].append(path)
        split = split_mentioned_by(images[0].relative_to(top).parts)
        if split is None:
            return [path for paths in files_by_split.values() for path in paths]
        return files_by_split[split] or files_by_split[None]

    def files_that_name(self, images: Iterable[Path]) -> dict[Path, Path]:
        """Return, by the images' folder, a file of labels that lies with them and names any of them."""
        names_by_folder = defaultdict(set)
        for image in images:
            names_by_folder[image.parent].add(image.name)
        found = {}
        for folder, names in names_by_folder.items():
            for path in (*self._files_of_boxes(_outside_images(folder)), *self._files_of_boxes(folder)):
                if not names.isdisjoint(BETWEEN_NAMES.split(file_start(path))):
                    found[folder] = path
        return found

    def unread_file_of(self, images: Iterable[Path]) -> Path | None:
        """Return a file that labels any of the images in a format that is not read."""
        return next((path for path in self.files_that_name(images).values() if not annotation_file_format(path)), None)

    def why_unlabelled(self, images: Sequence[Path], origin: Path, finder: LabelFinder) -> str:
        """Return the error message for images whose labels were not found. It names any label file in sight."""
        image = images[0]
        top = self._top_folder(image)
        split = split_mentioned_by(image.relative_to(top).parts)
        files = [
            path
            for path in possible_label_files(self._tree(top))
            if split is None or split_mentioned_by(path.relative_to(top).parts) in (split, None)
        ]
        if unread := next((path for path in files if unread_format(path) and not annotation_file_format(path)), None):
            return not_read_message(unread)
        for path in sorted(filter(_may_be_labels, files), key=may_hold_boxes, reverse=True):
            suffix = path.suffix.lower()
            if not file_start(path):
                return f"{path} is empty, and no other file labels {origin}. Export the labels again."
            if label_format := per_image_format(suffix, [path]):
                return (
                    f"{path} is a {label_format.name} label file, but no image of {origin} has one where it is looked "
                    f"for. For {image.name}, expected {finder.expected(image, suffix)}. Move or rename the labels."
                )
            if annotation_file_format(path):
                return f"{path} labels none of the images of {origin}, such as {image.name}."
            return not_read_message(path)
        expected = f"{finder.expected(image, '.txt')} (YOLO) or {finder.expected(image, '.xml')} (VOC)"
        return f"no labels found for {origin}. For {image.name}, expected {expected}."


def _may_be_labels(path: Path) -> bool:
    """Tell by its content or its name. A text file's name tells little, as lists of classes have such names too."""
    return may_hold_boxes(path) or (path.suffix.lower() != ".txt" and "annot" in path.name.lower())


def _outside_images(folder: Path) -> Path:
    """Return the folder, or its parent if it is called `images`, as labels then lie beside it."""
    match = IMAGE_FOLDER.fullmatch(folder.name)
    return folder.parent if match and not match["prefix"] else folder  # `fish_images` may be a whole dataset


def _files_of_boxes(folder: Path) -> list[Path]:
    """Return the folder's own files that have a known format with many images to a file, whether it is read or not."""
    files = possible_label_files(dict(walk(folder, depth=0)))
    return [path for path in files if unread_format(path) or annotation_file_format(path)]
