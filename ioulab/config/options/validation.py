"""The options of val."""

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
)
from ioulab.config.options.inference import DETECT_NMS, DNN_ADVICE, DetectorOptions, InferenceOptions, NmsDefaults
from ioulab.errors import SettingError
from ioulab.schema import as_given, entries, setting

if TYPE_CHECKING:
    from ioulab.utils.nms import NmsConfig

VAL_NMS = NmsDefaults(confidence=0.001, iou=0.6, max_detections=300, max_candidates=30_000)  # more for crowded images
FOR_MODELS = {
    *(entry.key for entry in entries(InferenceOptions)),
    *("imgsz", "batch_size", "workers", "report", "target_precision", "target_recall"),
}


def is_results_file(path: Path) -> bool:
    """Tell whether --weights names another tool's detections, and not a model."""
    return path.suffix.lower() == ".json"


@dataclass(frozen=True)
class ValOptions(FolderOptions, InferenceOptions):
    """Holds the options of val."""

    weights: tuple[Path, ...] = setting(
        (), "the checkpoints, exports, or other tools' predictions.json to score; default: the latest run's best.pt"
    )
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
    report: bool = setting(False, "say what limits the model and how to test each remedy, and write report.html")
    target_precision: float | None = setting(
        None, "write thresholds.yaml, with which detect has this precision in each class", above=0, most=1
    )
    target_recall: float | None = setting(
        None, "write thresholds.yaml, with which detect has this recall in each class", above=0, most=1
    )
    image_ids: Literal["dataset", "names"] | None = setting(
        None, "what the image ids of a predictions.json are; default: the one reading that fits"
    )
    category_ids: Literal["dataset", "from-0", "from-1"] | None = setting(
        None, "what the category ids of a predictions.json are; default: the one reading that fits"
    )
    save_txt: bool = setting(False, "write labels/<image>.txt")
    save_conf: bool = setting(False, "write the labels with each box's confidence")
    save_json: bool = setting(False, "write predictions.json in COCO's format")
    project: Path = setting(Path("runs/val"), "the parent folder of the results")

    REFUSED: ClassVar[dict[str, str]] = {
        "--save-hybrid": "it scores the labels as predictions; use --save-txt",
        "--dnn": DNN_ADVICE,
        "--predictions": "give the predictions.json to --weights, alone or beside models",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.given()
        thresholds: list[str] = [key for key in ("target_precision", "target_recall") if key in given]
        if isinstance(self.conf_thres, Path):
            thresholds.insert(0, "conf_thres")
        if len(thresholds) > 1:
            raise SettingError(thresholds[1], "give only one of a thresholds file, a precision and a recall.")
        if thresholds and self.task == "speed":
            raise SettingError(thresholds[0], "thresholds per class are for scoring. Leave out --task speed.")
        if self.report and len(self.weights) > 1:
            raise SettingError("report", "is about one model. Give --weights one file.")
        if self.report and self.task in ("train", "speed"):
            raise SettingError("report", "needs images that the model has not trained on. Use --task val or test.")
        self._check_for_results_files(given)

    def _check_for_results_files(self, given: dict[str, Any]) -> None:
        """Refuse the options that nothing in --weights has a use for."""
        file_count = sum(map(is_results_file, self.weights))
        if file_count and self.task == "speed":
            raise SettingError("task", "a predictions.json cannot be timed.")
        for key in given:
            if key in ("image_ids", "category_ids") and not file_count:
                raise SettingError(key, "applies to another tool's predictions.json, and --weights names none.")
            if key in FOR_MODELS and 0 < file_count == len(self.weights):
                raise SettingError(key, "applies to a model. A predictions.json is scored as it is.")

    @property
    def split(self) -> str:
        """Return the split to score."""
        return "val" if self.task == "speed" else self.task

    def detector_options(self) -> DetectorOptions:
        """Return the options with which detect runs a model as this command does."""
        given = self.given() | ({"agnostic_nms": True} if self.single_cls else {})
        keys = {entry.key for entry in entries(DetectorOptions)} - {"weights", "data"}
        return as_given(DetectorOptions, {key: value for key, value in given.items() if key in keys})

    def nms_config(self, classes: tuple[int, ...] | None = None) -> NmsConfig:
        """Return the NMS settings for scoring. --task speed times detection, so it gets detect's."""
        is_scoring = self.task != "speed"
        defaults = VAL_NMS if is_scoring else DETECT_NMS
        every_class = is_scoring and not self.single_cls
        return self._nms_config(defaults, every_class=every_class, agnostic=self.single_cls, classes=classes)
