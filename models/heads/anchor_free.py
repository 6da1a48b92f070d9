"""The anchor-free head of YOLOv8, YOLO11 and YOLO26: on each level, one tower for boxes and one for classes."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.models.blocks import Conv, DWConv
from ioulab.models.heads.anchor_free_export import ExportedAnchorFreeHead
from ioulab.models.heads.anchor_free_layout import best_detections
from ioulab.models.heads.base import CPU, DataPriors, Head
from ioulab.models.heads.take_logits import take_logits
from ioulab.models.spec import ModelSpec
from ioulab.utils.boxes import Floats, Size, to_cxcywh
from ioulab.utils.grid import grid_of
from ioulab.utils.head_output import SIDES, DistanceOutput, HeadOutput, Logits
from ioulab.utils.head_spec import HeadSpec

OBJECTS_PER_PIXEL = 5 / 640**2  # Ultralytics' fixed prior
FIRST_DISTANCE = 2.0  # cells from a point to each side of its box, before training
LEAST_BOX_WIDTH = 16
MOST_WIDTH_FOR_CLASSES = 100  # the class tower has a channel for each class, up to this many


class Towers(nn.Module):
    """Turns one level's features into its box logits and its class logits."""

    def __init__(self, box: nn.Sequential, cls: nn.Sequential) -> None:
        super().__init__()
        self.box = box
        self.cls = cls

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.box(features), self.cls(features)

    def output_layers(self) -> tuple[nn.Conv2d, nn.Conv2d]:
        """Return the last layer of the box tower, and that of the class tower."""
        return cast(nn.Conv2d, self.box[-1]), cast(nn.Conv2d, self.cls[-1])

    @torch.no_grad()
    def set_biases(self, box: Tensor | float, classes: Tensor | float) -> None:
        """Set the biases of both output layers."""
        for layer, bias in zip(self.output_layers(), (box, classes), strict=True):
            cast(Tensor, layer.bias)[:] = bias

    @torch.no_grad()
    def load_from(self, other: Towers, classes: Mapping[int, int]) -> None:
        """Copy trained towers. Their widths follow the number of classes, so only the channels of both are copied."""
        for own, trained in ((self.box, other.box), (self.cls[:-1], other.cls[:-1])):
            for tensor, offered in zip(own.state_dict().values(), trained.state_dict().values(), strict=True):
                _copy_shared_part(tensor, offered)
        for tensor, offered in zip(self.cls[-1].parameters(), other.cls[-1].parameters(), strict=True):
            for class_id, trained_id in classes.items():
                _copy_shared_part(tensor[class_id], offered[trained_id])


def usual_class_width(finest_channels: int, classes: int) -> int:
    """Return the hidden channels of every level's class tower."""
    return max(finest_channels, min(classes, MOST_WIDTH_FOR_CLASSES))


def _tower(channels: int, width: int, outputs: int, separable: bool) -> nn.Sequential:
    def stage(channels_in: int) -> nn.Module:
        if separable:
            return nn.Sequential(DWConv(channels_in, channels_in, 3), Conv(channels_in, width))
        return Conv(channels_in, width, 3)

    return nn.Sequential(stage(channels), stage(width), nn.Conv2d(width, outputs, 1))


def _copy_shared_part(tensor: Tensor, offered: Tensor) -> None:
    shared = tuple(slice(min(lengths)) for lengths in zip(tensor.shape, offered.shape, strict=True))
    tensor[shared] = offered[shared]


class Level(nn.Module):
    """Holds one level's towers. YOLO26 has a second pair, which learns one box for each object and needs no NMS."""

    def __init__(self, towers: Towers, has_one_to_one: bool) -> None:
        super().__init__()
        self.towers = towers
        self.one_to_one = copy.deepcopy(towers) if has_one_to_one else None

    def forward(self, features: Tensor) -> Tensor:
        logits = list(self.towers(features))
        if self.one_to_one is not None:
            logits += self.one_to_one(features.detach())  # its loss trains only itself
        return torch.cat([part.permute(0, 2, 3, 1) for part in logits], dim=3).flatten(1, 2)

    def all_towers(self) -> list[Towers]:
        """Return the first pair of towers, and the second if there is one."""
        return [self.towers] if self.one_to_one is None else [self.towers, self.one_to_one]


class AnchorFreeHead(Head):
    """Predicts (batch, slots, 4 * bins + classes) logits, and as many columns again for a one-to-one head.

    The box logits give the distances from the cell's centre to the left, top, right and bottom side, in cells.
    """

    def __init__(
        self,
        channels: Sequence[int],
        classes: int,
        spec: HeadSpec,
        bins: int = 16,
        separable: bool = False,
        has_one_to_one: bool = False,
        class_width: int | None = None,
    ) -> None:
        super().__init__(channels, classes, spec)
        self.bins = bins
        self.separable = separable
        self.has_one_to_one = has_one_to_one
        self.is_nms_free = False  # set once only the one-to-one towers are left
        box_width = max(LEAST_BOX_WIDTH, channels[0] // 4, SIDES * bins)
        class_width = class_width or usual_class_width(channels[0], classes)
        self.levels = nn.ModuleList()
        for level_channels, stride in zip(channels, spec.strides, strict=True):
            box_tower = _tower(level_channels, box_width, SIDES * bins, separable=False)
            towers = Towers(box_tower, _tower(level_channels, class_width, classes, separable))
            towers.set_biases(FIRST_DISTANCE, math.log(OBJECTS_PER_PIXEL * stride**2 / classes))
            self.levels.append(Level(towers, has_one_to_one))
        # The distance that each bin stands for. It never trains, but published parameter counts include it.
        self.bin_distances = nn.Parameter(torch.arange(float(bins)), requires_grad=False) if bins > 1 else None

    @classmethod
    def build(cls, channels: Sequence[int], classes: int, spec: HeadSpec, model: ModelSpec) -> AnchorFreeHead:
        keys = model.settings
        return cls(channels, classes, spec, keys.reg_max, model.has_separable_head, keys.end2end, keys.class_width)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([level(maps) for level, maps in zip(self.levels, features, strict=True)], dim=1)

    def read(self, raw: Tensor, input_size: Size) -> AnchorFreeOutput:
        first, *second = raw.split(SIDES * self.bins + self.classes, dim=2)
        if not second:
            return AnchorFreeOutput(raw, self, input_size)
        return AnchorFreeOutput(first, self, input_size, one_to_one=AnchorFreeOutput(second[0], self, input_size))

    def blank(self, batch_size: int, input_size: Size) -> HeadOutput:
        row = torch.cat((self._first_box_logits(), torch.zeros(self.classes)))
        slots = len(grid_of(self.spec, input_size, CPU))
        return self.read(row.expand(batch_size, slots, -1), input_size)

    def candidates(self, raw: Tensor, input_size: Size, confidence: float) -> tuple[Tensor, Tensor, Tensor]:
        output = self.read(raw, input_size)
        best_scores = output.raw[..., output.class_columns].amax(2).float().sigmoid()
        images, slots = (best_scores > confidence).nonzero(as_tuple=True)
        logits = output.raw[images, slots].float()
        return images, output.decode(logits[:, output.box_columns], slots), logits[:, output.class_columns].sigmoid()

    def drop_unused_branch(self, nms_free: bool) -> None:
        for level in self._levels():
            if nms_free and level.one_to_one is not None:
                level.towers = level.one_to_one
                self.is_nms_free = True
            level.one_to_one = None
        self.has_one_to_one = False

    def for_export(self, fixed_size: Size | None) -> nn.Module:
        towers = [level.towers for level in self._levels()]
        return ExportedAnchorFreeHead(towers, self.classes, self.spec, self.bin_distances, fixed_size, self.is_nms_free)

    def export_output(self, raw: Tensor, input_size: Size) -> Floats:
        output = self.read(raw, input_size)
        boxes = output.all_boxes().cpu().numpy()
        scores = output.all_scores().cpu().numpy()
        if self.is_nms_free:
            return np.stack([best_detections(*of_image) for of_image in zip(boxes, scores, strict=True)])
        return np.concatenate((to_cxcywh(boxes), scores), axis=2).transpose(0, 2, 1)

    def output_layers(self) -> list[nn.Conv2d]:
        return [layer for level in self._levels() for towers in level.all_towers() for layer in towers.output_layers()]

    def init_biases(self, priors: DataPriors) -> None:
        """Make every slot predict a small box, its level's share of positives, and the classes' frequencies."""
        positives = np.full(len(self.levels), 0.5)
        slot_counts = np.zeros(len(self.levels))
        for output, assigned in priors.batches:
            np.add.at(positives, output.grid.levels_of(assigned.numpy()), 1)
            slot_counts += output.batch_size * output.grid.level_slots
        frequencies = (priors.class_counts + 1) / (priors.class_counts + 1).sum()
        scores = torch.tensor(np.outer(positives / slot_counts * priors.positive_target, frequencies))
        for level, level_scores in zip(self._levels(), scores, strict=True):
            for towers in level.all_towers():
                towers.set_biases(self._first_box_logits(), level_scores.logit())

    def load_from(self, other: Head, classes: Mapping[int, int]) -> list[int]:
        """Copy the levels of equal stride and input, if both heads have the same bins and the same form of tower."""
        if not isinstance(other, AnchorFreeHead) or (other.bins, other.separable) != (self.bins, self.separable):
            return []
        trained_levels = dict(zip(zip(other.spec.strides, other.channels, strict=True), other._levels(), strict=True))
        loaded = []
        for stride, channels, level in zip(self.spec.strides, self.channels, self._levels(), strict=True):
            trained = trained_levels.get((stride, channels))
            if trained is None:
                continue
            level.towers.load_from(trained.towers, classes)
            if level.one_to_one is not None:
                level.one_to_one.load_from(trained.all_towers()[-1], classes)
            loaded.append(stride)
        return loaded

    def _levels(self) -> list[Level]:
        return cast(list[Level], list(self.levels))

    def _first_box_logits(self) -> Tensor:
        """Return the (4 * bins,) logits of a box whose sides are about `FIRST_DISTANCE` away."""
        if self.bins == 1:
            return torch.full((SIDES,), FIRST_DISTANCE)
        # Equal logits would give boxes of 15 cells, which overlap a small object too little to be assigned to it.
        decay = math.log(FIRST_DISTANCE / (FIRST_DISTANCE + 1))  # a geometric distribution of that mean
        return (decay * torch.arange(self.bins)).repeat(SIDES)


class AnchorFreeOutput(DistanceOutput):
    """One branch's (batch, slots, 4 * bins + classes) logits, of any float type."""

    def __init__(
        self, raw: Tensor, head: AnchorFreeHead, input_size: Size, one_to_one: DistanceOutput | None = None
    ) -> None:
        self.raw = raw
        self.grid = grid_of(head.spec, input_size, raw.device)
        self.batch_size = len(raw)
        self.classes = head.classes
        self.bins = head.bins
        self.one_to_one = one_to_one
        self.bin_distances = head.bin_distances
        self.box_columns = slice(SIDES * head.bins)
        self.class_columns = slice(SIDES * head.bins, None)

    def logits(self, flat_slots: Tensor) -> Logits:
        every_class, rows = take_logits(self.raw, self.class_columns, flat_slots)
        box, classes = rows.split((SIDES * self.bins, self.classes), dim=1)
        return Logits(box, classes, all_cls=every_class)

    def decode(self, box_logits: Tensor, slots: Tensor | None = None) -> Tensor:
        distances = box_logits
        if self.bin_distances is not None:
            probabilities = box_logits.unflatten(-1, (SIDES, self.bins)).softmax(-1)
            distances = (probabilities * self.bin_distances.to(probabilities)).sum(-1)
        cell, stride, _ = self.grid.geometry(slots)
        point = cell + 0.5
        return torch.cat((point - distances[..., :2], point + distances[..., 2:]), dim=-1) * stride

    def boxes_at(self, flat_slots: Tensor) -> Tensor:
        box_logits = self.raw.detach().flatten(0, 1)[:, self.box_columns].index_select(0, flat_slots)
        return self.decode(box_logits.float(), flat_slots % len(self.grid))

    def scores_at(self, flat_slots: Tensor, classes: Tensor) -> Tensor:
        return self.raw.detach().flatten(0, 1)[:, self.class_columns][flat_slots, classes].float().sigmoid()

    def all_boxes(self) -> Tensor:
        return self.decode(self.raw.detach()[..., self.box_columns].float())

    def all_scores(self) -> Tensor:
        return self.raw.detach()[..., self.class_columns].float().sigmoid()
