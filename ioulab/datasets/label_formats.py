"""The tables of label formats, and telling which of them a file has.

To add a format, write a module like `dota` (a label file for each image) or `cvat` (one file for many images), and
add it to one of the two tables.
"""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from ioulab.datasets.coco import looks_like_coco, read_coco
from ioulab.datasets.cvat import is_cvat, read_cvat
from ioulab.datasets.documents import file_start
from ioulab.datasets.dota import is_dota, read_dota_boxes
from ioulab.datasets.formats import AnnotationFileFormat, PerImageFormat
from ioulab.datasets.keypoints import has_keypoints
from ioulab.datasets.label_finder import LabelFinder
from ioulab.datasets.label_studio import is_label_studio, read_label_studio
from ioulab.datasets.labelme import is_labelme, read_labelme_boxes
from ioulab.datasets.lists import is_keras_list, read_keras
from ioulab.datasets.tensorflow_csv import is_tensorflow_csv, read_tensorflow_csv
from ioulab.datasets.visdrone import VISDRONE_CLASSES, is_visdrone, read_visdrone_boxes
from ioulab.datasets.voc import is_voc, read_voc_boxes
from ioulab.datasets.yolo import is_yolo, read_yolo_boxes, read_yolo_in_bulk, read_yolo_pose_boxes

# Of the formats with one suffix, the first that recognises the files reads them. If none does, the last reports why.
PER_IMAGE_FORMATS = (
    PerImageFormat("DOTA", ".txt", is_dota, read_dota_boxes),
    PerImageFormat("VisDrone", ".txt", is_visdrone, read_visdrone_boxes, fixed_names=VISDRONE_CLASSES),
    PerImageFormat("YOLO pose", ".txt", has_keypoints, read_yolo_pose_boxes, has_class_names=False),
    PerImageFormat("YOLO", ".txt", is_yolo, read_yolo_boxes, has_class_names=False, read_in_bulk=read_yolo_in_bulk),
    PerImageFormat("VOC", ".xml", is_voc, read_voc_boxes),
    PerImageFormat("labelme", ".json", is_labelme, read_labelme_boxes),
)
LABEL_FOLDERS = {  # by suffix: what a folder of such labels is called, in lower case, the likeliest first
    ".txt": ("labels", "annotations", "labeltxt", "annfiles"),
    ".xml": ("annotations", "labels"),
    ".json": ("labels", "annotations", "json", "jsons"),
}
ANNOTATION_FILE_FORMATS = (  # the first format that recognises a file reads it
    AnnotationFileFormat(is_label_studio, read_label_studio),
    AnnotationFileFormat(looks_like_coco, read_coco),
    AnnotationFileFormat(is_cvat, read_cvat),
    AnnotationFileFormat(is_tensorflow_csv, read_tensorflow_csv, lists_backgrounds=False),
    AnnotationFileFormat(is_keras_list, read_keras),
)
SAMPLED_FILES = 24


def new_label_finder() -> LabelFinder:
    """Return a finder for the label files of every per-image format."""
    return LabelFinder(LABEL_FOLDERS)


def per_image_format(suffix: str, labels: Iterable[Path | str | None]) -> PerImageFormat | None:
    """Return the format that recognises the first label files that are not empty."""
    starts = filter(None, map(file_start, filter(None, labels)))
    sample = "\n".join(islice(starts, SAMPLED_FILES))
    return next((each for each in PER_IMAGE_FORMATS if each.suffix == suffix and each.recognises(sample)), None)


def usual_format(suffix: str) -> PerImageFormat:
    """Return the format that label files with this suffix are taken to have if none recognises them."""
    return next(each for each in reversed(PER_IMAGE_FORMATS) if each.suffix == suffix)


def annotation_file_format(path: Path) -> AnnotationFileFormat | None:
    """Return the format that recognises a file which labels many images."""
    return next((each for each in ANNOTATION_FILE_FORMATS if each.recognises(path)), None)
