"""Choosing a device and its number type."""

import torch
from torch import Tensor

from ioulab.errors import IoULabError
from ioulab.machine import free_ram
from ioulab.tables import counted


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise IoULabError(f"--device {name}: torch sees {found} CUDA devices here. Use --device cpu, or leave it out.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise IoULabError("--device mps: torch sees no Apple GPU here. Use --device cpu, or leave it out.")
    return device


def several_devices(names: str | None) -> list[torch.device]:
    """Those of a list such as 'cuda:0,cuda:1'; with none, every CUDA device, or else the fastest there is."""
    if names is None and torch.cuda.is_available():
        return [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    return [choose_device(name) for name in names.split(",")] if names else [choose_device(None)]


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def training_precision(device: torch.device) -> str:
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"


def half_type(device: torch.device) -> torch.dtype:
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def describe_device(device: torch.device, threads: int | None = None) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu ({counted(threads or torch.get_num_threads(), 'thread')})" if device.type == "cpu" else str(device)


def free_memory(device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_ram())


def network_input(pixels: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(batch, height, width, 3) uint8 to channels-last (batch, 3, height, width) in 0..1."""
    return pixels.to(device, non_blocking=device.type == "cuda").permute(0, 3, 1, 2).to(dtype).div_(255)
