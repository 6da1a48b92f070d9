"""export.py: each file is written aside, reloaded and checked. Only when all have passed do they take their places."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.card import ExportCard
from ioulab.checkpoint import Model, load_model
from ioulab.devices import choose_device
from ioulab.errors import IoULabError
from ioulab.exporting import writers
from ioulab.exporting.onnx_graph import onnx_model
from ioulab.exporting.places import place_of, put_in_place, scratch_beside
from ioulab.exporting.samples import Samples, drawn_pictures
from ioulab.exporting.tracing import Source
from ioulab.exporting.verification import MismatchError, check_ap, check_outputs, probes
from ioulab.files import latest_weights
from ioulab.framing import Framing
from ioulab.inference.backend import Backend
from ioulab.inference.openvino_backend import OpenVinoBackend
from ioulab.inference.torch_backend import TorchBackend
from ioulab.inference.torchscript_backend import traced_device
from ioulab.inference.weights import open_export
from ioulab.options.exporting import ExportOptions
from ioulab.plugins import load_plugins
from ioulab.tables import format_table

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
    model = load_model(checkpoint)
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
    def __init__(self, options: ExportOptions, checkpoint: Path, model: Model) -> None:
        self.options = options
        self.checkpoint = checkpoint
        network = model.network
        framing = model.framing.changed(options.imgsz, None, network.stride)
        self.card = ExportCard(
            *(model.names, max(framing.frame), model.loss, None, framing.tile),
            stride=network.stride,
            frame=framing.frame,
            is_fixed=not options.dynamic,
            batch_size=None if options.dynamic else options.batch_size,
            layout=network.head.layout,
        )
        self.source = Source(network, self.card, choose_device(options.device or "cpu"))
        self.onnx_models: dict[tuple[bool, int | None], Any] = {}  # by --half and --opset
        self.reference = TorchBackend(network, choose_device("cpu"))  # a GPU's float32 convolutions are not exact
        self.samples = options.data and Samples.read(options.data, model.names, options)
        self.pictures = self.samples.pictures() if self.samples else drawn_pictures()
        self.reference_ap = 0.0
        shape = "any batch and size" if options.dynamic else f"batch {options.batch_size} and that size only"
        log.info("%s: loss %s, %s, for %s", checkpoint, model.loss, framing, shape)

    def measure_checkpoint(self) -> list[Measured]:
        """As it runs and, before a fixed size, padded as that is."""
        framing, name = self.card.framing, self.checkpoint.name
        rows = [self._measure(name, self.checkpoint, self.reference, dataclasses.replace(framing, fills_frame=False))]
        if self.samples and framing.fills_frame:
            rows.append(self._measure(f"{name}, padded alike", self.checkpoint, self.reference, framing))
        self.reference_ap = rows[-1].coco["AP"] if rows[-1].coco else 0.0
        return rows

    def write(self, kind: str, draft: Path) -> None:
        options = self.options
        if kind == "onnx":
            writers.write_onnx(draft, self._onnx_model(options.half, options.opset), options.simplify)
        elif kind == "torchscript":
            writers.write_torchscript(draft, self.source, options.half)
        else:
            calibration = self.samples.calibration(self.card) if self.samples and kind == "int8" else ()
            in_float32 = self._onnx_model(False, options.opset)
            writers.write_openvino(draft, self.checkpoint.stem, in_float32, self.card, options.half, calibration)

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
        if backend.card != self.card:
            raise MismatchError(draft.name, "its names or sizes read back differently")
        # Our own use of an OpenVINO model stops short of the file's decode, which others will run.
        backends = [backend, *([OpenVinoBackend(draft, "cpu", False, skips_decode=False)] if draft.is_dir() else [])]
        batches = list(probes(self.card, self.pictures, self.options.batch_size))
        gap = check_outputs(draft.name, backends, self.reference, precision, batches)
        measured = self._measure(draft.name, draft, backend, self.card.framing)
        if measured.coco:
            check_ap(draft.name, measured.coco["AP"], self.reference_ap, precision)
        return dataclasses.replace(measured, gap=gap)

    def _measure(self, name: str, path: Path, backend: Backend, framing: Framing) -> Measured:
        megabytes = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path])) / 1e6
        if not self.samples:
            return Measured(name, megabytes)
        return Measured(
            name, megabytes, None, self.samples.score(backend, framing), self.samples.latency(backend, framing)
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
