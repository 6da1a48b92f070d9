"""One run of a study, in whichever process or on whichever machine gets it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2

from ioulab.datasets.image_cache import map_images
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record, fingerprint
from ioulab.datasets.splits import hold_out
from ioulab.errors import IoULabError, memory_advice
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.plugins import load_plugins
from ioulab.study.score import Score
from ioulab.system.concurrency import quietly
from ioulab.system.files import files_digest
from ioulab.system.process import tune_process
from ioulab.system.run_folders import make_run_folder
from ioulab.training.checkpointer import SavedRun
from ioulab.training.inputs import RunInputs, read_inputs
from ioulab.training.job import continue_run, start_run
from ioulab.training.run import Run
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSettings, RunSpec
from ioulab.training.trainer import DivergedError

TUNING = "tuning"  # in place of a split's name: images held out of the training split
Task = Callable[["Worker"], None]


class Worker:
    """Performs one task after another on one device. It reads the study's inputs when the first task comes."""

    def __init__(self, spec: RunSpec, packed_images: Path | None, inputs: RunInputs | None = None) -> None:
        """`spec` is the study's, with this worker's device. `inputs` are given if this process has read them."""
        self.spec = spec
        self.packed_images = packed_images
        self._given_inputs = inputs
        self._inputs: RunInputs | None = None

    def take_over_process(self) -> None:
        """Set up a process that was started for this worker alone."""
        tune_process()
        cv2.setNumThreads(self.spec.settings.threads)

    def perform(self, task: Task) -> None:
        """Perform a task quietly. The plugins are run again, so that no loss keeps anything of an earlier run."""
        with quietly(), memory_advice(self.spec.settings):
            load_plugins(self.spec.plugins, afresh=True)
            task(self)

    def open_run(self, spec: RunSpec, folder: Path, is_tuning: bool = False) -> Run:
        """Open the run of that spec in that folder, from where it stopped if it has begun."""
        spec = spec.with_settings(device=self.spec.settings.device, cache=self.spec.settings.cache)
        inputs = self.inputs()
        if is_tuning:
            inputs = dataclasses.replace(inputs, dataset=tuning_dataset(inputs.dataset))
        last = RunFolder(folder).last
        if not last.exists():
            return start_run(spec, inputs, lambda: make_run_folder(folder.parent, folder.name, exist_ok=True))
        try:
            return continue_run(spec, inputs, SavedRun.read(last))
        except IoULabError as error:
            raise IoULabError(f"{error} Or delete {folder}, and that run is trained again.") from None

    def inputs(self) -> RunInputs:
        """Return the study's dataset and weights, with the images that all workers share."""
        if self._inputs is None:
            inputs = self._given_inputs or self._read_inputs()
            if self.packed_images:
                decoded = map_images(self.packed_images, all_records(inputs.dataset), self.spec.settings.geometry)
                inputs = dataclasses.replace(inputs, decoded=decoded)
            self._inputs = inputs
        return self._inputs

    def _read_inputs(self) -> RunInputs:
        settings = self.spec.settings
        weights = Path(settings.weights) if settings.weights else None
        inputs = read_inputs(Path(settings.data), weights, settings.skip_bad, settings.single_cls)
        advice = "changed while the runs went on. Restore it, or start again."
        if fingerprint(inputs.dataset) != self.spec.digests.labels:
            raise IoULabError(f"{settings.data} {advice}")
        if weights and files_digest([weights]) != self.spec.digests.weights:
            raise IoULabError(f"{weights} {advice}")
        return inputs


@dataclass(frozen=True)
class RunTask:
    """Trains what is left of a run, and scores its last epoch. Performing it again does no harm."""

    label: str
    spec: RunSpec
    folder: Path
    split: str
    score_file: Path

    def __call__(self, worker: Worker) -> None:
        run = worker.open_run(self.spec, self.folder, is_tuning=self.split == TUNING)
        try:
            with run.session():
                for _ in run.epochs():
                    pass
                score = _score_on_test(run) if self.split == "test" else _score_on_val(run)
        except DivergedError:
            score = Score(run.history.rows)
        score.write(self.score_file)


def _score_on_val(run: Run) -> Score:
    validation = run.latest_validation or run.validator.validate(run.trainer.ema.network)
    return Score.of(run.history.rows, validation.matching, validation.metrics)


def _score_on_test(run: Run) -> Score:
    dataset, classes = read_test_split(run.settings, run.data.dataset.names)
    predictor = run.validator.predictor(run.trainer.ema.network, tuple(classes))
    matching = match_split(predictor, dataset, "test", classes, None, run.settings.workers)
    return Score.of(run.history.rows, matching, measure(matching, dataset.names))


def all_records(dataset: Dataset) -> list[Record]:
    """Return the train and val images, in the order in which a study packs them."""
    return [*dataset.splits["train"], *dataset.splits["val"]]


def tuning_dataset(dataset: Dataset) -> Dataset:
    """Split the training images in two, so that tuning never sees the images that score the study."""
    train, val = hold_out(dataset.splits["train"], salt=TUNING.encode())
    return dataclasses.replace(dataset, splits={"train": train, "val": val}, held_out=True)


def read_test_split(settings: RunSettings, names: tuple[str, ...]) -> tuple[Dataset, dict[int, int]]:
    """Return the dataset with its test split, and the dataset's number for each of the model's classes."""
    dataset = load_dataset(Path(settings.data), ("test",), settings.skip_bad)
    dataset, (classes,) = align_classes(dataset, [names], settings.single_cls)
    return dataset, classes
