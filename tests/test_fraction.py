"""--fraction, the seeds of layers, and the count of operations: what arms that differ in data or network rest on."""

import re
from pathlib import Path

import pytest
import torch
from conftest import table, tensors_of
from test_study_inputs import MODEL

import ioulab
from ioulab.datasets.fraction import with_fraction
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.shapes import draw_dataset
from ioulab.models.flops import gflops
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.models.transfer import plan_transfer
from ioulab.utils.families import FAMILIES


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    return draw_dataset(tmp_path_factory.mktemp("twenty"), {"train": 20, "val": 2})


def names_in(dataset, fraction, seed):
    return {record.path.name for record in with_fraction(dataset, fraction, seed).splits["train"]}


def test_a_larger_share_holds_the_smaller_and_the_seed_draws_them(twenty):
    dataset = load_dataset(twenty, ("train", "val"), False)
    for seed in range(10):
        shares = [names_in(dataset, fraction, seed) for fraction in (0.001, 0.1, 0.25, 0.5, 1)]
        assert list(map(len, shares)) == [1, 2, 5, 10, 20]
        assert all(shares[index] < shares[index + 1] for index in range(4))
    assert names_in(dataset, 0.5, 0) != names_in(dataset, 0.5, 1)
    assert with_fraction(dataset, 0.1, 0).splits["val"] == dataset.splits["val"]


def test_the_smallest_share_has_an_object(tmp_path):
    data = draw_dataset(tmp_path, {"train": 8, "val": 2})
    for labels in sorted(tmp_path.glob("labels/train/*.txt"))[1:]:
        labels.write_text("")
    dataset = load_dataset(data, ("train", "val"), False)
    assert {name for seed in range(5) for name in names_in(dataset, 0.1, seed)} == {"train0000.jpg"}


@pytest.mark.slow
def test_a_run_on_a_share_says_so_and_resumes_on_the_same_images(cli, twenty):
    Path("model.yaml").write_text(MODEL)
    settings = {"data": twenty, "cfg": "model.yaml", "img": 64, "epochs": 2, "fraction": 0.25, "device": "cpu"}
    outcome = cli("train", "--noplots", *(word for key, value in settings.items() for word in (f"--{key}", value)))
    assert "Fraction: 5 of the 20 training images" in outcome.out
    assert re.search(r"Model: model.yaml, [\d,]+ parameters, 0.00\d+ GFLOPs at 64 px", outcome.out)
    with pytest.raises(ZeroDivisionError):
        ioulab.train(name="cut", noplots=True, on_epoch=lambda row: 1 / 0, **settings)
    assert "changes 'fraction'" in cli("train", "--resume", "runs/train/cut", "--fraction", 0.5).err
    assert cli("train", "--resume", "runs/train/cut").code == 0
    assert len(table("runs/train/cut/results.csv")) == 2
    assert tensors_of("runs/train/cut/weights/last.pt") == tensors_of("runs/train/exp/weights/last.pt")


def network_of(name, seed=None):
    spec = read_model_spec(Path(name))
    with torch.random.fork_rng():
        return Network(spec, 80, FAMILIES["v8" if spec.is_anchor_free else "v5"].head, seed=seed)


def has_same_weights(layer, other):
    return all(torch.equal(*pair) for pair in zip(layer.parameters(), other.parameters(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("plain", "edited"), [("yolo11n", "yolo11n-ca"), ("yolov5n", "yolov5n-cbam")])
def test_layers_that_two_networks_share_start_from_the_same_weights(plain, edited):
    source = network_of(f"{plain}.yaml", seed=3)
    target = network_of(f"{edited}.yaml", seed=3)
    origins = plan_transfer(source, target).origins
    assert len(origins) == len(source.layers) < len(target.layers)
    assert all(has_same_weights(target.layers[index], source.layers[origin]) for index, origin in origins.items())
    assert has_same_weights(target.head, source.head)
    kernels = [tensor.detach().numpy().tobytes() for tensor in source.parameters() if tensor.ndim == 4]
    assert len(set(kernels)) == len(kernels)
    assert not has_same_weights(network_of(f"{plain}.yaml", seed=4).layers[0], source.layers[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "published"), [("yolov5n", 4.5), ("yolov8n", 8.7), ("yolo11n", 6.5)])
def test_gflops_are_the_published_ones(name, published):
    assert gflops(network_of(f"{name}.yaml"), 640) == pytest.approx(published, abs=0.06)
