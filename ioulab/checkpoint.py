"""Checkpoints: tensors and plain values only, with all that is needed to use them."""

from __future__ import annotations

import dataclasses
import io
import logging
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ioulab import __version__
from ioulab.errors import IoULabError, suggestion
from ioulab.files import write_atomically
from ioulab.models.network import Network
from ioulab.models.spec import parse_spec
from ioulab.options import TRAINING_RUNS

log = logging.getLogger(__name__)
FORMAT_KEY, FORMAT_VERSION = "ioulab_format", 1


@dataclass(frozen=True)
class Model:
    """A network, and what it was trained for."""

    network: Network
    names: tuple[str, ...]
    image_size: int
    loss: str  # its label, such as "v5 eiou"
    data: Path | None  # the dataset, where it was during training


def save_checkpoint(paths: list[Path], model: Model, run: dict[str, Any]) -> None:
    """`run` is the training run's own record: plain values and tensors."""
    layout = model.network.head.layout
    content = {
        FORMAT_KEY: FORMAT_VERSION,
        "written_by": __version__,
        "yaml": model.network.spec.document,
        "tensors": model.network.state_dict(),
        "anchors": layout.anchors,
        "decode": layout.decode,
        "names": list(model.names),
        "image_size": model.image_size,
        "loss": model.loss,
        "data": str(model.data) if model.data else None,
        "run": run,
    }
    torch.save(content, buffer := io.BytesIO())
    for path in paths:
        write_atomically(path, buffer.getvalue())


def load_model(path: Path) -> Model:
    return model_of(read_checkpoint(path), path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        near = suggestion(path.name, [file.name for file in path.parent.glob("*.pt")])
        raise IoULabError(f"checkpoint not found: {path}.{near} Give a .pt file, such as a run's weights/best.pt.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, IndexError, KeyError, OSError):
        content = None
    if not isinstance(content, dict) or FORMAT_KEY not in content:
        raise IoULabError(f"{path} is damaged, or is not an IoULab checkpoint. Give a run's weights/best.pt.")
    if content[FORMAT_KEY] > FORMAT_VERSION:
        raise IoULabError(f"{path} was written by IoULab {content['written_by']}, a later release. Upgrade to open it.")
    return content


def model_of(content: dict[str, Any], path: Path) -> Model:
    with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random numbers alone
        network = Network(parse_spec(content["yaml"], str(path)), len(content["names"]), content["decode"])
    network.head.layout = dataclasses.replace(network.head.layout, anchors=content["anchors"])
    network.load_state_dict(content["tensors"])
    data = Path(content["data"]) if content["data"] else None
    return Model(network, tuple(content["names"]), content["image_size"], content["loss"], data)


def latest_weights(name: str = "best.pt") -> Path:
    found = list(TRAINING_RUNS.glob(f"*/weights/{name}"))
    if not found:
        raise IoULabError(f"no run in {TRAINING_RUNS} has weights/{name}. Train a model first, or name a checkpoint.")
    latest = max(found, key=lambda path: path.stat().st_mtime_ns)
    log.info("Using the latest run's %s", latest)
    return latest
