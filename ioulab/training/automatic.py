"""Resolving the settings that the user left to us."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

import torch

from ioulab.concurrency import default_workers
from ioulab.datasets import shapes
from ioulab.datasets.records import Dataset
from ioulab.datasets.store import Cache, ImageStore
from ioulab.devices import free_memory, training_precision
from ioulab.errors import IoULabError
from ioulab.framing import Framing
from ioulab.hyp import Hyp
from ioulab.machine import cores
from ioulab.models.network import Network
from ioulab.options.training import RunOptions, TrainOptions
from ioulab.training.memory import bytes_per_image, cache_room
from ioulab.training.ranks import Ranks
from ioulab.training.settings import RunSettings, largest_side

log = logging.getLogger(__name__)
EPOCHS, IMAGE_SIZE, PATIENCE, YOLOV5_BATCH = 100, 640, 100, 16
SMALLEST_BATCH, LARGEST_BATCH, FITTED_BATCH_LIMIT = 8, 64, 256
LEAST_PER_RANK = 4  # images; BatchNorm's statistics are too rough on fewer
ENOUGH_STEPS = 1000  # with fewer, more steps are worth more than larger ones
DEVICE_CACHE_SHARE = 0.3  # of what is free
COMPILE_FROM_PIXELS = 500_000 * 640**2


def epochs_of(options: RunOptions) -> int:
    return options.epochs or (EPOCHS if options.data else shapes.EPOCHS)


def threads_of(options: RunOptions, ranks: Ranks) -> int:
    """torchrun gives each rank one, whatever the cores."""
    usual = max(cores() // ranks.count_here, 1) if ranks.count > 1 else min(torch.get_num_threads(), cores())
    return options.threads or usual


def check_ranks(batch_size: int, sync_bn: bool, device: torch.device, ranks: Ranks) -> None:
    if batch_size < ranks.count:
        raise IoULabError(
            f"a batch of {batch_size} cannot be shared by {ranks.count} processes. --batch-size is the total."
        )
    if sync_bn and ranks.count > 1 and device.type != "cuda":
        raise IoULabError("--sync-bn works on GPUs only. Leave it out.")


def resolve(
    options: TrainOptions, hyp: Hyp, dataset: Dataset, network: Network, device: torch.device, ranks: Ranks
) -> RunSettings:
    usual = Framing.square(IMAGE_SIZE if options.data else shapes.IMAGE_SIZE)
    framing = usual.changed([options.imgsz] if options.imgsz else [], options.tile, network.stride)
    size, epochs, images = framing.frame[0], epochs_of(options), len(dataset.splits["train"])
    cached = cached_bytes(dataset, framing)
    cache = options.cache or ("device" if fits_device_cache(cached, device) else "ram")
    # From memory a CPU prepares a batch in a small part of a step, and threads would only fight the network for cores.
    is_in_memory = device.type == "cpu" and cache == "ram" and cached <= cache_room(ranks.count_here)
    workers = 0 if is_in_memory else max(min(default_workers(), cores() // ranks.count_here), 1)
    precision = options.precision or training_precision(device)
    free = _free_beside_cache(device, cache, cached, ranks)
    room = ranks.count * int(free // bytes_per_image(network, largest_side(size, options.multi_scale), precision))
    batch_size = _batch_size(options.batch_size, hyp, images, epochs, room, device, ranks)
    check_ranks(batch_size, options.sync_bn, device, ranks)
    if batch_size < 2 * ranks.count and size <= network.stride:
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
        "pretrained_lr": 0.0,
        "seed": options.seed or 0,
        "patience": PATIENCE if options.patience is None else options.patience,
        "save_period": options.save_period or -1,
        "device": str(device),
        "precision": precision,
        "compile": _compiles(options, images * epochs * size**2, device),
        "threads": threads_of(options, ranks),
        "ranks": ranks.count,
        "val_period": options.val_period or 1,
        "workers": workers if options.workers is None else options.workers,
        "cache": cache,
    }
    values: dict[str, Any] = options.plain() | resolved
    return RunSettings(**{field.name: values[field.name] for field in dataclasses.fields(RunSettings)})


def cached_bytes(dataset: Dataset, framing: Framing) -> int:
    """Return the size of all the dataset's images once they are resized."""
    return sum(ImageStore(records, framing).whole_bytes for records in dataset.splits.values())


def fits_device_cache(cached: int, device: torch.device) -> bool:
    """Tell whether that many bytes of resized images should stay on the device."""
    return device.type == "cuda" and cached < DEVICE_CACHE_SHARE * free_memory(device)


def _free_beside_cache(device: torch.device, cache: Cache, cached: int, ranks: Ranks) -> int:
    """For one rank."""
    free = free_memory(device) // (ranks.count_here if device.type == "cpu" else 1)
    if cache == "device" and cached >= free:
        raise IoULabError(
            f"the resized images take {cached / 1e9:.1f} GB, more than the device has free. Use --cache ram."
        )
    if cache == "device":
        return free - cached
    return free - min(cached, cache_room(ranks.count_here)) if (cache, device.type) == ("ram", "cpu") else free


def _compiles(options: TrainOptions, pixels: int, device: torch.device) -> bool:
    """`pixels` is all that the run shows the network."""
    varies = options.rect or options.multi_scale
    # A rank that failed to compile would leave the others waiting in a synchronised norm.
    repays = device.type == "cuda" and pixels >= COMPILE_FROM_PIXELS and not (varies or options.sync_bn)
    return wants_compiling(options.compile, varies) if options.compile else repays


def wants_compiling(flag: str, shapes_vary: bool) -> bool:
    """Return what --compile asks for, unless the run cannot be compiled."""
    if flag == "on" and shapes_vary:
        raise IoULabError("--compile needs one input shape, and --rect and --multi-scale vary it. Leave one out.")
    return flag == "on"


def _batch_size(
    given: int | None, hyp: Hyp, images: int, epochs: int, room: int, device: torch.device, ranks: Ranks
) -> int:
    """`room` is the batch whose activations alone would fill the devices."""
    comfortable = max(room // 2, 1)
    if given == -1 and device.type == "cuda":
        return min(comfortable, FITTED_BATCH_LIMIT * ranks.count, max(images, ranks.count))
    if given == -1:
        log.info("--batch-size -1 fits the batch to a CUDA device. On %s the recipe chooses it.", device.type)
    elif given:
        if given > room:
            raise IoULabError(
                f"a batch of {given} would run out of memory. Lower --batch-size to {comfortable}, or --imgsz."
            )
        return given
    if hyp.recipe.recipe == "yolov5":
        return min(max(YOLOV5_BATCH, LEAST_PER_RANK * ranks.count), comfortable)
    size, largest = SMALLEST_BATCH, 2 * SMALLEST_BATCH if device.type == "cpu" else LARGEST_BATCH * ranks.count
    while size < largest and images * epochs >= 2 * size * ENOUGH_STEPS:
        size *= 2
    return min(max(size, LEAST_PER_RANK * ranks.count), comfortable)


def frozen_rows(freeze: tuple[int, ...], network: Network) -> list[int]:
    rows = range(freeze[0]) if len(freeze) == 1 else sorted(set(freeze))
    if rows and rows[-1] >= len(network.rows):
        raise IoULabError(
            f"--freeze: the model has rows 0 to {len(network.rows) - 1} before its head, which must train."
        )
    return list(rows)
