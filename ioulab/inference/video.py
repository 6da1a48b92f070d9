"""Reading and writing video, with PyAV."""

from __future__ import annotations

from collections.abc import Generator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from ioulab.errors import IoULabError
from ioulab.images import Pixels, resize, size_of
from ioulab.inference.sources import Source
from ioulab.utils.boxes import Size

TIMEOUT_SECONDS = 10
USUAL_RATE = Fraction(25)  # for a source that states none
TICK = Fraction(1, 90_000)


class Moment(NamedTuple):
    """A frame's place in its video."""

    number: int  # from 1
    seconds: float
    rate: Fraction  # frames a second


class VideoReader:
    def __init__(self, source: Source) -> None:
        self.shown, self.reformatter = source.shown, VideoReformatter()
        place = str(source.place.absolute()) if isinstance(source.place, Path) else source.place
        # TCP first: over UDP a busy network smears frames. A short probe, as each frame probed is a frame late.
        options = {} if isinstance(source.place, Path) else {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000"}
        try:
            self.container = av.open(
                place, container_options=options, timeout=TIMEOUT_SECONDS, metadata_errors="ignore"
            )
        except av.FFmpegError as error:
            raise self._unreadable(error.strerror) from None  # the error's own text quotes the address
        if not self.container.streams.video:
            self.container.close()
            raise self._unreadable("it has no video")
        self.stream = self.container.streams.video[0]
        self.is_live = not isinstance(source.place, Path) and not self.container.duration
        self.rate = self.stream.guessed_rate or self.stream.average_rate or USUAL_RATE

    def _unreadable(self, reason: str | None) -> IoULabError:
        return IoULabError(f"cannot read {self.shown}: {(reason or 'it is damaged').lower()}.")

    def frames(self) -> Generator[tuple[Moment, av.VideoFrame], None, None]:
        """Closes the video at its end."""
        number, start = 0, None
        try:
            with self.container:
                for number, frame in enumerate(self.container.decode(self.stream), 1):
                    seconds = float((number - 1) / self.rate) if frame.pts is None else frame.time
                    start = seconds if start is None else start
                    yield Moment(number, seconds - start, self.rate), frame
        except av.FFmpegError as error:
            raise self._unreadable(f"{error.strerror}, after {number} frames") from None
        if not number:
            raise self._unreadable("it has no frames")

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        """Upright and with square pixels, as a player shows it."""
        width = round(frame.width * (self.stream.sample_aspect_ratio or 1))
        pixels = self.reformatter.reformat(frame, width, format="rgb24").to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)


class VideoWriter:
    """H.264 in MP4, with each frame at its own time, so that uneven sources keep their length."""

    def __init__(self, path: Path, size: Size, rate: Fraction) -> None:
        self.size, self.rate, self.last_tick = size, rate, -1
        self.container = av.open(str(path.absolute()), "w")
        self.stream = self.container.add_stream("libx264", rate, {"preset": "ultrafast", "crf": "23"})
        self.stream.width, self.stream.height = size
        self.stream.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        self.stream.time_base = self.stream.codec_context.time_base = TICK
        self.stream.codec_context.colorspace = Colorspace.ITU709
        self.reformatter = VideoReformatter()

    def write(self, pixels: Pixels, seconds: float) -> None:
        rgb = av.VideoFrame.from_ndarray(pixels if size_of(pixels) == self.size else resize(pixels, self.size), "rgb24")
        frame = self.reformatter.reformat(
            rgb, format=self.stream.pix_fmt, dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
        )
        self.last_tick = max(round(seconds / TICK), self.last_tick + 1)
        frame.pts, frame.time_base = self.last_tick, TICK
        self._mux(frame)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = round(1 / self.rate / TICK)  # counts for the last frame only
            self.container.mux(packet)

    def close(self) -> None:
        with self.container:
            self._mux(None)
