"""Running tasks here: in this process, or in one process per seat, each of which takes task after task."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar

import cv2

from ioulab.concurrency import quietly
from ioulab.errors import IoULabError, memory_advice
from ioulab.plugins import load_plugins
from ioulab.process import tune_process
from ioulab.study.worker import Bench

log = logging.getLogger(__name__)
Task = Callable[[Bench], None]
T = TypeVar("T", bound=Task)
_bench: Bench  # of a worker process


class Pool(Protocol):
    def run(self, tasks: Sequence[T]) -> Iterator[T]:
        """Gives each task back once it is done."""

    def close(self) -> None:
        """Stops whatever still runs."""


class OwnProcess:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def run(self, tasks: Sequence[T]) -> Iterator[T]:
        for task in tasks:
            perform(task, self.bench)
            yield task

    def close(self) -> None:
        del self.bench  # Windows cannot delete a file that is mapped


class Processes:
    def __init__(self, bench: Bench, seats: Sequence[str]) -> None:
        """`seats` holds a device's name for each process."""
        context = multiprocessing.get_context("spawn")  # a fork would inherit torch's threads, and hang
        devices = context.SimpleQueue()
        for device in seats:
            devices.put(device)
        self.lifelines = context.Pipe(duplex=False)
        self.executor = ProcessPoolExecutor(len(seats), context, _take_seat, (bench, devices, self.lifelines[0]))

    def run(self, tasks: Sequence[T]) -> Iterator[T]:
        try:
            with _without_main_script():  # submitting starts the processes
                pending = {self.executor.submit(_perform_here, task): task for task in tasks}
            while pending:
                for future in wait(pending, return_when=FIRST_COMPLETED).done:
                    future.result()
                    yield pending.pop(future)
        except BrokenProcessPool:
            raise IoULabError(
                "a run's process died, most likely for lack of memory. Give the command again with a lower --jobs: "
                "it goes on from here."
            ) from None

    def close(self) -> None:
        self.lifelines[1].close()
        self.executor.shutdown(cancel_futures=True)
        self.lifelines[0].close()


@contextlib.contextmanager
def _without_main_script() -> Iterator[None]:
    """Keep new processes from running the caller's script again. They need nothing of it, so it needs no main guard."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def perform(task: Task, bench: Bench) -> None:
    options = bench.conditions.options
    with quietly(), memory_advice(options):
        load_plugins(options.plugin, afresh=True)
        task(bench)


def become_worker(bench: Bench) -> None:
    tune_process()
    cv2.setNumThreads(bench.conditions.options.threads or 1)


def _take_seat(bench: Bench, devices: multiprocessing.queues.SimpleQueue[str], lifeline: Connection) -> None:
    global _bench
    _bench, bench.device = bench, devices.get()
    become_worker(bench)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which answers for all

    def end_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()  # nothing is ever sent: this ends when the parent closes its end, or is killed
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _perform_here(task: Task) -> None:
    perform(task, _bench)
