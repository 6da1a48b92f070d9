"""The dataset, the conditions and the machines of a study or a search."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ioulab import __version__
from ioulab.concurrency import quietly
from ioulab.datasets.store import pack_images
from ioulab.devices import describe_device, free_memory, several_devices
from ioulab.errors import IoULabError
from ioulab.files import DRAFT_SUFFIX
from ioulab.hyp import Hyp, fitted_defaults
from ioulab.machine import cores
from ioulab.options.training import RunOptions, SpreadOptions
from ioulab.study.conditions import asked_key, automatic_settings, inputs_key, run_options, settle
from ioulab.study.pool import OwnProcess, Pool, Processes
from ioulab.study.progress import duration
from ioulab.study.worker import Bench, all_records
from ioulab.training.job import torch_settings
from ioulab.training.memory import largest_batch
from ioulab.training.ranks import ALONE, is_launched
from ioulab.training.settings import cache_room
from ioulab.training.setup import Loaded, set_up, training_dataset
from ioulab.training.trainer import Trainer

log = logging.getLogger(__name__)
PROCESS_BYTES = 1_500_000_000  # torch and its workspaces, before any activation
RUNS_PER_GPU = 3  # a small network leaves a card idle between its kernels
CLUSTER_JOBS, CLUSTER_WORKERS = 64, 8
VALIDATION_COST = 0.5  # of an image, against training on it


class Lab:
    def __init__(self, options: RunOptions, spread: SpreadOptions) -> None:
        self.options, self.spread = options, spread
        if is_launched():
            raise IoULabError("a study or a search spreads its own runs over the devices. Start it without torchrun.")
        if spread.cluster:
            from ioulab.study.cluster import Cluster

            Cluster.check(spread)
        # A login node has no card to ask, and each job's own is its first.
        self.cards_elsewhere = spread.cluster == "slurm" and (options.device or "").startswith("cuda")
        self.devices = [torch.device("cuda")] if self.cards_elsewhere else several_devices(options.device)
        log.info("IoULab %s, torch %s", __version__, torch.__version__)
        self.dataset = training_dataset(options.data, options.skip_bad, options.single_cls)
        self.inputs = inputs_key(options, self.dataset)
        self.asked = asked_key(options, self.inputs, self.devices[0].type)

    def settle(self, baseline: Hyp, runs: int, earlier: Mapping[str, Any]) -> None:
        """Fix what is automatic: as an `earlier` study did, or else for that many runs on this machine."""
        share = min(max(cores() // runs, 1), torch.get_num_threads())  # never by --jobs, which must change no result
        usual = (
            {"threads": 1, "precision": "float16", "workers": CLUSTER_WORKERS}
            if self.cards_elsewhere
            else {"threads": share}
        )
        options = run_options(self.options, usual | dict(earlier))
        options = dataclasses.replace(
            options, hyp=baseline.written, device="cpu" if self.cards_elsewhere else str(self.devices[0])
        )
        with torch.random.fork_rng(devices=[]), quietly(logging.WARNING):
            self.setup = set_up(options, Loaded(self.dataset))
        self.setup.run = dataclasses.replace(self.setup.run, device=str(self.devices[0]))
        self.setup.describe_inputs()
        self.conditions = settle(options, self.setup, self.inputs)
        self.automatic = automatic_settings(self.setup.run)

    def fitted(self, hyp: Hyp) -> Hyp:
        return hyp.fitted(
            fitted_defaults(self.setup.run.epochs, len(self.dataset.splits["train"]), self.setup.pretrained)
        )

    def seats(self, tasks: int) -> list[str]:
        """A device for each run that goes at once."""
        if self.spread.cluster == "slurm":
            return [self.devices[0].type] * min(self.spread.jobs or CLUSTER_JOBS, tasks)
        count = min(self.spread.jobs or self._room(), tasks)
        return [str(self.devices[number % len(self.devices)]) for number in range(count)]

    def _room(self) -> int:
        run, device = self.setup.run, self.devices[0]
        per_image = 2**40 / largest_batch(self.setup.model.network, run.largest_side, run.precision, 2**40)
        cached = self.setup.cache_bytes()
        on_device = PROCESS_BYTES + 2 * run.batch_size * per_image + cached * (run.cache == "device")
        free = free_memory(torch.device("cpu")) - min(cached, cache_room(ALONE)) * (run.cache == "ram")
        if device.type == "cpu":
            return max(min(cores() // run.threads, int(free // on_device)), 1)
        if device.type != "cuda":
            return 1
        each = max(min(RUNS_PER_GPU, *(int(free_memory(one) // on_device) for one in self.devices)), 1)
        return max(min(each * len(self.devices), cores(), int(free // (2 * PROCESS_BYTES))), 1)

    def _seconds_per_epoch(self) -> float:
        """Timed on a few steps of a network that is then thrown away."""
        setup = self.setup
        run = dataclasses.replace(setup.run, compile=False, cache="none", workers=0)
        setup = dataclasses.replace(setup, run=run)
        with torch_settings(run), quietly():
            trainer, spans = Trainer(setup.model.network, setup.batches, setup.hyp, run), []
            for step, batch in enumerate(islice(setup.batches.of_epoch(0), 3)):
                start = time.perf_counter()
                trainer.train_step(batch, step).tolist()
                spans.append(time.perf_counter() - start)
        validated = len(setup.val_images) * sum(map(run.validates, range(run.epochs))) / run.epochs
        return min(spans) * (len(setup.batches) + VALIDATION_COST * validated / run.batch_size)

    def describe_work(self, seats: list[str], runs: int, bound: str, epochs: float | None = None) -> str:
        """Where the runs go and how long they take, if each has that many epochs left. `bound` goes before the time."""
        run = self.setup.run
        if self.spread.cluster == "slurm":
            return f"up to {len(seats)} at once on Slurm"
        place = ", ".join(describe_device(torch.device(one), run.threads) for one in dict.fromkeys(seats))
        seconds = self._seconds_per_epoch() * (epochs or run.epochs) * math.ceil(runs / len(seats))
        return f"{len(seats)} at once on {place}: {bound} {duration(seconds)}"

    @contextlib.contextmanager
    def pool(self, folder: Path, seats: list[str]) -> Iterator[Pool]:
        """Images are decoded once, into a file in the folder that every process maps."""
        packed = folder.absolute() / f".images{DRAFT_SUFFIX}"
        packed.unlink(missing_ok=True)  # a killed study's
        wants_memory, is_here = self.setup.run.cache in ("ram", "device"), self.spread.cluster != "slurm"
        shares = wants_memory and is_here and self.setup.cache_bytes() <= cache_room(ALONE)
        if self.setup.run.cache == "ram" and is_here and not shares and len(seats) > 1:  # each would fill the memory
            self.conditions = dataclasses.replace(
                self.conditions, options=dataclasses.replace(self.conditions.options, cache="none")
            )
        try:
            if shares:
                pack_images(packed, all_records(self.dataset), self.conditions.framing)
            with contextlib.closing(self._pool(folder, seats, packed if shares else None)) as pool:
                yield pool
        finally:
            packed.unlink(missing_ok=True)

    def _pool(self, folder: Path, seats: list[str], packed: Path | None) -> Pool:
        if self.spread.cluster:
            from ioulab.study.cluster import Cluster

            return Cluster(Bench(self.conditions, packed), self.spread, folder / "jobs", seats)
        if len(seats) == 1:
            return OwnProcess(Bench(self.conditions, packed, self.dataset))
        return Processes(Bench(self.conditions, packed), seats)
