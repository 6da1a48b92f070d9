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
from ioulab.inference.sources import MediaSource
from ioulab.utils.boxes import Size

TIMEOUT_SECONDS = 10
USUAL_RATE = Fraction(25)  # for a source that states none
CUT_SHORT = 0.8  # of the stated length; trimmed files state a little more than they show
TICK = Fraction(1, 90_000)
# A tag that is not UTF-8 raises before PyAV 19 unless this is given, and from 19 on there is no such keyword.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
TEXT_ART = ("tty", "bin", "xbin", "adf", "idf")  # formats in which FFmpeg draws any file's bytes as letters
PROBED_BYTES = 1 << 16
# With a fragment each second, the file plays however the run ends. Closing the file turns it into an ordinary MP4.
MP4_OPTIONS = {"movflags": "hybrid_fragmented", "frag_duration": "1000000", "flush_packets": "1"}


class FrameInfo(NamedTuple):
    """A frame's number and time within its video."""

    number: int  # from 1
    seconds: float
    fps: Fraction  # frames a second

    def is_on_stride(self, stride: int) -> bool:
        """Tell whether --vid-stride picks this frame for detection."""
        return (self.number - 1) % stride == 0


def holds_video(path: Path) -> bool:
    """Tell whether FFmpeg decodes the file as a video, and not as one image, as text or as a song's cover."""
    try:
        with _open(str(path.absolute()), {"formatprobesize": str(PROBED_BYTES)}) as container:
            format_name = container.format.name
            streams = container.streams.video
            if format_name in TEXT_ART or not streams or streams[0].disposition & Disposition.attached_pic:
                return False
            if format_name in ("image2", "ico", "mjpeg") or format_name.endswith("_pipe"):
                # Motion JPEG is one image after another, all of one size.
                sizes = [(frame.width, frame.height) for frame in islice(container.decode(streams[0]), 2)]
                return len(sizes) == 2 and sizes[0] == sizes[1]
            decoder = streams[0].codec_context
            return decoder is not None and decoder.width > 0 and streams[0].frames != 1
    except av.FFmpegError:
        return False


def _open(location: str, options: dict[str, str]) -> InputContainer:
    container: InputContainer = av.open(location, "r", container_options=options, timeout=TIMEOUT_SECONDS, **ANY_TAGS)
    return container


class VideoReader:
    """An open video file or stream."""

    def __init__(self, source: MediaSource) -> None:
        self.shown = source.shown
        self.reformatter = VideoReformatter()
        self.damaged = False
        is_remote = not isinstance(source.location, Path)
        location = str(source.location.absolute()) if isinstance(source.location, Path) else source.location
        options = {}
        if is_remote:
            options["analyzeduration"] = "500000"  # short, as each frame probed is a frame late
        if location.lower().startswith("rtsp"):
            options["rtsp_flags"] = "prefer_tcp"  # over UDP a busy network smears frames
        try:
            self.container = _open(location, options)
        except av.FFmpegError as error:
            raise self._unreadable(error.strerror) from None  # the error's own text quotes the address
        if not self.container.streams.video:
            self.container.close()
            raise self._unreadable("it has no video")
        self.stream = self.container.streams.video[0]
        format_name = self.container.format.name
        has_size = (self.container.size or 0) > 0
        self.is_remote_file = is_remote and has_size and format_name not in ("hls", "dash", "mpjpeg")
        self.is_still = format_name in ("image2", "jpeg_pipe", "png_pipe", "webp_pipe")
        self.is_live = is_remote and not self.is_remote_file and not self.container.duration
        # Read now, as a live frame may be converted after its stream has closed.
        self.pixel_aspect = self.stream.sample_aspect_ratio or 1
        rate = self.stream.guessed_rate or self.stream.average_rate or USUAL_RATE
        self.fps = Fraction(rate.numerator, rate.denominator)  # PyAV 19 has a type of its own

    def _unreadable(self, reason: str | None) -> IoULabError:
        return IoULabError(f"cannot read {self.shown}: {(reason or 'it is damaged').lower()}.")

    def frames(self) -> Generator[tuple[FrameInfo, av.VideoFrame], None, None]:
        """Yield every frame, and then close the video. If any frames were lost, raise at the end."""
        stated_seconds = self._stated_seconds()
        number = 0
        start = None
        end = 0.0
        with self.container:
            for number, frame in enumerate(self._decoded(), 1):
                seconds = float((number - 1) / self.fps) if frame.time is None else frame.time
                if start is None:
                    start = seconds
                duration = max(float(frame.duration * (frame.time_base or 0)), float(1 / self.fps))
                end = seconds - start + duration
                yield FrameInfo(number, seconds - start, self.fps), frame
        if not number:
            raise self._unreadable("it has no frames")
        if self.damaged or end < CUT_SHORT * stated_seconds:
            problem = "damaged" if self.damaged else "cut short"
            raise self._unreadable(f"it is {problem}, and gave only {number} frames")

    def close(self) -> None:
        """Close a video whose frames will not be read."""
        self.container.close()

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
        """Convert a frame to RGB, upright and with square pixels, as a player shows it."""
        width = round(frame.width * self.pixel_aspect)
        pixels = self.reformatter.reformat(frame, width, format="rgb24").to_ndarray()
        return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)


class VideoWriter:
    """Writes H.264 in MP4. Each frame keeps its own time, so a source of uneven frame rate keeps its length."""

    def __init__(self, path: Path, size: Size, fps: Fraction) -> None:
        self.size = size
        self.fps = fps
        self.last_tick = -1
        self.container = av.open(str(path.absolute()), "w", container_options=MP4_OPTIONS)
        self.stream = self.container.add_stream("libx264", fps, {"preset": "ultrafast", "crf": "23"})
        self.encoder = self.stream.codec_context
        self.encoder.thread_type = "FRAME"  # by default the threads share each frame, which costs more
        self.encoder.width, self.encoder.height = size
        self.encoder.pix_fmt = "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        self.stream.time_base = self.encoder.time_base = TICK
        self.encoder.colorspace = Colorspace.ITU601  # what both conversions below use

    def write(self, pixels: Pixels, seconds: float) -> None:
        """Add a frame at that time."""
        pixels = resize(pixels, self.size)  # a stream may come back at another size
        if self.encoder.pix_fmt == "yuv420p":  # OpenCV converts several times faster than FFmpeg
            frame = av.VideoFrame.from_ndarray(cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGB2YUV_I420)), "yuv420p")
        else:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        self.last_tick = max(round(seconds / TICK), self.last_tick + 1)
        frame.pts = self.last_tick
        frame.time_base = TICK
        self._mux(frame)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = round(1 / self.fps / TICK)  # counts for the last frame only
            self.container.mux(packet)

    def close(self) -> None:
        """Write the frames that the encoder still holds, and finish the file."""
        with self.container:
            self._mux(None)
