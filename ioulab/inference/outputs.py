"""The files that detections are saved as."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.config.options.detection import DetectOptions
from ioulab.datasets.yolo import yolo_text
from ioulab.imaging.images import Pixels, size_of, write_image
from ioulab.system.files import safe_name, unique_names
from ioulab.system.run_folders import Ledger, naming
from ioulab.system.tables import csv_text, spreadsheet_text
from ioulab.utils.boxes import Detections, Size, whole_pixels

if TYPE_CHECKING:
    from ioulab.inference.frames import FrameResult
    from ioulab.inference.heat_maps import HeatMapper
    from ioulab.inference.result import Result
    from ioulab.inference.sources import MediaSource
    from ioulab.inference.video import VideoWriter

TABLE = "predictions.csv"
CSV_HEADER = ("Image Name", "Prediction", "Confidence", "x1", "y1", "x2", "y2", "Frame", "Source")


class ResultWriter:
    """Writes the files of one detection run. They are complete once its `with` block has ended."""

    def __init__(
        self,
        ledger: Ledger,
        sources: Sequence[MediaSource],
        names: tuple[str, ...],
        options: DetectOptions,
        heat_mapper: HeatMapper | None = None,
    ) -> None:
        """Raise if the results of these sources would replace a file of the user's."""
        self.ledger = ledger
        self.options = options
        self.heat_mapper = heat_mapper
        self.saves_labels = options.save_txt or options.save_conf
        self.crop_folders = [f"crops/{name}" for name in unique_names([safe_name(name) for name in names])]
        self.videos: dict[MediaSource, VideoWriter] = {}
        self.open_videos = ExitStack()
        self.open_files = ExitStack()
        ledger.check(self._names_to_write(sources))

    def __enter__(self) -> ResultWriter:
        if self.options.save_csv:
            path = self.open_files.enter_context(self.ledger.writing(TABLE))
            path.write_text(csv_text([CSV_HEADER]), encoding="utf-8")
        self.open_files.enter_context(self.open_videos)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):  # on a full disk closing fails too, and would hide the first error
            with suppress(OSError):
                self.open_files.close()
        else:
            self.open_files.close()

    def _names_to_write(self, sources: Sequence[MediaSource]) -> Iterator[str]:
        """Yield the file names that this run may write. Of those with a number in them, yield the existing ones."""
        stills = {source.stem for source in sources if source.may_be_still}
        videos = {source.stem for source in sources if source.kind != "image"}

        def is_result_stem(stem: str) -> bool:
            return stem in stills or _before_number(stem) in videos

        if self.options.save_csv:
            yield TABLE
        if not self.options.nosave:
            yield from (_drawing_name(source) for source in sources if source.may_be_still)
            yield from (f"{stem}.mp4" for stem in videos)
        if self.saves_labels:
            labels = self.ledger.matching("labels/*.txt")
            yield from (name for name in labels if is_result_stem(Path(name).stem))
        if self.heat_mapper:
            heat_maps = self.ledger.matching("heat_maps/*.jpg")
            yield from (name for name in heat_maps if is_result_stem(Path(name).stem))
        if self.options.save_crop:
            folders = set(self.crop_folders)
            for name in self.ledger.matching("crops/*/*.jpg"):
                folder, _, _ = name.rpartition("/")
                if folder in folders and is_result_stem(_before_number(Path(name).stem)):
                    yield name

    def write_own_files(self, frame_result: FrameResult) -> Pixels | None:
        """Write one frame's labels, crops, heat map and drawing, on any thread. Return the drawing, if it is wanted."""
        options = self.options
        result = frame_result.result
        source = frame_result.source
        stem = f"{source.stem}_{result.frame}" if result.frame else source.stem
        if frame_result.is_detected and self.saves_labels:
            write_labels(self.ledger, f"labels/{stem}.txt", result, size_of(result.image), options.save_conf)
        if frame_result.is_detected and options.save_crop:
            self._write_crops(stem, result)
        if frame_result.is_detected and self.heat_mapper:
            heat_map = self._drawing(self.heat_mapper.overlaid(result))
            with self.ledger.writing(f"heat_maps/{stem}.jpg") as path:
                write_image(path, heat_map)
        if options.nosave and not options.view_img:
            return None
        drawing = self._drawing(result)
        if not options.nosave and not frame_result.frame_info:
            with self.ledger.writing(_drawing_name(source)) as path:
                write_image(path, drawing)
        return drawing

    def _drawing(self, result: Result) -> Pixels:
        options = self.options
        return result.plot(
            line_thickness=options.line_thickness, hide_labels=options.hide_labels, hide_conf=options.hide_conf
        )

    def _write_crops(self, stem: str, result: Result) -> None:
        corners = whole_pixels(result.boxes)
        for number, (box, class_id) in enumerate(zip(corners, result.classes, strict=True), 1):
            left, top, right, bottom = box
            with self.ledger.writing(f"{self.crop_folders[class_id]}/{stem}_{number}.jpg") as path:
                write_image(path, result.image[top:bottom, left:right])

    def append(self, frame_result: FrameResult, drawing: Pixels | None) -> None:
        """Add a frame to the table and to its video. Frames must come in order."""
        source = frame_result.source
        frame_info = frame_result.frame_info
        if frame_result.is_detected and self.options.save_csv:
            table = self.ledger.folder / TABLE
            with naming(table), table.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(_csv_rows(source, frame_result.result))
        if frame_info and drawing is not None and not self.options.nosave:
            if source not in self.videos:
                self._start_video(source, size_of(drawing), frame_info.fps, frame_result.is_live)
            self.videos[source].write(drawing, frame_info.seconds)

    def _start_video(self, source: MediaSource, size: Size, fps: Fraction, is_live: bool) -> None:
        from ioulab.inference.video import VideoWriter  # PyAV is slow to import

        if not is_live:  # the videos before this one have ended
            self.open_videos.close()
            self.videos.clear()
        path = self.open_videos.enter_context(self.ledger.writing(f"{source.stem}.mp4"))
        self.videos[source] = VideoWriter(path, size, fps)
        self.open_videos.callback(self.videos[source].close)


def write_labels(ledger: Ledger, name: str, found: Detections, size: Size, with_scores: bool) -> None:
    """Write a label file in YOLO's format. As in YOLOv5, an image with no boxes has no file."""
    if len(found):
        with ledger.writing(name) as path:
            path.write_text(yolo_text(found.boxes, found.classes, size, found.scores if with_scores else None))
    else:
        (ledger.folder / name).parent.mkdir(exist_ok=True)
        ledger.remove(name)


def _drawing_name(source: MediaSource) -> str:
    return source.stem + (source.suffix or ".jpg")


def _before_number(stem: str) -> str:
    """Return 'clip' for 'clip_12', and '' for a stem that does not end in a number."""
    start, _, number = stem.rpartition("_")
    return start if number.isdecimal() else ""


def _csv_rows(source: MediaSource, result: Result) -> str:
    file_name = spreadsheet_text(source.name)
    origin = spreadsheet_text(source.shown)
    rows = []
    for box, score, class_name in zip(result.boxes, result.scores, result.names, strict=True):
        corners = [f"{edge:.2f}" for edge in box]
        rows.append((file_name, spreadsheet_text(class_name), f"{score:.4f}", *corners, result.frame, origin))
    return csv_text(rows)
