"""Runs and studies keep the split that they had, though release 0.2.0 took no account of clips."""

import shutil
from pathlib import Path

import pytest
from PIL import Image
from test_released_formats import STUDY_AND_EXPORT_FORMAT_1, stored_by

from ioulab.datasets.loading import load_dataset

pytestmark = pytest.mark.slow
SCRIPT = """
import pathlib, shutil, sys, ioulab
pathlib.Path("clips").mkdir()
for number, image in enumerate(sorted(pathlib.Path(sys.argv[1]).parent.glob("images/train/*"))):
    name = f"clips/clip{number % 4}_frame{number}"
    shutil.copy(image, name + ".jpg")
    shutil.copy(image.parents[2] / f"labels/train/{image.stem}.txt", name + ".txt")
settings = dict(data="clips", cfg="model.yaml", imgsz=64, noplots=True, device="cpu")
ioulab.compare(box_loss=["ciou"], seeds=1, jobs=1, epochs=1, tune_gain=True, **settings)
ioulab.train(epochs=2, on_epoch=lambda row: sys.exit(), **settings)
"""
RUN = Path("runs/train/exp")
STUDY = Path("runs/compare/exp")


@pytest.fixture(scope="module")
def release(tmp_path_factory, tiny_data):
    return stored_by(STUDY_AND_EXPORT_FORMAT_1, SCRIPT, tmp_path_factory.mktemp("release"), tiny_data)


def listed(run):
    return sorted(Path(line).stem for line in (run / "val_images.txt").read_text().splitlines())


def scored(cli, weights, data):
    flags = ["--save-txt", "--conf", 0.00001, "--task", "speed", "--project", "scored"]
    shutil.rmtree("scored", ignore_errors=True)
    assert cli("val", "--weights", weights, "--data", data, *flags).code == 0
    return sorted(path.stem for path in Path("scored/exp/labels").iterdir())


@pytest.fixture
def old_split(cli, release):
    """Copies what release 0.2.0 stored into the working folder, and gives the images that it held out."""
    shutil.copytree(release / "runs", "runs")
    names = listed(RUN)
    assert names != sorted(record.path.stem for record in load_dataset(release / "clips", ("val",)).splits["val"])
    return names


def test_an_old_run_resumes_with_its_split_and_then_stores_it(cli, release, old_split):
    outcome = cli("train", "--resume", RUN)
    assert (outcome.code, "frames of the same clips" in outcome.err) == (0, True), outcome
    assert listed(RUN) == old_split
    assert cli("train", "--resume", RUN).code == 0
    assert (
        scored(cli, shutil.copy(RUN / "weights/last.pt", "."), shutil.copytree(release / "clips", "moved")) == old_split
    )


def test_val_finds_an_old_models_images(cli, release, old_split):
    assert scored(cli, shutil.copy(RUN / "weights/last.pt", "."), release / "clips") == old_split
    for image in Path(shutil.copytree(release / "clips", "clips")).glob("*.jpg"):
        Image.open(image).save(image.with_suffix(".png"))
        image.unlink()
    assert scored(cli, RUN / "weights/last.pt", "clips") == scored(cli, STUDY / "winner.pt", "clips") == old_split


def test_an_old_study_keeps_its_split_and_that_of_its_tuning(cli, old_split):
    tuning_split = listed(next(STUDY.glob("runs/*-gain-*")))
    resume = ["compare", "--resume", STUDY, "--jobs", 1, "--noplots"]
    for _ in range(2):  # the second time, the record is of today's format
        outcome = cli(*resume)
        assert (outcome.code, "to train" in outcome.out) == (0, False), outcome
    shutil.rmtree(next(STUDY.glob("runs/*-gain-*")))
    assert cli(*resume, "--seeds", 2, "--reuse").code == 0
    assert [listed(run) for run in STUDY.glob("runs/*-gain-*")] == [tuning_split] * 3
    assert {tuple(listed(run)) for run in STUDY.glob("runs/*-seed-*")} == {tuple(old_split)}
    assert list(STUDY.parent.iterdir()) == [STUDY]


def test_a_new_study_keeps_clips_together_also_in_its_tuning(cli, release, old_split):
    flags = ["--cfg", release / "model.yaml", "--img", 64, "--epochs", 1, "--device", "cpu", "--jobs", 1, "--noplots"]
    outcome = cli("compare", "--data", release / "clips", "--box-loss", "ciou", "--seeds", 1, "--tune-gain", *flags)
    assert (outcome.code, "too high" in outcome.err) == (0, False), outcome
    study = STUDY.with_name("exp2")
    splits = {tuple(listed(run)) for run in study.glob("runs/*")}
    assert [(len(names), len({name.partition("_")[0] for name in names})) for names in splits] == [(4, 1)] * 2
    assert tuple(scored(cli, study / "winner.pt", release / "clips")) == tuple(
        listed(next(study.glob("runs/*-seed-*")))
    )
    assert listed(next(STUDY.glob("runs/*-seed-*"))) == old_split
