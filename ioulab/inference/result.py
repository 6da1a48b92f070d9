"""What a detector found in one image."""

from __future__ import annotations

import io
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from PIL import Image

from ioulab.imaging.drawing import Marks, annotate
from ioulab.imaging.images import Pixels, fitted_size, resize, size_of, write_image
from ioulab.utils.boxes import Detections

NOTEBOOK_SIDE = 1280


class DetectionRow(TypedDict):
    """One detection, as a row of a table."""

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
    """The detections in one image, best first.

    `boxes` (n, 4) are xyxy in the pixels of `image`. `scores` and `classes` are (n,).
    """

    image: Pixels = field(repr=False)  # upright RGB
    class_names: tuple[str, ...]  # all that the model knows
    source: str | None = None
    frame: int | None = None  # of a video, from 1

    @property
    def names(self) -> list[str]:
        """Return each detection's class name."""
        return [self.class_names[class_id] for class_id in self.classes]

    def rows(self) -> list[DetectionRow]:
        """Return a dict per detection, as `pandas.DataFrame` takes them."""
        detections = zip(self.classes.tolist(), self.names, self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            DetectionRow(
                source=self.source,
                frame=self.frame,
                class_id=class_id,
                name=name,
                score=score,
                x1=x1,
                y1=y1,
                x2=x2,
                y2=y2,
            )
            for class_id, name, score, (x1, y1, x2, y2) in detections
        ]

    def plot(self, *, line_thickness: int | None = None, hide_labels: bool = False, hide_conf: bool = False) -> Pixels:
        """Return an RGB copy of the image with the boxes drawn."""
        if hide_labels:
            marks = Marks.of_objects(self.boxes, self.classes, [""] * len(self.class_names))
        elif hide_conf:
            marks = Marks.of_objects(self.boxes, self.classes, self.class_names)
        else:
            marks = Marks.of_detections(self, self.class_names)
        return annotate(self.image, marks, line_thickness)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write `plot()` in the format of the path's suffix."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_image(Path(path), self.plot())
        return Path(path)

    def summary(self) -> str:
        """Return the count of each class, such as "2 cat, 1 dog"."""
        counts = Counter(self.classes.tolist())
        parts = [f"{counts[class_id]} {self.class_names[class_id]}" for class_id in sorted(counts)]
        return ", ".join(parts) or "no detections"

    def __repr__(self) -> str:
        return f"<Result: {self.summary()}>"

    def _repr_png_(self) -> bytes:
        drawing = self.plot()
        side = min(max(size_of(drawing)), NOTEBOOK_SIDE)
        shrunk = resize(drawing, fitted_size(size_of(drawing), (side, side)))
        buffer = io.BytesIO()
        Image.fromarray(shrunk).save(buffer, "PNG")
        return buffer.getvalue()
