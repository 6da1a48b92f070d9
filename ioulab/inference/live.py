"""Live sources. Each is read on its own thread, which keeps only the newest frame and reconnects after a drop."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from functools import partial
from typing import cast

import cv2
from cv2.typing import MatLike

from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.sources import MediaSource
from ioulab.inference.video import USUAL_RATE, FrameInfo, VideoReader

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0
# For each frame, the frame rate and a function that gives its pixels, so that a dropped frame is never converted.
Connection = Generator[tuple[Fraction, Callable[[], Pixels]], None, None]


def stream_frames(reader: VideoReader) -> Connection:
    """Yield the frames of an open stream."""
    with closing(reader.frames()) as frames:
        for frame_info, frame in frames:
            yield frame_info.fps, partial(reader.pixels, frame)


def connect(source: MediaSource) -> Connection:
    """Open a camera or a stream, or raise if that fails."""
    if source.kind != "camera":
        return stream_frames(VideoReader(source))
    capture = cv2.VideoCapture(int(str(source.location)))
    if not capture.isOpened():
        raise IoULabError(f"cannot open {source.shown}. Check that it is connected, and that nothing else is using it.")
    return _camera_frames(capture)


def _camera_frames(capture: cv2.VideoCapture) -> Connection:
    fps = Fraction(max(capture.get(cv2.CAP_PROP_FPS), 0)).limit_denominator(1001) or USUAL_RATE
    try:
        while True:
            has_frame, bgr = capture.read()
            if not has_frame:
                return
            yield fps, partial(_to_rgb, bgr)
    finally:
        capture.release()


def _to_rgb(bgr: MatLike) -> Pixels:
    return cast(Pixels, cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))


def newest_frames(
    connections: Sequence[tuple[MediaSource, Connection]], stride: int
) -> Iterator[tuple[MediaSource, FrameInfo, Pixels]]:
    """Yield the newest frame of each source in turn, without end."""
    newest: dict[MediaSource, tuple[FrameInfo, Callable[[], Pixels]]] = {}
    arrival = threading.Condition()
    stop = threading.Event()

    def follow(source: MediaSource, connection: Connection) -> None:
        start = time.monotonic()
        for number, (fps, convert) in enumerate(_reconnecting(source, connection, stop), 1):
            frame_info = FrameInfo(number, time.monotonic() - start, fps)
            if frame_info.is_on_stride(stride):
                with arrival:
                    newest[source] = frame_info, convert
                    arrival.notify()

    for source, connection in connections:
        threading.Thread(target=follow, args=(source, connection), daemon=True).start()
    try:
        while True:
            with arrival:
                while not newest:
                    arrival.wait(0.2)  # an endless wait would not notice Ctrl-C on Windows
                source = next(iter(newest))  # the one that has waited longest
                frame_info, convert = newest.pop(source)
            yield source, frame_info, convert()
    finally:
        stop.set()


def _reconnecting(source: MediaSource, connection: Connection | None, stop: threading.Event) -> Connection:
    """Yield the source's frames until `stop` is set, and connect again whenever the connection is lost."""
    while connection:
        with closing(connection), suppress(IoULabError):
            for frame in connection:
                if stop.is_set():
                    return
                yield frame
        if not stop.is_set():
            log.warning("Lost %s. Reconnecting until it is back, or until Ctrl-C.", source.shown)
        connection = None
        while connection is None and not stop.wait(RETRY_SECONDS):
            with suppress(IoULabError):
                connection = connect(source)
                log.info("Reconnected to %s.", source.shown)
