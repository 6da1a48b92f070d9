"""What `--source` names: images, videos and streams, each with its own name for the outputs."""

import contextlib
import dataclasses
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ioulab.datasets.paths import numbered_lines, walk, written_path
from ioulab.errors import IoULabError, without_secrets
from ioulab.imaging.images import IMAGE_SUFFIXES, SUFFIXES, is_image_name
from ioulab.system.files import safe_name, unique_names

# A file with such a suffix counts as a video, so a damaged one is reported. FFmpeg is asked about other suffixes.
VIDEO_SUFFIXES = (
    ".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v",
    ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm",
    ".wmv", ".y4m",
)  # fmt: skip
SIDECAR_SUFFIXES = (".csv", ".json", ".npy", ".npz", ".record", ".tfrecord", ".txt", ".xml", ".yaml")  # never opened
# FFmpeg would play the photos inside these: zip, PDF, Thumbs.db, tar, Parquet, Arrow, HDF5, SQLite and pickle.
BUNDLE = re.compile(
    rb"PK\x03\x04|%PDF|\xd0\xcf\x11\xe0|.{257}ustar|PAR1|ARROW1|\x89HDF|SQLite|\x80[\x02-\x05]", re.DOTALL
)
TEXT = re.compile(rb"(?!YUV4MPEG)[^\x00-\x08\x0e-\x1f]*")
LIST_SUFFIXES = (".txt", ".streams")
TRAILING_NUMBERS = re.compile(r"(_\d+)+$")
ADDRESS = re.compile(r"(https?|rtsps?|rtmps?|tcp|udp)://", re.IGNORECASE)


@dataclass(frozen=True)
class MediaSource:
    """An image, a video or a camera. Its results are saved under `stem`."""

    kind: Literal["image", "video", "camera"]  # a video at an address may turn out to be live
    location: Path | str  # a file, a camera's number, or an address, which may hold a password
    shown: str  # safe for logs and tables
    stem: str
    suffix: str

    @property
    def name(self) -> str:
        """Return the stem with the suffix."""
        return self.stem + self.suffix

    @property
    def may_be_still(self) -> bool:
        """Tell whether this may be a single image. What an address serves is known only once it is opened."""
        return self.kind == "image" or (self.kind == "video" and isinstance(self.location, str))

    @classmethod
    def of_file(cls, path: Path) -> "MediaSource":
        """Return the source for a file. Any file but a video counts as an image, whose reader reports faults."""
        kind: Literal["image", "video"] = "video" if _is_video(path) else "image"
        return cls(kind, path, str(path), path.stem, path.suffix or ".jpg")

    @classmethod
    def of_address(cls, address: str) -> "MediaSource":
        """Return the source for a URL, which is taken for an image if its suffix says so."""
        shown = without_secrets(address)
        host, _, file_name = shown.partition("//")[2].partition("/")
        file = Path(file_name)
        if is_image_name(file) and not file_name.lower().endswith(".gif"):
            return cls("image", address, shown, file.stem, file.suffix)
        return cls("video", address, shown, file.stem or safe_name(f"stream_{host}"), file.suffix)


def find_sources(arguments: Sequence[str]) -> list[MediaSource]:
    """Expand the folders, globs and lists of --source into sources, each once and each with a stem of its own."""
    found = []
    for argument in arguments:
        found += _expand(argument.strip() if ADDRESS.search(argument) else argument, Path())
    sources = list(dict.fromkeys(found))
    video_stems = {source.stem.casefold() for source in sources if source.kind != "image"}
    stems = unique_names([_unlike_a_frame(source.stem, video_stems) for source in sources])
    return [dataclasses.replace(source, stem=stem) for source, stem in zip(sources, stems, strict=True)]


def _unlike_a_frame(stem: str, video_stems: set[str]) -> str:
    """Change a stem such as clip_1, which would take the label file of the first frame of clip.mp4."""
    start = TRAILING_NUMBERS.sub("", stem)
    return f"{stem}-" if start != stem and start.casefold() in video_stems else stem


def _expand(written: str, base: Path, in_list: bool = False) -> list[MediaSource]:
    """Return the sources that one argument, or one line of a list in the folder `base`, names."""
    if ADDRESS.match(written):
        return [MediaSource.of_address(written)]
    path = written_path(written) if in_list else Path(written).expanduser()
    if (base / path).exists():
        path = base / path
    if written.isdecimal() and not path.exists():
        return [MediaSource("camera", written, f"camera {written}", f"camera{written}", "")]
    if path.is_file() and path.suffix.lower() in LIST_SUFFIXES and not in_list:
        found = []
        for _, line in numbered_lines(path):
            found += _expand(line.strip("\"'"), path.parent, in_list=True)
    elif path.is_dir():
        found = _media([folder / name for folder, names in walk(path) for name in names])
    elif path.exists() or (in_list and not glob.has_magic(written)):  # a listed file that is gone is unreadable
        found = [MediaSource.of_file(path)]
    else:
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207, the pattern may be absolute
        found = _media([Path(match) for match in sorted(matches)])
    if not found:
        problem = "no images or videos found" if path.exists() or glob.has_magic(written) else "no such file or folder"
        readable = f"{' '.join(sorted(SUFFIXES))}, and any video that FFmpeg reads"
        raise IoULabError(f"--source {written}: {problem}. These are read: {readable}.")
    return found


def _media(paths: list[Path]) -> list[MediaSource]:
    """Return the sources for those of the files that are images or videos."""
    sources = {path: MediaSource.of_file(path) for path in paths if _may_be_media(path)}
    return [source for path, source in sources.items() if source.kind == "video" or is_image_name(path)]


def _may_be_media(path: Path) -> bool:
    """Tell whether a file may be an image or a video. This rules out text far sooner than FFmpeg would."""
    if is_image_name(path) or path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    return path.suffix.lower() not in SIDECAR_SUFFIXES and path.is_file() and not TEXT.fullmatch(_first_bytes(path))


def _is_video(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    if path.name.lower().endswith(IMAGE_SUFFIXES) or not path.is_file() or BUNDLE.match(_first_bytes(path)):
        return False
    from ioulab.inference.video import holds_video  # PyAV is slow to import

    return holds_video(path)


def _first_bytes(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4096)
    return b""
