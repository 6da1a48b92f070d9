import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import ROOT, table, tensors_of, wait_for
from tiny_networks import YOLO26, random_checkpoint, tiny_anchor_free_yaml

import ioulab
from ioulab.config.options.training import TrainOptions
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.training.ddp import STORE_VARIABLE, DistContext, convert_to_sync_batchnorm, device_of_rank
from ioulab.training.job import open_run

pytestmark = pytest.mark.slow
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def start(*words, env=None):
    return subprocess.Popen(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)


def finish(process, code=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == code, output
    return output


def test_the_ranks_together_see_one_processes_batches(cli, tiny_data):
    loader = open_run(TrainOptions(data=tiny_data, imgsz=64, device="cpu")).data.loader
    for whole, *parts in zip(
        loader.batches(1), *(loader.batches(1, DistContext(own, 3)) for own in range(3)), strict=True
    ):
        for own, part in enumerate(parts):
            assert torch.equal(part.pixels, whole.pixels[own::3])
            assert np.array_equal(part.targets.boxes, whole.targets.boxes[whole.targets.images % 3 == own])


def test_three_ranks_with_uneven_shares_step_as_one_does_and_count_each_image_once(cli, quick, demo_weights):
    # With BatchNorm held still and a loss that is a sum, sharing the batch changes nothing but rounding.
    Path("hyp.yaml").write_text("loss: v4\noptimizer: SGD\nlr0: 0.001\nclip_norm: 0")
    flags = [*quick[1:], "--img", 128, "--hyp", "hyp.yaml", "--weights", demo_weights, "--freeze", 24, "--batch", 8]
    flags += ["--precision", "float32"]
    cli("train", *flags, "--name", "one")
    output = finish(start(*TORCHRUN, "--nproc-per-node", 3, ROOT / "train.py", *flags, "--name", "three"))
    assert output.count("Results saved") == 1
    assert sorted(path.name for path in Path("runs/train").iterdir()) == ["one", "three"]
    first, one, three = (
        torch.load(path)["tensors"] for path in (demo_weights, *sorted(Path().glob("runs/*/*/weights/last.pt")))
    )
    for key in (key for key in one if key.startswith("head") and key.endswith("weight")):
        assert (three[key] - one[key]).norm() <= 1e-3 * (one[key] - first[key]).norm()
    shared, alone = (
        json.loads(Path("runs/train/three/metrics.json").read_text()),
        ioulab.val("runs/train/three/weights/best.pt"),
    )
    assert (shared["images"], shared["AP"]) == (4, pytest.approx(alone.metrics.coco["AP"], abs=1e-4))


def test_two_ranks_train_both_anchor_free_heads_as_one_does(cli, quick, own_data):
    # The ranks get alike images, so each one's own sum of weights and its BatchNorm statistics are the whole batch's.
    for kind in ("images", "labels"):
        first, *others = sorted((own_data.parent / kind / "train").iterdir())
        for path in others:
            shutil.copy(first, path)
    plain = dict.fromkeys(("mosaic", "scale", "translate", "fliplr", "hsv_h", "hsv_s", "hsv_v"), 0)
    Path("hyp.yaml").write_text(json.dumps({"optimizer": "SGD", "lr0": 0.001, "clip_norm": 0, **plain}))
    weights = random_checkpoint(tiny_anchor_free_yaml(**YOLO26), decode="v8")
    flags = [*quick[1:], "--data", own_data, "--hyp", "hyp.yaml", "--weights", weights, "--batch", 4]
    flags += ["--precision", "float32"]
    ranks = []
    for rank in "01":  # started by hand, as a launcher would spend seconds on importing torch
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        environment = os.environ | place | {STORE_VARIABLE: str(Path("store").absolute())}
        ranks.append(start(sys.executable, ROOT / "train.py", *flags, "--name", "two", env=environment))
    cli("train", *flags, "--name", "one")
    for process in ranks:
        finish(process)
    first, alone, shared = (
        torch.load(path)["tensors"] for path in (weights, *sorted(Path().glob("runs/*/*/weights/last.pt")))
    )
    for key in ("rows.0.conv", "head.levels.0.towers.box.2", "head.levels.0.one_to_one.box.2"):
        step = (alone[f"{key}.weight"] - first[f"{key}.weight"]).norm()
        assert (shared[f"{key}.weight"] - alone[f"{key}.weight"]).norm() < 0.01 * step


def test_a_dead_rank_ends_the_run_which_resumes_with_as_many_or_fewer(cli, quick):
    Path("hyp.yaml").write_text("recipe: yolov5\nbox_loss: wiou3")
    train = [sys.executable, ROOT / "train.py", *quick[1:], "--hyp", "hyp.yaml", "--epochs", 12, "--device", "cpu,cpu"]
    finish(start(*train, "--name", "whole"))
    with start(*train, "--name", "cut") as process:
        wait_for(lambda: Path("runs/train/cut/results.csv").exists() and table("runs/train/cut/results.csv"), process)
        ranks = psutil.Process(process.pid).children()
        next(one for one in ranks if one.environ().get("RANK") == "1").kill()
        output = finish(process, 1)
    assert "rank 1 was ended by SIGKILL" in output
    assert "Traceback" not in output
    assert len(table("runs/train/cut/results.csv")) < 12
    shutil.copytree("runs/train/cut", "runs/train/alone")
    finish(start(*train[:2], "--resume", "runs/train/cut", "--device", "cpu,cpu"))
    assert tensors_of("runs/train/cut/weights/last.pt") == tensors_of("runs/train/whole/weights/last.pt")
    assert cli("train", "--resume", "runs/train/alone").code == 0
    assert len(table("runs/train/alone/results.csv")) == 12


def test_a_script_trains_twice_and_ranks_with_other_files_are_refused(cli, tiny_data, own_data):
    Path("script.py").write_text(
        "import os, sys, ioulab\n"
        "for data in (sys.argv[1], sys.argv[1], sys.argv[1 + int(os.environ['RANK'])]):\n"
        "    ioulab.train(data=data, imgsz=64, epochs=1, device='cpu', noplots=True)\n"
    )
    assert "rank 1 has read another dataset" in finish(
        start(*TORCHRUN, "--nproc-per-node", 2, "script.py", tiny_data, own_data), 1
    )
    assert len(list(Path().glob("runs/train/*/metrics.json"))) == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_ranks_end_with_their_launcher(cli, quick, number):
    with start(
        sys.executable, ROOT / "train.py", *quick[1:], "--epochs", 9999, "--patience", 0, "--device", "cpu,cpu"
    ) as process:
        wait_for(Path("runs/train/exp/weights/best.pt").exists, process)
        process.send_signal(number)
        output = process.communicate(timeout=30)[0]  # which ends when the last rank has
    assert "Traceback" not in output
    assert output.count("interrupted") == (number == signal.SIGINT)


def test_synchronised_norms_keep_the_weights_names_and_the_outputs():
    network, images = Network(read_model_spec(Path("yolov5n.yaml")), 2, "v5").eval(), torch.rand(1, 3, 64, 64)
    keys, expected = list(network.state_dict()), network(images)
    convert_to_sync_batchnorm(network)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
    assert list(network.state_dict()) == keys
    assert torch.allclose(network.fused()(images), expected, atol=1e-4)


def test_each_rank_gets_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (8, 0))
    assert str(device_of_rank(None, 1, 2)) == "cuda:1"
    assert str(device_of_rank(TrainOptions(device="2, 3").device, 1, 2)) == "cuda:3"
    with pytest.raises(ioulab.IoULabError, match="need a GPU each"):
        device_of_rank("cuda:0", 1, 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_cards_with_synchronised_norms(cli, quick):
    assert "BatchNorm sees the whole batch" in finish(
        start(sys.executable, ROOT / "train.py", *quick[1:], "--device", "0,1", "--sync-bn")
    )


def test_mistakes_are_refused(refused, quick):
    refused([*quick, "--device", "0,0"], "once")
    refused([*quick, "--local_rank", 0], "torchrun")
    refused(["val", "--device", "0,1"], "not one device")
