"""From decoded images and video frames to `Result`s."""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from ioulab.imaging.images import Pixels, size_of
from ioulab.inference.backends.base import Backend
from ioulab.inference.predictor import Predictor, PreparedImage
from ioulab.inference.result import Result
from ioulab.inference.sources import MediaSource
from ioulab.system.tables import printable
from ioulab.utils.boxes import Detections

if TYPE_CHECKING:
    from ioulab.inference.video import FrameInfo

log = logging.getLogger(__name__)


class Frame(NamedTuple):
    """A decoded image or video frame, and where it came from."""

    pixels: Pixels
    source: MediaSource | None = None  # None for an image in memory
    frame_info: FrameInfo | None = None  # None for a still image


class FrameResult(NamedTuple):
    """The result for an image or a video frame of a source."""

    source: MediaSource
    frame_info: FrameInfo | None  # None for a still image
    result: Result
    is_detected: bool = True  # False if --vid-stride skipped this frame, which then has the last detected one's boxes
    is_live: bool = False


PreparedFrame = tuple[Frame, PreparedImage]


def detection_batch_size(backend: Backend) -> int | None:
    """Return the batch size for detection, or None for the predictor's own.

    On a CPU batches gain little, and without them an image's boxes are the same to the bit from any interface.
    """
    return 1 if backend.is_on_cpu and not backend.fixed_batch else None


class FrameDetector:
    """Runs frames through a predictor, and gives the detections their image and their class names."""

    def __init__(self, predictor: Predictor, names: tuple[str, ...]) -> None:
        self.predictor = predictor
        self.names = names
        self.batch_size = detection_batch_size(predictor.backend)
        self._warned_of_limit = threading.Event()

    def with_confidence(self, confidence: float) -> FrameDetector:
        """Return a detector with that threshold for all classes. It shares this one's statistics and warnings."""
        changed = copy.copy(self)
        changed.predictor = self.predictor.with_nms(self.predictor.nms_config.with_confidences(confidence))
        return changed

    def prepare(self, frame: Frame) -> PreparedFrame:
        """Resize a frame for the network. Any thread may call this."""
        return frame, self.predictor.prepare(frame.pixels, size_of(frame.pixels))

    def detect(self, frames: Iterable[PreparedFrame]) -> Iterator[tuple[Frame, Result]]:
        """Yield each frame with its result, in order. This reads ahead, to fill batches and cores."""
        for frame, detections in self.predictor.predict(frames, self.batch_size):
            self._warn_once_of_limit(frame, detections)
            yield frame, self.result_for(frame, detections)

    def _warn_once_of_limit(self, frame: Frame, detections: Detections) -> None:
        if len(detections) == self.predictor.image_limit and not self._warned_of_limit.is_set():
            self._warned_of_limit.set()
            image = printable(frame.source.shown) if frame.source else "An image"
            log.warning("%s has reached --max-det %d, so any further objects are left out.", image, len(detections))

    def detect_now(self, frame: Frame) -> Result:
        """Return the result for a single frame."""
        _, result = next(self.detect([self.prepare(frame)]))
        return result

    def result_for(self, frame: Frame, detections: Detections) -> Result:
        """Return a result that puts these detections on the frame."""
        return Result(
            detections.boxes,
            detections.scores,
            detections.classes,
            image=frame.pixels,
            class_names=self.names,
            source=frame.source.shown if frame.source else None,
            frame=frame.frame_info.number if frame.frame_info else None,
        )
