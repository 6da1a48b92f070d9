"""The detector that `ioulab.load` returns, and that detect.py uses."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ioulab.config.options.detection import DetectOptions
from ioulab.config.options.inference import DetectorOptions
from ioulab.errors import IoULabError
from ioulab.imaging.images import from_array, from_pil
from ioulab.inference.frames import Frame, FrameDetector
from ioulab.inference.loading import open_model
from ioulab.inference.names import class_names, parse_class
from ioulab.inference.result import Result
from ioulab.inference.source_reader import READING_THREADS, SourceReader, read_still
from ioulab.inference.sources import ADDRESS, MediaSource, find_sources
from ioulab.plugins import load_plugins
from ioulab.schema import from_keywords
from ioulab.system.concurrency import prefetch
from ioulab.system.files import latest_weights

SourceLike = str | int | os.PathLike[str]
ImageLike = str | os.PathLike[str] | NDArray[Any] | Image.Image


class Detector:
    """A loaded model with its thresholds. Call it on images, or `stream` a folder, a video or a camera.

    A result never depends on other calls, so threads can share a detector. Only the predictor's statistics add up.
    """

    def __init__(self, options: DetectorOptions) -> None:
        load_plugins(options.plugin)
        self.model = open_model(options.weights or latest_weights(), options.device, options.half)
        self.names = class_names(self.model.meta, options.data)
        class_ids = tuple(parse_class(written, self.names) for written in options.classes)
        self.predictor = self.model.predictor(options, options.imgsz, options.nms_config(class_ids or None))
        self.frame_detector = FrameDetector(self.predictor, self.names)

    @overload
    def __call__(self, images: ImageLike) -> Result: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Result]: ...
    def __call__(self, images: ImageLike | Sequence[ImageLike]) -> Result | list[Result]:
        """Return the result for a path, an RGB array or a PIL image. For a list of them, return a list."""
        if not isinstance(images, list | tuple):
            return self.frame_detector.detect_now(_frame_of(images))
        frames = prefetch(lambda image: self.frame_detector.prepare(_frame_of(image)), images, READING_THREADS)
        return [result for _, result in self.frame_detector.detect(frames)]

    def stream(self, source: SourceLike | Sequence[SourceLike], vid_stride: int = 1) -> Generator[Result, None, None]:
        """Yield a result per image or frame of anything that detect.py's --source takes. A live source never ends."""
        options = from_keywords(DetectOptions, {"source": source, "vid_stride": vid_stride})
        reader = SourceReader(self.frame_detector, options.vid_stride)
        with closing(reader.results(find_sources(options.source))) as frame_results:
            for frame_result in frame_results:
                yield frame_result.result


def _frame_of(image: object) -> Frame:
    """Read whatever the user passed as an image."""
    if isinstance(image, Image.Image):
        try:
            return Frame(from_pil(image))
        except OSError as error:
            raise IoULabError(f"cannot read the PIL image: {error}.") from None
    if isinstance(image, np.ndarray):
        return Frame(from_array(image.copy()))  # the caller may reuse the buffer
    if not isinstance(image, str | os.PathLike):
        raise IoULabError(f"an image is a path, an RGB array or a PIL image, not a {type(image).__name__}.")
    path = Path(image).expanduser()
    source = MediaSource.of_address(str(image)) if ADDRESS.match(str(image)) else MediaSource.of_file(path)
    if source.kind != "image" or path.is_dir():
        raise IoULabError(f"{source.shown} is not one image. For a folder, a video or a stream, use stream().")
    return read_still(source)
