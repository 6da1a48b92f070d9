"""A study's progress, read from its runs' folders: the same wherever the runs are."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ioulab.concurrency import progress

POLL_SECONDS = 2


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def epochs_done(run: Path) -> int:
    try:
        return max((run / "results.csv").read_bytes().count(b"\n") - 1, 0)
    except OSError:
        return 0


class Progress:
    def __init__(self, runs: Iterable[Path], epochs: int) -> None:
        self.open_runs, self.epochs = set(runs), epochs
        self.total, self.start = self.epochs_left(), time.monotonic()

    def epochs_left(self) -> int:
        return sum(self.epochs - epochs_done(run) for run in list(self.open_runs))

    def time_left(self) -> str:
        left = self.epochs_left()
        pace = (time.monotonic() - self.start) / max(self.total - left, 1)
        return f", about {duration(left * pace)} left" if left else ""

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """As a bar, on a terminal."""
        over = threading.Event()

        def follow() -> None:
            while not bar.disable and not over.wait(POLL_SECONDS):
                bar.update(self.total - self.epochs_left() - bar.n)

        with progress(range(0), "Training", self.total, "epoch", smoothing=0) as bar:
            (thread := threading.Thread(target=follow, daemon=True)).start()
            try:
                yield
            finally:
                over.set()
                thread.join()
