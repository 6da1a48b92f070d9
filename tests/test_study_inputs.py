"""A study never gives a stale or mixed number, whatever is edited before or while it runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, copy_source, forget_plugins, table, tensors_of

from ioulab.datasets.shapes import draw_dataset
from ioulab.plugins import load_plugins, plugin_sources
from ioulab.study import executor
from ioulab.study.code import Code
from ioulab.study.score import Score
from ioulab.system.imports import local_imports

pytestmark = pytest.mark.slow
MODEL = """
anchors: [[8, 8, 16, 16], [24, 24, 40, 40]]
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]], [-1, 1, Conv, [16, 3, 2]]]
head: [[[2, 3], 1, Detect, [nc, anchors]]]
"""
PLUGIN = """
import ioulab

@ioulab.register_box_loss
def mine(pred, target):
    from my_losses.core import SCALE
    return SCALE * ioulab.box_loss(pred, target)
"""
MAY_DIFFER_FROM_MEMORY = Code.may_differ_from_memory
STUDY = Path("runs/compare/exp")


@pytest.fixture
def flags(cli, tmp_path, monkeypatch, in_this_process):
    """A study of a tiny model, whose runs take a moment, on a dataset that the test may edit."""
    data = draw_dataset(tmp_path / "data", {"train": 4, "val": 2, "test": 2})
    Path("model.yaml").write_text(MODEL)
    Path("plugin.py").write_text(PLUGIN)
    Path("my_losses").mkdir()
    Path("my_losses/core.py").write_text("SCALE = 2")
    monkeypatch.setattr(sys, "path", list(sys.path))
    run = ["--data", data, "--cfg", "model.yaml", "--img", 64, "--epochs", 1, "--device", "cpu", "--threads", 1]
    yield ["compare", *run, "--jobs", 1, "--noplots", "--seeds", 2, "--box-loss", "ciou"]
    forget_plugins()
    for name in ("my_losses", "my_losses.core"):
        sys.modules.pop(name, None)


@pytest.fixture
def after_each_run(monkeypatch):
    """Has a function called whenever a run has been scored."""

    def install(edit):
        write = Score.write
        monkeypatch.setattr(Score, "write", lambda score, path: (write(score, path), edit()))

    return install


def weights_of(study, arm):
    return [tensors_of(study / run["weights"]) for run in table(study / "runs.csv") if run["arm"] == arm]


def test_an_edited_module_trains_its_arm_again_though_this_process_has_the_old_one(cli, flags, monkeypatch):
    flags += ["mine", "--plugin", "plugin.py", "--seeds", 1]
    assert cli(*flags).code == 0
    Path("my_losses/core.py").write_text("SCALE = 0.001")
    reopened = cli("compare", "--resume", "--plugin", "plugin.py", "--noplots").out
    assert "to train" not in reopened
    assert re.search("1 of the 2 runs were reused.*my_losses/core.py", reopened)

    monkeypatch.setattr(Code, "may_differ_from_memory", MAY_DIFFER_FROM_MEMORY)
    again = cli(*flags).out
    assert re.search("exp2\n1 of 2 runs are done.*has changed.*: my_losses/core.py. So 1 run", again, re.DOTALL)
    assert "reused" not in again
    assert weights_of(STUDY, "mine") != weights_of(STUDY.with_name("exp2"), "mine")


def test_an_edit_of_ioulabs_own_loss_trains_every_run_again(cli, flags, tmp_path):
    checkout = copy_source(tmp_path / "checkout")

    assert cli(*flags).code == 0
    with (checkout / "utils/iou.py").open("a") as source:
        source.write("EDITED = True\n")
    command = [sys.executable, "-m", "ioulab", *map(str, flags)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    again = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    assert re.search("has changed.*: ioulab/utils/iou.py. So 2 runs", again)


def test_another_torch_trains_again_unless_the_user_reuses_and_the_report_records_that(cli, flags, monkeypatch):
    assert cli(*flags).code == 0
    before = (STUDY / "summary.csv").read_bytes()
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert re.search(r"exp2\n.*torch \(from .* to 9.0\).*--reuse", cli(*flags, "--seeds", 1).out)
    assert (STUDY / "summary.csv").read_bytes() == before
    assert "2 of 3 runs are done" in cli("compare", "--resume", STUDY, "--seeds", 3, "--reuse").out
    for file in ("report.html", "table.md", "table.tex", "summary.csv"):
        assert re.search("of the 3 runs were reused.*torch", (STUDY / file).read_text(encoding="utf-8"))


def test_reuse_takes_the_newest_runs_and_never_trains_under_other_code(cli, flags, monkeypatch):
    flags += ["--seeds", 1]
    for version in ("7", "8", "6"):
        monkeypatch.setattr(torch, "__version__", version)
        assert cli(*flags).code == 0
    monkeypatch.setattr(torch, "__version__", "9")
    assert "torch (from 6 to 9)" in cli(*flags, "--reuse", "--name", "new").out
    for last in Path("runs").rglob("last.pt"):
        last.unlink()
    assert "reused" not in cli(*flags, "--reuse", "--task", "test").out


def test_a_partial_loss_and_a_plugin_of_the_same_name_count_as_code(cli, flags):
    Path("other").mkdir()
    Path("other/plugin.py").write_text(PLUGIN.replace("mine", "other"))
    text = f"{PLUGIN}\nimport functools\nioulab.register_box_loss(functools.partial(mine), name='part')\n"
    Path("plugin.py").write_text(text)
    flags += ["part", "mine", "--seeds", 1, "--plugin", "plugin.py", "other/plugin.py"]
    assert cli(*flags).code == 0
    Path("plugin.py").write_text(text.replace("return SCALE", "return 5 * SCALE"))
    assert "plugin.py. So 2 runs" in cli(*flags).out


def test_a_module_that_was_replaced_by_an_older_file_may_differ_from_memory(flags, monkeypatch):
    monkeypatch.setattr("psutil.Process.create_time", lambda _: float("inf"))
    plugins = (Path("plugin.py").absolute(),)
    load_plugins(plugins)
    assert not MAY_DIFFER_FROM_MEMORY(Code.read(plugins), plugins)
    Path("my_losses/core.py").write_text("SCALE = 3")
    assert MAY_DIFFER_FROM_MEMORY(Code.read(plugins), plugins)


def test_a_run_that_stopped_halfway_is_never_finished_by_other_code(cli, flags, monkeypatch):
    assert cli(*flags, "--seeds", 1).code == 0
    (score,) = STUDY.glob("runs/*/score-val.json")
    score.unlink()
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert "1 run to train" in cli(*flags, "--seeds", 1, "--reuse").out
    (new_score,) = STUDY.glob("runs/*/score-val.json")
    assert new_score != score


@pytest.mark.parametrize("file", ["plugin.py", "my_losses/core.py"])
def test_code_that_is_edited_during_a_study_stops_it(cli, flags, after_each_run, file):
    flags += ["mine", "--plugin", "plugin.py"]
    text = Path(file).read_text()
    after_each_run(lambda: Path(file).write_text(f"{text}\nhalf an edit ("))
    outcome = cli(*flags)
    assert (outcome.code, f"{Path(file).name} changed while the runs went on" in outcome.err) == (1, True)
    assert len(list(STUDY.glob("runs/*/score-*.json"))) == 1


def test_a_model_yaml_and_labels_that_are_edited_during_a_study_never_reach_it(cli, flags, after_each_run, monkeypatch):
    flags += ["--task", "test"]
    assert cli(*flags, "--project", "untouched").code == 0

    def edit():
        Path("model.yaml").write_text(MODEL.replace("[16, 3, 2]", "[32, 3, 2]"))
        for label in Path("data/labels").rglob("*.txt"):
            label.write_text("0 0.5 0.5 0.9 0.9")

    after_each_run(edit)
    assert cli(*flags).code == 0
    assert weights_of(STUDY, "ciou") == weights_of(Path("untouched/exp"), "ciou")
    scores = [sorted(study.glob("runs/*/score-*.json")) for study in (STUDY, Path("untouched/exp"))]
    edited, untouched = ([(path.name, Score.read(path).image_f1) for path in paths] for paths in scores)
    assert edited == untouched


def test_another_process_gets_the_labels_that_the_study_began_with_and_refuses_other_weights(cli, flags, monkeypatch):
    assert cli(*flags, "--project", "untouched").code == 0
    weights = Path("start.pt")
    weights.write_bytes(Path("untouched/exp/winner.pt").read_bytes())
    edits = [lambda: Path("data/labels/train/train0000.txt").write_text("0 0.5 0.5 0.9 0.9")]
    start = executor.Executor.start
    monkeypatch.setattr(executor.Executor, "start", lambda *given, **named: (edits.pop()(), start(*given, **named))[1])
    monkeypatch.setattr(Code, "may_differ_from_memory", lambda *_: True)
    assert cli(*flags).code == 0
    assert weights_of(STUDY, "ciou") == weights_of(Path("untouched/exp"), "ciou")

    other = STUDY / table(STUDY / "runs.csv")[1]["weights"]
    edits.append(lambda: weights.write_bytes(other.read_bytes()))
    assert "start.pt changed while the runs went on" in cli(*flags, "--weights", weights).err


def test_a_run_that_may_have_read_an_edited_image_is_not_stored(cli, flags, monkeypatch):
    image = Path("data/images/train/train0000.jpg")
    write = Code.write
    monkeypatch.setattr(Code, "write", lambda *given: (write(*given), image.write_bytes(image.read_bytes() + b" ")))
    assert "train0000.jpg changed while the runs went on" in cli(*flags, "--cache", "none").err
    assert not list(STUDY.glob("runs/*"))


def test_looks_follow_the_runs_into_a_study_of_fewer_arms(cli, flags):
    def looks(name):
        record = json.loads((STUDY.with_name(name) / "study.json").read_text())
        return [(look["seeds"], look["comparisons"]) for look in record["looks"]]

    for seeds in (2, 2, 3):
        cli(*flags, "eiou", "giou", "--seeds", seeds)
    assert looks("exp") == [(2, 2), (3, 2)]
    assert "6 of 6 runs are done" in cli(*flags, "giou", "--seeds", 3, "--name", "top").out
    assert looks("top") == looks("exp")
    cli(*flags, "diou", "--name", "unrelated")
    assert looks("unrelated") == [(2, 1)]


def test_a_search_does_not_go_on_with_an_edited_plugin(cli, flags):
    pytest.importorskip("optuna")
    search = ["train", *flags[1 : flags.index("--seeds")], "--evolve", 1, "--plugin", "plugin.py"]
    assert cli(*search).code == 0
    assert "trial to run" not in cli(*search).out
    Path("my_losses/core.py").write_text("SCALE = 30")
    assert re.search("changes in my_losses/core.py.*exp2", cli(*search).out, re.DOTALL)


def test_every_way_to_import_a_local_module_is_followed(flags):
    sources = {
        "my_losses/core.py": "from . import sibling\nfrom .deep.inner import x\nimport torch.nn, os.path\nSCALE = 1",
        "my_losses/sibling.py": "",
        "my_losses/deep/__init__.py": "",
        "my_losses/deep/inner.py": "from ..sibling import *\nx = 1",
        "my_losses/by_name.py": "",
    }
    Path("my_losses/deep").mkdir()
    for name, text in (sources | {"my_losses/unused.py": ""}).items():
        Path(name).write_text(text)
    plugin = Path("plugin.py").absolute()
    plugin.write_text(f"{PLUGIN}\nimport importlib\nimportlib.import_module('my_losses.by_name')")
    patch = Path("patch.py").absolute()
    patch.write_text("import ioulab")
    load_plugins([plugin, patch])
    for name in [name for name in sys.modules if name.startswith("my_losses.")]:
        del sys.modules[name]
    assert local_imports(plugin).keys() == sources.keys() - {"my_losses/by_name.py"}
    assert plugin_sources([plugin, patch], ["plugin.py"]).keys() == {"plugin.py", "patch.py", *sources}
    assert plugin_sources([plugin, patch], []).keys() == {"patch.py"}


def test_the_code_that_trains_is_covered_and_the_report_is_not():
    files = Code.read(()).files
    assert files["ioulab/utils/iou.py"] == ROOT / "utils/iou.py"
    assert {"ioulab/models/blocks.py", "ioulab/training/trainer.py", "ioulab/evaluation/matching.py"} < files.keys()
    assert "ioulab/study/report/page.py" not in files
