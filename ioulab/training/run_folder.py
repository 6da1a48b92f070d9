"""A training run's folder: its settings, its results and its TensorBoard events."""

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
from ioulab.datasets.held_out import VAL_IMAGES
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.evaluation.report import PLOT_FILES
from ioulab.inference.backends.own_exports import remove_own_exports
from ioulab.system.files import is_draft_file, write_atomically, write_unless_held_open
from ioulab.system.run_folders import is_numbered_folder
from ioulab.system.tables import csv_text
from ioulab.system.yaml_files import read_yaml, yaml_text
from ioulab.training.history import EpochRow
from ioulab.training.spec import RunSettings, RunSpec

log = logging.getLogger(__name__)
LIBRARIES = ("torch", "numpy", "hotcoco", "pillow")
REWRITTEN = ("hyp.yaml", "opt.yaml", "results.csv")  # by every run, as soon as it takes the folder
EPOCH_WEIGHTS = tuple(f"weights/epoch{'[0-9]' * digits}.pt" for digits in range(1, 7))
OUTPUTS = (
    *REWRITTEN,
    *EPOCH_WEIGHTS,
    *PLOT_FILES,
    "weights/best.pt",
    "weights/last.pt",
    "metrics.json",
    VAL_IMAGES,
    "skipped.txt",
    "results.png",
    "labels.jpg",
    "train_batch[0-2].jpg",
)


class RunFolder:
    """The paths in a run's folder, and the writing of its settings, results.csv and TensorBoard events."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "weights" / "best.pt"
        self.last = path / "weights" / "last.pt"
        self.options = path / "opt.yaml"
        self.results = path / "results.csv"
        self.events = path / f"events.out.tfevents.{int(time.time())}.ioulab"

    def open(self, spec: RunSpec, dataset: Dataset, columns: Sequence[str], history: Sequence[EpochRow]) -> None:
        """Make the folder agree with the epochs that are done, whatever a killed or an earlier run left here."""
        self.best.parent.mkdir(exist_ok=True)
        drafts = [path for folder in (self.path, self.best.parent) for path in folder.iterdir() if is_draft_file(path)]
        for leftover in (*self.path.glob("events.out.tfevents.*.ioulab"), *drafts):
            _remove_unless_held_open(leftover)
        if not history:
            self._remove_earlier_run(spec.settings)
        self._write_settings(spec)
        self._write_dataset_notes(dataset)
        self.write_results(columns, history)
        self._append_events([Event(wall_time=time.time(), file_version="brain.Event:2"), *map(_event, history)])

    def write_results(self, columns: Sequence[str], history: Sequence[EpochRow]) -> None:
        """Write results.csv. An epoch that was not validated has empty cells."""
        rows = [[f"{row[column]:.7g}" if column in row else "" for column in columns] for row in history]
        write_unless_held_open(self.results, csv_text([columns, *rows]))

    def write_events(self, row: EpochRow) -> None:
        """Add an epoch to the TensorBoard events."""
        self._append_events([_event(row)])

    def epochs_done(self) -> int:
        """Return the number of rows in results.csv, which another process may be writing."""
        try:
            return max(self.results.read_bytes().count(b"\n") - 1, 0)
        except OSError:
            return 0

    def last_written(self) -> int:
        """Return the time at which the run last saved anything."""
        return max(file.stat().st_mtime_ns for file in (self.last, self.results, self.options) if file.exists())

    def was_named(self, name: str) -> bool:
        """Tell whether this is the folder of that name, or one that got a number because the name was taken."""
        if self.path.name == name:
            return True
        if not is_numbered_folder(self.path, name):
            return False
        saved_name = read_yaml(self.options).values.get("name") if self.options.exists() else None
        if saved_name:
            return Path(saved_name).name == name
        # The run did not record its name, and seed12 may be the second seed1 or a name of its own.
        return not name[-1].isdecimal() and self.path.with_name(name).exists()

    def _remove_earlier_run(self, settings: RunSettings) -> None:
        """Remove what another run left here under --exist-ok, so that the folder describes one run."""
        earlier = [path for pattern in OUTPUTS if pattern not in REWRITTEN for path in self.path.glob(pattern)]
        for path in earlier:
            if path.suffix == ".pt":
                remove_own_exports(path)
            is_replaced_at_once = path == self.last and not settings.nosave
            is_the_start = path.resolve() == Path(settings.weights).resolve()
            if not is_replaced_at_once and not is_the_start:
                _remove_unless_held_open(path)

    def _write_settings(self, spec: RunSpec) -> None:
        versions = {"ioulab": __version__, "python": platform.python_version(), "opencv": cv2.__version__}
        versions |= {name: metadata.version(name) for name in LIBRARIES}
        versions["platform"] = platform.platform()
        write_atomically(self.path / "hyp.yaml", yaml_text(spec.hyp.to_dict()))
        write_atomically(self.options, yaml_text(spec.settings.to_dict() | {"versions": versions}))

    def _write_dataset_notes(self, dataset: Dataset) -> None:
        if dataset.held_out:
            paths = "".join(f"{record.path}\n" for record in dataset.splits["val"])
            write_atomically(self.path / VAL_IMAGES, paths)
        if dataset.skipped:
            write_atomically(self.path / "skipped.txt", "".join(f"{fault}\n" for fault in dataset.skipped))

    def _append_events(self, events: Sequence[Event]) -> None:
        # SummaryWriter's thread would report a full disk as a traceback.
        with self.events.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _remove_unless_held_open(path: Path) -> None:
    try:
        path.unlink()
    except PermissionError:
        log.warning("%s is left from before, as another program has it open.", path)


def latest_run(project: Path, name: str | None) -> RunFolder:
    """Return the run that trained most recently, among all or among those that were given that --name."""
    parent = (project / name).parent if name else project
    runs = [RunFolder(options.parent) for options in parent.glob("*/opt.yaml")]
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


def _event(row: EpochRow) -> Event:
    values = [Summary.Value(tag=column, simple_value=value) for column, value in row.items() if column != "epoch"]
    return Event(wall_time=time.time(), step=int(row["epoch"]), summary=Summary(value=values))
