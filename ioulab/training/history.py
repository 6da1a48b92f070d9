"""The losses and metrics of a run's epochs, under the column names of results.csv."""

from collections.abc import Sequence

EpochRow = dict[str, float]
AP50 = "metrics/mAP_0.5"
AP = "metrics/mAP_0.5:0.95"
AP75 = "metrics/mAP_0.75"
SECONDS = "time/epoch"
METRICS = ("metrics/precision", "metrics/recall", AP50, AP)
METRIC_TITLES = ("P", "R", "mAP50", "mAP50-95")
LEARNING_RATES = ("x/lr0", "x/lr1", "x/lr2")


class History:
    """A row for each finished epoch. The column `epoch` counts from 0, and the screen from 1."""

    def __init__(self, terms: Sequence[str], rows: list[EpochRow]) -> None:
        """`terms` are the names of the loss family's terms. An epoch that was not validated has no metrics."""
        self.rows = rows
        self.terms = terms
        self.train_losses = [f"train/{term}_loss" for term in terms]
        self.val_losses = [f"val/{term}_loss" for term in terms]
        self.columns = ["epoch", *self.train_losses, *METRICS, *self.val_losses, *LEARNING_RATES, AP75, SECONDS]

    def validated_epochs(self) -> list[int]:
        """Return the epochs that have metrics."""
        return [epoch for epoch, row in enumerate(self.rows) if AP in row]

    def best_epoch(self) -> int:
        """Return the epoch with the best of YOLOv5's fitness, the later of equals, or -1 before any validation."""

        def fitness(epoch: int) -> tuple[float, int]:
            return 0.1 * self.rows[epoch][AP50] + 0.9 * self.rows[epoch][AP], epoch

        return max(self.validated_epochs(), key=fitness, default=-1)

    def epochs_since_best(self) -> int:
        """Return the number of epochs from the best to the last one that was validated."""
        return max(self.validated_epochs(), default=-1) - self.best_epoch()

    def header(self) -> str:
        """Return the titles of the lines that `latest_line` gives."""
        return _line(["Epoch", *(f"{term}_loss" for term in self.terms), *METRIC_TITLES, "Seconds"])

    def latest_line(self, epochs: int) -> str:
        """Return the latest epoch as a line for the screen."""
        row = self.rows[-1]
        losses = [f"{row[column]:.4g}" for column in self.train_losses]
        metrics = [f"{row[column]:.3f}" if column in row else "-" for column in METRICS]
        return _line([f"{len(self.rows)}/{epochs}", *losses, *metrics, f"{row[SECONDS]:.1f}"])


def _line(cells: Sequence[str]) -> str:
    return "".join(f"{cell:>10}" for cell in cells)
