"""The default recipe's own logic, against its definition in docs/training.md."""

import copy
import math
from pathlib import Path

import pytest
import torch
from conftest import ROOT, tensors_of

import ioulab
from ioulab.config.hyp import build_hyp
from ioulab.config.options.training import TrainOptions
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.training.ema import ModelEMA
from ioulab.training.history import History
from ioulab.training.job import open_run
from ioulab.training.optimizer import Optimizer
from ioulab.training.schedule import Schedule, StepSchedule


@pytest.fixture
def network():
    return Network(read_model_spec(Path("yolov5n.yaml")), 1, "v5")


@pytest.mark.parametrize(("epochs", "strength"), [(3, 0.5), (10, 0.5), (math.sqrt(600), 0.75), (60, 1), (300, 1)])
def test_augmentation_grows_with_the_length_of_the_run(epochs, strength):
    augment = build_hyp({}).fitted(epochs, 200, pretrained=False).augment
    assert (augment.scale, augment.hsv_s, augment.hsv_v) == pytest.approx([strength * gain for gain in (0.5, 0.7, 0.4)])


@pytest.mark.parametrize(("epochs", "images", "lr0"), [(1, 4, 0.005), (16, 400, 0.08 / 80), (100, 10_000, 0.0003)])
def test_the_fine_tuning_learning_rate_falls_with_the_steps(epochs, images, lr0):
    assert build_hyp({}).fitted(epochs, images, pretrained=True).recipe.lr0 == lr0
    assert build_hyp({}).fitted(epochs, images, pretrained=False).recipe.lr0 == 0.02
    assert build_hyp({"lr0": 0.1}).fitted(epochs, images, pretrained=True).recipe.lr0 == 0.1
    assert build_hyp({"recipe": "yolov5"}).fitted(epochs, images, pretrained=True).recipe.lr0 == 0.01


def test_the_fast_schedule_warms_up_holds_and_falls_to_zero():
    schedule = Schedule(build_hyp({}).recipe, epochs=20, steps_per_epoch=50, batch_size=8)
    factors = [schedule.at(step).lr_factor for step in (0, 24, 50, 300, 650, 999)]
    assert factors == pytest.approx([1 / 51, 25 / 51, 1, 1, 0.5, 1 / 700])
    assert {schedule.at(step)[1:] for step in range(1000)} == {(0, 0.8, 1)}


def test_the_cosine_schedule_is_torchs():
    schedule = Schedule(build_hyp({"cos_lr": True, "lr_hold": 0, "warmup_epochs": 0}).recipe, 2, 10, 8)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    for step in range(20):
        assert schedule.at(step).lr_factor == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_the_ema_follows_its_ramp(network):
    ema = ModelEMA(network, 0.9)
    ema.updates = 1999
    weight = network.layers[0].conv.weight
    before = weight.detach().clone()
    with torch.no_grad():
        weight += 1
    network.layers[0].norm.running_mean += 1
    ema.update()
    moved = 1 - 0.9 * (1 - 1 / math.e)
    torch.testing.assert_close(ema.network.layers[0].conv.weight, before + moved)
    assert ema.network.layers[0].norm.running_mean.tolist() == pytest.approx([moved] * 16)
    assert ModelEMA(network, 0).network is network


@pytest.mark.parametrize("name", ["Muon", "SGD", "AdamW"])
def test_weight_decay_shrinks_kernels_and_leaves_biases_and_norms(network, name):
    recipe = build_hyp({"optimizer": name, "weight_decay": 0.5}).recipe
    before = copy.deepcopy(network).state_dict()
    optimizer = Optimizer(network, recipe, 1, torch.float32)
    optimizer.backward(0 * sum(parameter.sum() for parameter in network.parameters()))
    optimizer.step(StepSchedule(1, 0, 0.9, 1))
    for key, parameter in network.named_parameters():
        assert parameter.norm() < before[key].norm() if parameter.ndim > 1 else torch.equal(parameter, before[key])


def test_clipping_bounds_the_step(network):
    recipe = build_hyp({"optimizer": "SGD", "lr0": 1, "clip_norm": 0.5}).recipe
    before = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    optimizer = Optimizer(network, recipe, 1, torch.float32)
    optimizer.backward(sum(parameter.sum() for parameter in network.parameters()))
    optimizer.step(StepSchedule(1, 0, 0.5, 1))
    step = torch.nn.utils.parameters_to_vector(network.parameters()) - before
    assert step.double().norm().item() == pytest.approx(0.5 * (1 + 0.5), rel=1e-2)  # Nesterov's first step
    assert (step < 0).all()


def test_new_layers_get_the_learning_rate_of_a_run_from_scratch(cli, tiny_data):
    first = ioulab.train(data=tiny_data, imgsz=64, epochs=1, noplots=True)
    Path("model.yaml").write_text((ROOT / "models/yolov5n-se.yaml").read_text().replace("SE, []", "Conv, [1024, 5]"))
    trainer = open_run(TrainOptions(data=tiny_data, imgsz=64, weights=first.last, cfg=Path("model.yaml"))).trainer
    loaded, new = trainer.optimizer.optimizers[1].param_groups
    assert new["params"] == [trainer.network.layers[10].conv.weight]
    assert (loaded["peak_lr"], new["peak_lr"]) == (pytest.approx(0.08 / math.sqrt(100 * 16)), 0.02)


def test_a_new_head_starts_at_the_datas_own_rates(cli, tiny_data):
    run = open_run(TrainOptions(data=tiny_data, imgsz=64, hyp={"loss": "v3"}, batch_size=16, precision="float32"))
    network = run.trainer.network
    batch = next(run.data.loader.batches(0))
    raw = network(batch.pixels.permute(0, 3, 1, 2) / 255).detach()
    positives = len(run.trainer.criterion.assign(network.head.read(raw, batch.size), batch.targets).slots)
    assert raw[..., 4].sigmoid().sum().item() == pytest.approx(positives + 9 * 0.5, rel=1e-3)
    classes = torch.tensor([class_id for record in run.data.dataset.splits["train"] for class_id in record.classes])
    counts = classes.bincount() + 1
    torch.testing.assert_close(raw[0, 0, 5:].sigmoid(), counts / counts.sum())


def test_best_pt_holds_the_best_epochs_weights_when_that_is_not_the_last(cli, quick, monkeypatch):
    history = History(("box",), [{"metrics/mAP_0.5": 0.9, "metrics/mAP_0.5:0.95": ap} for ap in (0.1, 0.3, 0.3, 0.2)])
    assert history.best_epoch() == 2
    monkeypatch.setattr(History, "best_epoch", lambda history: min(len(history.rows) - 1, 1))
    assert "best.pt, from epoch 2" in cli(*quick, "--epochs", 3, "--save-period", 1).out
    best, second, last = (tensors_of(f"runs/train/exp/weights/{name}.pt") for name in ("best", "epoch1", "last"))
    assert best == second != last
