"""The files that detections are saved as."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.datasets.yolo import yolo_text
from ioulab.files import safe_name, unique_names
from ioulab.images import Pixels, size_of, write_image
from ioulab.options.inference import DetectOptions
from ioulab.tables import csv_text, spreadsheet_text
from ioulab.utils.boxes import Detections, Size, whole_pixels

if TYPE_CHECKING:
    from ioulab.inference.detector import Sighting
    from ioulab.inference.result import Result
    from ioulab.inference.sources import Source
    from ioulab.inference.video import VideoWriter

CSV_HEADER = ("Image Name", "Prediction", "Confidence", "x1", "y1", "x2", "y2", "Frame", "Source")


class Outputs:
    def __init__(self, folder: Path, names: tuple[str, ...], options: DetectOptions) -> None:
        self.folder, self.options = folder, options
        self.crop_folders = [folder / "crops" / name for name in unique_names([safe_name(name) for name in names])]
        self.videos: dict[Source, VideoWriter] = {}
        if options.save_csv:
            (folder / "predictions.csv").write_text(csv_text([CSV_HEADER]), encoding="utf-8")

    def write_own_files(self, sighting: Sighting) -> Pixels | None:
        """The files that are this picture's alone, from any thread. Returns the drawing, if one is wanted."""
        options, result, source = self.options, sighting.result, sighting.source
        stem = f"{source.stem}_{result.frame}" if result.frame else source.stem
        if sighting.is_fresh and (options.save_txt or options.save_conf):
            write_labels(self.folder, stem, result, size_of(result.image), options.save_conf)
        if sighting.is_fresh and options.save_crop:
            self._write_crops(stem, result)
        if options.nosave and not options.view_img:
            return None
        drawing = result.plot(
            line_thickness=options.line_thickness, hide_labels=options.hide_labels, hide_conf=options.hide_conf
        )
        if not options.nosave and not sighting.moment:
            write_image(self.folder / (source.stem + (source.suffix or ".jpg")), drawing)
        return drawing

    def _write_crops(self, stem: str, result: Result) -> None:
        corners = whole_pixels(result.boxes)
        for number, ((left, top, right, bottom), kind) in enumerate(zip(corners, result.classes, strict=True), 1):
            self.crop_folders[kind].mkdir(parents=True, exist_ok=True)
            write_image(self.crop_folders[kind] / f"{stem}_{number}.jpg", result.image[top:bottom, left:right])

    def append(self, sighting: Sighting, drawing: Pixels | None) -> None:
        """To the table and the video, in order."""
        source, moment = sighting.source, sighting.moment
        if sighting.is_fresh and self.options.save_csv:
            with (self.folder / "predictions.csv").open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(_csv_rows(source, sighting.result))
        if moment and drawing is not None and not self.options.nosave:
            if source not in self.videos:
                from ioulab.inference.video import VideoWriter

                if not sighting.is_live:
                    self.close()  # the videos before this one have ended
                self.videos[source] = VideoWriter(self.folder / f"{source.stem}.mp4", size_of(drawing), moment.rate)
            self.videos[source].write(drawing, moment.seconds)

    def close(self) -> None:
        with ExitStack() as closing_all:
            while self.videos:
                closing_all.callback(self.videos.popitem()[1].close)


def write_labels(folder: Path, stem: str, found: Detections, size: Size, with_scores: bool) -> None:
    """labels/<stem>.txt in YOLO's format. As in YOLOv5, an image with no boxes has no file."""
    path = folder / "labels" / f"{stem}.txt"
    path.parent.mkdir(exist_ok=True)
    if len(found):
        path.write_text(yolo_text(found.boxes, found.classes, size, found.scores if with_scores else None))
    else:
        path.unlink(missing_ok=True)  # an earlier run's, under --exist-ok


def _csv_rows(source: Source, result: Result) -> str:
    name, origin = spreadsheet_text(source.name), spreadsheet_text(source.shown)
    return csv_text(
        (name, spreadsheet_text(kind), f"{score:.4f}", *(f"{edge:.2f}" for edge in box), result.frame, origin)
        for box, score, kind in zip(result.boxes, result.scores, result.names, strict=True)
    )
