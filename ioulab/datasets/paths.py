"""Finding and reading a dataset's files."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ioulab.errors import IoULabError, reraise
from ioulab.imaging.images import is_picture
from ioulab.system.run_folders import RUN_MARK

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def written_path(text: str) -> Path:
    """A path from a file that may have been written on Windows."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111, which raises for '~name.jpg'


def read_text(path: Path, byte_limit: int = 1 << 30) -> str:
    try:
        if path.stat().st_size > byte_limit:
            raise IoULabError(f"{path} is larger than the limit of {byte_limit:,} bytes for such a file.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise IoULabError(f"cannot read {path}: {error.strerror}.") from None
    if "\0" in text:
        raise IoULabError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def numbered_lines(path: Path, byte_limit: int = 1 << 30, most: int | None = None) -> list[tuple[str, str]]:
    """Returns the place and text of each line that is neither blank nor a comment, or of the first `most` of them."""
    lines = enumerate(map(str.strip, read_text(path, byte_limit).split("\n")), 1)
    placed = ((f"{path}, line {number}", line) for number, line in lines if line and not line.startswith("#"))
    return list(islice(placed, most))


def name_list(path: Path) -> tuple[str, ...]:
    """A class on each line, where '#' is a name like any other and a blank line would shift the rest."""
    return tuple(line.strip() for line in read_text(path).rstrip().split("\n"))


def split_named_by(parts: Sequence[str]) -> str | None:
    """By the outermost of these names that is a split's, such as 'val2017', or else mentions one: 'obj_valid_data'."""
    words = [re.findall("[a-z]+", part.lower()) for part in parts]
    exact = [SPLIT_WORDS["".join(of_part)] for of_part in words if "".join(of_part) in SPLIT_WORDS]
    mentioned = [SPLIT_WORDS[word] for of_part in words for word in of_part if word in SPLIT_WORDS]
    return next(iter(exact + mentioned), None)


def walk(folder: Path, depth: int = 64) -> Iterator[tuple[Path, list[str]]]:
    """Each folder down to `depth` below, linked ones too, with its files. Hidden ones are not the user's."""
    visited = set[str]()
    for parent, folders, files in os.walk(folder, followlinks=True, onerror=reraise):
        path, real = Path(parent), os.path.realpath(parent)
        if RUN_MARK in files and path != folder:
            folders.clear()
            continue
        descend = real not in visited and len(path.parts) - len(folder.parts) < depth
        folders[:] = sorted(name for name in folders if descend and not name.startswith((".", "__MACOSX")))
        if real not in visited:
            visited.add(real)
            yield path, sorted(name for name in files if not name.startswith("."))


def pictures_under(folder: Path) -> list[Path]:
    return [parent / name for parent, files in walk(folder) for name in files if is_picture(name)]


def prefix_of(folder: Path) -> str:
    """What goes before a name in the text of `folder / name`, which is far quicker to make than that Path."""
    return str(folder / "_")[:-1]


def names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208, for speed


def child_folder(folder: Path, *names: str) -> Path | None:
    """The first of the lower-case `names` that the folder holds, in any case."""
    found = sorted(name for name in names_in(folder) if name.lower() in names)
    children = {name.lower(): folder / name for name in found if (folder / name).is_dir()}
    return next((children[name] for name in names if name in children), None)


def find_image(written: str, bases: Sequence[Path], place: str) -> Path:
    """Tools write paths of the machine that they ran on, so leading folders are dropped until the rest is found."""
    path = written_path(written)
    for dropped in range(len(path.parts)):
        for base in bases:
            if os.path.isfile(candidate := base.joinpath(*path.parts[dropped:])):  # noqa: PTH113, which can raise
                return candidate
    raise IoULabError(f"{place}: no image at {bases[0] / path}. Put it there, or remove its entry.")
