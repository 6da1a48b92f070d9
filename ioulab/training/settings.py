"""A run's settings with every automatic one resolved. With the hyp, they identify the run."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import torch

from ioulab.concurrency import default_workers
from ioulab.datasets import shapes
from ioulab.datasets.records import Dataset
from ioulab.datasets.store import Cache, cache_bytes
from ioulab.devices import free_memory, training_precision
from ioulab.errors import IoULabError
from ioulab.framing import Framing
from ioulab.hyp import Hyp
from ioulab.models.network import Network
from ioulab.options import RunOptions, TrainOptions
from ioulab.training.memory import largest_batch

log = logging.getLogger(__name__)
EPOCHS, IMAGE_SIZE, PATIENCE, YOLOV5_BATCH = 100, 640, 100, 16
SMALLEST_BATCH, LARGEST_BATCH, FITTED_BATCH_LIMIT = 8, 64, 256
ENOUGH_STEPS = 1000  # with fewer, more steps are worth more than larger ones
RAM_CACHE_SHARE, DEVICE_CACHE_SHARE = 0.5, 0.3  # of what is free
COMPILE_FROM_PIXELS = 500_000 * 640**2
MULTI_SCALE = (0.5, 1.5)


@dataclass(frozen=True)
class RunSettings:
    """Most have the meaning of the option of their name."""

    data: str
    cfg: str
    weights: str
    epochs: int
    imgsz: int
    tile: int  # 0 for none
    batch_size: int
    seed: int
    frozen_rows: list[int]
    new_rows: list[int]  # in fine-tuning, those that got no trained weights
    patience: int
    single_cls: bool
    skip_bad: bool
    rect: bool
    multi_scale: bool
    noautoanchor: bool
    noval: bool
    nosave: bool
    noplots: bool
    save_period: int
    device: str
    precision: str
    compile: bool
    threads: int
    workers: int
    cache: Cache
    val_period: int = 1

    def validates(self, epoch: int) -> bool:
        return epoch == self.epochs - 1 or (not self.noval and (epoch + 1) % self.val_period == 0)

    @property
    def largest_side(self) -> float:
        return self.imgsz * (MULTI_SCALE[1] if self.multi_scale else 1)

    @property
    def framing(self) -> Framing:
        return Framing.square(self.imgsz, self.tile)


def epochs_of(options: RunOptions) -> int:
    return options.epochs or (EPOCHS if options.data else shapes.EPOCHS)


def resolve(
    options: TrainOptions, epochs: int, hyp: Hyp, dataset: Dataset, network: Network, device: torch.device
) -> RunSettings:
    usual = Framing.square(IMAGE_SIZE if options.data else shapes.IMAGE_SIZE)
    framing = usual.changed([options.imgsz] if options.imgsz else [], options.tile, network.stride)
    size = framing.frame[0]
    cached = cache_bytes([record for split in dataset.splits.values() for record in split], framing)
    cache = options.cache or _cache(cached, device)
    # From memory a CPU prepares a batch in a small part of a step, and threads would only fight the network for cores.
    workers = 0 if device.type == "cpu" and cache == "ram" else default_workers()
    precision = options.precision or training_precision(device)
    free = free_memory(device) - cached * (cache == "device" or (cache, device.type) == ("ram", "cpu"))
    if free <= 0:
        raise IoULabError(
            f"the resized images take {cached / 1e9:.1f} GB, more than is free. Use --cache disk or none."
        )
    room = largest_batch(network, size * (MULTI_SCALE[1] if options.multi_scale else 1), precision, free)
    batch_size = _batch_size(options.batch_size, hyp, len(dataset.splits["train"]), epochs, room, device)
    if batch_size == 1 and size <= network.stride:
        raise IoULabError("BatchNorm needs more than one value per channel. Raise --batch-size or --imgsz.")
    resolved = {
        "data": str(dataset.source),
        "cfg": network.spec.origin,
        "weights": str(options.weights or ""),
        "epochs": epochs,
        "imgsz": size,
        "tile": framing.tile,
        "batch_size": batch_size,
        "frozen_rows": frozen_rows(options.freeze, network),
        "new_rows": [],
        "seed": options.seed or 0,
        "patience": PATIENCE if options.patience is None else options.patience,
        "save_period": options.save_period or -1,
        "device": str(device),
        "precision": precision,
        "compile": _compiles(options, len(dataset.splits["train"]) * epochs * size**2, device),
        "threads": options.threads or torch.get_num_threads(),
        "val_period": options.val_period or 1,
        "workers": workers if options.workers is None else options.workers,
        "cache": cache,
    }
    values: dict[str, Any] = options.plain() | resolved
    return RunSettings(**{field.name: values[field.name] for field in dataclasses.fields(RunSettings)})


def _cache(cached_bytes: int, device: torch.device) -> Cache:
    if device.type == "cuda" and cached_bytes < DEVICE_CACHE_SHARE * free_memory(device):
        return "device"
    return "ram" if cached_bytes < RAM_CACHE_SHARE * free_memory(torch.device("cpu")) else "none"


def _compiles(options: TrainOptions, pixels: int, device: torch.device) -> bool:
    """`pixels` is all that the run shows the network."""
    varies = options.rect or options.multi_scale
    if options.compile == "on" and varies:
        raise IoULabError("--compile needs one input shape, and --rect and --multi-scale vary it. Leave one out.")
    repays = device.type == "cuda" and pixels >= COMPILE_FROM_PIXELS and not varies
    return options.compile == "on" if options.compile else repays


def _batch_size(given: int | None, hyp: Hyp, images: int, epochs: int, room: int, device: torch.device) -> int:
    """`room` is the batch whose activations alone would fill the device."""
    comfortable = max(room // 2, 1)
    if given == -1 and device.type == "cuda":
        return min(comfortable, FITTED_BATCH_LIMIT, images)
    if given == -1:
        log.info("--batch-size -1 fits the batch to a CUDA device. On %s the recipe chooses it.", device.type)
    elif given:
        if given > room:
            raise IoULabError(
                f"a batch of {given} would run out of memory. Lower --batch-size to {comfortable}, or --imgsz."
            )
        return given
    if hyp.recipe.recipe == "yolov5":
        return min(YOLOV5_BATCH, comfortable)
    size, largest = SMALLEST_BATCH, 2 * SMALLEST_BATCH if device.type == "cpu" else LARGEST_BATCH
    while size < largest and images * epochs >= 2 * size * ENOUGH_STEPS:
        size *= 2
    return min(size, comfortable)


def frozen_rows(freeze: tuple[int, ...], network: Network) -> list[int]:
    rows = range(freeze[0]) if len(freeze) == 1 else sorted(set(freeze))
    if rows and rows[-1] >= len(network.rows):
        raise IoULabError(
            f"--freeze: the model has rows 0 to {len(network.rows) - 1} before its head, which must train."
        )
    return list(rows)
