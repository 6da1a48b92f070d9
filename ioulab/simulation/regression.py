"""The regression experiment of the DIoU paper (arXiv 1911.08287), with true gradients. Boxes are cx, cy, w, h."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ioulab.utils.box_loss import BoxLoss
from ioulab.utils.iou import Constants

CENTRE, RADIUS = 10.0, 3.0
RATIOS = (1 / 4, 1 / 3, 1 / 2, 1, 2, 3, 4)
AREAS = (0.5, 0.67, 0.75, 1, 1.33, 1.5, 2)
RATES = ((0.8, 0.1), (0.9, 0.01), (1.0, 0.001))  # the rate up to each share of the steps
PIXELS, INPUT_SIZE = 32, (640, 640)  # of one unit and of the field, for the losses that count in pixels
POINTS_AT_ONCE = 100


def start_points(count: int) -> Tensor:
    """(count, 2), spread evenly over the disc as a sunflower's seeds are."""
    number = torch.arange(count, dtype=torch.float64)
    radius, angle = RADIUS * ((number + 0.5) / count).sqrt(), number * math.pi * (3 - math.sqrt(5))
    return (CENTRE + radius[:, None] * torch.stack((angle.cos(), angle.sin()), dim=1)).float()


def cases(points: Tensor) -> tuple[Tensor, Tensor]:
    """Starts and targets, (points x 343, 4) each, point by point."""

    def sizes(areas: tuple[float, ...]) -> Tensor:
        return torch.tensor([(math.sqrt(area * ratio), math.sqrt(area / ratio)) for area in areas for ratio in RATIOS])

    starts, targets = sizes(AREAS), sizes((1,))
    point, start, target = torch.cartesian_prod(*(torch.arange(len(one)) for one in (points, starts, targets))).T
    return torch.cat((points[point], starts[start]), dim=1), torch.cat(
        (torch.full((len(point), 2), CENTRE), targets[target]), dim=1
    )


def descend(name: str, starts: Tensor, targets: Tensor, steps: int) -> Iterator[Tensor]:
    """The (n, 4) boxes at the start and after each step."""
    # Stored coordinate by coordinate, so that each operation runs over whole rows of memory.
    loss, boxes, goal = (
        BoxLoss(name, Constants()),
        starts.T.clone(memory_format=torch.contiguous_format),
        _corners(targets.T.contiguous()),
    )
    yield starts
    for step in range(1, steps + 1):
        rate = next(rate for share, rate in RATES if step <= round(share * steps))
        with torch.enable_grad():
            pairs = loss(_corners(boxes.requires_grad_()), goal, INPUT_SIZE)
            (gradient,) = torch.autograd.grad(pairs.loss.sum(), boxes)
        boxes = boxes.detach() - rate * (2 - pairs.iou.detach()) * gradient
        yield boxes.detach().T


def _corners(boxes: Tensor) -> Tensor:
    """(4, n) in units to (n, 4) pixel xyxy."""
    centre, half = PIXELS * boxes[:2], PIXELS / 2 * boxes[2:]
    return torch.cat((centre - half, centre + half)).T


def errors(name: str, points: Tensor, steps: int) -> Tensor:
    """(steps + 1, points): the L1 distance from the target, averaged over each point's cases."""
    parts = []
    # Every Nth point, so that each part is a sample of the whole disc for a loss that keeps a running mean.
    groups = [
        torch.arange(first, len(points), count)
        for count in [math.ceil(len(points) / POINTS_AT_ONCE)]
        for first in range(count)
    ]
    for group in groups:
        starts, targets = cases(points[group])
        distances = ((boxes - targets).abs().sum(1) for boxes in descend(name, starts, targets, steps))
        parts.append(torch.stack([distance.view(len(group), -1).mean(1) for distance in distances]))
    return torch.cat(parts, dim=1)[:, torch.cat(groups).argsort()]
