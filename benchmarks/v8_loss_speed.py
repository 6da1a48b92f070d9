"""Times the v8 loss against Ultralytics' on the same logits and targets. `run.py` starts this with it importable."""

import torch
from harness import print_header, print_row, spread
from loss_timing import BATCH, REPEATS, SIZE, milliseconds, random_targets
from peer_loss import LossPair, peer_labels

from ioulab.system.process import tune_process


def compare(cfg: str, objects: int) -> None:
    """Print the row for that model and that many objects an image."""
    size = (SIZE, SIZE)
    pair = LossPair(cfg)
    targets = random_targets(BATCH, objects)
    labels = peer_labels(targets, size)
    raw = pair.random_logits(BATCH, size)
    predictions = pair.peer_layout(raw, size)
    branches = predictions.values() if pair.head.has_one_to_one else [predictions]
    their_logits = [branch[key].requires_grad_() for branch in branches for key in ("boxes", "scores")]
    raw.requires_grad_()

    def time_both() -> tuple[float, float]:
        theirs = milliseconds(lambda: pair.theirs(predictions, labels), their_logits)
        return theirs, milliseconds(lambda: pair.ours(raw, targets, size).total, [raw])

    time_both()  # a warm-up
    times = [time_both() for _ in range(REPEATS)]
    peer_time = min(theirs for theirs, _ in times)
    print_row(f"`{cfg}`", objects, f"{peer_time:.0f}", spread([theirs / mine for theirs, mine in times]))


def main() -> None:
    """Print the table."""
    tune_process()  # for both, or page faults would be most of what is timed
    torch.manual_seed(0)
    print_header("Model", "Objects an image", "Ultralytics, ms", "Times faster")
    for cfg in ("yolo11n.yaml", "yolo26n.yaml"):
        for objects in (20, 100, 500):
            compare(cfg, objects)


if __name__ == "__main__":
    main()
