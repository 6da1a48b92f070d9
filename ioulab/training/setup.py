"""Everything before the first step. Whatever can be known to be wrong stops here, before a run folder is made."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab import __version__
from ioulab.checkpoint import Model
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.shapes import shapes_dataset
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device, describe_device
from ioulab.files import locate
from ioulab.hyp import Hyp
from ioulab.models.network import Network
from ioulab.models.spec import parse_spec
from ioulab.options import DEFAULT_MODEL, TrainOptions
from ioulab.tables import counted
from ioulab.training.anchors import check_anchors
from ioulab.training.settings import RunSettings, resolve
from ioulab.utils.loss import DECODES
from ioulab.yaml_files import read_yaml

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    hyp: Hyp
    run: RunSettings
    model: Model
    train_images: ImageStore
    val_images: ImageStore


def set_up(options: TrainOptions, hyp: Hyp) -> Setup:
    device = choose_device(options.device)
    log.info("IoULab %s, torch %s, %s", __version__, torch.__version__, describe_device(device))
    log.info("Loss: %s", hyp.loss.description)
    for note in hyp.notes:
        log.info("%s", note)
    cfg = options.cfg or DEFAULT_MODEL
    document = read_yaml(locate(cfg, "model")).values
    spec = parse_spec(document | ({"anchors": hyp.recipe.anchors} if hyp.recipe.anchors else {}), str(cfg))
    dataset = load_dataset(options.data or _drawn_shapes(), ("train", "val"))
    torch.manual_seed(options.seed)
    network = Network(spec, len(dataset.names), DECODES[hyp.loss.loss])
    run = resolve(options, hyp, dataset, network, device)
    train_images, val_images = (ImageStore(dataset.splits[split], run.imgsz, run.cache) for split in ("train", "val"))
    setup = Setup(
        hyp, run, Model(network, dataset.names, run.imgsz, hyp.loss.label, dataset.source), train_images, val_images
    )
    _describe(setup)
    if not run.noautoanchor:
        check_anchors(network, train_images, hyp.loss.anchor_t, stand_ins=isinstance(spec.anchors, int))
    train_images.fill()
    val_images.fill()
    return setup


def _drawn_shapes() -> Path:
    log.info("No --data: training on shapes that IoULab draws itself. For your own images, give --data my.yaml.")
    return shapes_dataset()


def _describe(setup: Setup) -> None:
    run, recipe, model = setup.run, setup.hyp.recipe, setup.model
    train, val = (
        f"{counted(len(images), f'{split} image')} ({counted(sum(len(one.boxes) for one in images.records), 'box', 'boxes')})"
        for split, images in (("train", setup.train_images), ("val", setup.val_images))
    )
    log.info("Data: %s: %s, %s, %s", run.data, counted(len(model.names), "class", "classes"), train, val)
    log.info("Model: %s, %s", run.cfg, counted(model.network.parameter_count(), "parameter"))
    log.info(
        "Recipe: %s (%s at %g), %s at %d px, batch %d, %s, seed %d",
        *(recipe.recipe, recipe.optimizer, recipe.lr0, counted(run.epochs, "epoch"), run.imgsz),
        *(run.batch_size, run.precision, run.seed),
    )
