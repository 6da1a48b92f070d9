"""Worker threads and progress bars. OpenCV, NumPy and file reads release the GIL, so no worker processes are needed."""

import contextlib
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from ioulab.system.machine import cores
from ioulab.system.notebook import in_notebook

if TYPE_CHECKING:
    from tqdm import tqdm

Item = TypeVar("Item")
Returned = TypeVar("Returned")
NOTEBOOK_COLUMNS = 90  # as wide as the table of epochs
NOTEBOOK_SECONDS = 0.5  # between redraws, each of which travels to the browser
_BAR_LOCK = threading.RLock()
_is_quiet = ContextVar("is_quiet", default=False)


def default_workers() -> int:
    """Return the number of worker threads to use when the user names none."""
    return min(cores(), 8)


def prefetch(
    work: Callable[[Item], Returned],
    items: Iterable[Item],
    workers: int,
    prepare_thread: Callable[[], None] | None = None,
) -> Iterator[Returned]:
    """Yield `work(item)` for each item in order, while `workers` threads compute the next few results."""
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, initializer=prepare_thread)
    futures = (pool.submit(work, item) for item in items)
    pending: deque[Future[Returned]] = deque()
    failure = None  # of `items` itself
    try:
        while True:
            try:
                pending.extend(islice(futures, workers + 1 - len(pending)))
            except Exception as error:  # noqa: BLE001, raised once the items before it are done
                failure = error
            if not pending:
                break
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if failure:
        raise failure


def progress(
    items: Iterable[Item], title: str, total: int | None = None, unit: str = "image", **style: Any
) -> "tqdm[Item]":
    """Return a progress bar that is gone when done. A terminal and a notebook show it; logs and pipes do not."""
    from tqdm import tqdm

    if _is_quiet.get():
        tqdm.set_lock(_BAR_LOCK)  # tqdm's own lock is a system semaphore, which a killed worker would leak
        display: dict[str, Any] = {"disable": True}
    elif in_notebook():
        # A line of text needs no ipywidgets. A notebook paints stderr red, and cannot move up to a second bar.
        display = {"file": sys.stdout, "position": 0, "ncols": NOTEBOOK_COLUMNS, "mininterval": NOTEBOOK_SECONDS}
        display["disable"] = not logging.getLogger("ioulab").isEnabledFor(logging.INFO)
    else:
        display = {"disable": None, "dynamic_ncols": True}
    return tqdm(items, title, total, leave=False, unit=unit, **display, **style)


def clear_of_bars() -> contextlib.AbstractContextManager[object]:
    """Return a context in which a line can be printed without breaking a progress bar."""
    tqdm_module = sys.modules.get("tqdm")  # until it is imported, there is no bar
    return tqdm_module.tqdm.external_write_mode(nolock=True) if tqdm_module else contextlib.nullcontext()


@contextlib.contextmanager
def quietly(level: int = logging.ERROR) -> Iterator[None]:
    """Hide progress bars, and log messages below the level. This is for one run among many, or one rank."""
    log = logging.getLogger("ioulab")
    token = _is_quiet.set(True)
    previous_level = log.level
    log.setLevel(max(level, log.getEffectiveLevel()))
    try:
        yield
    finally:
        log.setLevel(previous_level)
        _is_quiet.reset(token)
