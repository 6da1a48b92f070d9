"""The random labels that losses are timed and compared on, and the timing itself."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Size, to_cxcywh

BATCH = 16
SIZE = 640
CLASSES = 80
REPEATS = 5


def milliseconds(loss: Callable[[], Tensor], logits: list[Tensor]) -> float:
    """Return the time of one forward and backward pass of the loss."""
    start = time.perf_counter()
    torch.autograd.grad(loss().sum(), logits)
    return 1000 * (time.perf_counter() - start)


def random_targets(batch_size: int, objects: int) -> Targets:
    """Return that many boxes for each image, with sides from 1.5% to 30% of the image's."""
    sides = torch.empty(batch_size * objects, 2).uniform_(-4.2, -1.2).exp()
    corners = torch.rand_like(sides) * (1 - sides)
    boxes = torch.cat((corners, corners + sides), dim=1) * SIZE
    images = np.arange(batch_size).repeat(objects)
    return Targets(images, torch.randint(CLASSES, (len(boxes),)).numpy(), boxes.numpy())


def label_table(targets: Targets, size: Size) -> Tensor:
    """Return the peers' rows of image, class, and cx, cy, w and h as fractions of the input."""
    boxes = to_cxcywh(targets.boxes) / np.array(size * 2)
    return torch.tensor(np.column_stack((targets.images, targets.classes, boxes)), dtype=torch.float32)
