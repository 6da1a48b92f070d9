"""The parts of run.py for the anchor-free family: parity with Ultralytics, accuracy, and speed on the same network."""

import functools
import statistics
from pathlib import Path

import workloads
from harness import (
    HERE,
    LEAN_FLAGS,
    SCRATCH,
    SEEDS,
    fastest,
    in_turn,
    ours,
    output_flags,
    print_header,
    print_row,
    print_tables,
    ratios,
    spread,
    timed,
    ultralytics,
    with_peers,
)

IMAGE_SIZE = 320
PARITY_IMAGE_SIZE = 160
ACCURACY_EPOCHS = 20
SAME_WORK_EPOCHS = 6
# With its defaults, the peer's model would find nothing after so few steps.
QUICK_PEER_RUN = {"epochs": 10, "batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.004, "mosaic": 0, "scale": 0.2}
QUICK_PEER_RUN |= {"warmup_epochs": 1, "warmup_bias_lr": 0, "val": False, "plots": False, "workers": 0}
PEER_OUTPUT = {"device": "cpu", "project": SCRATCH / "runs", "exist_ok": True}


@functools.cache
def _peer_checkpoint(data: Path, cfg: str, image_size: int) -> Path:
    """Let Ultralytics train briefly, and return its checkpoint."""
    name = f"{Path(cfg).stem}-{image_size}"
    timed(ultralytics("train", model=cfg, data=data, imgsz=image_size, name=name, **QUICK_PEER_RUN, **PEER_OUTPUT))
    return SCRATCH / "runs" / name / "weights/last.pt"


def parity(shared: Path, _repeats: int) -> None:
    """Print the tables of parity.py. A gap over its limit stops the benchmark."""
    for table in ("networks", "loss"):
        print_tables(with_peers(HERE / "parity.py", table))
    data = workloads.dataset(shared / "datasets/bccd", 1)
    checkpoints = [_peer_checkpoint(data, cfg, PARITY_IMAGE_SIZE) for cfg in ("yolo11n.yaml", "yolo26n.yaml")]
    print_tables(with_peers(HERE / "parity.py", "trained", data, *checkpoints))


def v8_accuracy(shared: Path, _repeats: int) -> None:
    """Print the mAP of short runs from scratch."""
    source = shared / "datasets/bccd"
    weights = SCRATCH / "runs/ours/weights/last.pt"
    flags = ("--data", source, "--img", IMAGE_SIZE, "--epochs", ACCURACY_EPOCHS, *LEAN_FLAGS, *output_flags("ours"))
    print_header(f"BCCD, {ACCURACY_EPOCHS} epochs", "`--nms`", "mAP50-95")
    for cfg, methods in (("yolo11n.yaml", ["standard"]), ("yolo26n.yaml", ["standard", "none"])):
        scores: dict[str, list[float]] = {method: [] for method in methods}
        for seed in range(SEEDS):
            timed(ours("train", "--cfg", cfg, "--seed", seed, *flags))
            for method in methods:
                scores[method].append(workloads.coco_ap(weights, source, IMAGE_SIZE, "--nms", method))
        for method in methods:
            print_row(f"`{cfg}`", method, spread(scores[method], 3))


def v8_same_work(shared: Path, repeats: int) -> None:
    """Time whole runs of yolo11n with equal epochs and batches, with validation and plots, as users start them."""
    data = workloads.dataset(shared / "datasets/bccd", 1)
    work = {"data": data, "imgsz": IMAGE_SIZE, "epochs": SAME_WORK_EPOCHS, "batch": 16}
    flags = [word for key, value in work.items() for word in (f"--{key}", value)]
    mine = ours("train", "--cfg", "yolo11n.yaml", *flags, "--device", "cpu", *output_flags("ours"))
    commands = [ultralytics("train", model="yolo11n.yaml", workers=count, **work, **PEER_OUTPUT) for count in (0, 2)]
    *peers, fast, float32 = in_turn([*commands, mine, [*mine, "--precision", "float32"]], repeats)
    peer = fastest(peers)
    print_header(f"BCCD, {SAME_WORK_EPOCHS} epochs of yolo11n", "Seconds", "Times faster")
    for title, timings in (("Ultralytics", peer), ("Ours", fast), ("Ours in float32", float32)):
        print_row(title, spread([timing.seconds for timing in timings]), ratios(peer, timings))


def v8_inference(shared: Path, repeats: int) -> None:
    """Time detect.py and val.py on a yolo11n that Ultralytics trained, at its thresholds."""
    data = workloads.dataset(shared / "datasets/bccd", 1)
    weights = _peer_checkpoint(data, "yolo11n.yaml", IMAGE_SIZE)
    jobs = {
        "`detect.py`, BCCD's val images": ("detect", "predict", "source", data.parent / "images/val", IMAGE_SIZE),
        "`detect.py`, 98 COCO images": ("detect", "predict", "source", shared / "datasets/coco-val/val2017", 640),
        "`val.py`, BCCD": ("val", "val", "data", data, IMAGE_SIZE),
    }
    print_header("yolo11n", "Image size", "Ultralytics, s", "Times faster", "With `--half`")
    for title, (job, mode, key, path, size) in jobs.items():
        theirs = ultralytics(mode, model=weights, imgsz=size, **{key: path}, **PEER_OUTPUT)
        flags = ("--weights", weights, f"--{key}", path, "--img", size, "--iou", 0.7, "--device", "cpu")
        command = ours(job, *flags, *output_flags("inference"))
        peer, *mine = in_turn([theirs, command, [*command, "--half"]], repeats)
        seconds = f"{statistics.mean(timing.seconds for timing in peer):.1f}"
        print_row(title, size, seconds, *(ratios(peer, own) for own in mine))


def v8_loss(_shared: Path, _repeats: int) -> None:
    """Print the table of v8_loss_speed.py."""
    print_tables(with_peers(HERE / "v8_loss_speed.py"))
