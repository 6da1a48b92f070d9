"""How threads share torch: each has its part of a CPU's cores, and they take turns on an Apple GPU."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from ioulab.inference.backends.base import Backend

Returned = TypeVar("Returned")
_THIS_THREAD = threading.local()
_MPS_LOCK = threading.RLock()  # one for all detectors, as they share torch's one command queue


def device_lock(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return the lock to hold while using the device. Torch aborts the process if two threads use MPS at once."""
    return _MPS_LOCK if device.type == "mps" else contextlib.nullcontext()


def max_parallel_batches() -> int:
    """Return how many batches torch can run at once. Only OpenMP keeps a thread count for each calling thread."""
    return Backend.max_parallel_batches if torch.backends.openmp.is_available() else 1


class TorchThreads:
    """Keeps a network to its number of threads, and leaves the number of the calling program as it is."""

    def __init__(self, asked: int | None) -> None:
        self.asked = asked
        self._usual = torch.get_num_threads()
        self.count = asked or self._usual

    def take_share(self, parallel_batches: int) -> None:
        """Limit the calling thread, which is one of ours, to an equal share of the threads."""
        _limit_this_thread(max(self.count // parallel_batches, 1), self._usual)

    def run(self, work: Callable[[], Returned]) -> Returned:
        """Return `work()`. If the calling thread has another number of threads, a thread of ours does the work."""
        if self.asked in (None, torch.get_num_threads()) or getattr(_THIS_THREAD, "is_limited", False):
            return work()
        return _limited_threads(self.count, self._usual, os.getpid()).submit(work).result()


@functools.cache
def _limited_threads(count: int, usual: int, _process_id: int) -> ThreadPoolExecutor:
    """Return a pool whose threads each run torch on `count` threads. A forked process needs a pool of its own."""
    return ThreadPoolExecutor(initializer=_limit_this_thread, initargs=(count, usual))


def _limit_this_thread(count: int, usual: int) -> None:
    torch.get_num_threads()  # a thread's first call would reset the number
    torch.set_num_threads(count)
    _THIS_THREAD.is_limited = True
    # That also set the default for new threads, which only another thread can put back.
    other = threading.Thread(target=torch.set_num_threads, args=(usual,))
    other.start()
    other.join()
