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
SKIP_BAD_HELP = "go on without images that have faults, and list them"


def optional_path(written: object) -> Path | None:
    return Path(str(written)).expanduser() if str(written).strip("'\"") else None  # cmd.exe passes '' as it is


def parse_tile(written: object) -> int:
    size = int(convert(written, int, Rule("", least=0, most=8192)))
    if 0 < size < 64:
        raise IoULabError("must be at least 64, or 0 for no tiles.")
    return size


def parse_device(written: object) -> str | None:
    name = str(written).strip().lower()
    if not re.fullmatch(r"|cpu|mps|cuda|(cuda:)?\d{1,3}", name):
        raise IoULabError(f"{written!r} is not one device. Use cpu, mps, or a CUDA device's number such as 0.")
    return f"cuda:{name}" if name.isdigit() else name or None


def check_sides(sides: tuple[int, ...]) -> None:
    if len(sides) > 2:
        raise SettingError("imgsz", "takes one size, or a height and a width.")


@dataclass(frozen=True)
class FolderOptions(Settings):
    name: str = setting("exp", "the run's folder within --project", per_command=True)
    exist_ok: bool = setting(
        False, "write into that folder even if it exists, replacing only IoULab's own files", per_command=True
    )


@dataclass(frozen=True)
class ModelOptions(Settings):
    device: str | None = setting(
        None, "cpu, mps or a CUDA device's number; unset, the fastest here", parse=parse_device
    )
    # A plugin runs only when its user names it.
    plugin: tuple[Path, ...] = setting((), "Python files that define your own box losses or blocks", per_command=True)
