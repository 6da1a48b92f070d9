"""From what --weights names, a checkpoint or an export, to a predictor. Each runtime is imported only if it is used."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.card import Card, ExportCard
from ioulab.errors import IoULabError, suggestion
from ioulab.files import EXPORT_ENDINGS, export_format
from ioulab.framing import Framing
from ioulab.inference.backend import Backend, ExportBackend
from ioulab.inference.predictor import Predictor
from ioulab.options.inference import InferenceOptions
from ioulab.utils.nms import Selection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    path: Path
    card: Card
    backend: Backend

    def training_data(self) -> Path | None:
        """An export does not name it, but its checkpoint may lie beside it."""
        if not isinstance(self.card, ExportCard):
            return self.card.data
        from ioulab.checkpoint import load_model

        path = self.path.absolute().parent if self.path.suffix == ".xml" else self.path.absolute()
        stems = [path.name.removesuffix(ending) for ending in EXPORT_ENDINGS.values() if path.name.endswith(ending)]
        checkpoints = [path.with_name(f"{stem}.pt") for stem in stems]
        return next((load_model(checkpoint).data for checkpoint in checkpoints if checkpoint.is_file()), None)

    def predictor(self, options: InferenceOptions, sides: Sequence[int], selection: Selection) -> Predictor:
        """`sides` is what --imgsz gave."""
        card, usual = self.card, self.card.framing
        if usual.fills_frame:
            framing = self._fixed_framing(usual, options, sides)
        else:
            framing = usual.changed(sides, options.tile, self.backend.stride)
        if framing.tile and not card.tile and not sides:
            log.info(
                "Tiles run at full resolution, but the model learnt from whole images resized to %d px. If that shrank "
                "them, shrink each tile alike: give --imgsz as %d x %d / their longer side.",
                card.image_size,
                framing.tile,
                card.image_size,
            )
        return Predictor(self.backend, framing, selection, options.augment, options.max_det)

    def _fixed_framing(self, usual: Framing, options: InferenceOptions, sides: Sequence[int]) -> Framing:
        # YOLOv5's users repeat the longer side, as its own exports need.
        same = usual.frame[::-1] if list(sides) == [max(usual.frame)] else sides
        framing = usual.changed(same, options.tile, self.backend.stride)
        if options.augment or framing.frame != usual.frame:
            advice = "Leave --augment out" if options.augment else "Leave --imgsz out"
            if not (options.augment or sides):
                advice = f"To resize each tile to that, add --imgsz {max(usual.frame)}"
            size = f"{usual.frame[1]} x {usual.frame[0]} pixels (height x width)"
            raise IoULabError(f"{self.path} takes only {size}. {advice}, or export it with --dynamic.")
        return dataclasses.replace(usual, tile=framing.tile)


def open_weights(path: Path, device: str | None, half: bool) -> Weights:
    if export_format(path):
        backend = open_export(path, device, half)
        return Weights(path, backend.card, backend)
    from ioulab.checkpoint import load_model
    from ioulab.devices import choose_device
    from ioulab.inference.torch_backend import TorchBackend

    model = load_model(path)
    return Weights(path, model, TorchBackend(model.network, choose_device(device), half))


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
        from ioulab.inference.onnx_backend import OnnxBackend

        return OnnxBackend(path, device, half)
    if kind == "openvino":
        from ioulab.inference.openvino_backend import OpenVinoBackend

        return OpenVinoBackend(path, device, half)
    from ioulab.inference.torchscript_backend import TorchScriptBackend

    return TorchScriptBackend(path, device, half)


def exports_beside(checkpoint: Path) -> list[Path]:
    paths = (checkpoint.with_name(checkpoint.stem + ending) for ending in EXPORT_ENDINGS.values())
    return [] if export_format(checkpoint) else [path for path in paths if path.exists()]
