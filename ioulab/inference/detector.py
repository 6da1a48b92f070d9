"""A loaded model, and the flow of pictures through it. detect.py and `ioulab.load` share it."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ioulab.config.options.inference import DetectOptions, DetectorOptions
from ioulab.errors import IoULabError, reraise
from ioulab.imaging.images import Pixels, from_array, from_pil, read_image, size_of
from ioulab.inference.loading import open_model
from ioulab.inference.names import class_names, class_number
from ioulab.inference.predictor import Input
from ioulab.inference.result import Result
from ioulab.inference.sources import ADDRESS, Source, find_sources
from ioulab.plugins import load_plugins
from ioulab.schema import from_keywords
from ioulab.system.concurrency import prefetch
from ioulab.system.download import download
from ioulab.system.files import latest_weights
from ioulab.utils.boxes import Detections

if TYPE_CHECKING:
    from ioulab.inference.live import Connection
    from ioulab.inference.video import FrameInfo, VideoReader

READERS = 2  # each holds full-size images, and the network is the slow step
Place = str | int | os.PathLike[str]
Picture = str | os.PathLike[str] | NDArray[Any] | Image.Image


class FrameResult(NamedTuple):
    source: Source
    frame_info: FrameInfo | None  # None for a still image
    result: Result
    is_fresh: bool = True  # or else a frame between strides, with the boxes of the last one that was looked at
    is_live: bool = False


class Detector:
    """Keeps no state between calls, so threads can share one."""

    def __init__(self, options: DetectorOptions) -> None:
        load_plugins(options.plugin)
        self.weights = open_model(options.weights or latest_weights(), options.device, options.half)
        self.model, backend = self.weights.meta, self.weights.backend
        self.names = class_names(self.model, options.data)
        classes = tuple(class_number(written, self.names) for written in options.classes) or None
        self.predictor = self.weights.predictor(options, options.imgsz, options.nms_config(classes))
        # On a CPU batches gain little, and without them an image's boxes are the same to the bit from any interface.
        self._batch_size = 1 if backend.is_on_cpu and not backend.fixed_batch else None

    @overload
    def __call__(self, pictures: Picture) -> Result: ...
    @overload
    def __call__(self, pictures: list[Any] | tuple[Any, ...]) -> list[Result]: ...
    def __call__(self, pictures: Picture | Sequence[Picture]) -> Result | list[Result]:
        """A path, an RGB array or a PIL image gives a result; a list of them gives a list."""
        if isinstance(pictures, list | tuple):
            return [result for _, result in self._detect(prefetch(self._take, pictures, READERS))]
        return next(self._detect([self._take(pictures)]))[1]

    def stream(self, source: Place | Sequence[Place], vid_stride: int = 1) -> Generator[Result, None, None]:
        """A result per image and frame of anything that detect.py's --source takes. A live source never ends."""
        given = from_keywords(DetectOptions, {"source": source, "vid_stride": vid_stride})
        with closing(self.watch(find_sources(given.source), given.vid_stride, reraise)) as frame_results:
            yield from (frame_result.result for frame_result in frame_results)

    def watch(
        self, sources: Sequence[Source], stride: int, on_error: Callable[[IoULabError], None], every_frame: bool = False
    ) -> Generator[FrameResult, None, None]:
        """Files in their order, then all live sources together."""
        live: list[tuple[Source, Connection]] = []
        for is_still, group in groupby(sources, lambda source: source.kind == "image"):
            if is_still:
                yield from self._watch_images(group, on_error)
                continue
            from ioulab.inference.live import connect, stream_frames  # PyAV is loaded only for video
            from ioulab.inference.video import VideoReader

            for source in group:
                try:
                    reader = VideoReader(source) if source.kind == "video" else None
                    if reader and reader.is_remote_file:  # which FFmpeg could only read from a server that seeks
                        reader.container.close()
                        yield from self._watch_download(source, reader.is_still, stride, every_frame)
                    elif reader and not reader.is_live:
                        yield from self._watch_video(source, reader, stride, every_frame)
                    else:
                        live.append((source, stream_frames(reader) if reader else connect(source)))
                except IoULabError as error:
                    on_error(error)
        if live:
            yield from self._watch_live(live, stride)

    def _watch_images(
        self, sources: Iterable[Source], on_error: Callable[[IoULabError], None]
    ) -> Iterator[FrameResult]:
        def read(source: Source) -> _Work | IoULabError:
            try:
                return self._prepare(_read_still(source), source)
            except IoULabError as error:
                return error

        def readable() -> Iterator[_Work]:
            for work in prefetch(read, sources, READERS):
                if isinstance(work, IoULabError):
                    on_error(work)
                else:
                    yield work

        return (FrameResult(work.source, None, result) for work, result in self._detect(readable()) if work.source)

    def _watch_video(
        self, source: Source, reader: VideoReader, stride: int, every_frame: bool
    ) -> Iterator[FrameResult]:
        def is_looked_at(frame_info: FrameInfo) -> bool:
            return (frame_info.number - 1) % stride == 0

        frames = (
            (frame_info, reader.pixels(frame))
            for frame_info, frame in reader.frames()
            if every_frame or is_looked_at(frame_info)
        )
        if stride == 1 or not every_frame:
            works = (self._prepare(pixels, source, frame_info) for frame_info, pixels in frames)
            yield from (FrameResult(source, work.frame_info, result) for work, result in self._detect(works))
            return
        for frame_info, pixels in frames:
            if is_looked_at(frame_info):
                _, latest = next(self._detect([self._prepare(pixels, source, frame_info)]))
            yield FrameResult(
                source, frame_info, self._result(latest, pixels, source, frame_info), is_looked_at(frame_info)
            )

    def _watch_download(self, source: Source, is_still: bool, stride: int, every_frame: bool) -> Iterator[FrameResult]:
        from ioulab.inference.video import VideoReader

        if is_still:
            yield from self._watch_images([source], reraise)
            return
        with _as_file(source) as path:
            yield from self._watch_video(
                source, VideoReader(dataclasses.replace(source, place=path)), stride, every_frame
            )

    def _watch_live(self, connections: Sequence[tuple[Source, Connection]], stride: int) -> Iterator[FrameResult]:
        from ioulab.inference.live import newest_frames

        for source, frame_info, pixels in newest_frames(connections, stride):
            yield FrameResult(
                source, frame_info, next(self._detect([self._prepare(pixels, source, frame_info)]))[1], is_live=True
            )

    def _take(self, picture: object) -> _Work:
        if isinstance(picture, Image.Image):
            try:
                return self._prepare(from_pil(picture))
            except OSError as error:
                raise IoULabError(f"cannot read the PIL image: {error}.") from None
        if isinstance(picture, np.ndarray):
            return self._prepare(from_array(picture.copy()))  # the caller may reuse the buffer
        if not isinstance(picture, str | os.PathLike):
            raise IoULabError(f"a picture is a path, an RGB array or a PIL image, not a {type(picture).__name__}.")
        path = Path(picture).expanduser()
        source = Source.of_address(str(picture)) if ADDRESS.match(str(picture)) else Source.of_file(path)
        if source.kind != "image" or path.is_dir():
            raise IoULabError(f"{source.shown} is not one image. For a folder, a video or a stream, use stream().")
        return self._prepare(_read_still(source), source)

    def _prepare(self, pixels: Pixels, source: Source | None = None, frame_info: FrameInfo | None = None) -> _Work:
        return _Work(pixels, source, frame_info, self.predictor.prepare(pixels, size_of(pixels)))

    def _detect(self, works: Iterable[_Work]) -> Iterator[tuple[_Work, Result]]:
        for work, found in self.predictor.predict(((work, work.input) for work in works), self._batch_size):
            yield work, self._result(found, work.pixels, work.source, work.frame_info)

    def _result(self, found: Detections, pixels: Pixels, source: Source | None, frame_info: FrameInfo | None) -> Result:
        origin = source.shown if source else None, frame_info.number if frame_info else None
        return Result(found.boxes, found.scores, found.classes, pixels, self.names, *origin)


class _Work(NamedTuple):
    pixels: Pixels
    source: Source | None
    frame_info: FrameInfo | None
    input: Input


@contextmanager
def _as_file(source: Source) -> Iterator[Path]:
    if isinstance(source.place, Path):
        yield source.place
        return
    with tempfile.TemporaryDirectory() as folder:
        download(source.place, path := Path(folder, source.name))
        yield path


def _read_still(source: Source) -> Pixels:
    with _as_file(source) as path:
        return read_image(path)
