"""Starting a new head at the data's own rates, so that the first steps need not learn them."""

import itertools

import numpy as np
import torch

from ioulab.datasets.records import counted_objects
from ioulab.models.head import Detect
from ioulab.training.batches import Batches
from ioulab.utils.grid import grid_of
from ioulab.utils.loss import DetectionLoss

SAMPLED_IMAGES = 64
EARLY_IOU = 0.5  # about what a positive's objectness target is at first, where it goes by the box


@torch.no_grad()
def start_at_data_priors(head: Detect, batches: Batches, loss: DetectionLoss) -> None:
    """Every slot then predicts its anchor, its anchor's share of positives and the classes' frequencies."""
    levels, anchors = np.shape(head.layout.anchors)[:2]
    positives, cells = np.full((levels, anchors), 0.5), np.zeros((levels, 1))
    batch_size = batches.run.batch_size
    for targets, size in itertools.islice(batches.targets_of_epoch(0), -(-SAMPLED_IMAGES // batch_size)):
        grid = grid_of(head.layout, size, torch.device("cpu"))
        matches = loss.assign(targets, grid)
        np.add.at(positives, (matches.levels, matches.slots % anchors), 1)
        cells += batch_size * grid.shapes.prod(axis=1, keepdims=True)
    objectness = torch.tensor(positives / cells * (1 if loss.settings.obj_target == "one" else EARLY_IOU))
    kinds = counted_objects(batches.images.records)[2]
    counts = torch.tensor(np.bincount(kinds, minlength=head.classes) + 1)
    for parameter in head.parameters():
        parameter.zero_()
    for bias, of_level in zip(head.biases(), objectness, strict=True):
        bias[:, 4], bias[:, 5:] = of_level.clamp(max=0.5).logit(), (counts / counts.sum()).logit(1e-3)
