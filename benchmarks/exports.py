"""Times detect.py on exported models, from the files to the saved images, against the peers on the same runtime."""

import shutil
import statistics
from pathlib import Path

import workloads
from harness import (
    SCRATCH,
    Command,
    Timing,
    fastest,
    in_turn,
    ours,
    output_flags,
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
    """Export to SCRATCH/fixed and SCRATCH/dynamic. YOLOv5 reads ours, as its own OpenVINO exporter no longer runs."""
    for shape, flags in (("fixed", []), ("dynamic", ["--dynamic"])):
        (SCRATCH / shape).mkdir()
        weights = shutil.copy(shared / "weights/yolov5n.pt", SCRATCH / shape)
        timed(ours("export", "--weights", weights, "--include", "onnx", "openvino", *flags))
        for runtime, ending in ENDINGS.items():
            timed(ultralytics("export", model=f"{RIVAL}.yaml", format=runtime.lower(), dynamic=shape == "dynamic"))
            shutil.move(SCRATCH / f"{RIVAL}{ending}", SCRATCH / shape)
    int8 = ("--include", "openvino", "--dynamic", "--int8", "--data", shared / "datasets/coco-val")
    timed(ours("export", "--weights", SCRATCH / "dynamic/yolov5n.pt", *int8))


def _detect(model: Path, source: Path) -> Command:
    return ["detect", "--weights", model, "--source", source, "--device", "cpu", *output_flags("exports")]


def _ultralytics_detect(model: Path, source: Path) -> Command:
    return ultralytics("predict", model=model, source=source, device="cpu", project=SCRATCH / "runs", exist_ok=True)


def _print_comparison(title: str, peer_variants: list[list[Timing]], mine: list[Timing]) -> None:
    """Print our speed, and its ratio to whichever of the peer's variants is the faster by each measure."""
    seconds = statistics.mean(timing.seconds for timing in mine)
    images_per_second = statistics.mean(1 / timing.seconds_per_image() for timing in mine)
    whole_command = ratios(fastest(peer_variants), mine)
    steady_state = ratios(fastest(peer_variants, Timing.seconds_per_image), mine, Timing.seconds_per_image)
    print_row(title, f"{seconds:.1f}", f"{images_per_second:.0f}", whole_command, steady_state)


def _compare_on_runtime(runtime: str, source: Path, repeats: int) -> None:
    ending = ENDINGS[runtime]
    peers = [
        yolov5(*_detect(SCRATCH / f"fixed/yolov5n{ending}", source)),
        _ultralytics_detect(SCRATCH / f"fixed/{RIVAL}{ending}", source),
        _ultralytics_detect(SCRATCH / f"dynamic/{RIVAL}{ending}", source),
    ]
    variants = {runtime: ours(*_detect(SCRATCH / f"dynamic/yolov5n{ending}", source))}
    if runtime == "OpenVINO":
        variants[f"{runtime} with `--half`"] = [*variants[runtime], "--half"]
    of_yolov5, of_fixed_rival, of_dynamic_rival, *of_variants = in_turn([*peers, *variants.values()], repeats)
    for title, mine in zip(variants, of_variants, strict=True):
        _print_comparison(f"{title}, against YOLOv5", [of_yolov5], mine)
        _print_comparison(f"{title}, against Ultralytics", [of_fixed_rival, of_dynamic_rival], mine)


def exports(shared: Path, repeats: int) -> None:
    """Print one table for a folder of images, and one for a video."""
    _export(shared)
    _, images, video, _ = workloads.media(shared / "datasets/coco-val/val2017").items()
    for title, source in (images, video):
        print_header(title, "Ours, s", "Images a second", "Whole command", "Steady state")
        checkpoint = yolov5(*_detect(shared / "weights/yolov5n.pt", source))
        int8 = ours(*_detect(SCRATCH / "dynamic/yolov5n_int8_openvino_model", source))
        peer, mine = in_turn([checkpoint, int8], repeats)
        _print_comparison("INT8 OpenVINO, against YOLOv5 on the `.pt`", [peer], mine)
        for runtime in ENDINGS:
            _compare_on_runtime(runtime, source, repeats)
