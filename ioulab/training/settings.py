"""A run's settings with every automatic one resolved. With the hyp, they identify the run."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch

from ioulab.concurrency import default_workers
from ioulab.datasets import shapes
from ioulab.datasets.records import Dataset
from ioulab.datasets.store import Cache, fits_in_memory
from ioulab.devices import training_precision
from ioulab.hyp import Hyp
from ioulab.inference.letterbox import stride_multiple
from ioulab.models.network import Network
from ioulab.options import TrainOptions

EPOCHS, IMAGE_SIZE, YOLOV5_BATCH = 100, 640, 16


@dataclass(frozen=True)
class RunSettings:
    data: str
    cfg: str
    weights: str
    epochs: int
    imgsz: int
    batch_size: int
    seed: int
    device: str
    precision: str
    threads: int
    workers: int
    cache: Cache
    noautoanchor: bool
    noval: bool
    noplots: bool


def resolve(options: TrainOptions, hyp: Hyp, dataset: Dataset, network: Network, device: torch.device) -> RunSettings:
    epochs = options.epochs or (EPOCHS if options.data else shapes.EPOCHS)
    size = stride_multiple(options.imgsz or (IMAGE_SIZE if options.data else shapes.IMAGE_SIZE), network.stride)
    records = [record for split in dataset.splits.values() for record in split]
    cache = options.cache or ("ram" if fits_in_memory(records, size) else "none")
    # From memory a CPU prepares a batch in a small part of a step, and threads would only fight the network for cores.
    workers = 0 if device.type == "cpu" and cache == "ram" else default_workers()
    resolved = {
        "data": str(dataset.source),
        "cfg": network.spec.origin,
        "weights": str(options.weights or ""),
        "epochs": epochs,
        "imgsz": size,
        "batch_size": options.batch_size or (YOLOV5_BATCH if hyp.recipe.recipe == "yolov5" else 8),
        "device": str(device),
        "precision": options.precision or training_precision(device),
        "threads": torch.get_num_threads(),
        "workers": workers if options.workers is None else options.workers,
        "cache": cache,
    }
    values = options.plain() | resolved
    return RunSettings(**{field.name: values[field.name] for field in dataclasses.fields(RunSettings)})
