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

from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.sources import Source
from ioulab.inference.video import USUAL_RATE, FrameInfo, VideoReader

log = logging.getLogger(__name__)
RETRY_SECONDS = 1.0
Connection = Generator[tuple[Fraction, Callable[[], Pixels]], None, None]  # a frame is converted only if it is used


def stream_frames(reader: VideoReader) -> Connection:
    with closing(reader.frames()) as frames:
        for frame_info, frame in frames:
            yield frame_info.rate, partial(reader.pixels, frame)


def connect(source: Source) -> Connection:
    """Raises if the source cannot be opened."""
    if source.kind != "camera":
        return stream_frames(VideoReader(source))
    capture = cv2.VideoCapture(int(str(source.place)))
    if not capture.isOpened():
        raise IoULabError(f"cannot open {source.shown}. Check that it is connected, and that nothing else is using it.")
    return _camera_frames(capture)


def _camera_frames(capture: cv2.VideoCapture) -> Connection:
    rate = Fraction(max(capture.get(cv2.CAP_PROP_FPS), 0)).limit_denominator(1001) or USUAL_RATE
    try:
        while (grabbed := capture.read())[0]:
            yield rate, partial(cast(Callable[..., Pixels], cv2.cvtColor), grabbed[1], cv2.COLOR_BGR2RGB)
    finally:
        capture.release()


def newest_frames(
    connections: Sequence[tuple[Source, Connection]], stride: int
) -> Iterator[tuple[Source, FrameInfo, Pixels]]:
    """Without end, from each source in turn that has a new frame."""
    newest: dict[Source, tuple[FrameInfo, Callable[[], Pixels]]] = {}
    arrival, stop = threading.Condition(), threading.Event()

    def follow(source: Source, connection: Connection) -> None:
        start = time.monotonic()
        for number, (rate, convert) in enumerate(_reconnecting(source, connection, stop), 1):
            if (number - 1) % stride == 0:
                with arrival:
                    newest[source] = FrameInfo(number, time.monotonic() - start, rate), convert
                    arrival.notify()

    for pair in connections:
        threading.Thread(target=follow, args=pair, daemon=True).start()
    try:
        while True:
            with arrival:
                while not newest:
                    arrival.wait(0.2)  # an endless wait would not feel Ctrl-C on Windows
                frame_info, convert = newest.pop(source := next(iter(newest)))
            yield source, frame_info, convert()
    finally:
        stop.set()


def _reconnecting(source: Source, connection: Connection | None, stop: threading.Event) -> Connection:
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
