"""Process-wide settings, made only in processes that are our own: a command's, and a study's workers."""

import atexit
import ctypes
import gc
import os
import platform
import threading
import time
import warnings
from collections.abc import Callable

# Parameters of mallopt, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def tune_process() -> None:
    """Tune the garbage collector and the memory allocator for training, and hide Pillow's warnings."""
    warnings.filterwarnings("ignore", module="PIL")  # odd EXIF tags, and sizes that are within our own limit
    # Importing torch makes a million objects that are never garbage, and the collector keeps walking through them.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collections)
    # Left alone, glibc hands each step's tensors back to the system, which then has to fault them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _skip_last_collections() -> None:
    """Skip the garbage collections at the interpreter's exit, which take half a second once torch is imported.

    An extension built with nanobind needs them: it prints each of its types that was not collected as a leak. Triton
    is such an extension, and torch's optimizers import it.
    """
    has_nanobind = any(getattr(subclass, "__module__", None) == "nanobind" for subclass in object.__subclasses__())
    if not has_nanobind:
        gc.freeze()


def exit_after(wait: Callable[[], object]) -> None:
    """Call `wait` on a background thread, and end this process at once when it returns."""

    def watch() -> None:
        wait()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def exit_with_parent() -> None:
    """End this process with its parent. A rank whose launcher was killed would train on, and keep its folder locked."""
    import psutil

    parent = psutil.Process(os.getppid())

    def wait_for_parent() -> None:
        # Linux gives an orphan another parent at once. Windows does not, but its parent stops running.
        while os.getppid() == parent.pid and parent.is_running():
            time.sleep(0.5)

    exit_after(wait_for_parent)
