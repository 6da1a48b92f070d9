"""The detection losses: assignment, then each family's terms. docs/losses.md defines them."""

import pkgutil
from abc import ABC, abstractmethod
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ioulab.utils.assign import Matches, Targets, assign_best_anchor, assign_by_ratio, slots_in_regions
from ioulab.utils.box_loss import BoxLoss, PairLosses, box_overlap
from ioulab.utils.cross_entropy import cross_entropy
from ioulab.utils.grid import Grid, send
from ioulab.utils.head_output import SIDES, DistanceOutput, HeadOutput, Logits
from ioulab.utils.iou import Context, Pairs, area, power
from ioulab.utils.loss_settings import LossSettings
from ioulab.utils.task_aligned import assign_task_aligned, candidate_pairs

FOCAL_ALPHA = 0.25
THREE_LEVEL_BALANCE = (4.0, 1.0, 0.4)
LEVEL_BALANCE = (4.0, 1.0, 0.25, 0.06, 0.02)
OBJECTS_AT_ONCE = 32  # bounds the ignore mask's memory in crowded images
ONE_TO_ONE_TOP_K = 7
ONE_TO_MANY_SHARES = (0.8, 0.1)  # of the loss of a model with two heads, in the first epoch and in the last
LAST_BIN_MARGIN = 0.01  # keeps a distance below the last bin, so that it has a bin on each side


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
    weights: Tensor | None  # (n,) as in `Matches`

    @classmethod
    def of(cls, matches: Matches, targets: Targets, grid: Grid) -> "Positives":
        """Look up the object of each match."""
        images, classes, boxes = (column.index_select(0, matches.objects) for column in targets.on_device(grid.device))
        levels = grid.level_one_hot.index_select(0, matches.slots)
        return cls(matches.slots, images * len(grid) + matches.slots, levels, boxes, classes, matches.weights)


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

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        """Tell a loss that changes over the run which epoch, counted from 0, comes next."""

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
    in_region = send(slots_in_regions(targets.ignored, output.grid, output.batch_size), losses.device)
    weights = losses.new_ones(len(positives.slots)) if positives.weights is None else positives.weights
    slot_weights = losses.new_zeros(in_region.numel()).scatter_reduce_(0, positives.flat_slots, weights, "amax")
    is_left_out = in_region & (slot_weights.view_as(in_region) == 0)
    return losses.masked_fill(is_left_out if losses.ndim == 2 else is_left_out[..., None], 0)


class V8Loss(DetectionLoss):
    """The anchor-free loss. Each term is a sum over the batch, over the positives' total weight, times the batch size.

    A model with a one-to-one head gets that head's loss too. The logged terms are the first head's.
    """

    def __init__(self, settings: LossSettings, image_size: int) -> None:
        super().__init__(settings, image_size)
        self.one_to_one_box_loss = BoxLoss(settings.box_loss, settings)  # WIoU's running mean is each head's own
        self.one_to_many_share = ONE_TO_MANY_SHARES[0]

    def begin_epoch(self, epoch: int, epochs: int) -> None:
        first, last = ONE_TO_MANY_SHARES
        self.one_to_many_share = first + (last - first) * epoch / max(epochs - 1, 1)

    def weight_of_shard(self, share: float) -> float:
        return 1.0

    def assign(self, output: HeadOutput, targets: Targets) -> Matches:
        assert isinstance(output, DistanceOutput)
        return self._assign(output, targets, self.settings.assign_topk)

    def compute(self, output: HeadOutput, targets: Targets, positives: Positives) -> Loss:
        assert isinstance(output, DistanceOutput)
        terms = self._terms(output, targets, positives, self.box_loss)
        total = terms.sum()
        if second := output.one_to_one:
            matches = self._assign(second, targets, ONE_TO_ONE_TOP_K, keep_only_best=True)
            second_positives = Positives.of(matches, targets, second.grid)
            second_terms = self._terms(second, targets, second_positives, self.one_to_one_box_loss)
            total = self.one_to_many_share * total + (1 - self.one_to_many_share) * second_terms.sum()
        return Loss(total * output.batch_size, terms.detach())

    def _assign(self, output: DistanceOutput, targets: Targets, top_k: int, keep_only_best: bool = False) -> Matches:
        settings = self.settings
        pairs = candidate_pairs(targets, output.grid, settings.assign_floor)
        overlap_of = partial(box_overlap, settings.assign_overlap, context=Context(settings, output.grid.size))
        return assign_task_aligned(output, pairs, overlap_of, top_k, keep_only_best)

    def _terms(self, output: DistanceOutput, targets: Targets, positives: Positives, box_loss: BoxLoss) -> Tensor:
        """Return one head's box, class and distance terms, after their gains."""
        settings = self.settings
        weights = positives.weights
        logits = output.logits(positives.flat_slots)
        assert weights is not None
        assert logits.all_cls is not None

        predicted = output.decode(logits.box, positives.slots)
        pairs: PairLosses = box_loss(predicted, positives.boxes, output.grid.size, positives.levels, weights > 0)
        box = (weights * pairs.loss).sum()

        # Every class of every slot counts as background. Each positive's own class is then corrected to its weight.
        background = without_ignored_regions(self._background_bce(logits.all_cls), output, targets, positives)
        own_class = logits.cls.gather(1, positives.classes[:, None].long())[:, 0]
        correction = self.bce(own_class, weights, settings.cls_pw) - self._background_bce(own_class)
        cls = background.sum() + (correction * (weights > 0)).sum()

        distance = (weights * distance_losses(output, logits.box, positives).mean(1)).sum()

        terms = torch.stack((settings.box * box, settings.cls * cls, settings.dfl * distance))
        return terms / weights.sum().clamp(min=1)

    def _background_bce(self, logits: Tensor) -> Tensor:
        if self.settings.fl_gamma == 0:
            return functional.softplus(logits)  # the BCE against 0, in one pass
        return self.bce(logits, torch.zeros_like(logits), positive_weight=1)


def distance_losses(output: DistanceOutput, box_logits: Tensor, positives: Positives) -> Tensor:
    """Return the (positives, 4) losses of the distances to each side: DFL, or L1 for a head that has no bins."""
    cell, stride, _ = output.grid.geometry(positives.slots)
    point = cell + 0.5
    corners = positives.boxes / stride
    target = torch.cat((point - corners[:, :2], corners[:, 2:] - point), dim=1)
    if output.bins == 1:
        input_sides = send(np.array(output.grid.size * 2, np.float32), output.grid.device)
        return (box_logits - target).abs() * stride / input_sides
    # DFL (arXiv 2006.04388) shares the target between the two nearest bins.
    target = target.clamp(0, output.bins - 1 - LAST_BIN_MARGIN)
    bins = torch.arange(output.bins, device=target.device)
    shares = (1 - (target[..., None] - bins).abs()).relu()
    log_probabilities = torch.log_softmax(box_logits.unflatten(1, (SIDES, output.bins)), dim=2)
    return -torch.sum(shares * log_probabilities, dim=2)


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
