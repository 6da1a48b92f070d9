"""Running tasks as Slurm jobs through submitit, or as its local jobs. All jobs must see the study's folder."""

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
from ioulab.config.options.training import ExecutorOptions
from ioulab.errors import IoULabError, first_line, needs_extra
from ioulab.study.pools import AnyTask
from ioulab.study.shared_inputs import SharedInputs
from ioulab.study.worker import Task, Worker
from ioulab.training.spec import RunSpec, digest_of

with needs_extra("slurm"):
    import submitit
    from submitit.core.utils import FailedJobError, UncompletedJobError
    from submitit.helpers import Checkpointable

log = logging.getLogger(__name__)
ATTEMPTS = 3  # of a job that ends with no word; Slurm itself requeues one that is pre-empted or out of time
REQUEUES = 1000
QUEUE_FAILURE_LIMIT = 360  # half an hour of polling
SLURM_MINUTES = 240
LOCAL_MINUTES = 1_000_000
SLURM_POLL_SECONDS = 5.0
LOCAL_POLL_SECONDS = 0.2


def check_cluster(options: ExecutorOptions) -> None:
    """Refuse --cluster slurm on a machine that cannot submit jobs."""
    if options.cluster == "slurm" and not shutil.which("sbatch"):
        raise IoULabError("--cluster slurm: there is no sbatch here. Start it on the cluster's login node.")


@dataclass
class _JobFunction(Checkpointable):
    """What a job runs. It is requeued as it is, and its run then goes on from the last epoch that was saved."""

    task: Task
    spec: RunSpec
    inputs_file: Path
    lock: Path

    def __call__(self) -> Exception | None:
        worker = Worker(self.spec, SharedInputs.read(self.inputs_file))
        worker.take_over_process()
        try:
            with FileLock(self.lock):  # an earlier job for this task may still be ending
                worker.perform(self.task)
        except (IoULabError, OSError) as error:
            return error
        return None


class SubmittedJob(NamedTuple):
    """A job that is queued or running."""

    task_index: int
    spec: RunSpec  # of the worker whose place it takes
    job: submitit.Job[Exception | None]


class SubmititPool:
    """Keeps as many jobs submitted as there are specs, and submits a job again if it ends before its run does."""

    def __init__(self, specs: Sequence[RunSpec], inputs_file: Path, options: ExecutorOptions, folder: Path) -> None:
        self.free_specs = list(specs)
        self.inputs_file = inputs_file
        self.options = options
        self.folder = folder.absolute()
        self.is_slurm = options.cluster == "slurm"
        self.job_name = f"ioulab-{digest_of(str(self.folder))}"
        self.submitted: list[SubmittedJob] = []
        self.queue_failures = 0
        self.folder.mkdir(exist_ok=True)
        self.close()  # the jobs of a command that was killed

    def run(self, tasks: Sequence[AnyTask]) -> Iterator[AnyTask]:
        """Perform the tasks, and yield each when it is done."""
        waiting = deque(range(len(tasks)))
        attempts = Counter[int]()
        while waiting or self.submitted:
            while waiting and self.free_specs:
                index = waiting.popleft()
                spec = self.free_specs.pop()
                self.submitted.append(SubmittedJob(index, spec, self._submit(tasks[index], spec)))
                attempts[index] += 1
            time.sleep(SLURM_POLL_SECONDS if self.is_slurm else LOCAL_POLL_SECONDS)
            for ended in self._ended():
                self.submitted.remove(ended)
                self.free_specs.append(ended.spec)
                if self._succeeded(ended.job):
                    yield tasks[ended.task_index]
                elif attempts[ended.task_index] < ATTEMPTS:
                    waiting.append(ended.task_index)
                else:
                    raise IoULabError(f"a job ended {ATTEMPTS} times before its run did. See {ended.job.paths.stderr}.")

    def close(self) -> None:
        """Cancel this study's jobs."""
        if self.is_slurm:
            self._slurm("scancel")
            return
        for submitted in self.submitted:
            submitted.job.cancel()

    def _submit(self, task: Task, spec: RunSpec) -> submitit.Job[Exception | None]:
        executor = self._slurm_executor(spec) if self.is_slurm else self._local_executor(spec)
        job_spec = spec.with_settings(device=spec.settings.device.partition(":")[0])  # a job sees its own GPU alone
        lock = self.folder / f"{digest_of(repr(task))}.lock"
        try:
            job: submitit.Job[Exception | None] = executor.submit(_JobFunction(task, job_spec, self.inputs_file, lock))
        except FailedJobError as error:
            raise IoULabError(f"Slurm refused a job: {first_line(error)}. Check --sbatch.") from None
        return job

    def _slurm_executor(self, spec: RunSpec) -> Any:
        settings = spec.settings
        pairs = (option.split("=", 1) for option in self.options.sbatch)
        parameters = {key.replace("-", "_"): value for key, value in pairs}
        if settings.device.startswith("cuda") and not any(key.startswith("gpus") for key in parameters):
            parameters.setdefault("gres", "gpu:1")
        executor = submitit.SlurmExecutor(self.folder, REQUEUES, python=_python_command())
        executor.update_parameters(
            time=SLURM_MINUTES,
            cpus_per_task=max(settings.threads, settings.workers),
            additional_parameters=parameters | {"job_name": self.job_name},
        )
        return executor

    def _local_executor(self, spec: RunSpec) -> Any:
        device = spec.settings.device
        variables = [f"CUDA_VISIBLE_DEVICES={_driver_id(device)}"] if device.startswith("cuda") else []
        executor = submitit.LocalExecutor(self.folder, REQUEUES, python=_python_command(*variables))
        executor.update_parameters(timeout_min=LOCAL_MINUTES)
        return executor

    def _ended(self) -> list[SubmittedJob]:
        if not self.is_slurm:
            return [submitted for submitted in self.submitted if submitted.job.done()]
        # submitit's own test needs Slurm's accounting, which not every cluster has set up.
        queue = self._slurm("squeue", "--noheader", "--format=%i")
        if queue.returncode:
            self._note_queue_failure(queue.stderr)
            return []
        self.queue_failures = 0
        return [submitted for submitted in self.submitted if submitted.job.job_id not in queue.stdout.split()]

    def _note_queue_failure(self, message: str) -> None:
        """Count a failure of squeue. A busy controller fails now and then, so only a long series ends the study."""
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
        """Tell whether an ended job finished its task. An error that the task met is raised here."""
        if self.is_slurm and not job.paths.result_pickle.exists():
            return False
        try:
            error = job.result()
        except UncompletedJobError:
            return False
        if error:
            raise error
        return True

    def _slurm(self, *words: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*words, f"--name={self.job_name}"], capture_output=True, text=True, check=False)


def _python_command(*variables: str) -> str:
    """Return the command that starts Python in a job. A checkout is not installed, so the job is told where it is."""
    search_path = os.pathsep.join(filter(None, (str(Path(ioulab.__file__).parent.parent), os.getenv("PYTHONPATH"))))
    return shlex.join(["env", f"PYTHONPATH={search_path}", *variables, sys.executable])


def _driver_id(device: str) -> str:
    """Return the driver's name for a CUDA device, which torch numbers within CUDA_VISIBLE_DEVICES."""
    index = int(device.partition(":")[2] or 0)
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)
