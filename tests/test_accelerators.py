import json
from pathlib import Path

import pytest
import torch
from test_detection_losses import make_loss, random_batch

DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("written", [{"loss": "v3"}, {"loss": "v4"}, {"box_loss": "focal_eiou"}, {"box_loss": "wiou3"}])
def test_the_loss_equals_the_cpus(device, written):
    raw, targets = random_batch(0)
    on_cpu, there = (
        make_loss(64, **written)(logits, targets, (64, 64)).terms.cpu() for logits in (raw, raw.to(device))
    )
    torch.testing.assert_close(there, on_cpu, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", [[], ["--precision", "float16"], ["--batch", "-1", "--epochs", "200"]])
def test_the_shapes_are_learnt_and_the_cpu_agrees(cli, device, flags):
    assert cli("train", "--device", device, *flags).code == 0
    assert cli("val", "--device", "cpu").code == cli("detect", "--device", device, "--half").code == 0
    there, on_cpu = (json.loads(Path(f"runs/{job}/exp/metrics.json").read_text())["AP50"] for job in ("train", "val"))
    assert there >= 0.8
    assert on_cpu == pytest.approx(there, abs=0.01)
