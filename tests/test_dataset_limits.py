import contextlib
import signal
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT

from ioulab.datasets import yolo
from ioulab.datasets.discovery import config_from_folder
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_dataset
from ioulab.errors import IoULabError
from ioulab.imaging.letterbox import InputGeometry
from ioulab.system.yaml_files import VALUE_LIMIT, read_yaml


@contextlib.contextmanager
def files_limited_to(size):
    """Stands in for a full disk: writing past that many bytes of a file fails."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_convert_on_a_full_disk_names_its_output_and_leaves_nothing(cli, own_data):
    with files_limited_to(1000):
        outcome = cli("convert", own_data, "--to", "coco", "--out", "copy")
    assert (outcome.code, outcome.err) == (1, "error: copy: File too large\n")
    assert not list(Path().glob("*copy*"))


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_killed_converts_draft_is_removed_by_the_next(cli, own_data, tmp_path):
    arguments = ["convert", str(own_data), "--to", "coco", "--out", str(tmp_path / "copy")]
    program = (
        "import os, ioulab.cli.main, ioulab.datasets.convert as convert\n"
        "convert.write_labels_as = lambda *_: os.kill(os.getpid(), 9)\n"
        f"ioulab.cli.main.main({arguments})"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".copy*.part"))) == 1
    assert cli(*arguments).code == 0
    assert [path.name for path in tmp_path.glob("*copy*")] == ["copy"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda entry: entry[:50],
        lambda entry: entry[:-500],
        lambda entry: bytes(len(entry)),
        lambda entry: entry[:1000] + bytes(1000) + entry[2000:],
    ],
)
def test_a_damaged_entry_of_the_disk_cache_is_decoded_again(tiny_data, tmp_path, monkeypatch, damage):
    monkeypatch.setattr("ioulab.datasets.image_cache.cache_folder", lambda: tmp_path)
    store = ImageCache(load_dataset(tiny_data, ("val",)).splits["val"], InputGeometry.square(64), "disk")
    expected = store[0]
    (entry,) = tmp_path.rglob("*.npy")
    entry.write_bytes(damage(entry.read_bytes()))
    assert np.array_equal(store[0], expected)
    monkeypatch.delattr(ImageCache, "_decode")  # the entry is whole again
    assert np.array_equal(store[0], expected)


def test_too_many_boxes_are_refused_before_any_is_parsed(own_data, monkeypatch):
    (own_data.parent / "labels/val/val0000.txt").write_text("0 0.5 0.5 0.1 0.1\n" * 200_000)
    parsed = []
    monkeypatch.setattr(yolo, "_corners", lambda *row: parsed.append(row) or (0.1, 0.1, 0.2, 0.2))
    with pytest.raises(IoULabError, match="line 100001: past the limit of 100,000 boxes"):
        load_dataset(own_data, ("val",))
    assert len(parsed) < 100


def test_a_huge_yaml_in_a_folder_is_refused_unread(tmp_path):
    with (tmp_path / "data.yaml").open("wb") as file:
        file.write(b"train: images\n")
        file.truncate(200_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(IoULabError, match=r"data\.yaml is larger than"):
            config_from_folder(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_too_many_yaml_values_are_refused_quickly(tmp_path):
    (tmp_path / "data.yaml").write_text("names: [" + "a, " * VALUE_LIMIT + "]")
    start = time.process_time()
    with pytest.raises(IoULabError, match="500,000 values"):
        read_yaml(tmp_path / "data.yaml")
    assert time.process_time() - start < 2
