import contextlib
import http.server
import io
import itertools
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
import zipfile
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import psutil
import pytest
from conftest import ROOT, serve, snapshot, wait_for
from PIL import Image
from test_dataset_limits import files_limited_to
from test_detection import RUN, table

import ioulab
from ioulab.errors import without_secrets
from ioulab.imaging.images import read_image, resize, write_image
from ioulab.inference import live, video
from ioulab.inference.sources import MediaSource, find_sources

pytestmark = pytest.mark.filterwarnings(
    "error:::ioulab.inference.video"
)  # a warning from PyAV would reach the user's screen


def write_video(path, frames, rate=Fraction(30000, 1001), times=None):
    """Lossless."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png" if str(path).endswith(".mov") else "ffv1", rate)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "rgb24" if str(path).endswith(".mov") else "bgr0"
        for pixels, tick in zip(frames, times or itertools.count(), strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def set_rotation(path, turns):
    """Writes the display matrix of a MOV's track header, as a phone does."""
    content = bytearray(path.read_bytes())
    cosine, sine = (round(part(turns * np.pi / 2)) << 16 for part in (np.cos, np.sin))
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, cosine, -sine, 0, sine, cosine)
    path.write_bytes(content)


def as_opencv_sees(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    while (grabbed := capture.read())[0]:
        frames.append(grabbed[1][..., ::-1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


@pytest.fixture(scope="module")
def frames(tiny_data):
    return [read_image(path) for path in sorted(tiny_data.parent.glob("images/train/*"))[:7]]


@pytest.fixture
def detect(cli, demo_weights):
    return lambda *flags: cli("detect", "--weights", demo_weights, *flags)


def test_a_lossless_video_gives_the_boxes_of_its_frames(cli, shared):
    Path("media").mkdir()
    frames = [resize(read_image(path), (640, 426)) for path in sorted(shared.glob("datasets/coco-val/val2017/*"))[:12]]
    write_video("media/clip.mkv", frames)
    for number, pixels in enumerate(frames, 1):
        write_image(Path(f"media/still_{number}.png"), pixels)
    cli("detect", "--weights", shared / "weights/yolov5n.pt", "--source", "media", "--save-conf", "--nosave")
    labels = snapshot(RUN / "labels")
    assert len(labels) > 16
    assert all(labels[name.replace("still", "clip")] == labels[name.replace("clip", "still")] for name in labels)


@pytest.mark.parametrize(("stride", "size"), [(1, (320, 240)), (3, (321, 239))])
def test_the_output_keeps_length_rate_and_colour(detect, frames, stride, size):
    frames = [resize(frame, size) for frame in frames]
    write_video("clip.avi", frames)
    assert detect("--source", "clip.avi", "--vid-stride", stride, "--save-csv", "--save-txt", "--hide-labels").code == 0
    written, rate = as_opencv_sees(RUN / "clip.mp4")
    assert (len(written), rate) == (7, pytest.approx(30000 / 1001, abs=0.01))
    assert np.median(np.abs(np.subtract(written, frames, dtype=float))) < 5
    assert sorted({int(row["Frame"]) for row in table()}) == list(range(1, 8, stride))
    assert set(snapshot(RUN / "labels")) == {f"clip_{number}.txt" for number in range(1, 8, stride)}


def test_an_uneven_video_keeps_its_times(detect, frames):
    write_video("clip.mkv", frames[:4], rate=10, times=[0, 1, 7, 20])
    detect("--source", "clip.mkv")
    with av.open(str(RUN / "clip.mp4")) as container:
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx([0, 0.1, 0.7, 2])


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_a_phones_rotated_video_is_read_and_written_upright(detect, demo_weights, frames, turns):
    write_video("phone.mov", [np.rot90(frames[0], -turns)])
    set_rotation(Path("phone.mov"), turns)
    assert np.array_equal(as_opencv_sees("phone.mov")[0][0], frames[0])
    assert np.array_equal(next(ioulab.load(demo_weights).stream("phone.mov")).image, frames[0])
    detect("--source", "phone.mov")
    assert as_opencv_sees(RUN / "phone.mp4")[0][0].shape == frames[0].shape


def test_a_mixed_folder_overwrites_nothing_and_goes_past_a_broken_video(detect, frames):
    Path("media").mkdir()
    Path("media/broken.mp4").write_text("not a video")
    write_video("media/clip.avi", frames[:2])
    write_video("media/clip.mkv", frames[:2])
    write_image(Path("media/clip_1.jpg"), frames[0])
    outcome = detect("--source", "media", "--save-txt")
    assert (outcome.code, "broken.mp4" in outcome.err) == (1, True)
    assert (len(list(RUN.glob("*.mp4"))), len(snapshot(RUN / "labels"))) == (2, 5)


def test_files_at_an_address_are_read_whole(detect, frames, val_images):
    write_video("clip.mkv", frames)
    with serve(
        {"clip.mkv": Path("clip.mkv").read_bytes(), "a.jpg": (val_images / "val0000.jpg").read_bytes()}
    ) as address:
        Path("list.txt").write_text(f"{address}/clip.mkv\n{address}/a.jpg\n")
        assert detect("--source", "list.txt").code == 0
    assert len(as_opencv_sees(RUN / "clip.mp4")[0]) == 7
    assert (RUN / "a.jpg").exists()


class Camera(http.server.BaseHTTPRequestHandler):
    """Motion JPEG, each frame as bright as the server's `level` at the time."""

    def do_GET(self):
        self.send_response(200 if self.server.is_up else 503)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with contextlib.suppress(OSError):
            while self.server.is_up:
                Image.new("RGB", self.server.size, (self.server.level,) * 3).save(picture := io.BytesIO(), "JPEG")
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % picture.tell()
                self.wfile.write(header + picture.getvalue() + b"\r\n")
                time.sleep(self.server.pause)

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def camera():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        server.is_up, server.level, server.pause = True, 50, 0.02
        server.size = (96, 64)
        server.address = f"http://admin:hunter2@127.0.0.1:{server.server_port}/video?key=hunter2"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.is_up = False
        server.shutdown()


def test_a_stream_gives_its_newest_frame_and_outlives_a_cut(camera, demo_weights, caplog, monkeypatch):
    monkeypatch.setattr(live, "RETRY_SECONDS", 0.05)
    with contextlib.closing(ioulab.load(demo_weights).stream(camera.address)) as results:
        first = next(results)
        camera.level = 120
        time.sleep(1)
        second = next(results)
        assert (first.image.mean(), second.image.mean()) == pytest.approx((50, 120), abs=3)
        assert second.frame > first.frame + 5
        time.sleep(0.1)  # so that a frame is waiting when the stream closes
        camera.is_up = False
        wait_for(lambda: "Reconnecting" in caplog.text, seconds=20)
        assert next(results).image.mean() == pytest.approx(120, abs=3)
        camera.is_up, camera.level = True, 200
        assert max(result.image.mean() for result in itertools.islice(results, 3)) == pytest.approx(200, abs=3)
    assert "hunter2" not in caplog.text + first.source


def test_memory_stays_flat_over_many_frames(camera, demo_weights):
    camera.pause = 0.001
    camera.size = (320, 240)
    used = []
    with contextlib.closing(ioulab.load(demo_weights, imgsz=32).stream(camera.address)) as results:
        for mark in (200, 1000):
            next(result for result in results if result.frame >= mark)
            used.append(psutil.Process().memory_info().rss)
    assert used[1] - used[0] < 30e6  # the frames themselves come to 180 MB


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_ctrl_c_leaves_a_playable_file_and_no_password(cli, camera, demo_weights):
    command = [
        sys.executable,
        ROOT / "detect.py",
        "--weights",
        demo_weights,
        "--source",
        camera.address,
        "--conf=0.001",
        "--save-csv",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = "".join(itertools.islice(process.stdout, 12))
        process.send_signal(signal.SIGINT)
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        output += process.stdout.read()
        watchdog.cancel()
    assert process.returncode == 130
    assert len(as_opencv_sees(next(RUN.glob("*.mp4")))[0]) >= 10
    assert "hunter2" not in output + repr(snapshot(RUN))
    camera.is_up = False
    refusal = cli("detect", "--weights", demo_weights, "--source", camera.address)
    assert (refusal.code, "hunter2" in refusal.out + refusal.err) == (1, False)


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://admin:p@ss/w#rd@127.0.0.1:554/live", "rtsp://127.0.0.1:554"),
        ("rtsp://127.0.0.1/user=admin_password=secret_channel=1.sdp", "rtsp://127.0.0.1"),
        ("http://127.0.0.1/videos/clip.mp4?pwd=a.bc", "http://127.0.0.1/clip.mp4"),
        ("http://127.0.0.1/video?pwd=top@secret", "http://..."),
        ("rtsp://admin:1234/56@127.0.0.1", "rtsp://..."),
    ],
)
def test_addresses_are_shown_without_secrets(address, shown):
    assert without_secrets(address) == shown


def test_a_camera_is_read_in_rgb_and_released(demo_weights, frames, monkeypatch):
    released = threading.Event()

    class Capture:
        def __init__(self, index):
            self.isOpened, self.get, self.release = lambda: index == 0, lambda _: 30.0, released.set

        def read(self):
            time.sleep(0.01)
            return True, frames[0][..., ::-1].copy()

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    detector = ioulab.load(demo_weights)
    with contextlib.closing(detector.stream(0)) as results:
        assert np.array_equal(next(results).image, frames[0])
    assert released.wait(5)
    with pytest.raises(ioulab.IoULabError, match="cannot open camera 3"):
        next(detector.stream(3))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_view_img_without_a_display_says_so(refused, demo_weights, val_images, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    refused(["detect", "--weights", demo_weights, "--source", val_images, "--view-img"], "needs a display")


@pytest.mark.parametrize("name", ["clip.mp4", "photo?width=640", "my%20photo.jpg"])
def test_a_finite_source_at_any_address_ends(detect, demo_weights, frames, val_images, name):
    write_video("clip.mkv", frames)
    detect("--source", "clip.mkv")
    content = (RUN / name if name == "clip.mp4" else val_images / "val0000.jpg").read_bytes()
    with serve({name: content}) as address:
        results = list(ioulab.load(demo_weights).stream([f"{address.replace('//', '//me:hunter2@')}/{name}"]))
    assert [result.frame for result in results] == (list(range(1, 8)) if name == "clip.mp4" else [None])


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_a_video_that_is_cut_short_gives_what_it_has_and_says_so(detect, frames, suffix):
    write_video(path := Path(f"clip.{suffix}"), frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    outcome = detect("--source", path)
    assert (outcome.code, "gave only" in outcome.err) == (1, True)
    assert len(as_opencv_sees(RUN / "clip.mp4")[0]) >= 3


def test_a_mistyped_address_is_not_echoed(detect):
    address = "rtsp://admin:hunter2@127.0.0.1:9/a"
    Path("list.txt").write_text(f"door {address}\n{address.replace('//', '/')}")
    for flags in (["--nosave", address], ["--img", 64, address], ["--source", "list.txt"], ["--source", f"x{address}"]):
        outcome = detect(*flags)
        assert (outcome.code, "hunter2" in outcome.out + outcome.err) == (1, False)


def encode(path, form, codec, pixel_format="yuv420p", rate=25, count=10, title=None):
    with av.open(str(path), "w", form) as container:
        if title:
            container.metadata["title"] = title
        stream = container.add_stream(codec, rate, {"x265-params": "log-level=none"} if codec == "libx265" else {})
        stream.codec_context.width, stream.codec_context.height = 96, 64
        stream.codec_context.pix_fmt = pixel_format
        for number in range(count):
            pixels = np.full((64, 96, 3), 40 + 3 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def moments_of(path):
    return [frame_info for frame_info, _ in video.VideoReader(MediaSource.of_file(Path(path))).frames()]


def test_a_tag_that_is_not_utf8_is_no_obstacle(tmp_path):
    encode(path := tmp_path / "clip.mkv", "matroska", "libx264", title="cafe!")
    path.write_bytes(path.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    assert len(moments_of(path)) == 10


@pytest.mark.parametrize(
    ("suffix", "form", "codec", "pixel_format"),
    [
        (".h264", "h264", "libx264", "yuv420p"),
        (".dav", "h264", "libx264", "yuv420p"),
        (".H265", "hevc", "libx265", "yuv420p"),
        (".mjpeg", "mjpeg", "mjpeg", "yuvj420p"),
        (".vob", "vob", "mpeg2video", "yuv420p"),
        (".m2v", "mpeg2video", "mpeg2video", "yuv420p"),
        (".y4m", "yuv4mpegpipe", "rawvideo", "yuv420p"),
        (".ivf", "ivf", "libvpx", "yuv420p"),
        (".lrv", "mp4", "libx264", "yuv420p"),
        (".tod", "mpegts", "mpeg2video", "yuv420p"),
    ],
)
def test_any_video_is_found_whatever_its_suffix(tmp_path, suffix, form, codec, pixel_format):
    paths = [tmp_path / name for name in ("a" + suffix, "b.bin", "c.rec", "d")]
    encode(paths[0], form, codec, pixel_format, rate=30)
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    for written in ([tmp_path], [tmp_path / "*"], paths):
        found = find_sources(list(map(str, written)))
        assert [(source.kind, source.location) for source in found] == [("video", path) for path in paths]
    step = 1 / 25 if codec == "mjpeg" else 1 / 30  # Motion JPEG states no rate
    for path in paths:
        assert [frame_info.seconds for frame_info in moments_of(path)] == pytest.approx(np.arange(10) * step, abs=1e-3)


def test_nothing_else_is_taken_for_video(tmp_path, monkeypatch, val_images):
    shutil.copy(val_images / "val0000.jpg", tmp_path / "a.jpg")
    for name in ("a.txt", "a.json", "a.xml", "notes.nfo", "a.pts", "README"):
        (tmp_path / name).write_text("0 0.5 0.5 0.1 0.1\n" * 500)
    with monkeypatch.context() as patch:
        patch.delattr(video, "holds_video")  # text is ruled out without FFmpeg
        assert len(find_sources([str(tmp_path)])) == 1
    for name in ("lidar.bin", "Thumbs.db", "a.dat", "a.yuv", "a.idf", "a.avc"):
        (tmp_path / name).write_bytes(np.random.default_rng(0).random(4000, np.float32).tobytes())
    for name in ("a.ppm", "a.ico", "a.tga", "a.pdf"):
        Image.open(tmp_path / "a.jpg").save(tmp_path / name)
    shutil.copy(tmp_path / "a.jpg", tmp_path / "photo")
    shutil.make_archive(tmp_path / "photos", "tar", val_images)
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for photo in val_images.iterdir():
            archive.write(photo)
    assert [source.name for source in find_sources([str(tmp_path)])] == ["a.jpg"]
    assert {MediaSource.of_file(path).kind for path in tmp_path.iterdir()} == {"image"}


def test_every_camera_video_is_read(detect, shared):
    assert detect("--source", shared / "cases/other/camera_videos/clips").code == 0
    assert [len(as_opencv_sees(path)[0]) for path in RUN.glob("*.mp4")] == [10] * 5


def write_noise(path, count):
    writer = video.VideoWriter(path, (64, 48), Fraction(10))
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 48, 64, 3), dtype=np.uint8)):
        writer.write(pixels, number / 10)
    return writer


def test_a_video_plays_before_it_is_closed_and_is_an_ordinary_mp4_after(tmp_path):
    writer = write_noise(path := tmp_path / "clip.mp4", 100)
    as_if_killed = shutil.copy(path, tmp_path / "killed.mp4")
    writer.close()
    assert len(as_opencv_sees(as_if_killed)[0]) >= 50
    content, boxes = path.read_bytes(), []
    while content:
        boxes.append(content[4:8])
        size = int.from_bytes(content[:4], "big")
        content = content[int.from_bytes(content[8:16], "big") if size == 1 else size :]
    assert [box for box in boxes if box != b"free"] == [b"ftyp", b"mdat", b"moov"]
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (container.duration / av.time_base, stream.frames, stream.average_rate) == (10, 100, 10)


@pytest.mark.parametrize("share", [0.5, 0.98, 0.9999])
def test_a_full_disk_is_one_error_and_leaves_a_playable_video(detect, frames, share):
    write_video("clip.mkv", frames * 6, rate=5)
    detect("--source", "clip.mkv", "--name", "whole")
    with files_limited_to(int(share * (RUN.parent / "whole/clip.mp4").stat().st_size)):
        outcome = detect("--source", "clip.mkv", "--save-csv")
    assert (outcome.code, outcome.err) == (1, f"error: {RUN.absolute() / 'clip.mp4'}: File too large\n")
    assert "Results saved" not in outcome.out
    assert len(as_opencv_sees(RUN / "clip.mp4")[0]) >= 15
    assert detect("--source", "clip.mkv", "--exist-ok").code == 0
