"""A training run's folder: its settings, its results and its TensorBoard events."""

import dataclasses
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
from ioulab.files import DRAFT_SUFFIX, write_atomically
from ioulab.hyp import Hyp
from ioulab.tables import csv_text
from ioulab.training.history import COLUMNS, Row
from ioulab.training.settings import RunSettings
from ioulab.training.setup import Setup
from ioulab.yaml_files import yaml_text

LIBRARIES = ("torch", "numpy", "hotcoco", "pillow")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self.events = path / f"events.out.tfevents.{int(time.time())}.ioulab"

    def open(self, history: Sequence[Row], setup: Setup) -> None:
        """Make the folder agree with the epochs that are done, whatever a killed or an earlier run left here."""
        self.best.parent.mkdir(exist_ok=True)
        for leftover in (*self.path.glob("events.out.tfevents.*.ioulab"), *self.path.rglob(f".*{DRAFT_SUFFIX}")):
            leftover.unlink()
        if not history:
            (self.path / "metrics.json").unlink(missing_ok=True)
        self._write_settings(setup.hyp, setup.run)
        self._write_dataset_notes(setup.dataset)
        self.write_results(history)
        self._append_events([Event(wall_time=time.time(), file_version="brain.Event:2"), *map(_event, history)])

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
        write_atomically(self.path / "results.csv", csv_text([COLUMNS, *rows]))

    def write_events(self, row: Row) -> None:
        self._append_events([_event(row)])

    def _append_events(self, events: Sequence[Event]) -> None:
        # Not SummaryWriter, whose thread would report a full disk as a traceback.
        with self.events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _event(row: Row) -> Event:
    values = [Summary.Value(tag=column, simple_value=value) for column, value in row.items() if column != "epoch"]
    return Event(wall_time=time.time(), step=int(row["epoch"]), summary=Summary(value=values))
