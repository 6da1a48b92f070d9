"""train.py: the epochs of a run, and what is saved after each."""

import dataclasses
import itertools
import logging
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab.checkpoint import load_model, save_checkpoint
from ioulab.evaluation import report
from ioulab.evaluation.metrics import Metrics
from ioulab.files import make_run_folder
from ioulab.hyp import Hyp
from ioulab.options import TrainOptions
from ioulab.training import plots
from ioulab.training.batches import Batches
from ioulab.training.run_folder import AP75, RATES, SCORES, SECONDS, TRAIN_LOSSES, VAL_LOSSES, Row, RunFolder
from ioulab.training.setup import Setup, set_up
from ioulab.training.trainer import Trainer
from ioulab.training.validator import Validator

log = logging.getLogger(__name__)
BATCH_PICTURES = 3
PRINTED = dict(
    zip(("box_loss", "obj_loss", "cls_loss", "P", "R", "mAP50", "mAP50-95"), TRAIN_LOSSES + SCORES, strict=True)
)


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    best: Path
    metrics: Metrics  # of `best`
    sample_source: Path  # a folder of validation images


def run_training(options: TrainOptions, hyp: Hyp) -> TrainResult:
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers are left alone
        setup = set_up(options, hyp)
        folder = RunFolder(make_run_folder(options.project, options.name, options.exist_ok))
        with folder.events:
            return Run(setup, folder).train()


class Run:
    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self.setup, self.settings, self.folder = setup, setup.run, folder
        self.batches = Batches(setup.train_images, setup.hyp.augment, setup.run)
        self.trainer = Trainer(setup.model.network, self.batches, setup.hyp, setup.run)
        self.validate = Validator(setup.val_images, setup.model.names, self.trainer.loss, setup.run)
        self.history: list[Row] = []
        self.best_fitness, self.best_epoch = -math.inf, -1

    def train(self) -> TrainResult:
        self._begin()
        log.info("\n%s", "".join(f"{title:>10}" for title in ("Epoch", *PRINTED, "Seconds")))
        for epoch in range(self.settings.epochs):
            self._record(self._run_epoch(epoch))
        return self._finish()

    def _begin(self) -> None:
        setup, folder = self.setup, self.folder.path
        log.info("Saving to %s", folder)
        self.folder.write_settings(setup.hyp, setup.run)
        if not self.settings.noplots:
            model = setup.model
            plots.plot_labels(folder / "labels.jpg", setup.train_images, model.names, model.network.head.layout.anchors)
            for number, batch in enumerate(itertools.islice(self.batches.of_epoch(0), BATCH_PICTURES)):
                plots.draw_batch(folder / f"train_batch{number}.jpg", batch, model.names)

    def _run_epoch(self, epoch: int) -> Row:
        start, row = time.perf_counter(), {"epoch": float(epoch)}
        row |= zip(TRAIN_LOSSES, self.trainer.train_epoch(epoch), strict=True)
        row |= zip(RATES, self.trainer.optimiser.rates(), strict=True)
        if not self.settings.noval or epoch == self.settings.epochs - 1:
            validated = self.validate(self.trainer.average.network)
            row |= zip(
                (*SCORES, AP75), (value or 0.0 for value in report.figures(validated.metrics.overall)), strict=True
            )
            row |= zip(VAL_LOSSES, validated.loss_terms, strict=True)
            if validated.metrics.fitness >= self.best_fitness:
                self.best_fitness, self.best_epoch = validated.metrics.fitness, epoch
        return row | {SECONDS: time.perf_counter() - start}

    def _record(self, row: Row) -> None:
        epoch = len(self.history)
        self.history.append(row)
        model = dataclasses.replace(self.setup.model, network=self.trainer.average.network)
        paths = [self.folder.best, self.folder.last] if self.best_epoch == epoch else [self.folder.last]
        save_checkpoint(paths, model, {"epoch": epoch, "hyp": self.setup.hyp.plain()})
        self.folder.write_results(self.history)
        self.folder.write_events(row)
        cells = [
            f"{row[column]:.4g}" if column in TRAIN_LOSSES else f"{row[column]:.3f}" if column in row else "-"
            for column in PRINTED.values()
        ]
        log.info(
            "%s",
            "".join(f"{cell:>10}" for cell in (f"{epoch + 1}/{self.settings.epochs}", *cells, f"{row[SECONDS]:.1f}")),
        )

    def _finish(self) -> TrainResult:
        folder, model = self.folder, self.setup.model
        log.info("\n%s, from epoch %d:", folder.best, self.best_epoch + 1)
        best = self.validate(load_model(folder.best).network)
        report.log_table(best.matching, best.metrics)
        report.write_json(
            folder.path / "metrics.json", best.metrics.plain() | {"loss": model.loss, "epoch": self.best_epoch}
        )
        if not self.settings.noplots:
            plots.plot_results(folder.path / "results.png", self.history, f"Loss: {model.loss}")
            report.draw_all(folder.path, best.matching, best.metrics)
        log.info("Results saved to %s", folder.path)
        return TrainResult(folder.path, folder.best, best.metrics, self.setup.val_images.records[0].path.parent)
