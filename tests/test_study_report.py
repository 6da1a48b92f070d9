"""What a study says and leaves behind. Its runs are real but tiny, and each test chooses their scores."""

import dataclasses
import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import table
from test_study_inputs import MODEL, STUDY

import ioulab
from ioulab.datasets.shapes import draw_dataset
from ioulab.study import run_task
from ioulab.study.report import pictures, wording
from ioulab.study.score import Basis, Score
from ioulab.training.trainer import DivergedError

pytestmark = pytest.mark.slow
STEADY = [0.600, 0.601, 0.599, 0.600, 0.602, 0.598, 0.600, 0.601, 0.599, 0.600]
NOISY = [0.63, 0.57, 0.62, 0.58, 0.61, 0.59, 0.63, 0.57, 0.62, 0.58]


@pytest.fixture
def compare(cli, tmp_path, monkeypatch, in_this_process):
    """Runs a study in which each box loss has those mAPs by seed. None is a run that diverges."""
    data = draw_dataset(tmp_path / "cells", {"train": 4, "val": 2, "test": 2})
    Path("model.yaml").write_text(MODEL)
    real_score = run_task._score

    def run(*flags, **aps):
        def score(run, test_split):
            ap = aps[run.spec.hyp.loss.box_loss][run.settings.seed]
            if ap is None:
                raise DivergedError("diverged")
            real = real_score(run, test_split)
            return dataclasses.replace(real, coco=real.coco | {"AP": ap + 0.05}, shifted=[ap] * 4, mirrored=[ap] * 4)

        monkeypatch.setattr(run_task, "_score", score)
        settings = ["--cfg", "model.yaml", "--img", 64, "--epochs", 1, "--device", "cpu", "--threads", 1, "--jobs", 1]
        return cli("compare", "--data", data, *settings, "--box-loss", *aps, *flags)

    return run


def verdicts():
    return [row["verdict"] for row in table(STUDY / "summary.csv")]


def shifted(aps, gap):
    return [ap + gap + 0.0005 * (-1) ** seed for seed, ap in enumerate(aps)]


def test_automatic_seeds_end_with_an_answer(compare):
    aps = {"ciou": STEADY, "iou": shifted(STEADY, -0.3), "giou": shifted(STEADY, 0), "eiou": NOISY}
    outcome = compare("--seeds", "auto", "--max-seeds", 5, **aps)
    assert verdicts() == ["baseline", "worse", "equivalent", "no detectable difference"]
    assert [row["seeds"] for row in table(STUDY / "summary.csv")] == ["5", "3", "5", "5"]
    headline = re.search(r"Use ciou\. With 95% confidence, no other arm is better by more than (.*) mAP", outcome.out)
    assert f"at most {headline[1]} for eiou" in outcome.out
    assert "same command with --max-seeds 10." in outcome.out
    report = html.unescape((STUDY / "report.html").read_text(encoding="utf-8"))
    assert f"<h1>{headline[0]}" in report
    assert "cells/shapes.yaml, over 3 to 5 seeds. Model model," in report
    assert "The scores come from only 2 images" in report
    assert not re.search(r"\btie", re.sub(r"base64,[^\"]*", "", report))
    assert re.search(
        r"\| IoU .*† ± .*† is significantly worse", (STUDY / "table.md").read_text(encoding="utf-8"), re.DOTALL
    )
    assert "65.0 ± 0.1" in report

    before = (STUDY / "summary.csv").read_bytes()
    compare("--seeds", 4, "--name", "sibling", "--noplots", ciou=STEADY, iou=aps["iou"])
    assert "to train" not in compare("--seeds", "auto", "--max-seeds", 5, "--noplots", **aps).out
    assert (STUDY / "summary.csv").read_bytes() == before
    compare("--seeds", "auto", "--max-seeds", 6, "--noplots", **aps)
    assert [row["seeds"] for row in table(STUDY / "summary.csv")] == ["6", "3", "5", "6"]


def test_losses_that_do_not_matter_are_named_so_within_the_margin(compare):
    aps = {"ciou": STEADY, "eiou": shifted(STEADY, 0)}
    assert re.search("ciou and eiou does not matter here. Next, vary", compare("--seeds", 3, "--noplots", **aps).out)
    assert "undecided" in compare("--seeds", 3, "--margin", 0.0001, "--noplots", **aps).out


def test_an_unstable_baseline_is_no_winner(compare):
    outcome = compare("--seeds", 3, ciou=[0.9, None, 0.8], eiou=STEADY, giou=shifted(STEADY, -0.1))
    assert verdicts() == ["unstable", "baseline", "worse"]
    assert "ciou is unstable: it diverged in 1 of 3 runs. Its other runs average 90.0" in outcome.out
    assert "winner.pt is a run of eiou" in outcome.out
    assert (STUDY / "winner.pt").read_bytes() == (STUDY / table(STUDY / "runs.csv")[3]["weights"]).read_bytes()


def test_a_study_with_no_stable_arm_has_no_winner_and_fails_if_every_run_diverged(compare):
    assert "Use none of these arms" in compare("--seeds", 2, "--noplots", ciou=[0.6, None]).out
    assert not (STUDY / "winner.pt").exists()
    outcome = compare("--seeds", 1, "--name", "wild", eiou=[None], giou=[None])
    assert (outcome.code, "every run diverged" in outcome.err) == (1, True)
    assert STUDY.with_name("wild").joinpath("report.html").exists()


def test_models_that_barely_learnt_are_not_offered_for_shipping(compare):
    outcome = compare("--seeds", "auto", "--noplots", ciou=[0.004] * 3, eiou=[0.008] * 3)
    assert verdicts() == ["baseline", "no verdict"]
    assert "barely learnt" in outcome.out
    assert not re.search("export|Use ciou", outcome.out)


def test_the_exports_of_an_earlier_winner_are_removed_and_no_others(compare):
    aps = {"ciou": STEADY, "eiou": shifted(STEADY, 0.1)}
    assert "One seed gives no verdict" in compare("--seeds", 1, "--noplots", **aps).out
    (export,) = ioulab.export(STUDY / "winner.pt", opset=17)
    (STUDY / "winner.engine").write_text("mine")
    assert not compare("--seeds", 1, "--margin", 0.02, "--noplots", **aps).err
    assert export.exists()
    outcome = compare("--seeds", 3, "--noplots", **aps)
    assert "earlier exports are removed: winner.onnx" in outcome.out
    assert "Use eiou. With 95% confidence, no other arm is better.\n" in outcome.out
    assert (export.exists(), (STUDY / "winner.engine").exists(), "winner.engine" in outcome.err) == (False, True, True)


@pytest.mark.parametrize("split", ["val", "test"])
def test_a_leak_reaches_every_table(compare, split):
    for folder, suffix in (("images", ".jpg"), ("labels", ".txt")):
        shutil.copy(f"cells/{folder}/train/train0000{suffix}", f"cells/{folder}/{split}/copy{suffix}")
    compare("--seeds", 1, "--task", split, "--single-cls", ciou=STEADY)
    for file in ("report.html", "table.md", "table.tex", "summary.csv"):
        assert re.search("Dataset: .*too high", (STUDY / file).read_text(encoding="utf-8"))
    assert "with all classes as one" in (STUDY / "table.md").read_text(encoding="utf-8")


def test_a_limit_above_cocos_reaches_the_table(compare):
    Path("cells/labels/val/val0000.txt").write_text("".join(f"0 {x / 200} 0.5 0.1 0.1\n" for x in range(30, 150)))
    compare("--seeds", 1, "--noplots", ciou=STEADY)
    assert "in place of COCO's 100" in (STUDY / "table.md").read_text(encoding="utf-8")


def test_examples_show_objects_and_a_difference(compare):
    Path("cells/labels/val/val0000.txt").write_text("")
    compare("--seeds", 1, "--noplots", ciou=STEADY, eiou=STEADY)
    study = ioulab.compare(resume=True, noplots=True)
    for arm, f1 in zip(study.arms, ([1.0, 0.6], [0.0, 0.5]), strict=True):
        arm.scores[0].image_f1[:] = f1
    assert [example.name for example in pictures.examples(study)] == ["val0001.jpg"]


def test_views_are_mirrored_only_if_every_arm_trained_on_mirrored_images():
    plain = Score([], {"AP": 0.1})
    unmirrored = dataclasses.replace(plain, shifted=[0.2] * 4)
    mirrored = dataclasses.replace(unmirrored, mirrored=[0.4] * 4)
    for other, expected in ((mirrored, 0.3), (unmirrored, 0.2), (plain, 0.1)):
        scores = [[mirrored, Score([])], [other]]
        assert Basis.of(scores).by_arm(scores)[0] == pytest.approx([expected, np.nan], nan_ok=True)


def test_a_bound_is_rounded_up_and_a_tiny_gap_keeps_its_sign():
    assert [wording._at_most(bound) for bound in (0.007, 0.00701)] == ["0.7", "0.8"]
    assert [wording.signed_points(gap) for gap in (0, -0.00004, 0.0123)] == ["0.0", "-0.004", "+1.2"]
