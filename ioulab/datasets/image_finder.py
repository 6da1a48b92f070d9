"""Finding the images that an annotation file names."""

import functools
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ioulab.datasets.paths import (
    UPLOAD_PREFIX,
    child_folder,
    find_image,
    images_under,
    plain_stem,
    walk,
    written_path,
)
from ioulab.datasets.split_names import split_mentioned_by
from ioulab.errors import IoULabError


def image_folders_of(path: Path) -> list[Path]:
    """Return where the images of a file like `annotations/instances_val2017.json` may be, the likeliest first."""
    root = path.parent.parent if path.parent.name.lower() in ("annotations", "labels") else path.parent
    candidates = (child_folder(root, "images", "data"), root, path.parent)
    general_folders = list(dict.fromkeys(filter(None, candidates)))
    children = [folder for parent in general_folders for folder, _ in walk(parent, depth=1) if folder != parent]

    exact_name = path.stem.lower().removeprefix("instances_")
    split = split_mentioned_by([path.stem])
    split_folders = [folder for folder in children if folder.name.lower() == exact_name]
    if split and not split_folders:
        split_folders = [folder for folder in children if split_mentioned_by([folder.name]) == split]

    folders = []
    for folder in split_folders:
        folders.append(folder)
        if images := child_folder(folder, "images"):
            folders.append(images)
    return folders + general_folders


class ImageFinder:
    """This looks for an image near its annotation file, and then by its name in all of the dataset's folder.

    The second search is for tools that export no images, and that renamed the ones that they were given.
    """

    def __init__(self, annotation_file: Path, root: Path) -> None:
        self._root = root
        self._folders = image_folders_of(annotation_file)
        self._split = self._split_of(annotation_file)

    def find(self, written: str, location: str) -> Path:
        """Return the image that a path or an address in the annotation file stands for."""
        with suppress(IoULabError):
            return find_image(written, self._folders, location)
        name = written_path(written).name
        stem = plain_stem(name)
        matches = self._images_by_stem.get(stem) or self._images_by_stem.get(UPLOAD_PREFIX.sub("", stem), [])
        if self._split:
            matches = [image for image in matches if self._split_of(image) in (self._split, None)]
        matches = [image for image in matches if image.name == name] or matches
        if not matches:
            raise IoULabError(f"{location}: no image named {name} in {self._root}. Put it there, or remove its entry.")
        if len(matches) > 1:
            raise IoULabError(f"{location}: {name} could be {matches[0]} or {matches[1]}. Give its folder too.")
        return matches[0]

    def _split_of(self, path: Path) -> str | None:
        return split_mentioned_by(
            path.relative_to(self._root).parts if path.is_relative_to(self._root) else [path.name]
        )

    @functools.cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for image in images_under(self._root):
            images[plain_stem(image.name)].append(image)
        return images
