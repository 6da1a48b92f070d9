"""Measures how time and memory grow with the data, what a study saves, and whether ranks keep the accuracy."""

import json
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import workloads
from harness import HERE, SCRATCH, Command, ours, output_flags, print_header, print_row, spread, timed, yolov5

SIZES = (12_000, 120_000)
SCAN_STARTS = ("First", "Second")
STUDY_LOSSES = ("ciou", "eiou")
STUDY_SEEDS = 2
STUDY_EPOCHS = 20
RANK_SEEDS = 3
Cell = tuple[str, str]  # its row's title, and its text


def _time_and_memory(command: Command) -> str:
    timing = timed(command)
    return f"{timing.seconds:.1f} s, {timing.peak_megabytes:.0f} MB"


def _forget_scans(data: Path) -> None:
    shutil.rmtree(SCRATCH / "cache", ignore_errors=True)
    for cache in data.parent.glob("labels/*.cache"):
        cache.unlink()


def _scan_seconds(program: str, data: Path) -> float:
    words = [HERE / "scan_speed.py", program, data]
    command = yolov5(*words) if program == "yolov5" else [sys.executable, *words]
    _, last_line = timed(command).lines[-1]
    return float(last_line)


def _scan_cells(data: Path, repeats: int) -> Iterator[Cell]:
    """Yield the seconds of a first scan, and of a second one, for which each program has its own cache."""
    seconds = defaultdict(list)
    for _ in range(repeats):
        _forget_scans(data)
        for start, program in product(SCAN_STARTS, ("ioulab", "yolov5")):
            seconds[start, program].append(_scan_seconds(program, data))
    for start in SCAN_STARTS:
        mine = seconds[start, "ioulab"]
        theirs = seconds[start, "yolov5"]
        yield f"{start} scan, s", spread(mine)
        yield "YOLOv5's, s", spread(theirs)
        yield "Times faster", spread([peer / own for own, peer in zip(mine, theirs, strict=True)])


def _first_step_cells(title: str, data: Path) -> Iterator[Cell]:
    command = [sys.executable, HERE / "first_step.py", "train", "--data", data, *output_flags("large")]
    for row_title in (title, "The same, a second time"):
        shutil.rmtree(SCRATCH / "runs/large", ignore_errors=True)
        yield row_title, _time_and_memory(command)


def _large_data_cells(shared: Path, data: Path, images: int) -> Iterator[Cell]:
    """Yield one column of the table: each command's cost on a dataset of that many images."""
    _forget_scans(data)
    yield from _first_step_cells("`train.py` to its first step", data)

    ioulab = [sys.executable, "-m", "ioulab"]
    coco = SCRATCH / "coco"
    yield "`check`, which decodes every image", _time_and_memory([*ioulab, "check", data, *output_flags("checked")])
    yield "`convert --to coco`", _time_and_memory([*ioulab, "convert", data, "--to", "coco", "--out", coco])
    time.sleep(3)  # a scan of files that were just written is not cached
    yield from _first_step_cells("`train.py` to its first step, from that COCO JSON", coco)
    shutil.rmtree(coco)

    flags = ("--weights", shared / "weights/yolov5n.pt", "--img", 256, "--device", "cpu", *output_flags("large"))
    yield "`val.py` on a 24th of them, at 256 px", _time_and_memory(ours("val", *flags, "--data", data))
    count = images // 12
    list_file = SCRATCH / "twelfth.txt"
    list_file.write_text("".join(f"{path}\n" for path in sorted(data.parent.glob("images/train/*"))[:count]))
    yield "`detect.py` on a 12th of them", _time_and_memory(ours("detect", *flags, "--source", list_file))
    clip = workloads.video(sorted(shared.glob("datasets/coco-val/val2017/*")), count, (640, 360))
    yield "`detect.py` on a video of as many frames", _time_and_memory(ours("detect", *flags, "--source", clip))


def scan(shared: Path, repeats: int) -> None:
    """Print the time to read a dataset's labels and to search it for leaks, against YOLOv5's scan."""
    _print_by_size([list(_scan_cells(workloads.large_dataset(shared, images), repeats)) for images in SIZES])


def large_data(shared: Path, _repeats: int) -> None:
    """Print the time and memory of each command."""
    _print_by_size([list(_large_data_cells(shared, workloads.large_dataset(shared, size), size)) for size in SIZES])


def _print_by_size(columns: list[list[Cell]]) -> None:
    print_header("Images", *(f"{images:,}" for images in SIZES))
    for cells in zip(*columns, strict=True):
        title, _ = cells[0]
        print_row(title, *(text for _, text in cells))


def study_cost(shared: Path, _repeats: int) -> None:
    """Time a study against the same runs started one by one."""
    flags = ("--data", shared / "datasets/bccd", "--img", 320, "--epochs", STUDY_EPOCHS, "--device", "cpu")
    runs = [
        ours("train", *flags, "--hyp", f"hyp.{loss}.yaml", "--seed", seed, "--project", SCRATCH / "by-hand")
        for loss in STUDY_LOSSES
        for seed in range(STUDY_SEEDS)
    ]
    by_hand = sum(timed(run).seconds for run in runs)
    study = timed(
        ours("compare", *flags, "--box-loss", *STUDY_LOSSES, "--seeds", STUDY_SEEDS, *output_flags("study"))
    ).seconds
    print_header("BCCD at 320 px", "By hand, s", "`compare.py`, s", "Share")
    print_row(f"{len(runs)} runs of {STUDY_EPOCHS} epochs", f"{by_hand:.0f}", f"{study:.0f}", f"{study / by_hand:.2f}")


def ranks(shared: Path, _repeats: int) -> None:
    """Print the mAP and the time of one rank and of two."""
    flags = ("--data", shared / "datasets/bccd", "--img", 320, "--epochs", STUDY_EPOCHS, "--noval", "--noplots")
    print_header(f"BCCD, {STUDY_EPOCHS} epochs, {RANK_SEEDS} seeds", "mAP50-95", "Seconds")
    for device in ("cpu", "cpu,cpu"):
        scores = []
        seconds = []
        for seed in range(RANK_SEEDS):
            seconds.append(
                timed(ours("train", *flags, "--seed", seed, "--device", device, *output_flags("ranks"))).seconds
            )
            scores.append(json.loads((SCRATCH / "runs/ranks/metrics.json").read_text())["AP"])
        print_row(f"`--device {device}`", spread(scores, 3), spread(seconds, 0))
