"""Checkpoints: tensors and plain values only, with all that is needed to use them."""

from __future__ import annotations

import io
import logging
import pickle
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ioulab import __version__
from ioulab.checkpoints import yolov5 as yolov5_checkpoint
from ioulab.checkpoints.metadata import YOLOV5_LOSS, ModelMeta
from ioulab.errors import IoULabError, check_format, suggestion
from ioulab.models.network import Network
from ioulab.models.registry import BLOCKS
from ioulab.models.spec import parse_model_spec
from ioulab.system.download import download, mirrored
from ioulab.system.files import export_format, write_atomically
from ioulab.utils.head_spec import as_anchors

log = logging.getLogger(__name__)
FORMAT_KEY, FORMAT_VERSION = "ioulab_format", 1
RELEASES = "https://github.com/ultralytics/yolov5/releases/download/v7.0/"
OFFICIAL_RELEASE = re.compile(r"yolov5[nsmlx]6?\.pt")


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ModelMeta):
    network: Network


def save_checkpoint(path: Path, model: Checkpoint, run: dict[str, Any]) -> None:
    """`run` is the training run's own record: plain values and tensors."""
    layout = model.network.head.spec
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "written_by": __version__,
        "yaml": model.network.spec.document,
        "plugin_blocks": model.network.plugin_blocks(),
        "tensors": stored_state_dict(model.network),
        "anchors": layout.anchors,
        "decode": layout.decode,
        "names": list(model.names),
        "image_size": model.image_size,
        "tile": model.tile,
        "loss": model.loss,
        "data": str(model.data) if model.data else None,
        "run": run,
    }
    buffer = io.BytesIO()
    torch.save(_on_cpu(content), buffer)
    write_atomically(path, buffer.getvalue())


def stored_state_dict(network: Network) -> dict[str, torch.Tensor]:
    """Return the network's state dict under the keys that checkpoints use, in which the layers are `rows`."""
    return {re.sub(r"^layers\.", "rows.", key): tensor for key, tensor in network.state_dict().items()}


def load_stored_state_dict(network: Network, tensors: dict[str, torch.Tensor]) -> None:
    """Load what `stored_state_dict` returned."""
    network.load_state_dict({re.sub(r"^rows\.", "layers.", key): tensor for key, tensor in tensors.items()})


def _on_cpu(value: Any) -> Any:
    """Move every tensor in nested containers to the CPU, so that the file opens on a machine with no GPU."""
    if isinstance(value, torch.Tensor):
        return value.cpu()
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_on_cpu(item) for item in value)
    return value


def is_intact(path: Path) -> bool:
    """Tell whether a checkpoint is whole and matches its own checksums, which torch.load does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to write none
                    with archive.open(entry) as member:
                        while member.read(1 << 22):
                            pass
    except PermissionError:
        raise
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        return False
    return True


def _holds_torchscript(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def load_checkpoint(path: Path) -> Checkpoint:
    """From a checkpoint of ours or of YOLOv5's."""
    return rebuild_checkpoint(read_checkpoint_dict(path), path)


def _refuse_other_files(path: Path) -> None:
    """Name the mistake if the path is missing, or is plainly another kind of model."""
    if path.exists() and export_format(path):
        raise IoULabError(f"{path} is an export, which only val and detect take. Give the .pt checkpoint.")
    if not path.is_file():
        near = suggestion(path.name, [file.name for file in path.parent.glob("*.pt")])
        raise IoULabError(f"checkpoint not found: {path}.{near} Give a .pt file, such as a run's weights/best.pt.")
    if path.suffix == ".bin" and path.with_suffix(".xml").exists():
        raise IoULabError(f"{path} is half of an OpenVINO model. Give its folder, or the .xml beside it.")
    if path.suffix in (".engine", ".tflite", ".pb", ".mlmodel", ".weights"):
        raise IoULabError(f"{path}: {path.suffix} models are not read. Give the .pt checkpoint, or an ONNX export.")


def read_checkpoint_dict(path: Path) -> dict[str, Any]:
    if not path.exists() and OFFICIAL_RELEASE.fullmatch(path.name):
        log.info("Downloading YOLOv5's %s. Its makers' copyleft licence applies to it, and not IoULab's.", path.name)
        download(mirrored(RELEASES + path.name), path)
    _refuse_other_files(path)
    damaged = IoULabError(f"{path} is damaged, or is not a checkpoint of IoULab or YOLOv5. Copy or download it again.")
    if not is_intact(path):
        raise damaged
    if _holds_torchscript(path):
        raise IoULabError(
            f"{path} is a TorchScript export, which holds code, and a checkpoint never runs code. "
            f"If you trust it, rename it to {path.with_suffix('.torchscript').name} for val or detect."
        )
    try:
        content = yolov5_checkpoint.load_inert(path)
    except (IoULabError, PermissionError):
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, IndexError, KeyError, OSError):
        content = None
    if not yolov5_checkpoint.is_yolov5(content) and not (isinstance(content, dict) and FORMAT_KEY in content):
        raise damaged
    check_format(path, content.get(FORMAT_KEY, 0), FORMAT_VERSION, content.get("written_by"))
    return dict(content)


def rebuild_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    try:
        return _rebuild(content, path)
    except (KeyError, RuntimeError, TypeError, AttributeError):
        cause = "its plugin has changed since training" if content.get("plugin_blocks") else "it is damaged"
        raise IoULabError(f"the content of {path} does not fit its own model: {cause}. Restore that file.") from None


def _rebuild(content: dict[str, Any], path: Path) -> Checkpoint:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        if FORMAT_KEY not in content:
            network, names, image_size = yolov5_checkpoint.rebuild(content, path)
            return Checkpoint(names, image_size, YOLOV5_LOSS, None, network=network)
        for name, file in content["plugin_blocks"].items():
            if name not in BLOCKS:
                raise IoULabError(f"{path} needs the block {name}. If you trust {file}, add --plugin {file}.")
        spec = parse_model_spec(content["yaml"], str(path))
        network = Network(spec, len(content["names"]), content["decode"], as_anchors(content["anchors"]))
    load_stored_state_dict(network, content["tensors"])
    data = Path(content["data"]) if content["data"] else None
    return Checkpoint(
        tuple(content["names"]), content["image_size"], content["loss"], data, content["tile"], network=network
    )
