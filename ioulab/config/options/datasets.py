"""The options of check and convert."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ioulab.config.options.common import (
    DATA_HELP,
    DEFAULT_MODEL,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    FolderOptions,
    ModelOptions,
    parse_tile,
)
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import Settings, setting


@dataclass(frozen=True)
class CheckOptions(FolderOptions, ModelOptions):
    """Holds the options of check."""

    data: Path = setting(None, DATA_HELP, positional=True)
    weights: Path | None = setting(None, "a trained checkpoint or an export, with which to find the wrong labels")
    imgsz: int | None = setting(
        None, "the training image size, at which boxes are measured; default: that of --weights, or 640", **IMAGE_SIZE
    )
    tile: int | None = setting(
        None, "run --weights on tiles of this size, or 0 for no tiles; default: as in training", parse=parse_tile
    )
    single_cls: bool = setting(False, "look for wrong labels as if all objects were one class")
    cfg: Path = setting(DEFAULT_MODEL, "the model yaml whose anchors are checked")
    project: Path = setting(Path("runs/check"), "the parent folder of the results")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("tile", "single_cls", "device"):
            if key in self.given() and self.weights is None:
                raise SettingError(key, "applies to the model that looks for wrong labels. Add --weights.")


def _shares_text(written: object) -> str:
    _parse_shares(str(written))
    return str(written)


def _parse_shares(text: str) -> dict[str, float]:
    """Return each split's share of the images. A split whose share is 0 is left out."""
    try:
        numbers = [float(part.strip(" %")) for part in re.split("[:/]", unicodedata.normalize("NFKC", text))]
    except ValueError:
        numbers = []
    if len(numbers) not in (2, 3) or not (min(numbers) >= 0 and numbers[0] < sum(numbers) < math.inf and numbers[0]):
        raise IoULabError(f"expected the shares of train, val and test, such as 8:1:1 or 8:2, not {text!r}.")
    named = zip(("train", "val", "test"), numbers, strict=False)
    return {split: number / sum(numbers) for split, number in named if number}


@dataclass(frozen=True)
class ConvertOptions(Settings):
    """Holds the options of convert."""

    data: Path = setting(None, DATA_HELP, positional=True)
    to: Literal["coco", "yolo"] = setting(None, "the format to write")
    out: Path = setting(None, "the folder to write, which must be new or empty")
    split: str | None = setting(
        None,
        "divide all images anew: the shares of train, val and test, such as 8:1:1 or 8:2",
        parse=_shares_text,
    )
    seed: int | None = setting(None, "the seed of --split, which is 0 if none is given", least=0)
    skip_bad: bool = setting(False, SKIP_BAD_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed is not None and self.split is None:
            raise SettingError("seed", "it decides only how --split divides the images. Add --split, or leave it out.")

    def shares(self) -> dict[str, float] | None:
        """Return each new split's share of the images, or None if the dataset keeps its own splits."""
        return _parse_shares(self.split) if self.split else None
