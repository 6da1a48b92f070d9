"""How threads share torch: each has its part of a CPU's cores, and they take turns on an Apple GPU."""

import contextlib
import threading

import torch

from ioulab.inference.backends.base import Backend

_MPS_LOCK = threading.RLock()  # one for all detectors, as they share torch's one command queue


def device_lock(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Torch aborts the process if two threads use MPS at once."""
    return _MPS_LOCK if device.type == "mps" else contextlib.nullcontext()


def most_lanes() -> int:
    """Only OpenMP keeps a thread count for each calling thread. Without it, batches run in turn on all cores."""
    return Backend.most_lanes if torch.backends.openmp.is_available() else 1


def take_share_of_threads(threads: int, lanes: int) -> None:
    torch.get_num_threads()  # a thread's first call would reset the number
    torch.set_num_threads(threads // lanes)
    # That also set the default for new threads, which only another thread can put back.
    other = threading.Thread(target=torch.set_num_threads, args=(threads,))
    other.start()
    other.join()
