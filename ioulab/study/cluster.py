"""Running tasks as Slurm jobs through submitit, or as its local jobs. The study's folder must be one that all see."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

import ioulab
from ioulab.errors import IoULabError, first_line, needs_extra
from ioulab.options.training import SpreadOptions
from ioulab.study.folder import key_of
from ioulab.study.pool import T, Task, become_worker, perform
from ioulab.study.worker import Bench

with needs_extra("slurm"):
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError
    from submitit.helpers import Checkpointable

log = logging.getLogger(__name__)
QUEUE_FAILURE_LIMIT = 360  # half an hour of polling
ATTEMPTS = 3  # of a job that ends with no word; one that is pre-empted or out of time is requeued by Slurm
REQUEUES = 1000
SLURM_MINUTES, LOCAL_MINUTES = 240, 1_000_000
SLURM_POLL_SECONDS, LOCAL_POLL_SECONDS = 5.0, 0.2


@dataclass
class _Job(Checkpointable):
    """Requeued as it is: its run goes on from the last epoch that was saved."""

    task: Task
    bench: Bench
    lock: Path

    def __call__(self) -> Exception | None:
        become_worker(bench := Bench(self.bench.conditions, self.bench.packed))  # so that `self` stays small to requeue
        bench.device = self.bench.device
        try:
            with FileLock(self.lock):  # an earlier job for this task may still be ending
                perform(self.task, bench)
        except (IoULabError, OSError) as error:
            return error
        return None


def _driver_id(device: str) -> str:
    """Return the driver's name for a CUDA device, which torch numbers within CUDA_VISIBLE_DEVICES."""
    index = int(device.partition(":")[2] or 0)
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


class _Flight(NamedTuple):
    number: int  # of the task
    seat: str
    job: submitit.Job[Exception | None]


class Cluster:
    def __init__(self, bench: Bench, spread: SpreadOptions, folder: Path, seats: Sequence[str]) -> None:
        self.bench, self.spread, self.folder, self.free_seats = bench, spread, folder.absolute(), list(seats)
        self.is_slurm, self.flights = spread.cluster == "slurm", list[_Flight]()
        self.name = f"ioulab-{key_of(str(self.folder))}"
        self.queue_failures = 0
        self.folder.mkdir(exist_ok=True)
        self.close()  # the jobs of a command that was killed

    @staticmethod
    def check(spread: SpreadOptions) -> None:
        if spread.cluster == "slurm" and not shutil.which("sbatch"):
            raise IoULabError("--cluster slurm: there is no sbatch here. Start it on the cluster's login node.")

    def run(self, tasks: Sequence[T]) -> Iterator[T]:
        waiting, attempts = deque(range(len(tasks))), Counter[int]()
        while waiting or self.flights:
            while waiting and self.free_seats:
                number, seat = waiting.popleft(), self.free_seats.pop()
                self.flights.append(_Flight(number, seat, self._submit(tasks[number], seat)))
                attempts[number] += 1
            time.sleep(SLURM_POLL_SECONDS if self.is_slurm else LOCAL_POLL_SECONDS)
            for flight in self._ended():
                self.flights.remove(flight)
                self.free_seats.append(flight.seat)
                if self._succeeded(flight.job):
                    yield tasks[flight.number]
                elif attempts[flight.number] < ATTEMPTS:
                    waiting.append(flight.number)
                else:
                    raise IoULabError(
                        f"a job ended {ATTEMPTS} times before its run did. See {flight.job.paths.stderr}."
                    )

    def _submit(self, task: Task, seat: str) -> submitit.Job[Exception | None]:
        options, on_gpu = self.bench.conditions.options, seat.startswith("cuda")
        # A checkout is not installed, so the job is told where it is.
        search_path = os.pathsep.join(filter(None, (str(Path(ioulab.__file__).parent.parent), os.getenv("PYTHONPATH"))))
        variables = [f"PYTHONPATH={search_path}"]
        if on_gpu and not self.is_slurm:
            variables.append(f"CUDA_VISIBLE_DEVICES={_driver_id(seat)}")
        python = shlex.join(["env", *variables, sys.executable])
        executor: Any = (submitit.SlurmExecutor if self.is_slurm else submitit.LocalExecutor)(
            self.folder, REQUEUES, python=python
        )
        if self.is_slurm:
            given = {key.replace("-", "_"): value for key, value in (one.split("=", 1) for one in self.spread.sbatch)}
            gpus = {"gres": "gpu:1"} if on_gpu and not any(key.startswith("gpus") for key in given) else {}
            cpus = max(options.threads or 1, options.workers or 0)
            executor.update_parameters(
                time=SLURM_MINUTES, cpus_per_task=cpus, additional_parameters=gpus | given | {"job_name": self.name}
            )
        else:
            executor.update_parameters(timeout_min=LOCAL_MINUTES)
        self.bench.device = seat.partition(":")[0]  # a job sees its own card alone
        try:
            job: submitit.Job[Exception | None] = executor.submit(
                _Job(task, self.bench, self.folder / f"{key_of(repr(task))}.lock")
            )
        except FailedJobError as error:
            raise IoULabError(f"Slurm refused a job: {first_line(error)}. Check --sbatch.") from None
        return job

    def _ended(self) -> list[_Flight]:
        if not self.is_slurm:
            return [flight for flight in self.flights if flight.job.done()]
        # Not submitit's own test, which needs Slurm's accounting to be set up.
        queue = self._slurm("squeue", "--noheader", "--format=%i")
        if queue.returncode:
            self._note_queue_failure(queue.stderr)
            return []
        self.queue_failures = 0
        return [flight for flight in self.flights if flight.job.job_id not in queue.stdout.split()]

    def _note_queue_failure(self, message: str) -> None:
        """A busy controller fails now and then, so only a long series of failures ends the study."""
        self.queue_failures += 1
        reason = message.strip().partition("\n")[0]
        if self.queue_failures == 1:
            log.warning("squeue failed, and is tried again: %s", reason)
        if self.queue_failures >= QUEUE_FAILURE_LIMIT:
            raise IoULabError(
                f"squeue has failed {self.queue_failures} times in a row: {reason}. "
                "When Slurm works again, give the same command: finished runs are kept."
            )

    def _succeeded(self, job: submitit.Job[Exception | None]) -> bool:
        try:
            error = job.result() if not self.is_slurm or job.paths.result_pickle.exists() else UncompletedJobError()
        except UncompletedJobError:
            return False
        if error is None or isinstance(error, UncompletedJobError):
            return error is None
        raise error

    def _slurm(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*words, f"--name={self.name}"], capture_output=True, text=True, check=False)

    def close(self) -> None:
        if self.is_slurm:
            self._slurm("scancel")
        else:
            for flight in self.flights:
                flight.job.cancel()
