"""Plants 30 errors in a dataset, trains on it, and counts the errors in the first 60 rows of suspects.csv."""

import argparse
import csv
import dataclasses
import json
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import ROOT, SCRATCH, ours, print_header, print_row, timed
from planting import SPOILERS, Planted, with_planted_errors, write_copy

from ioulab.datasets.held_out import with_held_out_val
from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.scan_report import ScanReport
from ioulab.utils.boxes import pairwise_iou

ERRORS = 30
ROWS = 60
EPOCHS = 15
SAME_PLACE_IOU = 0.5


class Workload(NamedTuple):
    """Says how to train on one dataset."""

    image_size: int
    seeds: tuple[int, ...]  # of the plantings in docs/diagnosis.md
    images: dict[str, int] | None = None  # of each split, where only the first are used


WORKLOADS = {
    "bccd": Workload(320, (1, 2, 3, 4)),
    "raccoon": Workload(256, (1, 2, 3, 4, 5)),
    "voc07-256": Workload(256, (1,), {"train": 240, "val": 60}),
    "maritime-320": Workload(320, (0,)),
    "airport": Workload(416, (0,)),
}


def plant(source: Path, workload: Workload, seed: int, folder: Path) -> None:
    """Write the spoilt copy of the dataset to `folder`/data."""
    dataset = load_all_splits(source, ScanReport())
    if "val" not in dataset.splits:
        dataset = with_held_out_val(dataset)
    if workload.images:
        splits = {split: dataset.splits[split][:count] for split, count in workload.images.items()}
        dataset = dataclasses.replace(dataset, splits=splits)
    spoilt, planted = with_planted_errors(dataset, ERRORS, seed)
    write_copy(spoilt, folder / "data", planted)


def fine_tune(shared: Path, folder: Path, *flags: object) -> None:
    """Fine-tune yolov5n.pt on one thread, into `folder`/run."""
    weights = shared / "weights" / "yolov5n.pt"
    output = ("--project", folder, "--name", "run", "--exist-ok")
    timed(ours("train", "--weights", weights, *flags, "--threads", 1, "--noplots", "--device", "cpu", *output))


def is_about(row: dict[str, str], error: Planted) -> bool:
    """Tell whether a row of suspects.csv points at the planted error, by its label or else by the model's box."""
    owner = "label" if row["label_class"] else "model"
    box = [float(row[f"{owner}_{corner}"]) for corner in ("x1", "y1", "x2", "y2")]
    iou = pairwise_iou(np.array([box]), np.array([error.box])).item()
    return Path(row["image"]).name == error.image and iou > SAME_PLACE_IOU


def measure(shared: Path, name: str, seed: int, epochs: int, folder: Path) -> list[str]:
    """Return the cells of one planting. A copy and a model that are in `folder` already are used again."""
    workload = WORKLOADS[name]
    data = folder / "data"
    weights = folder / "run" / "weights" / "best.pt"
    if not data.exists():
        plant(shared / "datasets" / name, workload, seed, folder)
    if not (folder / "run" / "metrics.json").exists():
        fine_tune(shared, folder, "--data", data, "--img", workload.image_size, "--epochs", epochs)
    flags = ["--weights", weights, "--project", folder, "--name", "audit", "--exist-ok"]
    timed([sys.executable, "-m", "ioulab", "check", data, *flags])

    planted = [Planted(**error) for error in json.loads((folder / "planted.json").read_text())]
    with (folder / "audit" / "suspects.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:ROWS]
    found = Counter(error.kind for error in planted if any(is_about(row, error) for row in rows))
    totals = Counter(error.kind for error in planted)
    ap50 = json.loads((folder / "run" / "metrics.json").read_text())["AP50"]
    return [f"{ap50:.2f}", str(found.total()), *(f"{found[kind]} of {totals[kind]}" for kind in SPOILERS)]


def main() -> None:
    """Print a row for each dataset and seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="see docs/performance.md")
    parser.add_argument("--datasets", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seeds", nargs="+", type=int, help="the ranking was tuned on 0, and on raccoon's 3")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--folder", type=Path, default=SCRATCH / "audit", help="keeps the copies and their models")
    arguments = parser.parse_args()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    print_header("Dataset", "Seed", "mAP50", f"In the first {ROWS}", *SPOILERS)
    for name in arguments.datasets:
        for seed in arguments.seeds or WORKLOADS[name].seeds:
            folder = arguments.folder.resolve() / f"{name}-planted{seed}-{arguments.epochs}epochs"
            print_row(name, str(seed), *measure(arguments.shared.resolve(), name, seed, arguments.epochs, folder))


if __name__ == "__main__":
    main()
