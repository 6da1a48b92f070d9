import shutil
from pathlib import Path

import pytest
from conftest import snapshot
from test_video import write_video

from ioulab.errors import IoULabError
from ioulab.imaging.images import read_image
from ioulab.system.run_folders import LABELS_BACKUP, LEDGER, RUN_MARK, Ledger, make_run_folder

MINE = Path("mine")
INTO_MINE = ["--project", ".", "--name", MINE, "--exist-ok"]
ROW = "1 0.5 0.5 0.25 0.25\n"


@pytest.fixture
def commands(cli, demo_weights, tiny_data, val_images):
    write_video("clip.mkv", [read_image(val_images / "val0000.jpg")] * 2)
    sources = [val_images / "val0000.jpg", "clip.mkv"]
    return {
        "detect": [
            "detect",
            "--weights",
            demo_weights,
            "--source",
            *sources,
            "--save-txt",
            "--save-csv",
            "--save-crop",
        ],
        "val": ["val", "--weights", demo_weights, "--data", tiny_data, "--save-txt", "--save-json"],
        "check": ["check", "--data", tiny_data],
        "simulate": ["simulate", "--box-loss", "iou", "--points", 10, "--steps", 10],
    }


@pytest.mark.parametrize("name", ["detect", "val", "check", "simulate"])
def test_a_command_replaces_its_own_files_and_none_of_the_users(cli, refused, commands, name):
    command = [*commands[name], *INTO_MINE]
    MINE.mkdir()
    (MINE / "log.txt").write_text("mine")
    assert cli(*command).code == 0
    assert cli(*command).code == 0
    outputs = snapshot(MINE)
    assert outputs.pop("log.txt") == b"mine"
    assert RUN_MARK not in outputs
    del outputs[LEDGER]
    assert outputs
    for output in outputs:
        shutil.rmtree(MINE)
        (MINE / output).parent.mkdir(parents=True)
        (MINE / output).write_text("mine")
        refused(command, str(MINE / output), "did not write")
        assert snapshot(MINE) == {output: b"mine"}


@pytest.mark.parametrize("confidence", [0.25, 0.9999])
def test_labelling_into_a_dataset_keeps_its_labels(refused, demo_weights, own_data, confidence):
    shutil.copytree(own_data.parent / "images/train", MINE / "images")
    shutil.copytree(own_data.parent / "labels/train", MINE / "labels")
    before = snapshot(MINE)
    command = ["detect", "--weights", demo_weights, "--source", MINE / "images", "--save-txt", "--conf", confidence]
    refused([*command, *INTO_MINE], "and 3 more")
    assert snapshot(MINE) == before


@pytest.mark.parametrize("name", ["detect", "val"])
def test_a_corrected_or_added_label_is_the_users(cli, refused, commands, name):
    command, label = [*commands[name], *INTO_MINE], MINE / "labels/val0000.txt"
    cli(*command)
    written = label.read_text()
    label.write_text(str((int(written[0]) + 1) % 3) + written[1:])
    refused(command, str(label))
    label.write_text(written)
    assert cli(*command, "--conf", 0.9999).code == 0
    assert not label.exists()
    label.write_text(ROW)
    refused(command, str(label))
    assert label.read_text() == ROW


def test_a_run_folder_with_no_ledger_is_reused_and_its_labels_are_kept(cli, refused, commands):
    command, label = [*commands["detect"], *INTO_MINE], MINE / "labels/val0000.txt"
    cli(*command)
    (MINE / LEDGER).unlink()
    label.write_text(ROW)
    assert cli(*command).code == 0
    assert (MINE / LABELS_BACKUP / label.name).read_text() == ROW != label.read_text()
    label.write_text(ROW)
    refused(command, str(label))


def test_reserved_patterns_cover_later_files_in_a_copy_too(tmp_path):
    (tmp_path / "a [run]/weights").mkdir(parents=True)
    folder = make_run_folder(tmp_path, "a [run]", True, ["weights/epoch*.pt"])
    (folder / "weights/epoch1.pt").write_text("IoULab's")
    (folder / "weights/best.pt").write_text("mine")
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert make_run_folder(tmp_path, "copy", True, ["weights/epoch*.pt"]) == copy
    with pytest.raises(IoULabError, match=r"best\.pt, which"):
        make_run_folder(tmp_path, "a [run]", True, ["weights/*.pt"])


def test_a_file_that_was_never_finished_is_replaced_and_the_ledger_stays_short(tmp_path):
    with pytest.raises(KeyboardInterrupt), Ledger(tmp_path).writing("a.txt") as path:  # noqa: PT012
        path.write_text("half")
        raise KeyboardInterrupt
    with (tmp_path / LEDGER).open("a") as file:
        file.write('\n{"cut sh')
    for number in range(300):
        with Ledger(tmp_path).writing("a.txt") as path:
            path.write_text(str(number))
    assert path.read_text() == "299"
    assert len((tmp_path / LEDGER).read_text().splitlines()) < 110
