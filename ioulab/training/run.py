"""The epochs of a run: train, validate, save, and at the end report the best."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab.checkpoints.checkpoint import read_checkpoint_dict, rebuild_checkpoint
from ioulab.evaluation import report
from ioulab.evaluation.metrics import Metrics
from ioulab.models.network import Network
from ioulab.system.files import locked
from ioulab.training.checkpointer import Checkpointer, SavedRun
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.history import AP75, LEARNING_RATES, METRICS, SECONDS, EpochRow, History
from ioulab.training.inputs import TrainingData
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import RunSettings, RunSpec
from ioulab.training.trainer import Trainer
from ioulab.training.validator import EpochValidation, Validator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What `ioulab.train` returns."""

    folder: Path
    best: Path
    last: Path
    metrics: Metrics  # of `best`
    history: list[EpochRow]  # results.csv's rows
    sample_source: Path  # a folder of validation images

    def __repr__(self) -> str:
        return f"<TrainResult: mAP50-95 {self.metrics.coco['AP']:.3f}, {self.best}>"


class Run:
    """One training of one network. Of several ranks, only the main one has a checkpointer and writes files."""

    def __init__(
        self,
        spec: RunSpec,
        data: TrainingData,
        network: Network,
        folder: RunFolder,
        dist: DistContext = SINGLE_PROCESS,
        saved: SavedRun | None = None,
    ) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.data = data
        self.folder = folder
        self.dist = dist
        with torch_settings(self.settings):  # what is compiled under other settings would be compiled again
            self.trainer = Trainer(network, data.loader, spec.hyp, self.settings, dist)
        if saved and saved.trainer_state:
            self.trainer.load_state_dict(saved.trainer_state)
        self.validator = Validator(data.val_images, data.dataset.names, self.trainer.criterion, self.settings, dist)
        self.history = History(spec.hyp.loss.family.terms, saved.history if saved else [])
        self.checkpointer = None
        if dist.is_main:
            self.checkpointer = Checkpointer(folder, spec, data, self.trainer, self.history, saved is not None)
        self.was_finished = saved is not None and saved.trainer_state is None
        self.latest_validation: EpochValidation | None = None  # of the last epoch that this process trained

    @property
    def can_resume(self) -> bool:
        """Tell whether a last.pt of this run exists."""
        return self.checkpointer is not None and self.checkpointer.can_resume

    def train(self, on_epoch: Callable[[EpochRow], object] | None = None) -> TrainResult:
        """Train the epochs that are left, and report the best."""
        with self.session():
            for row in self.epochs():
                if on_epoch and self.dist.is_main:
                    on_epoch(dict(row))
            result = self._report_best()
        log.info("Results saved to %s", self.folder.path)
        return result

    @contextmanager
    def session(self) -> Iterator[None]:
        """Lock the run's folder. A run that leaves this block with no error is finished."""
        lock = locked(self.folder.path) if self.dist.is_main else nullcontext()
        with lock, torch_settings(self.settings):
            done = len(self.history.rows)
            progress = f", where {done} of {self.settings.epochs} epochs are done" if done else ""
            log.info("Saving to %s%s", self.folder.path, progress)
            if self.checkpointer:
                self.checkpointer.begin()
            yield
            if self.checkpointer:
                self.checkpointer.finish()

    def epochs(self) -> Iterator[EpochRow]:
        """Train the epochs that are left. Each is saved before its row is yielded."""
        if not self._is_over():
            log.info("\n%s", self.history.header())
        while not self._is_over():
            row = self._train_and_validate(len(self.history.rows))
            self.history.rows.append(row)
            if self.checkpointer:
                self.checkpointer.save_epoch(is_last=self._is_over())
            self.dist.barrier()  # saving may take longer than NCCL would wait
            log.info("%s", self.history.latest_line(self.settings.epochs))
            yield row

    def _is_over(self) -> bool:
        out_of_patience = 0 < self.settings.patience <= self.history.epochs_since_best()
        return self.was_finished or out_of_patience or len(self.history.rows) >= self.settings.epochs

    def _train_and_validate(self, epoch: int) -> EpochRow:
        start = time.perf_counter()
        row: EpochRow = {"epoch": epoch}
        row.update(zip(self.history.train_losses, self.trainer.train_epoch(epoch), strict=True))
        row.update(zip(LEARNING_RATES, self.trainer.optimizer.learning_rates(), strict=True))
        self.latest_validation = None
        if self.settings.validates(epoch):
            validation = self.validator.validate(self.trainer.ema.network)
            overall = validation.metrics.overall
            metrics = (overall.P, overall.R, overall.AP50, overall.AP, overall.AP75)
            row.update(zip((*METRICS, AP75), (value or 0.0 for value in metrics), strict=True))
            row.update(zip(self.history.val_losses, validation.loss_terms, strict=True))
            self.latest_validation = validation
        row[SECONDS] = time.perf_counter() - start
        return row

    def _report_best(self) -> TrainResult:
        folder = self.folder
        last_epoch = len(self.history.rows) - 1
        if len(self.history.rows) < self.settings.epochs:
            idle_epochs = self.history.epochs_since_best()
            log.info("Stopped early, after %d epochs with no better mAP (--patience).", idle_epochs)
        best_epoch = last_epoch if self.settings.nosave else self.history.best_epoch()
        log.info("\n%s, from epoch %d:", folder.best, best_epoch + 1)
        best = self.latest_validation if best_epoch == last_epoch else None
        if best is None:
            content = self.dist.broadcast(lambda: read_checkpoint_dict(folder.best))
            best = self.validator.validate(rebuild_checkpoint(content, folder.best).network)
        report.log_table(best.metrics)
        report.log_limits(best.matching.records, [best.metrics.detection_limit])
        if not self.settings.nosave and len(self.history.validated_epochs()) > 1:
            log.info("These images also chose the best epoch, so expect a slightly lower mAP on new ones.")
        if self.checkpointer:
            self.checkpointer.save_report(best, best_epoch)
        sample_source = self.data.val_images.records[0].path.parent
        return TrainResult(folder.path, folder.best, folder.last, best.metrics, self.history.rows, sample_source)


@contextmanager
def torch_settings(settings: RunSettings) -> Iterator[None]:
    """Apply a run's process-wide torch settings, and put the caller's back afterwards, its random state too."""
    threads = torch.get_num_threads()
    benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(settings.threads)
    torch.backends.cudnn.benchmark = not (settings.rect or settings.multi_scale)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = benchmark
