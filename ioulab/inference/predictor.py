"""The one path from image to boxes: letterbox, network, decode, NMS. Training, val.py and detect.py all take it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ioulab.images import Pixels
from ioulab.inference.letterbox import Letterbox
from ioulab.utils.boxes import Detections, Size, areas
from ioulab.utils.nms import Selection, select

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.inference.backend import TorchBackend


class Input(NamedTuple):
    pixels: Pixels
    letterbox: Letterbox


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("pre-process", "inference", "NMS"), 0.0)
        self.images = 0

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start

    def milliseconds_per_image(self) -> dict[str, float]:
        return {stage: 1000 * seconds / max(self.images, 1) for stage, seconds in self.seconds.items()}

    def __str__(self) -> str:
        return ", ".join(f"{cost:.1f} ms {stage}" for stage, cost in self.milliseconds_per_image().items())


@dataclass
class Predictor:
    backend: TorchBackend
    frame: Size  # images are resized to fit it
    selection: Selection

    def __post_init__(self) -> None:
        self.stopwatch = Stopwatch()

    def letterbox(self, source: Size) -> Letterbox:
        return Letterbox.fit(source, self.frame, self.backend.stride)

    def prepare(self, pixels: Pixels, source: Size) -> Input:
        """`pixels` may be resized already; boxes come back in the pixels of `source`."""
        with self.stopwatch.timing("pre-process"):
            letterbox = self.letterbox(source)
            return Input(letterbox.apply(pixels), letterbox)

    def predict(self, inputs: Sequence[Input], observe: Callable[[Tensor], None] | None = None) -> list[Detections]:
        """The inputs share one padded shape. `observe` is shown the network's raw output."""
        with self.stopwatch.timing("inference"):
            raw = self.backend.forward(np.stack([one.pixels for one in inputs]))
            candidates = self.backend.candidates(raw, inputs[0].letterbox.padded, self.selection.confidence)
        if observe:
            observe(raw)
        self.stopwatch.images += len(inputs)
        with self.stopwatch.timing("NMS"):
            found = [select(rows, self.selection) for rows in candidates]
            return [_in_source(one, given.letterbox) for one, given in zip(found, inputs, strict=True)]

    def speed_line(self) -> str:
        return f"Speed: {self.stopwatch} per image at {self.frame[0]} x {self.frame[1]}"


def _in_source(found: Detections, letterbox: Letterbox) -> Detections:
    boxes = letterbox.to_source(found.boxes)
    return Detections(boxes, found.scores, found.classes)[areas(boxes) > 0]  # none that lay wholly in the padding
