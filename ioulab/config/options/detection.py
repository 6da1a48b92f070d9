"""The options of detect."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from ioulab.config.options.common import (
    FolderOptions,
)
from ioulab.config.options.inference import DNN_ADVICE, DetectorOptions
from ioulab.schema import setting


@dataclass(frozen=True)
class DetectOptions(FolderOptions, DetectorOptions):
    """Holds the options of detect."""

    source: tuple[str, ...] = setting((), "images, videos, folders, globs, list files, cameras or stream addresses")
    vid_stride: int = setting(1, "run on every Nth frame of a video", least=1)
    view_img: bool = setting(False, "show the results in a window")
    save_txt: bool = setting(False, "write labels/<image>.txt")
    save_conf: bool = setting(False, "write the labels with each box's confidence")
    save_csv: bool = setting(False, "write predictions.csv")
    save_crop: bool = setting(False, "write each box's pixels to crops/<class>/")
    save_dataset: Literal["coco", "yolo"] | None = setting(
        None, "write dataset/, with the unpainted images and the detections as their labels"
    )
    visualize: bool = setting(False, "write heat_maps/<image>.jpg, which shows what the detections rest on")
    nosave: bool = setting(False, "write no annotated images or videos")
    line_thickness: int | None = setting(
        None, "the boxes' line width in pixels; default: fitted to the image", least=1, most=100
    )
    hide_labels: bool = setting(False, "draw the boxes without class names or confidences")
    hide_conf: bool = setting(False, "draw the class names without confidences")
    project: Path = setting(Path("runs/detect"), "the parent folder of the results")

    REFUSED: ClassVar[dict[str, str]] = {
        "--update": "a finished run's checkpoints hold no optimizer state, so there is nothing to strip",
        "--dnn": DNN_ADVICE,
    }
