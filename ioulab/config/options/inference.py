"""The options that val, detect and `ioulab.load` share."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ioulab.config.options.common import (
    IMAGE_SIZE,
    ModelOptions,
    check_sides,
    parse_tile,
)
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import Rule, convert, setting

if TYPE_CHECKING:
    from ioulab.utils.nms import NmsConfig

NMS_IOU = {"least": 0, "most": 1, "aliases": ("--iou",)}
DETECT_CONFIDENCE = 0.25
DNN_ADVICE = "leave it out: ONNX files run in ONNX Runtime here, and cv2.dnn reads them in your own code"


def parse_probability(written: object) -> float:
    """Return a number from 0 to 1."""
    return float(convert(written, float, Rule("", least=0, most=1)))


def parse_confidence(written: object) -> float | Path:
    """Return the threshold for all classes, or the path of a file with one for each."""
    if isinstance(written, os.PathLike) or str(written).lower().endswith((".yaml", ".yml")):
        return Path(str(written)).expanduser()
    try:
        return parse_probability(written)
    except IoULabError as error:
        raise IoULabError(f"{error} The name of a thresholds file ends in .yaml.") from None


CONFIDENCE: dict[str, Any] = {"parse": parse_confidence, "aliases": ("--conf",)}


class NmsDefaults(NamedTuple):
    """Holds the values of the NMS options that the user leaves out."""

    confidence: float
    iou: float
    max_detections: int | None = None
    max_candidates: int | None = None


DETECT_NMS = NmsDefaults(DETECT_CONFIDENCE, iou=0.45)


@dataclass(frozen=True)
class InferenceOptions(ModelOptions):
    """Holds the options that val and detect share."""

    conf_thres: float | Path | None = setting(
        None,
        "the confidence threshold, or a thresholds.yaml with one per class; default: 0.25 for detect, 0.001 for val",
        **CONFIDENCE,
    )
    iou_thres: float | None = setting(
        None, "the IoU threshold of NMS; default: 0.45 for detect, 0.6 for val", **NMS_IOU
    )
    max_det: int | None = setting(
        None,
        "the most detections per image; default: no limit for detect; 300 for val, or more on crowded images",
        least=1,
    )
    nms: Literal["standard", "diou", "soft", "none"] = setting(
        "standard", "the kind of NMS, which removes overlapping boxes; none runs YOLO26's one-to-one head"
    )
    augment: bool = setting(False, "test-time augmentation: also run each image flipped and at other scales")
    tile: int | None = setting(
        None, "run on overlapping tiles of this size, or 0 for no tiles; default: as in training", parse=parse_tile
    )
    half: bool = setting(False, "run the network in the device's fast 16-bit type")
    threads: int | None = setting(
        None, "the number of CPU threads that run the network; default: one per core", least=1, most=1024
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nms == "soft" and self.iou_thres is not None:
            raise SettingError("iou_thres", "Soft-NMS has no threshold. Leave it out.")
        if self.nms == "none" and self.iou_thres is not None:
            raise SettingError("iou_thres", "--nms none has no threshold. Leave it out.")
        if self.nms == "none" and self.augment:
            raise SettingError("augment", "needs NMS to merge its views. Leave out --nms none.")

    def _nms_config(self, defaults: NmsDefaults, **rest: Any) -> NmsConfig:
        from ioulab.utils.nms import NmsConfig  # it imports OpenCV, which --help must not wait for

        confidence = self.conf_thres if isinstance(self.conf_thres, float) else defaults.confidence
        iou = defaults.iou if self.iou_thres is None else self.iou_thres
        limit = self.max_det or defaults.max_detections
        return NmsConfig(confidence, iou, limit, method=self.nms, max_candidates=defaults.max_candidates, **rest)


@dataclass(frozen=True)
class DetectorOptions(InferenceOptions):
    """Holds the options of `ioulab.load`."""

    weights: Path | None = setting(None, "a checkpoint or an export; default: the latest run's best.pt")
    imgsz: tuple[int, ...] = setting(
        (), "the image size, or a height and a width; default: the checkpoint's", **IMAGE_SIZE
    )
    classes: tuple[str, ...] = setting((), "keep only these classes, by number or name")
    agnostic_nms: bool = setting(False, "class-agnostic NMS: a box also suppresses boxes of other classes")
    data: Path | None = setting(None, "a dataset that gives the class names, for a model that has none")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sides(self.imgsz)

    def nms_config(self, classes: tuple[int, ...] | None) -> NmsConfig:
        """Return the NMS settings for detection. `classes` are the ids of the classes to keep, or None for all."""
        every_class = self.nms == "none" and not self.agnostic_nms  # as in an NMS-free export
        return self._nms_config(DETECT_NMS, every_class=every_class, agnostic=self.agnostic_nms, classes=classes)
