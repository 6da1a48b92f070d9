"""Writing and reading checkpoints. They hold only tensors and plain values, and all that is needed to use the model."""

from __future__ import annotations

import io
import pickle
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ioulab import __version__
from ioulab.checkpoints import ultralytics, yolov5
from ioulab.checkpoints.inert import NotAllowedError, load_inert
from ioulab.checkpoints.metadata import ModelMeta, stored_held_out
from ioulab.checkpoints.official import download_if_official
from ioulab.checkpoints.pickled_modules import pickled_model
from ioulab.errors import IoULabError, check_format, suggestion
from ioulab.models.heads.registry import head_kind
from ioulab.models.network import Network
from ioulab.models.registry import BLOCKS
from ioulab.models.spec import parse_model_spec
from ioulab.system.files import export_format, write_atomically
from ioulab.utils.head_spec import as_anchors

FORMAT_KEY = "ioulab_format"
FORMAT_VERSION = 1
READ_BYTES = 4 * 2**20
ALLOWED = re.compile(f"{yolov5.ALLOWED}|{ultralytics.ALLOWED}")


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ModelMeta):
    """A trained network, and what it was trained for."""

    network: Network


def save_checkpoint(path: Path, model: Checkpoint, run: dict[str, Any]) -> None:
    """Write a checkpoint atomically. `run` is the training run's own state, as plain values and tensors."""
    head_spec = model.network.head.spec
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "written_by": __version__,
        "yaml": model.network.spec.document,
        "plugin_blocks": model.network.plugin_blocks(),
        "tensors": stored_state_dict(model.network),
        "anchors": head_spec.anchors,
        "decode": head_spec.decode,
        "names": list(model.names),
        "image_size": model.image_size,
        "tile": model.tile,
        "loss": model.loss,
        "data": str(model.data) if model.data else None,
        "held_out": model.held_out,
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
                        while member.read(READ_BYTES):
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
    """Read a checkpoint of IoULab, YOLOv5 or Ultralytics, and build its network."""
    return rebuild_checkpoint(read_checkpoint_dict(path), path)


def stored_head(content: dict[str, Any]) -> str:
    """Return the name of the head in what `read_checkpoint_dict` returned, without building the network."""
    model = pickled_model(content)
    if model is None:
        return str(content.get("decode"))
    return ultralytics.HEAD if ultralytics.is_ultralytics(model) else yolov5.HEAD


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
    """Return a checkpoint's content, without running any code. An official model is downloaded if it is missing."""
    download_if_official(path)
    _refuse_other_files(path)
    if not is_intact(path):
        raise _damaged(path)
    if _holds_torchscript(path):
        raise IoULabError(
            f"{path} is a TorchScript export, which holds code, and a checkpoint never runs code. "
            f"If you trust it, rename it to {path.with_suffix('.torchscript').name} for val or detect."
        )
    content = _unpickle(path)
    is_ours = isinstance(content, dict) and FORMAT_KEY in content
    if not (is_ours or pickled_model(content)):
        raise _damaged(path)
    check_format(path, content.get(FORMAT_KEY, 0), FORMAT_VERSION, content.get("written_by"))
    return dict(content)


def _unpickle(path: Path) -> Any:
    try:
        return load_inert(path, ALLOWED)
    except NotAllowedError as error:
        if task := ultralytics.other_task(error.names):
            raise IoULabError(f"{path} is {task}. IoULab reads only detectors of upright boxes.") from None
        raise IoULabError(
            f"{path} was not opened: it names {', '.join(error.names)}, which is not on the allow-list. A checkpoint "
            "never runs code. IoULab reads its own checkpoints, and those with the stock detection modules of "
            "YOLOv5, YOLOv8, YOLO11 and YOLO26."
        ) from None
    except PermissionError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, IndexError, KeyError, OSError):
        raise _damaged(path) from None


def _damaged(path: Path) -> IoULabError:
    return IoULabError(
        f"{path} is damaged, or is not a checkpoint of IoULab, YOLOv5 or Ultralytics. Copy or download it again."
    )


def rebuild_checkpoint(content: dict[str, Any], path: Path) -> Checkpoint:
    """Build the network from what `read_checkpoint_dict` returned. The caller's random numbers are left alone."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _rebuild_ours(content, path) if FORMAT_KEY in content else _rebuild_pickled(content, path)
    except IoULabError:
        raise
    except (LookupError, RuntimeError, TypeError, AttributeError, ValueError):
        cause = "its plugin has changed since training" if content.get("plugin_blocks") else "it is damaged"
        raise IoULabError(f"the content of {path} does not fit its own model: {cause}. Restore that file.") from None


def _rebuild_pickled(content: dict[str, Any], path: Path) -> Checkpoint:
    model = pickled_model(content)
    assert model is not None
    rebuild = ultralytics.rebuild if ultralytics.is_ultralytics(model) else yolov5.rebuild
    network, meta = rebuild(model, content, path)
    return Checkpoint(**vars(meta), network=network)


def _rebuild_ours(content: dict[str, Any], path: Path) -> Checkpoint:
    head_kind(content["decode"], path)  # first, as the yaml of a later release's head may not parse either
    for name, file in content["plugin_blocks"].items():
        if name not in BLOCKS or not BLOCKS[name].plugin:
            raise IoULabError(f"{path} needs the block {name}. If you trust {file}, add --plugin {file}.")
    spec = parse_model_spec(content["yaml"], str(path))
    network = Network(spec, len(content["names"]), content["decode"], as_anchors(content["anchors"]))
    for name, file in network.plugin_blocks().items():
        if name not in content["plugin_blocks"]:
            raise IoULabError(f"{path} was trained with IoULab's own {name}, and {file} replaces that. Rename yours.")
    load_stored_state_dict(network, content["tensors"])
    return Checkpoint(
        names=tuple(content["names"]),
        image_size=content["image_size"],
        loss=content["loss"],
        data=Path(content["data"]) if content["data"] else None,
        tile=content["tile"],
        held_out=stored_held_out(content),
        network=network,
    )
