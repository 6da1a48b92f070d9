"""--cluster, against stand-ins for Slurm's commands."""

import os
import sys
from pathlib import Path

import pytest
from conftest import ROOT, table

from ioulab.config.options.training import ExecutorOptions, TrainOptions
from ioulab.study import slurm as cluster
from ioulab.study.code import Code
from ioulab.study.shared_inputs import SharedInputs
from ioulab.training.job import open_run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
COMMANDS = {  # a job's id is that of a process, which is in the queue until the job ends
    "sbatch": """cp "$1" last_script; touch queue/$$
export SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_LOCALID=0 SLURM_PROCID=0
(bash last_script; rm queue/$$) >log 2>&1 &
echo Submitted batch job $$""",
    "srun": 'while [ "$1" != env ]; do shift; done; exec "$@"',
    "squeue": "ls queue",
    "scancel": "true",
}


@pytest.fixture
def slurm(cli, tiny_data, tmp_path, monkeypatch):
    def install(**replaced):
        (tmp_path / "bin").mkdir()
        (tmp_path / "queue").mkdir()
        for name, script in (COMMANDS | replaced).items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(cluster, "SLURM_POLL_SECONDS", 0.1)
        flags = ["--data", tiny_data, "--img", 64, "--epochs", 1, "--device", "cpu", "--noplots"]
        return ["compare", *flags, "--box-loss", "ciou", "--seeds", 1, "--cluster", "slurm"]

    return install


def test_a_study_runs_through_sbatch(cli, slurm):
    outcome = cli(*slurm(), "--sbatch", "partition=short")
    assert outcome.code == 0, (outcome, Path("log").read_text())
    assert "#SBATCH --partition=short" in Path("last_script").read_text()
    assert [run["status"] for run in table("runs/compare/exp/runs.csv")] == ["done"]


def test_a_queue_that_keeps_failing_ends_the_study(cli, slurm, monkeypatch):
    monkeypatch.setattr(cluster, "QUEUE_FAILURE_LIMIT", 3)
    outcome = cli(*slurm(sbatch="echo Submitted batch job 7", squeue="echo controller is down >&2; exit 1"))
    assert outcome.code == 1
    assert "squeue has failed 3 times in a row: controller is down" in outcome.err


def write_visible_devices(_worker):
    Path("visible").write_text(os.environ["CUDA_VISIBLE_DEVICES"])


def test_a_local_job_gets_its_gpu_from_among_the_visible_ones(cli, tiny_data, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-abc")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    run = open_run(TrainOptions(data=tiny_data, imgsz=64, device="cpu"))
    spec = run.spec.with_settings(device="cuda:1")
    inputs_file = Path("inputs").absolute()
    SharedInputs.of(run.data.dataset, None, Code.read(()), {}).write(inputs_file)
    jobs = cluster.SubmititPool([spec], inputs_file, ExecutorOptions(cluster="local"), Path("jobs"))
    list(jobs.run([write_visible_devices]))
    assert Path("visible").read_text() == "GPU-abc"
