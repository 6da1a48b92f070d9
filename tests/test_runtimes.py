"""The back ends on devices and systems that the tests' machine lacks."""

import gc
import sys
import threading
import time
import types
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from device_checks import DeviceFaults
from test_export import needs_torchscript
from test_foreign_exports import miniature, rows_of
from tiny_networks import tiny_yaml

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.exporting.tracing import ModelToExport
from ioulab.exporting.writers import write_torchscript
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends import runtimes, torch_backend, torchscript_backend
from ioulab.inference.backends.cpu_kernels import PackedConv
from ioulab.inference.backends.onnx_backend import CPU, CUDA
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.backends.torch_threads import device_lock
from ioulab.inference.loading import open_export
from ioulab.inference.predictor import Predictor
from ioulab.models.heads.anchor import AnchorHead
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.utils.nms import NmsConfig

PIXELS = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def network_of(decode="v5", classes=2, cfg=None):
    return Network(read_model_spec(Path(cfg or tiny_yaml())), classes, decode)


def to_export(network, is_fixed, device):
    names = tuple("ab"[: network.head.classes])
    sizes = {"stride": 32, "frame": (96, 64), "is_fixed": is_fixed, "batch_size": 2 if is_fixed else None}
    return ModelToExport(
        network, ExportMeta(names, 96, "v5", None, **sizes, head_spec=network.head.spec), torch.device(device)
    )


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize(("decode", "classes", "half"), [("v3", 1, True), ("v3", 2, False), ("v5", 2, True)])
def test_the_exported_module_keeps_to_its_device(is_fixed, decode, classes, half):
    module, example = to_export(network_of(decode, classes), is_fixed, "meta").module(half)
    with DeviceFaults() as mode:
        rows = module(example)[0]
    assert not mode.faults
    assert (rows.device.type, rows.dtype, rows.shape) == ("meta", example.dtype, (2, 90, 5 + classes))


@needs_torchscript
@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize(("decode", "classes"), [("v3", 1), ("v5", 2)])
def test_a_torchscript_file_names_no_device(tmp_path, is_fixed, decode, classes):
    path = tmp_path / "best.torchscript"
    write_torchscript(path, to_export(network_of(decode, classes), is_fixed, "cpu"), False)
    with zipfile.ZipFile(path) as archive:
        assert not [name for name in archive.namelist() if name.endswith(".py") and b"cpu" in archive.read(name)]
    assert torchscript_backend.traced_device(path) is None


@needs_torchscript
def test_a_torchscript_file_that_names_its_device_runs_there(tmp_path, monkeypatch):
    network = network_of()
    network.layers[0].register_forward_hook(lambda _block, _inputs, out: out + torch.arange(1, device=out.device))
    write_torchscript(tmp_path / "best.torchscript", to_export(network, True, "cpu"), False)
    monkeypatch.setattr(torchscript_backend, "choose_device", lambda name: torch.device(name or "cuda"))
    assert open_export(tmp_path / "best.torchscript", None).device.type == "cpu"
    with pytest.raises(ValueError, match="traced for cpu"):
        open_export(tmp_path / "best.torchscript", "cuda:0")


def test_an_openvino_model_maps_no_file_and_is_freed_at_once(cli):
    path = Path(miniature("openvino", [rows_of()]))
    gc.disable()
    try:
        backend = open_export(path, None)
        if sys.platform == "linux":
            assert str(path.with_suffix(".bin").absolute()) not in Path("/proc/self/maps").read_text()
        watcher = weakref.ref(backend)
        del backend
        assert watcher() is None
    finally:
        gc.enable()


@pytest.fixture
def gpu_runtime(cli, monkeypatch):
    """Stands in for onnxruntime-gpu, whose CUDA starts only after its libraries are loaded, and with a driver."""
    real = runtimes.onnxruntime()
    state = types.SimpleNamespace(has_driver=True, is_preloaded=False, asked=None)

    class Session(real.InferenceSession):
        def __init__(self, path, options, providers, **more):
            state.asked = providers
            self.is_on_cuda = providers != [CPU] and state.is_preloaded and state.has_driver
            super().__init__(path, options, [CPU], **more)

        def get_providers(self):
            return [CUDA, CPU] if self.is_on_cuda else [CPU]

    monkeypatch.setattr(real, "InferenceSession", Session)
    monkeypatch.setattr(real, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(real, "preload_dlls", lambda: setattr(state, "is_preloaded", True))
    return state


def test_onnx_on_cuda_loads_its_libraries_first(gpu_runtime):
    backend = open_export(Path(miniature("onnx", [rows_of()])), "cuda:1")
    assert backend.description == "ONNX Runtime, cuda"
    assert gpu_runtime.asked[0] == (CUDA, {"device_id": 1})


def test_onnx_never_runs_on_the_cpu_when_cuda_was_asked_for(gpu_runtime, refused, val_images):
    gpu_runtime.has_driver = False
    path = miniature("onnx", [rows_of()])
    refused(["detect", "--weights", path, "--source", val_images, "--device", 0], "could not start CUDA")
    assert open_export(Path(path), None).description == "ONNX Runtime, cpu"


def test_the_steps_to_onnxruntime_gpu_remove_both_packages_first(refused, monkeypatch, val_images):
    detect = ["detect", "--weights", miniature("onnx", [rows_of()]), "--source", val_images]
    monkeypatch.setattr(runtimes.onnxruntime(), "get_available_providers", lambda: [CPU])
    refused([*detect, "--device", 0], "pip uninstall -y onnxruntime onnxruntime-gpu", "pip install onnxruntime-gpu")
    monkeypatch.setitem(sys.modules, "onnxruntime", types.ModuleType("onnxruntime"))  # what removing just one leaves
    refused(detect, "pip uninstall -y onnxruntime onnxruntime-gpu")


def test_threads_take_turns_on_mps(monkeypatch):
    inside = set()
    crowds = []

    def visit():
        inside.add(threading.get_ident())
        time.sleep(0.01)
        crowds.append(len(inside))
        inside.discard(threading.get_ident())

    def watched(function):
        return lambda *arguments: (visit(), function(*arguments))[1]

    backends = [TorchBackend(network_of(), torch.device("cpu")) for _ in range(2)]
    monkeypatch.setattr(torch_backend, "device_lock", lambda _: device_lock(torch.device("mps")))
    monkeypatch.setattr(torch_backend, "network_input", watched(torch_backend.network_input))  # in the first stage
    monkeypatch.setattr(AnchorHead, "candidates", watched(AnchorHead.candidates))  # in the second
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda backend: backend.candidates(backend.forward(PIXELS), (64, 64), 0.1), backends * 4))
    assert crowds == [1] * 16


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_network_takes_its_devices_layout(monkeypatch, layout):
    monkeypatch.setattr(torch_backend, "memory_format", lambda _: layout)
    network = network_of().to(memory_format=torch.channels_last)
    kernel = TorchBackend(network, torch.device("meta")).network.layers[1].conv.weight
    assert kernel.is_contiguous(memory_format=layout)


def fails(*_arguments):
    raise RuntimeError("no such overload")


BROKEN_OPERATORS = {
    "missing": {},
    "packing fails": {"_reorder_convolution_weight": fails},
    "call fails": {
        "_reorder_convolution_weight": lambda weight, *_: weight,
        "_convolution_pointwise": types.SimpleNamespace(default=fails),
    },
    "wrong result": {
        "_reorder_convolution_weight": lambda weight, *_: weight,
        "_convolution_pointwise": types.SimpleNamespace(default=lambda *_: torch.ones(1)),
    },
}


@pytest.mark.parametrize("case", BROKEN_OPERATORS)
def test_plain_convolutions_stand_in_for_torchs_private_ones(monkeypatch, case):
    network = network_of()
    expected = TorchBackend(network, torch.device("cpu")).forward(PIXELS)
    monkeypatch.setattr(torch.ops, "mkldnn", types.SimpleNamespace(**BROKEN_OPERATORS[case]))
    backend = TorchBackend(network, torch.device("cpu"))
    assert not any(isinstance(module, PackedConv) for module in backend.network.modules())
    assert torch.allclose(backend.forward(PIXELS), expected, atol=1e-4)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs x86")
def test_every_convolution_is_packed_on_x86():
    backend = TorchBackend(network_of(cfg="yolov5n.yaml"), torch.device("cpu"))
    assert sum(isinstance(module, PackedConv) for module in backend.network.modules()) == 57


@pytest.mark.parametrize(
    ("has_openmp", "limit", "images", "runs_here"),
    [(True, None, 4, False), (False, None, 4, True), (True, 1, 4, True), (True, None, 1, True)],
    ids=["in parallel", "without OpenMP", "limited to one", "a single batch"],
)
def test_which_threads_run_the_batches(monkeypatch, has_openmp, limit, images, runs_here):
    monkeypatch.setattr(torch.backends.openmp, "is_available", lambda: has_openmp)
    monkeypatch.setattr(torch_backend.TorchThreads, "take_share", lambda *_: None)
    backend = TorchBackend(network_of(), torch.device("cpu"))
    backend.threads = 4
    predictor = Predictor(backend, InputGeometry.square(64), NmsConfig(0.25, 0.45, 10), max_parallel_batches=limit)
    inputs = [(index, predictor.prepare(PIXELS[0], (64, 64))) for index in range(images)]
    threads = []
    results = predictor.predict(inputs, 1, lambda *_: threads.append(threading.get_ident()))
    assert [index for index, _ in results] == list(range(images))
    assert [thread == threading.get_ident() for thread in threads] == [runs_here] * images
