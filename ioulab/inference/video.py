"""Reading and writing video, with PyAV."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import Colorspace, VideoReformatter

from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels, resize
from ioulab.inference.sources import Source
from ioulab.utils.boxes import Size

TIMEOUT_SECONDS = 10
USUAL_RATE = Fraction(25)  # for a source that states none
CUT_SHORT = 0.8  # of the stated length; trimmed files state a little more than they show
TICK = Fraction(1, 90_000)
# A tag that is not UTF-8 raises before PyAV 19 unless this is given, and from 19 on there is no such keyword.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
TEXT_ART = ("tty", "bin", "xbin", "adf", "idf")  # formats in which FFmpeg draws any file's bytes as letters
PROBED_BYTES = 1 << 16
# A fragment a second plays whatever stops the run. Closing the file turns it into an ordinary MP4.
MP4_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class FrameInfo(NamedTuple):
    """A frame's place in its video."""

    number: int  # from 1
    seconds: float
    rate: Fraction  # frames a second


def holds_video(path: Path) -> bool:
    """Tells whether FFmpeg decodes the file as a video, and not as one picture, as text or as a song's cover."""
    try:
        with _open(str(path.absolute()), {"formatprobesize": str(PROBED_BYTES)}) as container:
            form, streams = container.format.name, container.streams.video
            if form in TEXT_ART or not streams or streams[0].disposition & Disposition.attached_pic:
                return False
            if form in ("image2", "ico", "mjpeg") or form.endswith("_pipe"):  # Motion JPEG is one picture after another
                sizes = [(frame.width, frame.height) for frame in islice(container.decode(streams[0]), 2)]
                return len(sizes) == 2 and sizes[0] == sizes[1]
            decoder = streams[0].codec_context
            return decoder is not None and decoder.width > 0 and streams[0].frames != 1
    except av.FFmpegError:
        return False


def _open(place: str, options: dict[str, str]) -> InputContainer:
    container: InputContainer = av.open(place, "r", container_options=options, timeout=TIMEOUT_SECONDS, **ANY_TAGS)
    return container


class VideoReader:
    def __init__(self, source: Source) -> None:
        self.shown, self.reformatter, self.damaged = source.shown, VideoReformatter(), False
        place = str(source.place.absolute()) if isinstance(source.place, Path) else source.place
        options = {}
        if not isinstance(source.place, Path):
            options["analyzeduration"] = "500000"  # short, as each frame probed is a frame late
        if place.lower().startswith("rtsp"):
            options["rtsp_flags"] = "prefer_tcp"  # over UDP a busy network smears frames
        try:
            self.container = _open(place, options)
        except av.FFmpegError as error:
            raise self._unreadable(error.strerror) from None  # the error's own text quotes the address
        if not self.container.streams.video:
            self.container.close()
            raise self._unreadable("it has no video")
        self.stream = self.container.streams.video[0]
        is_remote, form = not isinstance(source.place, Path), self.container.format.name
        self.is_remote_file = is_remote and (self.container.size or 0) > 0 and form not in ("hls", "dash", "mpjpeg")
        self.is_still = form in ("image2", "jpeg_pipe", "png_pipe", "webp_pipe")
        self.is_live = is_remote and not self.is_remote_file and not self.container.duration
        self.pixel_shape = self.stream.sample_aspect_ratio or 1  # a live frame may be converted after its stream closes
        self.rate = self.stream.guessed_rate or self.stream.average_rate or USUAL_RATE

    def _unreadable(self, reason: str | None) -> IoULabError:
        return IoULabError(f"cannot read {self.shown}: {(reason or 'it is damaged').lower()}.")

    def frames(self) -> Generator[tuple[FrameInfo, av.VideoFrame], None, None]:
        """Closes the video at its end, and then raises if any of it was lost."""
        number, start, end, stated = 0, None, 0.0, self._stated_seconds()
        with self.container:
            for number, frame in enumerate(self._decoded(), 1):
                seconds = float((number - 1) / self.rate) if frame.pts is None else frame.time
                start = seconds if start is None else start
                end = seconds - start + max(float(frame.duration * (frame.time_base or 0)), float(1 / self.rate))
                yield FrameInfo(number, seconds - start, self.rate), frame
        if not number:
            raise self._unreadable("it has no frames")
        if self.damaged or end < CUT_SHORT * stated:
            raise self._unreadable(f"it is {'damaged' if self.damaged else 'cut short'}, and gave only {number} frames")

    def _stated_seconds(self) -> float:
        if self.stream.frames and self.stream.average_rate:
            return float(self.stream.frames / self.stream.average_rate)
        return (self.container.duration or 0) / av.time_base if len(self.container.streams) == 1 else 0

    def _decoded(self) -> Iterator[av.VideoFrame]:
        try:
            for packet in self.container.demux(self.stream):
                try:
                    yield from self.stream.decode(packet)
                except av.InvalidDataError:
                    self.damaged = True
        except av.FFmpegError:
            self.damaged = True

    def pixels(self, frame: av.VideoFrame) -> Pixels:
        """Upright and with square pixels, as a player shows it."""
        width = round(frame.width * self.pixel_shape)
        pixels = self.reformatter.reformat(frame, width, format="rgb24").to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)


class VideoWriter:
    """H.264 in MP4, with each frame at its own time, so that uneven sources keep their length."""

    def __init__(self, path: Path, size: Size, rate: Fraction) -> None:
        self.size, self.rate, self.last_tick = size, rate, -1
        self.container = av.open(str(path.absolute()), "w", container_options=MP4_OPTIONS)
        self.stream = self.container.add_stream("libx264", rate, {"preset": "ultrafast", "crf": "23"})
        self.encoder = self.stream.codec_context
        self.encoder.thread_type = "FRAME"  # by default the threads share each frame, which costs more
        self.encoder.width, self.encoder.height = size
        self.encoder.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        self.stream.time_base = self.encoder.time_base = TICK
        self.encoder.colorspace = Colorspace.ITU601  # what both conversions below use

    def write(self, pixels: Pixels, seconds: float) -> None:
        pixels = resize(pixels, self.size)  # a stream may come back at another size
        if self.encoder.pix_fmt == "yuv420p":  # OpenCV converts several times faster than FFmpeg
            frame = av.VideoFrame.from_ndarray(cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)), "yuv420p")
        else:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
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
