"""train.py: the epochs of a run, and what is saved after each."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ioulab.checkpoint import load_model, save_checkpoint
from ioulab.datasets.records import fingerprint
from ioulab.evaluation import report
from ioulab.evaluation.metrics import Metrics
from ioulab.files import locked, make_run_folder, write_json
from ioulab.options import TrainOptions
from ioulab.plugins import load_plugins
from ioulab.training.history import AP75, RATES, SCORES, SECONDS, TRAIN_LOSSES, VAL_LOSSES, History, Row
from ioulab.training.resume import last_checkpoint, resume
from ioulab.training.run_folder import RunFolder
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


def open_run(options: TrainOptions, loaded: Loaded | None = None) -> "Run":
    """A new run in a new folder, or a resumed one in its own."""
    load_plugins(options.plugin)
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are left alone
        last = last_checkpoint(options) if options.resume else None
        setup, record = resume(options, last, loaded) if last else (set_up(options, loaded), None)
    setup.train_images.fill()
    setup.val_images.fill()
    folder = last.parent.parent if last else make_run_folder(options.project, options.name, options.exist_ok)
    return Run(setup, RunFolder(folder), record)


class Run:
    def __init__(self, setup: Setup, folder: RunFolder, record: dict[str, Any] | None) -> None:
        self.setup, self.settings, self.folder = setup, setup.run, folder
        self.trainer = Trainer(setup.model.network, setup.batches, setup.hyp, setup.run)
        self.validate = Validator(setup.val_images, setup.model.names, self.trainer.loss, setup.run)
        self.history = History(record["history"] if record else [])
        self.fingerprint = fingerprint(setup.dataset)
        self.finished = record is not None and record["trainer"] is None
        self.has_folder, self.can_resume = False, record is not None
        self.validated: Validated | None = None  # of the latest epoch
        if record and record["trainer"]:
            self.trainer.restore(record["trainer"])

    def train(self, on_epoch: Callable[[Row], object] | None = None) -> TrainResult:
        with self.session():
            for row in self.epochs():
                if on_epoch:
                    on_epoch(dict(row))
            result = self._report_best()
        log.info("Results saved to %s", self.folder.path)
        return result

    @contextmanager
    def session(self) -> Iterator[None]:
        """Holds the folder. A run that leaves it with no error is finished, and drops the optimiser's state."""
        with locked(self.folder.path), torch_settings(self.settings):
            self._begin()
            yield
            self.finished = True
            self._save_last()

    def epochs(self) -> Iterator[Row]:
        """Trains those that are left. Each is saved before it is given."""
        while not self._is_over():
            row = self._run_epoch(len(self.history.rows))
            self._record(row)
            yield row

    def _begin(self) -> None:
        setup, folder, done = self.setup, self.folder, len(self.history.rows)
        log.info("Saving to %s%s", folder.path, f", where {done} of {setup.run.epochs} epochs are done" if done else "")
        # Under --exist-ok another run's files stay as they are until this one has an epoch to put in their place.
        if self.can_resume or not folder.last.exists():
            self._take_folder()
            if not done and not setup.run.nosave:
                self._save_last()
        if not self._is_over():
            log.info("\n%s", self.history.header())

    def _take_folder(self) -> None:
        self.folder.open(self.history.rows, self.setup)
        self.has_folder = True
        if not self.history.rows and not self.settings.noplots:
            from ioulab.training.plots import draw_inputs  # matplotlib is slow to import

            draw_inputs(self.folder.path, self.setup)

    def _is_over(self) -> bool:
        out_of_patience = 0 < self.settings.patience <= self.history.epochs_since_best()
        return self.finished or out_of_patience or len(self.history.rows) >= self.settings.epochs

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

    def _record(self, row: Row) -> None:
        """last.pt goes after the other weights and before the logs: whatever it says is done can be rebuilt from it."""
        settings, epoch = self.settings, len(self.history.rows)
        if not self.has_folder:
            self._take_folder()
        self.history.rows.append(row)
        if settings.save_period > 0 and epoch % settings.save_period == 0:
            self._save(self.folder.last.with_name(f"epoch{epoch}.pt"))
        if not settings.nosave or self._is_over():
            if settings.nosave or self.history.best_epoch() == epoch:
                self._save(self.folder.best)
            self._save_last()
        self.folder.write_results(self.history.rows)
        self.folder.write_events(row)
        log.info("%s", self.history.line(settings.epochs))

    def _save(self, path: Path, **more: object) -> None:
        model = dataclasses.replace(self.setup.model, network=self.trainer.average.network)
        record = {
            "epoch": len(self.history.rows) - 1,
            "hyp": self.setup.hyp.plain(),
            "settings": dataclasses.asdict(self.settings),
        }
        save_checkpoint(path, model, record | more)

    def _save_last(self) -> None:
        plugins = [kind.plugin for kind, _ in self.trainer.loss.box_loss.mix if kind.plugin]
        state = None if self.finished else self.trainer.state()
        self._save(
            self.folder.last,
            history=self.history.rows,
            fingerprint=self.fingerprint,
            loss_plugins=plugins,
            trainer=state,
        )
        self.can_resume = True

    def _report_best(self) -> TrainResult:
        folder, model, rows = self.folder, self.setup.model, self.history.rows
        if len(rows) < self.settings.epochs:
            log.info(
                "Stopped early, after %d epochs with no better score (--patience).", self.history.epochs_since_best()
            )
        epoch = len(rows) - 1 if self.settings.nosave else self.history.best_epoch()
        log.info("\n%s, from epoch %d:", folder.best, epoch + 1)
        best = self.validate(load_model(folder.best).network)
        report.log_table(best.matching, best.metrics)
        write_json(folder.path / "metrics.json", best.metrics.plain() | {"loss": model.loss, "epoch": epoch})
        if not self.settings.noplots:
            from ioulab.training.plots import plot_results

            plot_results(folder.path / "results.png", rows, f"Loss: {model.loss}")
            report.draw_all(folder.path, best.matching, best.metrics)
        return TrainResult(
            folder.path, folder.best, folder.last, best.metrics, rows, self.setup.val_images.records[0].path.parent
        )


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
