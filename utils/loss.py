"""The detection losses: assignment, then the box, objectness and class terms. docs/losses.md defines them."""

import pkgutil
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ioulab.utils.assign import Matches, Targets, assign_best_anchor, assign_by_ratio, slots_in_regions
from ioulab.utils.box_loss import BoxLoss, PairLosses
from ioulab.utils.cross_entropy import cross_entropy
from ioulab.utils.grid import Grid, send
from ioulab.utils.head_output import HeadOutput, Logits
from ioulab.utils.iou import Context, Pairs, area, power
from ioulab.utils.loss_settings import LossSettings

FOCAL_ALPHA = 0.25
THREE_LEVEL_BALANCE = (4.0, 1.0, 0.4)
LEVEL_BALANCE = (4.0, 1.0, 0.25, 0.06, 0.02)
OBJECTS_AT_ONCE = 32  # bounds the ignore mask's memory in crowded images


class Loss(NamedTuple):
    """The loss of one batch."""

    total: Tensor  # to back-propagate
    terms: Tensor  # after their gains, to log; the family's `terms` names them


class Positives(NamedTuple):
    """The slots that are trained on an object, one row each."""

    slots: Tensor  # (n,) within the image
    flat_slots: Tensor  # (n,) among all the batch's slots
    levels: Tensor  # (n, levels) one-hot
    boxes: Tensor  # (n, 4) the objects' boxes, pixel xyxy
    classes: Tensor  # (n,)

    @classmethod
    def of(cls, matches: Matches, targets: Targets, grid: Grid) -> "Positives":
        """Look up the object of each match."""
        images, classes, boxes = (column.index_select(0, matches.objects) for column in targets.on_device(grid.device))
        levels = grid.level_one_hot.index_select(0, matches.slots)
        return cls(matches.slots, images * len(grid) + matches.slots, levels, boxes, classes)


class DetectionLoss(nn.Module, ABC):
    """The criterion of one loss family. In training mode it also updates the state of its box loss."""

    def __init__(self, settings: LossSettings, image_size: int) -> None:
        super().__init__()
        self.settings = settings
        self.image_size = image_size
        self.box_loss = BoxLoss(settings.box_loss, settings)

    def forward(self, output: HeadOutput, targets: Targets) -> Loss:
        """Assign the objects to slots, and compute the loss in float32."""
        positives = Positives.of(self.assign(output, targets), targets, output.grid)
        return self.compute(output, targets, positives)

    @abstractmethod
    def assign(self, output: HeadOutput, targets: Targets) -> Matches:
        """Choose the positives. An assigner may look at the predictions, but reads nothing back from the device."""

    @abstractmethod
    def compute(self, output: HeadOutput, targets: Targets, positives: Positives) -> Loss:
        """Compute the family's terms. The losses that train the background go through `without_ignored_regions`."""

    @abstractmethod
    def weight_of_shard(self, share: float) -> float:
        """Return the weight that makes the totals of a batch's shards add up to the whole batch's total."""

    def box_term(self, output: HeadOutput, logits: Logits, positives: Positives) -> PairLosses:
        """Return each positive's box loss."""
        predicted = output.decode(logits.box, positives.slots)
        pairs: PairLosses = self.box_loss(predicted, positives.boxes, output.grid.size, positives.levels)
        return pairs

    def objectness_bce(self, logits: Logits, positives: Positives, pairs: PairLosses) -> Tensor:
        """Return the (batch, slots) objectness losses. Where objects share a slot, the largest target counts."""
        assert logits.obj is not None, "this loss needs a head that predicts objectness"
        if self.settings.obj_target == "one":
            quality = torch.ones_like(pairs.iou)
        elif self.settings.obj_target == "iou":
            quality = pairs.iou
        else:
            quality = (1 - pairs.unfocused).clamp(0, 1)
        target = logits.obj.new_zeros(logits.obj.numel())
        target.scatter_reduce_(0, positives.flat_slots, quality.detach(), "amax")
        return self.bce(logits.obj, target.view_as(logits.obj), self.settings.obj_pw)

    def class_bce(self, logits: Logits, positives: Positives) -> Tensor:
        """Return each positive's class loss, summed over the classes."""
        smoothing = self.settings.label_smoothing / 2
        target = torch.full_like(logits.cls, smoothing)
        target.scatter_(1, positives.classes[:, None].long(), 1 - smoothing)
        return self.bce(logits.cls, target, self.settings.cls_pw).sum(1)

    def bce(self, logits: Tensor, target: Tensor, positive_weight: float) -> Tensor:
        """Return the binary cross-entropy of each element, or its focal loss if `fl_gamma` is set."""
        loss = cross_entropy(logits, target)
        if positive_weight != 1:
            loss = loss - (positive_weight - 1) * target * functional.logsigmoid(logits)
        if self.settings.fl_gamma == 0:
            return loss
        wrong = target * (-logits).sigmoid() + (1 - target) * logits.sigmoid()  # 1 - p_t
        balance = target * FOCAL_ALPHA + (1 - target) * (1 - FOCAL_ALPHA)
        return loss * balance * power(wrong, self.settings.fl_gamma)


class V5Loss(DetectionLoss):
    """YOLOv5's loss. Each term is a mean over each level, summed over the levels, times the batch size."""

    def assign(self, output: HeadOutput, targets: Targets) -> Matches:
        return assign_by_ratio(targets, output.grid, self.settings.anchor_t)

    def weight_of_shard(self, share: float) -> float:
        return 1.0

    def compute(self, output: HeadOutput, targets: Targets, positives: Positives) -> Loss:
        settings = self.settings
        levels = len(output.grid.strides)
        logits = output.logits(positives.flat_slots)
        share = positives.levels @ positives.levels.sum(0).clamp(min=1).reciprocal()  # of its level's mean

        pairs = self.box_term(output, logits, positives)
        box = (share * pairs.loss).sum()

        by_slot = without_ignored_regions(self.objectness_bce(logits, positives, pairs), output, targets, positives)
        by_level = by_slot.split(output.grid.level_slots.tolist(), dim=1)
        balance = THREE_LEVEL_BALANCE if levels == 3 else LEVEL_BALANCE[:levels]
        obj = torch.stack([weight * level.mean() for weight, level in zip(balance, by_level, strict=True)]).sum()

        if output.classes > 1:
            cls = (share * self.class_bce(logits, positives)).sum() / output.classes
        else:
            cls = torch.zeros_like(box)

        obj_gain = settings.obj * (self.image_size / 640) ** 2
        cls_gain = settings.cls * output.classes / 80
        terms = torch.stack((settings.box * box, obj_gain * obj, cls_gain * cls)) * (3 / levels)
        return Loss(terms.sum() * output.batch_size, terms.detach())


class V4Loss(DetectionLoss):
    """YOLOv4's loss. Each term is a sum over the batch, divided by the batch size."""

    def assign(self, output: HeadOutput, targets: Targets) -> Matches:
        return assign_best_anchor(targets, output.grid)

    def weight_of_shard(self, share: float) -> float:
        return share

    def compute(self, output: HeadOutput, targets: Targets, positives: Positives) -> Loss:
        settings = self.settings
        width, height = output.grid.size
        logits = output.logits(positives.flat_slots)

        pairs = self.box_term(output, logits, positives)
        small_box_weight = 2 - area(positives.boxes[:, 2:] - positives.boxes[:, :2]) / (width * height)
        box = (small_box_weight * pairs.loss).sum()

        slot_weight = settings.lambda_noobj * ~ignored_slots(output.all_boxes(), targets, settings.ignore_iou)
        slot_weight.view(-1).index_fill_(0, positives.flat_slots, 1)
        by_slot = without_ignored_regions(self.objectness_bce(logits, positives, pairs), output, targets, positives)
        obj = (slot_weight * by_slot).sum()

        cls = self.class_bce(logits, positives).sum()

        terms = torch.stack((settings.box * box, settings.obj * obj, settings.cls * cls)) / output.batch_size
        return Loss(terms.sum(), terms.detach())


class V3Loss(V4Loss):
    """YOLOv3's loss: YOLOv4's with the box term on the logits, as BCE or MSE on xy and MSE on wh."""

    def box_term(self, output: HeadOutput, logits: Logits, positives: Positives) -> PairLosses:
        cell, stride, anchor = output.grid.geometry(positives.slots)
        top_left = positives.boxes[:, :2]
        bottom_right = positives.boxes[:, 2:]
        target_xy = (top_left + bottom_right) / 2 / stride - cell
        target_wh = ((bottom_right - top_left) / anchor).log()
        if self.settings.xy_loss == "bce":
            xy = cross_entropy(logits.box[:, :2], target_xy)
        else:
            xy = 0.5 * (logits.box[:, :2].sigmoid() - target_xy).square()
        wh = 0.5 * (logits.box[:, 2:] - target_wh).square()
        loss = (xy + wh).sum(1)

        predicted = output.decode(logits.box.detach(), positives.slots)
        iou = Pairs(predicted, positives.boxes, Context(self.settings)).iou
        return PairLosses(loss, loss, iou)


def without_ignored_regions(losses: Tensor, output: HeadOutput, targets: Targets, positives: Positives) -> Tensor:
    """Zero the (batch, slots) or (batch, slots, classes) losses within ignored regions, except those of positives."""
    if len(targets.ignored.boxes) == 0:
        return losses
    is_left_out = send(slots_in_regions(targets.ignored, output.grid, output.batch_size), losses.device)
    is_left_out.view(-1).index_fill_(0, positives.flat_slots, False)
    return losses.masked_fill(is_left_out if losses.ndim == 2 else is_left_out[..., None], 0)


def ignored_slots(predicted: Tensor, targets: Targets, threshold: float) -> Tensor:
    """Mark the (batch, slots) whose pixel xyxy box has an IoU of at least `threshold` with an object of its image."""
    ignored = torch.zeros(predicted.shape[:2], dtype=torch.bool, device=predicted.device)
    # This does not use `Pairs`, which would keep several tensors of (objects, slots) and divide them.
    # I / (a + b - I) >= t is I - k * b >= k * a, so that each step is one pass over (objects, slots).
    k = threshold / (1 + threshold)
    for image, (left, top, right, bottom) in enumerate(predicted.transpose(1, 2).contiguous()):
        objects = send(targets.boxes[targets.images == image], predicted.device)
        predicted_area = (right - left) * (bottom - top)
        for start in range(0, len(objects), OBJECTS_AT_ONCE):
            x1, y1, x2, y2 = objects[start : start + OBJECTS_AT_ONCE].T[..., None]
            overlap = right.minimum(x2).sub_(left.maximum(x1)).relu_()
            overlap *= bottom.minimum(y2).sub_(top.maximum(y1)).relu_()
            margin = overlap.sub_((x2 - x1) * (y2 - y1), alpha=k).amax(0)
            ignored[image] |= margin >= predicted_area * k
    return ignored


def build_loss(settings: LossSettings, image_size: int) -> DetectionLoss:
    """Build the criterion of the family that the settings name."""
    criterion: type[DetectionLoss] = pkgutil.resolve_name(settings.family.criterion)
    return criterion(settings, image_size)
