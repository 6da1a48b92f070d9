"""The options of train, compare and simulate."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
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
from ioulab.schema import Rule, Settings, convert, setting
from ioulab.system.files import TRAINING_RUNS
from ioulab.utils.box_loss_names import parse_box_loss
from ioulab.utils.families import BOX_LOSS_FAMILIES

LATEST = "latest"
HYP_FLAGS = ("optimizer", "cos_lr", "label_smoothing")  # the options that set a hyp key
SEED_LIMIT = 1000  # of a study
LAST_SEED = 2**32


def _parse_hyp(written: object) -> Path | dict[str, Any] | None:
    return dict(written) if isinstance(written, Mapping) else optional_path(written)


def _parse_devices(written: object) -> str | None:
    parts = written if isinstance(written, list | tuple) else str(written).strip(", ").split(",")
    names = [parse_device(part) or "" for part in parts]
    are_distinct_gpus = len(set(names)) == len(names) and all(name.startswith("cuda:") for name in names)
    if len(names) > 1 and not are_distinct_gpus and set(names) != {"cpu"}:
        raise IoULabError(f"{written!r} is not a list of devices. Give each GPU's number once, as in 0,1.")
    return ",".join(names) or None


@dataclass(frozen=True)
class RunOptions(FolderOptions, ModelOptions):
    """Holds the options that train and compare share."""

    device: str | None = setting(
        None, "cpu, mps, or GPU numbers such as 0 or 0,1; default: the fastest device", parse=_parse_devices
    )
    data: Path | None = setting(None, f"{DATA_HELP}; default: a small dataset of drawn shapes")
    cfg: Path | None = setting(
        None, f"the model yaml; default: the model of --weights, or {DEFAULT_MODEL}", parse=optional_path
    )
    weights: Path | None = setting(
        None, "the checkpoint to fine-tune; default: none, which trains from scratch, as '' does", parse=optional_path
    )
    epochs: int | None = setting(
        None, "the number of epochs; default: 100 (fewer on the drawn shapes)", least=1, most=1_000_000
    )
    imgsz: int | None = setting(
        None, "the image size in pixels; default: 640 (smaller on the drawn shapes)", **IMAGE_SIZE
    )
    tile: int | None = setting(None, "train on crops of this size, at full resolution", parse=parse_tile)
    fraction: float | None = setting(
        None, "train on this share of the training images, which the seed draws; default: 1", above=0, most=1
    )
    batch_size: int | None = setting(
        None, "images per batch, or -1 to fit the GPU's memory; default: chosen by the recipe", least=-1, **BATCH
    )
    seed: int | None = setting(
        None,
        "the seed of the initial weights, the data order and the augmentation; default: 0",
        least=0,
        most=LAST_SEED,
    )
    optimizer: OptimizerName | None = setting(None, "the optimizer; this overrides the hyp key")
    cos_lr: bool = setting(False, "lower the learning rate along a cosine; this overrides the hyp key")
    label_smoothing: float | None = setting(
        None, "the label smoothing of the class targets; this overrides the hyp key", least=0, below=1
    )
    freeze: tuple[int, ...] = setting(
        (), "one number N freezes the first N layers; several numbers freeze those layers", least=0
    )
    patience: int | None = setting(
        None,
        "stop after this many epochs with no improvement, or 0 for never; default: 100 (0 in a study or a search)",
        least=0,
    )
    single_cls: bool = setting(False, "treat all objects as one class")
    skip_bad: bool = setting(False, SKIP_BAD_HELP)
    rect: bool = setting(False, "batch images of similar shape, with little padding and no mosaic")
    multi_scale: bool = setting(False, "vary each batch's image size by up to a half")
    noautoanchor: bool = setting(False, "keep the model's anchors even when they fit badly")
    noval: bool = setting(False, "validate after the last epoch only")
    val_period: int | None = setting(None, "validate every N epochs; default: 1 (in a study, ten times a run)", least=1)
    nosave: bool = setting(False, "save weights after the last epoch only")
    noplots: bool = setting(False, "draw no plots", per_command=True)
    save_period: int | None = setting(
        None, "also keep weights/epoch<N>.pt, with this many epochs between them", least=-1
    )
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(
        None, "the precision of training; default: the device's fastest"
    )
    compile: Literal["on", "off"] | None = setting(
        None, "use torch.compile; default: on for long runs on CUDA", bare="on"
    )
    threads: int | None = setting(
        None,
        "the number of CPU threads for the network; default: the cores, shared among parallel runs",
        least=1,
        most=1024,
    )
    workers: int | None = setting(None, "the number of threads that prepare batches", least=0, most=256)
    cache: Literal["ram", "device", "disk", "none"] | None = setting(
        None, "where to keep the resized images; default: the fastest place that has room", bare="ram"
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
            "nothing is uploaded; use the run folder's results.csv, plots and TensorBoard events",
        ),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size == 0:
            raise SettingError("batch_size", "must be at least 1, or -1 to fit it to the GPU.")

    def hyp_flags(self) -> dict[str, object]:
        """Return the hyp keys that the user set with flags."""
        return {key: value for key, value in self.given().items() if key in HYP_FLAGS}


@dataclass(frozen=True)
class ExecutorOptions(Settings):
    """Holds the options that say where the runs of a study or a search are trained."""

    jobs: int | None = setting(
        None,
        "the number of runs at once; default: as many as the cores or GPUs have room for",
        least=1,
        most=1000,
        per_command=True,
    )
    cluster: Literal["slurm", "local"] | None = setting(
        None, "slurm submits the runs to Slurm; local tries the same steps on this machine"
    )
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
    """Holds the options of train."""

    hyp: Path | dict[str, Any] | None = setting(
        None, "the hyp file, which sets the loss, the recipe and the augmentation", parse=_parse_hyp
    )
    resume: str | None = setting(
        None,
        "continue a run from its folder or its last.pt; with no value, the latest run",
        bare=LATEST,
        per_command=True,
    )
    sync_bn: bool = setting(False, "on several GPUs, compute BatchNorm's statistics over the whole batch, not per GPU")
    evolve: int | None = setting(
        None, "search for hyperparameters with this many trials; with no value, 300", least=1, most=100_000, bare="300"
    )
    evolve_losses: tuple[str, ...] = setting((), "the box losses among which --evolve also chooses")
    project: Path = setting(
        TRAINING_RUNS, "the parent folder of the runs (runs/evolve with --evolve)", per_command=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("evolve_losses", "jobs", "cluster"):
            if getattr(self, key) and not self.evolve:
                raise SettingError(
                    key, "applies to the trials of --evolve. For one run on several GPUs, use --device 0,1."
                )
        for key in ("sync_bn", "save_period"):
            if self.evolve and getattr(self, key) not in (None, False, -1):
                raise SettingError(
                    key, "does not apply to --evolve, whose trials take one device each and keep no weights."
                )


def _parse_seeds(value: Any) -> int | str:
    if str(value).lower() == "auto":
        return "auto"
    try:
        return int(convert(value, int, Rule("", least=1, most=SEED_LIMIT)))
    except IoULabError:
        raise IoULabError(f"expected auto or a whole number from 1 to {SEED_LIMIT}, not {value!r}.") from None


def _parse_arms(written: object) -> Path | dict[str, Any] | None:
    if isinstance(written, Mapping):
        named = {str(name): row for name, row in written.items()}
        return dict(json.loads(json.dumps(named, default=str)))  # paths and NumPy's numbers, as a record holds them
    if not isinstance(written, str | os.PathLike):
        raise IoULabError("expected a file, or a dict from each arm's name to its changes.")
    return optional_path(written)


def _parse_vary(written: object) -> tuple[str, ...]:
    """Return the words of --vary. From Python, a dict of each key's values is spelt as those words."""
    if not isinstance(written, Mapping):
        return tuple(convert(written, tuple[str, ...], Rule("")))
    words = []
    for key, values in written.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise IoULabError(f"{key} needs a list of values.")
        texts = [_spelt_value(value) for value in values]
        if any("," in text for text in texts):
            raise IoULabError(f"a value of {key} has a comma in it. Give such arms with `arms`.")
        words.append(f"{key}={','.join(texts)}")
    return tuple(words)


def _spelt_value(value: object) -> str:
    if isinstance(value, Mapping):
        return parse_box_loss(value)
    return (" ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)) or "none"


@dataclass(frozen=True)
class CompareOptions(ExecutorOptions, RunOptions):
    """Holds the options of compare."""

    hyp: tuple[Path, ...] = setting(
        (), "one hyp file per arm, the baseline first; with --box-loss, --arms or --vary, one file that all arms share"
    )
    box_loss: tuple[str, ...] = setting(
        (), "one arm per box loss, the baseline first; with no other arms: ciou iou giou diou eiou"
    )
    loss: str | None = setting(
        None, "the loss family for --box-loss; v4 adds v3 as the baseline", choices=BOX_LOSS_FAMILIES
    )
    arms: Path | dict[str, Any] | None = setting(
        None, "a yaml file with a line per arm, the baseline first, as in 'big: {imgsz: 640}'", parse=_parse_arms
    )
    vary: tuple[str, ...] = setting(
        (),
        "one arm per value of an option or a hyp key, as in imgsz=320,640; several keys are crossed",
        parse=_parse_vary,
        adds_up=True,
    )
    seeds: int | Literal["auto"] | None = setting(
        None,
        "the number of runs per arm, with seeds that count up from --seed; "
        "auto adds seeds until each arm is decided; default: 5",
        parse=_parse_seeds,
    )
    max_seeds: int | None = setting(
        None,
        "the most seeds that --seeds auto takes, or that you may add later; default: 10",
        least=2,
        most=SEED_LIMIT,
    )
    margin: float | None = setting(
        None, "the gap in mAP50-95 that is too small to matter; default: 0.01, which is one point", above=0, below=0.5
    )
    reuse: bool = setting(
        False,
        "keep finished runs though IoULab, torch or a plugin has changed since; the report says so",
        per_command=True,
    )
    task: Literal["val", "test"] | None = setting(None, "the split on which the arms are scored; default: val")
    tune_gain: bool = setting(False, "first pick each arm's box gain, on images held out of the training split")
    resume: str | None = setting(
        None, "continue the study in this folder; with no value, the latest study", bare=LATEST, per_command=True
    )
    project: Path = setting(Path("runs/compare"), "the parent folder of the studies", per_command=True)

    REFUSED: ClassVar[dict[str, str]] = RunOptions.REFUSED | {
        "--evolve": "search with train's --evolve, and then compare the hyp file that it writes",
        "--sync-bn": "each run of a study has one device, whose BatchNorm sees the whole batch",
    }


@dataclass(frozen=True)
class SimulateOptions(FolderOptions):
    """Holds the options of simulate."""

    box_loss: tuple[str, ...] = setting((), "the box losses to simulate; default: ciou iou giou diou eiou")
    plugin: tuple[Path, ...] = setting((), "Python files that define your own box losses")
    points: int = setting(
        100,
        "the number of starting points, each with 343 pairs of box shapes (the paper has 5000)",
        least=3,
        most=20_000,
    )
    steps: int = setting(200, "the number of gradient descent steps", least=10, most=10_000)
    project: Path = setting(Path("runs/simulate"), "the parent folder of the results")
