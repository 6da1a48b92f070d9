"""Finding and reading a dataset's files."""

import os
from pathlib import Path

from ioulab.errors import IoULabError
from ioulab.images import is_picture


def written_path(text: str) -> Path:
    """A path from a file that may have been written on Windows."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111, which raises for '~name.jpg'


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise IoULabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def pictures_under(folder: Path) -> list[Path]:
    """In it and its subfolders, linked ones too; hidden files and folders are not the user's."""
    found, visited = [], set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += filter(is_picture, map(Path(parent).joinpath, sorted(files)))
    return found


def listed_pictures(listing: Path, root: Path) -> list[Path]:
    """The images of a text file with a path on each line, relative to that file or to the dataset's root."""
    found = []
    for number, line in enumerate(read_text(listing).splitlines(), 1):
        if line.strip():
            candidates = [base / written_path(line) for base in (listing.parent, root)]
            existing = next((path for path in candidates if path.is_file()), None)
            if existing is None:
                raise IoULabError(f"{listing}, line {number}: no image at {candidates[0]}. Correct or remove the line.")
            found.append(existing)
    return found
