"""What can be shown of the GPU paths on a machine that has no GPU."""

import contextlib
import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from device_checks import META, CachingAllocator, DeviceFaults, ReadBacks, tensors_in
from tiny_networks import INSERTED_BLOCKS, YOLO26, tiny_anchor_free_yaml

import ioulab
from ioulab.checkpoints.checkpoint import Checkpoint, save_checkpoint
from ioulab.config.hyp import build_hyp
from ioulab.config.options.detection import DetectOptions
from ioulab.config.options.training import TrainOptions
from ioulab.errors import memory_advice
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.predictor import Predictor
from ioulab.study import capacity
from ioulab.system import devices
from ioulab.training import auto_settings as automatic
from ioulab.training.ddp import SINGLE_PROCESS, backend_for
from ioulab.training.initial_weights import initial_network
from ioulab.training.inputs import TrainingData, read_inputs
from ioulab.training.job import open_run, start_run
from ioulab.training.resolve import resolve_spec
from ioulab.utils.box_loss import BoxLoss
from ioulab.utils.iou import BOX_LOSSES, Constants

CUDA = torch.device("cuda")


@pytest.fixture
def run_on_meta(cli, tiny_data, monkeypatch):
    """Opens a run whose device is meta. Torch has no autocast and no fused optimizer for that."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    for name in ("Adam", "AdamW"):
        optimizer = getattr(torch.optim, name)
        monkeypatch.setattr(torch.optim, name, lambda *a, build=optimizer, **k: build(*a, **k | {"fused": False}))

    def open_on_meta(hyp, cache, cfg=None):
        options = TrainOptions(data=tiny_data, imgsz=64, precision="float32", batch_size=16, cache=cache, cfg=cfg)
        inputs = read_inputs(tiny_data, None, skip_bad=False, single_cls=False)
        spec = resolve_spec(options, build_hyp(hyp), inputs, torch.device("cpu"))
        return start_run(spec.with_settings(device="meta"), inputs, lambda: Path("run"))

    return open_on_meta


def test_planted_device_faults_are_caught():
    with DeviceFaults() as mode:
        with contextlib.suppress(RuntimeError):
            torch.cat((torch.ones(2, device=META), torch.ones(2)))
        torch.from_numpy(np.ones(2)).to(META)
        torch.ones(2, device=META)[torch.tensor([0])] * torch.tensor(2.0)
    assert mode.faults == ["aten.cat.default mixes devices", "aten._to_copy.default uses float64"]


@pytest.mark.parametrize(
    ("hyp", "cache"),
    [
        ({"loss": "v3", "mixup": 1}, "device"),
        ({"loss": "v4", "box_loss": "wiou3", "fl_gamma": 1, "obj_pw": 2, "optimizer": "Adam"}, "ram"),
        ({"recipe": "yolov5", "box_loss": "focal_eiou", "nominal_batch": 16}, "device"),
    ],
)
def test_the_renderer_the_step_and_the_validator_keep_to_one_device(run_on_meta, hyp, cache):
    with DeviceFaults() as mode:
        run = run_on_meta(hyp, cache)
        run.trainer.train_epoch(0)
        run.validator.validate(run.trainer.ema.network)
    assert mode.faults == []
    assert mode.operations > 1000


@pytest.mark.parametrize(
    ("keys", "hyp"), [({}, {"box_loss": "focal_eiou"}), (YOLO26, {"box_loss": "wiou3", "fl_gamma": 1})]
)
def test_the_anchor_free_step_reads_nothing_back_and_it_and_the_validator_keep_to_one_device(run_on_meta, keys, hyp):
    with DeviceFaults() as mode:
        run = run_on_meta({"loss": "v8", **hyp}, "device", tiny_anchor_free_yaml(*INSERTED_BLOCKS, **keys))
        run.validator.validate(run.trainer.ema.network)
    with ReadBacks() as step:
        run.trainer.train_step(next(run.data.loader.batches(0)), 0)
    assert mode.faults == step.faults == []
    assert step.operations > 1000


@pytest.mark.parametrize(("half", "is_anchor_free"), [(False, False), (True, False), (True, True)])
def test_the_predictor_keeps_to_one_device(cli, tiny_data, half, is_anchor_free):
    cfg = tiny_anchor_free_yaml() if is_anchor_free else None
    network = open_run(TrainOptions(data=tiny_data, imgsz=64, device="cpu", cfg=cfg)).trainer.network
    with DeviceFaults() as mode:
        backend = TorchBackend(network, META, half)
        predictor = Predictor(backend, InputGeometry.square(64, 64), DetectOptions().nms_config(None), augment=True)
        tiles = predictor.prepare(np.zeros((64, 100, 3), np.uint8), (100, 64))
        assert len(list(predictor.predict([(None, tiles)]))) == 1
    assert mode.faults == []
    assert mode.operations > 100


@pytest.mark.parametrize("pairs", [0, 5])
def test_every_box_loss_keeps_to_one_device(pairs):
    with DeviceFaults() as mode:
        for name in BOX_LOSSES:
            pred = torch.empty(pairs, 4, device=META, requires_grad=True)
            losses = BoxLoss(name, Constants())(pred, pred.detach(), (64, 64), torch.empty(pairs, 3, device=META))
            losses.loss.sum().backward()
    assert mode.faults == []


def test_a_checkpoint_holds_only_cpu_tensors(run_on_meta):
    with DeviceFaults():
        run = run_on_meta({"box_loss": "wiou3", "ema_decay": 0.9}, "ram")
        run.trainer.train_epoch(0)
        save_checkpoint(
            Path("last.pt"),
            Checkpoint(("a", "b", "c"), 64, "", None, network=run.trainer.network),
            {"trainer": run.trainer.state_dict()},
        )
    assert {tensor.device.type for tensor in tensors_in(torch.load("last.pt"))} == {"cpu"}


@pytest.fixture
def small_gpu(monkeypatch):
    """Makes the CPU's runs choose their batch by a mock GPU's free memory."""
    allocator = CachingAllocator(capacity=130_000_000)
    monkeypatch.setattr(torch.cuda, "mem_get_info", allocator.mem_get_info)
    monkeypatch.setattr(torch.cuda, "empty_cache", allocator.empty_cache)
    for module in (automatic, capacity):
        monkeypatch.setattr(module, "free_memory", lambda _device: devices.free_memory(CUDA))
    with allocator:
        yield allocator


@pytest.mark.slow
def test_a_study_accepts_the_batch_that_it_chose(cli, tiny_data, small_gpu):
    flags = ["--data", tiny_data, "--img", 160, "--epochs", 1, "--precision", "float32", "--device", "cpu", "--noplots"]
    outcome = cli("compare", *flags, "--box-loss", "ciou", "--seeds", 2, "--jobs", 1)
    assert outcome.code == 0, outcome.err
    assert 0.6 * small_gpu.capacity < small_gpu.peak <= small_gpu.capacity


@pytest.mark.slow
def test_a_notebook_can_train_twice(cli, tiny_data, small_gpu):
    for _ in range(2):
        ioulab.train(data=tiny_data, imgsz=160, epochs=1, precision="float32", batch_size=8, device="cpu", noplots=True)
    assert 0.6 * small_gpu.capacity < small_gpu.peak <= small_gpu.capacity


def test_setting_a_run_up_puts_no_images_on_the_device(cli, tiny_data):
    inputs = read_inputs(tiny_data, None, skip_bad=False, single_cls=False)
    spec = resolve_spec(
        TrainOptions(data=tiny_data, imgsz=64, cache="device"), build_hyp({}), inputs, torch.device("cpu")
    )
    data = TrainingData.build(spec, inputs)
    initial_network(spec, inputs, data)
    assert "device_renderer" not in vars(data.loader)


@pytest.fixture
def nvidia(monkeypatch):
    """A machine with NVIDIA's driver, whose GPU and build of torch a test describes."""

    def install(torch_cuda, capability=None):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(shutil, "which", lambda name: name)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(capability is not None))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _device: "Tesla P100")

    return install


@pytest.mark.parametrize(
    ("torch_cuda", "capability", "cause"),
    [(None, None, "built without CUDA"), ("13.0", None, "Update the driver"), ("13.0", (6, 0), "no kernels for the")],
)
def test_a_gpu_that_torch_cannot_use_is_explained(nvidia, caplog, torch_cuda, capability, cause):
    nvidia(torch_cuda, capability)
    assert devices.choose_device(None).type == devices.several_devices(None)[0].type == "cpu"
    assert cause in caplog.text
    with pytest.raises(ioulab.IoULabError, match=cause):
        devices.choose_device("cuda:0")


def test_a_working_gpu_and_one_that_was_turned_off_need_no_word(nvidia, caplog, monkeypatch):
    nvidia("13.0", (8, 6))
    assert devices.choose_device(None) == CUDA
    nvidia("13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(None).type == "cpu"
    assert not caplog.records


def test_a_run_from_an_a100_resumes_on_a_t4_in_float16(cli, tiny_data, nvidia):
    from ioulab.training.resume import on_this_machine

    saved = open_run(TrainOptions(data=tiny_data, imgsz=64, device="cpu")).settings
    saved = dataclasses.replace(saved, device="cuda", precision="bfloat16", compile=True)
    nvidia("13.0", (7, 5))
    resumed = on_this_machine(saved, TrainOptions(resume="latest", compile="off"), SINGLE_PROCESS)
    assert (resumed.device, resumed.precision, resumed.compile) == ("cuda", "float16", False)


@pytest.mark.parametrize(
    ("platform", "device", "variable", "is_channels_last"),
    [
        ("linux", "cuda", "", True),
        ("win32", "cpu", "", True),
        ("darwin", "mps", "", False),
        ("win32", "cuda", "", False),
        ("win32", "cuda", "1", True),
        ("linux", "cpu", "0", False),
    ],
)
def test_channels_last_is_used_only_where_it_is_safe(monkeypatch, platform, device, variable, is_channels_last):
    monkeypatch.setenv("IOULAB_CHANNELS_LAST", variable)
    monkeypatch.setattr(sys, "platform", platform)
    assert (devices.memory_format(torch.device(device)) is torch.channels_last) == is_channels_last


def test_without_channels_last_no_convolution_gets_that_layout(cli, quick, monkeypatch):
    layouts = set()
    convolve = torch.nn.functional.conv2d

    def recording(features, weight, *arguments):
        layouts.add(features.is_contiguous() and weight.is_contiguous())
        return convolve(features, weight, *arguments)

    monkeypatch.setenv("IOULAB_CHANNELS_LAST", "0")
    monkeypatch.setattr(torch.nn.functional, "conv2d", recording)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert cli(*quick).code == 0
    assert layouts == {True}


@pytest.mark.slow
def test_a_run_resumes_in_another_layout_to_nearly_the_same_weights(cli, tiny_data, monkeypatch):
    settings = {"data": tiny_data, "imgsz": 64, "epochs": 2, "optimizer": "AdamW", "precision": "float32"}
    settings |= {"batch_size": 16, "device": "cpu", "noplots": True}
    whole = ioulab.train(**settings)
    with pytest.raises(SystemExit):
        ioulab.train(on_epoch=lambda row: sys.exit(), **settings)
    monkeypatch.setenv("IOULAB_CHANNELS_LAST", "0")
    resumed = ioulab.train(resume=True)
    expected, found = (torch.load(run.last)["tensors"]["rows.1.conv.weight"] for run in (whole, resumed))
    assert (found - expected).abs().mean() < 1e-5


def test_ranks_use_gloo_where_torch_has_no_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert (backend_for(CUDA), backend_for(torch.device("cpu"))) == ("nccl", "gloo")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert backend_for(CUDA) == "gloo"


@pytest.mark.parametrize(
    "message",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 1 bytes.",
        "DefaultCPUAllocator: can't allocate memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "MPS backend out of memory",
        "OpenCV(5.0.0) error: (-4:Insufficient memory) Failed to allocate 1 bytes",
    ],
)
def test_every_way_of_running_out_of_memory_names_only_the_commands_own_flags(message):
    with pytest.raises(ioulab.IoULabError, match=r"^out of memory\. To go on, lower --imgsz, or close other"):  # noqa: SIM117
        with memory_advice(DetectOptions()):
            raise RuntimeError(message)
