"""Studies whose arms differ in more than their hyp: their runs, their costs, and what they write for a paper."""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from conftest import table, tensors_of
from test_paper_tables import compile_latex, needs_latex
from test_study_inputs import MODEL, STUDY

import ioulab
from ioulab.datasets.shapes import draw_dataset
from ioulab.study import capacity, run_task
from ioulab.study.report.costs import unbeaten
from ioulab.study.store import CHART_NAMES
from ioulab.training import auto_settings

pytestmark = pytest.mark.slow
WIDE = MODEL.replace("[16, 3, 2]]]", "[64, 3, 2]]]")


@pytest.fixture
def settings(cli, tmp_path, in_this_process):
    Path("net.yaml").write_text(MODEL)
    Path("net-wide.yaml").write_text(WIDE)
    data = draw_dataset(tmp_path / "cells", {"train": 8, "val": 2})
    return {"data": data, "cfg": "net.yaml", "img": 64, "epochs": 1, "device": "cpu", "threads": 1, "noplots": True}


def test_each_arm_is_the_run_that_train_gives_with_its_options(settings):
    start = ioulab.train(**settings).last
    arms = {
        "baseline": {},
        "wide": {"cfg": "net-wide.yaml", "imgsz": 96},
        "tuned": {"weights": start, "freeze": 1, "epochs": 2},
        "half": {"fraction": 0.5, "tile": 64, "box_loss": "eiou"},
    }
    calls = []
    study = ioulab.compare(arms=arms, seeds=1, seed=3, jobs=1, on_run=calls.append, **settings)
    for arm, call in zip(study.arms, calls, strict=True):
        changes = {key.replace("imgsz", "img"): value for key, value in arms[arm.name].items()}
        hyp = {"box_loss": changes.pop("box_loss", "ciou")}
        alone = ioulab.train(hyp=hyp, seed=3, **settings | changes)
        assert tensors_of(arm.weights[0]) == tensors_of(alone.last), arm.name
        assert (call["arm"], call["seed"], call["AP"], call["was_stored"]) == (arm.name, 3, arm.mean(), False)
        metrics = ioulab.val(call["weights"]).metrics
        assert (arm.mean(), arm.mean("R")) == pytest.approx((metrics.coco["AP"], metrics.overall.R), abs=1e-4)
    assert "cfg, imgsz change at once" in study.arms[1].caution

    calls.clear()
    again = eval(study.info.command[:-1] + ", on_run=calls.append)")
    assert (again.folder, [call["was_stored"] for call in calls]) == (study.folder, [True] * 4)
    other = ioulab.compare(vary={"cfg": ["net.yaml", "net-wide.yaml"]}, seeds=1, seed=3, name="b", jobs=1, **settings)
    assert other.arms[0].runs[0].name == study.arms[0].runs[0].name


def test_arms_of_several_sizes_run_in_other_processes_and_resume_from_elsewhere(cli, settings, monkeypatch):
    vary = {"imgsz": [64, 96], "cfg": ["net.yaml", "net-wide.yaml"]}
    parallel = ioulab.compare(vary=vary, seeds=1, jobs=2, **settings)
    serial = ioulab.compare(vary=vary, seeds=1, jobs=1, project="other", **settings)
    assert [tensors_of(arm.weights[0]) for arm in parallel.arms] == [tensors_of(arm.weights[0]) for arm in serial.arms]
    assert not list(STUDY.glob(".images*"))
    study = STUDY.absolute()
    monkeypatch.chdir("cells")
    assert "4 of 8 runs are done" in cli("compare", "--resume", study, "--seeds", 2, "--jobs", 1, "--noplots").out


def test_the_batch_suits_the_largest_arm_and_a_later_arm_keeps_it_if_it_fits(settings, monkeypatch):
    def room_for_images(_network, size, *_rest):
        return 1e6 / {64: 64, 96: 10, 128: 5}[size]

    for module in (auto_settings, capacity):
        monkeypatch.setattr(module, "activation_bytes", room_for_images)
        monkeypatch.setattr(module, "memory_beside_cache", lambda *_arguments: 1_000_001)

    def batches_and_folder(*sizes, **more):
        arms = {str(size): {"imgsz": size} for size in sizes}
        study = ioulab.compare(arms=arms, seeds=1, jobs=1, **settings, **more)
        return {arm.spec.settings.batch_size for arm in study.arms}, study.folder.name

    assert batches_and_folder(64, 96, name="at-once") == ({5}, "at-once")
    assert batches_and_folder(64) == ({8}, "exp")
    assert batches_and_folder(64, 96) == ({8}, "exp")
    assert batches_and_folder(64, 96, 128) == ({2}, "exp2")
    with pytest.raises(ioulab.IoULabError, match="arm '128': a batch of 8 would run out of memory"):
        batches_and_folder(64, 128, batch=8)


def test_reordered_arms_keep_their_runs_and_the_table_has_the_values_that_they_trained_with(settings):
    Path("net.yaml").write_text(
        MODEL.replace("Conv, [16, 3, 2]], [-1, 1, Conv", "Conv, [16, 3, 2]], [-1, 1, DWConv", 1)
    )
    coco, voc = (ioulab.train(name=name, seed=seed, **settings).last for seed, name in enumerate(("coco", "voc")))
    arms = {"scratch": {}, "a": {"weights": coco}, "b": {"weights": voc, "lr0": 0.001}}
    first = ioulab.compare(arms=arms, seeds=1, jobs=1, **settings)
    assert [arm.spec.settings.spares_pretrained for arm in first.arms] == [False, True, True]
    rows = table(STUDY / "table.csv")
    assert [row["Weights"] for row in rows] == ["none", "coco/last.pt", "voc/last.pt"]
    assert (
        [float(row["lr0"]) for row in rows] == [arm.spec.hyp.recipe.lr0 for arm in first.arms] == [0.02, 0.005, 0.001]
    )
    again = ioulab.compare(resume=True, arms=dict(reversed(arms.items())), jobs=1, noplots=True)
    assert [arm.runs[0].name for arm in again.arms] == [arm.runs[0].name for arm in reversed(first.arms)]
    with pytest.raises(ioulab.IoULabError, match=r"'scratch' has no weights and no cfg.*last\.pt"):
        ioulab.compare(vary={"weights": [None, coco]}, **settings | {"cfg": None})


def test_official_weights_against_scratch_is_one_change(settings, shared):
    vary = {"weights": [shared / "weights/yolov5n.pt", None]}
    study = ioulab.compare(vary=vary, seeds=1, jobs=1, **settings | {"cfg": None})
    assert [(arm.values["cfg"], arm.caution) for arm in study.arms] == [("yolov5n.yaml", "")] * 2
    assert "YOLOv5n fine-tuned from yolov5n.pt or YOLOv5n," in (STUDY / "table.md").read_text(encoding="utf-8")


def test_a_resumed_study_follows_new_models_new_arms_and_new_classes(settings):
    Path("free.yaml").write_text(MODEL.replace("[nc, anchors]", "[nc]").replace("anchors:", "#"))
    first = ioulab.compare(vary={"box_loss": ["ciou", "eiou"]}, seeds=1, jobs=1, **settings | {"cfg": "free.yaml"})
    second = ioulab.compare(resume=True, cfg="net.yaml", box_loss="ciou", jobs=1, noplots=True)
    assert [arm.spec.hyp.loss.loss for arm in (*first.arms, *second.arms)] == ["v8", "v8", "v5"]
    one_class = ioulab.compare(box_loss="ciou", seeds=1, name="exp2", exist_ok=True, single_cls=True, **settings)
    assert one_class.arms[0].cost.params < second.arms[0].cost.params


def test_a_model_with_two_changes_has_both_ticks_and_twins_are_named(settings):
    for name, channels in (("net-a", 24), ("net-b", 32), ("net-a-b", 40)):
        Path(f"{name}.yaml").write_text(WIDE.replace("64", str(channels)))
    arms = {name: {"cfg": f"{name}.yaml"} for name in ("net", "net-a", "net-b", "net-a-b")}
    ioulab.compare(arms=arms | {"twin": {"cfg": "net.yaml"}}, seeds=1, jobs=1, freeze=1, **settings)
    assert [row["a"] + row["b"] for row in table(STUDY / "table.csv")] == ["00", "10", "01", "11", "00"]
    assert re.search("All runs had freeze 1.*net and twin are the same runs", (STUDY / "methods.txt").read_text())


@pytest.fixture
def crossed(cli, settings, monkeypatch):
    """A 2 x 2 study in which the wide network gains 10 points, and EIoU nothing."""
    real_score = run_task._score

    def score(run, test_split):
        seed = run.settings.seed
        is_eiou = run.spec.hyp.loss.box_loss == "eiou"
        ap = 0.4 + 0.1 * ("wide" in run.settings.cfg) + 0.002 * seed + 0.0005 * is_eiou * (-1) ** seed
        real = real_score(run, test_split)
        return dataclasses.replace(real, coco=real.coco | {"AP": ap}, shifted=[ap] * 4, mirrored=[ap] * 4)

    monkeypatch.setattr(run_task, "_score", score)
    rows = ["baseline: {}", "+wide: {cfg: net-wide.yaml}", "+β: {box_loss: eiou}"]
    Path("arms.yaml").write_text("\n".join([*rows, "+both: {cfg: net-wide.yaml, box_loss: eiou}"]), encoding="utf-8")
    flags = ["--data", settings["data"], "--cfg", "net.yaml", "--img", 64, "--epochs", 1, "--device", "cpu"]
    return ["compare", *flags, "--jobs", 1, "--seeds", 3, "--arms", "arms.yaml"]


def test_a_crossed_study_gives_effects_costs_tables_and_charts(cli, crossed):
    outcome = cli(*crossed)
    assert "more than one thing" not in outcome.out + outcome.err
    effects = [(row["factor"], float(row["effect"]), row["verdict"]) for row in table(STUDY / "effects.csv")]
    assert effects == [("cfg", pytest.approx(0.1), "better"), ("box_loss", pytest.approx(0, abs=1e-3), "equivalent")]

    summary = table(STUDY / "summary.csv")
    printed = re.findall(r"Model: .*, ([\d,]+) parameters, (\S+) GFLOPs", outcome.out)
    assert [(f"{int(row['params']):,}", row["GFLOPs"]) for row in summary] == 2 * printed
    assert summary[0]["ms"] == summary[2]["ms"]
    assert all(
        float(row["ms"]) > 0 and float(row["train_seconds"]) >= 0 and "thread" in row["machine"] for row in summary
    )

    header, _, *rows = [
        line.split("|")[1:-1] for line in (STUDY / "table.md").read_text(encoding="utf-8").split("\n")[:6]
    ]
    assert [title.strip() for title in header[:7]] == [
        "Method",
        "wide",
        "EIoU",
        "P (%)",
        "R (%)",
        "mAP50 (%)",
        "mAP50-95 (%)",
    ]
    assert [[cell.strip() for cell in (*row[:3], row[6])] for row in rows] == [
        ["baseline", "", "", "40.2 ± 0.2"],
        ["+wide", "✓", "", "**50.2** ± 0.2"],
        ["+β", "", "✓", "40.2 ± 0.2"],
        ["+both", "✓", "✓", "**50.2** ± 0.2"],
    ]
    assert [(row["wide"], row["mAP50-95 (%)"], row["Verdict"]) for row in table(STUDY / "table.csv")[:2]] == [
        ("0", "40.2", "baseline"),
        ("1", "50.2", "better"),
    ]
    assert len(table(STUDY / "table_classes.csv")) == 4
    methods = (STUDY / "methods.txt").read_text(encoding="utf-8")
    assert re.search(r"4 configurations.*box loss \(CIoU; EIoU\), in all combinations.*3 seeds.*3 comparisons", methods)
    assert sorted(path.stem for path in STUDY.glob("charts/*.pdf")) == sorted(CHART_NAMES)
    assert not any(b"Type3" in path.read_bytes() for path in STUDY.glob("charts/*.pdf"))
    assert (STUDY / "report.html").read_text(encoding="utf-8").count("<figcaption>+wide</figcaption>") == 2

    costs = json.loads((STUDY / "costs.json").read_text())
    assert "to train" not in cli("compare", "--resume", "--noplots").out
    assert json.loads((STUDY / "costs.json").read_text()) == costs
    Path("arms.yaml").write_text(
        Path("arms.yaml").read_text(encoding="utf-8") + "\nmore: {lr0: 0.01}", encoding="utf-8"
    )
    assert "12 of 15 runs are done" in cli(*crossed, "--noplots").out
    assert not [*STUDY.glob("effects.*"), *STUDY.glob("charts/*")]


@needs_latex
def test_what_a_study_writes_compiles(cli, crossed):
    assert cli(*crossed, "--seeds", 2, "--noplots").code == 0
    files = [STUDY / name for name in ("methods.tex", "table.tex", "table_classes.tex")]
    compile_latex("\n".join(file.read_text(encoding="utf-8") for file in files))


def test_a_file_of_the_users_in_an_older_studys_folder_is_kept(cli, settings):
    ioulab.compare(box_loss="ciou", seeds=1, **settings)
    ledger = STUDY / ".ioulab-files"
    ledger.write_text(ledger.read_text().replace("table.csv", "other.csv"))
    (STUDY / "table.csv").write_text("mine")
    assert "table.csv, which IoULab did not write" in cli("compare", "--resume").err
    assert (STUDY / "table.csv").read_text() == "mine"


def test_an_arm_is_unbeaten_unless_another_is_as_good_in_both():
    assert unbeaten([0.3, 0.4, 0.35, 0.3, 0.4], [5, 9, 9, 6, 9]) == [True, True, False, False, True]
