"""The options of train, compare and simulate."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from ioulab.config.hyp import OptimizerName
from ioulab.config.options.common import (
    BATCH,
    DATA_HELP,
    DEFAULT_MODEL,
    IMAGE_SIZE,
    SKIP_BAD_HELP,
    FolderOptions,
    ModelOptions,
    optional_path,
    parse_device,
    parse_tile,
)
from ioulab.errors import IoULabError, SettingError
from ioulab.schema import Settings, setting
from ioulab.system.files import TRAINING_RUNS
from ioulab.utils.families import BOX_LOSS_FAMILIES

LATEST = "latest"
HYP_FLAGS = ("optimizer", "cos_lr", "label_smoothing")  # the options that set a hyp key
LAST_SEED = 2**32


def _hyp(written: object) -> Path | dict[str, Any] | None:
    return dict(written) if isinstance(written, Mapping) else optional_path(written)


def _devices(written: object) -> str | None:
    parts = written if isinstance(written, list | tuple) else str(written).strip(", ").split(",")
    names = [parse_device(part) or "" for part in parts]
    are_cards = len(set(names)) == len(names) and all(name.startswith("cuda:") for name in names)
    if len(names) > 1 and not are_cards and set(names) != {"cpu"}:
        raise IoULabError(f"{written!r} is no list of devices. Give each CUDA device's number once, as in 0,1.")
    return ",".join(names) or None


@dataclass(frozen=True)
class RunOptions(FolderOptions, ModelOptions):
    """What train.py and compare.py share."""

    device: str | None = setting(None, "cpu, mps, or CUDA devices' numbers such as 0 or 0,1", parse=_devices)
    data: Path | None = setting(None, f"{DATA_HELP}; unset, a small dataset of drawn shapes")
    cfg: Path | None = setting(None, f"model yaml; unset, that of --weights, or {DEFAULT_MODEL}", parse=optional_path)
    weights: Path | None = setting(None, "checkpoint to fine-tune; unset or '', from scratch", parse=optional_path)
    epochs: int | None = setting(None, "unset, 100 (fewer on the drawn shapes)", least=1, most=1_000_000)
    imgsz: int | None = setting(None, "image size in pixels; unset, 640 (less on the drawn shapes)", **IMAGE_SIZE)
    tile: int | None = setting(None, "train on crops of this size, at full resolution", parse=parse_tile)
    batch_size: int | None = setting(None, "unset, chosen by the recipe; -1 fits it to the GPU", least=-1, **BATCH)
    seed: int | None = setting(
        None, "of the first weights, data order and augmentation; unset, 0", least=0, most=LAST_SEED
    )
    optimizer: OptimizerName | None = setting(None, "replaces the hyp key")
    cos_lr: bool = setting(False, "sets the hyp key: the rate falls along a cosine")
    label_smoothing: float | None = setting(None, "replaces the hyp key", least=0, below=1)
    freeze: tuple[int, ...] = setting((), "one number N holds the first N rows still; several, those rows", least=0)
    patience: int | None = setting(
        None, "stop after this many epochs with no gain; 0 never; unset, 100 (a study or a search, 0)", least=0
    )
    single_cls: bool = setting(False, "treat all objects as one class")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    rect: bool = setting(False, "batch images of like shape, with little padding and no mosaic")
    multi_scale: bool = setting(False, "vary each batch's size by up to a half")
    noautoanchor: bool = setting(False, "keep the model's anchors even when they fit badly")
    noval: bool = setting(False, "validate after the last epoch only")
    val_period: int | None = setting(None, "validate every this many epochs; unset, 1 (a study, ten times)", least=1)
    nosave: bool = setting(False, "save weights after the last epoch only")
    noplots: bool = setting(False, "draw no pictures", per_command=True)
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
        return {key: value for key, value in self.given().items() if key in HYP_FLAGS}


@dataclass(frozen=True)
class ExecutorOptions(Settings):
    """Where the runs of a study or a search go."""

    jobs: int | None = setting(
        None, "runs at once; unset, as many as the cores or GPUs have room for", least=1, most=1000, per_command=True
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
class TrainOptions(ExecutorOptions, RunOptions):
    hyp: Path | dict[str, Any] | None = setting(None, "hyp file: the loss, recipe and augmentation", parse=_hyp)
    resume: str | None = setting(
        None, "continue a run from its folder or last.pt; alone, the latest run", bare=LATEST, per_command=True
    )
    sync_bn: bool = setting(False, "on several GPUs, BatchNorm sees the whole batch and not one card's share")
    evolve: int | None = setting(
        None, "search for hyperparameters with this many trials", least=1, most=100_000, bare="300"
    )
    evolve_losses: tuple[str, ...] = setting((), "box losses among which that search also chooses")
    project: Path = setting(TRAINING_RUNS, "folder of runs; with --evolve, runs/evolve", per_command=True)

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
class CompareOptions(ExecutorOptions, RunOptions):
    hyp: tuple[Path, ...] = setting((), "a hyp file per arm, the baseline first; or one as the base of --box-loss")
    box_loss: tuple[str, ...] = setting((), "an arm per box loss; unset with no --hyp, ciou iou giou diou eiou")
    loss: str | None = setting(
        None, "the family of those box losses; v4 has v3 as its baseline", choices=BOX_LOSS_FAMILIES
    )
    seeds: int | None = setting(None, "runs per arm, with the seeds from --seed on; unset, 5", least=1, most=1000)
    task: Literal["val", "test"] | None = setting(None, "the split that scores the arms; unset, val")
    tune_gain: bool = setting(False, "first pick each arm's box gain, on images held out of the training split")
    resume: str | None = setting(
        None, "continue the study in that folder; alone, the latest study", bare=LATEST, per_command=True
    )
    project: Path = setting(Path("runs/compare"), "folder of studies", per_command=True)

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
