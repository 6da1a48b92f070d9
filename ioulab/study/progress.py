"""A study's progress. It is read from the runs' folders, so it works wherever the runs are trained."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ioulab.system.concurrency import progress
from ioulab.training.run_folder import RunFolder

POLL_SECONDS = 2


def duration(seconds: float) -> str:
    """Spell a time in seconds, minutes or hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    """Counts the epochs that some runs have left."""

    def __init__(self, epochs_by_folder: Mapping[Path, int]) -> None:
        self.unfinished = dict(epochs_by_folder)
        self.total = self.epochs_left()
        self.start = time.monotonic()

    def finish(self, folder: Path) -> None:
        """Stop counting a run, which may have ended before its last epoch."""
        del self.unfinished[folder]

    def epochs_left(self) -> int:
        """Return the epochs that the unfinished runs have yet to train."""
        return sum(epochs - RunFolder(folder).epochs_done() for folder, epochs in list(self.unfinished.items()))

    def time_left(self) -> str:
        """Return the end of a log line that estimates the time left, or nothing when all is done."""
        left = self.epochs_left()
        seconds_per_epoch = (time.monotonic() - self.start) / max(self.total - left, 1)
        return f", about {duration(left * seconds_per_epoch)} left" if left else ""

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Show a progress bar during the block, on a terminal or in a notebook."""
        is_over = threading.Event()

        def follow() -> None:
            while not bar.disable and not is_over.wait(POLL_SECONDS):
                bar.update(self.total - self.epochs_left() - bar.n)

        with progress(range(0), "Training", self.total, "epoch", smoothing=0) as bar:
            thread = threading.Thread(target=follow, daemon=True)
            thread.start()
            try:
                yield
            finally:
                is_over.set()
                thread.join()
