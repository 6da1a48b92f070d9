"""How many runs this machine has room for, and how fast one goes."""

import time
from collections.abc import Sequence
from itertools import islice

import torch

from ioulab.datasets.records import Dataset
from ioulab.models.network import Network
from ioulab.system.devices import free_memory, release_gpu_memory
from ioulab.system.machine import cores, free_ram
from ioulab.training.auto_settings import activation_bytes, cached_bytes, memory_beside_cache, ram_cache_limit
from ioulab.training.ddp import SINGLE_PROCESS
from ioulab.training.inputs import RunInputs, TrainingData
from ioulab.training.run import torch_settings
from ioulab.training.spec import RunSpec, digest_of
from ioulab.training.trainer import Trainer

PROCESS_BYTES = 1_500_000_000  # torch and its workspaces, before any activation
RUNS_PER_GPU = 3  # a small network leaves a GPU idle between its kernels
VALIDATION_COST = 0.5  # of an image, against training on it
TIMED_STEPS = 3


def runs_at_once(specs: Sequence[RunSpec], dataset: Dataset, devices: Sequence[torch.device]) -> int:
    """Return how many of the largest of these runs fit the cores, the memory and the GPUs."""
    settings = specs[0].settings
    distinct = {_step_key(spec): spec for spec in specs}.values()
    run_bytes = PROCESS_BYTES + 2 * max(_batch_bytes(spec, dataset) for spec in distinct)
    image_bytes = [cached_bytes(dataset, geometry) for geometry in {spec.settings.geometry for spec in specs}]
    ram = free_ram()
    if settings.cache == "device":
        run_bytes += max(image_bytes)
    elif settings.cache == "ram":
        ram -= min(sum(image_bytes), ram_cache_limit())

    if devices[0].type == "cpu":
        return max(min(cores() // settings.threads, int(ram // run_bytes)), 1)
    if devices[0].type != "cuda":
        return 1
    per_gpu = max(min(RUNS_PER_GPU, *(int(free_memory(gpu) // run_bytes) for gpu in devices)), 1)
    return max(min(per_gpu * len(devices), cores(), ram // (2 * PROCESS_BYTES)), 1)


def batch_fits(spec: RunSpec, dataset: Dataset, device: torch.device) -> bool:
    """Tell whether the run's batch fits the device, by the rule that also holds for a given --batch-size."""
    image_bytes = cached_bytes(dataset, spec.settings.geometry)
    if spec.settings.cache == "device" and image_bytes >= free_memory(device):
        return False
    return _batch_bytes(spec, dataset) <= memory_beside_cache(device, spec.settings.cache, image_bytes, SINGLE_PROCESS)


def seconds_per_epoch(specs: Sequence[RunSpec], dataset: Dataset) -> float:
    """Estimate the mean time of these runs' epochs, with their share of the validations, from a few timed steps."""
    step_seconds: dict[str, float] = {}
    seconds = 0.0
    for spec in specs:
        spec = spec.with_settings(compile=False, cache="none", workers=0)
        settings = spec.settings
        data = TrainingData.build(spec, RunInputs(dataset))
        if (key := _step_key(spec)) not in step_seconds:
            step_seconds[key] = _time_steps(spec, data)
            release_gpu_memory()  # other processes cannot use what this one's allocator keeps
        validated_images = len(data.val_images) * sum(map(settings.validates, range(settings.epochs)))
        steps = len(data.loader) * settings.epochs + VALIDATION_COST * validated_images / settings.batch_size
        seconds += step_seconds[key] * steps
    return seconds / sum(spec.settings.epochs for spec in specs)


def _step_key(spec: RunSpec) -> str:
    """Return a key that runs share if their steps take about the same time and memory."""
    settings = spec.settings
    shapes = (settings.imgsz, settings.multi_scale, settings.rect, settings.frozen_layers)
    return digest_of(spec.model.document, spec.hyp.loss.family.head, shapes)


def _batch_bytes(spec: RunSpec, dataset: Dataset) -> float:
    settings = spec.settings
    network = _scratch_network(spec, dataset)
    return settings.batch_size * activation_bytes(network, settings.imgsz, settings.multi_scale, settings.precision)


def _time_steps(spec: RunSpec, data: TrainingData) -> float:
    """Return the seconds of the fastest of a few steps."""
    seconds = []
    with torch_settings(spec.settings):
        trainer = Trainer(_scratch_network(spec, data.dataset), data.loader, spec.hyp, spec.settings)
        for step, batch in enumerate(islice(data.loader.batches(0), TIMED_STEPS)):
            start = time.perf_counter()
            trainer.train_step(batch, step).tolist()
            seconds.append(time.perf_counter() - start)
    return min(seconds)


def _scratch_network(spec: RunSpec, dataset: Dataset) -> Network:
    """Build a run's network with random weights, only to measure it."""
    with torch.random.fork_rng(devices=[]):
        return Network(spec.model, len(dataset.names), spec.hyp.loss.family.head)
