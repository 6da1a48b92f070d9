"""Pools of workers on this machine: this process alone, or one process per worker."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import sys
import types
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Protocol, TypeVar

from ioulab.errors import IoULabError
from ioulab.study.shared_inputs import SharedInputs
from ioulab.study.worker import Task, Worker
from ioulab.system.process import exit_after
from ioulab.training.spec import RunSpec

AnyTask = TypeVar("AnyTask", bound=Task)
_worker: Worker  # of a pool's process


class Pool(Protocol):
    """Workers that perform tasks."""

    def run(self, tasks: Sequence[AnyTask]) -> Iterator[AnyTask]:
        """Perform the tasks, and yield each when it is done."""

    def close(self) -> None:
        """Stop whatever still runs."""


class OwnProcess:
    """One worker, in this process."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def run(self, tasks: Sequence[AnyTask]) -> Iterator[AnyTask]:
        for task in tasks:
            self.worker.perform(task)
            yield task

    def close(self) -> None:
        del self.worker  # Windows cannot delete the file of images while it is mapped


class ProcessPool:
    """A process for each of the specs, which differ in their device."""

    def __init__(self, specs: Sequence[RunSpec], inputs_file: Path) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would inherit torch's threads, and hang
        devices = context.SimpleQueue()
        for spec in specs:
            devices.put(spec.settings.device)
        self.workers_end, self.own_end = context.Pipe(duplex=False)
        arguments = (specs[0], inputs_file, devices, self.workers_end)
        self.executor = ProcessPoolExecutor(len(specs), context, _start_worker, arguments)

    def run(self, tasks: Sequence[AnyTask]) -> Iterator[AnyTask]:
        try:
            with _without_main_script():  # submitting starts the processes
                futures = {self.executor.submit(_perform, task): task for task in tasks}
            for future in as_completed(futures):
                future.result()
                yield futures[future]
        except BrokenProcessPool:
            raise IoULabError(
                "a run's process died, most likely for lack of memory. Give the command again with a lower --jobs: "
                "it goes on from here."
            ) from None

    def close(self) -> None:
        self.own_end.close()
        self.executor.shutdown(cancel_futures=True)
        self.workers_end.close()


@contextlib.contextmanager
def _without_main_script() -> Iterator[None]:
    """Keep new processes from running the caller's script again. They need nothing of it, so it needs no main guard."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _start_worker(
    spec: RunSpec, inputs_file: Path, devices: multiprocessing.queues.SimpleQueue[str], pipe: Connection
) -> None:
    global _worker
    _worker = Worker(spec.with_settings(device=devices.get()), SharedInputs.read(inputs_file))
    _worker.take_over_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which answers for all

    def wait_for_closing() -> None:
        with contextlib.suppress(EOFError, OSError):
            pipe.recv()  # nothing is ever sent: this ends when the parent closes its end, or is killed

    exit_after(wait_for_closing)


def _perform(task: Task) -> None:
    _worker.perform(task)
