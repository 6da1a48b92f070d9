"""The regression experiment of the DIoU paper (arXiv 1911.08287), with true gradients. Boxes are cx, cy, w, h."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ioulab.utils.box_loss import BoxLoss
from ioulab.utils.iou import Constants

CENTRE = 10.0  # every target is at (CENTRE, CENTRE)
RADIUS = 3.0  # of the disc in which boxes start
ASPECT_RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
START_AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
TARGET_AREAS = (1,)
LEARNING_RATES = {0.8: 0.1, 0.9: 0.01, 1.0: 0.001}  # by the share of the steps at which each one ends
# Some losses depend on sizes in pixels.
PIXELS_PER_UNIT = 32
INPUT_SIZE = (640, 640)
POINTS_AT_ONCE = 100


def start_points(count: int) -> Tensor:
    """Return (count, 2) points that are spread evenly over the disc, on a sunflower spiral."""
    index = torch.arange(count, dtype=torch.float64)
    radius = RADIUS * ((index + 0.5) / count).sqrt()
    angle = index * math.pi * (3 - math.sqrt(5))  # multiples of the golden angle
    return (CENTRE + radius[:, None] * torch.stack((angle.cos(), angle.sin()), dim=1)).float()


def regression_errors(loss_name: str, points: Tensor, steps: int) -> Tensor:
    """Return the (steps + 1, points) L1 distances from the target, each averaged over the pairs of its point."""
    # A group takes every Nth point, so that a loss with a running mean sees a sample of the whole disc.
    group_count = math.ceil(len(points) / POINTS_AT_ONCE)
    errors = torch.empty(steps + 1, len(points))
    for first in range(group_count):
        group = points[first::group_count]
        starts, targets = _box_pairs(group)
        for step, boxes in enumerate(descend(loss_name, starts, targets, steps)):
            distances = (boxes - targets).abs().sum(1)
            errors[step, first::group_count] = distances.view(len(group), -1).mean(1)
    return errors


def descend(loss_name: str, starts: Tensor, targets: Tensor, steps: int) -> Iterator[Tensor]:
    """Yield the (n, 4) boxes at the start and after each step of gradient descent."""
    box_loss = BoxLoss(loss_name, Constants())
    # Boxes are stored as (4, n), which is faster: each operation then runs over contiguous memory.
    boxes = starts.T.clone(memory_format=torch.contiguous_format)
    target_corners = _pixel_corners(targets.T.contiguous())
    yield starts
    for step in range(1, steps + 1):
        learning_rate = next(value for share, value in LEARNING_RATES.items() if step <= round(share * steps))
        with torch.enable_grad():
            pairs = box_loss(_pixel_corners(boxes.requires_grad_()), target_corners, INPUT_SIZE)
            (gradient,) = torch.autograd.grad(pairs.loss.sum(), boxes)
        boxes = boxes.detach() - learning_rate * (2 - pairs.iou.detach()) * gradient  # the paper's update rule
        yield boxes.detach().T


def _box_pairs(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the start boxes and their targets. Each point has 343 pairs, one after another."""
    start_sizes = _box_sizes(START_AREAS)
    target_sizes = _box_sizes(TARGET_AREAS)
    point_index, start_index, target_index = torch.cartesian_prod(
        torch.arange(len(points)), torch.arange(len(start_sizes)), torch.arange(len(target_sizes))
    ).T
    starts = torch.cat((points[point_index], start_sizes[start_index]), dim=1)
    targets = torch.cat((torch.full((len(starts), 2), CENTRE), target_sizes[target_index]), dim=1)
    return starts, targets


def _box_sizes(areas: tuple[float, ...]) -> Tensor:
    """Return a width and height for each of those areas at each aspect ratio."""
    sizes = [(math.sqrt(area * ratio), math.sqrt(area / ratio)) for area in areas for ratio in ASPECT_RATIOS]
    return torch.tensor(sizes)


def _pixel_corners(boxes: Tensor) -> Tensor:
    """Convert (4, n) cx, cy, w, h in the paper's units to (n, 4) pixel xyxy."""
    centre = PIXELS_PER_UNIT * boxes[:2]
    half_size = PIXELS_PER_UNIT / 2 * boxes[2:]
    return torch.cat((centre - half_size, centre + half_size)).T
