"""A training run's folder: its settings, its results and its TensorBoard events."""

import dataclasses
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import cv2
from torch.utils.tensorboard import SummaryWriter

from ioulab import __version__
from ioulab.files import write_atomically
from ioulab.hyp import Hyp
from ioulab.tables import csv_text
from ioulab.training.settings import RunSettings
from ioulab.yaml_files import yaml_text

Row = dict[str, float]
TRAIN_LOSSES = ("train/box_loss", "train/obj_loss", "train/cls_loss")
SCORES = ("metrics/precision", "metrics/recall", "metrics/mAP_0.5", "metrics/mAP_0.5:0.95")
VAL_LOSSES = ("val/box_loss", "val/obj_loss", "val/cls_loss")
RATES = ("x/lr0", "x/lr1", "x/lr2")
AP75, SECONDS = "metrics/mAP_0.75", "time/epoch"
COLUMNS = ("epoch", *TRAIN_LOSSES, *SCORES, *VAL_LOSSES, *RATES, AP75, SECONDS)
LIBRARIES = ("torch", "numpy", "hotcoco", "pillow")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.last = path / "weights" / "best.pt", path / "weights" / "last.pt"
        self.best.parent.mkdir(exist_ok=True)
        self.events = SummaryWriter(str(path))

    def write_settings(self, hyp: Hyp, run: RunSettings) -> None:
        versions = {"ioulab": __version__, "python": platform.python_version(), "opencv": cv2.__version__}
        versions |= {name: metadata.version(name) for name in LIBRARIES} | {"platform": platform.platform()}
        write_atomically(self.path / "hyp.yaml", yaml_text(hyp.plain()))
        write_atomically(self.path / "opt.yaml", yaml_text(dataclasses.asdict(run) | {"versions": versions}))

    def write_results(self, history: Sequence[Row]) -> None:
        """An epoch that was not validated has empty cells."""
        rows = [[f"{row[column]:.7g}" if column in row else "" for column in COLUMNS] for row in history]
        write_atomically(self.path / "results.csv", csv_text([COLUMNS, *rows]))

    def write_events(self, row: Row) -> None:
        for column, value in row.items():
            if column != "epoch":
                self.events.add_scalar(column, value, int(row["epoch"]))
        self.events.flush()
