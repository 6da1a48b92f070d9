"""Process-wide settings, which is why only the command line makes them."""

import atexit
import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune_process() -> None:
    # Importing torch makes a million objects that are never garbage, and the collector keeps walking through them.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Left alone, glibc hands each step's tensors back to the system, which then has to fault them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
