"""Measures training images per second on one GPU, ours and the peers', on a dataset that it draws itself.

It needs no other data, and with --no-peers no network. `--device cpu --images 16 --img 64` tries the script itself.
"""

import argparse
import csv
import os
import sys
from pathlib import Path

import yaml
from harness import (
    ROOT,
    SCRATCH,
    fresh_scratch,
    install_peers,
    ours,
    output_flags,
    print_header,
    print_row,
    timed,
    ultralytics,
    yolov5,
)

sys.path.insert(0, str(ROOT))

from ioulab.datasets.shapes import draw_dataset

EPOCHS = 3  # the fastest counts, as the first pays for compiling and tuning
OUR_VARIANTS = (["--cache", "ram"], ["--cache", "device"], ["--cache", "device", "--compile"])


def _training_flags(arguments: argparse.Namespace, data: Path, scale: str) -> list[object]:
    """Return the flags that IoULab and YOLOv5 share."""
    flags = ["--data", data, "--cfg", f"yolov5{scale}.yaml", "--img", arguments.img, "--batch-size", arguments.batch]
    return [*flags, "--device", arguments.device, "--epochs", EPOCHS, "--noplots", *output_flags("gpu")]


def _time_ours(arguments: argparse.Namespace, data: Path, scale: str) -> None:
    for flags in OUR_VARIANTS:
        timing = timed(ours("train", *_training_flags(arguments, data, scale), "--noval", *flags))
        rows = csv.DictReader((SCRATCH / "runs/gpu/results.csv").read_text().splitlines())
        epoch_seconds = min(float(row["time/epoch"]) for row in rows)
        title = f"Ours, {' '.join(flags)}"
        if timing.times_of("Compiling failed"):
            title += ", which failed"
        print_row(scale, title, f"{arguments.images / epoch_seconds:.0f}", f"{timing.seconds:.0f}")


def _time_peers(arguments: argparse.Namespace, data: Path, scale: str) -> None:
    install_peers()
    workers = len(os.sched_getaffinity(0))
    flags = _training_flags(arguments, data, scale)
    commands = {
        "YOLOv5": yolov5("train", *flags, "--weights", "", "--cache", "ram", "--workers", workers),
        "Ultralytics": ultralytics(
            "train",
            model=f"yolo11{scale}.yaml",
            data=data,
            val=False,
            plots=False,
            project=SCRATCH,
            imgsz=arguments.img,
            batch=arguments.batch,
            device=arguments.device,
            workers=workers,
            epochs=EPOCHS,
        ),
    }
    for name, command in commands.items():
        timing = timed(command)
        print_row(scale, name, f"{arguments.images / timing.epoch_seconds():.0f}", f"{timing.seconds:.0f}")


def main() -> None:
    """Print a row for each model scale and program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="0")
    parser.add_argument("--images", type=int, default=4096)
    parser.add_argument("--img", type=int, default=640)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    fresh_scratch()
    data = draw_dataset(SCRATCH / "shapes", {"train": arguments.images, "val": 16})
    description = yaml.safe_load(data.read_text())
    description["path"] = str(data.parent)  # YOLOv5 needs an absolute one
    data.write_text(yaml.safe_dump(description))
    print_header("Model", "Program", "Images a second", "Whole command, s")
    for scale in ("n", "s"):
        _time_ours(arguments, data, scale)
        if not arguments.no_peers:
            _time_peers(arguments, data, scale)


if __name__ == "__main__":
    main()
