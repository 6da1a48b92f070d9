import dataclasses
import errno
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from conftest import ROOT, snapshot, tensors_of

import ioulab
from ioulab.config.options.training import TrainOptions
from ioulab.imaging.images import read_image, write_image
from ioulab.system.run_folders import LEDGER
from ioulab.training import resume
from ioulab.training.ddp import SINGLE_PROCESS
from ioulab.training.job import open_run
from ioulab.training.trainer import Trainer

pytestmark = pytest.mark.slow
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


@pytest.mark.parametrize("full_from", ["best.pt", "last.pt", "results.csv"])
def test_a_full_disk_loses_nothing(cli, quick, monkeypatch, full_from):
    """The disk fills up as that file is written after the first epoch."""
    command = [*quick, "--epochs", 3]
    cli(*command, "--name", WHOLE.name)
    train_epoch = Trainer.train_epoch
    has_trained = []

    def noting(trainer, epoch):
        has_trained.append(epoch)
        return train_epoch(trainer, epoch)

    def fsync(_descriptor):
        if has_trained and list(RUN.rglob(f".{full_from}.*.part")):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_epoch", noting)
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
    assert "lower --batch-size, or lower --imgsz, or use --cache none" in stopped.err


def launch(*arguments):
    command = [sys.executable, ROOT / "train.py", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_run_that_is_killed_at_random_moments_ends_the_same(cli, quick):
    Path("hyp.yaml").write_text(STATEFUL)
    command, moments = [*quick, "--epochs", 25, "--hyp", "hyp.yaml"], random.Random(0)
    cli(*command, "--name", WHOLE.name)
    for attempt, kind in enumerate([signal.SIGTERM, signal.SIGINT, *[signal.SIGKILL] * 3]):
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
    assert snapshot(RUN) | {LEDGER: b""} == before | {LEDGER: b""}


def test_a_run_in_progress_cannot_be_resumed(cli, tiny_data):
    def resume(_row):
        with pytest.raises(ioulab.IoULabError, match="another process"):
            ioulab.train(resume=True)

    assert ioulab.train(data=tiny_data, imgsz=64, epochs=1, noplots=True, on_epoch=resume).best.exists()


def test_a_name_resumes_only_a_run_that_was_given_it(cli, refused, quick, interrupted):
    for name in ("exp", "exp", "seed1", "seed12", "seed10", "other"):
        interrupted([*quick, "--epochs", 3, "--name", name])
    assert f"Saving to {RUN}2," in cli("train", "--resume", "--name", "exp").out
    assert f"Saving to {RUN.with_name('seed1')}," in cli("train", "--resume", "--name", "seed1").out
    assert ioulab.train(resume=True, name="exp").folder.name == "exp2"
    refused(["train", "--resume", "--name", "seed"], "no run named seed")


def test_a_stopped_run_that_saved_nothing_is_not_mistaken_for_an_older_one(cli, refused, quick, interrupted):
    cli(*quick)
    interrupted([*quick, "--epochs", 3, "--nosave"])
    refused(["train", "--resume"], "exp2", "--nosave")


def test_changed_pixels_of_the_same_file_size_are_refused(refused, quick, interrupted, own_data):
    for jpeg in own_data.parent.glob("images/*/*.jpg"):
        write_image(jpeg.with_suffix(".bmp"), read_image(jpeg))
        jpeg.unlink()
    interrupted([*quick, "--epochs", 3, "--data", own_data])
    image = own_data.parent / "images/train/train0002.bmp"
    pixels = read_image(image).copy()
    pixels[100:140, 100:140] = 0
    write_image(image, pixels)
    refused(["train", "--resume"], "other images or labels")


def test_a_killed_exports_folder_does_not_block_resuming(cli, quick, interrupted):
    interrupted([*quick, "--epochs", 3])
    (RUN / "weights/.zwd8qr3h.part").mkdir()
    (RUN / "weights/.best.pt.0123abcd.part").touch()
    (RUN / ".my download.part").touch()
    assert cli("train", "--resume").code == 0
    assert not (RUN / "weights/.best.pt.0123abcd.part").exists()
    assert (RUN / ".my download.part").exists()


def test_exist_ok_leaves_nothing_of_the_earlier_run_beside_the_new_one(cli, quick, interrupted):
    cli(*quick, "--save-period", 1)
    assert cli("export").code == 0
    (RUN / "weights/mine.pt").write_text("a copy")
    (RUN / "weights/epoch0_keep_map71.pt").write_text("a copy")
    interrupted([*quick, "--epochs", 3, "--exist-ok", "--noval"])
    assert sorted(path.name for path in (RUN / "weights").iterdir()) == ["epoch0_keep_map71.pt", "last.pt", "mine.pt"]
    assert not (RUN / "metrics.json").exists()


def test_exist_ok_never_overwrites_another_programs_run(cli, refused, quick):
    (RUN / "weights").mkdir(parents=True)
    (RUN / "log.txt").write_text("mine")
    (RUN / "weights/best.pt").write_text("theirs")
    refused([*quick, "--exist-ok"], "best.pt", "did not write")
    (RUN / "weights/best.pt").rename("kept.pt")
    assert cli(*quick, "--exist-ok").code == cli(*quick, "--exist-ok").code == 0
    assert (RUN / "log.txt").read_text() == "mine"


def test_a_program_that_holds_files_open_stops_no_training(cli, quick, monkeypatch):
    """As on Windows, where a file cannot be replaced while it is being read."""
    replace = Path.replace
    refusals = {"results.csv": float("inf"), "last.pt": 3}

    def refusing(draft, target):
        if refusals.get(target.name, 0) > 0:
            refusals[target.name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refusing)
        patch.setattr(time, "sleep", lambda seconds: None)
        outcome = cli(*quick, "--epochs", 2)
    assert outcome.code == 0
    assert "results.csv was not updated. Close the program" in outcome.err
    cli("train", "--resume")
    assert len((RUN / "results.csv").read_text().splitlines()) == 3


def test_a_checkpoint_with_a_damaged_block_is_refused(cli, refused, quick, interrupted):
    interrupted([*quick, "--epochs", 3])
    last = RUN / "weights/last.pt"
    content = bytearray(last.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 4096] = bytes(4096)
    last.write_bytes(content)
    refused(["train", "--resume"], "damaged")
    refused(["val", "--weights", last], "damaged")


def test_a_run_from_a_gpu_resumes_where_there_is_none(cli, quick, interrupted, monkeypatch):
    interrupted([*quick, "--epochs", 3])
    content = torch.load(RUN / "weights/last.pt")
    content["run"]["settings"] |= {"device": "cuda:7", "precision": "float16", "cache": "device", "compile": True}
    torch.save(content, RUN / "weights/last.pt")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert cli("train", "--resume").code == 0
    settings = yaml.safe_load((RUN / "opt.yaml").read_text())
    assert [settings[key] for key in ("device", "cache", "compile")] == ["cpu", "ram", False]
    assert settings["precision"] != "float16"


def test_bfloat16_is_not_emulated_after_a_move(cli, quick, interrupted, monkeypatch):
    interrupted([*quick, "--epochs", 3, "--precision", "bfloat16"])
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert "goes on in float32" in cli("train", "--resume").out


def test_exist_ok_keeps_the_checkpoint_that_the_run_starts_from(cli, quick):
    cli(*quick, "--save-period", 1)
    assert cli(*quick, "--exist-ok", "--weights", RUN / "weights/epoch0.pt").code == 0
    assert (RUN / "weights/epoch0.pt").exists()


def test_a_run_that_fell_back_to_the_cpu_returns_to_the_gpu(cli, tiny_data, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    saved = open_run(TrainOptions(data=tiny_data, imgsz=64)).settings
    monkeypatch.setattr(resume, "choose_device", lambda name: torch.device(name or "mps"))
    resuming = TrainOptions(resume="latest")
    assert resume.on_this_machine(saved, resuming, SINGLE_PROCESS).device == "mps"
    asked_for_cpu = dataclasses.replace(saved, device="cpu", device_was_given=True)
    assert resume.on_this_machine(asked_for_cpu, resuming, SINGLE_PROCESS).device == "cpu"
