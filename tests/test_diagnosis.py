"""val --report names what limits a model, says what it could not measure, and gives commands that run."""

import html
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from conftest import table
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ioulab
from ioulab.cli.invocation import Invocation
from ioulab.datasets.records import Record
from ioulab.datasets.shapes import draw_dataset
from ioulab.diagnosis import evidence, job
from ioulab.diagnosis.label_signal import label_signal
from ioulab.diagnosis.sizes import size_bands
from ioulab.evaluation.matching import Matching
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Detections, areas, to_xywh

RESULTS = Path("runs/val/exp")


def scene(rng, images=30):
    """Images of nine objects that lie apart, and detections that are a few pixels off."""
    records = []
    image_detections = []
    corners = np.array([(x, y) for x in (10, 210, 410) for y in (10, 210, 410)], float)
    for image in range(images):
        boxes = np.hstack((corners, corners + np.exp(rng.uniform(2.5, 5.2, (9, 1)))))
        classes = rng.integers(3, size=9)
        flags = np.zeros((2, 9), bool)
        records.append(Record(Path(f"{image}.jpg"), (640, 640), boxes, classes, *flags, areas(boxes)))
        scores = np.sort(rng.uniform(0.5, 0.9, 9))[::-1]
        image_detections.append(Detections(boxes + rng.uniform(-2, 2, (9, 4)), scores, classes.copy()))
    return records, image_detections


def test_the_bands_of_sizes_are_cocos_at_the_networks_input():
    records, image_detections = scene(np.random.default_rng(0))
    bands = size_bands(Matching(records, image_detections, 3), Predictor(None, InputGeometry.square(256), None))

    def entries(images):
        for image_id, image in enumerate(images):
            for index, box in enumerate(to_xywh(image.boxes).tolist()):
                entry = {"image_id": image_id, "category_id": int(image.classes[index]), "bbox": box, "iscrowd": 0}
                yield entry | {"id": 9 * image_id + index + 1, "area": box[2] * box[3]}

    truth = COCO()
    ids = {"images": [{"id": index} for index in range(30)], "categories": [{"id": index} for index in range(3)]}
    truth.dataset = ids | {"info": {}, "annotations": list(entries(records))}
    truth.createIndex()
    scores = np.concatenate([found.scores for found in image_detections])
    results = [entry | {"score": score} for entry, score in zip(entries(image_detections), scores, strict=True)]
    oracle = COCOeval(truth, truth.loadRes(results), "bbox")
    oracle.params.areaRng = [[0, 1e10], [0, 40**2], [40**2, 120**2], [120**2, 1e10]]  # 16 and 48 px at 0.4 times
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [band.ap for band in bands] == pytest.approx(oracle.stats[3:6])
    assert (sum(band.objects for band in bands), sum(band.weight for band in bands)) == (270, pytest.approx(1))


@pytest.mark.parametrize("seed", range(5))
def test_swapped_labels_are_a_signal_and_a_models_weak_guesses_are_not(seed):
    rng = np.random.default_rng(seed)
    records, image_detections = scene(rng, images=60)
    assert label_signal(Matching(records, image_detections, 3)).mixups == []
    swapped = 0
    for record in records:
        is_swapped = (record.classes == 0) & (rng.random(9) < 0.2)
        record.classes[is_swapped] = 2
        swapped += is_swapped.sum()
    matching = Matching(records, image_detections, 3)
    signal = label_signal(matching)
    assert [(mixup.labelled, mixup.seen, len(mixup.suspects)) for mixup in signal.mixups] == [(2, 0, swapped)]
    clean = Matching(*scene(np.random.default_rng(seed), images=60), 3)
    assert signal.cost_of_mixups() == pytest.approx(clean.coco_metrics()["AP"] - matching.coco_metrics()["AP"])

    for record, found in zip(records, image_detections, strict=True):
        found.scores[record.classes != found.classes] = 0.4
    assert label_signal(Matching(records, image_detections, 3)).mixups == []


@pytest.fixture
def retold(cli, demo_run):
    """Gives a copy of the demo's checkpoint whose run is said to have had a small dataset, and other settings."""
    import torch

    data = draw_dataset(Path("my data").absolute(), {"train": 40, "val": 20})

    def retell(hyp=(), **settings):
        content = torch.load(demo_run / "weights/last.pt", weights_only=True)
        content["data"] = str(data)
        content["run"]["settings"] |= {"data": str(data), **settings}
        content["run"]["hyp"] |= dict(hyp)
        torch.save(content, "last.pt")
        return "last.pt"

    return retell


def findings_of(folder=RESULTS):
    return json.loads((folder / "metrics.json").read_text())["findings"]


def arguments_of(command):
    words = shlex.split(command)
    return words[next(index for index, word in enumerate(words) if word in ("compare", "check")) :]


def test_swapped_training_labels_come_first(cli, retold):
    weights = retold()
    for label in sorted(Path("my data/labels/train").iterdir())[::3]:
        label.write_text(
            "".join(f"2{line[1:]}" if line[0] == "0" else line for line in label.read_text().splitlines(True))
        )
    outcome = cli("val", "--weights", weights, "--report", "--img", 128)
    findings = findings_of()
    assert findings[0]["title"] == "Labels of ellipse and triangle look mixed up"
    data = str(Path("my data/shapes.yaml").absolute())
    assert arguments_of(findings[0]["command"]) == ["check", data, "--weights", weights, "--imgsz", "128"]
    page = html.unescape((RESULTS / "report.html").read_text(encoding="utf-8"))
    for text in (outcome.out, page):
        assert all(finding["title"] in text and finding["command"] in text for finding in findings)
        assert "The dataset has changed since training" in text
        assert "Not measured" not in text
        assert "those very labels" not in text


def test_too_small_an_image_size_comes_first_and_samples_bound_the_work(retold, monkeypatch):
    monkeypatch.setattr(evidence, "SAMPLE", 12)
    sizes = []
    match_split = evidence.match_split

    def counting(predictor, dataset, split, *rest):
        sizes.append(len(dataset.splits[split]))
        return match_split(predictor, dataset, split, *rest)

    monkeypatch.setattr(evidence, "match_split", counting)
    result = ioulab.val(retold(), report=True, imgsz=64)
    assert (result.findings[0]["topic"], result.report) == ("size", RESULTS / "report.html")
    assert result.findings[0]["advice"] == "Run the model at its own size, 160 px."
    assert set(sizes) == {12}


@pytest.fixture
def gathered(monkeypatch):
    """Collects the remedies and the evidence of each diagnosis, and draws no page."""
    seen = []
    diagnose = job.diagnose
    monkeypatch.setattr(job, "diagnose", lambda *arguments: seen.append(arguments) or diagnose(*arguments))
    monkeypatch.setattr(job, "diagnosis_page", lambda *_: "")
    monkeypatch.setattr("ioulab.evaluation.report.draw_all", lambda *_: None)
    return seen


def test_a_real_run_is_measured_on_its_own_images_and_its_studies_repeat_it(cli, quick, gathered, monkeypatch):
    from ioulab.cli.flags import parse_flags
    from ioulab.config.options.training import CompareOptions
    from ioulab.study.definition import define_study
    from ioulab.training.loader import TrainLoader

    trained_on = []
    build_loader = TrainLoader.__init__

    def noting(loader, images, *rest):
        trained_on.extend(record.path for record in images.records)
        build_loader(loader, images, *rest)

    monkeypatch.setattr(TrainLoader, "__init__", noting)
    Path("my.yaml").write_text("box_loss: giou\nmosaic: 0.5\n")
    flags = ["--fraction", 0.5, "--seed", 3, "--freeze", 2, "--single-cls", "--hyp", "my.yaml", "--epochs", 2]
    flags += ["--batch-size", 3]
    last_line = cli(*quick, *flags).out.splitlines()[-1]
    assert cli(*shlex.split(last_line[last_line.index(" val ") :])).code == 0

    ((measured, remedies),) = gathered
    assert [record.path for record in measured.train.labels.matching.records] == trained_on
    assert (len(trained_on), measured.train.trained_on.has_changed, measured.unmeasured) == (8, False, [])
    assert yaml.safe_load((RESULTS / "hyp.yaml").read_text()) == {"box_loss": "giou", "mosaic": 0.5}
    assert len(findings_of()) in (2, 3)
    assert remedies.notes == []
    expected = {
        "larger_images": "imgsz=64,128",
        "more_images": "fraction=0.5,1",
        "more_epochs": "epochs=2,6",
        "other_box_loss": "box_loss=giou,eiou",
        "stronger_model": "weights=none,yolov5n.pt",
    }
    shutil.copy("runs/train/exp/weights/best.pt", "yolov5n.pt")  # so that nothing is downloaded
    for remedy, varied in expected.items():
        options = parse_flags(CompareOptions, arguments_of(getattr(remedies, remedy)().command)[1:], "", "")
        assert options.vary == (varied,)
        baseline, _ = define_study(options).arms
        run = baseline.applied_to(options)
        assert (run.imgsz, run.epochs, run.fraction, run.freeze, run.single_cls) == (64, 2, 0.5, (2,), True)
        assert (run.seed, run.batch_size) == (3, None if remedy == "larger_images" else 3)
        assert (baseline.hyp.loss.box_loss, baseline.hyp.augment.mosaic) == ("giou", 0.5)


def test_nothing_is_made_up_for_a_model_that_finds_nothing_and_has_lost_its_dataset(cli, retold, gathered):
    outcome = cli("val", "--weights", retold(data="gone.yaml"), "--report", "--conf", 1, "--img", 32)
    assert [finding["title"] for finding in findings_of() if finding["topic"] != "epochs"] == [
        "The model finds almost nothing"
    ]
    assert "Not measured: the score on the training images, as the run's dataset is not at gone.yaml" in outcome.out
    assert "Detections below --conf 1 were dropped" in outcome.out


def test_training_images_are_not_passed_off_as_unseen(cli, retold, gathered):
    flags = ["--report", "--img", 64, "--data", "my data/images/train"]
    outcome = cli("val", "--weights", retold(), *flags)
    assert "training images, or near copies of them, so their scores will be too high (40 cases)" in outcome.out
    outcome = cli("val", "--weights", retold(data="gone.yaml"), *flags)
    assert "so its train split was scored" in outcome.out


def test_the_commands_run_the_model_as_val_did(cli, retold, gathered):
    weights = retold()
    Path("my data/labels/val/val0000.txt").write_text("broken")
    Path("my data/other.yaml").write_text("train: images/val\nval: images/val\nnames: [cat, dog, owl]")
    flags = ["--data", "my data/other.yaml", "--single-cls", "--skip-bad", "--img", 64, "--tile", 0]
    assert cli("val", "--weights", weights, "--report", *flags).code == 0
    ((_, remedies),) = gathered
    assert "--skip-bad" in remedies.more_epochs().command
    at_own_size = shlex.split(remedies.larger_images().command)
    assert cli(*at_own_size[at_own_size.index("val") :]).code == 0

    Path("my data/labels/val/val0000.txt").write_text("")
    audit = arguments_of(remedies.review_labels(is_train_split=False).command)
    assert audit[4:] == ["--imgsz", "64", "--single-cls", "--tile", "0"]
    assert cli(*audit).code == 0
    rows = table(Path("runs/check/exp/suspects.csv"))
    assert ("val0000.txt", "missing", "item") in {
        (Path(row["label_file"]).name, row["kind"], row["model_class"]) for row in rows
    }
    assert "wrong class" not in {row["kind"] for row in rows}


@pytest.mark.parametrize(("cfg", "is_same"), [("gone/yolov5n.yaml", True), ("gone/yolov5s.yaml", False)])
def test_a_study_of_another_network_is_told(cli, retold, gathered, cfg, is_same):
    outcome = cli("val", "--weights", retold(cfg=cfg, data="gone.yaml"), "--report", "--img", 32, "--conf", 1)
    assert ("The studies have another network" not in outcome.out) == is_same


def test_what_has_no_diagnosis_is_refused(refused):
    refused(["val", "--report", "--weights", "a.pt", "b.pt"], "--report", "one model")
    refused(["val", "--report", "--weights", "a.json"], "--report", "applies to a model")
    refused(["val", "--report", "--task", "train"], "--report", "--task val")


def test_a_command_with_no_script_is_spelt_as_a_module():
    invocation = Invocation(("python",), (), launchers=Path())
    assert invocation.command("compare", "--seeds", 3) == "python compare.py --seeds 3"
    assert invocation.command("check", "data") == "python -m ioulab check data"
