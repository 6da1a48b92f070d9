"""Finding and reading a dataset's files."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from ioulab.errors import IoULabError, reraise
from ioulab.imaging.images import is_image_name
from ioulab.system.run_folders import RUN_MARK

TEXT_BYTE_LIMIT = 1 << 30
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio puts it before the name of a file that it is given
PUNCTUATION = re.compile(r"[^-\w.]")  # Label Studio takes it out of that name
FolderTree = dict[Path, list[str]]  # the file names in each folder


def written_path(text: str) -> Path:
    """Return a path that a text file gives, with '~' expanded and Windows backslashes understood."""
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111, which raises for '~name.jpg'


def absolute_path(path: Path) -> Path:
    """Return the path made absolute. Each '..' is removed, unless a link would then make it another file."""
    short = Path(os.path.abspath(path))  # noqa: PTH100, as resolve() would follow a link away from its labels
    return short if os.path.realpath(short) == os.path.realpath(path) else path.absolute()


def plain_stem(name: str) -> str:
    """Return a name without an image's suffix, and without what tools and file systems change in a name.

    Addresses are percent-encoded, and macOS takes accents off their letters. Uploads get '_' for a space, and lose
    their punctuation.
    """
    stem = name.rpartition(".")[0] if "." in name and is_image_name(name) else name
    return PUNCTUATION.sub("", unicodedata.normalize("NFC", unquote(stem)).replace(" ", "_"))


def read_bytes(path: Path, byte_limit: int) -> bytes:
    """Return a file's content, or raise an error that says what is wrong with the file."""
    try:
        if path.stat().st_size > byte_limit:
            raise IoULabError(f"{path} is larger than the limit of {byte_limit:,} bytes for such a file.")
        return path.read_bytes()
    except OSError as error:
        raise IoULabError(f"cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, byte_limit: int = TEXT_BYTE_LIMIT) -> str:
    """Return the text of a UTF-8 file, whose lines then end in a newline alone."""
    try:
        text = read_bytes(path, byte_limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 can decode as UTF-8, with zeros between its letters
        raise IoULabError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(path: Path, byte_limit: int = TEXT_BYTE_LIMIT, most: int | None = None) -> list[tuple[str, str]]:
    """Return the location and text of each line that is neither blank nor a comment, up to `most` of them."""
    lines = enumerate(map(str.strip, read_text(path, byte_limit).split("\n")), 1)
    located = ((f"{path}, line {number}", line) for number, line in lines if line and not line.startswith("#"))
    return list(islice(located, most))


def read_class_list(path: Path) -> tuple[str, ...]:
    """Return the class name on each line. No line is skipped, as that would shift the class ids after it."""
    return tuple(line.strip() for line in read_text(path).rstrip().split("\n"))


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


def moved_paths(written: str, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield where a path of another machine may be now: in each folder, with ever more leading folders dropped."""
    parts = written_path(written).parts
    for dropped in range(len(parts)):
        for folder in folders:
            yield folder.joinpath(*parts[dropped:])


def find_image(written: str, folders: Sequence[Path], location: str) -> Path:
    """Return the image that a label file names, from one of the folders. The name may be percent-encoded."""
    for spelling in (written, unquote(written)):
        if image := next(filter(os.path.isfile, moved_paths(spelling, folders)), None):
            return image
    expected = folders[0] / written_path(written)
    raise IoULabError(f"{location}: no image at {expected}. Put the image there, or remove its entry.")
