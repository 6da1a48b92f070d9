"""From what --weights names, a checkpoint or an export, to a predictor. Each runtime is imported only if it is used."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.checkpoints.metadata import ExportMeta, ModelMeta
from ioulab.config.options.inference import InferenceOptions
from ioulab.errors import IoULabError, suggestion
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import Backend, ExportBackend
from ioulab.inference.predictor import Predictor
from ioulab.system.files import EXPORT_ENDINGS, export_format
from ioulab.utils.nms import NmsConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    path: Path
    meta: ModelMeta
    backend: Backend

    def training_data(self) -> Path | None:
        """An export does not name it, but its checkpoint may lie beside it."""
        if not isinstance(self.meta, ExportMeta):
            return self.meta.data
        from ioulab.checkpoints.checkpoint import load_checkpoint

        path = self.path.absolute().parent if self.path.suffix == ".xml" else self.path.absolute()
        stems = [path.name.removesuffix(ending) for ending in EXPORT_ENDINGS.values() if path.name.endswith(ending)]
        checkpoints = [path.with_name(f"{stem}.pt") for stem in stems]
        return next((load_checkpoint(checkpoint).data for checkpoint in checkpoints if checkpoint.is_file()), None)

    def predictor(self, options: InferenceOptions, sides: Sequence[int], nms_config: NmsConfig) -> Predictor:
        """`sides` is what --imgsz gave."""
        meta, usual = self.meta, self.meta.geometry
        if usual.fills_frame:
            geometry = self._fixed_framing(usual, options, sides)
        else:
            geometry = usual.changed(sides, options.tile, self.backend.stride)
        if geometry.tile and not meta.tile and not sides:
            log.info(
                "Tiles run at full resolution, but the model learnt from whole images resized to %d px. If that shrank "
                "them, shrink each tile alike: give --imgsz as %d x %d / their longer side.",
                meta.image_size,
                geometry.tile,
                meta.image_size,
            )
        return Predictor(self.backend, geometry, nms_config, options.augment, options.max_det)

    def _fixed_framing(self, usual: InputGeometry, options: InferenceOptions, sides: Sequence[int]) -> InputGeometry:
        # YOLOv5's users repeat the longer side, as its own exports need.
        same = usual.frame[::-1] if list(sides) == [max(usual.frame)] else sides
        geometry = usual.changed(same, options.tile, self.backend.stride)
        if options.augment or geometry.frame != usual.frame:
            advice = "Leave --augment out" if options.augment else "Leave --imgsz out"
            if not (options.augment or sides):
                advice = f"To resize each tile to that, add --imgsz {max(usual.frame)}"
            size = f"{usual.frame[1]} x {usual.frame[0]} pixels (height x width)"
            raise IoULabError(f"{self.path} takes only {size}. {advice}, or export it with --dynamic.")
        return dataclasses.replace(usual, tile=geometry.tile)


def open_model(path: Path, device: str | None, half: bool) -> LoadedModel:
    if export_format(path):
        backend = open_export(path, device, half)
        return LoadedModel(path, backend.meta, backend)
    from ioulab.checkpoints.checkpoint import load_checkpoint
    from ioulab.inference.backends.torch_backend import TorchBackend
    from ioulab.system.devices import choose_device

    model = load_checkpoint(path)
    return LoadedModel(path, model, TorchBackend(model.network, choose_device(device), half))


def open_export(path: Path, device: str | None, half: bool = False) -> ExportBackend:
    if not path.exists():
        near = suggestion(path.name, [file.name for file in path.parent.glob("*")])
        raise IoULabError(f"model not found: {path}.{near} export writes it beside the checkpoint.")
    backend = _backend_for(path, device, half)
    if backend.is_foreign:
        backend.try_out()
    return backend


def _backend_for(path: Path, device: str | None, half: bool) -> ExportBackend:
    kind = export_format(path)
    if kind == "onnx":
        from ioulab.inference.backends.onnx_backend import OnnxBackend

        return OnnxBackend(path, device, half)
    if kind == "openvino":
        from ioulab.inference.backends.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(path, device, half)
    from ioulab.inference.backends.torchscript_backend import TorchScriptBackend

    return TorchScriptBackend(path, device, half)


def exports_beside(checkpoint: Path) -> list[Path]:
    paths = (checkpoint.with_name(checkpoint.stem + ending) for ending in EXPORT_ENDINGS.values())
    return [] if export_format(checkpoint) else [path for path in paths if path.exists()]
