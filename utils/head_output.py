"""What losses and assigners may ask of a head's predictions. Each head implements it for its own layout."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ioulab.utils.grid import Grid

SIDES = 4  # of a box: left, top, right and bottom


class Logits(NamedTuple):
    """The float32 logits that a loss trains. They carry the gradient."""

    box: Tensor  # (positives, 4 or more), as `HeadOutput.decode` takes them
    cls: Tensor  # (positives, classes)
    obj: Tensor | None = None  # (batch, slots), if the head predicts objectness
    all_cls: Tensor | None = None  # (batch, slots, classes), if it does not, so that the background trains these


class HeadOutput(ABC):
    """A head's predictions for one batch."""

    grid: Grid
    batch_size: int
    classes: int

    @abstractmethod
    def logits(self, flat_slots: Tensor) -> Logits:
        """Return the logits of the (positives,) slots, which are numbered through the whole batch."""

    @abstractmethod
    def decode(self, box_logits: Tensor, slots: Tensor) -> Tensor:
        """Turn the box logits of (n,) slots, which are numbered within an image, into (n, 4) pixel xyxy boxes."""

    @abstractmethod
    def all_boxes(self) -> Tensor:
        """Return every slot's box as (batch, slots, 4) pixel xyxy, with no gradient."""

    @abstractmethod
    def all_scores(self) -> Tensor:
        """Return every slot's class scores as (batch, slots, classes) from 0 to 1, with no gradient."""


class DistanceOutput(HeadOutput):
    """An anchor-free head's predictions. A box is the distance from its cell's centre to each side, in cells."""

    bins: int  # box logits for each side; 1 is the distance itself
    one_to_one: "DistanceOutput | None"  # the predictions of the second head, if there is one

    @abstractmethod
    def boxes_at(self, flat_slots: Tensor) -> Tensor:
        """Return the (n, 4) pixel xyxy boxes of slots that are numbered through the whole batch, with no gradient."""

    @abstractmethod
    def scores_at(self, flat_slots: Tensor, classes: Tensor) -> Tensor:
        """Return the (n,) scores of those slots, each for one class, with no gradient."""
