"""The files that detections are saved as."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.config.options.inference import DetectOptions
from ioulab.datasets.yolo import yolo_text
from ioulab.imaging.images import Pixels, size_of, write_image
from ioulab.system.files import safe_name, unique_names
from ioulab.system.run_folders import Ledger, naming
from ioulab.system.tables import csv_text, spreadsheet_text
from ioulab.utils.boxes import Detections, Size, whole_pixels

if TYPE_CHECKING:
    from ioulab.inference.detector import FrameResult
    from ioulab.inference.result import Result
    from ioulab.inference.sources import Source
    from ioulab.inference.video import VideoWriter

TABLE = "predictions.csv"
CSV_HEADER = ("Image Name", "Prediction", "Confidence", "x1", "y1", "x2", "y2", "Frame", "Source")


class Outputs:
    """The files of one run, which are whole once its `with` block has ended."""

    def __init__(
        self, ledger: Ledger, sources: Sequence[Source], names: tuple[str, ...], options: DetectOptions
    ) -> None:
        """Raises if the results of those sources would replace a file of the user's."""
        self.ledger = ledger
        self.options = options
        self.saves_labels = options.save_txt or options.save_conf
        self.crop_folders = [f"crops/{name}" for name in unique_names([safe_name(name) for name in names])]
        self.videos: dict[Source, VideoWriter] = {}
        self.open_videos = ExitStack()
        self.open_files = ExitStack()
        ledger.check(self._names_at_stake(sources))

    def __enter__(self) -> Outputs:
        if self.options.save_csv:
            path = self.open_files.enter_context(self.ledger.writing(TABLE))
            path.write_text(csv_text([CSV_HEADER]), encoding="utf-8")
        self.open_files.enter_context(self.open_videos)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):  # on a full disk closing fails too, and would hide the first error
            with suppress(OSError):
                self.open_files.close()
        else:
            self.open_files.close()

    def _names_at_stake(self, sources: Sequence[Source]) -> Iterator[str]:
        """Yields the names that this run may write. Those with a frame's or a box's number are found by listing."""
        stills = {source.stem for source in sources if source.may_be_still}
        videos = {source.stem for source in sources if source.kind != "image"}

        def is_picture_stem(stem: str) -> bool:
            return stem in stills or _before_number(stem) in videos

        if self.options.save_csv:
            yield TABLE
        if not self.options.nosave:
            yield from (_picture_name(source) for source in sources if source.may_be_still)
            yield from (f"{stem}.mp4" for stem in videos)
        if self.saves_labels:
            yield from (name for name in self.ledger.matching("labels/*.txt") if is_picture_stem(Path(name).stem))
        if self.options.save_crop:
            folders = set(self.crop_folders)
            for name in self.ledger.matching("crops/*/*.jpg"):
                if name.rpartition("/")[0] in folders and is_picture_stem(_before_number(Path(name).stem)):
                    yield name

    def write_own_files(self, frame_result: FrameResult) -> Pixels | None:
        """Writes the files that are this picture's alone, from any thread. Returns the drawing, if one is wanted."""
        options, result, source = self.options, frame_result.result, frame_result.source
        stem = f"{source.stem}_{result.frame}" if result.frame else source.stem
        if frame_result.is_fresh and self.saves_labels:
            write_labels(self.ledger, f"labels/{stem}.txt", result, size_of(result.image), options.save_conf)
        if frame_result.is_fresh and options.save_crop:
            self._write_crops(stem, result)
        if options.nosave and not options.view_img:
            return None
        drawing = result.plot(
            line_thickness=options.line_thickness, hide_labels=options.hide_labels, hide_conf=options.hide_conf
        )
        if not options.nosave and not frame_result.frame_info:
            with self.ledger.writing(_picture_name(source)) as path:
                write_image(path, drawing)
        return drawing

    def _write_crops(self, stem: str, result: Result) -> None:
        corners = whole_pixels(result.boxes)
        for number, ((left, top, right, bottom), kind) in enumerate(zip(corners, result.classes, strict=True), 1):
            with self.ledger.writing(f"{self.crop_folders[kind]}/{stem}_{number}.jpg") as path:
                write_image(path, result.image[top:bottom, left:right])

    def append(self, frame_result: FrameResult, drawing: Pixels | None) -> None:
        """Adds to the table and the video, which must be done in order."""
        source, frame_info = frame_result.source, frame_result.frame_info
        if frame_result.is_fresh and self.options.save_csv:
            table = self.ledger.folder / TABLE
            with naming(table), table.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(_csv_rows(source, frame_result.result))
        if frame_info and drawing is not None and not self.options.nosave:
            if source not in self.videos:
                from ioulab.inference.video import VideoWriter

                if not frame_result.is_live:  # the videos before this one have ended
                    self.open_videos.close()
                    self.videos.clear()
                path = self.open_videos.enter_context(self.ledger.writing(f"{source.stem}.mp4"))
                self.videos[source] = VideoWriter(path, size_of(drawing), frame_info.rate)
                self.open_videos.callback(self.videos[source].close)
            self.videos[source].write(drawing, frame_info.seconds)


def write_labels(ledger: Ledger, name: str, found: Detections, size: Size, with_scores: bool) -> None:
    """Writes a label file in YOLO's format. As in YOLOv5, an image with no boxes has no file."""
    if len(found):
        with ledger.writing(name) as path:
            path.write_text(yolo_text(found.boxes, found.classes, size, found.scores if with_scores else None))
    else:
        (ledger.folder / name).parent.mkdir(exist_ok=True)
        ledger.remove(name)


def _picture_name(source: Source) -> str:
    return source.stem + (source.suffix or ".jpg")


def _before_number(stem: str) -> str:
    """Returns 'clip' for 'clip_12', and nothing for a stem that does not end in that way."""
    start, _, number = stem.rpartition("_")
    return start if number.isdecimal() else ""


def _csv_rows(source: Source, result: Result) -> str:
    name, origin = spreadsheet_text(source.name), spreadsheet_text(source.shown)
    return csv_text(
        (name, spreadsheet_text(kind), f"{score:.4f}", *(f"{edge:.2f}" for edge in box), result.frame, origin)
        for box, score, kind in zip(result.boxes, result.scores, result.names, strict=True)
    )
