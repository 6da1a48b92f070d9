"""What an export may replace and remove, and what it does when it cannot write."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import ROOT, snapshot, wait_for
from test_export import QUICK, SHAPES, needs_torchscript
from test_foreign_exports import miniature, rows_of
from tiny_networks import random_checkpoint, tiny_yaml

import ioulab
from ioulab.exporting.destinations import scratch_beside

pytestmark = pytest.mark.slow


@pytest.fixture
def export(cli):
    weights = random_checkpoint(tiny_yaml(), SHAPES).rename("best.pt")
    Path("tiny.yaml").unlink()
    return ["export", "--weights", weights, "--img", 64]


@pytest.mark.parametrize("kind", ["onnx", "openvino", pytest.param("torchscript", marks=needs_torchscript)])
def test_only_ioulabs_own_export_is_replaced(cli, refused, export, kind):
    theirs = Path(miniature(kind, [rows_of()], ["cat", "dog"]))
    if kind == "openvino":
        place = Path("best_openvino_model")
        place.mkdir()
        for suffix in (".xml", ".bin"):
            theirs.with_suffix(suffix).rename(place / f"best{suffix}")
    else:
        place = theirs.rename(f"best.{kind}")
    command = [*export, "--include", kind, *(() if kind == "torchscript" else QUICK)]
    before = snapshot(".")
    outcome = cli(*command)
    assert (outcome.code, outcome.out) == (1, "")
    assert f"{place} is in the way" in outcome.err
    assert snapshot(".") == before
    place.rename("moved")
    place.write_text("my notes")
    refused(command, "in the way")
    place.unlink()
    assert [cli(*command).code, cli(*command, "--img", 96).code] == [0, 0]
    assert ioulab.load(place).model.meta.frame == (96, 96)


def test_a_users_own_files_in_an_openvino_folder_stay(cli, export):
    Path("best_openvino_model").mkdir()
    Path("best_openvino_model/notes.txt").write_text("mine")
    assert cli(*export, "--include", "openvino", *QUICK).code == 0
    assert Path("best_openvino_model/notes.txt").read_text() == "mine"


def test_a_killed_exports_scratch_goes_and_a_running_ones_stays(cli, export):
    Path(".export-mine.part").mkdir()
    with subprocess.Popen(
        [sys.executable, ROOT / "export.py", *map(str, export[1:])], stdout=subprocess.PIPE
    ) as killed:
        wait_for(lambda: any(Path().glob(".export-*/drafts")), killed)
        with scratch_beside(Path("best.pt")):
            assert len(list(Path().glob(".export-*/drafts"))) == 2
        killed.kill()
    assert any(Path().glob(".export-*/drafts"))
    assert cli(*export, *QUICK).code == 0
    assert sorted(path.name for path in Path().iterdir()) == [".export-mine.part", "best.onnx", "best.pt"]


@pytest.mark.parametrize("kind", ["onnx", "openvino", pytest.param("torchscript", marks=needs_torchscript)])
def test_a_write_that_fails_gives_one_message_and_leaves_nothing(refused, export, kind):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        flags = () if kind == "torchscript" else QUICK
        refused([*export, "--include", kind, *flags], "cannot write best", "Nothing was written")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path().iterdir()] == ["best.pt"]


def test_a_pt_file_is_never_run_as_torchscript(refused, monkeypatch, tiny_data, val_images):
    with zipfile.ZipFile("download.pt", "w") as archive:
        for name in ("data.pkl", "constants.pkl", "code/__torch__.py", "version"):
            archive.writestr(f"download/{name}", "3")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("it was run"), raising=False)
    advice = "download.torchscript"
    refused(["detect", "--weights", "download.pt", "--source", val_images], "trust", advice)
    refused(["val", "--weights", "download.pt", "--data", tiny_data], "trust", advice)
    refused(["train", "--weights", "download.pt", "--data", tiny_data], "TorchScript")
    with pytest.raises(ValueError, match=advice):
        ioulab.load("download.pt")


def test_without_torchscript_one_line_says_so(cli, refused, export, monkeypatch, tiny_data, val_images):
    for name in ("load", "save", "trace"):
        monkeypatch.delattr(torch.jit, name, raising=False)
    refused([*export, "--include", "onnx", "torchscript"], "no longer", "--include onnx")
    assert not Path("best.onnx").exists()
    Path("best.torchscript").touch()
    refused(["detect", "--weights", "best.torchscript", "--source", val_images], "no longer")
    outcome = cli("val", "--weights", "best.pt", "--task", "speed", "--data", tiny_data)
    assert outcome.code == 0
    assert "best.torchscript is left out" in outcome.out
