import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from conftest import ROOT, tensors_of

import ioulab

RELEASES = {"checkpoint format 1": "1e8a2d1"}  # the commit that first released each
TRAINING = """
import ioulab, sys
settings = dict(data=sys.argv[1], hyp={"box_loss": "wiou3"}, imgsz=64, epochs=2, noplots=True, device="cpu")
ioulab.train(name="whole", **settings)
ioulab.train(name="cut", on_epoch=lambda row: sys.exit(), **settings)
"""


@pytest.mark.parametrize("commit", RELEASES.values(), ids=RELEASES)
def test_a_released_versions_runs_open_and_resume(cli, tiny_data, commit):
    pytest.importorskip("torch")
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall("old", filter="data")
    subprocess.run([sys.executable, "-c", TRAINING, tiny_data], cwd="old", check=True)
    runs = Path("old/runs/train")
    assert cli("train", "--resume", runs / "cut").code == 0
    assert tensors_of(runs / "cut/weights/last.pt") == tensors_of(runs / "whole/weights/last.pt")
    assert ioulab.val(runs / "whole/weights/best.pt").loss == "v5 wiou3"
