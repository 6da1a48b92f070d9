import json
import shutil
from pathlib import Path

import pytest
from test_metrics import by_pycocotools

from ioulab.evaluation.matching import COCO_KEYS

RUN = Path("runs/val/exp")


def metrics(folder=RUN):
    return json.loads((folder / "metrics.json").read_text())


def test_with_no_flags_it_repeats_the_latest_runs_metrics(cli, demo_run):
    shutil.copytree(demo_run, "runs/train/mine")
    outcome = cli("val")
    assert "runs/train/mine/weights/best.pt" in outcome.out
    assert "Class Images Instances P R mAP50 mAP50-95 mAP75" in " ".join(outcome.out.split())
    assert list(metrics())[:13] == [*COCO_KEYS, "per_class"]
    assert [metrics()[key] for key in COCO_KEYS] == pytest.approx([metrics(demo_run)[key] for key in COCO_KEYS])
    assert (RUN / "worst_misses.jpg").exists()


def test_the_batch_size_changes_nothing_and_half_little(cli, demo_weights):
    for name, flag in {"one": "--batch=1", "many": "--batch=64", "half": "--half"}.items():
        cli("val", "--weights", demo_weights, flag, "--name", name)
    one, many, half = (metrics(RUN.with_name(name))["AP"] for name in ("one", "many", "half"))
    assert one == pytest.approx(many, abs=1e-5)
    assert one == pytest.approx(half, abs=0.02)


def test_several_weights_give_a_row_each(cli, quick, demo_weights, tiny_data):
    cli(*quick, "--hyp", "hyp.v3.yaml")
    lines = cli(
        "val", "--weights", demo_weights, "runs/train/exp/weights/best.pt", "--data", tiny_data
    ).out.splitlines()
    header = next(number for number, line in enumerate(lines) if line.startswith("Weights"))
    assert lines[header + 1].split()[1:4] == ["v5", "eiou", "160"]
    assert lines[header + 2].split()[1:4] == ["v3", "bce+mse", "64"]
    assert [model["AP"] for model in metrics()["models"]] == [
        metrics(RUN / name)["AP"] for name in ("exp-best", "exp-best-2")
    ]


def test_pycocotools_gives_the_same_metrics_from_the_saved_files(cli, demo_weights, tiny_data):
    cli("convert", tiny_data, "--to", "coco", "--out", "coco")
    cli("val", "--weights", demo_weights, "--data", "coco", "--save-json", "--save-txt", "--save-conf")
    truth, found = (
        json.loads(path.read_text()) for path in (Path("coco/annotations/instances_val.json"), RUN / "predictions.json")
    )
    assert by_pycocotools(truth, found).stats.tolist() == pytest.approx([metrics()[key] for key in COCO_KEYS])
    rows = [line.split() for path in RUN.glob("labels/*.txt") for line in path.read_text().splitlines()]
    assert [len(row) for row in rows] == [6] * len(found)


def test_classes_are_matched_by_name(cli, refused, demo_weights, own_data):
    cli("val", "--weights", demo_weights, "--data", own_data)
    for label in own_data.parent.glob("labels/val/*.txt"):
        label.write_text("".join(f"{2 - int(row[0])}{row[1:]}" for row in label.read_text().splitlines(keepends=True)))
    own_data.write_text("val: images/val\nnames: [Triangle, rectangle, ellipse]")
    cli("val", "--weights", demo_weights, "--data", own_data)
    assert metrics(RUN.with_name("exp2"))["AP"] == pytest.approx(metrics()["AP"])
    own_data.write_text("val: images/val\nnames: [wedge, rectangle, ellipse]")
    refused(["val", "--weights", demo_weights, "--data", own_data], "ellipse, rectangle, triangle", "wedge")
    cli("val", "--weights", demo_weights, "--data", own_data, "--single-cls")
    assert metrics(RUN.with_name("exp3"))["AP50"] > 0.7


def test_tasks(cli, refused, demo_weights, tiny_data):
    command = ["val", "--weights", demo_weights, "--data", tiny_data, "--exist-ok"]
    assert "ms inference" in cli(*command, "--task", "speed").out
    assert [path.name for path in RUN.glob("[!.]*")] == ["metrics.json"]
    cli(*command, "--task", "train")
    assert metrics()["images"] == 16
    refused([*command, "--task", "test"], "no test split")


@pytest.mark.slow
def test_names_stay_text_in_the_plots(cli, quick, own_data):
    own_data.write_text(own_data.read_text().replace("ellipse", r"'$\nope{$'").replace("triangle", "_猫"))
    outcome = cli(*(argument for argument in quick if argument != "--noplots"), "--data", own_data)
    assert outcome.code == 0
    assert r"$\nope{$" in outcome.out


def test_bad_weights(refused, demo_weights):
    refused(["val"], "no run in runs/train")
    Path("cut.pt").write_bytes(demo_weights.read_bytes()[:100_000])
    Path("page.pt").write_text("<html>404</html>")
    Path("empty.pt").touch()
    for name in ("cut.pt", "page.pt", "empty.pt"):
        refused(["val", "--weights", name], name, "damaged")
