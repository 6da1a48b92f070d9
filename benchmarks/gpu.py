"""Training images per second on one GPU, ours and the peers', on a dataset that it draws itself.

It needs no other data, and with --no-peers no network. `--device cpu --images 16 --img 64` tries the script itself.
"""

import argparse
import csv
import os
import sys

import yaml
from harness import (
    ROOT,
    SCRATCH,
    fresh_scratch,
    install_peers,
    into,
    ours,
    print_header,
    print_row,
    timed,
    ultralytics,
    yolov5,
)

sys.path.insert(0, str(ROOT))

from ioulab.datasets.shapes import draw_dataset

EPOCHS = 3  # the fastest counts, as the first pays for compiling and tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--device": "0", "--images": 4096, "--img": 640, "--batch": 64}.items():
        parser.add_argument(flag, type=type(default), default=default)
    parser.add_argument("--no-peers", action="store_true")
    given = parser.parse_args()
    fresh_scratch()
    data = draw_dataset(SCRATCH / "shapes", {"train": given.images, "val": 16})
    data.write_text(yaml.safe_dump(yaml.safe_load(data.read_text()) | {"path": str(data.parent)}))
    workers = len(os.sched_getaffinity(0))
    common = ["--data", data, "--img", given.img, "--batch-size", given.batch, "--device", given.device]
    common += ["--epochs", EPOCHS, "--noplots", *into("gpu")]
    print_header("Model", "Program", "Images a second", "Whole command, s")
    for size in "ns":
        model = ["--cfg", f"yolov5{size}.yaml"]
        for flags in (["--cache", "ram"], ["--cache", "device"], ["--cache", "device", "--compile"]):
            timing = timed(ours("train", *common, *model, "--noval", *flags))
            rows = csv.DictReader((SCRATCH / "runs/gpu/results.csv").read_text().splitlines())
            rate = given.images / min(float(row["time/epoch"]) for row in rows)
            failed = ", which failed" if timing.times_of("Compiling failed") else ""
            print_row(size, f"Ours, {' '.join(flags)}{failed}", f"{rate:.0f}", f"{timing.seconds:.0f}")
        if given.no_peers:
            continue
        install_peers()
        settings = {
            "imgsz": given.img,
            "batch": given.batch,
            "device": given.device,
            "workers": workers,
            "epochs": EPOCHS,
        }
        peers = {
            "YOLOv5": yolov5("train", *common, *model, "--weights", "", "--cache", "ram", "--workers", workers),
            "Ultralytics": ultralytics(
                "train",
                model=f"yolo11{size}.yaml",
                data=data,
                val=False,
                plots=False,
                project=SCRATCH,
                **settings,
            ),
        }
        for name, command in peers.items():
            timing = timed(command)
            print_row(size, name, f"{given.images / timing.epoch_seconds():.0f}", f"{timing.seconds:.0f}")


if __name__ == "__main__":
    main()
