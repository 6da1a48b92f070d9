"""The anchor head of YOLOv3 to YOLOv5: one 1 x 1 convolution per level."""

import math
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ioulab.models.heads.anchor_export import ExportedAnchorHead
from ioulab.models.heads.anchor_layout import BOX, FIRST_CLASS, OBJECTNESS, columns_for, decode, probabilities
from ioulab.models.heads.base import CPU, DataPriors, Head
from ioulab.models.heads.take_logits import take_logits
from ioulab.utils.boxes import Floats, Size
from ioulab.utils.grid import grid_of
from ioulab.utils.head_output import HeadOutput, Logits
from ioulab.utils.head_spec import HeadSpec

OBJECTS_PER_PIXEL = 8 / 640**2  # YOLOv5's fixed prior


class AnchorHead(Head):
    """Predicts (batch, slots, 5 + classes) logits: a box relative to the slot's anchor, objectness and the classes."""

    def __init__(self, channels: Sequence[int], classes: int, spec: HeadSpec) -> None:
        super().__init__(channels, classes, spec)
        self.columns = columns_for(classes)
        self.anchors_per_level = len(spec.anchors[0])
        outputs = self.anchors_per_level * self.columns
        self.levels = nn.ModuleList(nn.Conv2d(level_channels, outputs, 1) for level_channels in channels)
        with torch.no_grad():
            for bias, stride in zip(self._biases(), spec.strides, strict=True):
                bias[:, OBJECTNESS] += math.log(OBJECTS_PER_PIXEL * stride**2)
                bias[:, FIRST_CLASS:] += math.log(0.6 / max(classes - 1, 1))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        maps = [conv(level) for conv, level in zip(self.levels, features, strict=True)]
        return torch.cat([logits.permute(0, 2, 3, 1).reshape(len(logits), -1, self.columns) for logits in maps], dim=1)

    def read(self, raw: Tensor, input_size: Size) -> "AnchorOutput":
        return AnchorOutput(raw, self.spec, input_size)

    def blank(self, batch_size: int, input_size: Size) -> HeadOutput:
        slots = len(grid_of(self.spec, input_size, CPU))
        return self.read(torch.zeros(()).expand(batch_size, slots, self.columns), input_size)

    def candidates(self, raw: Tensor, input_size: Size, confidence: float) -> tuple[Tensor, Tensor, Tensor]:
        images, slots = (raw[..., OBJECTNESS].float().sigmoid() > confidence).nonzero(as_tuple=True)
        logits = raw[images, slots].float()
        output = self.read(raw, input_size)
        return images, output.decode(logits[:, BOX], slots), output.scores(logits)

    def for_export(self, fixed_size: Size | None) -> nn.Module:
        return ExportedAnchorHead(self.levels, self.classes, self.spec, fixed_size)

    def export_output(self, raw: Tensor, input_size: Size) -> Floats:
        output = self.read(raw, input_size)
        centre, size = output.centres_and_sizes(raw[..., BOX].float())
        scores = probabilities(raw[..., OBJECTNESS:].float(), self.classes, torch)
        rows = torch.cat((centre, size, scores), dim=2).cpu().numpy()
        # An export has YOLOv5's order of rows: by level, then anchor, row and column.
        by_level = np.split(np.arange(len(output.grid)), output.grid.first_slot[1:])
        order = np.concatenate([slots.reshape(-1, self.anchors_per_level).T.ravel() for slots in by_level])
        return rows[:, order]

    def output_layers(self) -> list[nn.Conv2d]:
        return cast(list[nn.Conv2d], list(self.levels))

    @torch.no_grad()
    def init_biases(self, priors: DataPriors) -> None:
        """Make every slot predict its anchor, that anchor's share of positives, and the classes' frequencies."""
        positives = np.full((len(self.levels), self.anchors_per_level), 0.5)
        cells = np.zeros((len(self.levels), 1))
        for output, assigned in priors.batches:
            slots = assigned.numpy()
            np.add.at(positives, (output.grid.levels_of(slots), slots % self.anchors_per_level), 1)
            cells += output.batch_size * output.grid.shapes.prod(axis=1, keepdims=True)
        objectness = torch.tensor(positives / cells * priors.positive_target).clamp(max=0.5)
        class_counts = torch.tensor(priors.class_counts + 1)
        for parameter in self.levels.parameters():
            parameter.zero_()
        for bias, level_objectness in zip(self._biases(), objectness, strict=True):
            bias[:, OBJECTNESS] = level_objectness.logit()
            bias[:, FIRST_CLASS:] = (class_counts / class_counts.sum()).logit(1e-3)

    @torch.no_grad()
    def load_from(self, other: Head, classes: Mapping[int, int]) -> list[int]:
        """Copy levels of equal stride and shape. Near an anchor both decodes give much the same box."""
        if not isinstance(other, AnchorHead) or other.anchors_per_level != self.anchors_per_level:
            return []
        own_columns = [*range(FIRST_CLASS), *(FIRST_CLASS + class_id for class_id in classes)]
        other_columns = [*range(FIRST_CLASS), *(FIRST_CLASS + class_id for class_id in classes.values())]
        trained_by_stride = dict(zip(other.spec.strides, other.output_layers(), strict=True))
        loaded = []
        for stride, conv in zip(self.spec.strides, self.output_layers(), strict=True):
            trained = trained_by_stride.get(stride)
            if trained is None or trained.in_channels != conv.in_channels:
                continue
            for own, offered in zip(conv.parameters(), trained.parameters(), strict=True):
                by_anchor = offered.unflatten(0, (-1, other.columns))
                own.unflatten(0, (-1, self.columns))[:, own_columns] = by_anchor[:, other_columns]
            loaded.append(stride)
        return loaded

    def _biases(self) -> list[Tensor]:
        """Return each level's bias as an (anchors, 5 + classes) view."""
        return [cast(Tensor, conv.bias).view(-1, self.columns) for conv in self.levels]


class AnchorOutput(HeadOutput):
    """The anchor head's (batch, slots, 5 + classes) logits, of any float type."""

    def __init__(self, raw: Tensor, spec: HeadSpec, input_size: Size) -> None:
        self.raw = raw
        self.spec = spec
        self.grid = grid_of(spec, input_size, raw.device)
        self.batch_size = len(raw)
        self.classes = raw.shape[2] - FIRST_CLASS

    def logits(self, flat_slots: Tensor) -> Logits:
        objectness, rows = take_logits(self.raw, OBJECTNESS, flat_slots)
        box, _, classes = rows.split((OBJECTNESS, 1, self.classes), dim=1)
        return Logits(box, classes, objectness)

    def centres_and_sizes(self, box_logits: Tensor, slots: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Decode the (..., n, 4) logits of those slots, or of all, into (..., n, 2) pixel centres and sizes."""
        cell, stride, anchor = self.grid.geometry(slots)
        return decode(self.spec.decode, box_logits[..., :2], box_logits[..., 2:4], cell, stride, anchor, torch)

    def decode(self, box_logits: Tensor, slots: Tensor | None = None) -> Tensor:
        centre, size = self.centres_and_sizes(box_logits, slots)
        half = size / 2
        return torch.cat((centre - half, centre + half), dim=-1)

    def scores(self, logits: Tensor) -> Tensor:
        """Turn (..., 5 + classes) logits into (..., classes) scores: objectness times each class's probability."""
        probability = probabilities(logits[..., OBJECTNESS:], self.classes, torch)
        scores: Tensor = probability[..., :1] * probability[..., 1:]
        return scores

    def all_boxes(self) -> Tensor:
        return self.decode(self.raw.detach()[..., BOX].float())

    def all_scores(self) -> Tensor:
        return self.scores(self.raw.detach().float())
