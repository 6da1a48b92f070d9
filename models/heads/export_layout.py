"""How the output of an exported head is read and checked. Nothing here needs torch.

A new head needs only an `ExportLayout`. The two subclasses are optional abilities.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from ioulab.utils.boxes import Candidates, Floats, Size
from ioulab.utils.head_spec import HeadSpec

Shape = tuple[int | None, ...]  # None is a length that is free, or unknown


class ExportLayout(ABC):
    """The layout of one image's output in an export. `spec` is None for a file that another program wrote."""

    SLOT_SCORE: ClassVar[str] = "score"  # the word for `slot_scores` in messages

    def __init__(self, classes: int, spec: HeadSpec | None) -> None:
        self.classes = classes
        self.spec = spec

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """Return the shape of one image's output, with None for the number of slots."""

    @abstractmethod
    def candidates(self, output: Floats, confidence: float) -> Candidates:
        """Return the boxes and scores of one image's slots that could score above `confidence`."""

    @abstractmethod
    def largest_gap(self, outputs: Floats, expected: Floats) -> float:
        """Return the largest difference between two batches: in a probability, or in a box as a share of its size."""

    @abstractmethod
    def slot_scores(self, outputs: Floats) -> Floats:
        """Return the (batch, slots) probabilities that a slot holds an object. INT8 must not move them far."""

    @property
    def logit_names(self) -> list[str]:
        """Name the tensors that follow the output in `Head.for_export`. INT8 quantises nothing after them."""
        return [f"logits{level}" for level in range(len(self.spec.strides))] if self.spec else []

    def fits(self, shape: Shape) -> bool:
        """Tell whether one image's output of that shape can have this layout."""
        if len(shape) != len(self.shape):
            return False
        return all(None in (given, own) or given == own for given, own in zip(shape, self.shape, strict=True))


class CuttableLayout(ExportLayout):
    """A layout that can decode in NumPy. OpenVINO then cuts the graph at the logits, and only likely slots are decoded.

    That saves time with many classes and large inputs.
    """

    @abstractmethod
    def decode_logits(self, levels: Sequence[Floats], confidence: float) -> Floats:
        """Compute the part of one image's output that could pass, from each level's (height, width, outputs) logits."""


class ForeignLayout(ExportLayout):
    """A layout that another program writes too. Such a file states no layout, so its output is checked.

    Each `fault_in` method returns the reason why the file cannot have this layout, or None.
    """

    @classmethod
    @abstractmethod
    def classes_in(cls, shape: Shape) -> int | None:
        """Return the number of classes that the shape of one image's output implies, if it implies any."""

    @abstractmethod
    def fault_in_further_outputs(self, axis_counts: Sequence[int]) -> str | None:
        """Check the outputs after the first, by the number of axes of each."""

    @abstractmethod
    def fault_in_trial(self, output: Floats, input_size: Size, has_names: bool) -> str | None:
        """Check the output for a blank image, whose shape fits. `has_names` tells whether the file names classes."""

    @abstractmethod
    def fault_in_scores(self, output: Floats, confidence: float) -> str | None:
        """Check the slots that pass `confidence` in a real image, which can show what a blank image did not."""
