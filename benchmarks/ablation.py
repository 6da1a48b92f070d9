"""Measures what each part of `recipe: fast` is worth: mAP50-95 at the last epoch with that part undone."""

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import yaml
from harness import ROOT, SCRATCH, fresh_scratch, ours, output_flags, print_header, print_row, spread, timed


class Workload(NamedTuple):
    """Says how to train on one dataset."""

    data: str
    image_size: int
    epochs: int
    seeds: int


WORKLOADS = (Workload("bccd", 320, epochs=8, seeds=3), Workload("raccoon", 256, epochs=12, seeds=3))
ARMS: dict[str, dict[str, object]] = {
    "`recipe: fast`": {},
    "AdamW for Muon": {"optimizer": "AdamW"},
    "Fixed head priors": {"head_priors": "fixed"},
    "Full augmentation": {"scale": 0.5, "hsv_s": 0.7, "hsv_v": 0.4, "plain_finish": 0},
    "Momentum 0.937, beta2 0.999": {"momentum": 0.937, "beta2": 0.999},
}


def score(shared: Path, arm: str, workload: Workload, seed: int) -> float:
    """Train one run on one thread, and return its mAP50-95."""
    name = f"{list(ARMS).index(arm)}-{workload.data}-{seed}"
    hyp = SCRATCH / f"{name}.yaml"
    hyp.write_text(yaml.safe_dump(ARMS[arm]))
    flags = ["--data", shared / "datasets" / workload.data, "--img", workload.image_size, "--epochs", workload.epochs]
    flags += ["--seed", seed, "--hyp", hyp, "--noval", "--noplots", "--device", "cpu", *output_flags(name)]
    timed(["env", "OMP_NUM_THREADS=1", *ours("train", *flags)])
    return float(json.loads((SCRATCH / "runs" / name / "metrics.json").read_text())["AP"])


def main() -> None:
    """Print a row for each arm, with a column for each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="see docs/performance.md")
    shared = parser.parse_args().shared.resolve()
    fresh_scratch()
    titles = [f"{workload.data}, {workload.epochs} epochs, {workload.seeds} seeds" for workload in WORKLOADS]
    print_header("", *titles)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = {}
        for arm in ARMS:
            for workload in WORKLOADS:
                runs[arm, workload] = [
                    pool.submit(score, shared, arm, workload, seed) for seed in range(workload.seeds)
                ]
        for arm in ARMS:
            scores = [[run.result() for run in runs[arm, workload]] for workload in WORKLOADS]
            print_row(arm, *(spread(by_seed, 3) for by_seed in scores))


if __name__ == "__main__":
    main()
