"""What a run reads from disk, and its images as training takes them."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ioulab.checkpoints.checkpoint import Checkpoint, load_checkpoint
from ioulab.datasets import shapes
from ioulab.datasets.classes import as_single_class
from ioulab.datasets.fraction import with_fraction
from ioulab.datasets.held_out import Divider, with_held_out_val
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Dataset, fingerprint, images_digest
from ioulab.imaging.images import Pixels
from ioulab.training.auto_settings import ram_cache_limit
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.loader import TrainLoader
from ioulab.training.spec import RunSpec, digest_of

log = logging.getLogger(__name__)
QUICK_FILES = 10_000
QUICK_BYTES = 1_000_000_000


@dataclass(frozen=True)
class RunInputs:
    """The dataset and the checkpoint that a run starts from. The runs of a study share them."""

    dataset: Dataset
    pretrained: Checkpoint | None = None
    decoded: Mapping[Path, Pixels] = field(default_factory=dict)  # images that are at the run's size already


def read_inputs(
    data: Path | None, weights: Path | None, skip_bad: bool, single_cls: bool, divide: Divider = with_held_out_val
) -> RunInputs:
    """Load the checkpoint, if there is one, and the train and val splits."""
    pretrained = load_checkpoint(weights) if weights else None
    if data is None:
        log.info("No --data: training on shapes that IoULab draws itself. For your own images, give --data my.yaml.")
        data = shapes.shapes_dataset()
    dataset = load_dataset(data, ("train", "val"), skip_bad, divide)
    return RunInputs(as_single_class(dataset) if single_cls else dataset, pretrained)


def dataset_digest(dataset: Dataset) -> str:
    """Return a digest of the labels and of every image's bytes. It does not depend on where they lie."""
    records = [record for split in dataset.splits.values() for record in split]
    scoring = hashlib.sha256(b"".join(record.crowds.tobytes() + record.areas.tobytes() for record in records))
    return digest_of(fingerprint(dataset), scoring.hexdigest(), images_digest(dataset))


def is_quick_to_read(dataset: Dataset) -> bool:
    """Tell whether reading every image delays a run's start by no more than a moment."""
    sizes = [record.file_bytes for split in dataset.splits.values() for record in split]
    return len(sizes) <= QUICK_FILES and sum(sizes) <= QUICK_BYTES


@dataclass(frozen=True)
class TrainingData:
    """A run's image caches, and the loader that makes batches from them."""

    dataset: Dataset  # whole, whatever --fraction leaves of it in `train_images`
    train_images: ImageCache
    val_images: ImageCache
    loader: TrainLoader

    @classmethod
    def build(cls, spec: RunSpec, inputs: RunInputs, dist: DistContext = SINGLE_PROCESS) -> TrainingData:
        """Share the free memory out between the two splits. No image is read yet."""
        settings = spec.settings
        splits = with_fraction(inputs.dataset, settings.fraction, settings.seed).splits
        room = ram_cache_limit(dist.local_world_size)
        val_cache = "ram" if settings.cache == "device" else settings.cache
        val_images = ImageCache(splits["val"], settings.geometry, val_cache, inputs.decoded, room)
        room -= val_images.kept_bytes // dist.world_size
        train_images = ImageCache(splits["train"], settings.geometry, settings.cache, inputs.decoded, room)
        loader = TrainLoader(train_images, spec.hyp.augment, settings, spec.stride)
        return cls(inputs.dataset, train_images, val_images, loader)

    def fill_caches(self, dist: DistContext) -> None:
        """Read the images now, so that a damaged one stops the run before it has a folder."""
        self.train_images.fill(range(len(self.train_images)))
        self.val_images.fill(dist.shard(len(self.val_images)))
