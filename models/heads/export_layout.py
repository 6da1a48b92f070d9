"""How the output of an exported head is read. Nothing here needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ioulab.utils.boxes import Candidates, Floats
from ioulab.utils.head_spec import HeadSpec


class ExportLayout(ABC):
    """The layout of one image's output in an export. `spec` is None for a file that another program wrote."""

    def __init__(self, classes: int, spec: HeadSpec | None) -> None:
        self.classes = classes
        self.spec = spec

    @property
    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """Return the shape of one image's output, with None for a length that follows the input size."""

    @abstractmethod
    def candidates(self, output: Floats, confidence: float) -> Candidates:
        """Return the boxes and scores of one image's slots that could score above `confidence`."""

    @abstractmethod
    def decode_logits(self, levels: Sequence[Floats], confidence: float) -> Floats:
        """Compute the part of one image's output that could pass, from each level's (height, width, outputs) logits."""
