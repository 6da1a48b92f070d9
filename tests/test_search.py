import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from conftest import ROOT, forget_plugins, table, wait_for
from test_plugins import LOSS

from ioulab.config.hyp import build_hyp

pytest.importorskip("optuna")
from ioulab.search.space import hyp_of, search_space

pytestmark = pytest.mark.slow


@pytest.fixture
def search(tiny_data, demo_weights):
    return ["train", "--data", tiny_data, "--weights", demo_weights, "--img", 96, "--epochs", 3, "--device", "cpu"]


def test_a_search_prunes_and_its_best_file_trains_the_best_trial_again(cli, search):
    outcome = cli(*search, "--evolve", 10, "--evolve-losses", "eiou", "focal_eiou", "--jobs", 1)
    trials = table("runs/evolve/exp/evolve.csv")
    assert (len(trials), trials[0]["box_loss"], trials[0]["box"]) == (10, "ciou", "0.05")
    assert len({trial["box_loss"] for trial in trials}) > 1
    assert all(int(trial["epochs"]) < 3 for trial in trials if trial["state"] == "pruned")
    assert {trial["state"] for trial in trials} == {"done", "pruned"}
    assert "optimistic" in outcome.out
    assert all(Path("runs/evolve/exp", name).exists() for name in ("evolve.png", "evolve_progress.png"))
    words = shlex.split(outcome.out.splitlines()[-1])
    assert words[words.index("--seed") + 1] == "1"
    assert cli(*words[words.index("compare") :], "--seed", 0, "--seeds", 1, "--threads", 1, "--noplots").code == 0
    best = max((trial["AP"] for trial in trials if trial["state"] == "done"), key=float)
    assert [row["AP"] for row in table("runs/compare/exp/summary.csv")] == [trials[0]["AP"], best]


def test_several_workers_go_on_after_a_kill(cli, search):
    command = [sys.executable, ROOT / "train.py", *search[1:], "--evolve", 4, "--jobs", 2, "--noplots"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        wait_for(lambda: list(Path().glob("runs/evolve/exp/runs/*/results.csv")), process)
        process.kill()
        process.communicate()
    begun = {path.parent.name for path in Path().glob("runs/evolve/exp/runs/*/results.csv")}
    assert cli("train", "--evolve", 5, "--resume", "--jobs", 1, "--noplots").code == 0
    trials = table("runs/evolve/exp/evolve.csv")
    assert [trial["trial"] for trial in trials] == list("01234")
    assert begun <= {trial["run"] for trial in trials}
    assert "lr0" in yaml.safe_load(Path("runs/evolve/exp/hyp_evolve.yaml").read_text())
    assert "--evolve" in cli("compare", "--resume", "runs/evolve/exp").err
    assert "--evolve" in cli("compare", *search[1:], "--project", "runs/evolve", "--exist-ok").err
    assert "--evolve" in cli("train", "--resume", "runs/evolve/exp").err


def test_what_is_off_or_unread_is_not_searched():
    start = build_hyp({"box_loss": "focal_eiou", "focal_eiou_gamma": 1, "mosaic": 0, "optimizer": "SGD"})
    assert not {"mosaic", "adamw_lr0", "cls", "box_loss"} & search_space(start, (), ["cls"]).keys()
    assert hyp_of(start, {"box_loss": "ciou", "box": 0.0123456}).loss.box == 0.01235


def test_mistakes_are_refused(refused, quick, monkeypatch):
    refused([*quick, "--jobs", 2], "--evolve")
    refused([*quick, "--evolve", 2, "--hyp", "hyp.v3.yaml", "--evolve-losses", "eiou"], "no box loss")
    for name in [name for name in sys.modules if name.startswith(("optuna", "ioulab.search"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "optuna", None)
    refused([*quick, "--evolve"], "pip install optuna")


def test_workers_know_a_plugins_loss(cli, quick):
    Path("my_loss.py").write_text(LOSS.format("ioulab.box_loss(pred, target, 'giou')"))
    Path("hyp.yaml").write_text("box_loss: mine")
    outcome = cli(*quick, "--evolve", 2, "--jobs", 2, "--hyp", "hyp.yaml", "--plugin", "my_loss.py")
    forget_plugins()
    assert outcome.code == 0, outcome
    assert [trial["state"] for trial in table("runs/evolve/exp/evolve.csv")] == ["done", "done"]
