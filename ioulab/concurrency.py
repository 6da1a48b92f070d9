"""Work on threads. OpenCV, NumPy and file reads release the interpreter's lock, so no worker processes are needed."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NoReturn, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


def progress(items: Iterable[T], title: str, total: int | None = None, unit: str = "image") -> "tqdm[T]":
    """A progress bar on a terminal, gone when done. Logs and pipes get none."""
    return tqdm(items, title, total, leave=False, disable=None, unit=unit, dynamic_ncols=True)


def byte_progress(title: str, total: int | None) -> "tqdm[NoReturn]":
    return tqdm(None, title, total, leave=False, disable=None, unit="B", unit_scale=True, dynamic_ncols=True)
