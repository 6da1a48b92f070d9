"""The anchor-free head with its decode inside, giving Ultralytics' outputs.

No tensor is made with `device=` here, because a trace would keep that device for good.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ioulab.models.heads.anchor_export import cells_of
from ioulab.models.heads.anchor_free_layout import DETECTIONS
from ioulab.utils.boxes import Size
from ioulab.utils.head_output import SIDES
from ioulab.utils.head_spec import HeadSpec


class ExportedAnchorFreeHead(nn.Module):
    """Gives `SlotsLastLayout`, or `DetectionsLayout` if it is NMS-free, and then each level's box and class logits."""

    def __init__(
        self,
        towers: Sequence[nn.Module],
        classes: int,
        spec: HeadSpec,
        bin_distances: Tensor | None,
        fixed_size: Size | None,
        is_nms_free: bool,
    ) -> None:
        super().__init__()
        self.towers = nn.ModuleList(towers)
        self.decoders = nn.ModuleList(_LevelDecoder(stride, bin_distances, fixed_size) for stride in spec.strides)
        self.classes = classes
        self.is_nms_free = is_nms_free

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        logits = [towers(level) for towers, level in zip(self.towers, features, strict=True)]
        corners = torch.cat([decode(box.float()) for decode, (box, _) in zip(self.decoders, logits, strict=True)], 2)
        scores = torch.cat([classes.float().flatten(2) for _, classes in logits], 2).sigmoid()
        if self.is_nms_free:
            output = self._best_detections(corners, scores)
        else:
            top_left, bottom_right = corners.split(2, dim=1)
            output = torch.cat(((top_left + bottom_right) / 2, bottom_right - top_left, scores), 1)
        return output, *(part for level in logits for part in level)

    def _best_detections(self, corners: Tensor, scores: Tensor) -> Tensor:
        """Turn (batch, 4, slots) corners and (batch, classes, slots) scores into the rows of the best pairs."""
        # Empty slots at the end give a small input as many rows as any other.
        corners = functional.pad(corners, (0, DETECTIONS)).transpose(1, 2)
        scores = functional.pad(scores, (0, DETECTIONS)).transpose(1, 2)
        best_scores, pairs = scores.flatten(1).topk(DETECTIONS, dim=1)
        slots = pairs.div(self.classes, rounding_mode="floor")
        classes = pairs - slots * self.classes
        boxes = corners.gather(1, slots[..., None].expand(-1, -1, SIDES))
        return torch.cat((boxes, best_scores[..., None], classes[..., None].float()), 2)


class _LevelDecoder(nn.Module):
    """Turns one level's box logits into (batch, 4, slots) pixel corners."""

    bin_distances: Tensor | None
    fixed_points: Tensor | None

    def __init__(self, stride: int, bin_distances: Tensor | None, fixed_size: Size | None) -> None:
        super().__init__()
        self.stride = stride
        self.bins = 1 if bin_distances is None else len(bin_distances)
        self.register_buffer("bin_distances", None if bin_distances is None else bin_distances.float()[:, None].clone())
        # Plain numbers leave no shape arithmetic in a graph of fixed size, which older readers could not follow.
        self.grid_size = (fixed_size[0] // stride, fixed_size[1] // stride) if fixed_size else None
        self.register_buffer("fixed_points", _points(torch.zeros(0), *self.grid_size) if self.grid_size else None)

    def forward(self, logits: Tensor) -> Tensor:
        width, height = self.grid_size or (logits.size(3), logits.size(2))
        points = _points(logits, width, height) if self.fixed_points is None else self.fixed_points
        if self.bin_distances is None:
            distances = logits.flatten(2)
        else:
            probabilities = logits.reshape(-1, SIDES, self.bins, height * width).softmax(2)
            distances = (probabilities * self.bin_distances).sum(2)
        to_top_left, to_bottom_right = distances.split(2, dim=1)
        return torch.cat((points - to_top_left, points + to_bottom_right), 1) * self.stride


def _points(like: Tensor, width: int, height: int) -> Tensor:
    """Return the (1, 2, slots) centres of the cells, in cells, on the device of `like`."""
    return (cells_of(like, width, height).reshape(1, -1, 2).transpose(1, 2) + 0.5).contiguous()
