"""The three detection losses: assign, decode, box term, objectness, class. docs/losses.md defines them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ioulab.utils.assign import Matches, Targets, assign_best_anchor, assign_by_ratio
from ioulab.utils.box_loss import BoxLoss, PairLosses
from ioulab.utils.boxes import Size
from ioulab.utils.decode import Decode, Layout
from ioulab.utils.grid import Grid, grid_of, send
from ioulab.utils.iou import Pairs, area, power
from ioulab.utils.logits import cross_entropy, objectness_and_rows
from ioulab.utils.loss_settings import Family, LossSettings

DECODES: dict[Family, Decode] = {"v3": "v3", "v4": "v3", "v5": "v5"}
FOCAL_ALPHA = 0.25
THREE_LEVEL_BALANCE = (4.0, 1.0, 0.4)
LEVEL_BALANCE = (4.0, 1.0, 0.25, 0.06, 0.02)
OBJECTS_AT_ONCE = 32  # bounds the ignore mask's memory in crowded images


class Loss(NamedTuple):
    total: Tensor  # to back-propagate
    terms: Tensor  # (3,) box, objectness and class after their gains, to log


class Positives(NamedTuple):
    """The slots that answer for an object, one row each."""

    raw: Tensor  # (n, 4) float32 box logits
    class_logits: Tensor  # (n, classes)
    places: Tensor  # (n,) among all the batch's slots
    slots: Tensor  # (n,) within the image
    levels: Tensor  # (n, levels) one-hot
    boxes: Tensor  # (n, 4) the objects', pixel xyxy
    classes: Tensor  # (n,)


class Output(NamedTuple):
    """What a loss reads of the network's output."""

    raw: Tensor  # (batch, slots, 5 + classes), with no gradient
    objectness: Tensor  # (batch, slots) float32 logits
    positives: Positives

    @classmethod
    def gather(cls, raw: Tensor, targets: Targets, matches: Matches, grid: Grid) -> "Output":
        places = targets.images[matches.objects] * len(grid) + matches.slots
        levels = np.eye(len(grid.strides), dtype=np.float32)[matches.levels]
        arrays = places, matches.slots, levels, targets.boxes[matches.objects], targets.classes[matches.objects]
        tensors = [send(array, raw.device) for array in arrays]
        objectness, rows = objectness_and_rows(raw, tensors[0])
        box_logits, _, class_logits = rows.split((4, 1, raw.shape[2] - 5), dim=1)
        return cls(raw.detach(), objectness, Positives(box_logits, class_logits, *tensors))


class DetectionLoss(ABC):
    def __init__(self, settings: LossSettings, layout: Layout, image_size: int) -> None:
        self.settings, self.layout, self.image_size = settings, layout, image_size
        self.box_loss = BoxLoss(settings.box_loss, settings)

    def __call__(self, raw: Tensor, targets: Targets, input_size: Size) -> Loss:
        """`raw` is the network's (batch, slots, 5 + classes) logits, of any float type."""
        grid = grid_of(self.layout, input_size, raw.device)
        return self.compute(Output.gather(raw, targets, self.assign(targets, grid), grid), targets, grid)

    @abstractmethod
    def assign(self, targets: Targets, grid: Grid) -> Matches: ...

    @abstractmethod
    def compute(self, output: Output, targets: Targets, grid: Grid) -> Loss: ...

    @abstractmethod
    def weight_of_part(self, share: float) -> float:
        """Of the total of that share of a batch, in the total of the whole."""

    def box_term(self, positives: Positives, grid: Grid) -> PairLosses:
        predicted = grid.boxes(positives.raw, positives.slots)
        pairs = self.box_loss(predicted, positives.boxes, grid.size, positives.levels)
        if predicted.requires_grad:  # never in validation
            self.box_loss.remember(pairs.iou)
        return pairs

    def objectness_bce(self, output: Output, pairs: PairLosses) -> Tensor:
        """(batch, slots). Where objects share a slot, the largest target counts."""
        if self.settings.obj_target == "one":
            quality = torch.ones_like(pairs.iou)
        else:
            quality = pairs.iou if self.settings.obj_target == "iou" else (1 - pairs.unfocused).clamp(0, 1)
        logits, places = output.objectness, output.positives.places
        target = logits.new_zeros(logits.numel()).scatter_reduce_(0, places, quality.detach(), "amax")
        return self.bce(logits, target.view_as(logits), self.settings.obj_pw)

    def class_bce(self, positives: Positives) -> Tensor:
        """(positives,) summed over the classes."""
        logits, off = positives.class_logits, self.settings.label_smoothing / 2
        target = torch.full_like(logits, off).scatter_(1, positives.classes[:, None].long(), 1 - off)
        return self.bce(logits, target, self.settings.cls_pw).sum(1)

    def bce(self, logits: Tensor, target: Tensor, positive_weight: float) -> Tensor:
        loss = cross_entropy(logits, target)
        if positive_weight != 1:
            loss = loss - (positive_weight - 1) * target * functional.logsigmoid(logits)
        if self.settings.fl_gamma == 0:
            return loss
        wrong = target * (-logits).sigmoid() + (1 - target) * logits.sigmoid()  # 1 - p_t
        balance = target * FOCAL_ALPHA + (1 - target) * (1 - FOCAL_ALPHA)
        return loss * balance * power(wrong, self.settings.fl_gamma)


class V5Loss(DetectionLoss):
    """Means over each level, summed over levels, times the batch size."""

    def assign(self, targets: Targets, grid: Grid) -> Matches:
        return assign_by_ratio(targets, grid, self.settings.anchor_t)

    def weight_of_part(self, share: float) -> float:
        return 1.0

    def compute(self, output: Output, targets: Targets, grid: Grid) -> Loss:
        raw, _, positives = output
        settings, levels, classes = self.settings, len(grid.strides), raw.shape[2] - 5
        share = positives.levels @ positives.levels.sum(0).clamp(min=1).reciprocal()  # of its level's mean
        pairs = self.box_term(positives, grid)

        box = (share * pairs.loss).sum()
        by_level = self.objectness_bce(output, pairs).split(grid.level_slots.tolist(), dim=1)
        balance = THREE_LEVEL_BALANCE if levels == 3 else LEVEL_BALANCE[:levels]
        obj = torch.stack([weight * level.mean() for weight, level in zip(balance, by_level, strict=True)]).sum()
        cls = (share * self.class_bce(positives)).sum() / classes if classes > 1 else torch.zeros_like(box)

        obj_gain, cls_gain = settings.obj * (self.image_size / 640) ** 2, settings.cls * classes / 80
        terms = torch.stack((settings.box * box, obj_gain * obj, cls_gain * cls)) * (3 / levels)
        return Loss(terms.sum() * len(raw), terms.detach())


class V4Loss(DetectionLoss):
    """Sums over the batch, divided by the batch size."""

    def assign(self, targets: Targets, grid: Grid) -> Matches:
        return assign_best_anchor(targets, grid)

    def weight_of_part(self, share: float) -> float:
        return share

    def compute(self, output: Output, targets: Targets, grid: Grid) -> Loss:
        settings, (raw, _, positives) = self.settings, output
        small_box_weight = 2 - area(positives.boxes[:, 2:] - positives.boxes[:, :2]) / (grid.size[0] * grid.size[1])
        pairs = self.box_term(positives, grid)

        box = (small_box_weight * pairs.loss).sum()
        slot_weight = settings.lambda_noobj * ~ignored_slots(raw, targets, grid, settings.ignore_iou)
        slot_weight.view(-1).index_fill_(0, positives.places, 1)
        obj = (slot_weight * self.objectness_bce(output, pairs)).sum()
        cls = self.class_bce(positives).sum()

        terms = torch.stack((settings.box * box, settings.obj * obj, settings.cls * cls)) / len(raw)
        return Loss(terms.sum(), terms.detach())


class V3Loss(V4Loss):
    """As v4, with the box term on the raw outputs: BCE or MSE on xy, and MSE on wh."""

    def box_term(self, positives: Positives, grid: Grid) -> PairLosses:
        cell, stride, anchor = grid.geometry(positives.slots)
        low, high = positives.boxes[:, :2], positives.boxes[:, 2:]
        raw_xy, target_xy = positives.raw[:, :2], (low + high) / 2 / stride - cell
        if self.settings.xy_loss == "bce":
            xy = cross_entropy(raw_xy, target_xy)
        else:
            xy = 0.5 * (raw_xy.sigmoid() - target_xy).square()
        wh = 0.5 * (positives.raw[:, 2:] - ((high - low) / anchor).log()).square()
        loss = (xy + wh).sum(1)
        iou = Pairs(grid.boxes(positives.raw.detach(), positives.slots), positives.boxes, self.box_loss.context).iou
        return PairLosses(loss, loss, iou)


@torch.no_grad()
def ignored_slots(raw: Tensor, targets: Targets, grid: Grid, threshold: float) -> Tensor:
    """(batch, slots) true where the decoded box has IoU >= threshold with any object of its image."""
    predicted = grid.boxes(raw[..., :4].float()).transpose(1, 2).contiguous()
    ignored = torch.zeros(raw.shape[:2], dtype=torch.bool, device=raw.device)
    for image, (left, top, right, bottom) in enumerate(predicted):
        objects = send(targets.boxes[targets.images == image], raw.device)
        predicted_area = (right - left) * (bottom - top)
        for start in range(0, len(objects), OBJECTS_AT_ONCE):
            x1, y1, x2, y2 = objects[start : start + OBJECTS_AT_ONCE].T[..., None]
            overlap = right.minimum(x2).sub_(left.maximum(x1)).relu_()
            overlap *= bottom.minimum(y2).sub_(top.maximum(y1)).relu_()
            # I / (a + b - I) >= t, rearranged so that each step is one pass over (objects, slots).
            margin = overlap.sub_((x2 - x1) * (y2 - y1), alpha=threshold / (1 + threshold)).amax(0)
            ignored[image] |= margin >= predicted_area * (threshold / (1 + threshold))
    return ignored


def build_loss(settings: LossSettings, layout: Layout, image_size: int) -> DetectionLoss:
    families: dict[Family, type[DetectionLoss]] = {"v3": V3Loss, "v4": V4Loss, "v5": V5Loss}
    return families[settings.loss](settings, layout, image_size)
