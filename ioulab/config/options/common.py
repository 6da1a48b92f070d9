"""What the options of several jobs share."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from ioulab.errors import IoULabError, SettingError
from ioulab.schema import Rule, Settings, convert, setting

IMAGE_SIZE = {"least": 32, "most": 8192, "aliases": ("--img", "--img-size")}
BATCH = {"aliases": ("--batch",), "most": 65_536}
DEFAULT_MODEL = Path("yolov5n.yaml")
CLASSIC_FIVE = ("ciou", "iou", "giou", "diou", "eiou")
DATA_HELP = "a data yaml, a dataset's folder, or a bundled name such as bccd.yaml"
SKIP_BAD_HELP = "skip the images that have faults, and list them"


def optional_path(written: object) -> Path | None:
    """Return the path, or None for an empty string."""
    is_empty = not str(written).strip("'\"")  # cmd.exe passes '' with its quotes
    return None if is_empty else Path(str(written)).expanduser()


def parse_tile(written: object) -> int:
    """Return the tile size in pixels, where 0 means no tiles."""
    size = int(convert(written, int, Rule("", least=0, most=8192)))
    if 0 < size < 64:
        raise IoULabError("must be at least 64, or 0 for no tiles.")
    return size


def parse_device(written: object) -> str | None:
    """Return torch's name for one device, or None for an empty string."""
    name = str(written).strip().lower()
    if not re.fullmatch(r"|cpu|mps|cuda|(cuda:)?\d{1,3}", name):
        raise IoULabError(f"{written!r} is not one device. Use cpu, mps, or a GPU's number such as 0.")
    if name.isdigit():
        return f"cuda:{name}"
    return name or None


def check_sides(sides: tuple[int, ...]) -> None:
    """Refuse an --imgsz of more than two numbers."""
    if len(sides) > 2:
        raise SettingError("imgsz", "takes one size, or a height and a width.")


@dataclass(frozen=True)
class FolderOptions(Settings):
    """Holds the options that name a command's results folder."""

    name: str = setting("exp", "the name of the results folder inside --project", per_command=True)
    exist_ok: bool = setting(
        False, "write into the results folder even if it exists; only IoULab's own files are replaced", per_command=True
    )


@dataclass(frozen=True)
class ModelOptions(Settings):
    """Holds the options of every command that runs a network."""

    device: str | None = setting(None, "cpu, mps or a GPU's number; default: the fastest device", parse=parse_device)
    # A plugin runs only when its user names it.
    plugin: tuple[Path, ...] = setting((), "Python files that define your own box losses or blocks", per_command=True)
