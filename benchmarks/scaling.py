"""How time and memory grow with the data, what a study saves, and whether ranks keep the accuracy."""

import json
import shutil
import sys
import time
from pathlib import Path

import workloads
from harness import HERE, SCRATCH, Timing, into, ours, print_header, print_row, spread, timed, yolov5

SIZES = (12_000, 120_000)
STUDY_LOSSES, STUDY_SEEDS, STUDY_EPOCHS, RANK_SEEDS = ("ciou", "eiou"), 2, 20, 3


def _cell(timing: Timing) -> str:
    return f"{timing.seconds:.1f} s, {timing.peak_megabytes:.0f} MB"


def _forget_scans(data: Path) -> None:
    shutil.rmtree(SCRATCH / "cache", ignore_errors=True)
    for cache in data.parent.glob("labels/*.cache"):
        cache.unlink()


def _scan(program: str, data: Path) -> float:
    command = (yolov5 if program == "yolov5" else lambda *words: [sys.executable, *words])(
        HERE / "scan_speed.py", program, data
    )
    return float(timed(command).lines[-1][1])


def _figures(shared: Path, images: int, repeats: int) -> dict[str, str]:
    data, figures = workloads.linked_dataset(shared, images), {}
    scans = {"ioulab": list[float](), "yolov5": list[float]()}
    for _ in range(repeats):
        for program, seconds in scans.items():
            _forget_scans(data)
            seconds.append(_scan(program, data))
    figures["First scan, s"], figures["YOLOv5's, s"] = (spread(seconds) for seconds in scans.values())
    figures["Times faster"] = spread([theirs / own for own, theirs in zip(*scans.values(), strict=True)])
    start = [sys.executable, HERE / "first_step.py", "train", "--data", data, *into("large")]
    for title in ("`train.py` to its first step", "The same, a second time"):
        shutil.rmtree(SCRATCH / "runs/large", ignore_errors=True)
        figures[title] = _cell(timed(start))
    ioulab = [sys.executable, "-m", "ioulab"]
    figures["`check`, which decodes every image"] = _cell(timed([*ioulab, "check", data, *into("checked")]))
    figures["`convert --to coco`"] = _cell(timed([*ioulab, "convert", data, "--to", "coco", "--out", SCRATCH / "coco"]))
    time.sleep(3)  # a scan of files that were just written is not kept
    for title in ("`train.py` to its first step, from that COCO JSON", "The same, a second time "):
        shutil.rmtree(SCRATCH / "runs/large", ignore_errors=True)
        figures[title] = _cell(timed([*start, "--data", SCRATCH / "coco"]))
    shutil.rmtree(SCRATCH / "coco")
    model = ("--weights", shared / "weights/yolov5n.pt", "--img", 256, "--device", "cpu")
    figures["`val.py` on a 24th of them, at 256 px"] = _cell(timed(ours("val", *model, "--data", data, *into("large"))))
    tenth = SCRATCH / "tenth.txt"
    tenth.write_text("".join(f"{path}\n" for path in sorted(data.parent.glob("images/train/*"))[: images // 12]))
    figures["`detect.py` on a 12th of them"] = _cell(timed(ours("detect", *model, "--source", tenth, *into("large"))))
    clip = workloads.video(sorted(shared.glob("datasets/coco-val/val2017/*")), images // 12, (640, 360))
    figures["`detect.py` on a video of as many frames"] = _cell(
        timed(ours("detect", *model, "--source", clip, *into("large")))
    )
    return figures


def large_data(shared: Path, repeats: int) -> None:
    columns = [_figures(shared, images, repeats) for images in SIZES]
    print_header("Images", *(f"{images:,}" for images in SIZES))
    for title in columns[0]:
        print_row(title.strip(), *(column[title] for column in columns))


def study_cost(shared: Path, _repeats: int) -> None:
    flags = ("--data", shared / "datasets/bccd", "--img", 320, "--epochs", STUDY_EPOCHS, "--device", "cpu")
    runs = [
        ours("train", *flags, "--hyp", f"hyp.{loss}.yaml", "--seed", seed, "--project", SCRATCH / "by-hand")
        for loss in STUDY_LOSSES
        for seed in range(STUDY_SEEDS)
    ]
    by_hand = sum(timed(run).seconds for run in runs)
    study = timed(ours("compare", *flags, "--box-loss", *STUDY_LOSSES, "--seeds", STUDY_SEEDS, *into("study"))).seconds
    print_header("BCCD at 320 px", "By hand, s", "`compare.py`, s", "Share")
    print_row(f"{len(runs)} runs of {STUDY_EPOCHS} epochs", f"{by_hand:.0f}", f"{study:.0f}", f"{study / by_hand:.2f}")


def ranks(shared: Path, _repeats: int) -> None:
    flags = ("--data", shared / "datasets/bccd", "--img", 320, "--epochs", STUDY_EPOCHS, "--noval", "--noplots")
    print_header(f"BCCD, {STUDY_EPOCHS} epochs, {RANK_SEEDS} seeds", "AP", "Seconds")
    for device in ("cpu", "cpu,cpu"):
        scores, seconds = [], []
        for seed in range(RANK_SEEDS):
            seconds.append(timed(ours("train", *flags, "--seed", seed, "--device", device, *into("ranks"))).seconds)
            scores.append(json.loads((SCRATCH / "runs/ranks/metrics.json").read_text())["AP"])
        print_row(f"`--device {device}`", spread(scores, 3), spread(seconds, 0))
