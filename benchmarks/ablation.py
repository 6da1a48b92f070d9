"""What each part of `recipe: fast` is worth: AP at the last epoch with that part put back to YOLOv5's."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import yaml
from harness import ROOT, SCRATCH, fresh_scratch, into, ours, print_header, print_row, spread, timed

DATASETS = {"bccd": (320, 8, 3), "raccoon": (256, 12, 3)}  # image size, epochs, seeds
ARMS: dict[str, dict[str, object]] = {
    "`recipe: fast`": {},
    "AdamW for Muon": {"optimizer": "AdamW"},
    "Fixed head priors": {"head_priors": "fixed"},
    "Full augmentation": {"scale": 0.5, "hsv_s": 0.7, "hsv_v": 0.4, "plain_finish": 0},
    "Momentum 0.937, beta2 0.999": {"momentum": 0.937, "beta2": 0.999},
}


def score(shared: Path, arm: int, data: str, seed: int) -> float:
    size, epochs, _ = DATASETS[data]
    name = f"{arm}-{data}-{seed}"
    (hyp := SCRATCH / f"{name}.yaml").write_text(yaml.safe_dump(list(ARMS.values())[arm]))
    flags = ["--data", shared / "datasets" / data, "--img", size, "--epochs", epochs, "--seed", seed, "--hyp", hyp]
    timed(["env", "OMP_NUM_THREADS=1", *ours("train", *flags, "--noval", "--noplots", "--device", "cpu", *into(name))])
    return float(json.loads((SCRATCH / "runs" / name / "metrics.json").read_text())["AP"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="see docs/performance.md")
    run = partial(score, parser.parse_args().shared.resolve())
    fresh_scratch()
    print_header("", *(f"{data}, {epochs} epochs, {seeds} seeds" for data, (_, epochs, seeds) in DATASETS.items()))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        rows = [
            [[pool.submit(run, arm, data, seed) for seed in range(seeds)] for data, (*_, seeds) in DATASETS.items()]
            for arm in range(len(ARMS))
        ]
        for title, row in zip(ARMS, rows, strict=True):
            print_row(title, *(spread([future.result() for future in cell], 3) for cell in row))


if __name__ == "__main__":
    main()
