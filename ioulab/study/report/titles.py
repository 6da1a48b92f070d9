"""Names as a paper prints them: CIoU for ciou, and YOLO11n for yolo11n.yaml."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.errors import IoULabError
from ioulab.study.arm_values import SCRATCH
from ioulab.study.design import Design, Factor
from ioulab.utils.box_loss_names import parse_mix
from ioulab.utils.iou import BOX_LOSSES

LOSS_WORDS = {"nwd": "NWD", "alpha": "α"}  # noqa: RUF001
MODEL_WORDS = {"tiny": "tiny", "timm": "timm", "simam": "SimAM", "bifpn": "BiFPN", "dysample": "DySample"}
KEY_TITLES = {"cfg": "Model", "weights": "Weights", "box_loss": "Box loss", "loss": "Loss family", "fraction": "Data"}
KEY_TITLES |= {"imgsz": "Image size", "tile": "Tile", "epochs": "Epochs", "freeze": "Frozen layers"}
LONGEST_ACRONYM = 4


def loss_title(box_loss: str) -> str:
    """Spell a box loss or a mix."""
    mix = parse_mix(box_loss)
    return " + ".join(
        _loss_name(name) if weight == 1 else f"{weight:g} {_loss_name(name)}" for name, weight in mix.items()
    )


def _loss_name(name: str) -> str:
    return name if BOX_LOSSES[name].plugin else "-".join(map(_loss_word, name.split("_")))


def _loss_word(word: str) -> str:
    if parts := re.fullmatch(r"(\w*)iou(\d?)", word):
        letters, version = parts.groups()
        return f"{letters.upper()}IoU" + (f" v{version}" if version else "")
    return LOSS_WORDS.get(word, word.capitalize())


def model_title(file_name: str) -> str:
    """Spell a model yaml's name. One that is no YOLO's stays as its author wrote it."""
    stem = file_name.removesuffix(".yaml").removesuffix(".yml")
    if not re.match(r"yolov?\d", stem) or Path(stem).suffix == ".pt":
        return stem
    family, *changes = stem.removeprefix("yolo").split("-")
    return "-".join([f"YOLO{family}", *map(_model_word, changes)])


def _model_word(word: str) -> str:
    return MODEL_WORDS.get(word, word.upper() if len(word) <= LONGEST_ACRONYM and word.islower() else word)


def arm_title(name: str) -> str:
    """Spell the box losses and the models in an arm's name."""
    return "/".join(map(_part_title, name.split("/")))


def arm_titles(names: Sequence[str], design: Design, are_generated: bool) -> list[str]:
    """Return each arm's name for a paper. Names that --vary made up give way to the arms' levels."""
    if are_generated and all(len(factor.keys) == 1 for factor in design.factors):
        by_levels = [
            ", ".join(level_title(factor, factor.level_of_arm[arm]) for factor in design.factors)
            for arm in range(len(names))
        ]
        if len(set(by_levels)) == len(names):
            return by_levels
    return list(map(arm_title, names))


def _part_title(part: str) -> str:
    with contextlib.suppress(IoULabError):
        return loss_title(part) if part.islower() else part
    return model_title(part)


def key_title(key: str) -> str:
    """Return the heading of a column that holds an option's or a hyp key's values."""
    return KEY_TITLES.get(key, key)


def value_title(key: str, value: Any) -> str:
    """Spell a value that stands under its key's heading."""
    if value is None:
        return "none"
    if key == "box_loss":
        return loss_title(value)
    if key == "cfg":
        return model_title(value)
    if key == "tile" and not value:
        return "none"
    if key == "fraction":
        return f"{100 * value:g}%"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)


def level_title(factor: Factor, level: int) -> str:
    """Spell one level of a factor so that it needs no heading, as in 'EIoU' or '320 px'."""
    pairs = zip(factor.keys, factor.levels[level], strict=True)
    return ", ".join(_standalone(key, value) for key, value in pairs if value is not None) or f"no {factor.keys[0]}"


def components(factor: Factor, level: int) -> list[str]:
    """Name what a level adds to the first, for columns of ticks: CA and P2 for YOLO11n-CA-P2 against YOLO11n."""
    if level == 0:
        return []
    title = level_title(factor, level)
    first = f"{level_title(factor, 0)}-"
    return title.removeprefix(first).split("-") if factor.keys == ("cfg",) and title.startswith(first) else [title]


def _standalone(key: str, value: Any) -> str:
    shown = value_title(key, value)
    if key == "weights":
        return "no pretraining" if value == SCRATCH else shown
    if isinstance(value, bool):
        return key if value else f"no {key}"
    patterns = {"imgsz": "{} px", "epochs": "{} epochs", "fraction": "{} data", "loss": "{} loss"}
    patterns |= dict.fromkeys(("cfg", "box_loss", "optimizer"), "{}")
    return patterns[key].format(shown) if key in patterns else f"{key} {shown}"
