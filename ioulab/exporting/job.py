"""export.py: each file is written aside, reloaded and checked. The files are moved into position once all pass."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.checkpoints.checkpoint import Checkpoint, load_checkpoint
from ioulab.checkpoints.metadata import ExportMeta
from ioulab.config.operating_point import OperatingPoint
from ioulab.config.options.exporting import ExportOptions
from ioulab.config.options.inference import DetectorOptions
from ioulab.datasets.held_out import Trained
from ioulab.errors import IoULabError
from ioulab.exporting import writers
from ioulab.exporting.destinations import destination_of, move_draft, scratch_beside
from ioulab.exporting.onnx_graph import onnx_model
from ioulab.exporting.samples import Samples, drawn_images
from ioulab.exporting.tracing import ModelToExport
from ioulab.exporting.verification import MismatchError, check_ap, check_outputs, probe_batches
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend
from ioulab.inference.backends.openvino_backend import OpenVinoBackend
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.backends.torchscript_backend import traced_device
from ioulab.inference.loading import open_export
from ioulab.inference.thresholds import read_thresholds, warn_of_other_options
from ioulab.models.heads.registry import head_kind
from ioulab.plugins import load_plugins
from ioulab.system.devices import choose_device
from ioulab.system.files import latest_weights
from ioulab.system.tables import format_table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measurement:
    """A model's row in the table that export prints."""

    name: str
    megabytes: float
    gap: float | None = None  # from the checkpoint's outputs
    coco: dict[str, float] | None = None  # with --data
    milliseconds: float | None = None


def run_export(options: ExportOptions) -> list[Path]:
    """Write and check each format, and return the paths in the order of --include."""
    writers.import_libraries(options.formats, options.simplify)
    load_plugins(options.plugin)
    checkpoint = options.weights or latest_weights()
    model = load_checkpoint(checkpoint)
    destinations = {kind: destination_of(kind, checkpoint) for kind in options.formats}
    export = _Exporter(options, checkpoint, model)
    with scratch_beside(checkpoint) as scratch:
        drafts = {kind: scratch / destination.name for kind, destination in destinations.items()}
        rows = export.measure_checkpoint()
        for kind, draft in drafts.items():
            log.info("Writing and checking %s", draft.name)
            try:
                export.write(kind, draft)
            except OSError as error:
                raise IoULabError(
                    f"cannot write {destinations[kind]}: {error.strerror or error}. Nothing was written."
                ) from None
            rows.append(export.check(kind, draft))
        for kind, draft in drafts.items():
            move_draft(draft, destinations[kind])
    _log_table(rows)
    log.info("\nSaved in %s", checkpoint.parent)
    return list(destinations.values())


def _point_to_remember(options: ExportOptions, model: Checkpoint) -> OperatingPoint | None:
    """Return the thresholds of --conf, or raise if they do not hold for the export that is asked for."""
    confidence = options.conf_thres
    if not isinstance(confidence, Path):
        return None if confidence is None else OperatingPoint((confidence,) * len(model.names))
    point = read_thresholds(confidence, model.names)
    if point.options.get("augment") and not options.dynamic:
        raise IoULabError(f"the thresholds of {confidence} are for --augment, which needs an export with --dynamic.")
    if options.nms == "none" and point.options.get("nms") != "none":
        raise IoULabError(
            f"--nms none exports another head than the thresholds of {confidence} are for. Find them with "
            "val --nms none, or add the line 'nms: none' to the file."
        )
    if options.imgsz:
        warn_of_other_options(point, {"imgsz": options.imgsz}, model)
    return point


class _Exporter:
    """Writes one checkpoint in any format, and checks each file against that checkpoint."""

    def __init__(self, options: ExportOptions, checkpoint: Path, model: Checkpoint) -> None:
        self.options = options
        self.checkpoint = checkpoint
        network = model.network
        point = _point_to_remember(options, model)
        found_under = DetectorOptions(**point.options) if point else DetectorOptions()
        nms_free = "none" in (options.nms, found_under.nms)
        geometry = model.geometry.changed(options.imgsz or found_under.imgsz, found_under.tile, network.stride)
        self.meta = ExportMeta(
            names=model.names,
            image_size=max(geometry.frame),
            loss=model.loss,
            data=None,
            tile=geometry.tile,
            held_out=model.held_out,
            stride=network.stride,
            frame=geometry.frame,
            is_fixed=not options.dynamic,
            batch_size=None if options.dynamic else options.batch_size,
            head_spec=network.head.spec,
            layout_class=head_kind(network.head.spec.decode).layout_class(nms_free),
            operating_point=point and point.without("imgsz", "tile"),  # those are the export's own now
        )
        self.subject = ModelToExport(network, self.meta, choose_device(options.device or "cpu"))
        self.onnx_models: dict[bool, Any] = {}  # by whether the model is float16
        # On the CPU, as a GPU's float32 convolutions are not exact.
        self.reference = TorchBackend(network, choose_device("cpu"), nms_free=nms_free)
        self.samples = Samples.read(options.data, Trained(checkpoint, model), options) if options.data else None
        self.images = self.samples.images() if self.samples else drawn_images()
        self.reference_ap = 0.0
        shape = "any batch and size" if options.dynamic else f"batch {options.batch_size} and that size only"
        log.info("%s: loss %s, %s, for %s", checkpoint, model.loss, geometry, shape)
        if point:
            log.info("The export remembers --conf %s", options.conf_thres)
        if self.samples:
            self.samples.log_detection_limit(self.reference, geometry)

    def measure_checkpoint(self) -> list[Measurement]:
        """Measure the checkpoint with its usual padding. For a fixed export, also measure it with that one's."""
        geometry = self.meta.geometry
        name = self.checkpoint.name
        usual_padding = dataclasses.replace(geometry, fills_frame=False)
        rows = [self._measure(name, self.checkpoint, self.reference, usual_padding)]
        if self.samples and geometry.fills_frame:
            rows.append(self._measure(f"{name}, padded alike", self.checkpoint, self.reference, geometry))
        self.reference_ap = rows[-1].coco["AP"] if rows[-1].coco else 0.0
        return rows

    def write(self, kind: str, draft: Path) -> None:
        """Write the draft in that format."""
        options = self.options
        if kind == "onnx":
            writers.write_onnx(draft, self._onnx_model(options.half), options.simplify)
        elif kind == "torchscript":
            writers.write_torchscript(draft, self.subject, options.half)
        else:
            calibration = self.samples.calibration(self.meta) if self.samples and kind == "int8" else ()
            in_float32 = self._onnx_model(half=False)
            writers.write_openvino(draft, self.checkpoint.stem, in_float32, self.meta, options.half, calibration)

    def _onnx_model(self, half: bool) -> Any:
        """Build the ONNX model once, as that takes seconds and OpenVINO's model is made from it too."""
        if half not in self.onnx_models:
            self.onnx_models[half] = onnx_model(self.subject, half, self.options.opset)
        return self.onnx_models[half]

    def check(self, kind: str, draft: Path) -> Measurement:
        """Reload the draft and measure it. Raise if it does not match the checkpoint."""
        precision = "float16" if self.options.half else "float32"
        if kind == "int8":
            precision = "int8"
        # The CPU checks, as a GPU's float32 is not exact. But a CPU is slow in float16, and a trace may name a device.
        stays_on_device = kind == "torchscript" and (self.options.half or traced_device(draft))
        backend = open_export(draft, str(self.subject.device) if stays_on_device else "cpu")
        if backend.meta != self.meta:
            raise MismatchError(draft.name, "its names or sizes read back differently")
        backends = [backend]
        if isinstance(backend, OpenVinoBackend) and backend.is_cut:  # other programs will run the file's own decode
            backends.append(OpenVinoBackend(draft, "cpu", half=False, may_cut=False))
        batches = list(probe_batches(self.meta, self.images, self.options.batch_size))
        gap = check_outputs(draft.name, backends, self.reference, precision, batches)
        measured = self._measure(draft.name, draft, backend, self.meta.geometry)
        if measured.coco:
            check_ap(draft.name, measured.coco["AP"], self.reference_ap, precision)
        return dataclasses.replace(measured, gap=gap)

    def _measure(self, name: str, path: Path, backend: Backend, geometry: InputGeometry) -> Measurement:
        files = path.iterdir() if path.is_dir() else [path]
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        if not self.samples:
            return Measurement(name, megabytes)
        coco = self.samples.score(backend, geometry)
        return Measurement(name, megabytes, coco=coco, milliseconds=self.samples.latency(backend, geometry))


def _log_table(rows: list[Measurement]) -> None:
    def cells(row: Measurement) -> dict[str, object]:
        columns: dict[str, object] = {
            "Model": row.name,
            "MB": f"{row.megabytes:.1f}",
            "Largest gap": None if row.gap is None else f"{row.gap:.1e}",
        }
        if row.coco:
            columns |= {"mAP50": row.coco["AP50"], "mAP50-95": row.coco["AP"], "ms": f"{row.milliseconds:.1f}"}
        return columns

    header = list(cells(rows[0]))
    body = [list(cells(row).values()) for row in rows]
    log.info("\n%s", format_table([header, *body]))
    log.info("Largest gap: the largest difference from the checkpoint, in a probability or as a share of a box's size.")
    if rows[0].coco:
        log.info("ms: the time from one image to its boxes.")
    else:
        log.info("With --data, this also compares mAP and speed.")
