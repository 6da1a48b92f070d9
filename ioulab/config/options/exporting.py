"""The options of export."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ioulab.config.options.common import (
    BATCH,
    DATA_HELP,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    ModelOptions,
    check_sides,
    parse_device,
)
from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Rule, convert, setting

EXPORT_FORMATS = ("onnx", "openvino", "torchscript")
ROUTES_FROM_ONNX = {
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


def _formats(written: object) -> tuple[str, ...]:
    names = " ".join(convert(written, tuple[str, ...], Rule(""))).replace(",", " ").lower().split()
    for name in names or [""]:
        if name in ROUTES_FROM_ONNX:
            raise IoULabError(f"{name} is not written here. Export with --include onnx, then {ROUTES_FROM_ONNX[name]}.")
        if name not in EXPORT_FORMATS:
            raise IoULabError(
                f"unknown format '{name}'.{suggestion(name, EXPORT_FORMATS)} Use {', '.join(EXPORT_FORMATS)}."
            )
    return tuple(dict.fromkeys(names))


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    weights: Path | None = setting(None, "checkpoint; unset, the latest run's best.pt")
    include: tuple[str, ...] = setting(("onnx",), "onnx, openvino and torchscript, any of them", parse=_formats)
    imgsz: tuple[int, ...] = setting((), "one size, or height and width; unset, the checkpoint's", **IMAGE_SIZE)
    batch_size: int = setting(1, "of a fixed export; a dynamic one is checked at it", least=1, **BATCH)
    dynamic: bool = setting(False, "take any batch and size, so that images need not be padded to a square")
    simplify: bool = setting(False, "fold the ONNX graph's constants")
    opset: int | None = setting(None, "of the ONNX graph; unset, 18", least=11, most=20)
    half: bool = setting(False, "16-bit weights and, but for OpenVINO, input and output")
    int8: bool = setting(False, "quantise the OpenVINO model, on the training images of --data")
    data: Path | None = setting(None, f"{DATA_HELP}, on which to compare AP and speed")
    single_cls: bool = setting(False, "score boxes alone there, whatever their classes")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    device: str | None = setting(None, "to trace on; unset, cpu", parse=parse_device)

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("--nms", "--agnostic-nms", "--topk-per-class", "--topk-all", "--iou-thres", "--conf-thres"),
            "exports hold no NMS; detect and ioulab.load run it, as cv2.dnn.NMSBoxes does in your own code",
        ),
        "--keras": "export ONNX, and then run onnx2tf on it",
        "--optimize": "for phones export ONNX, which ONNX Runtime Mobile reads",
        "--inplace": "leave it out: the exported head is the same either way",
        "--verbose": "leave it out: it is TensorRT's, which trtexec --verbose gives",
        "--workspace": "it is TensorRT's: export ONNX, and give trtexec its --memPoolSize",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sides(self.imgsz)
        for key, formats in {"simplify": ["onnx"], "opset": ["onnx", "openvino"], "int8": ["openvino"]}.items():
            if getattr(self, key) and not set(formats) & set(self.include):
                raise SettingError(key, f"applies to {' and '.join(formats)}. Add --include {formats[0]}.")
        for key in ("int8", "single_cls", "skip_bad"):
            if getattr(self, key) and not self.data:
                raise SettingError(key, "needs --data, whose images it calibrates and scores on.")

    @property
    def formats(self) -> list[str]:
        return ["int8" if self.int8 and name == "openvino" else name for name in self.include]
