"""TorchScript files, ours and YOLOv5's."""

import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ioulab.checkpoints.metadata import OWN_KEY, ExportMeta
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.backends.base import ExportBackend, warn_that_half_is_ignored
from ioulab.inference.backends.torch_threads import TorchThreads, device_lock, max_parallel_batches
from ioulab.system.devices import choose_device, describe_device, network_input

CONFIG = "config.txt"  # YOLOv5's name for the metadata


def require_torchscript() -> None:
    """Raise if this release of torch has no TorchScript."""
    if not hasattr(torch.jit, "load"):
        raise IoULabError(
            f"torch {torch.__version__} no longer writes or runs TorchScript. "
            "Export the checkpoint with --include onnx, or install torch 2.14."
        )


def traced_device(path: Path) -> str | None:
    """Return the device that the file's code names, if any. Such a file runs nowhere else.

    A trace keeps the device of each tensor made with `device=`, which a plugin's block or an older export may do.
    """
    with zipfile.ZipFile(path) as archive:
        code = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".py"))
    found = re.search(rb'torch\.device\("([\w:]+)"\)', code)
    return found[1].decode() if found else None


class TorchScriptBackend(ExportBackend):
    """Runs a TorchScript file on any device, or on the one that its code names."""

    def __init__(self, path: Path, device: str | None, half: bool, threads: int | None = None) -> None:
        require_torchscript()
        extras = {CONFIG: ""}
        try:
            self.device = _device_for(path, device)
            with warnings.catch_warnings(), device_lock(self.device):
                warnings.simplefilter("ignore")  # torch discourages the format
                self.module = torch.jit.load(path, self.device, extras).eval()
            config = json.loads(extras[CONFIG])
            dynamic = json.loads(config.get(OWN_KEY, "{}")).get("dynamic")
            shape = (None, 3, None, None) if dynamic else config.get("shape", ())
        except IoULabError:
            raise
        except (RuntimeError, ValueError, KeyError, AttributeError, zipfile.BadZipFile):
            raise IoULabError(f"{path} is damaged, or is not a TorchScript export of IoULab or YOLOv5.") from None
        super().__init__(path, ExportMeta.read(path, config, shape, None))
        self.dtype = next(self.module.parameters(), torch.zeros(0)).dtype
        self.torch_threads = TorchThreads(threads)
        self.threads = self.torch_threads.count
        self.max_parallel_batches = max_parallel_batches()
        self.is_on_cpu = self.device.type == "cpu"
        self.description = f"TorchScript, {describe_device(self.device)}"
        if half and self.dtype is torch.float32:
            warn_that_half_is_ignored()

    def share_cores(self, parallel_batches: int) -> None:
        self.torch_threads.take_share(parallel_batches)

    def run(self, pixels: Pixels) -> Any:
        return self.torch_threads.run(lambda: self._run(pixels))

    @torch.inference_mode()
    def _run(self, pixels: Pixels) -> Any:
        # Optimised, it would profile and compile again for each shape.
        with device_lock(self.device), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            outputs = self.module(network_input(torch.from_numpy(pixels), self.device, self.dtype))
            output, *further_outputs = _tensors_in(outputs)
            self.check_further_outputs([further.ndim for further in further_outputs])
            return output.cpu().numpy()


def _device_for(path: Path, asked: str | None) -> torch.device:
    traced = traced_device(path)
    if traced is None:
        return choose_device(asked)
    if asked is not None and torch.device(asked).type != torch.device(traced).type:
        raise IoULabError(f"--device {asked}: {path} was traced for {traced}, and runs only there. Export it again.")
    try:
        return choose_device(traced)
    except IoULabError:
        raise IoULabError(f"{path} was traced for {traced}, which this machine lacks. Export it again.") from None


def _tensors_in(outputs: Any) -> list[Any]:
    if isinstance(outputs, tuple | list):
        return [tensor for output in outputs for tensor in _tensors_in(output)]
    return [outputs]
