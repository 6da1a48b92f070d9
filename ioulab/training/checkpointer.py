"""Checkpointing: what a run saves and in which order, and reading its last.pt back."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.checkpoints.checkpoint import Checkpoint, read_checkpoint_dict, rebuild_checkpoint, save_checkpoint
from ioulab.checkpoints.metadata import stored_held_out
from ioulab.config.hyp import Hyp, build_hyp
from ioulab.datasets.held_out import held_out_marks
from ioulab.errors import IoULabError, SettingError
from ioulab.evaluation import report
from ioulab.models.network import Network
from ioulab.plugins import loss_plugins
from ioulab.system.files import write_json
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.history import EpochRow, History
from ioulab.training.inputs import TrainingData, dataset_digest
from ioulab.training.run_folder import RunFolder
from ioulab.training.spec import Digests, RunSettings, RunSpec
from ioulab.training.trainer import Trainer
from ioulab.training.validator import EpochValidation


class Checkpointer:
    """Writes a run's checkpoints and logs, so that the run can be resumed wherever it is stopped."""

    def __init__(
        self, folder: RunFolder, spec: RunSpec, data: TrainingData, trainer: Trainer, history: History, resumed: bool
    ) -> None:
        self.folder = folder
        self.spec = spec
        self.settings = spec.settings
        self.data = data
        self.trainer = trainer
        self.history = history
        self.can_resume = resumed
        self._has_folder = False
        self._digest = spec.digests.dataset
        self._held_out = held_out_marks(data.dataset)

    def begin(self) -> None:
        """Write the run's settings and its first last.pt, unless an earlier run's weights are in the way."""
        holds_earlier_run = not self.can_resume and (self.folder.last.exists() or self.folder.best.exists())
        if holds_earlier_run:  # under --exist-ok; it stays until this run has an epoch to put in its place
            return
        self._take_folder(self.history.rows)
        if not self.history.rows and not self.settings.nosave:
            self.save_last(finished=False)

    def save_epoch(self, is_last: bool) -> None:
        """Save the latest epoch. last.pt goes before the logs, so whatever it says is done can be rebuilt from it."""
        settings = self.settings
        epoch = len(self.history.rows) - 1
        if not self._has_folder:
            self._take_folder(self.history.rows[:-1])
        if settings.save_period > 0 and epoch % settings.save_period == 0:
            self._save(self.folder.last.with_name(f"epoch{epoch}.pt"))
        if is_last or not settings.nosave:
            if settings.nosave or self.history.best_epoch() == epoch:
                self._save(self.folder.best)
            self.save_last(finished=False)
        self.folder.write_results(self.history.columns, self.history.rows)
        self.folder.write_events(self.history.rows[-1])

    def save_last(self, finished: bool) -> None:
        """Save all that resuming needs. A finished run drops the optimizer's state."""
        self._save(
            self.folder.last,
            history=self.history.rows,
            fingerprint=self.spec.digests.labels,
            dataset_digest=self._dataset_digest(),
            loss_plugins=loss_plugins(self.spec.hyp.loss),
            trainer=None if finished else self.trainer.state_dict(),
        )
        self.can_resume = True

    def finish(self) -> None:
        """Mark the run as finished. results.csv is written once more, in case a program held it open before."""
        self.save_last(finished=True)
        self.folder.write_results(self.history.columns, self.history.rows)

    def save_report(self, best: EpochValidation, epoch: int) -> None:
        """Write the best epoch's metrics and the run's plots."""
        folder = self.folder.path
        loss = self.spec.hyp.loss.label
        write_json(folder / "metrics.json", best.metrics.to_dict() | {"loss": loss, "epoch": epoch})
        if not self.settings.noplots:
            from ioulab.training.plots import plot_results  # matplotlib is slow to import

            plot_results(folder / "results.png", self.history, f"Loss: {loss}")
            report.draw_all(folder, best.matching, best.metrics)

    def _dataset_digest(self) -> str | None:
        """Return the digest of the images. A large dataset's is made after the first epoch, not to delay the start."""
        if self._digest is None and self.history.rows:
            with contextlib.suppress(OSError):  # a disk that has dropped out must not cost the epoch
                self._digest = dataset_digest(self.data.dataset)
        return self._digest

    def _take_folder(self, done: list[EpochRow]) -> None:
        self.folder.open(self.spec, self.data.dataset, self.history.columns, done)
        self._has_folder = True
        if not done and not self.settings.noplots:
            from ioulab.training.plots import draw_inputs

            draw_inputs(self.folder.path, self.data, self.trainer.network.head.spec.anchors)

    def _save(self, path: Path, **resume_state: object) -> None:
        dataset = self.data.dataset
        checkpoint = Checkpoint(
            names=dataset.names,
            image_size=self.settings.imgsz,
            loss=self.spec.hyp.loss.label,
            data=dataset.source,
            tile=self.settings.tile,
            held_out=self._held_out,
            network=self.trainer.ema.network,
        )
        record = {
            "epoch": len(self.history.rows) - 1,
            "hyp": self.spec.hyp.to_dict(),
            "settings": self.settings.to_dict(),
        }
        save_checkpoint(path, checkpoint, record | resume_state)


@dataclass(frozen=True)
class SavedRun:
    """A run as its last.pt holds it."""

    folder: RunFolder
    hyp: Hyp
    settings: RunSettings
    digests: Digests
    held_out: tuple[str, ...] | None  # see `ModelMeta`
    network: Network  # with the EMA's weights, if the run keeps one
    history: list[EpochRow]
    trainer_state: dict[str, Any] | None  # None once the run is finished

    @classmethod
    def read(cls, last: Path, dist: DistContext = SINGLE_PROCESS) -> SavedRun:
        """Read a last.pt. Only the main rank opens the file."""
        content = dist.broadcast(lambda: read_checkpoint_dict(last))
        record = content.get("run", {})
        if "history" not in record or last.parent.name != "weights":
            raise IoULabError(
                f"{last} is not the weights/last.pt of an IoULab run. To start a run from it, use --weights."
            )
        return cls(
            folder=RunFolder(last.parent.parent),
            hyp=_saved_hyp(record, last),
            settings=RunSettings.from_dict(record["settings"]),
            digests=Digests(record["fingerprint"], record.get("dataset_digest")),
            held_out=stored_held_out(content),
            network=rebuild_checkpoint(content, last).network,
            history=record["history"],
            trainer_state=record["trainer"],
        )


def _saved_hyp(record: dict[str, Any], last: Path) -> Hyp:
    try:
        return build_hyp(record["hyp"])
    except SettingError:
        if not record["loss_plugins"]:
            raise
        files = " ".join(record["loss_plugins"])
        raise IoULabError(f"{last} trains with a loss from {files}. If you trust it, add --plugin {files}.") from None
