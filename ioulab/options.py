"""The options of each job. The command line's flags are generated from them; None means automatic."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.files import TRAINING_RUNS
from ioulab.hyp import OptimizerName
from ioulab.schema import Rule, Settings, convert, setting

if TYPE_CHECKING:
    from ioulab.utils.nms import Selection

IMAGE_SIZE = {"least": 32, "most": 8192, "aliases": ("--img", "--img-size")}
BATCH = {"aliases": ("--batch",), "most": 65_536}
CONFIDENCE = {"least": 0, "most": 1, "aliases": ("--conf",)}
NMS_IOU = {"least": 0, "most": 1, "aliases": ("--iou",)}
DEFAULT_MODEL = Path("yolov5n.yaml")
EXPORT_FORMATS = ("onnx", "openvino", "torchscript")
ROUTES_FROM_ONNX = {
    **dict.fromkeys(("engine", "tensorrt"), "run TensorRT's: trtexec --onnx=best.onnx --saveEngine=best.engine"),
    **dict.fromkeys(("saved_model", "pb", "tflite"), "run: onnx2tf -i best.onnx"),
    "edgetpu": "run onnx2tf -i best.onnx -oiqt, and edgetpu_compiler on its full-integer .tflite",
    "tfjs": "run onnx2tf -i best.onnx, and tensorflowjs_converter on its saved model",
    "coreml": "load it with ONNX Runtime's CoreML provider; or give coremltools.convert the TorchScript export",
    "paddle": "run: x2paddle --framework=onnx --model=best.onnx --save_dir=best_paddle_model",
    "ncnn": "run: pnnx best.onnx",
    "mnn": "run: MNNConvert -f ONNX --modelFile best.onnx --MNNModel best.mnn",
    "rknn": "give the file to RKNN-Toolkit2's load_onnx",
}
CLASSIC_FIVE = ("ciou", "iou", "giou", "diou", "eiou")


def _optional_path(written: object) -> Path | None:
    return Path(str(written)).expanduser() if str(written).strip("'\"") else None  # cmd.exe passes '' as it is


def _hyp(written: object) -> Path | dict[str, Any] | None:
    return dict(written) if isinstance(written, Mapping) else _optional_path(written)


def _tile(written: object) -> int:
    size = int(convert(written, int, Rule("", least=0, most=8192)))
    if 0 < size < 64:
        raise IoULabError("must be at least 64, or 0 for no tiles.")
    return size


def _device(written: object) -> str | None:
    name = str(written).strip().lower()
    if not re.fullmatch(r"|cpu|mps|cuda|(cuda:)?\d{1,3}", name):
        raise IoULabError(f"{written!r} is not one device. Use cpu, mps, or a CUDA device's number such as 0.")
    return f"cuda:{name}" if name.isdigit() else name or None


def _devices(written: object) -> str | None:
    parts = written if isinstance(written, list | tuple) else str(written).strip(", ").split(",")
    names = [_device(part) or "" for part in parts]
    are_cards = len(set(names)) == len(names) and all(name.startswith("cuda:") for name in names)
    if len(names) > 1 and not are_cards and set(names) != {"cpu"}:
        raise IoULabError(f"{written!r} is no list of devices. Give each CUDA device's number once, as in 0,1.")
    return ",".join(names) or None


def _check_sides(sides: tuple[int, ...]) -> None:
    if len(sides) > 2:
        raise SettingError("imgsz", "takes one size, or a height and a width.")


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


DATA_HELP = "a data yaml, a dataset's folder, or a bundled name such as bccd.yaml"
SKIP_BAD_HELP = "go on without images that have faults, and list them"
LATEST = "latest"
TO_DETECT, TO_SCORE = (0.25, 0.45, 1000), (0.001, 0.6, 300)  # confidence, NMS threshold and most detections


@dataclass(frozen=True)
class FolderOptions(Settings):
    name: str = setting("exp", "the run's folder within --project")
    exist_ok: bool = setting(False, "write into that folder even if it exists")


@dataclass(frozen=True)
class ModelOptions(Settings):
    device: str | None = setting(None, "cpu, mps or a CUDA device's number; unset, the fastest here", parse=_device)
    plugin: tuple[Path, ...] = setting((), "Python files that define your own box losses or blocks")


@dataclass(frozen=True)
class RunOptions(FolderOptions, ModelOptions):
    """What train.py and compare.py share."""

    device: str | None = setting(None, "cpu, mps, or CUDA devices' numbers such as 0 or 0,1", parse=_devices)
    data: Path | None = setting(None, f"{DATA_HELP}; unset, a small dataset of drawn shapes")
    cfg: Path | None = setting(None, f"model yaml; unset, that of --weights, or {DEFAULT_MODEL}", parse=_optional_path)
    weights: Path | None = setting(None, "checkpoint to fine-tune; unset or '', from scratch", parse=_optional_path)
    epochs: int | None = setting(None, "unset, 100 (fewer on the drawn shapes)", least=1, most=1_000_000)
    imgsz: int | None = setting(None, "image size in pixels; unset, 640 (less on the drawn shapes)", **IMAGE_SIZE)
    tile: int | None = setting(None, "train on crops of this size, at full resolution", parse=_tile)
    batch_size: int | None = setting(None, "unset, chosen by the recipe; -1 fits it to the GPU", least=-1, **BATCH)
    seed: int | None = setting(None, "of the first weights, data order and augmentation; unset, 0", least=0, most=2**32)
    optimizer: OptimizerName | None = setting(None, "replaces the hyp key")
    cos_lr: bool = setting(False, "sets the hyp key: the rate falls along a cosine")
    label_smoothing: float | None = setting(None, "replaces the hyp key", least=0, below=1)
    freeze: tuple[int, ...] = setting((), "one number N holds the first N rows still; several, those rows", least=0)
    patience: int | None = setting(None, "stop after this many epochs with no gain; 0 never; unset, 100", least=0)
    single_cls: bool = setting(False, "treat all objects as one class")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    rect: bool = setting(False, "batch images of like shape, with little padding and no mosaic")
    multi_scale: bool = setting(False, "vary each batch's size by up to a half")
    noautoanchor: bool = setting(False, "keep the model's anchors even when they fit badly")
    noval: bool = setting(False, "validate after the last epoch only")
    val_period: int | None = setting(None, "validate every this many epochs; unset, 1 (a study, ten times)", least=1)
    nosave: bool = setting(False, "save weights after the last epoch only")
    noplots: bool = setting(False, "draw no pictures")
    save_period: int | None = setting(None, "also keep weights/epoch<N>.pt every this many epochs", least=-1)
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(None, "unset, the device's fastest")
    compile: Literal["on", "off"] | None = setting(None, "use torch.compile; unset, for long runs on CUDA", bare="on")
    threads: int | None = setting(
        None, "of the network on a CPU; unset, the cores' number or share", least=1, most=1024
    )
    workers: int | None = setting(None, "threads that prepare batches", least=0, most=256)
    cache: Literal["ram", "device", "disk", "none"] | None = setting(
        None, "for resized images; unset, the nearest that fits", bare="ram"
    )

    REFUSED: ClassVar[dict[str, str]] = {
        "--image-weights": "to see an image more often, name it more than once in a list file",
        **dict.fromkeys(
            ("--local_rank", "--local-rank"), "start several processes with torchrun, or with --device 0,1"
        ),
        "--quad": "for larger inputs use --imgsz or --multi-scale",
        "--bucket": "runs are written under --project; copy that folder to your bucket",
        **dict.fromkeys(
            ("--entity", "--upload_dataset", "--bbox_interval", "--artifact_alias"),
            "nothing is uploaded; use the run folder's results.csv, pictures and TensorBoard events",
        ),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size == 0:
            raise SettingError("batch_size", "must be at least 1, or -1 to fit it to the GPU.")

    def hyp_flags(self) -> dict[str, object]:
        flags = {"optimizer": self.optimizer, "cos_lr": self.cos_lr or None, "label_smoothing": self.label_smoothing}
        return {key: value for key, value in flags.items() if value is not None}


@dataclass(frozen=True)
class SpreadOptions(Settings):
    """Where the runs of a study or a search go."""

    jobs: int | None = setting(
        None, "runs at once; unset, as many as the cores or GPUs have room for", least=1, most=1000
    )
    cluster: Literal["slurm", "local"] | None = setting(None, "submit the runs to Slurm; local tries that path here")
    sbatch: tuple[str, ...] = setting((), "sbatch's options for each run, as in partition=gpu time=2:00:00")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sbatch and self.cluster != "slurm":
            raise SettingError("sbatch", "applies with --cluster slurm.")
        for option in self.sbatch:
            if not re.fullmatch(r"[a-z][\w-]*=[^\n\r]+", option):
                raise SettingError(
                    "sbatch", f"write each option as name=value with no dashes before it, not {option!r}."
                )


@dataclass(frozen=True)
class TrainOptions(SpreadOptions, RunOptions):
    hyp: Path | dict[str, Any] | None = setting(None, "hyp file: the loss, recipe and augmentation", parse=_hyp)
    resume: str | None = setting(None, "continue a run from its folder or last.pt; alone, the latest run", bare=LATEST)
    sync_bn: bool = setting(False, "on several GPUs, BatchNorm sees the whole batch and not one card's share")
    evolve: int | None = setting(
        None, "search for hyperparameters with this many trials", least=1, most=100_000, bare="300"
    )
    evolve_losses: tuple[str, ...] = setting((), "box losses among which that search also chooses")
    project: Path = setting(TRAINING_RUNS, "folder of runs; with --evolve, runs/evolve")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("evolve_losses", "jobs", "cluster"):
            if getattr(self, key) and not self.evolve:
                raise SettingError(
                    key, "applies to the trials of --evolve. One run on several GPUs takes --device 0,1."
                )
        for key in ("sync_bn", "save_period"):
            if self.evolve and getattr(self, key) not in (None, False, -1):
                raise SettingError(
                    key, "does not apply to --evolve, whose trials take one device each and keep no weights."
                )


@dataclass(frozen=True)
class CompareOptions(SpreadOptions, RunOptions):
    hyp: tuple[Path, ...] = setting((), "a hyp file per arm, the baseline first; or one as the base of --box-loss")
    box_loss: tuple[str, ...] = setting((), "an arm per box loss; unset with no --hyp, ciou iou giou diou eiou")
    loss: Literal["v4", "v5"] | None = setting(None, "the family of those box losses; v4 has v3 as its baseline")
    seeds: int | None = setting(None, "runs per arm, with the seeds from --seed on; unset, 5", least=1, most=1000)
    task: Literal["val", "test"] | None = setting(None, "the split that scores the arms; unset, val")
    tune_gain: bool = setting(False, "first pick each arm's box gain, on images held out of the training split")
    resume: str | None = setting(None, "continue the study in that folder; alone, the latest study", bare=LATEST)
    project: Path = setting(Path("runs/compare"), "folder of studies")

    REFUSED: ClassVar[dict[str, str]] = RunOptions.REFUSED | {
        "--evolve": "search with train's --evolve, and then compare the hyp file that it writes",
        "--sync-bn": "each run of a study has one device, whose BatchNorm sees the whole batch",
    }


@dataclass(frozen=True)
class SimulateOptions(FolderOptions):
    box_loss: tuple[str, ...] = setting((), "the losses; unset, ciou iou giou diou eiou")
    plugin: tuple[Path, ...] = setting((), "Python files that define your own box losses")
    points: int = setting(
        100, "starting places, each with 343 pairs of shapes; the paper has 5000", least=3, most=20_000
    )
    steps: int = setting(200, "of gradient descent", least=10, most=10_000)
    project: Path = setting(Path("runs/simulate"), "folder of runs")


@dataclass(frozen=True)
class InferenceOptions(ModelOptions):
    conf_thres: float | None = setting(
        None, "lowest score kept; unset, 0.25 to detect and 0.001 to score", **CONFIDENCE
    )
    iou_thres: float | None = setting(None, "NMS threshold; unset, 0.45 to detect and 0.6 to score", **NMS_IOU)
    max_det: int | None = setting(None, "per image; unset, 1000 to detect and 300 to score, per tile", least=1)
    nms: Literal["standard", "diou", "soft"] = setting("standard", "how overlapping boxes are thinned")
    augment: bool = setting(False, "also look at each image flipped and at other scales")
    tile: int | None = setting(None, "run overlapping tiles of this size; 0 for none; unset, as trained", parse=_tile)
    half: bool = setting(False, "run the network in the device's fast 16-bit type")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nms == "soft" and self.iou_thres is not None:
            raise SettingError("iou_thres", "Soft-NMS has no threshold. Leave it out.")

    def _selection(self, usual: tuple[float, float, int], **rest: Any) -> Selection:
        from ioulab.utils.nms import Selection  # which imports OpenCV

        confidence = usual[0] if self.conf_thres is None else self.conf_thres
        iou = usual[1] if self.iou_thres is None else self.iou_thres
        return Selection(confidence, iou, self.max_det or usual[2], method=self.nms, **rest)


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

    def selection(self, classes: tuple[int, ...] | None = None) -> Selection:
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
        _check_sides(self.imgsz)

    def selection(self, classes: tuple[int, ...] | None) -> Selection:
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


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    weights: Path | None = setting(None, "checkpoint; unset, the latest run's best.pt")
    include: tuple[str, ...] = setting(("torchscript",), "onnx, openvino and torchscript, any of them", parse=_formats)
    imgsz: tuple[int, ...] = setting((), "one size, or height and width; unset, the checkpoint's", **IMAGE_SIZE)
    batch_size: int = setting(1, "of a fixed export; a dynamic one is checked at it", least=1, **BATCH)
    dynamic: bool = setting(False, "take any batch and size, so that images need not be padded to a square")
    simplify: bool = setting(False, "fold the ONNX graph's constants")
    opset: int | None = setting(None, "of the ONNX file; unset, 17", least=11, most=20)
    half: bool = setting(False, "16-bit weights and, but for OpenVINO, input and output")
    int8: bool = setting(False, "quantise the OpenVINO model, on the training images of --data")
    data: Path | None = setting(None, f"{DATA_HELP}, on which to compare AP and speed")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    device: str | None = setting(None, "to trace on, as a TorchScript file keeps to it; unset, cpu", parse=_device)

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
        _check_sides(self.imgsz)
        for key, needed in {"simplify": "onnx", "opset": "onnx", "int8": "openvino"}.items():
            if getattr(self, key) and needed not in self.include:
                raise SettingError(key, f"applies to {needed}. Add --include {needed}.")
        for key in ("int8", "skip_bad"):
            if getattr(self, key) and not self.data:
                raise SettingError(key, "needs --data, whose images it calibrates and scores on.")

    @property
    def formats(self) -> list[str]:
        return ["int8" if self.int8 and name == "openvino" else name for name in self.include]


@dataclass(frozen=True)
class CheckOptions(FolderOptions):
    data: Path = setting(None, DATA_HELP, positional=True)
    imgsz: int = setting(640, "the training size, at which boxes are measured", **IMAGE_SIZE)
    cfg: Path = setting(DEFAULT_MODEL, "the model yaml whose anchors are checked")
    project: Path = setting(Path("runs/check"), "folder of runs")


@dataclass(frozen=True)
class ConvertOptions(Settings):
    data: Path = setting(None, DATA_HELP, positional=True)
    to: Literal["coco", "yolo"] = setting(None, "the format to write")
    out: Path = setting(None, "a new or empty folder")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
