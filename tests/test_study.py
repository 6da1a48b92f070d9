import html
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from conftest import ROOT, forget_plugins, run_main, table, tensors_of, wait_for

import ioulab
from ioulab.config.hyp import build_hyp
from ioulab.datasets.shapes import draw_dataset
from ioulab.study.arm_diff import ArmDiff
from ioulab.study.report.charts import learning_curves
from ioulab.training.history import History

pytestmark = pytest.mark.slow
ARMS = ("--box-loss", "ciou", "eiou")


def flags_of(data, epochs=2):
    return ["compare", "--data", data, "--img", 64, "--epochs", epochs, "--device", "cpu", "--threads", 1, "--noplots"]


@pytest.fixture
def small(tiny_data, in_this_process):
    return [*flags_of(tiny_data), "--jobs", 1]


@pytest.fixture(scope="module")
def trained(tiny_data, demo_weights):
    """Flags under which two epochs give an AP worth comparing."""
    return [*flags_of(tiny_data, 3), "--img", 128, "--weights", demo_weights, *ARMS, "--seeds", 2]


@pytest.fixture(scope="module")
def reference(trained, tmp_path_factory):
    project = tmp_path_factory.mktemp("study")
    assert run_main(*trained, "--jobs", 1, "--project", project) == 0
    return project / "exp"


@pytest.fixture
def copied(reference, cli):
    return Path(shutil.copytree(reference, "runs/compare/exp"))


def untimed_summary(study):
    return [row | dict.fromkeys(("ms", "train_seconds")) for row in table(study / "summary.csv")]


def start(arguments, **options):
    command = [sys.executable, ROOT / "compare.py", *arguments[1:]]
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def test_a_run_of_a_study_is_the_one_that_train_and_val_give(cli, reference, tiny_data, demo_weights):
    flags = ["--data", tiny_data, "--img", 128, "--weights", demo_weights, "--epochs", 3, "--threads", 1, "--noplots"]
    assert cli("train", *flags, "--hyp", "hyp.eiou.yaml", "--seed", 1, "--device", "cpu").code == 0
    run = table(reference / "runs.csv")[-1]
    assert (run["arm"], run["seed"]) == ("eiou", "1")
    assert tensors_of(reference / run["weights"]) == tensors_of("runs/train/exp/weights/last.pt")
    assert 0.1 < float(run["AP"]) == pytest.approx(ioulab.val(reference / run["weights"]).metrics.coco["AP"], abs=1e-4)
    summary, scores = table(reference / "summary.csv"), [float(run["AP"]) for run in table(reference / "runs.csv")]
    assert [row["arm"] for row in summary] == ["ciou", "eiou"]
    assert float(summary[1]["AP_sd"]) == pytest.approx(abs(scores[2] - scores[3]) / 2**0.5, abs=1e-5)
    assert float(summary[1]["AP_diff"]) == pytest.approx((sum(scores[2:]) - sum(scores[:2])) / 2, abs=1e-5)


def test_a_study_that_is_killed_resumes_to_the_same_summary_whatever_its_jobs(cli, trained, reference):
    with start([*trained, "--jobs", 2]) as process:
        wait_for(lambda: any(len(table(path)) for path in Path().glob("runs/compare/exp/runs/*/results.csv")), process)
        workers = psutil.Process(process.pid).children()
        process.kill()
        wait_for(lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers))
    assert not Path("runs/compare/exp/summary.csv").exists()
    assert cli("compare", "--resume", "--jobs", 1, "--noplots").code == 0
    assert untimed_summary(Path("runs/compare/exp")) == untimed_summary(reference)
    assert not list(Path("runs").rglob("*.part"))


def test_ctrl_c_stops_every_worker_and_says_how_to_go_on(cli, trained):
    with start([*trained, "--jobs", 2, "--epochs", 500], start_new_session=True) as process:
        wait_for(lambda: list(Path().glob("runs/compare/exp/runs/*/results.csv")), process)
        os.killpg(process.pid, signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    assert process.returncode == 130
    assert "compare.py --resume runs/compare/exp" in output
    assert not re.search("Traceback|Warning", output)


def test_submitit_gives_the_same_summary_though_a_job_is_preempted(cli, trained, reference):
    with start([*trained, "--cluster", "local", "--jobs", 2]) as process:
        wait_for(lambda: list(Path().glob("runs/compare/exp/runs/*/results.csv")), process)
        jobs = [job for job in psutil.Process(process.pid).children(True) if "submitit.core._submit" in job.cmdline()]
        min(jobs, key=psutil.Process.create_time).send_signal(signal.SIGUSR2)
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    assert any("Requeued job" in log.read_text() for log in Path("runs/compare/exp/jobs").glob("*_log.*"))
    assert untimed_summary(Path("runs/compare/exp")) == untimed_summary(reference)


def test_only_what_is_new_is_run(cli, trained, copied):
    same = [*trained, "--jobs", 1]
    assert "4 of 4 runs are done" in cli(*same).out
    grown = cli(*same, "--box-loss", "ciou", "eiou", "iou", "--seeds", 3).out
    assert re.search(r"4 of 9 runs are done.*5 runs to train", grown, re.DOTALL)
    before = (copied / "summary.csv").read_bytes()
    reordered = cli(*same, "--box-loss", "iou", "ciou").out
    assert "4 of 4 runs are done" in reordered
    assert (copied / "summary.csv").read_bytes() == before
    assert [row["arm"] for row in table("runs/compare/exp2/summary.csv")] == ["iou", "ciou"]


@pytest.mark.parametrize("change", ["epochs", "hyp", "label", "pixels", "weights"])
def test_a_run_of_other_settings_or_data_is_never_reused(cli, own_data, quick, change):
    cli(*quick)
    Path("my.yaml").write_text("box: 0.05")
    flags = [*flags_of(own_data, 1), "--seeds", 1, "--hyp", "my.yaml", "--weights", "runs/train/exp/weights/last.pt"]
    assert cli(*flags).code == 0
    if change == "hyp":
        Path("my.yaml").write_text("box: 0.06")
    elif change == "label":
        (own_data.parent / "labels/train/train0000.txt").write_text("0 0.5 0.5 0.2 0.2")
    elif change == "pixels":  # with the file's length unchanged
        content = bytearray((image := own_data.parent / "images/train/train0000.jpg").read_bytes())
        content[30] += 1
        image.write_bytes(content)
    elif change == "weights":
        cli(*quick, "--seed", 1, "--exist-ok")
    outcome = cli(*flags, *["--epochs", 2] * (change == "epochs"))
    assert "1 run to train" in outcome.out
    assert "runs/compare/exp2" in outcome.out


def test_copies_are_equivalent_a_crippled_arm_is_worse_and_a_diverged_one_is_unstable(cli, tmp_path, demo_weights):
    data = draw_dataset(tmp_path / "data", {"train": 32, "val": 24})
    files = {"a.yaml": "", "b.yaml": "", "nobox.yaml": "box: 0", "wild.yaml": "optimizer: SGD\nlr0: 1e12\nclip_norm: 0"}
    for name, text in files.items():
        Path(name).write_text(f"loss: v4\n{text}")  # another decode than the weights have, so boxes must be learnt
    flags = [*flags_of(data, 6)[:-1], "--weights", demo_weights, "--img", 128, "--seeds", 3, "--val-period", 6]
    outcome = cli(*flags, "--hyp", *files)
    rows = {row["arm"]: row for row in table("runs/compare/exp/summary.csv")}
    assert [row["verdict"] for row in rows.values()] == ["baseline", "equivalent", "worse", "unstable"]
    assert [rows["a"][key] for key in ("AP", "AP_sd", "AP75")] == [rows["b"][key] for key in ("AP", "AP_sd", "AP75")]
    assert (rows["wild"]["diverged"], float(rows["wild"]["AP"])) == ("3", 0)
    assert "wild is unstable: it diverged in 3 of 3 runs" in outcome.out
    assert [run["status"] for run in table("runs/compare/exp/runs.csv")].count("diverged") == 3
    page = Path("runs/compare/exp/report.html").read_text(encoding="utf-8")
    assert page.index("<h1>Use a. With 95% confidence, no other stable arm") < page.index("worse than a.")
    assert not re.search(r'(src|href)="(?!data:)|<script', page)


def test_one_seed_gives_no_verdict_and_v4_has_v3_as_its_baseline(cli, small):
    outcome = cli(*small, "--loss", "v4", "--box-loss", "giou", "--seeds", 1)
    rows = table("runs/compare/exp/summary.csv")
    assert [(row["loss"], row["verdict"]) for row in rows] == [("v3 bce+mse", "baseline"), ("v4 giou", "no verdict")]
    assert not outcome.err


@pytest.mark.parametrize(
    ("hyp", "words"),
    [
        ({"box_loss": "focal_eiou"}, ""),
        ({"lr0": 0.01}, ""),
        ({"loss": "v3"}, "family"),
        ({"recipe": "yolov5"}, "recipe"),
        ({"box_loss": "eiou", "box": 0.1}, "box, the box term"),
    ],
)
def test_more_than_one_difference_is_named(hyp, words):
    caution = ArmDiff.between(build_hyp({}).to_dict(), build_hyp(hyp).to_dict()).caution()
    assert words in caution
    assert bool(words) == bool(caution)


def test_gains_are_tuned_on_training_images_and_arms_scored_on_test(cli, tmp_path, demo_weights):
    data = draw_dataset(tmp_path / "data", {"train": 12, "val": 3, "test": 5})
    flags = [
        *flags_of(data, 1),
        "--img",
        128,
        "--weights",
        demo_weights,
        "--jobs",
        1,
        "--box-loss",
        "eiou",
        "--seeds",
        1,
    ]
    assert cli(*flags, "--tune-gain", "--task", "test").code == 0
    study, trials = Path("runs/compare/exp"), {}
    for run in study.glob("runs/*-gain-*"):
        assert {Path(line).parent.name for line in (run / "val_images.txt").read_text().split()} == {"train"}
        trials[yaml.safe_load((run / "hyp.yaml").read_text())["box"]] = json.loads(
            (run / "score-val.json").read_text()
        )["coco"]["AP"]
    assert sorted(trials) == [0.02, 0.05, 0.125]
    assert trials[float(table(study / "summary.csv")[0]["box_gain"])] == max(trials.values())
    (run,) = table(study / "runs.csv")
    assert float(run["AP"]) == pytest.approx(
        ioulab.val(study / run["weights"], task="test").metrics.coco["AP"], abs=1e-4
    )


def test_names_stay_text_and_the_reported_command_repeats_the_study(cli, own_data):
    own_data.write_text(own_data.read_text().replace("ellipse", "'<i>$x$'"))
    name = "=<b>&a_b|$%.yaml"
    Path(name).write_text("box_loss: eiou")
    cli(*flags_of(own_data, 1)[:-1], "--jobs", 1, "--seeds", 2, "--hyp", "hyp.ciou.yaml", name)
    study = Path("runs/compare/exp")
    page = (study / "report.html").read_text(encoding="utf-8")
    assert not re.search("<[bi]>", page)
    assert table(study / "summary.csv")[1]["arm"] == "'=<b>&a_b|$%"
    assert r"=\textless{}b\textgreater{}\&a\_b\textbar{}\$\% &" in (study / "table.tex").read_text(encoding="utf-8")
    assert r"| =\<b\>\&a\_b\|\$% |" in (study / "table.md").read_text(encoding="utf-8")
    words = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", page)[1]))
    assert "4 of 4 runs are done" in cli(*words[words.index("compare") :], "--noplots").out


def test_a_plugin_starts_each_run_afresh_and_its_edits_count(cli, small):
    code = (
        "import ioulab\n@ioulab.register_box_loss\nclass Drifting:\n    calls = 0\n"
        "    def __call__(self, pred, target):\n        self.calls += 1\n"
        "        return ioulab.box_loss(pred, target) * self.calls\n"
    )
    Path("drift.py").write_text(code)
    flags = [*small, "--plugin", "drift.py", "--box-loss", "ciou", "drifting"]
    try:
        cli(*flags, "--seeds", 2)
        cli(*flags, "--seeds", 1, "--seed", 1, "--project", "other")
        Path("drift.py").write_text(code.replace("+= 1", "+= 20"))
        assert re.search("exp2.*2 of 4 runs are done", cli(*flags, "--seeds", 2).out, re.DOTALL)
        Path("second.py").write_text(code.replace("Drifting", "Second"))
        grown = cli(*flags, "second", "--seeds", 2, "--plugin", "drift.py", "second.py").out
        assert re.search("exp2.*4 of 6 runs are done", grown, re.DOTALL)
        assert "add --plugin drift.py" in cli("compare", "--resume").err
    finally:
        forget_plugins()
    (alone,) = Path("other").rglob("drifting*/weights/last.pt")
    assert tensors_of(alone) == tensors_of(Path("runs/compare/exp/runs", *alone.parts[-3:]))


def test_other_studies_in_the_project_change_nothing(cli, small):
    flags = [*small, "--epochs", 1, "--seeds", 1]
    assert "batch 16" in cli(*flags, "--hyp", "hyp.scratch-low.yaml", "--name", "lr1").out
    assert "batch 8" in cli(*flags, "--box-loss", "ciou", "--name", "other").out
    assert "Saving to runs/compare/lr\n" in cli(*flags, "--hyp", "hyp.scratch-low.yaml", "--name", "lr").out
    assert "Leave --name" in cli("compare", "--resume", "runs/compare/lr", "--name", "new").err


def test_a_resumed_study_keeps_its_arms_its_report_and_true_curves(cli, tiny_data):
    Path("mine.yaml").write_text("box_loss: eiou")
    cli(*flags_of(tiny_data), "--jobs", 1, "--seeds", 1, "--hyp", "mine.yaml", "--noval")
    Path("mine.yaml").write_text("box_loss: siou")
    outcome = ioulab.compare(resume=True, seeds=2, jobs=1)
    assert outcome.baseline.arm.hyp.loss.box_loss == "eiou"
    assert "runs/compare/exp/study-arms.yaml" in outcome.info.command
    assert Path("runs/compare/exp/study-arms.yaml").read_text() == "mine:\n  box_loss: eiou\n"
    outcome.baseline.scores[1].history[0]["metrics/mAP_0.5:0.95"] = 0.5  # which the other seed has no figure beside
    assert list(learning_curves(outcome).axes[0].lines[0].get_xdata()) == [2]
    cli("compare", "--resume", "--noplots")
    assert Path("runs/compare/exp/report.html").exists()


def test_patience_waits_for_a_validation_and_is_reported(cli, small):
    history = History(("box",), [{"metrics/mAP_0.5": 0.5, "metrics/mAP_0.5:0.95": 0.5}, {}, {}])
    assert history.epochs_since_best() == 0
    history.rows.append({"metrics/mAP_0.5": 0.1, "metrics/mAP_0.5:0.95": 0.1})
    assert history.epochs_since_best() == 3
    outcome = cli(*small, "--epochs", 40, "--patience", 1, "--seeds", 1, "--box-loss", "ciou")
    assert "stopped early in 1 of 1 run" in outcome.out


def test_from_python(cli, tiny_data):
    state = torch.random.get_rng_state()
    outcome = ioulab.compare(data=tiny_data, img=64, epochs=1, box_loss=["ciou", "iou"], seeds=1, jobs=1, noplots=True)
    assert [(arm.name, arm.verdict) for arm in outcome.arms] == [("ciou", "baseline"), ("iou", "no verdict")]
    assert outcome.choice.usable_weights.is_file()
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--box-loss", "ciou", "eoiu"], ["--box-loss", "eoiu", "Known"]),
        (["--hyp", "hyp.ciou.yaml", "missing.yaml"], ["missing.yaml"]),
        (["--hyp", "hyp.ciou.yaml", "hyp.eiou.yaml", "--box-loss", "iou"], ["one hyp file"]),
        (["--hyp", "hyp.v3.yaml", "--box-loss", "iou"], ["--loss v4"]),
        (["--task", "test"], ["no test split"]),
        (["--seeds", 0], ["--seeds", "auto"]),
        (["--seeds", 5, "--max-seeds", 4], ["--max-seeds"]),
        (["--margin", 1], ["--margin"]),
        (["--resume"], ["nothing to resume"]),
        (["--resume", "."], ["study.json"]),
        (["--sbatch", "partition=gpu"], ["--cluster slurm"]),
        (["--evolve"], ["train's --evolve"]),
    ],
)
def test_mistakes_are_refused(refused, small, flags, words):
    refused([*small, *flags], *words)


def test_val_gives_the_resampled_interval_of_several_models(cli, reference):
    first, *_, last = (reference / run["weights"] for run in table(reference / "runs.csv"))
    assert "95% over images" in cli("val", "--weights", first, last, first).out
    models = json.loads(Path("runs/val/exp/metrics.json").read_text())["models"]
    low, high = models[1]["AP_diff_images"]
    assert low < models[1]["AP_diff"] == models[1]["AP"] - models[0]["AP"] < high
    assert models[2]["AP_diff_images"] == [0, 0]


def test_a_script_needs_no_main_guard(cli, tiny_data):
    Path("script.py").write_text(
        "import sys, ioulab\nprint('started')\n"
        "ioulab.compare(data=sys.argv[1], img=64, epochs=1, box_loss='ciou', seeds=2, jobs=2, noplots=True)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "script.py", tiny_data], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "started\n"), result.stderr
    assert len(table("runs/compare/exp/runs.csv")) == 2


def test_a_damaged_run_never_becomes_the_winner(cli, trained, copied):
    first, second = (copied / run["weights"] for run in table(copied / "runs.csv")[:2])
    first.write_bytes(first.read_bytes()[:100_000])
    assert cli(*trained).code == 0
    assert (copied / "winner.pt").read_bytes() == second.read_bytes()


def test_exist_ok_never_overwrites_a_table_of_the_users(refused, small):
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("mine")
    refused([*small, "--project", ".", "--name", "paper", "--exist-ok"], "table.tex", "did not write")


def test_an_arm_that_wins_becomes_the_winner(cli, tmp_path, demo_weights):
    data = draw_dataset(tmp_path / "data", {"train": 32, "val": 24})
    Path("nobox.yaml").write_text("loss: v4\nbox: 0")  # another decode than the weights have, so boxes must be learnt
    Path("good.yaml").write_text("loss: v4")
    flags = [*flags_of(data, 6), "--weights", demo_weights, "--img", 128, "--seeds", 3, "--val-period", 6]
    outcome = cli(*flags, "--hyp", "nobox.yaml", "good.yaml")
    study = Path("runs/compare/exp")
    assert [row["verdict"] for row in table(study / "summary.csv")] == ["baseline", "better"]
    assert "winner.pt is a run of good" in outcome.out
    first_seed = next(run for run in table(study / "runs.csv") if run["arm"] == "good")
    assert (study / "winner.pt").read_bytes() == (study / first_seed["weights"]).read_bytes()
    assert ioulab.val(study / "winner.pt").metrics.coco["AP"] == pytest.approx(float(first_seed["AP"]), abs=1e-4)


def test_a_study_keeps_the_settings_that_it_began_with_and_lends_them_to_no_other(cli, small, monkeypatch):
    flags = [*small, "--epochs", 1, "--box-loss", "ciou"]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    assert "bfloat16" in cli(*flags, "--seeds", 1).out
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    extended = cli(*flags, "--seeds", 2)
    assert re.search("bfloat16.*exp\n1 of 2 runs are done", extended.out, re.DOTALL)
    assert "emulates" in extended.err
    assert "float32" in cli(*flags, "--seeds", 1, "--name", "other").out
