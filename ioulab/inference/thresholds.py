"""The thresholds file, which val writes and people edit."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ioulab.checkpoints.metadata import ExportMeta, ModelMeta
from ioulab.config.operating_point import DECIDING_OPTIONS, OperatingPoint, deciding_options
from ioulab.config.options.inference import DETECT_NMS, DetectorOptions, parse_probability
from ioulab.datasets.classes import same_classes
from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import as_given
from ioulab.system.tables import listed, printable
from ioulab.system.yaml_files import YamlFile, read_yaml, yaml_text

log = logging.getLogger(__name__)
CLASSES_KEY = "conf"
OTHERS_KEY = "other_classes"
KEYS = (CLASSES_KEY, OTHERS_KEY, *DECIDING_OPTIONS)
LAYOUT = f"Write '{CLASSES_KEY}:', and under it an indented line for each class, such as 'cat: 0.4'."
SHOWN_CLASSES = 5


def operating_point(confidence: float | Path | None, meta: ModelMeta) -> OperatingPoint | None:
    """Return the thresholds of the file that --conf names. With no --conf, return those that an export remembers."""
    if isinstance(confidence, Path):
        return read_thresholds(confidence, meta.names)
    return meta.operating_point if confidence is None and isinstance(meta, ExportMeta) else None


def warn_of_other_options(point: OperatingPoint, given: Mapping[str, Any], meta: ModelMeta) -> None:
    """Warn of each given option that differs from what the thresholds are for: their own options, or the defaults."""
    defaults = {"imgsz": [meta.image_size], "tile": meta.tile, "nms": "standard", "iou_thres": DETECT_NMS.iou}
    found_under: dict[str, Any] = {**defaults, **point.options}
    for key, value in deciding_options(given).items():
        if key == "max_det" and key not in found_under:  # it has a warning of its own, once an image reaches it
            continue
        is_same = max(value) == max(found_under[key]) if key == "imgsz" else value == found_under.get(key)
        if not is_same:
            flag = "--" + key.replace("_", "-")
            log.warning("The thresholds are not for this %s, so their precision and recall change.", flag)


def read_thresholds(path: Path, names: Sequence[str]) -> OperatingPoint:
    """Read a thresholds file for a model with those class names."""
    if not path.is_file():
        raise IoULabError(f"thresholds file not found: {path}. The val command writes one, with --target-precision.")
    file = read_yaml(path)
    if not isinstance(file.values.get(CLASSES_KEY), dict):
        raise IoULabError(f"{path} has no thresholds. {LAYOUT}")
    for key in file.values:
        if key not in KEYS:
            advice = "A class's line is indented." if key in names else f"The keys are {listed(KEYS)}."
            raise file.error(key, f"unknown key.{suggestion(key, KEYS)} {advice}")
    try:
        options = as_given(DetectorOptions, deciding_options(file.values))
    except SettingError as error:
        raise file.error(error.key, error.problem) from None
    return OperatingPoint(_confidences(file, names), options.given())


def _confidences(file: YamlFile, names: Sequence[str]) -> tuple[float, ...]:
    by_class: dict[int, float] = {}
    for name, written in file.values[CLASSES_KEY].items():
        class_id = _class_id(file, name, names)
        if class_id in by_class:
            raise file.error(CLASSES_KEY, f"the class '{names[class_id]}' is given twice. Keep one.")
        by_class[class_id] = _confidence(file, CLASSES_KEY, written, f"{name}: ")
    if OTHERS_KEY in file.values:
        by_class = dict.fromkeys(range(len(names)), _confidence(file, OTHERS_KEY, file.values[OTHERS_KEY])) | by_class
    missing = [name for class_id, name in enumerate(names) if class_id not in by_class]
    if missing:
        shown = ", ".join(missing[:SHOWN_CLASSES]) + (" and more" if len(missing) > SHOWN_CLASSES else "")
        raise file.error(CLASSES_KEY, f"no threshold for {shown}. Add each, or add the line '{OTHERS_KEY}: 0.25'.")
    return tuple(by_class[class_id] for class_id in range(len(names)))


def _class_id(file: YamlFile, written: str, names: Sequence[str]) -> int:
    """Return the id of a class that is given by its name, or else by its id."""
    if written in names:
        return names.index(written)
    if written.isdecimal() and int(written) < len(names):
        return int(written)
    if matched := same_classes([written], names):
        return matched[0]
    advice = f" The line of '{written}' is not indented." if written in KEYS else suggestion(written, names)
    raise file.error(CLASSES_KEY, f"the model has no class '{written}'.{advice}")


def _confidence(file: YamlFile, key: str, written: Any, prefix: str = "") -> float:
    try:
        return parse_probability(written)
    except IoULabError as error:
        raise file.error(key, f"{prefix}{error}") from None


def thresholds_text(point: OperatingPoint, names: Sequence[str], title: str, notes: Mapping[int, str]) -> str:
    """Return the text of a thresholds file. `notes` become comments, by class id."""
    lines = [f"# {printable(title)}", f"{CLASSES_KEY}:"]
    for class_id, (name, confidence) in enumerate(zip(names, point.confidences, strict=True)):
        is_plain = name.isprintable() and names.count(name) == 1
        entry = yaml_text({name if is_plain else str(class_id): confidence}).strip().replace("\n", "\n  ")
        lines.append(f"  {entry}  # {notes[class_id]}")
    return "\n".join(lines) + "\n" + (yaml_text(dict(point.options)) if point.options else "")
