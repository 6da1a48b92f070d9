"""Sending a study's runs to where they are trained: this process, other processes, or a cluster."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ioulab.datasets.image_cache import pack_images
from ioulab.imaging.letterbox import InputGeometry
from ioulab.study.capacity import runs_at_once, seconds_per_epoch
from ioulab.study.context import StudyContext
from ioulab.study.pools import AnyTask, OwnProcess, Pool, ProcessPool
from ioulab.study.progress import duration
from ioulab.study.shared_inputs import SharedInputs, TestSplit, all_records
from ioulab.study.worker import Worker
from ioulab.system.devices import describe_device
from ioulab.system.files import DRAFT_SUFFIX
from ioulab.training.auto_settings import cached_bytes, ram_cache_limit
from ioulab.training.spec import RunSpec

CLUSTER_JOBS = 64


class Executor:
    """Starts a study's workers when they are first needed, and gives them tasks until it is closed."""

    def __init__(self, context: StudyContext, folder: Path, test_split: TestSplit | None = None) -> None:
        self.context = context
        self.test_split = test_split
        self.options = context.options
        self.folder = folder.absolute()
        self.inputs_file = self.folder / f".inputs{DRAFT_SUFFIX}"
        self.is_on_slurm = context.options.cluster == "slurm"
        self._pool: Pool | None = None

    @property
    def is_started(self) -> bool:
        """Tell whether `start` has been called."""
        return self._pool is not None

    def start(self, runs: int, epochs: int, bound: str = "about") -> str:
        """Start workers for that many runs, of that many epochs in all. Return where they go and how long they take."""
        devices = self._worker_devices(runs)
        plan = self._describe(devices, runs, epochs, bound)
        spec, packed_images = self._share_images(len(devices))
        specs = [spec.with_settings(device=device) for device in devices]
        context = self.context
        shared = SharedInputs.of(context.dataset, self.test_split, context.code, packed_images)
        if len(specs) == 1 and not self.options.cluster and not context.code.may_differ_from_memory(spec.plugins):
            self._pool = OwnProcess(Worker(specs[0], shared, context.checkpoints))
            return plan
        shared.write(self.inputs_file)
        if self.options.cluster:
            from ioulab.study.slurm import SubmititPool

            self._pool = SubmititPool(specs, self.inputs_file, self.options, self.folder / "jobs")
        else:
            self._pool = ProcessPool(specs, self.inputs_file)
        return plan

    def run(self, tasks: Sequence[AnyTask]) -> Iterator[AnyTask]:
        """Perform the tasks, and yield each when it is done."""
        assert self._pool is not None
        return self._pool.run(tasks)

    def close(self) -> None:
        """Stop whatever still runs, and remove the files that the workers shared."""
        try:
            if self._pool:
                self._pool.close()
        finally:
            self._remove_packed_images()
            self.inputs_file.unlink(missing_ok=True)

    def _worker_devices(self, runs: int) -> list[str]:
        """Return a device for each run that goes at once."""
        devices = self.context.devices
        if self.is_on_slurm:
            return [devices[0].type] * min(self.options.jobs or CLUSTER_JOBS, runs)
        count = min(self.options.jobs or runs_at_once(self.context.specs, self.context.dataset, devices), runs)
        return [str(devices[index % len(devices)]) for index in range(count)]

    def _describe(self, devices: list[str], runs: int, epochs: int, bound: str) -> str:
        if self.is_on_slurm:
            return f"up to {len(devices)} at once on Slurm"
        threads = self.context.spec.settings.threads
        places = ", ".join(describe_device(torch.device(device), threads) for device in dict.fromkeys(devices))
        rounds = math.ceil(runs / len(devices))
        seconds = seconds_per_epoch(self.context.specs, self.context.dataset) * epochs / runs * rounds
        return f"{len(devices)} at once on {places}: {bound} {duration(seconds)}"

    def _share_images(self, workers: int) -> tuple[RunSpec, dict[InputGeometry, Path]]:
        """Decode the images once, into a file per size that every worker maps, if they fit in memory.

        Return the spec that the workers are to use, and those files.
        """
        spec = self.context.spec
        dataset = self.context.dataset
        self._remove_packed_images()  # a killed study's
        if self.is_on_slurm or spec.settings.cache not in ("ram", "device"):
            return spec, {}
        geometries = dict.fromkeys(spec.settings.geometry for spec in self.context.specs)
        if sum(cached_bytes(dataset, geometry) for geometry in geometries) <= ram_cache_limit():
            files = {
                geometry: self.folder / f".images{index}{DRAFT_SUFFIX}" for index, geometry in enumerate(geometries)
            }
            for geometry, file in files.items():
                pack_images(file, all_records(dataset), geometry)
            return spec, files
        if spec.settings.cache == "ram" and workers > 1:  # each worker would fill the memory
            return spec.with_settings(cache="none"), {}
        return spec, {}

    def _remove_packed_images(self) -> None:
        for file in self.folder.glob(f".images*{DRAFT_SUFFIX}"):
            file.unlink()
