import copy
import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from conftest import ROOT, tensors_of
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ioulab.checkpoints.checkpoint import load_checkpoint
from ioulab.config.hyp import build_hyp
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.training.muon import Muon
from ioulab.training.optimizer import Optimizer
from ioulab.training.schedule import Schedule, StepSchedule

pytestmark = pytest.mark.slow
SHIPPED = {
    "v3": "v3, xy_loss bce",
    "v4": "v4, box_loss ciou",
    "focal-eiou": "v5, box_loss focal_eiou",
    **{name: f"v5, box_loss {name}" for name in ("iou", "giou", "diou", "ciou", "eiou")},
}
RUN = Path("runs/train/exp")
YOLOV5_COLUMNS = (
    "epoch,train/box_loss,train/obj_loss,train/cls_loss,metrics/precision,metrics/recall,metrics/mAP_0.5,"
    "metrics/mAP_0.5:0.95,val/box_loss,val/obj_loss,val/cls_loss,x/lr0,x/lr1,x/lr2,"
)


def results(run=RUN):
    return list(csv.DictReader((run / "results.csv").read_text().splitlines()))


def test_the_first_command_learns_the_drawn_shapes(demo_run):
    assert json.loads((demo_run / "metrics.json").read_text())["AP50"] >= 0.8


def test_the_run_folder_is_yolov5s(demo_run):
    pictures = "results.png labels.jpg train_batch0.jpg val_batch0_labels.jpg val_batch0_pred.jpg PR_curve.png"
    for name in (*pictures.split(), "F1_curve.png", "confusion_matrix.png", "weights/best.pt", "weights/last.pt"):
        assert (demo_run / name).stat().st_size > 1000
    assert (demo_run / "results.csv").read_text().startswith(YOLOV5_COLUMNS)
    settings = yaml.safe_load((demo_run / "opt.yaml").read_text())
    assert None not in settings.values()
    assert settings["versions"]["torch"] in torch.__version__
    logged = EventAccumulator(str(demo_run)).Reload().Scalars("metrics/mAP_0.5")
    assert [one.value for one in logged] == pytest.approx([float(row["metrics/mAP_0.5"]) for row in results(demo_run)])
    assert [one.step for one in logged] == list(range(settings["epochs"]))


def test_each_shipped_hyp_file_trains_its_own_loss(cli, quick):
    stems = set()
    for name, description in SHIPPED.items():
        outcome = cli(*quick, "--hyp", f"hyp.{name}.yaml", "--name", name)
        assert outcome.out.splitlines()[1].startswith(f"Loss: {description}")
        model = load_checkpoint(RUN.with_name(name) / "weights/best.pt")
        assert model.network.head.spec.decode == ("v3" if name in ("v3", "v4") else "v5")
        stems.add(model.network.layers[0].conv.weight.sum().item())
    assert len(stems) == len(SHIPPED)


def test_one_seed_gives_one_result_whatever_observes_or_feeds_it(cli, quick):
    base = [argument for argument in quick if argument != "--noplots"] + ["--epochs", 2]
    variants = [[], ["--noplots", "--noval", "--workers", 3, "--cache", "disk"], ["--noplots", "--cache", "none"]]
    for number, extra in enumerate([*variants, ["--noplots", "--seed", 1]]):
        assert cli(*base, *extra, "--name", number).code == 0
    first, *same, other = (tensors_of(RUN.with_name(str(number)) / "weights/last.pt") for number in range(4))
    assert same == [first, first]
    assert other != first


def test_losses_see_the_same_pixels(cli, quick):
    for name in ("v3", "eiou"):
        cli(*(argument for argument in quick if argument != "--noplots"), "--hyp", f"hyp.{name}.yaml", "--name", name)
    assert len({(RUN.with_name(name) / "train_batch1.jpg").read_bytes() for name in ("v3", "eiou")}) == 1


@pytest.mark.parametrize("hyp", ["hyp.v3.yaml", "hyp.focal-eiou.yaml", "hyp.scratch-med.yaml"])
def test_a_runs_own_hyp_file_repeats_it(cli, quick, hyp):
    cli(*quick, "--hyp", hyp)
    cli(*quick, "--hyp", RUN / "hyp.yaml")
    assert tensors_of(RUN / "weights/last.pt") == tensors_of(RUN.with_name("exp2") / "weights/last.pt")


@pytest.fixture(scope="module")
def usual_weights():
    return {}


@pytest.mark.parametrize(
    "change",
    [
        *("--rect", "--multi-scale", "--cos-lr", "--label-smoothing=0.2", "--batch=4", "--single-cls"),
        *(f"--optimizer={name}" for name in ("SGD", "Adam", "AdamW")),
        *("mixup: 1", "degrees: 10", "shear: 5", "perspective: 0.001", "flipud: 1", "fl_gamma: 1", "anchors: 2"),
        *("ema_decay: 0.9999", "weight_decay: 0.1", "clip_norm: 0.001", "nominal_batch: 16", "bn_momentum: 0.5"),
        *("warmup_bias_lr: 0.1", "warmup_momentum: 0.5", "lr_every: epoch", "anchor_t: 2", "plain_finish: 1"),
    ],
)
def test_every_option_changes_the_training(cli, quick, change, usual_weights):
    def weights(hyp, *flags):
        Path("hyp.yaml").write_text(f"warmup_steps: 2\n{hyp}")
        assert cli(*quick, "--img=96", "--epochs=2", "--noval", "--exist-ok", "--hyp=hyp.yaml", *flags).code == 0
        return tensors_of(RUN / "weights/last.pt")

    if not usual_weights:
        usual_weights.update(weights(""))
    assert (weights("", change) if change.startswith("--") else weights(change)) != usual_weights


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_every_precision_trains(cli, quick, precision):
    assert cli(*quick, "--precision", precision).code == 0
    assert np.isfinite(float(results()[0]["train/box_loss"]))


def test_saving_flags(cli, quick):
    cli(*quick, "--epochs", 3, "--save-period", 2, "--noval", "--nosave")
    assert sorted(path.name for path in (RUN / "weights").iterdir()) == ["best.pt", "epoch0.pt", "epoch2.pt", "last.pt"]
    assert [bool(row["metrics/mAP_0.5"]) for row in results()] == [False, False, True]
    assert not list(RUN.glob("*.png"))


def test_patience_stops_a_run_that_no_longer_improves(cli, quick, demo_weights):
    Path("hyp.yaml").write_text("lr0: 0.3\nwarmup_epochs: 5")
    outcome = cli(*quick, "--weights", demo_weights, "--hyp", "hyp.yaml", "--img", 160, "--epochs", 30, "--patience", 2)
    assert "Stopped early" in outcome.out
    assert len(results()) == json.loads((RUN / "metrics.json").read_text())["epoch"] + 3


def test_frozen_rows_stay_as_they_are(cli, quick, demo_weights):
    cli(*quick, "--weights", demo_weights, "--freeze", 10)
    before, after = tensors_of(demo_weights), tensors_of(RUN / "weights/last.pt")
    changed = {key.split(".")[1] for key in before if key.startswith("rows") and before[key] != after[key]}
    assert min(map(int, changed)) == 10


def test_anchors_are_refitted_when_they_fit_badly(cli, quick):
    text = (ROOT / "models/yolov5n.yaml").read_text()
    Path("huge.yaml").write_text(
        text.replace("10,13, 16,30, 33,23", "90,90, 99,99, 110,110").replace("30,61, 62,45", "130,161, 162,145")
    )
    assert "refitted" in cli(*quick, "--cfg", "huge.yaml").out
    assert np.max(load_checkpoint(RUN / "weights/best.pt").network.head.spec.anchors) < 64
    cli(*quick, "--cfg", "huge.yaml", "--noautoanchor", "--exist-ok")
    assert load_checkpoint(RUN / "weights/best.pt").network.head.spec.anchors[0][0] == (90, 90)


def test_divergence_is_one_message_and_spoils_no_checkpoint(cli, quick):
    Path("hyp.yaml").write_text("loss: v3\noptimizer: SGD\nclip_norm: 0\nlr0: 1e30")
    outcome = cli(*quick, "--hyp", "hyp.yaml", "--epochs", 5)
    assert (outcome.code, outcome.err.count("error: training diverged")) == (1, 1)
    assert all(
        tensor.isfinite().all() for tensor in load_checkpoint(RUN / "weights/last.pt").network.state_dict().values()
    )


def test_bad_input_stops_before_a_run_is_made(refused, quick, own_data):
    refused([*quick, "--data", "nowhere.yaml"], "nowhere.yaml")
    refused([*quick, "--cfg", "yolov5q.yaml"], "yolov5q.yaml", "Did you mean")
    refused([*quick, "--weights", "none.pt"], "none.pt")
    refused([*quick, "--device", "99"], "CUDA")
    refused([*quick, "--freeze", 99], "--freeze")
    refused([*quick, "--batch", 60000, "--img", 8192], "would run out of memory. Lower --batch-size to")
    image = own_data.parent / "images/val/val0001.jpg"
    image.write_bytes(image.read_bytes()[:3000])
    refused([*quick, "--data", own_data, "--cache", "none"], "val0001.jpg")
    shutil.copy(image.with_name("val0000.jpg"), image)
    (own_data.parent / "labels/train/train0002.txt").write_text("0 0.5 0.5 0.2 0.2\n3 0.5 0.5 0.2 0.2\n")
    refused([*quick, "--data", own_data], "train0002.txt, line 2", "class 3")


def test_yolov5s_schedule():
    schedule = Schedule(build_hyp({"recipe": "yolov5"}).recipe, epochs=100, steps_per_epoch=50, batch_size=16)
    start, middle, warm, last = (schedule.at(step) for step in (0, 75, 150, 4999))
    assert start == pytest.approx((0, 0.1, 0.8, 1), abs=0.007)
    assert middle.momentum == pytest.approx((0.8 + 0.937) / 2, abs=1e-3)
    assert warm == pytest.approx((1 - 0.99 * 3 / 100, 0, 0.937, 64 / 16))
    assert last.lr_factor == pytest.approx(1 - 0.99 * 99 / 100)


def test_muon_agrees_with_torchs_on_matrices():
    torch.manual_seed(0)
    kernels = [torch.nn.Parameter(torch.randn(shape)) for shape in [(8, 4, 3, 3), (8, 4, 3, 3), (32, 8, 1, 1)]]
    matrices = [torch.nn.Parameter(kernel.detach().flatten(1).clone()) for kernel in kernels]
    ours = Muon(kernels, lr=0.1, momentum=0.9, weight_decay=0.1, dtype=torch.float32)
    theirs = torch.optim.Muon(matrices, lr=0.1, momentum=0.9, weight_decay=0.1, ns_steps=4)
    for _ in range(3):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        ours.step()
        theirs.step()
    for kernel, matrix in zip(kernels, matrices, strict=True):
        torch.testing.assert_close(kernel.flatten(1), matrix, atol=0.01, rtol=0)  # theirs iterates in bfloat16


@pytest.mark.parametrize("hyp", ["hyp.eiou.yaml", "hyp.v3.yaml"])
def test_bccd_is_learnt(cli, shared, hyp):
    cli(
        "train",
        "--hyp",
        hyp,
        "--data",
        shared / "datasets/bccd/bccd.yaml",
        "--img",
        320,
        "--epochs",
        8,
        "--noval",
        "--noplots",
    )
    assert json.loads((RUN / "metrics.json").read_text())["AP"] > 0.42


def test_a_setting_that_another_leaves_idle_is_named(cli, quick):
    assert (
        "Without effect, as --rect has no mosaics: mixup" in cli(*quick, "--rect", "--hyp", "hyp.scratch-med.yaml").out
    )


def test_a_yaml_that_was_not_renumbered_is_told(cli, quick, shared):
    cases = shared / "cases/other/yaml_stale_from"
    command = [*quick, "--weights", shared / "weights/yolov5n.pt", "--cfg"]
    assert "change that 'from' from 14 to 15" in cli(*command, cases / "stale.yaml").err
    assert "'from'" not in cli(*command, cases / "good.yaml").err


@pytest.mark.parametrize("inline", ["3", "[[9, 9], [19, 19], [39, 39]]"])
def test_anchors_in_the_heads_own_row_can_be_replaced(cli, quick, inline):
    Path("model.yaml").write_text(
        (ROOT / "models/yolov5n.yaml").read_text().replace("[nc, anchors]", f"[nc, {inline}]")
    )
    Path("hyp.yaml").write_text("anchors: 2")
    cli(*quick, "--cfg", "model.yaml", "--hyp", "hyp.yaml")
    cli(*quick, "--weights", RUN / "weights/last.pt", "--noautoanchor", "--name", "again")
    first, again = (load_checkpoint(run / "weights/last.pt").network.head.spec for run in (RUN, RUN.with_name("again")))
    assert np.shape(first.anchors) == (3, 2, 2)
    assert again == first


def test_fine_tuning_moves_pretrained_linear_and_depthwise_weights_gently(cli, quick):
    text = (ROOT / "models/yolov5n-se.yaml").read_text()
    Path("model.yaml").write_text(text.replace(" C3,", " C3Ghost,", 1))
    cli(*quick, "--cfg", "model.yaml")
    cli(*quick, "--weights", RUN / "weights/last.pt", "--batch", 16, "--name", "tuned")
    before, after = (torch.load(run / "weights/last.pt")["tensors"] for run in (RUN, RUN.with_name("tuned")))
    lr0 = yaml.safe_load((RUN.with_name("tuned") / "hyp.yaml").read_text())["lr0"]
    keys = [key for key in before if key.endswith(("echo.conv.weight", "excite.0.weight"))]
    assert len(keys) == 3
    for key in keys:  # AdamW's one step has the length of its learning rate
        assert (after[key] - before[key]).abs().max().item() == pytest.approx(lr0 / 10, rel=0.02)


def test_best_pt_is_called_optimistic_only_if_it_was_chosen(cli, quick):
    assert "also chose the best epoch" in cli(*quick, "--epochs", 2).out
    assert "also chose the best epoch" not in cli(*quick, "--epochs", 2, "--noval").out


@pytest.mark.parametrize("overflowing", ["layers.1.conv.weight", "head.levels.0.bias"])
def test_under_float16_an_overflow_skips_the_step_of_both_optimizers(overflowing):
    network = Network(read_model_spec(Path("yolov5n.yaml")), 1, "v5")
    optimizer = Optimizer(network, build_hyp({"clip_norm": 10}).recipe, 1, torch.float16)
    before = copy.deepcopy(network.state_dict())
    optimizer.backward(sum(parameter.sum() for parameter in network.parameters()))
    network.get_parameter(overflowing).grad[0] = torch.nan
    optimizer.step(StepSchedule(1, 0, 0.9, 1))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    optimizer.backward(sum(parameter.sum() for parameter in network.parameters()))
    optimizer.step(StepSchedule(1, 0, 0.9, 1))
    assert not any(torch.equal(parameter, before[name]) for name, parameter in network.named_parameters())
