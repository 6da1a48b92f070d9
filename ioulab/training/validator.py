"""Validation between epochs: val.py's own path, and the loss on the same outputs."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ioulab.datasets.store import ImageStore
from ioulab.evaluation.job import validation_selection
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import predict_split
from ioulab.inference.backend import TorchBackend
from ioulab.inference.predictor import Predictor
from ioulab.models.network import Network
from ioulab.options import ValOptions
from ioulab.training.settings import RunSettings
from ioulab.utils.assign import Targets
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

    def __call__(self, network: Network) -> Validated:
        backend = TorchBackend(network, torch.device(self.run.device))
        predictor = Predictor(backend, (self.run.imgsz, self.run.imgsz), validation_selection(ValOptions()))
        terms = []

        def observe(batch: list[int], raw: Tensor) -> None:
            records = [self.images.records[index] for index in batch]
            frames = [predictor.letterbox(record.size) for record in records]
            boxes = [frame.to_input(record.objects()[0]) for frame, record in zip(frames, records, strict=True)]
            targets = Targets.stack([record.objects()[1] for record in records], boxes)
            terms.append(len(batch) * self.loss(raw, targets, frames[0].padded).terms.cpu().numpy())

        found = predict_split(predictor, self.images, None, self.run.workers, observe)
        matching = Matching(self.images.records, found, len(self.names))
        return Validated(matching, measure(matching, self.names), (np.sum(terms, axis=0) / len(found)).tolist())
