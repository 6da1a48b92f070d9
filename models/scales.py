"""The scales of a model yaml: one file describes a network in several sizes, and a letter in its name picks one."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ioulab.errors import IoULabError
from ioulab.schema import Rule, convert
from ioulab.system.files import locate
from ioulab.system.yaml_files import read_yaml

SCALE_IN_NAME = re.compile(r"(?P<family>yolov?\d+)(?P<scale>[nsmlx])", re.IGNORECASE)


class Scale(NamedTuple):
    """One line under `scales:`. Each field replaces the yaml's key of its name."""

    depth_multiple: float
    width_multiple: float
    max_channels: float


def read_model_yaml(cfg: Path) -> dict[str, Any]:
    """Return the content of a model yaml. If it has `scales`, its `scale` is set from the name that was asked for."""
    document = read_yaml(_locate_scaled(cfg)).values
    in_name = SCALE_IN_NAME.search(cfg.name)
    if "scales" not in document or not in_name:
        return document
    scale = in_name["scale"].lower()
    if (document.get("scale") or scale) != scale:
        raise IoULabError(
            f"{cfg}: its name means scale {scale}, but it holds 'scale: {document['scale']}'. Remove that line."
        )
    return document | {"scale": scale}


def _locate_scaled(cfg: Path) -> Path:
    """Find the file of that name, or else one with `scales` whose name lacks the letter, as yolo11.yaml does."""
    try:
        return locate(cfg, "model")
    except IoULabError as not_found:
        try:
            unscaled = locate(cfg.with_name(SCALE_IN_NAME.sub(r"\g<family>", cfg.name, count=1)), "model")
        except IoULabError:
            raise not_found from None
        if "scales" not in read_yaml(unscaled).values:
            raise
        return unscaled


def scale_settings(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that the yaml's chosen scale stands for. With no `scale`, that is the first of its `scales`."""
    scales = document.get("scales")
    chosen = document.get("scale")
    if scales is None and not chosen:
        return {}
    if not isinstance(scales, Mapping) or not scales:
        raise IoULabError("'scales:' needs a line for each scale, as in 'n: [0.5, 0.25, 1024]'.")
    by_letter = {str(letter): values for letter, values in scales.items()}
    letter = str(chosen or next(iter(by_letter)))
    if letter not in by_letter:
        raise IoULabError(f"there is no scale {letter} under 'scales:', only {', '.join(by_letter)}.")
    try:
        scale = Scale(*convert(by_letter[letter], tuple[float, ...], Rule("", above=0)))
    except (IoULabError, TypeError):
        raise IoULabError(f"scale {letter} needs three numbers above 0: [depth, width, max_channels].") from None
    return scale._asdict() | {"scale": letter}
