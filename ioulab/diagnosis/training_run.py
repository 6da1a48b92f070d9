"""What a checkpoint tells of the run that trained it, and the images on which that run trained."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.datasets.classes import as_single_class
from ioulab.datasets.fraction import with_fraction
from ioulab.datasets.held_out import with_stored_val
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, fingerprint
from ioulab.errors import IoULabError
from ioulab.inference.loading import LoadedModel
from ioulab.system.printing import unlogged
from ioulab.training.history import AP, EpochRow

if TYPE_CHECKING:
    from ioulab.models.spec import ModelSpec
    from ioulab.training.spec import RunSettings

NAMING_A_RUN = ("name", "cfg", "weights", "imgsz", "epochs", "seed")  # resuming changes none of these settings


class NoEvidenceError(IoULabError):
    """A measurement cannot be made. The message says why, and ends a sentence of the report."""


@dataclass(frozen=True)
class TrainingRun:
    """Holds a run's settings, and what only its last.pt has: the rest is empty without that file."""

    settings: RunSettings
    model: ModelSpec
    hyp: dict[str, Any]
    held_out: tuple[str, ...] | None
    history: list[EpochRow]
    fingerprint: str | None
    loss_plugins: tuple[str, ...]

    @classmethod
    def of(cls, model: LoadedModel) -> TrainingRun:
        """Read the model's run, or raise `NoEvidenceError`."""
        if isinstance(model.meta, ExportMeta):
            raise NoEvidenceError("an export does not tell how it was trained. Diagnose its checkpoint")
        from ioulab.checkpoints.checkpoint import Checkpoint
        from ioulab.training.spec import RunSettings

        assert isinstance(model.meta, Checkpoint)
        run = _stored_run(model.path)
        if "settings" not in run:
            raise NoEvidenceError("IoULab did not train this model")
        last = run if "history" in run else _last_of_same_run(model.path.with_name("last.pt"), run)
        return cls(
            settings=RunSettings.from_dict(run["settings"]),
            model=model.meta.network.spec,
            hyp=run["hyp"],
            held_out=model.meta.held_out,
            history=last.get("history", []),
            fingerprint=last.get("fingerprint"),
            loss_plugins=tuple(last.get("loss_plugins", ())),
        )

    def learning_curve(self) -> dict[int, float]:
        """Return the mAP50-95 after each epoch that was validated, counted from 1."""
        return {epoch: row[AP] for epoch, row in enumerate(self.history, 1) if AP in row}

    def data(self, scored: Path) -> TrainedOn:
        """Read the run's dataset. If that has gone, the scored dataset stands in, provided that it is the same."""
        source = Path(self.settings.data)
        has_moved = not source.exists()
        try:
            with unlogged():  # training has told of this dataset's repairs
                dataset = load_dataset(
                    scored if has_moved else source,
                    ("train", "val"),
                    skip_bad=True,
                    divide=lambda whole: with_stored_val(whole, self.held_out),
                    reports_leaks=False,
                )
        except IoULabError as error:
            raise NoEvidenceError(f"the train split cannot be read ({str(error).rstrip('.')})") from None
        if self.settings.single_cls:
            dataset = as_single_class(dataset)
        is_same = fingerprint(dataset) == self.fingerprint
        if has_moved and not is_same:
            raise NoEvidenceError(f"the run's dataset is not at {source}, and this one is not known to be the same")
        used = with_fraction(dataset, self.settings.fraction, self.settings.seed)
        return TrainedOn(used, len(dataset.splits["train"]), has_changed=not is_same if self.fingerprint else None)


@dataclass(frozen=True)
class TrainedOn:
    """Holds a run's dataset, whose train split has only the images that the run used."""

    dataset: Dataset
    available: int  # the images of the whole train split
    has_changed: bool | None  # since the run; None if that is not known


def _stored_run(checkpoint: Path) -> dict[str, Any]:
    from ioulab.checkpoints.checkpoint import FORMAT_KEY, read_checkpoint_dict

    content = read_checkpoint_dict(checkpoint)
    return dict(content["run"]) if FORMAT_KEY in content else {}


def _last_of_same_run(last_file: Path, run: dict[str, Any]) -> dict[str, Any]:
    """Return the run as its last.pt holds it, or nothing if that file is absent, damaged or another run's."""
    try:
        last = _stored_run(last_file)
    except IoULabError:
        return {}
    if last.get("hyp") != run["hyp"] or last["epoch"] < run["epoch"]:
        return {}
    return last if all(last["settings"].get(key) == run["settings"].get(key) for key in NAMING_A_RUN) else {}
