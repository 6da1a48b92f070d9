"""IoULab and its peers in turn on this machine's CPU, as Markdown tables. Run nothing else meanwhile."""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import workloads
from exports import exports
from harness import (
    EPOCH_HEADER,
    HERE,
    PROGRESS_LINE,
    ROOT,
    SCRATCH,
    Command,
    Timing,
    fresh_scratch,
    in_turn,
    install_peers,
    into,
    ours,
    print_header,
    print_row,
    ratios,
    spread,
    timed,
    ultralytics,
    yolov5,
)
from scaling import large_data, ranks, study_cost

SEEDS = 3
PEER_EPOCHS = 2  # that are timed; a peer's whole run is reckoned at the faster one, with no validation
DESCRIBE_MACHINE = """
import torch
from ioulab.system.devices import describe_device, training_precision
cpu = torch.device("cpu")
print(torch.cpu.get_capabilities()["cpu_name"], describe_device(cpu), training_precision(cpu), torch.__version__)
"""
LEAN = ("--noval", "--noplots", "--device", "cpu")


class Race(NamedTuple):
    """The peer's AP is that of one full run at its defaults, scored by pycocotools."""

    title: str
    data: str
    image_size: int
    peer_epochs: int
    peer_ap: float
    our_epochs: int
    pretrained: bool = False
    is_yolov5: bool = True
    sampled: int = 1  # the peer is timed on every Nth training image


RACES = (
    Race("BCCD, YOLOv5", "bccd", 320, 100, 0.511, 6),
    Race("BCCD, Ultralytics yolo11n", "bccd", 320, 100, 0.551, 10, is_yolov5=False),
    Race("BCCD from `yolov5n.pt`, YOLOv5", "bccd", 320, 50, 0.549, 4, pretrained=True),
    Race("VOC, YOLOv5", "voc07-256", 256, 30, 0.068, 4, sampled=8),
)


def _train_ours(shared: Path, race: Race, *flags: object) -> tuple[Timing, float]:
    source = shared / "datasets" / race.data
    start = ["--weights", shared / "weights/yolov5n.pt"] if race.pretrained else []
    timing = timed(ours("train", "--data", source, "--img", race.image_size, *start, *LEAN, *flags, *into("ours")))
    return timing, workloads.coco_ap(SCRATCH / "runs/ours/weights/last.pt", source, race.image_size)


def _yolov5_training(shared: Path, race: Race, *flags: object) -> Command:
    data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
    start = [shared / "weights/yolov5n.pt"] if race.pretrained else ["", "--cfg", "yolov5n.yaml"]
    return yolov5("train", "--data", data, "--img", race.image_size, "--weights", *start, "--cache", "ram", *flags)


def _peer_seconds(shared: Path, race: Race) -> float:
    if race.is_yolov5:
        flags = ("--epochs", PEER_EPOCHS, "--noplots", "--device", "cpu", *into("peer"))  # its --noval crashes
        commands = [_yolov5_training(shared, race, *flags, "--workers", workers) for workers in (0, 2)]
    else:
        data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
        settings = {"val": False, "plots": False, "device": "cpu", "project": SCRATCH / "runs"}
        commands = [
            ultralytics("train", model="yolo11n.yaml", data=data, imgsz=race.image_size, epochs=PEER_EPOCHS, **settings)
        ]
    epochs = race.peer_epochs * race.sampled
    return min(one.times_of(EPOCH_HEADER)[0] + epochs * one.epoch_seconds() for one in map(timed, commands))


def time_to_accuracy(shared: Path, _repeats: int) -> None:
    print_header("Data, peer", "Peer's AP", "Its time, s", "Our epochs", "Our AP", "Times faster", "In float32 (AP)")
    for race in RACES:
        peer, train = _peer_seconds(shared, race), partial(_train_ours, shared, race, "--epochs", race.our_epochs)
        timings, scores = zip(*(train("--seed", seed) for seed in range(SEEDS)), strict=True)
        plain, plain_score = train("--precision", "float32")
        theirs = f"{race.peer_ap} in {race.peer_epochs} epochs", f"{peer:.0f}"
        faster = (
            spread([peer / timing.seconds for timing in timings]),
            f"{peer / plain.seconds:.1f} ({plain_score:.3f})",
        )
        print_row(race.title, *theirs, race.our_epochs, spread(scores, 3), *faster)


def long_run(shared: Path, _repeats: int) -> None:
    race = RACES[0]
    print_header("Data, peer", "Epochs", "Peer's AP", "Our AP")
    print_row(
        race.title, race.peer_epochs, race.peer_ap, f"{_train_ours(shared, race, '--epochs', race.peer_epochs)[1]:.3f}"
    )


def _memory(timings: list[Timing]) -> str:
    return f"{max(timing.peak_megabytes for timing in timings):.0f}"


def same_work(shared: Path, repeats: int) -> None:
    """Whole runs with validation and plots, as users start them."""
    race, flags = RACES[0], ("--epochs", 6, "--batch-size", 16, "--device", "cpu")
    data = workloads.dataset(shared / "datasets" / race.data, race.sampled)
    mine = ours(
        "train", "--data", data, "--img", race.image_size, "--hyp", "hyp.scratch-low.yaml", *flags, *into("ours")
    )
    commands = [_yolov5_training(shared, race, *flags, "--workers", workers, *into("peer")) for workers in (0, 2)]
    *peers, fast, plain = in_turn([*commands, mine, [*mine, "--precision", "float32"]], repeats)
    peer = min(peers, key=lambda timings: sum(timing.seconds for timing in timings))
    print_header("BCCD, 6 epochs of `recipe: yolov5`", "Seconds", "Times faster", "Peak MB")
    for title, timings in (("YOLOv5", peer), ("Ours", fast), ("Ours in float32", plain)):
        print_row(title, spread([timing.seconds for timing in timings]), ratios(peer, timings), _memory(timings))


def inference(shared: Path, repeats: int) -> None:
    coco, weights = shared / "datasets/coco-val", ("--weights", shared / "weights/yolov5n.pt", "--device", "cpu")
    jobs = {
        f"`detect.py`, {title}": ("detect", "--source", path)
        for title, path in workloads.media(coco / "val2017").items()
    }
    jobs["`val.py`, 98 images"] = ("val", "--data", workloads.dataset(coco))
    titles = "YOLOv5, s", "Whole command", "With `--half`", "Steady state", "With `--half`", "Peak MB, theirs and ours"
    print_header("`yolov5n.pt` at 640 px", *titles)
    for title, job in jobs.items():
        flags = (*job, *weights, *into("inference"))
        peer, *mine = in_turn([yolov5(*flags), ours(*flags), ours(*flags, "--half")], repeats)
        streams = len(peer[0].times_of(PROGRESS_LINE)) > 1
        steady = [ratios(peer, own, lambda one: 1 / one.per_second(PROGRESS_LINE)) if streams else "" for own in mine]
        seconds = f"{statistics.mean(timing.seconds for timing in peer):.1f}"
        print_row(title, seconds, *(ratios(peer, own) for own in mine), *steady, f"{_memory(peer)}, {_memory(mine[0])}")


def loss(_shared: Path, _repeats: int) -> None:
    print(
        "\n" + "".join(line for _, line in timed(yolov5(HERE / "loss_speed.py")).lines if line.startswith("|")), end=""
    )


def start_up(_shared: Path, _repeats: int) -> None:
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
        study_cost,
        ranks,
        large_data,
    )
}


def main() -> None:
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
