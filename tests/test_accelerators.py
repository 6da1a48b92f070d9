import json
from pathlib import Path

import pytest
import torch
from conftest import DEVICES, tensors_of
from test_detection_losses import loss_of, make_loss, random_batch
from torch.utils._python_dispatch import TorchDispatchMode

from ioulab.config.options.training import TrainOptions
from ioulab.training.job import open_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("written", [{"loss": "v3"}, {"loss": "v4"}, {"box_loss": "focal_eiou"}, {"box_loss": "wiou3"}])
def test_the_loss_equals_the_cpus(device, written):
    raw, targets = random_batch(0)
    on_cpu, there = (
        loss_of(make_loss(64, **written).to(logits.device), logits, targets).terms.cpu()
        for logits in (raw, raw.to(device))
    )
    torch.testing.assert_close(there, on_cpu, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--precision", "float16"],
        ["--cache", "ram"],
        ["--compile"],
        ["--optimizer=SGD", "--epochs=60"],
        ["--batch=-1", "--epochs=200"],
    ],
)
def test_the_shapes_are_learnt_and_the_cpu_agrees(cli, device, flags):
    assert cli("train", "--device", device, *flags).code == 0
    assert cli("val", "--device", "cpu").code == cli("detect", "--device", device, "--half").code == 0
    there, on_cpu = (json.loads(Path(f"runs/{job}/exp/metrics.json").read_text())["AP50"] for job in ("train", "val"))
    assert there >= 0.8
    assert on_cpu == pytest.approx(there, abs=0.01)


class ReadBacks(TorchDispatchMode):
    """The operations that would make a GPU wait."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        masked = function.__name__.startswith("index") and any(
            getattr(index, "dtype", None) is torch.bool for part in args if isinstance(part, list) for index in part
        )
        if masked or function.__name__.startswith(("_local_scalar_dense", "nonzero", "masked_select", "_unique")):
            self.seen.add(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("hyp", [{"loss": "v3"}, {"box_loss": "focal_eiou + wiou3", "mixup": 1}, {"recipe": "yolov5"}])
def test_a_step_reads_nothing_back(cli, tiny_data, hyp):
    trainer = open_run(TrainOptions(data=tiny_data, imgsz=64, hyp=hyp, cache="device", batch_size=8)).trainer
    with ReadBacks() as reads:
        for step, batch in enumerate(trainer.loader.batches(0)):
            trainer.train_step(batch, step)
    assert not reads.seen


def test_the_network_and_the_renderer_trace_whole_and_train_the_same(cli, quick, monkeypatch):
    command, compile_ = [*quick, "--cache", "device", "--precision", "float32"], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="eager", fullgraph=True))
    assert cli(*command, "--compile").err == cli(*command).err == ""
    traced, plain = (torch.load(f"runs/train/{name}/weights/last.pt")["tensors"] for name in ("exp", "exp2"))
    torch.testing.assert_close(traced, plain, atol=0.01, rtol=0.01)


def test_a_failure_to_compile_costs_one_line(cli, quick, monkeypatch):
    def failing(function, **_options):
        return lambda *arguments: [function(*arguments), 1 / 0]

    monkeypatch.setattr(torch, "compile", failing)
    assert cli(*quick, "--compile").err == "warning: Compiling failed, so training runs without it: division by zero\n"
    cli(*quick)
    assert tensors_of("runs/train/exp/weights/last.pt") == tensors_of("runs/train/exp2/weights/last.pt")


def test_compiling_happens_under_the_runs_own_torch_settings(cli, quick, monkeypatch):
    seen = set()

    def recording(function, **_options):
        def forward(*arguments):
            seen.add((torch.get_num_threads(), torch.backends.cudnn.benchmark))
            return function(*arguments)

        return forward

    monkeypatch.setattr(torch, "compile", recording)
    assert cli(*quick, "--compile", "--threads", 3).code == 0
    assert seen == {(3, True)}
