import contextlib
import csv
import http.server
import importlib.util
import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from ioulab.cli.main import main
from ioulab.datasets.shapes import draw_dataset

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
FOLDERS = {"ioulab": "ioulab", "utils": "ioulab/utils", "models": "ioulab/models", "data": "ioulab/data"}
HAS_TORCH = importlib.util.find_spec("torch") is not None
NO_NETWORK = (  # as a sitecustomize.py, it ends a process that reaches for the network
    "import os, sys\n"
    "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(99))"
)
SLOW_FIXTURES = {"demo_run", "quick", "shared", "wheel"}
DEVICES = []
if "PYTEST_XDIST_WORKER" in os.environ:  # each core has a worker already
    os.environ.setdefault("OMP_NUM_THREADS", "1")
if HAS_TORCH:
    import torch

    DEVICES = [
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
    ]


class SkipAtTorch:
    """Where torch is not installed, this finder skips each test, fixture or test file that comes to import it.

    So no list says which tests need torch. One that needs it only in another process calls `importorskip` itself.
    """

    @staticmethod
    def find_spec(name, _path=None, _target=None):
        if name == "torch":
            pytest.skip("needs torch", allow_module_level=True)


if not HAS_TORCH:
    sys.meta_path.append(SkipAtTorch)


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run_main(*arguments):
    """`main`, with the process-wide settings that it makes undone."""
    log = logging.getLogger("ioulab")
    level, handlers = log.level, {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return main([str(argument) for argument in arguments])
    finally:
        log.handlers, log.propagate = [], True
        log.setLevel(level)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def tensors_of(checkpoint):
    """Comparable bit for bit."""
    import torch

    return {
        key: tensor.numpy().tobytes() for key, tensor in torch.load(checkpoint, weights_only=True)["tensors"].items()
    }


def table(path):
    """The rows of a CSV file."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def forget_plugins():
    from ioulab.models.registry import BLOCKS
    from ioulab.utils.iou import BOX_LOSSES

    for registry in (BOX_LOSSES, BLOCKS):
        for name in [name for name, entry in registry.items() if entry.plugin]:
            del registry[name]
    for name in [name for name in sys.modules if name.startswith("ioulab_plugin_")]:
        del sys.modules[name]


def wait_for(condition, process=None, seconds=120):
    """Fails if the process ends first."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@contextlib.contextmanager
def serve(files, cut_short=()):
    """Yields the address of a loopback server of those files."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.lstrip("/")
            self.send_response(200 if name in files else 404)
            self.send_header("Content-Length", str(len(files.get(name, b"")) + (name in cut_short)))
            self.end_headers()
            self.wfile.write(files.get(name, b""))

        def log_message(self, *_arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["no_proxy"] = "127.0.0.1"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the shared datasets beside the checkout")
    return SHARED


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Outcome(run_main(*arguments), *capsys.readouterr())

    return run


@pytest.fixture
def refused(cli):
    """Runs a command that must fail with one error holding all the words, and must leave no run behind."""

    def run(arguments, *words):
        before = set(Path().glob("runs/*/*"))
        outcome = cli(*arguments)
        errors = [line for line in outcome.err.splitlines() if line.startswith("error: ")]
        assert (outcome.code, len(errors)) == (1, 1), outcome
        for word in words:
            assert word in errors[0]
        assert set(Path().glob("runs/*/*")) == before

    return run


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return draw_dataset(tmp_path_factory.mktemp("tiny"), {"train": 16, "val": 4})


@pytest.fixture
def in_this_process(monkeypatch):
    """Keeps a study of one job in this process, where a test can patch it, however lately its code was written."""
    monkeypatch.setattr("ioulab.study.code.Code.may_differ_from_memory", lambda *_: False)


@pytest.fixture
def own_data(tmp_path):
    """A dataset that a test may damage."""
    return draw_dataset(tmp_path / "own", {"train": 4, "val": 2})


@pytest.fixture
def quick(tiny_data):
    """The arguments of a training run that takes a second."""
    pytest.importorskip("torch")
    return ["train", "--data", tiny_data, "--img", 64, "--epochs", 1, "--noplots", "--device", "cpu"]


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The README's first command."""
    project = tmp_path_factory.mktemp("demo")
    assert run_main("train", "--hyp", "hyp.eiou.yaml", "--project", project) == 0
    return project / "exp"


@pytest.fixture(scope="session")
def demo_weights(demo_run):
    return demo_run / "weights" / "best.pt"


@pytest.fixture(scope="session")
def val_images(tiny_data):
    return tiny_data.parent / "images" / "val"


def copy_source(copy):
    """Copies what a wheel is built from into that folder."""
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    copy = copy_source(tmp_path_factory.mktemp("source"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True, capture_output=True
    )
    return next(copy.glob("dist/*.whl"))


@pytest.fixture
def installed(wheel, tmp_path):
    """Runs a command from the wheel, in a process that ends if it reaches for the network. Gives its output."""
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (tmp_path / "site/sitecustomize.py").write_text(NO_NETWORK)

    def run(*arguments):
        command, environment = (
            [sys.executable, "-m", "ioulab", *map(str, arguments)],
            {"PYTHONPATH": str(tmp_path / "site")},
        )
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run
