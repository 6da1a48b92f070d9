"""Reading images, videos and live streams, and detecting in their frames. PyAV is imported only for video."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.errors import IoULabError, reraise
from ioulab.imaging.images import read_image
from ioulab.inference.frames import Frame, FrameDetector, FrameResult, PreparedFrame
from ioulab.inference.sources import MediaSource
from ioulab.system.concurrency import prefetch
from ioulab.system.download import download

if TYPE_CHECKING:
    from ioulab.inference.live import Connection
    from ioulab.inference.video import VideoReader

READING_THREADS = 2  # each holds full-size images, and the network is the slow step


@dataclass(frozen=True)
class SourceReader:
    """Reads sources frame by frame, and gives each frame's result."""

    detector: FrameDetector
    vid_stride: int
    on_error: Callable[[IoULabError], None] = reraise  # is told of a source that cannot be read
    keeps_skipped_frames: bool = False  # those between strides, in a video file

    def results(self, sources: Sequence[MediaSource]) -> Generator[FrameResult, None, None]:
        """Yield the results of the files in their order, and then those of all the live sources together."""
        connections: list[tuple[MediaSource, Connection]] = []
        for is_still, group in groupby(sources, lambda source: source.kind == "image"):
            if is_still:
                yield from self._image_results(group)
                continue
            for source in group:
                try:
                    yield from self._read_or_connect(source, connections)
                except IoULabError as error:
                    self.on_error(error)
        if connections:
            yield from self._live_results(connections)

    def _image_results(self, sources: Iterable[MediaSource]) -> Iterator[FrameResult]:
        for frame, result in self.detector.detect(self._readable_images(sources)):
            assert frame.source is not None
            yield FrameResult(frame.source, None, result)

    def _readable_images(self, sources: Iterable[MediaSource]) -> Iterator[PreparedFrame]:
        def read(source: MediaSource) -> PreparedFrame | IoULabError:
            try:
                return self.detector.prepare(read_still(source))
            except IoULabError as error:
                return error  # raising it would end the other images too

        for prepared in prefetch(read, sources, READING_THREADS):
            if isinstance(prepared, IoULabError):
                self.on_error(prepared)
            else:
                yield prepared

    def _read_or_connect(
        self, source: MediaSource, connections: list[tuple[MediaSource, Connection]]
    ) -> Iterator[FrameResult]:
        """Yield the results of a source that ends. Add a live source to `connections` instead."""
        from ioulab.inference.live import connect, stream_frames
        from ioulab.inference.video import VideoReader

        if source.kind == "camera":
            connections.append((source, connect(source)))
            return
        video = VideoReader(source)
        if video.is_live:
            connections.append((source, stream_frames(video)))
        elif not video.is_remote_file:
            yield from self._video_results(source, video)
        else:
            video.close()  # FFmpeg could read it only from a server that can seek, so it is downloaded
            if video.is_still:
                yield from self._image_results([source])
                return
            with _local_file(source) as path:
                downloaded = dataclasses.replace(source, location=path)
                yield from self._video_results(source, VideoReader(downloaded))

    def _video_results(self, source: MediaSource, video: VideoReader) -> Iterator[FrameResult]:
        if self.keeps_skipped_frames and self.vid_stride > 1:
            yield from self._results_with_skipped_frames(source, video)
            return
        frames = (
            self.detector.prepare(Frame(video.pixels(decoded), source, frame_info))
            for frame_info, decoded in video.frames()
            if frame_info.is_on_stride(self.vid_stride)
        )
        for frame, result in self.detector.detect(frames):
            yield FrameResult(source, frame.frame_info, result)

    def _results_with_skipped_frames(self, source: MediaSource, video: VideoReader) -> Iterator[FrameResult]:
        for frame_info, decoded in video.frames():
            frame = Frame(video.pixels(decoded), source, frame_info)
            is_detected = frame_info.is_on_stride(self.vid_stride)
            if is_detected:  # as the first frame always is
                latest = self.detector.detect_now(frame)
            yield FrameResult(source, frame_info, self.detector.result_for(frame, latest), is_detected)

    def _live_results(self, connections: Sequence[tuple[MediaSource, Connection]]) -> Iterator[FrameResult]:
        from ioulab.inference.live import newest_frames

        for source, frame_info, pixels in newest_frames(connections, self.vid_stride):
            result = self.detector.detect_now(Frame(pixels, source, frame_info))
            yield FrameResult(source, frame_info, result, is_live=True)


def read_still(source: MediaSource) -> Frame:
    """Read a single image from its file or its address."""
    with _local_file(source) as path:
        return Frame(read_image(path), source)


@contextmanager
def _local_file(source: MediaSource) -> Iterator[Path]:
    """Give the source's own file, or a temporary download of its address."""
    if isinstance(source.location, Path):
        yield source.location
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, source.name)
        download(source.location, path)
        yield path
