"""Recognising label files that no reader takes, so that an error can name the file, its format and the way out."""

import re
from pathlib import Path
from typing import NamedTuple

from ioulab.datasets.documents import NUMBER, file_start

ANY_EXPORT = "Export or convert the labels to COCO JSON, YOLO or Pascal VOC."
ROBOFLOW = "In Roboflow, export 'COCO JSON'. Or convert the labels to COCO JSON, YOLO or Pascal VOC."
DATUMARO = "Datumaro converts it to COCO JSON, and CVAT exports that as 'COCO 1.0'."


class UnreadFormat(NamedTuple):
    """This is a label format that IoULab can name but does not read."""

    name: str
    suffixes: tuple[str, ...]
    pattern: str  # it is found in the start of such a file
    advice: str = ANY_EXPORT


UNREAD_FORMATS = (
    UnreadFormat("KITTI", (".txt",), rf"\A[^\W\d]\S*( {NUMBER}){{14,15}}\s*(\n|\Z)", DATUMARO),
    UnreadFormat("MOT or VisDrone video", (".txt",), rf"\A[1-9]\d*,-?\d+(, ?{NUMBER}){{7,8}},?\s*(\n|\Z)", DATUMARO),
    UnreadFormat("WIDER FACE", (".txt",), r"\A.+\.jpg\s*\n\d+\s*\n(\d+(\.\d+)? ){3}\d", DATUMARO),
    UnreadFormat(
        "CreateML",
        (".json",),
        r'"label"[^\]]{0,500}"coordinates"\s*:\s*\{|"coordinates"\s*:\s*\{[^\]]{0,500}"label"',
        "In LabelImg, save as 'PascalVOC'. In Roboflow, export 'COCO JSON'.",
    ),
    UnreadFormat(
        "Label Studio's short", (".json", ".csv", ".tsv"), r'"rectanglelabels"', "In Label Studio, export 'JSON'."
    ),
    UnreadFormat(
        "VGG Image Annotator", (".json", ".csv"), "shape_attributes", "In VIA, export the annotations as COCO."
    ),
    UnreadFormat("Supervisely", (".json",), '"classTitle"', "In Supervisely, export to COCO."),
    UnreadFormat("VoTT", (".json",), r'(?s)"asset"\s*:.*"regions"', "In VoTT, export 'Pascal VOC'."),
    UnreadFormat("Datumaro", (".json",), r'"label_id"\s*:', DATUMARO),
    UnreadFormat("BDD100K", (".json",), '"box2d"'),
    UnreadFormat("Labelbox", (".ndjson", ".json"), '"data_row"'),
    UnreadFormat("Hugging Face imagefolder", (".jsonl", ".csv"), r"\A(?=.*\bfile_name\b).*\b(objects|bbox)\b"),
    UnreadFormat("Open Images", (".csv",), "ImageID,.*LabelName,.*XMin", DATUMARO),
    UnreadFormat(
        "RetinaNet CSV",
        (".csv",),
        rf"\A[^,\n]+\.\w+(,{NUMBER}){{4}},[^,\n]+(\n|\Z)",
        "Add the header 'filename,xmin,ymin,xmax,ymax,class'.",
    ),
    UnreadFormat("CrowdHuman", (".odgt",), ""),
    UnreadFormat("SageMaker Ground Truth", (".manifest",), '"source-ref"'),
    UnreadFormat("TFRecord", (".tfrecord", ".tfrecords", ".record"), "", ROBOFLOW),
    UnreadFormat("GeoJSON or shapefile", (".geojson", ".shp"), ""),
)
OPAQUE_SUFFIXES = (".mat", ".parquet", ".xlsx", ".xls")  # tables whose start tells nothing
TEXT_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".csv", ".tsv")
LABEL_SUFFIXES = (*TEXT_SUFFIXES, *OPAQUE_SUFFIXES, *(suffix for each in UNREAD_FORMATS for suffix in each.suffixes))
FOUR_NUMBERS = re.compile(r"(?<![\d.])(?:-?\d{1,6}(?:\.\d+)?[ \t,;]+){3}-?\d")
BOX_KEYS = re.compile(  # in JSON or XML, with a value that is not an empty list
    r"""(?i)["<](\w*box\w*|shapes|objects?|points|polygons?|regions|rect\w*|x_?min)\b(?!"\s*:\s*(\[\s*\]|null))"""
)


def unread_format(path: Path) -> UnreadFormat | None:
    """Return the file's format, if it is one of those that are not read."""
    candidates = [each for each in UNREAD_FORMATS if path.suffix.lower() in each.suffixes]
    start = file_start(path) if candidates else ""
    return next((each for each in candidates if re.search(each.pattern, start)), None)


def may_hold_boxes(path: Path) -> bool:
    """Tell whether a file looks like labels of any kind, and not like a note or a camera's settings."""
    suffix = path.suffix.lower()
    if suffix in OPAQUE_SUFFIXES or unread_format(path):
        return True
    pattern = FOUR_NUMBERS if suffix in (".txt", ".csv", ".tsv") else BOX_KEYS
    return bool(pattern.search(file_start(path)))


def not_read_message(path: Path) -> str:
    """Return the error message for a label file that no reader takes."""
    if known := unread_format(path):
        return f"{path} holds {known.name} labels, which IoULab does not read. {known.advice}"
    message = f"{path} seems to hold labels, in a format that IoULab does not read. {ANY_EXPORT}"
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls"):
        message += " A CSV file is read if it has the columns filename, class, xmin, ymin, xmax and ymax, in pixels."
    return message
