"""The files that detections are saved as."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ioulab.datasets.yolo import yolo_text
from ioulab.drawing import Marks, annotate
from ioulab.files import safe_name, unique_names
from ioulab.images import Pixels, size_of, write_image
from ioulab.options import DetectOptions
from ioulab.tables import spreadsheet_text
from ioulab.utils.boxes import Detections, Size, whole_pixels

CSV_HEADER = ("Image Name", "Prediction", "Confidence", "x1", "y1", "x2", "y2", "Source")


class ImageWriter:
    """Writes one image's files, from any thread."""

    def __init__(self, folder: Path, names: Sequence[str], options: DetectOptions) -> None:
        self.folder, self.names, self.options = folder, names, options
        self.crop_folders = [folder / "crops" / name for name in unique_names([safe_name(name) for name in names])]
        self.label = "" if options.hide_labels else "{name}" if options.hide_conf else "{name} {score:.2f}"

    def write(self, name: Path, pixels: Pixels, found: Detections) -> None:
        options = self.options
        if not options.nosave:
            marks = Marks.of_detections(found, self.names, self.label)
            write_image(self.folder / name, annotate(pixels, marks, options.line_thickness))
        if options.save_txt or options.save_conf:
            write_labels(self.folder, name.stem, found, size_of(pixels), options.save_conf)
        if options.save_crop:
            self._write_crops(name.stem, pixels, found)

    def _write_crops(self, stem: str, pixels: Pixels, found: Detections) -> None:
        corners = whole_pixels(found.boxes)
        for number, ((left, top, right, bottom), kind) in enumerate(zip(corners, found.classes, strict=True), 1):
            self.crop_folders[kind].mkdir(parents=True, exist_ok=True)
            write_image(self.crop_folders[kind] / f"{stem}_{number}.jpg", pixels[top:bottom, left:right])


def write_labels(folder: Path, stem: str, found: Detections, size: Size, with_scores: bool) -> None:
    """labels/<stem>.txt in YOLO's format. As in YOLOv5, an image with no boxes has no file."""
    path = folder / "labels" / f"{stem}.txt"
    path.parent.mkdir(exist_ok=True)
    if len(found):
        path.write_text(yolo_text(found.boxes, found.classes, size, found.scores if with_scores else None))
    else:
        path.unlink(missing_ok=True)  # an earlier run's, under --exist-ok


def csv_rows(source: Path, name: Path, found: Detections, names: Sequence[str]) -> Iterable[Sequence[str]]:
    for box, score, kind in zip(found.boxes, found.scores, found.classes, strict=True):
        numbers = (f"{score:.4f}", *(f"{edge:.1f}" for edge in box))
        yield spreadsheet_text(name.name), spreadsheet_text(names[kind]), *numbers, spreadsheet_text(str(source))
