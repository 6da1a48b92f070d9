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
from ioulab.imaging.images import PICTURE_SUFFIXES, SUFFIXES, is_picture
from ioulab.system.files import safe_name, unique_names

# These are taken at their word, so that a damaged one is reported. FFmpeg is asked about any other suffix.
VIDEO_SUFFIXES = (
    *(".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2ts", ".m4v"),
    *(".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm"),
    *(".wmv", ".y4m"),
)
SIDECAR_SUFFIXES = (".csv", ".json", ".npy", ".npz", ".record", ".tfrecord", ".txt", ".xml", ".yaml")  # never opened
# FFmpeg would play the photos inside these: zip, PDF, Thumbs.db, tar, Parquet, Arrow, HDF5, SQLite and pickle.
BUNDLE = re.compile(
    rb"PK\x03\x04|%PDF|\xd0\xcf\x11\xe0|.{257}ustar|PAR1|ARROW1|\x89HDF|SQLite|\x80[\x02-\x05]", re.DOTALL
)
TEXT = re.compile(rb"(?!YUV4MPEG)[^\x00-\x08\x0e-\x1f]*")
LIST_SUFFIXES = (".txt", ".streams")
ADDRESS = re.compile(r"(https?|rtsps?|rtmps?|tcp|udp)://", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    kind: Literal["image", "video", "camera"]  # a video at an address may turn out to be live
    place: Path | str  # a file; or an address or a camera's number, which may hold a password
    shown: str  # safe for logs and tables
    stem: str
    suffix: str

    @property
    def name(self) -> str:
        return self.stem + self.suffix

    @property
    def may_be_still(self) -> bool:
        """What an address serves is known only once it is opened."""
        return self.kind == "image" or (self.kind == "video" and isinstance(self.place, str))

    @classmethod
    def of_file(cls, path: Path) -> "Source":
        """Whatever is not a video is taken for an image, whose reader says what is wrong with it."""
        kind: Literal["image", "video"] = "video" if _is_video(path) else "image"
        return cls(kind, path, str(path), path.stem, path.suffix or ".jpg")

    @classmethod
    def of_address(cls, address: str) -> "Source":
        shown = without_secrets(address)
        host, _, file = shown.partition("//")[2].partition("/")
        if is_picture(Path(file)) and not file.lower().endswith(".gif"):
            return cls("image", address, shown, Path(file).stem, Path(file).suffix)
        return cls("video", address, shown, Path(file).stem or safe_name(f"stream_{host}"), Path(file).suffix)


def find_sources(written: Sequence[str]) -> list[Source]:
    sources = list(
        dict.fromkeys(
            source for one in written for source in _expand(one.strip() if ADDRESS.search(one) else one, Path())
        )
    )
    # A video's labels are <stem>_<frame>.txt, which an image such as clip_1.jpg must not take.
    videos = {source.stem.casefold() for source in sources if source.kind != "image"}
    clashes = [
        re.sub(r"(_\d+)+$", "", one.stem).casefold() in videos and re.search(r"_\d+$", one.stem) for one in sources
    ]
    stems = unique_names([f"{one.stem}-" if clash else one.stem for one, clash in zip(sources, clashes, strict=True)])
    return [dataclasses.replace(source, stem=stem) for source, stem in zip(sources, stems, strict=True)]


def _expand(written: str, base: Path, in_list: bool = False) -> list[Source]:
    if ADDRESS.match(written):
        return [Source.of_address(written)]
    path = written_path(written) if in_list else Path(written).expanduser()
    path = base / path if (base / path).exists() else path
    if written.isdecimal() and not path.exists():
        return [Source("camera", written, f"camera {written}", f"camera{written}", "")]
    if path.is_file() and path.suffix.lower() in LIST_SUFFIXES and not in_list:
        found = [source for _, line in numbered_lines(path) for source in _expand(line.strip("\"'"), path.parent, True)]
    elif path.is_dir():
        found = _media([folder / name for folder, names in walk(path) for name in names])
    elif path.exists() or (in_list and not glob.has_magic(written)):  # a listed file that is gone is unreadable
        found = [Source.of_file(path)]
    else:
        found = _media(list(map(Path, sorted(glob.glob(str(path), recursive=True)))))  # noqa: PTH207, it may be absolute
    if not found:
        problem = "no images or videos found" if path.exists() or glob.has_magic(written) else "no such file or folder"
        readable = f"{' '.join(sorted(SUFFIXES))}, and any video that FFmpeg reads"
        raise IoULabError(f"--source {written}: {problem}. These are read: {readable}.")
    return found


def _media(paths: list[Path]) -> list[Source]:
    sources = {path: Source.of_file(path) for path in paths if _may_be_media(path)}
    return [source for path, source in sources.items() if source.kind == "video" or is_picture(path)]


def _may_be_media(path: Path) -> bool:
    """Rules out labels and other text far sooner than FFmpeg would."""
    if is_picture(path) or path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    return path.suffix.lower() not in SIDECAR_SUFFIXES and path.is_file() and not TEXT.fullmatch(_first_bytes(path))


def _is_video(path: Path) -> bool:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return True
    if path.name.lower().endswith(PICTURE_SUFFIXES) or not path.is_file() or BUNDLE.match(_first_bytes(path)):
        return False
    from ioulab.inference.video import holds_video  # PyAV is slow to import

    return holds_video(path)


def _first_bytes(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4096)
    return b""
