"""The options of val."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal

from ioulab.config.options.common import (
    BATCH,
    DATA_HELP,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    FolderOptions,
)
from ioulab.config.options.inference import DETECT_NMS, DNN_ADVICE, InferenceOptions, NmsDefaults
from ioulab.schema import setting

if TYPE_CHECKING:
    from ioulab.utils.nms import NmsConfig

VAL_NMS = NmsDefaults(confidence=0.001, iou=0.6, max_detections=300, max_candidates=30_000)  # more for crowded images


@dataclass(frozen=True)
class ValOptions(FolderOptions, InferenceOptions):
    """Holds the options of val."""

    weights: tuple[Path, ...] = setting((), "the checkpoints or exports to score; default: the latest run's best.pt")
    data: Path | None = setting(None, f"{DATA_HELP}; default: the checkpoint's dataset")
    task: Literal["val", "test", "train", "speed"] = setting(
        "val", "the split to score; speed times detection on the val split"
    )
    imgsz: int | None = setting(None, "the image size in pixels; default: the checkpoint's", **IMAGE_SIZE)
    batch_size: int | None = setting(None, "images per batch; default: chosen for the device", least=1, **BATCH)
    single_cls: bool = setting(False, "treat all objects as one class")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    workers: int | None = setting(None, "the number of threads that read images", least=0, most=256)
    verbose: bool = setting(False, "print a row per class even with 50 classes or more")
    save_txt: bool = setting(False, "write labels/<image>.txt")
    save_conf: bool = setting(False, "write the labels with each box's confidence")
    save_json: bool = setting(False, "write predictions.json in COCO's format")
    project: Path = setting(Path("runs/val"), "the parent folder of the results")

    REFUSED: ClassVar[dict[str, str]] = {
        "--save-hybrid": "it scores the labels as predictions; use --save-txt",
        "--dnn": DNN_ADVICE,
    }

    def nms_config(self, classes: tuple[int, ...] | None = None) -> NmsConfig:
        """Return the NMS settings for scoring. --task speed times detection, so it gets detect's."""
        is_scoring = self.task != "speed"
        defaults = VAL_NMS if is_scoring else DETECT_NMS
        every_class = is_scoring and not self.single_cls
        return self._nms_config(defaults, every_class=every_class, agnostic=self.single_cls, classes=classes)
