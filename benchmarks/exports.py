"""detect.py on exported models, from the files to the saved pictures, against the peers on the same runtime."""

import shutil
import statistics
from pathlib import Path

import workloads
from harness import (
    PROGRESS_LINE,
    SCRATCH,
    Command,
    Timing,
    in_turn,
    into,
    ours,
    print_header,
    print_row,
    ratios,
    timed,
    ultralytics,
    yolov5,
)

ENDINGS = {"ONNX": ".onnx", "OpenVINO": "_openvino_model"}
RIVAL = "yolo26n"  # Ultralytics' smallest, 2.4 million parameters to yolov5n's 1.9


def _export(shared: Path) -> None:
    """Into SCRATCH/fixed and SCRATCH/dynamic. YOLOv5 reads ours, as its own OpenVINO exporter no longer runs."""
    for shape in ("fixed", "dynamic"):
        (SCRATCH / shape).mkdir()
        weights, dynamic = shutil.copy(shared / "weights/yolov5n.pt", SCRATCH / shape), shape == "dynamic"
        timed(ours("export", "--weights", weights, "--include", "onnx", "openvino", *["--dynamic"] * dynamic))
        for runtime, ending in ENDINGS.items():
            timed(ultralytics("export", model=f"{RIVAL}.yaml", format=runtime.lower(), dynamic=dynamic))
            shutil.move(SCRATCH / f"{RIVAL}{ending}", SCRATCH / shape)
    timed(
        ours(
            "export",
            "--weights",
            weights,
            "--include",
            "openvino",
            "--dynamic",
            "--int8",
            "--data",
            shared / "datasets/coco-val",
        )
    )


def _flags(model: Path, source: Path) -> Command:
    return ["detect", "--weights", model, "--source", source, "--device", "cpu", *into("exports")]


def _steady(timing: Timing) -> float:
    return 1 / timing.per_second(PROGRESS_LINE)


def _row(title: str, peers: list[list[Timing]], mine: list[Timing]) -> None:
    """Of a peer's variants, the better for each figure."""
    whole = min(peers, key=lambda timings: sum(one.seconds for one in timings))
    steady = min(peers, key=lambda timings: sum(map(_steady, timings)))
    seconds, rate = statistics.mean(one.seconds for one in mine), statistics.mean(1 / _steady(one) for one in mine)
    print_row(title, f"{seconds:.1f}", f"{rate:.0f}", ratios(whole, mine), ratios(steady, mine, _steady))


def exports(shared: Path, repeats: int) -> None:
    _export(shared)
    sources = list(workloads.media(shared / "datasets/coco-val/val2017").items())[1:3]
    for title, source in sources:
        print_header(title, "Ours, s", "Images a second", "Whole command", "Steady state")
        checkpoint = yolov5(*_flags(shared / "weights/yolov5n.pt", source))
        peer, mine = in_turn(
            [checkpoint, ours(*_flags(SCRATCH / "dynamic/yolov5n_int8_openvino_model", source))], repeats
        )
        _row("INT8 OpenVINO, against YOLOv5 on the `.pt`", [peer], mine)
        for runtime, ending in ENDINGS.items():
            own = ours(*_flags(SCRATCH / f"dynamic/yolov5n{ending}", source))
            rivals = [
                ultralytics(
                    "predict",
                    model=SCRATCH / shape / f"{RIVAL}{ending}",
                    source=source,
                    device="cpu",
                    project=SCRATCH / "runs",
                    exist_ok=True,
                )
                for shape in ("fixed", "dynamic")
            ]
            variants = {"": own} | ({" with `--half`": [*own, "--half"]} if runtime == "OpenVINO" else {})
            first, *timings = in_turn(
                [yolov5(*_flags(SCRATCH / f"fixed/yolov5n{ending}", source)), *rivals, *variants.values()], repeats
            )
            for variant, mine in zip(variants, timings[2:], strict=True):
                _row(f"{runtime}{variant}, against YOLOv5", [first], mine)
                _row(f"{runtime}{variant}, against Ultralytics", timings[:2], mine)
