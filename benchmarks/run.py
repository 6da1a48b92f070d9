"""Times IoULab and its peers in turn on this machine's CPU, and prints Markdown tables. Run nothing else meanwhile."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import workloads
from anchor_free import parity, v8_accuracy, v8_inference, v8_loss, v8_same_work
from exports import exports
from harness import (
    EPOCH_HEADER,
    HERE,
    LEAN_FLAGS,
    PROGRESS_LINE,
    ROOT,
    SCRATCH,
    SEEDS,
    Command,
    Timing,
    fastest,
    fresh_scratch,
    in_turn,
    install_peers,
    ours,
    output_flags,
    print_header,
    print_row,
    print_tables,
    ratios,
    spread,
    timed,
    ultralytics,
    yolov5,
)
from scaling import large_data, ranks, scan, study_cost

PEER_EPOCHS = 2  # a peer's whole run is estimated from the faster of these epochs, with no validation
DESCRIBE_MACHINE = """
import torch
from ioulab.system.devices import describe_device, training_precision
cpu = torch.device("cpu")
print(torch.cpu.get_capabilities()["cpu_name"], describe_device(cpu), training_precision(cpu), torch.__version__)
"""


class Race(NamedTuple):
    """Describes one race to a peer's mAP50-95, which is that of a full run at its defaults, scored by pycocotools."""

    title: str
    data: str
    image_size: int
    peer_epochs: int
    peer_ap: float
    our_epochs: int
    pretrained: bool = False
    is_yolov5: bool = True
    sampled: int = 1  # the peer is timed on every Nth training image
    our_cfg: str = "yolov5n.yaml"


RACES = (
    Race("BCCD, YOLOv5", "bccd", 320, 100, 0.511, 6),
    Race("BCCD, Ultralytics yolo11n", "bccd", 320, 100, 0.551, 10, is_yolov5=False),
    Race("BCCD from `yolov5n.pt`, YOLOv5", "bccd", 320, 50, 0.549, 4, pretrained=True),
    Race("VOC, YOLOv5", "voc07-256", 256, 30, 0.068, 4, sampled=8),
)
V8_RACES = (Race("BCCD, yolo11n on both sides", "bccd", 320, 100, 0.551, 10, is_yolov5=False, our_cfg="yolo11n.yaml"),)


def _train_ours(shared: Path, race: Race, *flags: object) -> tuple[Timing, float]:
    """Train, and return the timing and the last epoch's mAP50-95."""
    source = shared / "datasets" / race.data
    start = ["--weights", shared / "weights/yolov5n.pt"] if race.pretrained else ["--cfg", race.our_cfg]
    timing = timed(
        ours("train", "--data", source, "--img", race.image_size, *start, *LEAN_FLAGS, *flags, *output_flags("ours"))
    )
    return timing, workloads.coco_ap(SCRATCH / "runs/ours/weights/last.pt", source, race.image_size)


def _yolov5_training(shared: Path, race: Race, *flags: object) -> Command:
    data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
    start = [shared / "weights/yolov5n.pt"] if race.pretrained else ["", "--cfg", "yolov5n.yaml"]
    return yolov5("train", "--data", data, "--img", race.image_size, "--weights", *start, "--cache", "ram", *flags)


def _peer_seconds(shared: Path, race: Race) -> float:
    """Estimate the time of the peer's full run, at its faster number of workers."""
    if race.is_yolov5:
        flags = ("--epochs", PEER_EPOCHS, "--noplots", "--device", "cpu", *output_flags("peer"))  # its --noval crashes
        commands = [_yolov5_training(shared, race, *flags, "--workers", workers) for workers in (0, 2)]
    else:
        data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
        settings = {"val": False, "plots": False, "device": "cpu", "project": SCRATCH / "runs"}
        commands = [
            ultralytics("train", model="yolo11n.yaml", data=data, imgsz=race.image_size, epochs=PEER_EPOCHS, **settings)
        ]
    epochs = race.peer_epochs * race.sampled
    timings = [timed(command) for command in commands]
    return min(timing.times_of(EPOCH_HEADER)[0] + epochs * timing.epoch_seconds() for timing in timings)


def time_to_accuracy(shared: Path, _repeats: int, races: tuple[Race, ...] = RACES) -> None:
    """Print how much sooner we reach the mAP of each peer's full run."""
    titles = "Peer's mAP50-95", "Its time, s", "Our epochs", "Our mAP50-95", "Times faster", "In float32 (mAP50-95)"
    print_header("Data, peer", *titles)
    for race in races:
        peer_seconds = _peer_seconds(shared, race)
        train = partial(_train_ours, shared, race, "--epochs", race.our_epochs)
        runs = [train("--seed", seed) for seed in range(SEEDS)]
        float32_timing, float32_score = train("--precision", "float32")
        print_row(
            race.title,
            f"{race.peer_ap} in {race.peer_epochs} epochs",
            f"{peer_seconds:.0f}",
            race.our_epochs,
            spread([score for _, score in runs], 3),
            spread([peer_seconds / timing.seconds for timing, _ in runs]),
            f"{peer_seconds / float32_timing.seconds:.1f} ({float32_score:.3f})",
        )


def v8_time_to_accuracy(shared: Path, repeats: int) -> None:
    """Print how much sooner we reach the mAP of Ultralytics' full run, on its own network."""
    time_to_accuracy(shared, repeats, V8_RACES)


def long_run(shared: Path, _repeats: int) -> None:
    """Print our mAP after as many epochs as YOLOv5's full run."""
    race = RACES[0]
    print_header("Data, peer", "Epochs", "Peer's mAP50-95", "Our mAP50-95")
    _, score = _train_ours(shared, race, "--epochs", race.peer_epochs)
    print_row(race.title, race.peer_epochs, race.peer_ap, f"{score:.3f}")


def _memory(timings: list[Timing]) -> str:
    return f"{max(timing.peak_megabytes for timing in timings):.0f}"


def same_work(shared: Path, repeats: int) -> None:
    """Time whole runs of YOLOv5's recipe, with validation and plots, as users start them."""
    race = RACES[0]
    flags = ("--epochs", 6, "--batch-size", 16, "--device", "cpu")
    data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
    mine = ours(
        "train",
        "--data",
        data,
        "--img",
        race.image_size,
        "--hyp",
        "hyp.scratch-low.yaml",
        *flags,
        *output_flags("ours"),
    )
    commands = [
        _yolov5_training(shared, race, *flags, "--workers", workers, *output_flags("peer")) for workers in (0, 2)
    ]
    *peers, fast, float32 = in_turn([*commands, mine, [*mine, "--precision", "float32"]], repeats)
    peer = fastest(peers)
    print_header("BCCD, 6 epochs of `recipe: yolov5`", "Seconds", "Times faster", "Peak MB")
    for title, timings in (("YOLOv5", peer), ("Ours", fast), ("Ours in float32", float32)):
        print_row(title, spread([timing.seconds for timing in timings]), ratios(peer, timings), _memory(timings))


def inference(shared: Path, repeats: int) -> None:
    """Time detect.py and val.py on YOLOv5's own checkpoint."""
    coco = shared / "datasets/coco-val"
    weights = ("--weights", shared / "weights/yolov5n.pt", "--device", "cpu")
    jobs = {
        f"`detect.py`, {title}": ("detect", "--source", path)
        for title, path in workloads.media(coco / "val2017").items()
    }
    jobs["`val.py`, 98 images"] = ("val", "--data", workloads.dataset(coco))
    titles = "YOLOv5, s", "Whole command", "With `--half`", "Steady state", "With `--half`", "Peak MB, theirs and ours"
    print_header("`yolov5n.pt` at 640 px", *titles)
    for title, job in jobs.items():
        flags = (*job, *weights, *output_flags("inference"))
        peer, *mine = in_turn([yolov5(*flags), ours(*flags), ours(*flags, "--half")], repeats)
        if len(peer[0].times_of(PROGRESS_LINE)) > 1:
            steady = [ratios(peer, own, Timing.seconds_per_image) for own in mine]
        else:  # val, and a single image, have no steady state to read
            steady = ["", ""]
        seconds = f"{statistics.mean(timing.seconds for timing in peer):.1f}"
        print_row(title, seconds, *(ratios(peer, own) for own in mine), *steady, f"{_memory(peer)}, {_memory(mine[0])}")


def loss(_shared: Path, _repeats: int) -> None:
    """Print the table of loss_speed.py."""
    print_tables(yolov5(HERE / "loss_speed.py"))


def start_up(_shared: Path, _repeats: int) -> None:
    """Time --help, and the error for a mistake in a hyp file."""
    (SCRATCH / "typo.yaml").write_text("box_los: eiou\n")
    print_header("Command", "Seconds")
    for flags, code in ((["--help"], 0), (["--hyp", "typo.yaml"], 1)):
        seconds = [timed(ours("train", *flags), code).seconds for _ in range(5)]
        print_row(f"`train.py {' '.join(flags)}`", spread(seconds, 2))


PARTS = {
    part.__name__: part
    for part in (
        start_up,
        loss,
        inference,
        exports,
        same_work,
        time_to_accuracy,
        long_run,
        parity,
        v8_loss,
        v8_inference,
        v8_same_work,
        v8_time_to_accuracy,
        v8_accuracy,
        study_cost,
        ranks,
        scan,
        large_data,
    )
}


def main() -> None:
    """Run the chosen parts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="see docs/performance.md")
    arguments = parser.parse_args()
    install_peers()
    fresh_scratch()
    # In a process of its own: a child's peak memory counts from its parent's, and torch is large.
    print(timed([sys.executable, "-c", DESCRIBE_MACHINE]).lines[-1][1], end="")
    for name in arguments.only:
        PARTS[name](arguments.shared.resolve(), arguments.repeats)


if __name__ == "__main__":
    main()
