"""The files that `--source` names."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ioulab.datasets.paths import find_image, numbered_lines, pictures_under
from ioulab.errors import IoULabError
from ioulab.images import SUFFIXES, is_picture


def find_images(sources: Sequence[str]) -> list[Path]:
    return list(dict.fromkeys(image for source in sources for image in _images_of(source)))


def _images_of(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() == ".txt":
        found = [find_image(line, (Path(), path.parent), place) for place, line in numbered_lines(path)]
    elif path.is_dir():
        found = pictures_under(path)
    elif path.exists():
        found = [path]
    else:
        found = [match for match in map(Path, sorted(glob.glob(str(path), recursive=True))) if is_picture(match)]  # noqa: PTH207
        if not found and not set(source) & set("*?["):
            raise IoULabError(f"--source {source}: no such file or folder.")
    if not found:
        raise IoULabError(f"--source {source}: no images found. These are read: {' '.join(sorted(SUFFIXES))}.")
    return found
