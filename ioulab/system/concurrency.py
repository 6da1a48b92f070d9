"""Work on threads. OpenCV, NumPy and file reads release the interpreter's lock, so no worker processes are needed."""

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

T = TypeVar("T")
R = TypeVar("R")
NOTEBOOK_COLUMNS = 90  # as wide as the table of epochs
NOTEBOOK_SECONDS = 0.5  # between redraws, each of which travels to the browser
_BARS = threading.RLock()
_is_quiet = ContextVar("is_quiet", default=False)


def default_workers() -> int:
    return min(cores(), 8)


def prefetch(
    work: Callable[[T], R], items: Iterable[T], workers: int, prepare_thread: Callable[[], None] | None = None
) -> Iterator[R]:
    """`map`, in order, with a bounded number of results made ahead on `workers` threads."""
    if workers == 0:
        yield from map(work, items)
        return
    pool, pending = ThreadPoolExecutor(workers, initializer=prepare_thread), deque[Future[R]]()
    futures, failure = (pool.submit(work, item) for item in items), None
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


def progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "image", **style: Any) -> "tqdm[T]":
    """Return a progress bar that is gone when done. A terminal and a notebook show it; logs and pipes do not."""
    from tqdm import tqdm

    if _is_quiet.get():
        tqdm.set_lock(_BARS)  # its own is a semaphore of the system's, which a worker's abrupt end would leave behind
        display: dict[str, Any] = {"disable": True}
    elif in_notebook():
        # A line of text needs no ipywidgets. A notebook paints stderr red, and cannot move up to a second bar.
        display = {"file": sys.stdout, "position": 0, "ncols": NOTEBOOK_COLUMNS, "mininterval": NOTEBOOK_SECONDS}
        display["disable"] = not logging.getLogger("ioulab").isEnabledFor(logging.INFO)
    else:
        display = {"disable": None, "dynamic_ncols": True}
    return tqdm(items, title, total, leave=False, unit=unit, **display, **style)


def clear_of_bars() -> contextlib.AbstractContextManager[object]:
    """To print a line without tearing a bar."""
    bars = sys.modules.get("tqdm")
    return bars.tqdm.external_write_mode(nolock=True) if bars else contextlib.nullcontext()


@contextlib.contextmanager
def quietly(level: int = logging.ERROR) -> Iterator[None]:
    """With no bars and no log below that level: for one run among many, or one rank."""
    log, token = logging.getLogger("ioulab"), _is_quiet.set(True)
    usual = log.level
    log.setLevel(max(level, log.getEffectiveLevel()))
    try:
        yield
    finally:
        log.setLevel(usual)
        _is_quiet.reset(token)
