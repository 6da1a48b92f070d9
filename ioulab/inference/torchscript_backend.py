"""TorchScript files, ours and YOLOv5's."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch

from ioulab.card import OWN_KEY, ExportCard
from ioulab.devices import choose_device, describe_device, network_input
from ioulab.errors import IoULabError
from ioulab.images import Pixels
from ioulab.inference.backend import ExportBackend, note_fixed_precision
from ioulab.inference.torch_backend import take_share_of_threads

CONFIG = "config.txt"  # YOLOv5's name for the metadata


class TorchScriptBackend(ExportBackend):
    def __init__(self, path: Path, device: str | None, half: bool) -> None:
        self.device, extras = choose_device(device), {CONFIG: ""}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch discourages the format
                self.module = torch.jit.load(path, self.device, extras).eval()
            config = json.loads(extras[CONFIG])
            dynamic = json.loads(config.get(OWN_KEY, "{}")).get("dynamic")
            shape = [None, 3, None, None] if dynamic else config.get("shape", [])
        except (RuntimeError, ValueError, KeyError):
            raise IoULabError(f"{path} is damaged, or is not a TorchScript export of IoULab or YOLOv5.") from None
        super().__init__(path, ExportCard.read(path, config, shape, None))
        self.dtype = next(self.module.parameters(), torch.zeros(0)).dtype
        self.threads, self.is_on_cpu = torch.get_num_threads(), self.device.type == "cpu"
        self.description = f"TorchScript, {describe_device(self.device)}"
        note_fixed_precision(half and self.dtype is torch.float32)

    def enter_lane(self, lanes: int) -> None:
        take_share_of_threads(self.threads, lanes)

    @torch.inference_mode()
    def run(self, pixels: Pixels) -> Any:
        # Or it would profile and compile again for each shape.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            rows = self.module(network_input(torch.from_numpy(pixels), self.device, self.dtype))[0]
        return rows.cpu().numpy()
