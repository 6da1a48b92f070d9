"""Validation between epochs: val.py's own path, and the loss on the same outputs."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from ioulab.datasets.records import Record
from ioulab.datasets.store import ImageStore
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import predict_split
from ioulab.framing import Letterbox
from ioulab.inference.predictor import Predictor
from ioulab.inference.torch_backend import TorchBackend
from ioulab.models.network import Network
from ioulab.options.inference import ValOptions
from ioulab.training.ranks import Ranks
from ioulab.training.settings import RunSettings
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Floats, Ints, areas, clip
from ioulab.utils.loss import DetectionLoss


@dataclass(frozen=True)
class Validated:
    matching: Matching
    metrics: Metrics
    loss_terms: list[float]


@dataclass(frozen=True)
class Validator:
    images: ImageStore
    names: tuple[str, ...]
    loss: DetectionLoss
    run: RunSettings
    ranks: Ranks

    def predictor(self, network: Network, classes: tuple[int, ...] | None = None) -> Predictor:
        backend = TorchBackend(network, torch.device(self.run.device))
        return Predictor(backend, self.run.framing, ValOptions().selection(classes))

    def __call__(self, network: Network) -> Validated:
        predictor, terms = self.predictor(network), []

        def observe(records: Sequence[Record], views: Sequence[Letterbox], raw: Tensor) -> None:
            targets = [_targets_in(view, record) for view, record in zip(views, records, strict=True)]
            loss = self.loss(raw, Targets.stack(*zip(*targets, strict=True)), views[0].padded)
            terms.extend([loss.terms.tolist()] * len(views))

        own = predict_split(predictor, self.images, self.ranks.share(len(self.images)), None, self.run.workers, observe)
        founds, all_terms, tiles = zip(*self.ranks.gather((own, terms, predictor.most_tiles)), strict=True)
        found = [founds[index % len(founds)][index // len(founds)] for index in range(len(self.images))]
        matching = Matching(self.images.records, found, len(self.names), max(tiles))
        # fmean is exact, so the order of batches and ranks makes no difference.
        means = [statistics.fmean(term) for term in zip(*chain(*all_terms), strict=True)]
        return Validated(matching, measure(matching, self.names), means)


def _targets_in(view: Letterbox, record: Record) -> tuple[Ints, Floats]:
    boxes, classes = record.objects()
    boxes = clip(view.to_input(boxes), view.padded)
    return classes[areas(boxes) > 0], boxes[areas(boxes) > 0]
