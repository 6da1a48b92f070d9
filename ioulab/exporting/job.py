"""export.py: each file is written aside, reloaded and checked. Only when all have passed do they take their places."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.checkpoints.checkpoint import Checkpoint, load_checkpoint
from ioulab.checkpoints.metadata import ExportMeta
from ioulab.config.options.exporting import ExportOptions
from ioulab.errors import IoULabError
from ioulab.exporting import writers
from ioulab.exporting.onnx_graph import onnx_model
from ioulab.exporting.places import place_of, put_in_place, scratch_beside
from ioulab.exporting.samples import Samples, drawn_pictures
from ioulab.exporting.tracing import Source
from ioulab.exporting.verification import MismatchError, check_ap, check_outputs, probes
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend
from ioulab.inference.backends.openvino_backend import OpenVinoBackend
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.backends.torchscript_backend import traced_device
from ioulab.inference.loading import open_export
from ioulab.plugins import load_plugins
from ioulab.system.devices import choose_device
from ioulab.system.files import latest_weights
from ioulab.system.tables import format_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measured:
    name: str
    megabytes: float
    gap: float | None = None  # from the checkpoint's outputs
    coco: dict[str, float] | None = None  # with --data
    milliseconds: float | None = None


def run_export(options: ExportOptions) -> list[Path]:
    """The exports, in the order of --include."""
    writers.import_libraries(options.formats, options.simplify)
    load_plugins(options.plugin)
    checkpoint = options.weights or latest_weights()
    model = load_checkpoint(checkpoint)
    places = {kind: place_of(kind, checkpoint) for kind in options.formats}
    export = _Export(options, checkpoint, model)
    with scratch_beside(checkpoint) as scratch:
        drafts = {kind: scratch / place.name for kind, place in places.items()}
        rows = export.measure_checkpoint()
        for kind, draft in drafts.items():
            log.info("Writing and checking %s", draft.name)
            try:
                export.write(kind, draft)
            except OSError as error:
                raise IoULabError(
                    f"cannot write {places[kind]}: {error.strerror or error}. Nothing was written."
                ) from None
            rows.append(export.check(kind, draft))
        for kind, draft in drafts.items():
            put_in_place(draft, places[kind])
    _log_table(rows)
    log.info("\nSaved in %s", checkpoint.parent)
    return list(places.values())


class _Export:
    def __init__(self, options: ExportOptions, checkpoint: Path, model: Checkpoint) -> None:
        self.options = options
        self.checkpoint = checkpoint
        network = model.network
        geometry = model.geometry.changed(options.imgsz, None, network.stride)
        self.meta = ExportMeta(
            *(model.names, max(geometry.frame), model.loss, None, geometry.tile),
            stride=network.stride,
            frame=geometry.frame,
            is_fixed=not options.dynamic,
            batch_size=None if options.dynamic else options.batch_size,
            head_spec=network.head.spec,
        )
        self.source = Source(network, self.meta, choose_device(options.device or "cpu"))
        self.onnx_models: dict[tuple[bool, int | None], Any] = {}  # by --half and --opset
        self.reference = TorchBackend(network, choose_device("cpu"))  # a GPU's float32 convolutions are not exact
        self.samples = options.data and Samples.read(options.data, model.names, options)
        self.pictures = self.samples.pictures() if self.samples else drawn_pictures()
        self.reference_ap = 0.0
        shape = "any batch and size" if options.dynamic else f"batch {options.batch_size} and that size only"
        log.info("%s: loss %s, %s, for %s", checkpoint, model.loss, geometry, shape)

    def measure_checkpoint(self) -> list[Measured]:
        """As it runs and, before a fixed size, padded as that is."""
        geometry, name = self.meta.geometry, self.checkpoint.name
        rows = [self._measure(name, self.checkpoint, self.reference, dataclasses.replace(geometry, fills_frame=False))]
        if self.samples and geometry.fills_frame:
            rows.append(self._measure(f"{name}, padded alike", self.checkpoint, self.reference, geometry))
        self.reference_ap = rows[-1].coco["AP"] if rows[-1].coco else 0.0
        return rows

    def write(self, kind: str, draft: Path) -> None:
        options = self.options
        if kind == "onnx":
            writers.write_onnx(draft, self._onnx_model(options.half, options.opset), options.simplify)
        elif kind == "torchscript":
            writers.write_torchscript(draft, self.source, options.half)
        else:
            calibration = self.samples.calibration(self.meta) if self.samples and kind == "int8" else ()
            in_float32 = self._onnx_model(False, options.opset)
            writers.write_openvino(draft, self.checkpoint.stem, in_float32, self.meta, options.half, calibration)

    def _onnx_model(self, half: bool, opset: int | None) -> Any:
        """OpenVINO's model is made from an ONNX one, which takes seconds to build."""
        if (half, opset) not in self.onnx_models:
            self.onnx_models[half, opset] = onnx_model(self.source, half, opset)
        return self.onnx_models[half, opset]

    def check(self, kind: str, draft: Path) -> Measured:
        precision = "int8" if kind == "int8" else "float16" if self.options.half else "float32"
        # A GPU's float32 convolutions are not exact, but a CPU is slow in float16, and a trace may name its device.
        stays_on_device = kind == "torchscript" and (self.options.half or traced_device(draft))
        backend = open_export(draft, str(self.source.device) if stays_on_device else "cpu")
        if backend.meta != self.meta:
            raise MismatchError(draft.name, "its names or sizes read back differently")
        # Our own use of an OpenVINO model stops short of the file's decode, which others will run.
        backends = [backend, *([OpenVinoBackend(draft, "cpu", False, skips_decode=False)] if draft.is_dir() else [])]
        batches = list(probes(self.meta, self.pictures, self.options.batch_size))
        gap = check_outputs(draft.name, backends, self.reference, precision, batches)
        measured = self._measure(draft.name, draft, backend, self.meta.geometry)
        if measured.coco:
            check_ap(draft.name, measured.coco["AP"], self.reference_ap, precision)
        return dataclasses.replace(measured, gap=gap)

    def _measure(self, name: str, path: Path, backend: Backend, geometry: InputGeometry) -> Measured:
        megabytes = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6
        if not self.samples:
            return Measured(name, megabytes)
        return Measured(
            name, megabytes, None, self.samples.score(backend, geometry), self.samples.latency(backend, geometry)
        )


def _log_table(rows: list[Measured]) -> None:
    def cells(row: Measured) -> dict[str, object]:
        columns: dict[str, object] = {
            "Model": row.name,
            "MB": f"{row.megabytes:.1f}",
            "Largest gap": None if row.gap is None else f"{row.gap:.1e}",
        }
        if row.coco:
            columns |= {"mAP50": row.coco["AP50"], "mAP50-95": row.coco["AP"], "ms": f"{row.milliseconds:.1f}"}
        return columns

    log.info("\n%s", format_table([list(cells(rows[0])), *(list(cells(row).values()) for row in rows)]))
    log.info(
        "Largest gap: from the checkpoint, over every output: of a probability, or of a box as a share of its size."
    )
    log.info("ms: from one image to its boxes." if rows[0].coco else "With --data, this also compares AP and speed.")
