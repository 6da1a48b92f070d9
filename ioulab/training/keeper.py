"""What a run saves, and in which order. Of several ranks only the first has a keeper."""

import dataclasses
from functools import cached_property
from pathlib import Path

from ioulab.checkpoint import save_checkpoint
from ioulab.datasets.records import fingerprint, images_digest
from ioulab.evaluation import report
from ioulab.files import write_json
from ioulab.training.history import History, Row
from ioulab.training.run_folder import RunFolder
from ioulab.training.setup import Setup
from ioulab.training.trainer import Trainer
from ioulab.training.validator import Validated


class Keeper:
    def __init__(self, folder: RunFolder, setup: Setup, trainer: Trainer, history: History, resumed: bool) -> None:
        self.folder, self.setup, self.settings, self.trainer, self.history = folder, setup, setup.run, trainer, history
        self.fingerprint = fingerprint(setup.dataset)
        self.has_folder, self.can_resume = False, resumed

    @cached_property
    def images_digest(self) -> str:
        return images_digest(self.setup.dataset)

    def begin(self) -> None:
        # Under --exist-ok another run's files stay as they are until this one has an epoch to put in their place.
        if self.can_resume or not (self.folder.last.exists() or self.folder.best.exists()):
            self._take_folder(self.history.rows)
            if not self.history.rows and not self.settings.nosave:
                self.save_last(finished=False)

    def _take_folder(self, done: list[Row]) -> None:
        self.folder.open(done, self.setup)
        self.has_folder = True
        if not done and not self.settings.noplots:
            from ioulab.training.plots import draw_inputs  # matplotlib is slow to import

            draw_inputs(self.folder.path, self.setup)

    def save_epoch(self, is_last: bool) -> None:
        """last.pt goes after the other weights and before the logs: whatever it says is done can be rebuilt from it."""
        settings, rows = self.settings, self.history.rows
        epoch = len(rows) - 1
        if not self.has_folder:
            self._take_folder(rows[:-1])
        if settings.save_period > 0 and epoch % settings.save_period == 0:
            self._save(self.folder.last.with_name(f"epoch{epoch}.pt"))
        if not settings.nosave or is_last:
            if settings.nosave or self.history.best_epoch() == epoch:
                self._save(self.folder.best)
            self.save_last(finished=False)
        self.folder.write_results(rows)
        self.folder.write_events(rows[-1])

    def save_last(self, finished: bool) -> None:
        self._save(
            self.folder.last,
            history=self.history.rows,
            fingerprint=self.fingerprint,
            # Reading every image before the first epoch would delay the start of a large run.
            images_digest=self.images_digest if self.history.rows else None,
            loss_plugins=[kind.plugin for kind, _ in self.trainer.loss.box_loss.mix if kind.plugin],
            trainer=None if finished else self.trainer.state(),
        )
        self.can_resume = True

    def _save(self, path: Path, **more: object) -> None:
        model = dataclasses.replace(self.setup.model, network=self.trainer.average.network)
        record = {
            "epoch": len(self.history.rows) - 1,
            "hyp": self.setup.hyp.plain(),
            "settings": dataclasses.asdict(self.settings),
        }
        save_checkpoint(path, model, record | more)

    def save_report(self, best: Validated, epoch: int) -> None:
        folder, loss = self.folder.path, self.setup.model.loss
        write_json(folder / "metrics.json", best.metrics.plain() | {"loss": loss, "epoch": epoch})
        if not self.settings.noplots:
            from ioulab.training.plots import plot_results

            plot_results(folder / "results.png", self.history.rows, f"Loss: {loss}")
            report.draw_all(folder, best.matching, best.metrics)
