"""What the path from image to boxes needs of a network, whichever runtime runs it."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector, numbered_names
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels
from ioulab.imaging.pixel_values import GREY
from ioulab.models.heads.export_layout import ForeignLayout
from ioulab.utils.boxes import Candidates, Floats, Size

log = logging.getLogger(__name__)


class Backend(ABC):
    """Runs a network in one runtime, and hands over boxes and scores. Several threads may call it at once."""

    stride: int
    threads: int  # how many it may use on a CPU
    description: str  # of the runtime and the device
    is_on_cpu = True
    max_parallel_batches = 4  # on a CPU; more would queue for the interpreter
    fixed_batch: int | None = None  # the only batch size that it takes, if there is one
    is_nms_free = False  # its candidates are final detections

    @abstractmethod
    def without_nms(self) -> Backend:
        """Return the back end that runs this model's one-to-one head, for --nms none."""

    @abstractmethod
    def share_cores(self, parallel_batches: int) -> None:
        """Give the calling thread its share of the cores, as one of that many threads that each run a batch."""

    @abstractmethod
    def forward(self, pixels: Pixels) -> Any:
        """Run the network on (batch, height, width, 3) uint8 pixels, and return what `candidates` takes."""

    @abstractmethod
    def candidates(self, raw: Any, input_size: Size, confidence: float) -> list[Candidates]:
        """Return each image's boxes and scores, for the slots that could score above `confidence`."""


class _ThreadState(threading.local):
    """What each thread that runs an export keeps for itself."""

    parallel_batches = 1
    request: Any = None  # for a runtime that needs an object per thread


class ExportBackend(Backend):
    """Runs an exported file, whose head's `ExportLayout` reads the output.

    Other projects' files often have YOLOv5's shapes with other contents, so a foreign file's output is checked.
    IoULab's own files were checked as they were written.
    """

    def __init__(self, path: Path, meta: ExportMeta) -> None:
        self.path = path
        self.meta = meta
        self.stride = meta.stride
        self.fixed_batch = meta.batch_size
        self.layout = meta.layout
        self.is_nms_free = self.layout.IS_NMS_FREE
        self.this_thread = _ThreadState()
        self._foreign_layout: ForeignLayout | None = None
        if meta.head_spec is None:
            assert isinstance(self.layout, ForeignLayout)
            self._foreign_layout = self.layout

    def without_nms(self) -> Backend:
        if not self.is_nms_free:
            raise IoULabError(
                f"--nms none: the boxes of {self.path} need NMS. Export a YOLO26 checkpoint with --nms none."
            )
        return self

    def share_cores(self, parallel_batches: int) -> None:
        self.this_thread.parallel_batches = parallel_batches

    @abstractmethod
    def run(self, pixels: Pixels) -> Any:
        """Run a batch of a size that the file takes, and return a sequence with an item per image."""

    def forward(self, pixels: Pixels) -> Any:
        if self.fixed_batch is None or self.fixed_batch == len(pixels):
            return self.run(pixels)
        assert len(pixels) < self.fixed_batch
        full_batch = np.resize(pixels, (self.fixed_batch, *pixels.shape[1:]))  # repeats the images
        return self.run(full_batch)[: len(pixels)]

    def outputs(self, raw: Any, confidence: float) -> list[Floats]:
        """Return the file's output for each image. What cannot score above `confidence` may be left out."""
        return list(raw)

    def candidates(self, raw: Any, input_size: Size, confidence: float) -> list[Candidates]:
        outputs = self.outputs(raw, confidence)
        if self._foreign_layout:
            for output in outputs:
                self._refuse_for(self._foreign_layout.fault_in_scores(output, confidence))
        return [self.layout.candidates(output, confidence) for output in outputs]

    def check_foreign_file(self) -> None:
        """Run another program's file on a blank image, and refuse the file unless its output has the layout."""
        if not self._foreign_layout:
            return
        width, height = self.meta.frame
        blank = np.full((1, height, width, 3), GREY, np.uint8)
        try:
            output = np.asarray(self.forward(blank)[0], np.float32)
        except IoULabError:
            raise
        except Exception as error:  # noqa: BLE001, each runtime has errors of its own
            raise not_a_detector(self.path, f"it fails on a blank image ({first_line(error)[:200]})") from None
        if not self.layout.fits(output.shape):
            raise not_a_detector(self.path, f"its output for one image has the shape {output.shape}")
        has_names = self.meta.names != numbered_names(len(self.meta.names))
        self._refuse_for(self._foreign_layout.fault_in_trial(output, self.meta.frame, has_names))

    def check_further_outputs(self, axis_counts: Sequence[int]) -> None:
        """Refuse another program's file unless its outputs after the first can be ignored."""
        if self._foreign_layout:
            self._refuse_for(self._foreign_layout.fault_in_further_outputs(axis_counts))

    def _refuse_for(self, fault: str | None) -> None:
        if fault:
            raise not_a_detector(self.path, fault)


def warn_that_half_is_ignored() -> None:
    """Tell the user that --half cannot change an exported file's precision."""
    log.warning("--half: this file runs in the type that it was exported in.")
