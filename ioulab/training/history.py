"""The figures of a run's epochs, under the names of results.csv."""

from dataclasses import dataclass

Row = dict[str, float]
TRAIN_LOSSES = ("train/box_loss", "train/obj_loss", "train/cls_loss")
AP50, AP, AP75, SECONDS = "metrics/mAP_0.5", "metrics/mAP_0.5:0.95", "metrics/mAP_0.75", "time/epoch"
SCORES = ("metrics/precision", "metrics/recall", AP50, AP)
VAL_LOSSES = ("val/box_loss", "val/obj_loss", "val/cls_loss")
RATES = ("x/lr0", "x/lr1", "x/lr2")
COLUMNS = ("epoch", *TRAIN_LOSSES, *SCORES, *VAL_LOSSES, *RATES, AP75, SECONDS)
TITLES = ("Epoch", "box_loss", "obj_loss", "cls_loss", "P", "R", "mAP50", "mAP50-95", "Seconds")


@dataclass
class History:
    rows: list[Row]  # an epoch that was not validated has no scores

    def best_epoch(self) -> int:
        """By YOLOv5's blend of mAP50 and mAP50-95, and the later of equals. With no scores yet, -1."""
        fitness = [(0.1 * row[AP50] + 0.9 * row[AP], epoch) for epoch, row in enumerate(self.rows) if AP in row]
        return max(fitness, default=(0, -1))[1]

    def epochs_since_best(self) -> int:
        """To the last one that was validated."""
        return max((epoch for epoch, row in enumerate(self.rows) if AP in row), default=-1) - self.best_epoch()

    def header(self) -> str:
        return "".join(f"{title:>10}" for title in TITLES)

    def line(self, epochs: int) -> str:
        row = self.rows[-1]
        losses = [f"{row[column]:.4g}" for column in TRAIN_LOSSES]
        scores = [f"{row[column]:.3f}" if column in row else "-" for column in SCORES]
        return "".join(
            f"{cell:>10}" for cell in (f"{len(self.rows)}/{epochs}", *losses, *scores, f"{row[SECONDS]:.1f}")
        )
