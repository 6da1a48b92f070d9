"""A training run's folder: its settings, its results and its TensorBoard events."""

import dataclasses
import logging
import platform
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import cv2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ioulab import __version__
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.evaluation.report import PICTURES
from ioulab.files import is_draft_file, write_atomically, write_unless_held_open
from ioulab.hyp import Hyp
from ioulab.inference.own_exports import remove_own_exports
from ioulab.run_folders import is_numbered_folder
from ioulab.tables import csv_text
from ioulab.training.history import COLUMNS, Row
from ioulab.training.settings import RunSettings
from ioulab.training.setup import Setup
from ioulab.yaml_files import read_yaml, yaml_text

log = logging.getLogger(__name__)
LIBRARIES = ("torch", "numpy", "hotcoco", "pillow")
OUTPUTS = (
    *("weights/best.pt", "weights/last.pt", "weights/epoch[0-9].pt", "weights/epoch[0-9]*[0-9].pt"),
    *("hyp.yaml", "opt.yaml", "val_images.txt", "skipped.txt", "results.csv", "metrics.json"),
    *("results.png", "labels.jpg", "train_batch[0-2].jpg", *PICTURES),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self.events = path / f"events.out.tfevents.{int(time.time())}.ioulab"

    def open(self, history: Sequence[Row], setup: Setup) -> None:
        """Make the folder agree with the epochs that are done, whatever a killed or an earlier run left here."""
        self.best.parent.mkdir(exist_ok=True)
        drafts = [path for folder in (self.path, self.best.parent) for path in folder.iterdir() if is_draft_file(path)]
        for leftover in (*self.path.glob("events.out.tfevents.*.ioulab"), *drafts):
            leftover.unlink()
        if not history:
            self._remove_earlier_run(keep_last=not setup.run.nosave)  # which this run replaces at once
        self._write_settings(setup.hyp, setup.run)
        self._write_dataset_notes(setup.dataset)
        self.write_results(history)
        self._append_events([Event(wall_time=time.time(), file_version="brain.Event:2"), *map(_event, history)])

    def _remove_earlier_run(self, keep_last: bool) -> None:
        """Remove what another run left here under --exist-ok, so that the folder describes one run."""
        earlier = [path for pattern in OUTPUTS for path in self.path.glob(pattern)]
        for path in earlier:
            if path.suffix == ".pt":
                remove_own_exports(path)
            if path != self.last or not keep_last:
                path.unlink()

    def last_written(self) -> int:
        """Return the time at which the run last saved anything."""
        files = (self.last, self.path / "results.csv", self.path / "opt.yaml")
        return max(file.stat().st_mtime_ns for file in files if file.exists())

    def was_named(self, name: str) -> bool:
        """Tell whether this is the folder of that name, or one that got a number because the name was taken."""
        if self.path.name == name:
            return True
        if not is_numbered_folder(self.path, name):
            return False
        settings = self.path / "opt.yaml"
        saved_name = read_yaml(settings).values.get("name") if settings.exists() else None
        if saved_name:
            return Path(saved_name).name == name
        # A run that did not record its name: seed12 may be the second seed1, or a name of its own.
        return not name[-1].isdecimal() and self.path.with_name(name).exists()

    def _write_dataset_notes(self, dataset: Dataset) -> None:
        if dataset.held_out:
            write_atomically(self.path / "val_images.txt", "".join(f"{one.path}\n" for one in dataset.splits["val"]))
        if dataset.skipped:
            write_atomically(self.path / "skipped.txt", "".join(f"{fault}\n" for fault in dataset.skipped))

    def _write_settings(self, hyp: Hyp, run: RunSettings) -> None:
        versions = {"ioulab": __version__, "python": platform.python_version(), "opencv": cv2.__version__}
        versions |= {name: metadata.version(name) for name in LIBRARIES} | {"platform": platform.platform()}
        write_atomically(self.path / "hyp.yaml", yaml_text(hyp.plain()))
        write_atomically(self.path / "opt.yaml", yaml_text(dataclasses.asdict(run) | {"versions": versions}))

    def write_results(self, history: Sequence[Row]) -> None:
        """An epoch that was not validated has empty cells."""
        rows = [[f"{row[column]:.7g}" if column in row else "" for column in COLUMNS] for row in history]
        write_unless_held_open(self.path / "results.csv", csv_text([COLUMNS, *rows]))

    def write_events(self, row: Row) -> None:
        self._append_events([_event(row)])

    def _append_events(self, events: Sequence[Event]) -> None:
        # Not SummaryWriter, whose thread would report a full disk as a traceback.
        with self.events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def latest_run(project: Path, name: str | None) -> RunFolder:
    """Return the run that trained most recently, among all or among those that were given that --name."""
    parent = (project / name).parent if name else project
    runs = [RunFolder(settings.parent) for settings in parent.glob("*/opt.yaml")]
    runs += [RunFolder(last.parent.parent) for last in parent.glob("*/weights/last.pt")]
    if name:
        runs = [run for run in runs if run.was_named(Path(name).name)]
    if not runs:
        named = f" named {name}" if name else ""
        raise IoULabError(f"{project} has no run{named} to resume. Name its folder, or leave --resume out.")
    latest = max(runs, key=RunFolder.last_written)
    if not latest.last.exists():
        raise IoULabError(
            f"the latest run, {latest.path}, has no weights/last.pt, which --nosave writes only at the end. "
            "Start it again, or name another run after --resume."
        )
    log.info("Using the latest run's %s", latest.last)
    return latest


def _event(row: Row) -> Event:
    values = [Summary.Value(tag=column, simple_value=value) for column, value in row.items() if column != "epoch"]
    return Event(wall_time=time.time(), step=int(row["epoch"]), summary=Summary(value=values))
