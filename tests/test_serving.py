"""The detector in a service, and the programs of docs/serving.md."""

import base64
import contextlib
import importlib.metadata
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
from conftest import ROOT
from PIL import ExifTags, Image
from test_docs import python_blocks
from test_without_torch import CORNERS, lit, weights  # noqa: F401, a fixture

import ioulab
from ioulab.datasets.shapes import OUTLINE_COLOUR
from ioulab.inference.video import USUAL_RATE, VideoWriter


@pytest.fixture
def detector(weights):  # noqa: F811
    return ioulab.load(weights)


def encoded(pixels, kind="PNG", **keywords):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, kind, **keywords)
    return buffer


def test_bytes_and_file_objects_give_what_the_path_gives(detector, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))  # as in a read-only container
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    just_written = encoded(lit(CORNERS[0]), "JPEG", exif=exif)
    content = just_written.getvalue()
    (tmp_path / "a.jpg").write_bytes(content)
    expected = detector(tmp_path / "a.jpg")
    assert expected.boxes.tolist() == [[32, 0, 64, 32]]
    with (tmp_path / "a.jpg").open("rb") as file:
        for result in [detector(content), *detector([bytearray(content), memoryview(content), just_written, file])]:
            assert (result.boxes.tolist(), result.image.tolist()) == (expected.boxes.tolist(), expected.image.tolist())
    for bad in (b"", b"<html>", content[:200]):
        with pytest.raises(ioulab.IoULabError, match=r"^cannot read the image: it is damaged"):
            detector(bad)
    with pytest.raises(ioulab.IoULabError, match="'rb'"):
        detector(io.StringIO("text"))
    with pytest.raises(ioulab.IoULabError, match="base64"):
        detector(base64.b64encode(content * 10).decode())


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp", ".bmp"])
def test_bytes_of_any_format_and_depth_give_the_files_pixels(detector, tmp_path, suffix):
    twelve_bits = np.random.default_rng(0).integers(0, 4096, (40, 60, 3), np.uint16)
    _, content = cv2.imencode(suffix, twelve_bits if suffix in (".png", ".tif") else np.uint8(twelve_bits // 16))
    (tmp_path / f"a{suffix}").write_bytes(content)
    pixels = detector(content.tobytes()).image
    assert pixels.max() > 200
    assert np.array_equal(pixels, detector(tmp_path / f"a{suffix}").image)


def test_each_call_has_its_own_confidence(detector, tmp_path):
    steps = np.kron(np.uint8([[60, 120], [180, 240]]), np.ones((32, 32), np.uint8))
    counts = {0: 4, 0.3: 3, 0.5: 2, 0.9: 1, 1: 0, None: 3}
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda conf: len(detector(steps, conf=conf)), [*counts] * 20)
    assert list(found) == [*counts.values()] * 20
    Image.fromarray(steps).save(tmp_path / "a.png")
    assert [len(result) for result in detector.stream(tmp_path / "a.png", conf=0.5)] == [2]
    for bad in (50, "high", "t.yaml", float("nan")):
        with pytest.raises(ioulab.IoULabError, match=r"^conf: "):
            detector(steps, conf=bad)


def test_onnx_runtime_gets_the_threads(weights):  # noqa: F811
    session = ioulab.load(weights, threads=3).predictor.backend.serial_session
    assert session.get_session_options().intra_op_num_threads == 3


def test_torch_gets_the_threads_and_the_program_keeps_its_own(cli):
    import torch
    from tiny_networks import random_checkpoint, tiny_yaml

    usual = torch.get_num_threads()
    detector = ioulab.load(random_checkpoint(tiny_yaml()), threads=usual + 1, device="cpu")
    seen = []
    detector.predictor.backend.network.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    detector(lit(CORNERS[0]))
    detector([lit(corner) for corner in CORNERS])
    assert seen == [usual + 1] + [(usual + 1) // min(usual + 1, detector.predictor.backend.max_parallel_batches)] * 4
    new_thread = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    new_thread.start()
    new_thread.join()
    assert seen[-1] == torch.get_num_threads() == usual


def modules_left_out():
    """The modules of those of IoULab's requirements that the page does not install."""
    page = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    installed = {*re.search(r"pip install (numpy .*)", page)[1].lower().split(), "opencv-python"}
    left_out = set(re.findall(r"(?m)^\w[\w-]*", (ROOT / "requirements.txt").read_text().lower())) - installed
    by_module = importlib.metadata.packages_distributions()
    return ["torch", *(module for module, packages in by_module.items() if packages[0].lower() in left_out)]


@pytest.mark.slow
def test_the_service_runs_with_only_the_packages_that_the_page_installs(cli, weights):  # noqa: F811
    shutil.copy(weights, "best.onnx")
    Path("service.py").write_text(python_blocks("serving.md")[0])
    Path("sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules_left_out()}))")
    command = [sys.executable, "-m", "uvicorn", "service:app", "--host", "127.0.0.1", "--port", "0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join((str(Path.cwd()), str(ROOT)))}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(match[0] for line in server.stderr if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))

            def post(content, query=""):
                with urllib.request.urlopen(f"{address}/detect{query}", content, timeout=30) as response:
                    return json.load(response)

            photo = encoded(lit(CORNERS[1]), "JPEG").getvalue()
            assert [(row["name"], row["x1"], row["y1"]) for row in post(photo)] == [("lamp", 32, 0)]
            assert post(photo, "?conf=1") == []
            for bad in [(b"no image",), (photo, "?conf=7")]:
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    post(*bad)
        finally:
            server.kill()


def test_the_tracker_counts_the_objects_that_cross(cli, demo_weights):
    pytest.importorskip("trackers", reason="run: pip install --no-deps trackers")
    shutil.copy(demo_weights, "best.pt")
    with contextlib.closing(VideoWriter(Path("clip.mp4"), (320, 240), USUAL_RATE)) as video:
        for number in range(20):
            pixels = np.full((240, 320, 3), 130, np.uint8)
            for x, y in ((90 + 7 * number, 40), (100 + 7 * number, 120), (230 - 7 * number, 200)):
                cv2.circle(pixels, (x, y), 25, (230, 40, 40), cv2.FILLED)
                cv2.circle(pixels, (x, y), 25, OUTLINE_COLOUR)
            video.write(pixels, number / USUAL_RATE)
    names = {}
    exec(python_blocks("serving.md")[1], names)
    assert (len(names["seen"]), names["line"].in_count, names["line"].out_count) == (3, 2, 1)
