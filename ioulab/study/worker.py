"""One run of a study, in whichever process or on whichever machine gets it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record, fingerprint
from ioulab.datasets.splits import hold_out
from ioulab.datasets.store import map_images
from ioulab.errors import IoULabError
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.predictions import align_classes, match_split
from ioulab.options.training import TrainOptions
from ioulab.study.conditions import Conditions
from ioulab.study.score import Score
from ioulab.training.job import Run, open_run
from ioulab.training.run_folder import RunFolder
from ioulab.training.setup import Loaded, training_dataset
from ioulab.training.trainer import DivergedError

TUNING = "tuning"  # in place of a split's name: images held out of the training split


class Bench:
    """A process's data for all the runs that it is given. It reads the dataset when the first one comes."""

    def __init__(self, conditions: Conditions, packed: Path | None, dataset: Dataset | None = None) -> None:
        self.conditions, self.packed, self._dataset = conditions, packed, dataset
        self.device = conditions.options.device
        self._loaded: Loaded | None = None

    def loaded(self) -> Loaded:
        if self._loaded is None:
            options = self.conditions.options
            dataset = self._dataset or training_dataset(options.data, options.skip_bad, options.single_cls)
            if fingerprint(dataset) != self.conditions.fingerprint:
                raise IoULabError(f"{options.data} changed while the runs went on. Restore it, or start again.")
            decoded = map_images(self.packed, all_records(dataset), self.conditions.framing) if self.packed else {}
            self._loaded = Loaded(dataset, decoded)
        return self._loaded

    def open_run(self, folder: Path, hyp: dict[str, Any], seed: int, tuning: bool = False) -> Run:
        """From where it stopped, if it has begun."""
        options, loaded = dataclasses.replace(self.conditions.options, device=self.device), self.loaded()
        if tuning:
            loaded = loaded._replace(dataset=tuning_dataset(loaded.dataset))
        if RunFolder(folder).last.exists():
            keys = ("data", "device", "precision", "compile", "threads", "workers", "cache", "val_period")
            kept = {key: getattr(options, key) for key in keys}
            try:
                return open_run(TrainOptions(resume=str(folder), **kept), loaded)
            except IoULabError as error:
                raise IoULabError(f"{error} Or delete {folder}, and that run is trained again.") from None
        return open_run(
            dataclasses.replace(options, hyp=hyp, seed=seed, project=folder.parent, name=folder.name), loaded
        )


def all_records(dataset: Dataset) -> list[Record]:
    return [*dataset.splits["train"], *dataset.splits["val"]]


def tuning_dataset(dataset: Dataset) -> Dataset:
    train, val = hold_out(dataset.splits["train"], salt=TUNING.encode())
    return dataclasses.replace(dataset, splits={"train": train, "val": val}, held_out=True)


def test_dataset(options: TrainOptions, names: tuple[str, ...]) -> tuple[Dataset, dict[int, int]]:
    assert options.data is not None
    dataset, (classes,) = align_classes(
        load_dataset(options.data, ("test",), options.skip_bad), [names], options.single_cls
    )
    return dataset, classes


@dataclass(frozen=True)
class RunTask:
    """Trains what is left of a run and scores its last epoch. Given again, it does no harm."""

    label: str
    folder: Path
    hyp: dict[str, Any]
    seed: int
    split: str
    score_file: Path

    def __call__(self, bench: Bench) -> None:
        run = bench.open_run(self.folder, self.hyp, self.seed, tuning=self.split == TUNING)
        try:
            with run.session():
                for _ in run.epochs():
                    pass
                score = self._score(run, bench)
        except DivergedError:
            score = Score(run.history.rows)
        score.write(self.score_file)

    def _score(self, run: Run, bench: Bench) -> Score:
        network = run.trainer.average.network
        if self.split != "test":
            validated = run.validated or run.validate(network)
            return Score.of(run.history.rows, validated.matching, validated.metrics)
        dataset, classes = test_dataset(bench.conditions.options, run.setup.model.names)
        predictor = run.validate.predictor(network, tuple(classes))
        matching = match_split(predictor, dataset, "test", classes, None, run.settings.workers)
        return Score.of(run.history.rows, matching, measure(matching, dataset.names))
