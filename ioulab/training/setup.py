"""Everything before the first step. Whatever can be known to be wrong stops here, before a run folder is made."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ioulab import __version__
from ioulab.checkpoint import Model, load_model
from ioulab.datasets import shapes
from ioulab.datasets.classes import as_single_class
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, Record, counted_objects, fingerprint
from ioulab.datasets.store import ImageStore
from ioulab.devices import choose_device, describe_device
from ioulab.hyp import Hyp, read_hyp
from ioulab.images import Pixels
from ioulab.models.network import Network
from ioulab.options.training import TrainOptions
from ioulab.tables import counted
from ioulab.training.anchors import advise_on_small_boxes, check_anchors
from ioulab.training.automatic import epochs_of, resolve, threads_of
from ioulab.training.batches import Batches
from ioulab.training.first_weights import choose_spec, has_pretrained_backbone, load_pretrained
from ioulab.training.memory import cache_room
from ioulab.training.optimiser import pretrained_weights_outside_muon
from ioulab.training.priors import start_at_data_priors
from ioulab.training.ranks import ALONE, Ranks
from ioulab.training.settings import RunSettings
from ioulab.training.trial import try_network
from ioulab.utils.loss import DECODES, build_loss

log = logging.getLogger(__name__)
PRETRAINED_LR_SHARE = 0.1  # of Muon's lr0: at one learning rate, AdamW moves a weight about ten times as far


class Loaded(NamedTuple):
    """What the runs of a study share."""

    dataset: Dataset
    decoded: Mapping[Path, Pixels] = {}  # at the run's size


@dataclass
class Setup:
    hyp: Hyp
    run: RunSettings
    model: Model
    dataset: Dataset
    pretrained: bool
    decoded: Mapping[Path, Pixels]
    ranks: Ranks

    def __post_init__(self) -> None:
        run, splits, room = self.run, self.dataset.splits, cache_room(self.ranks.count_here)
        self.val_images = ImageStore(
            splits["val"], run.framing, "ram" if run.cache == "device" else run.cache, self.decoded, room
        )
        room -= self.val_images.kept_bytes // self.ranks.count
        self.train_images = ImageStore(splits["train"], run.framing, run.cache, self.decoded, room)
        self.batches = Batches(self.train_images, self.hyp.augment, self.run, self.model.network.stride)

    def cache_bytes(self) -> int:
        return self.train_images.whole_bytes + self.val_images.whole_bytes

    def describe_inputs(self) -> None:
        run, model = self.run, self.model
        splits = ", ".join(_amount(split, self.dataset.splits[split]) for split in ("train", "val"))
        log.info("Data: %s: %s, %s", run.data, counted(len(model.names), "class", "classes"), splits)
        log.info("Model: %s, %s", run.cfg, counted(model.network.parameter_count(), "parameter"))

    def describe(self) -> None:
        run, recipe = self.run, self.hyp.recipe
        self.describe_inputs()
        log.info(
            "Recipe: %s (%s at %g), %s at %d px%s, batch %d, %s, seed %d",
            *(recipe.recipe, recipe.optimizer, recipe.lr0, counted(run.epochs, "epoch"), run.imgsz),
            f" on tiles of {run.tile}" if run.tile else "",
            *(run.batch_size, run.precision, run.seed),
        )
        if run.ranks > 1:
            norms = "the whole batch" if run.sync_bn else "each one's share"
            log.info("Ranks: %d share each batch, and BatchNorm sees %s", run.ranks, norms)
        if run.cache == "ram" and (share := self.train_images.kept_bytes / self.train_images.whole_bytes) < 1:
            log.info(
                "Cache: %.0f%% of the training images fit in memory, and the others are read as needed", 100 * share
            )


def set_up(options: TrainOptions, loaded: Loaded | None = None, ranks: Ranks = ALONE) -> Setup:
    device, epochs = choose_device(ranks.device or options.device), epochs_of(options)
    written = read_hyp(options.hyp, options.hyp_flags())
    announce(written, device, threads_of(options, ranks))
    with ranks.one_per_machine_first():
        source = load_model(options.weights) if options.weights else None
        spec = choose_spec(options, written, source)
        dataset, decoded = loaded or Loaded(training_dataset(options.data, options.skip_bad, options.single_cls))
    pretrained = source is not None or has_pretrained_backbone(spec)
    hyp = written.fitted(epochs, len(dataset.splits["train"]), pretrained)
    ranks.check_alike(lambda: {"dataset": fingerprint(dataset), "hyp": hyp.plain(), "model": spec.document})
    torch.manual_seed(options.seed or 0)
    network = Network(spec, len(dataset.names), DECODES[hyp.loss.loss])
    try_network(network)
    run = ranks.from_first(lambda: resolve(options, hyp, dataset, network, device, ranks))
    run = dataclasses.replace(run, device=str(device), threads=threads_of(options, ranks))
    model = Model(dataset.names, run.imgsz, hyp.loss.label, dataset.source, run.tile, network=network)
    setup = Setup(hyp, run, model, dataset, pretrained, decoded, ranks)
    setup.describe()
    _note_idle_settings(options, setup)
    advise_on_small_boxes(setup.train_images)
    if not run.noautoanchor:
        check_anchors(network, setup.train_images, hyp.loss.anchor_t)
    if hyp.recipe.head_priors == "data":
        start_at_data_priors(network.head, setup.batches, build_loss(hyp.loss, network.head.layout, run.imgsz))
    if pretrained:
        new_rows = load_pretrained(network, dataset.names, source)
        needs_own_lr = hyp.recipe.optimizer == "Muon" and pretrained_weights_outside_muon(network, new_rows)
        pretrained_lr = round(PRETRAINED_LR_SHARE * hyp.recipe.lr0, 8) if needs_own_lr else 0.0
        setup.run = dataclasses.replace(run, new_rows=new_rows, pretrained_lr=pretrained_lr)
    return setup


def announce(hyp: Hyp, device: torch.device, threads: int | None) -> None:
    log.info("IoULab %s, torch %s, %s", __version__, torch.__version__, describe_device(device, threads))
    log.info("Loss: %s", hyp.loss.description)
    for note in hyp.notes:
        log.info("%s", note)


def idle_keys(setup: Setup) -> dict[str, tuple[str, ...]]:
    """Those that other settings leave without effect, by the reason."""
    hyp, run = setup.hyp, setup.run
    return {
        "--rect has no mosaics": ("mosaic", "mixup", "plain_finish") * run.rect,
        "mosaic is 0": ("mixup", "plain_finish") * (hyp.augment.mosaic == 0),
        "v5 has no class term for one class": ("cls", "cls_pw", "label_smoothing")
        * (hyp.loss.loss == "v5" and len(setup.model.names) == 1),
        "Adam's momentum has no warm-up": ("warmup_momentum",) * hyp.recipe.optimizer.startswith("Adam"),
        "the run is from scratch": ("new_rows_lr0",) * (not setup.pretrained),
        "there is one process": ("sync_bn",) * (run.ranks == 1),
        "--noval gives no scores to go by": ("patience", "val_period") * run.noval,
    }


def _note_idle_settings(options: TrainOptions, setup: Setup) -> None:
    """They are no errors, as YOLOv5's stock files hold them all."""
    written = setup.hyp.written_values() | options.given()
    for reason, keys in idle_keys(setup).items():
        if idle := [key for key in keys if written.get(key)]:
            log.info("Without effect, as %s: %s", reason, ", ".join(idle))


def training_dataset(data: Path | None, skip_bad: bool, single_class: bool) -> Dataset:
    dataset = load_dataset(data or _drawn_shapes(), ("train", "val"), skip_bad)
    return as_single_class(dataset) if single_class else dataset


def _drawn_shapes() -> Path:
    log.info("No --data: training on shapes that IoULab draws itself. For your own images, give --data my.yaml.")
    return shapes.shapes_dataset()


def _amount(split: str, records: list[Record]) -> str:
    boxes = len(counted_objects(records)[0])
    return f"{counted(len(records), f'{split} image')} ({counted(boxes, 'box', 'boxes')})"
