"""What a run says before its first epoch."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ioulab import __version__
from ioulab.config.hyp import Hyp
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Dataset, counted_objects
from ioulab.models.flops import gflops
from ioulab.models.network import Network
from ioulab.system.devices import describe_device
from ioulab.system.tables import counted
from ioulab.training.augment.plan import LEAST_SIDE
from ioulab.training.inputs import TrainingData
from ioulab.training.spec import RunSpec
from ioulab.utils.anchors import HARD_TO_SEE

log = logging.getLogger(__name__)


def log_device_and_loss(hyp: Hyp, device: torch.device, threads: int) -> None:
    """Log the first two lines, which need no dataset."""
    log.info("IoULab %s, torch %s, %s", __version__, torch.__version__, describe_device(device, threads))
    log.info("Loss: %s", hyp.loss.description)
    for note in hyp.notes:
        log.info("%s", note)


def log_dataset(dataset: Dataset) -> None:
    """Log the dataset's classes, images and boxes."""
    amounts = [counted(len(dataset.names), "class", "classes")]
    for split in ("train", "val"):
        records = dataset.splits[split]
        _, boxes, _ = counted_objects(records)
        amounts.append(f"{counted(len(records), f'{split} image')} ({counted(len(boxes), 'box', 'boxes')})")
    log.info("Data: %s: %s", dataset.source, ", ".join(amounts))


def log_model(spec: RunSpec, network: Network) -> None:
    """Log the model's name and size."""
    if not log.isEnabledFor(logging.INFO):  # counting takes a moment, which a study's runs can save
        return
    scale = network.spec.settings.scale
    at_scale = f" at scale {scale}" if scale else ""  # a name with no letter gets the first scale
    parameters = counted(network.parameter_count(), "parameter")
    operations = f"{gflops(network, spec.settings.imgsz):g} GFLOPs at {spec.settings.imgsz} px"
    log.info("Model: %s%s, %s, %s", spec.settings.cfg, at_scale, parameters, operations)


def log_recipe(spec: RunSpec, data: TrainingData) -> None:
    """Log the recipe, and the settings that were resolved for this machine."""
    settings = spec.settings
    recipe = spec.hyp.recipe
    tiles = f" on tiles of {settings.tile}" if settings.tile else ""
    length = f"{counted(settings.epochs, 'epoch')} at {settings.imgsz} px{tiles}"
    machine = f"batch {settings.batch_size}, {settings.precision}, seed {settings.seed}"
    log.info("Recipe: %s (%s at %g), %s, %s", recipe.recipe, recipe.optimizer, recipe.lr0, length, machine)
    if settings.fraction < 1:
        whole = counted(len(data.dataset.splits["train"]), "training image")
        log.info("Fraction: %d of the %s, drawn by the seed", len(data.train_images), whole)
    if settings.world_size > 1:
        seen = "the whole batch" if settings.sync_bn else "each rank's share"
        log.info("Ranks: %d share each batch, and BatchNorm sees %s", settings.world_size, seen)
    kept_share = data.train_images.kept_bytes / data.train_images.total_bytes
    if settings.cache == "ram" and kept_share < 1:
        log.info(
            "Cache: %.0f%% of the training images fit in memory, and the others are read as needed", 100 * kept_share
        )


def idle_keys(spec: RunSpec, classes: int) -> dict[str, tuple[str, ...]]:
    """Return the hyp keys, model keys and options that other settings leave without effect, by the reason."""
    hyp = spec.hyp
    settings = spec.settings
    idle: dict[str, tuple[str, ...]] = {}
    if settings.rect:
        idle["--rect has no mosaics"] = ("mosaic", "mixup", "plain_finish")
    if hyp.augment.mosaic == 0:
        idle["mosaic is 0"] = ("mixup", "plain_finish")
    if classes == 1 and not hyp.loss.family.has_class_term_for_one_class:
        idle[f"{hyp.loss.loss} has no class term for one class"] = ("cls", "cls_pw", "label_smoothing")
    if hyp.loss.family.has_anchors:
        idle[f"the head of loss {hyp.loss.loss} has anchors"] = ("reg_max", "end2end", "separable", "class_width")
    else:
        idle[f"the head of loss {hyp.loss.loss} has no anchors"] = ("noautoanchor",)
    if hyp.recipe.optimizer.startswith("Adam"):
        idle["Adam's momentum has no warm-up"] = ("warmup_momentum",)
    if not spec.is_pretrained:
        idle["the run is from scratch"] = ("new_rows_lr0",)
    if settings.world_size == 1:
        idle["there is one process"] = ("sync_bn",)
    if settings.noval:
        idle["--noval gives no mAP to go by"] = ("patience", "val_period")
    return idle


def log_idle_settings(spec: RunSpec, classes: int, given_options: Mapping[str, Any]) -> None:
    """Name what the user set to no effect. That is no error, as YOLOv5's stock hyp files hold every key."""
    written = {**spec.model.document, **spec.hyp.written_values(), **given_options}
    for reason, keys in idle_keys(spec, classes).items():
        if idle := [key for key in keys if written.get(key)]:
            log.info("Without effect, as %s: %s", reason, ", ".join(idle))


def warn_of_small_boxes(images: ImageCache) -> None:
    """Warn if resizing leaves boxes too small to see or to learn."""
    shorter_sides = images.box_sizes().min(axis=1)
    zoom = np.median([size[0] / record.size[0] for size, record in zip(images.sizes, images.records, strict=True)])
    lost = int((shorter_sides <= LEAST_SIDE).sum())
    if np.median(shorter_sides) < HARD_TO_SEE and zoom < 1:
        log.warning(
            "Most boxes shrink to under %d pixels at this size. Try --tile %d, which keeps full resolution.",
            HARD_TO_SEE,
            images.geometry.frame[0],
        )
    elif lost:
        log.warning(
            "%d of %d boxes are %d pixels or less on a side: too small to learn. Raise --imgsz.",
            lost,
            len(shorter_sides),
            LEAST_SIDE,
        )
