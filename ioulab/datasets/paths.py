"""Finding and reading a dataset's files."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ioulab.errors import IoULabError, reraise
from ioulab.imaging.images import is_image_name
from ioulab.system.run_folders import RUN_MARK

TEXT_BYTE_LIMIT = 1 << 30
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def written_path(text: str) -> Path:
    """Return a path that a text file gives, with '~' expanded and Windows backslashes understood."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111, which raises for '~name.jpg'


def absolute_path(path: Path) -> Path:
    """Return the path made absolute. Each '..' is removed, unless a link would then make it another file."""
    short = Path(os.path.abspath(path))  # noqa: PTH100, as resolve() would follow a link away from its labels
    return short if os.path.realpath(short) == os.path.realpath(path) else path.absolute()


def read_text(path: Path, byte_limit: int = TEXT_BYTE_LIMIT) -> str:
    """Return the text of a UTF-8 file, or raise an error that says what is wrong with the file."""
    try:
        if path.stat().st_size > byte_limit:
            raise IoULabError(f"{path} is larger than the limit of {byte_limit:,} bytes for such a file.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = None
    except OSError as error:
        raise IoULabError(f"cannot read {path}: {error.strerror}.") from None
    if text is None or "\0" in text:  # UTF-16 can decode as UTF-8, with zeros between its letters
        raise IoULabError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def numbered_lines(path: Path, byte_limit: int = TEXT_BYTE_LIMIT, most: int | None = None) -> list[tuple[str, str]]:
    """Return the location and text of each line that is neither blank nor a comment, up to `most` of them."""
    lines = enumerate(map(str.strip, read_text(path, byte_limit).split("\n")), 1)
    located = ((f"{path}, line {number}", line) for number, line in lines if line and not line.startswith("#"))
    return list(islice(located, most))


def read_class_list(path: Path) -> tuple[str, ...]:
    """Return the class name on each line. No line is skipped, as that would shift the class ids after it."""
    return tuple(line.strip() for line in read_text(path).rstrip().split("\n"))


def split_named_by(names: Sequence[str]) -> str | None:
    """Return the split that a path's folder and file names point to.

    The first name that is a split's, like 'val2017', decides. If there is none, the first name that mentions a split
    decides, like 'obj_valid_data'.
    """
    words_by_name = [re.findall("[a-z]+", name.lower()) for name in names]
    whole_names = ["".join(words) for words in words_by_name]
    single_words = [word for words in words_by_name for word in words]
    return next((SPLIT_WORDS[word] for word in whole_names + single_words if word in SPLIT_WORDS), None)


def walk(folder: Path, depth: int = 64) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder down to `depth` levels, once, with its sorted file names.

    Links are followed. Hidden files, hidden folders and IoULab's run folders are skipped.
    """
    visited: set[str] = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True, onerror=reraise):
        path = Path(parent)
        real_path = os.path.realpath(parent)
        is_run_folder = RUN_MARK in files and path != folder
        if is_run_folder or real_path in visited:
            subfolders.clear()  # os.walk enters only the folders that are left in this list
            continue
        visited.add(real_path)
        if len(path.parts) - len(folder.parts) >= depth:
            subfolders.clear()
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        yield path, sorted(name for name in files if not name.startswith("."))


def images_under(folder: Path) -> list[Path]:
    """Return the images in the folder and in all folders below it."""
    return [parent / name for parent, files in walk(folder) for name in files if is_image_name(name)]


def prefix_of(folder: Path) -> str:
    """Return the text for which `prefix + name == str(folder / name)`. Adding is far quicker than making a Path."""
    return str(folder / "_")[:-1]


def names_in(folder: Path) -> list[str]:
    """Return the names of what the folder holds, or none if there is no such folder."""
    return os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208, for speed


def child_folder(folder: Path, *names: str) -> Path | None:
    """Return the subfolder with the first of those lower-case names. Its own name may be in any case."""
    found = sorted(name for name in names_in(folder) if name.lower() in names)
    children = {name.lower(): folder / name for name in found if (folder / name).is_dir()}
    return next((children[name] for name in names if name in children), None)


def find_image(written: str, folders: Sequence[Path], location: str) -> Path:
    """Return the image that a label file names, from one of the folders.

    Labelling tools write paths of the machine that they ran on, so leading folders are dropped until a file is found.
    """
    path = written_path(written)
    for dropped in range(len(path.parts)):
        for folder in folders:
            candidate = folder.joinpath(*path.parts[dropped:])
            if os.path.isfile(candidate):  # noqa: PTH113, which can raise
                return candidate
    raise IoULabError(f"{location}: no image at {folders[0] / path}. Put the image there, or remove its entry.")
