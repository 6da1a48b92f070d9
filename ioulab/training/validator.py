"""Validation between epochs: val.py's own path from image to boxes, and the loss on the same outputs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ioulab.config.options.validation import ValOptions
from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import Record
from ioulab.evaluation.limits import detection_limit
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import predict_split
from ioulab.imaging.letterbox import Letterbox
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.predictor import Predictor
from ioulab.models.network import Network
from ioulab.training.ddp import DistContext
from ioulab.training.spec import RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Detections, areas, clip
from ioulab.utils.loss import DetectionLoss


@dataclass(frozen=True)
class EpochValidation:
    """How one epoch's network did on the val split."""

    matching: Matching
    metrics: Metrics
    loss_terms: list[float]


@dataclass(frozen=True)
class Validator:
    """Scores a network on the val split. Each rank takes its shard of the images, and all get the whole result."""

    images: ImageCache
    names: tuple[str, ...]
    criterion: DetectionLoss
    settings: RunSettings
    dist: DistContext

    def predictor(self, network: Network, classes: tuple[int, ...] | None = None) -> Predictor:
        """Return a predictor for a copy of the network, with val.py's thresholds."""
        backend = TorchBackend(network, torch.device(self.settings.device))
        return Predictor(backend, self.settings.geometry, ValOptions().nms_config(classes))

    def validate(self, network: Network) -> EpochValidation:
        """Return the network's metrics and its mean loss terms."""
        predictor = self.predictor(network)
        detections, terms = self._predict_shard(predictor, network)
        shards, shard_terms = zip(*self.dist.all_gather((detections, terms)), strict=True)
        found = [shards[index % len(shards)][index // len(shards)] for index in range(len(self.images))]
        records = self.images.records
        matching = Matching(records, found, len(self.names), detection_limit(records, predictor))
        # fmean is exact, so the order of batches and ranks makes no difference.
        means = [statistics.fmean(values) for values in zip(*chain(*shard_terms), strict=True)]
        return EpochValidation(matching, measure(matching, self.names), means)

    def _predict_shard(self, predictor: Predictor, network: Network) -> tuple[list[Detections], list[list[float]]]:
        """Return the detections of this rank's images, and the loss terms of each network input."""
        terms: list[list[float]] = []

        def add_loss(records: Sequence[Record], letterboxes: Sequence[Letterbox], raw: Tensor) -> None:
            output = network.head.read(raw, letterboxes[0].padded)
            loss = self.criterion(output, _targets_in(letterboxes, records))
            terms.extend([loss.terms.tolist()] * len(letterboxes))

        indices = self.dist.shard(len(self.images))
        self.criterion.eval()
        try:
            detections = predict_split(predictor, self.images, indices, None, self.settings.workers, add_loss)
        finally:
            self.criterion.train()
        return detections, terms


def _targets_in(letterboxes: Sequence[Letterbox], records: Sequence[Record]) -> Targets:
    """Return the objects and the ignored regions that a batch of network inputs shows."""
    inputs = zip(letterboxes, records, strict=True)
    boxes = np.concatenate([clip(letterbox.to_input(record.boxes), letterbox.padded) for letterbox, record in inputs])
    images = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
    classes = np.concatenate([record.classes for record in records])
    is_ignored = np.concatenate([record.ignored for record in records])
    is_shown = areas(boxes) > 0
    return Targets.select(images, classes, boxes, is_shown & ~is_ignored, is_shown & is_ignored)
