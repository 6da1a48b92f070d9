"""From what --weights names, a checkpoint or an export, to a predictor. Each runtime is imported only if it is used."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.checkpoints.metadata import ExportMeta, ModelMeta
from ioulab.config.operating_point import OperatingPoint
from ioulab.config.options.inference import DetectorOptions, InferenceOptions
from ioulab.datasets.held_out import Trained
from ioulab.errors import IoULabError, suggestion
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend, ExportBackend
from ioulab.inference.predictor import Predictor
from ioulab.schema import as_given
from ioulab.system.files import EXPORT_ENDINGS, export_format
from ioulab.utils.nms import NmsConfig

log = logging.getLogger(__name__)
ASKING_FOR_NMS = {"nms", "iou_thres", "agnostic_nms", "augment"}  # with none of these, final detections get no NMS


@dataclass(frozen=True)
class LoadedModel:
    """A checkpoint or an export, open in the back end that runs it."""

    path: Path
    meta: ModelMeta
    backend: Backend

    def training_data(self) -> Path | None:
        """Return the dataset that the model was trained on. For an export, ask the checkpoint beside it, if any."""
        return (self._checkpoint_beside() or self).meta.data

    def trained(self) -> Trained:
        """Return what tells the images that the model's run held out. For an older export, ask its checkpoint."""
        checkpoint = self._checkpoint_beside() if self.meta.held_out is None else None
        return checkpoint or Trained(self.path, self.meta)

    def _checkpoint_beside(self) -> Trained | None:
        if not isinstance(self.meta, ExportMeta):
            return None
        path = self.path.absolute().parent if self.path.suffix == ".xml" else self.path.absolute()
        for ending in EXPORT_ENDINGS.values():
            checkpoint = path.with_name(path.name.removesuffix(ending) + ".pt")
            if path.name.endswith(ending) and checkpoint.is_file():
                from ioulab.checkpoints.checkpoint import load_checkpoint

                return Trained(checkpoint, load_checkpoint(checkpoint))
        return None

    def predictor(
        self,
        options: InferenceOptions,
        sides: Sequence[int],
        nms_config: NmsConfig,
        max_parallel_batches: int | None = None,
    ) -> Predictor:
        """Return a predictor for this model. `sides` is what --imgsz gave."""
        meta = self.meta
        usual = meta.geometry
        if usual.fills_frame:
            geometry = self._fixed_geometry(usual, options, sides)
        else:
            geometry = usual.changed(sides, options.tile, self.backend.stride)
        if geometry.tile and not meta.tile and not sides:
            log.info(
                "Tiles run at full resolution, but the model was trained on whole images resized to %d px. If that "
                "shrank the images, shrink the tiles alike: give --imgsz as %d x %d / their longer side.",
                meta.image_size,
                geometry.tile,
                meta.image_size,
            )
        backend = self.backend.without_nms() if nms_config.method == "none" else self.backend
        if backend.is_nms_free and not options.given().keys() & ASKING_FOR_NMS:
            nms_config = dataclasses.replace(nms_config, method="none")
        return Predictor(backend, geometry, nms_config, options.augment, options.max_det, max_parallel_batches)

    def detection_predictor(
        self, options: DetectorOptions, classes: tuple[int, ...] | None, point: OperatingPoint | None = None
    ) -> Predictor:
        """Return the predictor that detect runs, which keeps only `classes`.

        It has the thresholds of `point`, if any. Their options then take the place of the defaults.
        """
        if point is None:
            return self.predictor(options, options.imgsz, options.nms_config(classes))
        try:
            options = as_given(type(options), {**point.options, **options.given()})
            nms_config = options.nms_config(classes).with_confidences(point.confidences)
            return self.predictor(options, options.imgsz, nms_config)
        except IoULabError as error:
            if not point.options:
                raise
            raise IoULabError(f"{error} The thresholds come with these options: {point.options_text}.") from None

    def _fixed_geometry(self, usual: InputGeometry, options: InferenceOptions, sides: Sequence[int]) -> InputGeometry:
        """Return the geometry of a fixed-size export, or refuse options that need another input size."""
        width, height = usual.frame
        if list(sides) == [max(width, height)]:  # YOLOv5's users repeat the longer side, as its own exports need
            sides = (height, width)
        geometry = usual.changed(sides, options.tile, self.backend.stride)
        if not options.augment and geometry.frame == usual.frame:
            return dataclasses.replace(usual, tile=geometry.tile)
        if options.augment:
            advice = "Leave --augment out"
        elif sides:
            advice = "Leave --imgsz out"
        else:
            advice = f"To resize each tile to that, add --imgsz {max(width, height)}"
        raise IoULabError(
            f"{self.path} takes only {height} x {width} pixels (height x width). {advice}, or export it with --dynamic."
        )


def open_model(path: Path, device: str | None, half: bool, threads: int | None = None) -> LoadedModel:
    """Open a checkpoint or an export on that device. With no number of threads, the runtime has all cores."""
    if export_format(path):
        backend = open_export(path, device, half, threads)
        return LoadedModel(path, backend.meta, backend)
    from ioulab.checkpoints.checkpoint import load_checkpoint
    from ioulab.inference.backends.torch_backend import TorchBackend
    from ioulab.system.devices import choose_device

    checkpoint = load_checkpoint(path)
    return LoadedModel(path, checkpoint, TorchBackend(checkpoint.network, choose_device(device), half, threads=threads))


def open_export(path: Path, device: str | None, half: bool = False, threads: int | None = None) -> ExportBackend:
    """Open an exported file in its runtime. Another program's file is refused unless it has a known layout."""
    if not path.exists():
        near = suggestion(path.name, [file.name for file in path.parent.glob("*")])
        raise IoULabError(f"model not found: {path}.{near} The export command writes it beside the checkpoint.")
    backend = _backend_for(path, device, half, threads)
    backend.check_foreign_file()
    return backend


def _backend_for(path: Path, device: str | None, half: bool, threads: int | None) -> ExportBackend:
    kind = export_format(path)
    if kind == "onnx":
        from ioulab.inference.backends.onnx_backend import OnnxBackend

        return OnnxBackend(path, device, half, threads=threads)
    if kind == "openvino":
        from ioulab.inference.backends.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(path, device, half, threads=threads)
    from ioulab.inference.backends.torchscript_backend import TorchScriptBackend

    return TorchScriptBackend(path, device, half, threads=threads)


def exports_beside(checkpoint: Path) -> list[Path]:
    """List the exports of a checkpoint that lie in its folder."""
    if export_format(checkpoint):
        return []
    paths = [checkpoint.with_name(checkpoint.stem + ending) for ending in EXPORT_ENDINGS.values()]
    return [path for path in paths if path.exists()]
