"""How many runs this machine has room for, and how fast one goes."""

import time
from itertools import islice

import torch

from ioulab.models.network import Network
from ioulab.study.context import StudyContext
from ioulab.system.devices import free_memory, release_gpu_memory
from ioulab.system.machine import cores, free_ram
from ioulab.training.auto_settings import activation_bytes, cached_bytes, ram_cache_limit
from ioulab.training.inputs import TrainingData
from ioulab.training.run import torch_settings
from ioulab.training.spec import RunSpec
from ioulab.training.trainer import Trainer

PROCESS_BYTES = 1_500_000_000  # torch and its workspaces, before any activation
RUNS_PER_GPU = 3  # a small network leaves a GPU idle between its kernels
VALIDATION_COST = 0.5  # of an image, against training on it
TIMED_STEPS = 3


def runs_at_once(context: StudyContext) -> int:
    """Return how many runs fit the cores, the memory and the GPUs."""
    settings = context.spec.settings
    devices = context.devices
    per_image = activation_bytes(_scratch_network(context), settings.imgsz, settings.multi_scale, settings.precision)
    image_bytes = cached_bytes(context.inputs.dataset, settings.geometry)
    run_bytes = PROCESS_BYTES + 2 * settings.batch_size * per_image
    ram = free_ram()
    if settings.cache == "device":
        run_bytes += image_bytes
    elif settings.cache == "ram":
        ram -= min(image_bytes, ram_cache_limit())

    if devices[0].type == "cpu":
        return max(min(cores() // settings.threads, int(ram // run_bytes)), 1)
    if devices[0].type != "cuda":
        return 1
    per_gpu = max(min(RUNS_PER_GPU, *(int(free_memory(gpu) // run_bytes) for gpu in devices)), 1)
    return max(min(per_gpu * len(devices), cores(), ram // (2 * PROCESS_BYTES)), 1)


def seconds_per_epoch(context: StudyContext) -> float:
    """Estimate an epoch's time, with its share of the validations, from a few timed steps."""
    spec = context.spec.with_settings(compile=False, cache="none", workers=0)
    settings = spec.settings
    data = TrainingData.build(spec, context.inputs)
    step_seconds = _time_steps(spec, data, _scratch_network(context))
    release_gpu_memory()  # other processes cannot use what this one's allocator keeps
    validated_images = len(data.val_images) * sum(map(settings.validates, range(settings.epochs))) / settings.epochs
    return step_seconds * (len(data.loader) + VALIDATION_COST * validated_images / settings.batch_size)


def _time_steps(spec: RunSpec, data: TrainingData, network: Network) -> float:
    """Return the seconds of the fastest of a few steps."""
    seconds = []
    with torch_settings(spec.settings):
        trainer = Trainer(network, data.loader, spec.hyp, spec.settings)
        for step, batch in enumerate(islice(data.loader.batches(0), TIMED_STEPS)):
            start = time.perf_counter()
            trainer.train_step(batch, step).tolist()
            seconds.append(time.perf_counter() - start)
    return min(seconds)


def _scratch_network(context: StudyContext) -> Network:
    """Build the study's network with random weights, only to measure it."""
    with torch.random.fork_rng(devices=[]):
        return Network(context.spec.model, len(context.inputs.dataset.names), context.spec.hyp.loss.family.head)
