import dataclasses
from pathlib import Path

import pytest
import torch

import ioulab
from ioulab.config.hyp import build_hyp
from ioulab.config.options.training import TrainOptions
from ioulab.training import resolve
from ioulab.training.inputs import read_inputs
from ioulab.training.spec import ROLES, RunSettings
from ioulab.training.trainer import Trainer

# Another value for each setting, and whether a run with it may stand in for the first.
CHANGES = {
    "data": ("elsewhere", True),
    "cfg": ("renamed.yaml", True),
    "weights": ("renamed.pt", True),
    "single_cls": (True, True),  # the dataset's digest tells these two
    "skip_bad": (True, True),
    "ungrouped_split": (True, True),
    "epochs": (7, False),
    "imgsz": (96, False),
    "tile": (64, False),
    "fraction": (0.5, False),
    "batch_size": (3, False),
    "seed": (1, False),
    "rect": (True, False),
    "multi_scale": (True, False),
    "noautoanchor": (True, False),
    "frozen_layers": ((0,), False),
    "new_layers": ((0,), False),
    "spares_pretrained": (True, False),
    "loaded_levels": ((True,), True),
    "patience": (5, False),
    "noval": (True, True),
    "val_period": (2, True),
    "device": ("cuda:1", False),
    "device_was_given": (True, True),
    "precision": ("float16", False),
    "compile": (True, False),
    "threads": (99, False),
    "cache": ("disk", True),
    "workers": (9, True),
    "world_size": (2, False),
    "sync_bn": (True, False),
    "name": ("other", True),
    "nosave": (True, True),
    "noplots": (True, True),
    "save_period": (2, True),
}


@pytest.fixture(scope="module")
def spec(tiny_data):
    inputs = read_inputs(tiny_data, None, skip_bad=False, single_cls=False)
    options = TrainOptions(data=tiny_data, imgsz=64, patience=0)
    return resolve.resolve_spec(options, build_hyp({}), inputs, torch.device("cpu"))


@pytest.mark.parametrize("name", ROLES)
def test_the_key_changes_with_each_setting_that_decides_a_result(spec, name):
    value, is_the_same_run = CHANGES[name]
    assert getattr(spec.settings, name) != value
    assert (spec.with_settings(**{name: value}).key == spec.key) == is_the_same_run


def test_some_settings_decide_only_in_part(spec):
    assert spec.with_settings(device="cuda:0").key == spec.with_settings(device="cuda:1").key
    assert spec.with_settings(cache="device").key != spec.key
    patient = spec.with_settings(patience=3)
    assert len({patient.key, patient.with_settings(noval=True).key, patient.with_settings(val_period=2).key}) == 3


def test_the_key_changes_with_the_hyp_the_model_and_each_digest(spec):
    others = [spec.with_hyp(build_hyp(spec.hyp.to_dict() | {"box": 0.06}), 0)]
    model = dataclasses.replace(spec.model, document=spec.model.document | {"width_multiple": 0.5})
    others.append(dataclasses.replace(spec, model=model))
    for field in dataclasses.fields(spec.digests):
        others.append(dataclasses.replace(spec, digests=dataclasses.replace(spec.digests, **{field.name: "other"})))
    assert len({spec.key, *(other.key for other in others)}) == 1 + len(others)


def test_settings_are_stored_under_their_released_keys(spec):
    stored = spec.with_settings(frozen_layers=(0, 1)).settings.to_dict()
    assert (stored["frozen_rows"], stored["new_rows"], stored["ranks"]) == ([0, 1], [], 1)
    assert RunSettings.from_dict(stored) == dataclasses.replace(spec.settings, frozen_layers=(0, 1))


def test_a_large_datasets_images_are_read_for_their_digest_only_after_an_epoch(cli, quick, own_data, monkeypatch):
    monkeypatch.setattr(resolve, "is_quick_to_read", lambda dataset: False)
    digests = []

    def note_digest(row):
        digests.append(torch.load("runs/train/exp/weights/last.pt")["run"]["dataset_digest"])
        if Path("gone").exists():
            Path("gone").rename(own_data.parent)

    train_epoch = Trainer.train_epoch

    def losing_the_disk(trainer, epoch):
        if epoch == 0:
            own_data.parent.rename("gone")
        return train_epoch(trainer, epoch)

    monkeypatch.setattr(Trainer, "train_epoch", losing_the_disk)
    ioulab.train(data=own_data, imgsz=64, epochs=2, noplots=True, on_epoch=note_digest)
    assert [digest is None for digest in digests] == [True, False]
