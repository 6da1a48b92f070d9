"""How the output of an exported head is read and checked. Nothing here needs torch.

A new head needs only an `ExportLayout`. The two subclasses are optional abilities.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ioulab.utils.boxes import Candidates, Floats, Size
from ioulab.utils.head_spec import HeadSpec

Shape = tuple[int | None, ...]  # None is a length that is free, or unknown
SMALLEST_SIDE = 8  # pixels; a smaller box's error is measured against this side
PROBABILITY_SLACK = 0.02  # for the rounding of a quantised model
LARGEST_FRACTION = 2  # coordinates that all lie below this are not in pixels
NOT_PIXELS = "its first four values are not boxes in pixels"


class ExportLayout(ABC):
    """The layout of one image's output in an export. `spec` is None for a file that another program wrote."""

    SLOT_SCORE: ClassVar[str] = "score"  # the word for `slot_scores` in messages
    IS_NMS_FREE: ClassVar[bool] = False  # the output holds final detections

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

    @property
    def foreign_metadata(self) -> dict[str, str]:
        """Return the entries that other programs need in a file's metadata to read this layout."""
        return {}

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

    def fault_in_further_outputs(self, axis_counts: Sequence[int]) -> str | None:
        """Check the outputs after the first, by the number of axes of each."""
        return "it has further outputs, such as masks" if axis_counts else None

    @abstractmethod
    def fault_in_trial(self, output: Floats, input_size: Size, has_names: bool) -> str | None:
        """Check the output for a blank image, whose shape fits. `has_names` tells whether the file names classes."""

    @abstractmethod
    def fault_in_scores(self, output: Floats, confidence: float) -> str | None:
        """Check the slots that pass `confidence` in a real image, which can show what a blank image did not."""


def largest_row_gap(rows: Floats, expected: Floats) -> float:
    """Return the largest difference between rows of cx, cy, w, h and probabilities. A box's is a share of its size."""
    largest = np.finfo(np.float16).max  # a float16 export clamps its sizes there
    expected = expected.clip(max=largest)
    gaps = np.abs(rows.clip(max=largest) - expected)
    gaps[..., :4] /= np.tile(expected[..., 2:4].clip(SMALLEST_SIDE), 2)
    return float(gaps.max())


def fault_in_probabilities(scores: Floats) -> str | None:
    """Return what shows that these values are not probabilities, if anything does."""
    is_probability = (scores >= -PROBABILITY_SLACK) & (scores <= 1 + PROBABILITY_SLACK)  # NaN is not one
    if is_probability.all():
        return None
    return f"it gives {scores[~is_probability][0]:.3g} where a probability from 0 to 1 belongs"


def are_pixels(coordinates: Floats) -> bool:
    """Tell whether the coordinates of many boxes are in pixels, and not fractions of the image."""
    return bool((coordinates >= LARGEST_FRACTION).any())
