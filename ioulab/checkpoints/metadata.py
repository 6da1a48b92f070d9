"""What a model was trained for, and how an exported file says so. Nothing here needs torch."""

from __future__ import annotations

import ast
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab import __version__
from ioulab.config.operating_point import OperatingPoint, deciding_options
from ioulab.errors import IoULabError, check_format
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.heads.anchor_free_layout import DetectionsLayout, SlotsLastLayout
from ioulab.models.heads.anchor_layout import AnchorLayout
from ioulab.models.heads.export_layout import ExportLayout, ForeignLayout, Shape
from ioulab.models.heads.registry import head_kind
from ioulab.models.other_tasks import OTHER_TASKS
from ioulab.utils.boxes import Size
from ioulab.utils.head_spec import HeadSpec, as_anchors

OWN_KEY = "ioulab"
FORMAT_VERSION = 2
# Only an export with thresholds has format 2. An earlier release refuses it, where it would silently detect at 0.25.
FORMAT_WITHOUT_THRESHOLDS = 1
YOLOV5_SIZE = 640
YOLOV5_STRIDE = 32
YOLOV5_LOSS = "YOLOv5's"
ULTRALYTICS_LOSS = "Ultralytics'"


@dataclass(frozen=True)
class ModelMeta:
    """What a model was trained for: its classes, its input size and its loss."""

    names: tuple[str, ...]
    image_size: int
    loss: str  # its label, such as "v5 eiou"
    data: Path | None  # the dataset, where it was during training
    tile: int = 0
    held_out: tuple[str, ...] | None = None  # digests of the images that its run held out; None if it does not say

    @property
    def geometry(self) -> InputGeometry:
        """Return how images are fitted to the model's input, unless the user asks otherwise."""
        return InputGeometry.square(self.image_size, self.tile)


@dataclass(frozen=True, kw_only=True)
class ExportMeta(ModelMeta):
    """What an exported file says about itself.

    It never names the dataset, as the file may be given away and a path tells of its maker.
    """

    stride: int
    frame: Size  # images are resized to fit this
    is_fixed: bool  # the file takes only inputs of exactly that size
    batch_size: int | None  # None for any
    head_spec: HeadSpec | None = None  # None in another program's file
    layout_class: type[ExportLayout] = AnchorLayout
    operating_point: OperatingPoint | None = None

    @property
    def geometry(self) -> InputGeometry:
        return InputGeometry(self.frame, self.tile, self.is_fixed)

    @property
    def layout(self) -> ExportLayout:
        """Return the reader of the file's output."""
        return self.layout_class(len(self.names), self.head_spec)

    def metadata(self) -> dict[str, str]:
        """Return the entries to store in the file: the peers' keys in their spelling, and one key of our own."""
        assert self.head_spec is not None
        width, height = self.frame
        own = {
            "format": FORMAT_VERSION if self.operating_point else FORMAT_WITHOUT_THRESHOLDS,
            "written_by": __version__,
            "loss": self.loss,
            "tile": self.tile,
            "frame": self.frame,
            "dynamic": not self.is_fixed,
            "held_out": self.held_out,
            **dataclasses.asdict(self.head_spec),
        }
        if self.layout.IS_NMS_FREE:
            own["nms_free"] = True
        if self.operating_point:
            own["thresholds"] = self.operating_point.confidences
            own["threshold_options"] = self.operating_point.options
        return {
            "stride": str(self.stride),
            "names": repr(dict(enumerate(self.names))),
            "imgsz": str([height, width]),
            **self.layout.foreign_metadata,
            OWN_KEY: json.dumps(own),
        }

    @classmethod
    def read(
        cls, path: Path, metadata: Mapping[str, Any], input_shape: Shape, output_shape: Shape | None
    ) -> ExportMeta:
        """Read a file's metadata, and check it against the file's shapes, which start with the batch axis.

        `output_shape` is None if the format does not state it.
        """
        try:
            meta = cls._parse(path, metadata, input_shape, output_shape or ())
        except IoULabError:
            raise
        except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError, MemoryError):
            raise IoULabError(f"the names and sizes in {path} are damaged. Export it again.") from None
        if output_shape is not None and not meta.layout.fits(output_shape[1:]):
            given = _shape_text(output_shape[1:])
            raise not_a_detector(path, f"its output per image is {given}, and not {_shape_text(meta.layout.shape)}")
        return meta

    @classmethod
    def _parse(cls, path: Path, metadata: Mapping[str, Any], input_shape: Shape, output_shape: Shape) -> ExportMeta:
        task = metadata.get("task", "detect")
        if task != "detect":
            descriptions = {other.in_export: other.description for other in OTHER_TASKS}
            raise not_a_detector(path, f"it is {descriptions.get(task, f'a {task} model')}")
        if not str(metadata.get("head", "Detect")).endswith("Detect"):  # RT-DETR's rows have other contents
            raise not_a_detector(path, f"its head is Ultralytics' {metadata['head']}")
        if len(input_shape) != 4 or input_shape[1] not in (3, None):
            raise not_a_detector(path, "its input is not a batch of RGB images")
        own = json.loads(metadata.get(OWN_KEY, "{}"))
        check_format(path, own.get("format", 0), FORMAT_VERSION, own.get("written_by"))
        batch_size, _, height, width = input_shape
        is_fixed = bool(width and height)
        if not (width and height):
            height, width = _literal(metadata.get("imgsz", (YOLOV5_SIZE, YOLOV5_SIZE)))
            width, height = map(int, own.get("frame", (width, height)))
        names = _class_names(path, metadata, output_shape)
        head_spec = None
        if own:
            layout_class = head_kind(own["decode"], path).layout_class(own.get("nms_free", False))
            head_spec = HeadSpec(tuple(own["strides"]), as_anchors(own.get("anchors", ())), own["decode"])
        else:
            layout_class = _foreign_layout(metadata, len(names), output_shape[1:])
        return cls(
            names=names,
            image_size=max(width, height),
            loss=str(own.get("loss", YOLOV5_LOSS if layout_class is AnchorLayout else ULTRALYTICS_LOSS)),
            data=None,
            tile=int(own.get("tile", 0)),
            held_out=stored_held_out(own),
            stride=int(metadata.get("stride", YOLOV5_STRIDE)),
            frame=(width, height),
            is_fixed=is_fixed,
            batch_size=batch_size,
            head_spec=head_spec,
            layout_class=layout_class,
            operating_point=_stored_point(own, len(names)),
        )


def _stored_point(own: Mapping[str, Any], class_count: int) -> OperatingPoint | None:
    if "thresholds" not in own:
        return None
    confidences = tuple(map(float, own["thresholds"]))
    if len(confidences) != class_count:
        raise ValueError("not a threshold for each class")
    return OperatingPoint(confidences, deciding_options(own["threshold_options"]))


def stored_held_out(stored: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the `held_out` of a checkpoint's or an export's entries. Releases before 0.3.0 wrote none."""
    marks = stored.get("held_out")
    return None if marks is None else tuple(marks)


def _foreign_layout(metadata: Mapping[str, Any], classes: int, shape: Shape) -> type[ForeignLayout]:
    """Choose the layout of another program's file, given the shape of one image's output.

    With few classes or slots, a shape fits several layouts. So what the metadata says comes first.
    """
    flags = (metadata.get("end2end"), _literal(metadata.get("args", {})).get("nms"))
    if "true" in (str(flag).lower() for flag in flags):  # spelt as in Python, or as in a yaml file
        return DetectionsLayout
    layouts: list[type[ForeignLayout]] = [AnchorLayout]
    if "task" in metadata:  # only Ultralytics writes this, and not every release says end2end
        layouts = [SlotsLastLayout] if "end2end" in metadata else [SlotsLastLayout, DetectionsLayout]
    elif metadata.get("names"):  # its first releases wrote only YOLOv5's keys
        layouts.append(SlotsLastLayout)
    return next((layout for layout in layouts if layout(classes, None).fits(shape)), layouts[0])


def _literal(value: Any) -> Any:
    """Return a value of the metadata, which ONNX holds as the text of a Python literal."""
    return ast.literal_eval(value) if isinstance(value, str) else value


def _class_names(path: Path, metadata: Mapping[str, Any], output_shape: Shape) -> tuple[str, ...]:
    """Return the names in the metadata, or else numbered names for as many classes as the output has."""
    names = metadata.get("names")
    if not names:
        count = AnchorLayout.classes_in(output_shape[1:])
        if count is None:
            raise not_a_detector(path, "neither its metadata nor its output gives its classes")
        return numbered_names(count)
    names = _literal(names)
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return tuple(map(str, names))


def _shape_text(shape: Shape) -> str:
    return "(" + ", ".join("any" if length is None else str(length) for length in shape) + ")"


def not_a_detector(path: Path, reason: str) -> IoULabError:
    """Return the error for a file that cannot be read as a detector."""
    return IoULabError(
        f"{path} is not a detector in YOLOv5's form or in Ultralytics': {reason}. Models with masks, keypoints or "
        "angles are not read, and an export of Ultralytics needs its metadata."
    )


def numbered_names(count: int) -> tuple[str, ...]:
    """Return the names class0, class1 and so on, for classes that have none."""
    return tuple(f"class{class_id}" for class_id in range(count))
