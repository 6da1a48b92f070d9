"""Cripples a model in several ways, and prints what val.py --report says of each."""

import argparse
import json
from pathlib import Path

from harness import ROOT, SCRATCH, ours, print_header, print_row, timed
from label_audit import EPOCHS, fine_tune
from planting import with_swapped_class, write_copy

from ioulab.datasets.loading import load_all_splits
from ioulab.datasets.scan_report import ScanReport

IMAGE_SIZE = 320
SWAPPED_SHARE = 0.2
MODELS = {  # the flags of each, which replace the healthy model's
    "small": ("--img", 128),
    "tenth": ("--fraction", 0.1),
    "swapped": (),
    "short": ("--epochs", 2),
    "healthy": (),
}


def measure(shared: Path, name: str, model: str, seed: int, folder: Path) -> list[str]:
    """Return the model's mAP50-95 and its findings. A model that is in `folder` already is used again."""
    data = shared / "datasets" / name
    if model == "swapped":
        if not (folder / "data").exists():
            write_copy(with_swapped_class(load_all_splits(data, ScanReport()), SWAPPED_SHARE, seed), folder / "data")
        data = folder / "data"
    if not (folder / "run" / "metrics.json").exists():
        fine_tune(
            shared, folder, "--data", data, "--img", IMAGE_SIZE, "--epochs", EPOCHS, "--seed", seed, *MODELS[model]
        )
    weights = folder / "run" / "weights" / "best.pt"
    timed(ours("val", "--weights", weights, "--report", "--project", folder, "--name", "val", "--exist-ok"))
    metrics = json.loads((folder / "val" / "metrics.json").read_text())
    findings = [
        f"{each['title']} ({each['cost']:.3f})" if each["cost"] else each["title"] for each in metrics["findings"]
    ]
    return [f"{metrics['AP']:.3f}", "; ".join(findings)]


def main() -> None:
    """Print a row for each dataset and model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="see docs/performance.md")
    parser.add_argument("--datasets", nargs="+", default=["bccd", "maritime-320"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=1, help="the rules were written with seed 0 in view")
    parser.add_argument("--folder", type=Path, default=SCRATCH / "diagnosis", help="keeps the models")
    arguments = parser.parse_args()
    SCRATCH.mkdir(parents=True, exist_ok=True)
    print_header("Dataset", "Model", "mAP50-95", "Findings")
    for name in arguments.datasets:
        for model in arguments.models:
            folder = arguments.folder.resolve() / f"{name}-{model}{arguments.seed}"
            print_row(name, model, *measure(arguments.shared.resolve(), name, model, arguments.seed, folder))


if __name__ == "__main__":
    main()
