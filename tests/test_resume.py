import errno
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ROOT, snapshot, tensors_of

import ioulab
from ioulab.training.trainer import Trainer

RUN, WHOLE = Path("runs/train/exp"), Path("runs/train/whole")
# Everything that has state: an average, gradients held over an epoch's end, and WIoU's running mean.
STATEFUL = "box_loss: wiou3\nema_decay: 0.9\nnominal_batch: 24\n"


def outcome_of(run):
    rows = [line.rpartition(",")[0] for line in (run / "results.csv").read_text().splitlines()]  # less the seconds
    return rows, *(tensors_of(run / "weights" / name) for name in ("last.pt", "best.pt"))


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs a command whose third epoch raises."""

    def run(arguments, error=KeyboardInterrupt):
        train_epoch = Trainer.train_epoch

        def failing(trainer, epoch):
            if epoch == 2:
                raise error
            return train_epoch(trainer, epoch)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "train_epoch", failing)
            return cli(*arguments)

    return run


@pytest.mark.parametrize("hyp", ["", STATEFUL, "recipe: yolov5\nloss: v3"])
def test_a_moved_run_resumes_to_the_same_bits(cli, quick, interrupted, hyp):
    Path("hyp.yaml").write_text(hyp)
    command = [*quick, "--epochs", 4, "--hyp", "hyp.yaml"]
    cli(*command, "--name", WHOLE.name)
    stopped = interrupted(command)
    assert stopped.code == 130
    assert f"--resume {RUN}/weights/last.pt" in stopped.out
    RUN.rename("moved")
    Path("hyp.yaml").unlink()
    resumed = cli("train", "--resume", "moved")
    assert "3/4" in resumed.out
    assert "2/4" not in resumed.out
    assert outcome_of(Path("moved")) == outcome_of(WHOLE)


def test_the_first_command_may_be_repeated_but_not_changed(cli, refused, quick, interrupted):
    command = [*quick, "--epochs", 4, "--seed", 5, "--hyp", "hyp.eiou.yaml", "--cfg", "yolov5n.yaml"]
    interrupted(command)
    for change in (
        ["--epochs", 9],
        ["--seed", 0],
        ["--hyp", "hyp.giou.yaml"],
        ["--img", 96],
        ["--cfg", "yolov5s.yaml"],
        ["--cos-lr"],
    ):
        refused([*command, "--resume", *change], "--resume keeps the run's settings")
    refused(["train", "--resume", RUN / "weights/best.pt"], "--weights")
    assert cli(*command, "--resume", "--workers", 2).code == 0
    finished = outcome_of(RUN)
    assert "4 of 4 epochs are done" in cli("train", "--resume").out
    assert outcome_of(RUN) == finished


def test_the_dataset_may_move_but_not_change(cli, refused, quick, interrupted, own_data):
    interrupted([*quick, "--epochs", 3, "--data", own_data])
    shutil.move(own_data.parent, "elsewhere")
    refused(["train", "--resume"], "--data")
    label = Path("elsewhere/labels/train/train0000.txt")
    text = label.read_text()
    label.write_text(text + "0 0.5 0.5 0.1 0.1\n")
    refused(["train", "--resume", "--data", "elsewhere"], "other images or labels")
    label.write_text(text)
    assert cli("train", "--resume", "--data", "elsewhere").code == 0


@pytest.mark.parametrize("writes", [4, 6, 7, 8, 9])
def test_a_full_disk_loses_nothing(cli, quick, monkeypatch, writes):
    command, calls = [*quick, "--epochs", 3], iter(range(99))
    cli(*command, "--name", WHOLE.name)

    def fsync(_descriptor):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fsync)
        stopped = cli(*command)
    assert stopped.code == 1
    assert "No space left" in stopped.err
    assert "--resume" in stopped.out
    assert cli("train", "--resume", RUN).code == 0
    assert outcome_of(RUN) == outcome_of(WHOLE)


def test_running_out_of_memory_names_the_settings(quick, interrupted):
    stopped = interrupted([*quick, "--epochs", 3], RuntimeError("DefaultCPUAllocator: can't allocate memory"))
    assert stopped.code == 1
    assert "Lower --batch-size or --imgsz" in stopped.err


def launch(*arguments):
    command = [sys.executable, ROOT / "train.py", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_run_that_is_killed_at_random_moments_ends_the_same(cli, quick):
    Path("hyp.yaml").write_text(STATEFUL)
    command, moments = [*quick, "--epochs", 40, "--hyp", "hyp.yaml"], random.Random(0)
    cli(*command, "--name", WHOLE.name)
    for attempt, kind in enumerate([signal.SIGTERM, signal.SIGINT, *[signal.SIGKILL] * 10]):
        with launch(*command[1:], *(["--resume", RUN] if attempt else [])) as process:
            next((line for line in process.stdout if "Epoch" in line), None)
            time.sleep(moments.uniform(0, 0.4))
            process.send_signal(kind)
            output = process.stdout.read()
        assert "Traceback" not in output
        if kind != signal.SIGKILL:
            assert process.returncode == 128 + kind
            assert "--resume" in output
    assert cli("train", "--resume", RUN).code == 0
    assert outcome_of(RUN) == outcome_of(WHOLE)
    assert not list(RUN.rglob("*.part"))


def test_runs_that_start_together_get_their_own_folders(cli, quick):
    processes = [launch(*quick[1:]) for _ in range(2)]
    for process in processes:
        process.communicate()
    assert sorted(path.parent.name for path in RUN.parent.glob("*/metrics.json")) == ["exp", "exp2"]


def test_exist_ok_keeps_the_earlier_run_until_it_has_an_epoch_of_its_own(cli, quick):
    cli(*quick)
    before = snapshot(RUN)
    Path("hyp.yaml").write_text("lr0: 1e30")
    assert "diverged" in cli(*quick, "--exist-ok", "--hyp", "hyp.yaml").err
    assert snapshot(RUN) == before


def test_a_run_in_progress_cannot_be_resumed(cli, tiny_data):
    def resume(_row):
        with pytest.raises(ioulab.IoULabError, match="another process"):
            ioulab.train(resume=True)

    assert ioulab.train(data=tiny_data, imgsz=64, epochs=1, noplots=True, on_epoch=resume).best.exists()
