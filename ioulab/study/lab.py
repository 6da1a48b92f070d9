"""The dataset, the conditions and the machines of a study or a search."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ioulab import __version__
from ioulab.concurrency import quietly
from ioulab.datasets.store import pack_images
from ioulab.devices import describe_device, several_devices
from ioulab.errors import IoULabError
from ioulab.files import DRAFT_SUFFIX
from ioulab.hyp import Hyp
from ioulab.machine import cores
from ioulab.options.training import RunOptions, SpreadOptions, TrainOptions
from ioulab.study.capacity import runs_at_once, seconds_per_epoch
from ioulab.study.conditions import asked_key, automatic_settings, inputs_key, run_options, settle
from ioulab.study.folder import key_of
from ioulab.study.pool import OwnProcess, Pool, Processes
from ioulab.study.progress import duration
from ioulab.study.shelf import Shelf
from ioulab.study.worker import Bench, all_records
from ioulab.training.memory import cache_room
from ioulab.training.ranks import is_launched
from ioulab.training.setup import Loaded, set_up, training_dataset

log = logging.getLogger(__name__)
CLUSTER_JOBS = 64
UNSEEN_CARD = {"threads": 1, "precision": "float16", "workers": 8}  # what suits any


class Lab:
    def __init__(
        self, options: RunOptions, spread: SpreadOptions, shelf: Shelf, hyps: Sequence[Hyp], runs: int
    ) -> None:
        """For that many runs of those hyps. The first one's recipe chooses the batch size of all."""
        self.spread, self.shelf = spread, shelf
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
        inputs = inputs_key(options, self.dataset)
        asked = asked_key(options, inputs, self.devices[0].type), hyps[0].recipe.recipe
        self.kinships = [key_of(asked, hyp.plain()) for hyp in hyps]
        share = min(max(cores() // runs, 1), torch.get_num_threads())  # never by --jobs, which must change no result
        usual = UNSEEN_CARD if self.cards_elsewhere else {"threads": share}
        self._settle(run_options(options, usual | shelf.automatic(self.kinships)), hyps[0], inputs)

    def _settle(self, options: TrainOptions, hyp: Hyp, inputs: str) -> None:
        device = str(self.devices[0])
        options = dataclasses.replace(options, hyp=hyp.written, device="cpu" if self.cards_elsewhere else device)
        with torch.random.fork_rng(devices=[]), quietly(logging.WARNING):
            self.setup = set_up(options, Loaded(self.dataset))
        self.setup.run = dataclasses.replace(self.setup.run, device=device)
        self.setup.describe_inputs()
        self.conditions = settle(options, self.setup, inputs)

    def record(self, contents: Sequence[str]) -> dict[str, Any]:
        """What a `Shelf` goes by."""
        own = {"kind": self.shelf.kind, "name": self.shelf.name, "automatic": automatic_settings(self.setup.run)}
        return own | {"kinships": self.kinships, "contents": contents}

    def fitted(self, hyp: Hyp) -> Hyp:
        return hyp.fitted(self.setup.run.epochs, len(self.dataset.splits["train"]), self.setup.pretrained)

    def seats(self, tasks: int) -> list[str]:
        """A device for each run that goes at once."""
        if self.spread.cluster == "slurm":
            return [self.devices[0].type] * min(self.spread.jobs or CLUSTER_JOBS, tasks)
        count = min(self.spread.jobs or runs_at_once(self.setup, self.devices), tasks)
        return [str(self.devices[number % len(self.devices)]) for number in range(count)]

    def describe_work(self, seats: list[str], runs: int, bound: str, epochs: float | None = None) -> str:
        """Where the runs go and how long they take, if each has that many epochs left. `bound` goes before the time."""
        run = self.setup.run
        if self.spread.cluster == "slurm":
            return f"up to {len(seats)} at once on Slurm"
        place = ", ".join(describe_device(torch.device(one), run.threads) for one in dict.fromkeys(seats))
        seconds = seconds_per_epoch(self.setup) * (epochs or run.epochs) * math.ceil(runs / len(seats))
        return f"{len(seats)} at once on {place}: {bound} {duration(seconds)}"

    @contextlib.contextmanager
    def pool(self, folder: Path, seats: list[str]) -> Iterator[Pool]:
        """Images are decoded once, into a file in the folder that every process maps."""
        packed = folder.absolute() / f".images{DRAFT_SUFFIX}"
        packed.unlink(missing_ok=True)  # a killed study's
        wants_memory, is_here = self.setup.run.cache in ("ram", "device"), self.spread.cluster != "slurm"
        shares = wants_memory and is_here and self.setup.cache_bytes() <= cache_room()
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
