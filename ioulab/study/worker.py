"""A worker: it opens the runs of a study or a search, in whichever process or on whichever machine it is."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

import cv2

from ioulab.checkpoints.checkpoint import Checkpoint, load_checkpoint
from ioulab.datasets.image_cache import map_images
from ioulab.datasets.records import Dataset
from ioulab.datasets.splits import hold_out, hold_out_ungrouped
from ioulab.errors import IoULabError, memory_advice
from ioulab.imaging.images import Pixels
from ioulab.imaging.letterbox import InputGeometry
from ioulab.plugins import load_plugins
from ioulab.study.code import changed_input
from ioulab.study.shared_inputs import SharedInputs, all_records
from ioulab.system.concurrency import quietly
from ioulab.system.files import files_digest
from ioulab.system.process import tune_process
from ioulab.system.run_folders import make_run_folder
from ioulab.training.checkpointer import SavedRun
from ioulab.training.inputs import RunInputs
from ioulab.training.job import continue_run, start_run
from ioulab.training.run import Run
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSpec

TUNING = "tuning"  # in place of a split's name: images held out of the training split
Task = Callable[["Worker"], None]


class Worker:
    """Performs one task after another on one device."""

    def __init__(self, spec: RunSpec, shared: SharedInputs, checkpoints: Mapping[str, Checkpoint] = {}) -> None:
        """`spec` is the first arm's, with this worker's device. `checkpoints` are those that this process has read."""
        self.spec = spec
        self.shared = shared
        self._checkpoints = dict(checkpoints)
        self._images: dict[InputGeometry, dict[Path, Pixels]] = {}

    def take_over_process(self) -> None:
        """Set up a process that was started for this worker alone."""
        tune_process()
        cv2.setNumThreads(self.spec.settings.threads)

    def perform(self, task: Task) -> None:
        """Perform a task quietly. The plugins are run again, so that no loss keeps anything of an earlier run."""
        with quietly(), memory_advice(self.spec.settings):
            self.shared.code.check_unchanged()
            if image := self.shared.changed_image():
                raise changed_input(image)
            load_plugins(self.spec.plugins, afresh=True)
            task(self)

    def open_run(self, spec: RunSpec, folder: Path, is_tuning: bool = False) -> Run:
        """Open the run of that spec in that folder, from where it stopped if it has begun."""
        spec = spec.with_settings(device=self.spec.settings.device, cache=self.spec.settings.cache)
        inputs = self._inputs_of(spec)
        if is_tuning:
            inputs = dataclasses.replace(inputs, dataset=tuning_dataset(inputs.dataset, spec))
        last = RunFolder(folder).last
        if last.exists():
            try:
                run = continue_run(spec, inputs, SavedRun.read(last))
            except IoULabError as error:
                raise IoULabError(f"{error} Or delete {folder}, and that run is trained again.") from None
        else:
            run = start_run(spec, inputs, lambda: make_run_folder(folder.parent, folder.name, exist_ok=True))
        self.shared.code.check_unchanged()  # again, as building the run has imported more
        return run

    def _inputs_of(self, spec: RunSpec) -> RunInputs:
        """Return the study's dataset and the run's weights, with the images that all workers share."""
        dataset = self.shared.dataset
        geometry = spec.settings.geometry
        packed = self.shared.packed_images.get(geometry)
        if packed and geometry not in self._images:
            self._images[geometry] = map_images(packed, all_records(dataset), geometry)
        return RunInputs(dataset, self._pretrained(spec), self._images.get(geometry, {}))

    def _pretrained(self, spec: RunSpec) -> Checkpoint | None:
        weights = spec.settings.weights
        if weights and weights not in self._checkpoints:
            checkpoint = load_checkpoint(Path(weights))
            if files_digest([Path(weights)]) != spec.digests.weights:
                raise changed_input(weights)
            self._checkpoints[weights] = checkpoint
        return self._checkpoints.get(weights)


def tuning_dataset(dataset: Dataset, spec: RunSpec) -> Dataset:
    """Split the training images in two, so that tuning never sees the images that score the study."""
    divide = hold_out_ungrouped if spec.settings.ungrouped_split else hold_out
    train, val = divide(dataset.splits["train"], salt=TUNING.encode())
    return dataclasses.replace(dataset, splits={"train": train, "val": val}, held_out=True)
