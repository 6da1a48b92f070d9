"""Prints the seconds that a program takes to scan a dataset before training. Usage: ioulab|yolov5 DATA.yaml"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
program = sys.argv[1]
data = Path(sys.argv[2])

if program == "ioulab":
    from ioulab.datasets.loading import load_dataset
    from ioulab.system.process import tune_process

    tune_process()
    start = time.perf_counter()
    load_dataset(data, ("train", "val"))
else:
    from yolov5.utils import dataloaders

    dataloaders.NUM_THREADS = len(os.sched_getaffinity(0))  # by default it leaves one core unused
    start = time.perf_counter()
    for split in ("train", "val"):
        dataloaders.LoadImagesAndLabels(str(data.parent / "images" / split))
print(f"\n{time.perf_counter() - start}")
