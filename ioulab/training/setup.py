"""Everything before the first step. Whatever can be known to be wrong stops here, before a run folder is made."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab import __version__
from ioulab.checkpoint import Model, load_model
from ioulab.datasets.classes import as_single_class
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.shapes import shapes_dataset
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device, describe_device
from ioulab.errors import IoULabError
from ioulab.hyp import Hyp, read_hyp
from ioulab.options import TrainOptions
from ioulab.tables import counted
from ioulab.training.anchors import advise_on_small_boxes, check_anchors
from ioulab.training.first_weights import choose_spec, first_network, has_pretrained_backbone
from ioulab.training.settings import RunSettings, resolve

log = logging.getLogger(__name__)


@dataclass
class Setup:
    hyp: Hyp
    run: RunSettings
    model: Model
    dataset: Dataset
    pretrained: bool

    def __post_init__(self) -> None:
        self.train_images, self.val_images = (
            ImageStore(self.dataset.splits[split], self.run.framing, self.run.cache) for split in ("train", "val")
        )

    def describe(self) -> None:
        run, recipe, model = self.run, self.hyp.recipe, self.model
        splits = ", ".join(_amount(split, self.dataset.splits[split]) for split in ("train", "val"))
        log.info("Data: %s: %s, %s", run.data, counted(len(model.names), "class", "classes"), splits)
        log.info("Model: %s, %s", run.cfg, counted(model.network.parameter_count(), "parameter"))
        log.info(
            "Recipe: %s (%s at %g), %s at %d px%s, batch %d, %s, seed %d",
            *(recipe.recipe, recipe.optimizer, recipe.lr0, counted(run.epochs, "epoch"), run.imgsz),
            f" on tiles of {run.tile}" if run.tile else "",
            *(run.batch_size, run.precision, run.seed),
        )


def set_up(options: TrainOptions) -> Setup:
    device, hyp = choose_device(options.device), read_hyp(options.hyp, options.hyp_flags())
    announce(hyp, device)
    source = load_model(options.weights) if options.weights else None
    spec = choose_spec(options, hyp, source)
    stand_in_anchors = isinstance(spec.anchors, int)
    if stand_in_anchors and options.noautoanchor:
        raise IoULabError(
            f"--noautoanchor: only a count of anchors is given, so they must be fitted. List them in {spec.origin}."
        )
    dataset = training_dataset(options.data or _drawn_shapes(), options.skip_bad, options.single_cls)
    torch.manual_seed(options.seed)
    network, _ = first_network(spec, hyp, dataset.names, source)
    run = resolve(options, hyp, dataset, network, device)
    model = Model(network, dataset.names, run.imgsz, hyp.loss.label, dataset.source, run.tile)
    setup = Setup(hyp, run, model, dataset, pretrained=source is not None or has_pretrained_backbone(spec))
    setup.describe()
    advise_on_small_boxes(setup.train_images)
    if not run.noautoanchor:
        check_anchors(network, setup.train_images, hyp.loss.anchor_t, stand_in_anchors)
    return setup


def announce(hyp: Hyp, device: torch.device) -> None:
    log.info("IoULab %s, torch %s, %s", __version__, torch.__version__, describe_device(device))
    log.info("Loss: %s", hyp.loss.description)
    for note in hyp.notes:
        log.info("%s", note)


def training_dataset(data: Path, skip_bad: bool, single_class: bool) -> Dataset:
    dataset = load_dataset(data, ("train", "val"), skip_bad)
    return as_single_class(dataset) if single_class else dataset


def _drawn_shapes() -> Path:
    log.info("No --data: training on shapes that IoULab draws itself. For your own images, give --data my.yaml.")
    return shapes_dataset()


def _amount(split: str, records: list[Record]) -> str:
    boxes = sum(int((~record.ignored).sum()) for record in records)
    return f"{counted(len(records), f'{split} image')} ({counted(boxes, 'box', 'boxes')})"
