"""The options of export."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from ioulab.config.options.common import (
    BATCH,
    DATA_HELP,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    ModelOptions,
    check_sides,
    parse_device,
)
from ioulab.config.options.inference import CONFIDENCE
from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Rule, convert, setting

EXPORT_FORMATS = ("onnx", "openvino", "torchscript")
FORMATS_OF_OPTION = {"simplify": ["onnx"], "opset": ["onnx", "openvino"], "int8": ["openvino"]}
NO_NMS_INSIDE = "exports hold no NMS. detect and ioulab.load run NMS; in your own code, use cv2.dnn.NMSBoxes"
ROUTES_FROM_ONNX = {  # how to reach the formats that are not written here
    **dict.fromkeys(("engine", "tensorrt"), "run TensorRT's: trtexec --onnx=best.onnx --saveEngine=best.engine"),
    **dict.fromkeys(("saved_model", "pb", "tflite"), "run: onnx2tf -i best.onnx"),
    "edgetpu": "run onnx2tf -i best.onnx -oiqt, and edgetpu_compiler on its full-integer .tflite",
    "tfjs": "run onnx2tf -i best.onnx, and tensorflowjs_converter on its saved model",
    "coreml": "load it with ONNX Runtime's CoreML provider",
    "paddle": "run: x2paddle --framework=onnx --model=best.onnx --save_dir=best_paddle_model",
    "ncnn": "run: pnnx best.onnx",
    "mnn": "run: MNNConvert -f ONNX --modelFile best.onnx --MNNModel best.mnn",
    "rknn": "give the file to RKNN-Toolkit2's load_onnx",
}


def _parse_formats(written: object) -> tuple[str, ...]:
    words = convert(written, tuple[str, ...], Rule(""))
    names = " ".join(words).replace(",", " ").lower().split()
    if not names:
        raise IoULabError(f"needs a format. Use {', '.join(EXPORT_FORMATS)}.")
    for name in names:
        if name in ROUTES_FROM_ONNX:
            raise IoULabError(f"{name} is not written here. Export with --include onnx, then {ROUTES_FROM_ONNX[name]}.")
        if name not in EXPORT_FORMATS:
            raise IoULabError(
                f"unknown format '{name}'.{suggestion(name, EXPORT_FORMATS)} Use {', '.join(EXPORT_FORMATS)}."
            )
    return tuple(dict.fromkeys(names))


def _parse_nms(written: object) -> str:
    if str(written).lower() != "none":
        raise IoULabError(f"{NO_NMS_INSIDE}. For YOLO26, --nms none exports the head that needs no NMS.")
    return "none"


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    """Holds the options of export."""

    weights: Path | None = setting(None, "the checkpoint to export; default: the latest run's best.pt")
    include: tuple[str, ...] = setting(
        ("onnx",), "the formats to write: any of onnx, openvino and torchscript", parse=_parse_formats
    )
    imgsz: tuple[int, ...] = setting(
        (), "the image size, or a height and a width; default: the checkpoint's", **IMAGE_SIZE
    )
    batch_size: int = setting(
        1, "the export's batch size; with --dynamic, the batch size at which it is checked", least=1, **BATCH
    )
    dynamic: bool = setting(
        False, "accept any batch size and image size, so that images need not be padded to a square"
    )
    nms: Literal["none"] | None = setting(
        None, "export YOLO26's one-to-one head, which gives final detections", parse=_parse_nms, bare="standard"
    )
    conf_thres: float | Path | None = setting(
        None, "a confidence threshold, or a thresholds.yaml, for the export to remember", **CONFIDENCE
    )
    simplify: bool = setting(False, "fold the ONNX graph's constants")
    opset: int | None = setting(None, "the ONNX opset version; default: 18", least=11, most=20)
    half: bool = setting(False, "use 16-bit weights; the input and the output are 16-bit too, except in OpenVINO")
    int8: bool = setting(False, "quantise the OpenVINO model to INT8, calibrated on the training images of --data")
    data: Path | None = setting(None, f"{DATA_HELP}; mAP and speed are compared on it")
    single_cls: bool = setting(False, "treat all objects of --data as one class")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    device: str | None = setting(None, "the device to trace on; default: cpu", parse=parse_device)

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("--agnostic-nms", "--topk-per-class", "--topk-all", "--iou-thres"), NO_NMS_INSIDE),
        "--keras": "export ONNX, and then run onnx2tf on it",
        "--optimize": "for phones export ONNX, which ONNX Runtime Mobile reads",
        "--inplace": "leave it out: the exported head is the same either way",
        "--verbose": "it is a TensorRT option; export ONNX, and run trtexec --verbose",
        "--workspace": "it is a TensorRT option; export ONNX, and run trtexec with --memPoolSize",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sides(self.imgsz)
        for key, formats in FORMATS_OF_OPTION.items():
            if getattr(self, key) and not set(formats) & set(self.include):
                raise SettingError(key, f"applies to {' and '.join(formats)}. Add --include {formats[0]}.")
        for key in ("int8", "single_cls", "skip_bad"):
            if getattr(self, key) and not self.data:
                raise SettingError(key, "needs --data, whose images it calibrates and scores on.")

    @property
    def formats(self) -> list[str]:
        """Return the formats to write, with 'int8' in place of 'openvino' under --int8."""
        return ["int8" if self.int8 and name == "openvino" else name for name in self.include]
