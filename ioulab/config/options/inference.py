"""The options of val and detect."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ioulab.config.options.common import (
    BATCH,
    DATA_HELP,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    FolderOptions,
    ModelOptions,
    check_sides,
    parse_tile,
)
from ioulab.errors import SettingError
from ioulab.schema import setting

if TYPE_CHECKING:
    from ioulab.utils.nms import NmsConfig

CONFIDENCE = {"least": 0, "most": 1, "aliases": ("--conf",)}
NMS_IOU = {"least": 0, "most": 1, "aliases": ("--iou",)}
DETECT_CONFIDENCE = 0.25
TO_DETECT = (DETECT_CONFIDENCE, 0.45, 1000)
TO_SCORE = (0.001, 0.6, 300)


@dataclass(frozen=True)
class InferenceOptions(ModelOptions):
    conf_thres: float | None = setting(
        None, "lowest score kept; unset, 0.25 to detect and 0.001 to score", **CONFIDENCE
    )
    iou_thres: float | None = setting(None, "NMS threshold; unset, 0.45 to detect and 0.6 to score", **NMS_IOU)
    max_det: int | None = setting(None, "per image; unset, 1000 to detect and 300 to score, per tile", least=1)
    nms: Literal["standard", "diou", "soft"] = setting("standard", "how overlapping boxes are thinned")
    augment: bool = setting(False, "also look at each image flipped and at other scales")
    tile: int | None = setting(
        None, "run overlapping tiles of this size; 0 for none; unset, as trained", parse=parse_tile
    )
    half: bool = setting(False, "run the network in the device's fast 16-bit type")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nms == "soft" and self.iou_thres is not None:
            raise SettingError("iou_thres", "Soft-NMS has no threshold. Leave it out.")

    def _selection(self, usual: tuple[float, float, int], **rest: Any) -> NmsConfig:
        from ioulab.utils.nms import NmsConfig  # which imports OpenCV

        confidence = usual[0] if self.conf_thres is None else self.conf_thres
        iou = usual[1] if self.iou_thres is None else self.iou_thres
        return NmsConfig(confidence, iou, self.max_det or usual[2], method=self.nms, **rest)


@dataclass(frozen=True)
class ValOptions(FolderOptions, InferenceOptions):
    weights: tuple[Path, ...] = setting((), "checkpoints or exports; unset, the latest run's best.pt")
    data: Path | None = setting(None, f"{DATA_HELP}; unset, the checkpoint's own")
    task: Literal["val", "test", "train", "speed"] = setting("val", "the split to score; speed times detection on val")
    imgsz: int | None = setting(None, "image size in pixels; unset, the checkpoint's", **IMAGE_SIZE)
    batch_size: int | None = setting(None, "unset, chosen for the device", least=1, **BATCH)
    single_cls: bool = setting(False, "score boxes alone, whatever their classes")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    workers: int | None = setting(None, "threads that read images", least=0, most=256)
    verbose: bool = setting(False, "print a row per class even with 50 classes or more")
    save_txt: bool = setting(False, "write labels/<image>.txt")
    save_conf: bool = setting(False, "write the labels with each box's score")
    save_json: bool = setting(False, "write predictions.json in COCO's format")
    project: Path = setting(Path("runs/val"), "folder of runs")

    REFUSED: ClassVar[dict[str, str]] = {
        "--save-hybrid": "it scores the labels as predictions; use --save-txt",
        "--dnn": "leave it out: ONNX files run in ONNX Runtime here, and cv2.dnn reads them in your own code",
    }

    def nms_config(self, classes: tuple[int, ...] | None = None) -> NmsConfig:
        usual, every_class = (TO_DETECT, False) if self.task == "speed" else (TO_SCORE, not self.single_cls)
        return self._selection(usual, every_class=every_class, agnostic=self.single_cls, classes=classes)


@dataclass(frozen=True)
class DetectorOptions(InferenceOptions):
    """What `ioulab.load` takes."""

    weights: Path | None = setting(None, "a checkpoint or an export; unset, the latest run's best.pt")
    imgsz: tuple[int, ...] = setting((), "one size, or height and width; unset, the checkpoint's", **IMAGE_SIZE)
    classes: tuple[str, ...] = setting((), "keep only these classes, by number or name")
    agnostic_nms: bool = setting(False, "boxes suppress each other across classes")
    data: Path | None = setting(None, "a dataset, to name the classes of a model that has no names for them")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sides(self.imgsz)

    def nms_config(self, classes: tuple[int, ...] | None) -> NmsConfig:
        return self._selection(TO_DETECT, agnostic=self.agnostic_nms, classes=classes)


@dataclass(frozen=True)
class DetectOptions(FolderOptions, DetectorOptions):
    source: tuple[str, ...] = setting((), "images, videos, folders, globs, list files, cameras or stream addresses")
    vid_stride: int = setting(1, "look at every Nth frame of a video", least=1)
    view_img: bool = setting(False, "show the results in a window")
    save_txt: bool = setting(False, "write labels/<image>.txt")
    save_conf: bool = setting(False, "write the labels with each box's score")
    save_csv: bool = setting(False, "write predictions.csv")
    save_crop: bool = setting(False, "write each box's pixels to crops/<class>/")
    nosave: bool = setting(False, "write no annotated pictures or videos")
    line_thickness: int | None = setting(None, "of the boxes; unset, fitted to the image", least=1, most=100)
    hide_labels: bool = setting(False, "draw boxes only")
    hide_conf: bool = setting(False, "draw names without scores")
    project: Path = setting(Path("runs/detect"), "folder of runs")

    REFUSED: ClassVar[dict[str, str]] = {
        "--visualize": "feature maps are not drawn; hook into ioulab.load(weights).model.network for them",
        "--update": "a finished run's checkpoints hold no optimiser state, so there is nothing to strip",
        "--dnn": ValOptions.REFUSED["--dnn"],
    }
