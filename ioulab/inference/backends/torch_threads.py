"""How threads share torch: each has its part of a CPU's cores, and they take turns on an Apple GPU."""

import contextlib
import threading

import torch

from ioulab.inference.backends.base import Backend

_MPS_LOCK = threading.RLock()  # one for all detectors, as they share torch's one command queue


def device_lock(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Return the lock to hold while using the device. Torch aborts the process if two threads use MPS at once."""
    return _MPS_LOCK if device.type == "mps" else contextlib.nullcontext()


def max_parallel_batches() -> int:
    """Return how many batches torch can run at once. Only OpenMP keeps a thread count for each calling thread."""
    return Backend.max_parallel_batches if torch.backends.openmp.is_available() else 1


def take_share_of_threads(threads: int, parallel_batches: int) -> None:
    """Limit torch, in the calling thread alone, to an equal share of that many threads."""
    torch.get_num_threads()  # a thread's first call would reset the number
    torch.set_num_threads(threads // parallel_batches)
    # That also set the default for new threads, which only another thread can put back.
    other = threading.Thread(target=torch.set_num_threads, args=(threads,))
    other.start()
    other.join()
