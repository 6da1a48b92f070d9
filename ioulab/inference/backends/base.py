"""What the path from image to boxes needs of a network, whichever runtime runs it."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import GREY, Pixels
from ioulab.inference.backends.foreign import check_probabilities, check_trial
from ioulab.system.concurrency import prefetch
from ioulab.utils.boxes import Candidates, Floats, Size

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")


class Backend(ABC):
    stride: int
    threads: int  # that it may use on a CPU
    description: str  # of the runtime and the device
    is_on_cpu = True
    most_lanes = 4  # batches in flight on a CPU; more would queue for the interpreter
    fixed_batch: int | None = None

    def batch_size(self, frame: Size) -> int:
        """A CPU is fastest while a batch's features stay in its cache; a GPU wants many images at once."""
        pixels = 640 * 640 * (1 if self.is_on_cpu else 32)
        return self.fixed_batch or max(1, min(32, pixels // (frame[0] * frame[1])))

    def map(self, run: Callable[[T], R], batches: Iterator[T]) -> Iterator[R]:
        """In order. A CPU gets more done with a batch on each core than with all its cores on one batch."""
        first = list(islice(batches, 2))
        lanes = min(self.threads, self.most_lanes) if self.is_on_cpu and len(first) > 1 else 1
        yield from prefetch(run, chain(first, batches), lanes if lanes > 1 else 0, lambda: self.enter_lane(lanes))

    @abstractmethod
    def enter_lane(self, lanes: int) -> None:
        """Called in each of that many threads, to give it its share of the cores."""

    @abstractmethod
    def forward(self, pixels: Pixels) -> Any:
        """From (batch, height, width, 3) uint8 to whatever `candidates` takes."""

    @abstractmethod
    def candidates(self, raw: Any, input_size: Size, confidence: float) -> list[Candidates]:
        """Return each image's boxes and scores, for the slots that could score above `confidence`."""


class ExportBackend(Backend):
    meta: ExportMeta

    def __init__(self, path: Path, meta: ExportMeta) -> None:
        self.path = path
        self.meta = meta
        self.stride = meta.stride
        self.fixed_batch = meta.batch_size
        self.is_foreign = meta.head_spec is None  # our own files were checked as they were written
        self.layout = meta.layout
        self.own_thread = threading.local()

    def enter_lane(self, lanes: int) -> None:
        self.own_thread.lanes = lanes

    @property
    def lanes(self) -> int:
        return int(getattr(self.own_thread, "lanes", 1))

    @abstractmethod
    def run(self, pixels: Pixels) -> Any:
        """On a batch of a size that the file takes. Gives something with a place for each image."""

    def forward(self, pixels: Pixels) -> Any:
        if self.fixed_batch in (None, len(pixels)):
            return self.run(pixels)
        assert self.fixed_batch and len(pixels) < self.fixed_batch  # noqa: PT018
        return self.run(np.resize(pixels, (self.fixed_batch, *pixels.shape[1:])))[: len(pixels)]

    def try_out(self) -> None:
        """Runs the file on a blank image, and refuses it unless what comes out has YOLOv5's form."""
        width, height = self.meta.frame
        try:
            rows = np.asarray(self.forward(np.full((1, height, width, 3), GREY, np.uint8))[0], np.float32)
        except IoULabError:
            raise
        except Exception as error:  # noqa: BLE001, each runtime has errors of its own
            raise not_a_detector(self.path, f"it fails on a blank image ({first_line(error)[:200]})") from None
        check_trial(self.path, self.meta, rows)

    def candidates(self, raw: Any, input_size: Size, confidence: float) -> list[Candidates]:
        outputs = self.outputs(raw, confidence)
        if self.is_foreign:
            for rows in outputs:  # a blank image may not have shown what the columns hold
                check_probabilities(self.path, rows[rows[:, 4] > confidence])
        return [self.layout.candidates(output, confidence) for output in outputs]

    def outputs(self, raw: Any, confidence: float) -> list[Floats]:
        """Return the file's output for each image. What cannot score above `confidence` may be left out."""
        return list(raw)


def note_fixed_precision(half: bool) -> None:
    if half:
        log.warning("--half: this file runs in the type that it was exported in.")
