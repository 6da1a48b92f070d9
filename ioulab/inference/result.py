"""What a detector found in one picture."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from PIL import Image

from ioulab.imaging.drawing import Marks, annotate
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of, write_image
from ioulab.utils.boxes import Detections

NOTEBOOK_SIDE = 1280


class Row(TypedDict):
    source: str | None
    frame: int | None
    class_id: int
    name: str
    score: float
    x1: float
    y1: float
    x2: float
    y2: float


@dataclass(frozen=True, eq=False, repr=False)
class Result(Detections):
    """`boxes` (n, 4) are xyxy in the pixels of `image`, with `scores` (n,) and `classes` (n,), best first."""

    image: Pixels = field(repr=False)  # upright RGB
    class_names: tuple[str, ...]  # all that the model knows
    source: str | None = None
    frame: int | None = None  # of a video, from 1

    @property
    def names(self) -> list[str]:
        """Of each detection."""
        return [self.class_names[number] for number in self.classes]

    def rows(self) -> list[Row]:
        """A row per detection, as `pandas.DataFrame` takes them."""
        columns = self.classes.tolist(), self.names, self.scores.tolist(), self.boxes.tolist()
        return [
            Row(source=self.source, frame=self.frame, class_id=kind, name=name, score=score, x1=x1, y1=y1, x2=x2, y2=y2)
            for kind, name, score, (x1, y1, x2, y2) in zip(*columns, strict=True)
        ]

    def plot(self, *, line_thickness: int | None = None, hide_labels: bool = False, hide_conf: bool = False) -> Pixels:
        """An RGB copy of the image with the boxes drawn."""
        label = "" if hide_labels else "{name}" if hide_conf else "{name} {score:.2f}"
        return annotate(self.image, Marks.of_detections(self, self.class_names, label), line_thickness)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `plot()` in the format of the path's suffix."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_image(Path(path), self.plot())
        return Path(path)

    def summary(self) -> str:
        counts = {self.class_names[number]: int((self.classes == number).sum()) for number in sorted(set(self.classes))}
        return ", ".join(f"{count} {name}" for name, count in counts.items()) or "no detections"

    def __repr__(self) -> str:
        return f"<Result: {self.summary()}>"

    def _repr_png_(self) -> bytes:
        picture = self.plot()
        side = min(max(size_of(picture)), NOTEBOOK_SIDE)
        Image.fromarray(resize(picture, fitted_size(size_of(picture), (side, side)))).save(
            buffer := io.BytesIO(), "PNG"
        )
        return buffer.getvalue()
