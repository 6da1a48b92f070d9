"""The detector that `ioulab.load` returns, and that detect.py uses."""

from __future__ import annotations

import inspect
import io
import logging
import os
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ioulab.config.options.detection import DetectOptions
from ioulab.config.options.inference import DetectorOptions, parse_probability
from ioulab.errors import IoULabError, SettingError
from ioulab.imaging.images import from_array, from_pil, read_image
from ioulab.inference.frames import Frame, FrameDetector
from ioulab.inference.loading import open_model
from ioulab.inference.names import class_names, parse_class
from ioulab.inference.result import Result
from ioulab.inference.source_reader import READING_THREADS, SourceReader, read_still
from ioulab.inference.sources import ADDRESS, MediaSource, find_sources
from ioulab.inference.thresholds import operating_point, warn_of_other_options
from ioulab.plugins import load_plugins
from ioulab.schema import from_keywords
from ioulab.system.concurrency import prefetch
from ioulab.system.files import latest_weights

log = logging.getLogger(__name__)
LONGEST_PATH = 4000  # characters
SourceLike = str | int | os.PathLike[str]
ImageLike = str | os.PathLike[str] | NDArray[Any] | Image.Image | bytes | bytearray | memoryview | IO[bytes]


class Detector:
    """A loaded model with its thresholds. Call it on images, or `stream` a folder, a video or a camera.

    A result never depends on other calls, so threads can share a detector. Only the predictor's statistics add up.
    """

    def __init__(self, options: DetectorOptions) -> None:
        load_plugins(options.plugin)
        self.model = open_model(options.weights or latest_weights(), options.device, options.half, options.threads)
        self.names = class_names(self.model.meta, options.data)
        class_ids = tuple(parse_class(written, self.names) for written in options.classes)
        point = operating_point(options.conf_thres, self.model.meta)
        self.predictor = self.model.detection_predictor(options, class_ids or None, point)
        self.frame_detector = FrameDetector(self.predictor, self.names)
        if point:
            applied = point.without(*options.given())
            with_options = f", with {applied.options_text}" if applied.options else ""
            log.info("Thresholds: those of %s%s", options.conf_thres or self.model.path, with_options)
            warn_of_other_options(point, options.given(), self.model.meta)

    @property
    def thresholds(self) -> dict[str, float]:
        """Return each class's confidence threshold, by name."""
        nms_config = self.predictor.nms_config
        confidences = nms_config.class_confidences or [nms_config.confidence] * len(self.names)
        return dict(zip(self.names, confidences, strict=True))

    @overload
    def __call__(self, images: ImageLike, *, conf: float | None = None) -> Result: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...], *, conf: float | None = None) -> list[Result]: ...
    def __call__(self, images: ImageLike | Sequence[ImageLike], *, conf: float | None = None) -> Result | list[Result]:
        """Return the result for a path, an RGB array, a PIL image, or an image file's bytes or file object.

        For a list of them, return a list. `conf` is the threshold of all classes, for this call alone.
        """
        detector = self._with_confidence(conf)
        if not isinstance(images, list | tuple):
            return detector.detect_now(_frame_of(images))
        frames = prefetch(lambda image: detector.prepare(_frame_of(image)), images, READING_THREADS)
        return [result for _, result in detector.detect(frames)]

    def stream(
        self, source: SourceLike | Sequence[SourceLike], vid_stride: int = 1, *, conf: float | None = None
    ) -> Generator[Result, None, None]:
        """Yield a result per image or frame of anything that detect.py's --source takes. A live source never ends."""
        options = from_keywords(DetectOptions, {"source": source, "vid_stride": vid_stride})
        reader = SourceReader(self._with_confidence(conf), options.vid_stride)
        with closing(reader.results(find_sources(options.source))) as frame_results:
            for frame_result in frame_results:
                yield frame_result.result

    def _with_confidence(self, confidence: float | None) -> FrameDetector:
        if confidence is None:
            return self.frame_detector
        try:
            return self.frame_detector.with_confidence(parse_probability(confidence))
        except IoULabError as error:
            raise SettingError("conf", str(error)) from None


def _frame_of(image: object) -> Frame:
    """Read whatever the user passed as an image."""
    if isinstance(image, Image.Image):
        try:
            return Frame(from_pil(image))
        except OSError as error:
            raise IoULabError(f"cannot read the PIL image: {error}.") from None
    if isinstance(image, np.ndarray):
        return Frame(from_array(image.copy()))  # the caller may reuse the buffer
    if isinstance(image, bytes | bytearray | memoryview):
        return Frame(read_image(bytes(image)))
    if hasattr(image, "read"):
        return Frame(read_image(_content_of(image)))
    if not isinstance(image, str | os.PathLike):
        raise IoULabError(
            f"an image is a path, an RGB array, a PIL image, bytes or a file object, not a {type(image).__name__}."
        )
    if ADDRESS.match(str(image)):
        source = MediaSource.of_address(str(image))
    elif len(str(image)) > LONGEST_PATH:
        raise IoULabError("text is taken for a path, and this is too long for one. If it is base64, decode it first.")
    else:
        source = MediaSource.of_file(Path(image).expanduser())
    if source.kind != "image" or (isinstance(source.location, Path) and source.location.is_dir()):
        raise IoULabError(f"{source.shown} is not one image. For a folder, a video or a stream, use stream().")
    return read_still(source)


def _content_of(file: Any) -> bytes:
    """Return all of a file object's bytes. As Pillow does, this reads a seekable file from its start."""
    if isinstance(file, io.TextIOBase) or inspect.iscoroutinefunction(file.read):
        raise IoULabError("a file object must give bytes. Open it with 'rb', or pass `await file.read()`.")
    with suppress(AttributeError, OSError):  # a pipe or a response cannot seek
        file.seek(0)
    return bytes(file.read())
