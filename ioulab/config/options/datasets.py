"""The options of check and convert."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ioulab.config.options.common import (
    DATA_HELP,
    DEFAULT_MODEL,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    FolderOptions,
)
from ioulab.schema import Settings, setting


@dataclass(frozen=True)
class CheckOptions(FolderOptions):
    """Holds the options of check."""

    data: Path = setting(None, DATA_HELP, positional=True)
    imgsz: int = setting(640, "the training image size, at which boxes are measured", **IMAGE_SIZE)
    cfg: Path = setting(DEFAULT_MODEL, "the model yaml whose anchors are checked")
    project: Path = setting(Path("runs/check"), "the parent folder of the results")


@dataclass(frozen=True)
class ConvertOptions(Settings):
    """Holds the options of convert."""

    data: Path = setting(None, DATA_HELP, positional=True)
    to: Literal["coco", "yolo"] = setting(None, "the format to write")
    out: Path = setting(None, "the folder to write, which must be new or empty")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
