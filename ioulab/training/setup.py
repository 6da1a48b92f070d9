"""Everything before the first step. Whatever can be known to be wrong stops here, before a run folder is made."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from ioulab import __version__
from ioulab.checkpoint import Model, load_model
from ioulab.datasets import shapes
from ioulab.datasets.classes import as_single_class
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device, describe_device
from ioulab.hyp import Hyp, fitted_defaults, read_hyp, read_hyp_keys
from ioulab.models.network import Network
from ioulab.options import TrainOptions
from ioulab.tables import counted
from ioulab.training.anchors import advise_on_small_boxes, check_anchors
from ioulab.training.batches import Batches
from ioulab.training.first_weights import choose_spec, has_pretrained_backbone, load_pretrained
from ioulab.training.priors import start_at_data_priors
from ioulab.training.settings import EPOCHS, RunSettings, resolve
from ioulab.training.trial import try_network
from ioulab.utils.loss import DECODES, build_loss

log = logging.getLogger(__name__)


@dataclass
class Setup:
    hyp: Hyp
    run: RunSettings
    model: Model
    dataset: Dataset
    pretrained: bool

    def __post_init__(self) -> None:
        run, splits = self.run, self.dataset.splits
        self.train_images = ImageStore(splits["train"], run.framing, run.cache)
        self.val_images = ImageStore(splits["val"], run.framing, "ram" if run.cache == "device" else run.cache)
        self.batches = Batches(self.train_images, self.hyp.augment, self.run, self.model.network.stride)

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
    device, epochs = choose_device(options.device), options.epochs or (EPOCHS if options.data else shapes.EPOCHS)
    written = read_hyp(options.hyp, options.hyp_flags())
    announce(written, device)
    source = load_model(options.weights) if options.weights else None
    spec = choose_spec(options, written, source)
    pretrained = source is not None or has_pretrained_backbone(spec)
    dataset = training_dataset(options.data or _drawn_shapes(), options.skip_bad, options.single_cls)
    fitted = fitted_defaults(epochs, len(dataset.splits["train"]), pretrained)
    hyp = read_hyp(options.hyp, options.hyp_flags(), fitted)
    torch.manual_seed(options.seed or 0)
    network = Network(spec, len(dataset.names), DECODES[hyp.loss.loss])
    try_network(network)
    run = resolve(options, epochs, hyp, dataset, network, device)
    model = Model(network, dataset.names, run.imgsz, hyp.loss.label, dataset.source, run.tile)
    setup = Setup(hyp, run, model, dataset, pretrained)
    setup.describe()
    _note_idle_settings(options, setup)
    advise_on_small_boxes(setup.train_images)
    if not run.noautoanchor:
        check_anchors(network, setup.train_images, hyp.loss.anchor_t)
    if hyp.recipe.head_priors == "data":
        start_at_data_priors(network.head, setup.batches, build_loss(hyp.loss, network.head.layout, run.imgsz))
    if pretrained:
        setup.run = dataclasses.replace(run, new_rows=load_pretrained(network, dataset.names, source))
    return setup


def announce(hyp: Hyp, device: torch.device) -> None:
    log.info("IoULab %s, torch %s, %s", __version__, torch.__version__, describe_device(device))
    log.info("Loss: %s", hyp.loss.description)
    for note in hyp.notes:
        log.info("%s", note)


def _note_idle_settings(options: TrainOptions, setup: Setup) -> None:
    """Those that other settings leave without effect. They are no errors, as YOLOv5's stock files hold them all."""
    hyp, run = setup.hyp, setup.run
    cases = {
        "--rect has no mosaics": ("mosaic", "mixup", "plain_finish") * run.rect,
        "mosaic is 0": ("mixup", "plain_finish") * (hyp.augment.mosaic == 0),
        "v5 has no class term for one class": ("cls", "cls_pw", "label_smoothing")
        * (hyp.loss.loss == "v5" and len(setup.model.names) == 1),
        "Adam's momentum has no warm-up": ("warmup_momentum",) * hyp.recipe.optimizer.startswith("Adam"),
        "the run is from scratch": ("new_rows_lr0",) * (not setup.pretrained),
        "--noval gives no scores to go by": ("patience",) * run.noval,
    }
    written = read_hyp_keys(options.hyp, options.hyp_flags()) | {"patience": options.patience}
    for reason, keys in cases.items():
        if idle := [key for key in keys if written.get(key)]:
            log.info("Without effect, as %s: %s", reason, ", ".join(idle))


def training_dataset(data: Path, skip_bad: bool, single_class: bool) -> Dataset:
    dataset = load_dataset(data, ("train", "val"), skip_bad)
    return as_single_class(dataset) if single_class else dataset


def _drawn_shapes() -> Path:
    log.info("No --data: training on shapes that IoULab draws itself. For your own images, give --data my.yaml.")
    return shapes.shapes_dataset()


def _amount(split: str, records: list[Record]) -> str:
    boxes = sum(int((~record.ignored).sum()) for record in records)
    return f"{counted(len(records), f'{split} image')} ({counted(boxes, 'box', 'boxes')})"
