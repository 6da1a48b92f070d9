"""train.py: the epochs of a run."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ioulab.checkpoint import model_of, read_checkpoint
from ioulab.evaluation import report
from ioulab.evaluation.metrics import Metrics
from ioulab.files import locked
from ioulab.options.training import TrainOptions
from ioulab.plugins import load_plugins
from ioulab.run_folders import make_run_folder
from ioulab.training.history import AP, AP75, RATES, SCORES, SECONDS, TRAIN_LOSSES, VAL_LOSSES, History, Row
from ioulab.training.keeper import Keeper
from ioulab.training.ranks import ALONE, Ranks
from ioulab.training.resume import last_checkpoint, resume
from ioulab.training.run_folder import OUTPUTS, RunFolder
from ioulab.training.settings import RunSettings
from ioulab.training.setup import Loaded, Setup, set_up
from ioulab.training.trainer import Trainer
from ioulab.training.validator import Validated, Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    best: Path
    last: Path
    metrics: Metrics  # of `best`
    history: list[Row]  # results.csv's rows
    sample_source: Path  # a folder of validation images

    def __repr__(self) -> str:
        return f"<TrainResult: mAP50-95 {self.metrics.coco['AP']:.3f}, {self.best}>"


def open_run(options: TrainOptions, loaded: Loaded | None = None, ranks: Ranks = ALONE) -> "Run":
    """A new run in a new folder, or a resumed one in its own."""
    load_plugins(options.plugin)
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are left alone
        last = ranks.from_first(lambda: last_checkpoint(options)) if options.resume else None
        setup, record = resume(options, last, loaded, ranks) if last else (set_up(options, loaded, ranks), None)
    setup.train_images.fill(range(len(setup.train_images)))
    setup.val_images.fill(ranks.share(len(setup.val_images)))
    if last:
        return Run(setup, RunFolder(last.parent.parent), record)
    folder = ranks.from_first(lambda: make_run_folder(options.project, options.name, options.exist_ok, OUTPUTS))
    return Run(setup, RunFolder(folder), None)


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, record: dict[str, Any] | None) -> None:
        self.setup, self.settings, self.folder, ranks = setup, setup.run, folder, setup.ranks
        with torch_settings(setup.run):  # what is compiled under other settings would be compiled again
            self.trainer = Trainer(setup.model.network, setup.batches, setup.hyp, setup.run, ranks)
        self.validate = Validator(setup.val_images, setup.model.names, self.trainer.loss, setup.run, ranks)
        self.history = History(record["history"] if record else [])
        self.keeper = Keeper(folder, setup, self.trainer, self.history, record is not None) if ranks.is_first else None
        self.was_finished = record is not None and record["trainer"] is None
        self.validated: Validated | None = None  # of the latest epoch
        if record and record["trainer"]:
            self.trainer.restore(record["trainer"])

    @property
    def can_resume(self) -> bool:
        return self.keeper is not None and self.keeper.can_resume

    def train(self, on_epoch: Callable[[Row], object] | None = None) -> TrainResult:
        with self.session():
            for row in self.epochs():
                if on_epoch and self.keeper:
                    on_epoch(dict(row))
            result = self._report_best()
        log.info("Results saved to %s", self.folder.path)
        return result

    @contextmanager
    def session(self) -> Iterator[None]:
        """Holds the folder. A run that leaves it with no error is finished, and drops the optimiser's state."""
        with locked(self.folder.path) if self.keeper else nullcontext(), torch_settings(self.settings):
            done, epochs = len(self.history.rows), self.settings.epochs
            log.info("Saving to %s%s", self.folder.path, f", where {done} of {epochs} epochs are done" if done else "")
            if self.keeper:
                self.keeper.begin()
            yield
            if self.keeper:
                self.keeper.save_last(finished=True)

    def epochs(self) -> Iterator[Row]:
        """Trains those that are left. Each is saved before it is given."""
        if not self._is_over():
            log.info("\n%s", self.history.header())
        while not self._is_over():
            self.history.rows.append(row := self._run_epoch(len(self.history.rows)))
            if self.keeper:
                self.keeper.save_epoch(is_last=self._is_over())
            log.info("%s", self.history.line(self.settings.epochs))
            yield row

    def _is_over(self) -> bool:
        out_of_patience = 0 < self.settings.patience <= self.history.epochs_since_best()
        return self.was_finished or out_of_patience or len(self.history.rows) >= self.settings.epochs

    def _run_epoch(self, epoch: int) -> Row:
        start, row = time.perf_counter(), dict[str, float](epoch=epoch)
        row.update(zip(TRAIN_LOSSES, self.trainer.train_epoch(epoch), strict=True))
        row.update(zip(RATES, self.trainer.optimiser.rates(), strict=True))
        self.validated = self.validate(self.trainer.average.network) if self.settings.validates(epoch) else None
        if validated := self.validated:
            scores = [value or 0.0 for value in report.figures(validated.metrics.overall)]
            row.update(zip((*SCORES, AP75), scores, strict=True))
            row.update(zip(VAL_LOSSES, validated.loss_terms, strict=True))
        return row | {SECONDS: time.perf_counter() - start}

    def _report_best(self) -> TrainResult:
        folder, rows = self.folder, self.history.rows
        if len(rows) < self.settings.epochs:
            idle = self.history.epochs_since_best()
            log.info("Stopped early, after %d epochs with no better score (--patience).", idle)
        epoch = len(rows) - 1 if self.settings.nosave else self.history.best_epoch()
        log.info("\n%s, from epoch %d:", folder.best, epoch + 1)
        best = self.validated if epoch == len(rows) - 1 else None
        if best is None:
            content = self.setup.ranks.from_first(lambda: read_checkpoint(folder.best))
            best = self.validate(model_of(content, folder.best).network)
        report.log_table(best.matching, best.metrics)
        if not self.settings.nosave and sum(AP in row for row in rows) > 1:
            log.info("These images also chose the best epoch, so expect a slightly lower mAP on new ones.")
        if self.keeper:
            self.keeper.save_report(best, epoch)
        sample_source = self.setup.val_images.records[0].path.parent
        return TrainResult(folder.path, folder.best, folder.last, best.metrics, rows, sample_source)


@contextmanager
def torch_settings(run: RunSettings) -> Iterator[None]:
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(run.threads)
    torch.backends.cudnn.benchmark = not (run.rect or run.multi_scale)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
