"""A confidence threshold for each class, with the options under which those were found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# These options change which boxes pass a threshold, so they travel with the thresholds.
DECIDING_OPTIONS = ("imgsz", "tile", "augment", "nms", "iou_thres", "agnostic_nms", "max_det")


@dataclass(frozen=True)
class OperatingPoint:
    """This is what a thresholds file says for one model, and what an export remembers of it."""

    confidences: tuple[float, ...]  # by the model's class id
    options: Mapping[str, Any] = field(default_factory=dict)  # the plain values of some `DECIDING_OPTIONS`

    def without(self, *keys: str) -> OperatingPoint:
        """Return the point without those options."""
        return OperatingPoint(self.confidences, {key: value for key, value in self.options.items() if key not in keys})

    @property
    def options_text(self) -> str:
        """Return the options as the file has them, such as 'imgsz: 416, augment: true'."""
        return ", ".join(f"{key}: {str(value).lower()}" for key, value in self.options.items())


def deciding_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the options that travel with thresholds."""
    return {key: given[key] for key in DECIDING_OPTIONS if key in given}
