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
from ioulab.errors import IoULabError, check_format
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.heads.export_layout import ExportLayout
from ioulab.models.heads.registry import head_kind
from ioulab.utils.boxes import Size
from ioulab.utils.head_spec import HeadSpec

OWN_KEY, FORMAT_VERSION = "ioulab", 1
YOLOV5_SIZE, YOLOV5_STRIDE, YOLOV5_LOSS = 640, 32, "YOLOv5's"


@dataclass(frozen=True)
class ModelMeta:
    names: tuple[str, ...]
    image_size: int
    loss: str  # its label, such as "v5 eiou"
    data: Path | None  # the dataset, where it was during training
    tile: int = 0

    @property
    def geometry(self) -> InputGeometry:
        return InputGeometry.square(self.image_size, self.tile)


@dataclass(frozen=True, kw_only=True)
class ExportMeta(ModelMeta):
    """It never names the dataset: the file is made to be given away, and a path tells of its maker."""

    stride: int
    frame: Size  # that images are resized to fit
    is_fixed: bool  # and padded to fill
    batch_size: int | None  # None for any
    head_spec: HeadSpec | None = None  # None in YOLOv5's files

    @property
    def geometry(self) -> InputGeometry:
        return InputGeometry(self.frame, self.tile, self.is_fixed)

    @property
    def layout(self) -> ExportLayout:
        """Return the reader of the file's output. Another program's file is taken to have YOLOv5's."""
        head = self.head_spec.decode if self.head_spec else "v5"
        return head_kind(head).export_layout(len(self.names), self.head_spec)

    def metadata(self) -> dict[str, str]:
        """YOLOv5's keys, spelt as it spells them, and one of our own."""
        assert self.head_spec is not None
        own = {"format": FORMAT_VERSION, "written_by": __version__, "loss": self.loss, "tile": self.tile}
        own |= {"frame": self.frame, "dynamic": not self.is_fixed} | dataclasses.asdict(self.head_spec)
        return {
            "stride": str(self.stride),
            "names": repr(dict(enumerate(self.names))),
            "imgsz": str(list(self.frame[::-1])),
            OWN_KEY: json.dumps(own),
        }

    @classmethod
    def read(
        cls, path: Path, metadata: Mapping[str, Any], input_shape: list[int | None], columns: int | None
    ) -> ExportMeta:
        """None in the shape is any length. `columns` is the output's last, if the file states it."""
        try:
            meta = cls._parse(path, metadata, input_shape, columns)
        except IoULabError:
            raise
        except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
            raise IoULabError(f"the names and sizes in {path} are damaged. Export it again.") from None
        if "task" in metadata:
            raise not_a_detector(path, "it is an export of Ultralytics")
        if columns not in (None, 5 + len(meta.names)):
            raise not_a_detector(path, f"its rows have {columns} columns, and not {5 + len(meta.names)}")
        return meta

    @classmethod
    def _parse(
        cls, path: Path, metadata: Mapping[str, Any], shape: list[int | None], columns: int | None
    ) -> ExportMeta:
        if len(shape) != 4 or shape[1] not in (3, None):
            raise not_a_detector(path, "its input is not a batch of RGB images")
        if "names" not in metadata and (columns or 0) <= 5:
            raise not_a_detector(path, "neither its metadata nor its output gives its classes")
        own, (batch, _, height, width) = json.loads(metadata.get(OWN_KEY, "{}")), shape
        check_format(path, own.get("format", 0), FORMAT_VERSION, own.get("written_by"))
        names = metadata.get("names") or numbered_names((columns or 0) - 5)
        names = ast.literal_eval(names) if isinstance(names, str) else names
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        usual = own.get("frame", (YOLOV5_SIZE, YOLOV5_SIZE))
        frame = (width, height) if width and height else (int(usual[0]), int(usual[1]))
        anchors = tuple(tuple((width, height) for width, height in level) for level in own.get("anchors", ()))
        return cls(
            tuple(map(str, names)),
            max(frame),
            str(own.get("loss", YOLOV5_LOSS)),
            None,
            int(own.get("tile", 0)),
            stride=int(metadata.get("stride", YOLOV5_STRIDE)),
            frame=frame,
            is_fixed=bool(width and height),
            batch_size=batch,
            head_spec=HeadSpec(tuple(own["strides"]), anchors, own["decode"]) if own else None,
        )


def not_a_detector(path: Path, reason: str) -> IoULabError:
    return IoULabError(
        f"{path} is not a detector in YOLOv5's form, from (batch, 3, height, width) to (batch, boxes, 5 + classes): "
        f"{reason}. Segmentation, landmarks, YOLOv8 and later, and exports with NMS inside are not read."
    )


def numbered_names(count: int) -> tuple[str, ...]:
    return tuple(f"class{number}" for number in range(count))
