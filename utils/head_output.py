"""What losses and assigners may ask of a head's predictions. Each head implements it for its own layout."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from ioulab.utils.grid import Grid


class Logits(NamedTuple):
    """The float32 logits that a loss trains. They carry the gradient."""

    box: Tensor  # (positives, 4), as `HeadOutput.decode` takes them
    cls: Tensor  # (positives, classes)
    obj: Tensor | None = None  # (batch, slots), if the head predicts objectness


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
