"""What training, inference and export need of a detection head."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ioulab.models.spec import ModelSpec
from ioulab.utils.boxes import Floats, Ints, Size
from ioulab.utils.head_output import HeadOutput
from ioulab.utils.head_spec import HeadSpec

CPU = torch.device("cpu")


@dataclass(frozen=True)
class DataPriors:
    """What a sample of the training data says a new head should predict before its first step."""

    class_counts: Ints  # (classes,) objects in the whole training split
    batches: Sequence[tuple[HeadOutput, Tensor]]  # a blank output, and the slots that were assigned an object in it
    positive_target: float  # about what a positive's objectness or score is trained towards at first


class Head(nn.Module, ABC):
    """The last layer of a network. It alone knows the layout of the tensor that its `forward` returns.

    A head is built from each level's channel count, the number of classes and its `HeadSpec`.
    """

    levels: nn.ModuleList  # the layers of each level, in the order of the spec's strides
    has_one_to_one = False  # a second branch, whose boxes need no NMS

    def __init__(self, channels: Sequence[int], classes: int, spec: HeadSpec) -> None:
        super().__init__()
        self.channels = tuple(channels)
        self.classes = classes
        self.spec = spec

    @classmethod
    def build(cls, channels: Sequence[int], classes: int, spec: HeadSpec, model: ModelSpec) -> Head:
        """Build the head for that model yaml. A head that reads keys of the yaml overrides this."""
        return cls(channels, classes, spec)

    def drop_unused_branch(self, nms_free: bool) -> None:
        """Keep only the branch that inference runs, if there are two: the one for NMS, or with `nms_free` the other."""

    @abstractmethod
    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Turn each level's (batch, channels, height, width) features into one tensor of raw predictions."""

    @abstractmethod
    def read(self, raw: Tensor, input_size: Size) -> HeadOutput:
        """Wrap raw predictions for a loss."""

    @abstractmethod
    def blank(self, batch_size: int, input_size: Size) -> HeadOutput:
        """Return an untrained head's output on the CPU, to assign objects with before any forward pass."""

    @abstractmethod
    def candidates(self, raw: Tensor, input_size: Size, confidence: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the slots that could score above `confidence`, image by image.

        They come as (n,) indices in the batch, (n, 4) pixel xyxy boxes and (n, classes) scores, in float32.
        """

    @abstractmethod
    def for_export(self, fixed_size: Size | None) -> nn.Module:
        """Return a module from the features to the export's output, followed by each level's logits."""

    @abstractmethod
    def export_output(self, raw: Tensor, input_size: Size) -> Floats:
        """Compute what an export must give for these raw predictions, by the decode that training uses."""

    @abstractmethod
    def output_layers(self) -> list[nn.Conv2d]:
        """Return the convolutions that give the logits. Their rows are separate predictions, so Muon leaves them."""

    @abstractmethod
    def init_biases(self, priors: DataPriors) -> None:
        """Start the output layers at the data's own rates, so that the first steps need not learn them."""

    @abstractmethod
    def load_from(self, other: Head, classes: Mapping[int, int]) -> list[int]:
        """Copy what fits from a trained head, and return the strides of the levels that got weights.

        `classes` gives the other head's number for each of this head's classes that it knows.
        """
