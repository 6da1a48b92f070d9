"""How many runs this machine has room for, and how fast one goes."""

import copy
import dataclasses
import time
from collections.abc import Sequence
from itertools import islice

import torch

from ioulab.concurrency import quietly
from ioulab.devices import free_memory, release_gpu_memory
from ioulab.machine import cores, free_ram
from ioulab.training.job import torch_settings
from ioulab.training.memory import bytes_per_image, cache_room
from ioulab.training.setup import Setup
from ioulab.training.trainer import Trainer

PROCESS_BYTES = 1_500_000_000  # torch and its workspaces, before any activation
RUNS_PER_GPU = 3  # a small network leaves a card idle between its kernels
VALIDATION_COST = 0.5  # of an image, against training on it


def runs_at_once(setup: Setup, devices: Sequence[torch.device]) -> int:
    run, cached = setup.run, setup.cache_bytes()
    activations = 2 * run.batch_size * bytes_per_image(setup.model.network, run.largest_side, run.precision)
    on_device = PROCESS_BYTES + activations + cached * (run.cache == "device")
    free = free_ram() - min(cached, cache_room()) * (run.cache == "ram")
    if devices[0].type == "cpu":
        return max(min(cores() // run.threads, int(free // on_device)), 1)
    if devices[0].type != "cuda":
        return 1
    each = max(min(RUNS_PER_GPU, *(int(free_memory(one) // on_device) for one in devices)), 1)
    return max(min(each * len(devices), cores(), free // (2 * PROCESS_BYTES)), 1)


def seconds_per_epoch(setup: Setup) -> float:
    """Estimate an epoch's time, with its share of the validations, from a few timed steps."""
    step_seconds = _time_steps(setup)
    release_gpu_memory()  # other processes cannot use what this one's allocator keeps
    run = setup.run
    validated = len(setup.val_images) * sum(map(run.validates, range(run.epochs))) / run.epochs
    return step_seconds * (len(setup.batches) + VALIDATION_COST * validated / run.batch_size)


def _time_steps(setup: Setup) -> float:
    """Return the fastest of three steps, which are taken on a copy of the network."""
    run = dataclasses.replace(setup.run, compile=False, cache="none", workers=0)
    batches = dataclasses.replace(setup, run=run).batches
    seconds = []
    with torch_settings(run), quietly():
        trainer = Trainer(copy.deepcopy(setup.model.network), batches, setup.hyp, run)
        for step, batch in enumerate(islice(batches.of_epoch(0), 3)):
            start = time.perf_counter()
            trainer.train_step(batch, step).tolist()
            seconds.append(time.perf_counter() - start)
    return min(seconds)
