"""Choosing a device, its precision and its memory format."""

import gc
import logging
import os
import re
import shutil
import sys

import torch
from torch import Tensor

from ioulab.errors import IoULabError
from ioulab.system.machine import free_ram
from ioulab.system.tables import counted

log = logging.getLogger(__name__)
CHANNELS_LAST_VARIABLE = "IOULAB_CHANNELS_LAST"
INSTALL_PAGE = "https://pytorch.org/get-started/locally/"


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or the fastest one that works here."""
    if name is None:
        return _fastest_device()
    device = torch.device(name)
    if problem := why_unusable(device):
        raise IoULabError(f"--device {name}: {problem}")
    return device


def _fastest_device() -> torch.device:
    if torch.backends.mps.is_available():
        return torch.device("mps")
    problem = why_unusable(torch.device("cuda"))
    if problem is None:
        return torch.device("cuda")
    if torch.cuda.is_available() or _has_hidden_nvidia_gpu():
        log.warning("Using the CPU, because %s", problem)
    return torch.device("cpu")


def why_unusable(device: torch.device) -> str | None:
    """Say why torch cannot compute on the device and what to do, or return None if it can."""
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "torch sees no Apple GPU here. Use --device cpu, or leave it out."
    if device.type != "cuda":
        return None
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) < count:
        return _why_no_kernels(device)
    if not _has_hidden_nvidia_gpu():
        return f"torch sees {counted(count, 'CUDA device')} here. Use --device cpu, or leave it out."
    if torch.version.cuda is None:
        return (
            f"this machine has an NVIDIA GPU, but torch {torch.__version__} is built without CUDA. "
            f"Run 'pip uninstall torch', and install a CUDA build from {INSTALL_PAGE}"
        )
    return (
        f"this machine has an NVIDIA driver, but torch's CUDA {torch.version.cuda} finds no GPU through it. "
        f"Update the driver, or install a build for an older CUDA from {INSTALL_PAGE}"
    )


def _has_hidden_nvidia_gpu() -> bool:
    """Tell whether NVIDIA's driver is installed and torch sees no GPU, though the user has not turned them off."""
    turned_off = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not torch.cuda.is_available() and not turned_off and shutil.which("nvidia-smi") is not None


def _why_no_kernels(device: torch.device) -> str | None:
    """Say that the GPU is too old or too new for this build of torch, or return None if it has kernels for it."""
    capability = torch.cuda.get_device_capability(device)
    binaries = _capabilities_built_for("sm")
    ptx = _capabilities_built_for("compute")
    if not binaries and not ptx:  # ROCm names its architectures in another way
        return None
    # A binary runs on later minor versions of its own major version. The driver compiles PTX for any later GPU.
    has_binary = any(built[0] == capability[0] and built <= capability for built in binaries)
    has_ptx = any(built <= capability for built in ptx)
    if has_binary or has_ptx:
        return None
    major, minor = capability
    wanted = "a newer" if capability > max(binaries + ptx) else "an older"
    return (
        f"this build of torch has no kernels for the {torch.cuda.get_device_name(device)} (compute capability "
        f"{major}.{minor}). Install a build for {wanted} CUDA from {INSTALL_PAGE}"
    )


def _capabilities_built_for(prefix: str) -> list[tuple[int, int]]:
    """Return the (major, minor) of each of torch's architectures with the prefix: `sm_86` gives (8, 6)."""
    numbers = re.findall(rf"\b{prefix}_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return [divmod(int(number), 10) for number in numbers]


def several_devices(names: str | None) -> list[torch.device]:
    """Return the devices of a list such as 'cuda:0,cuda:1'. With no list, return every GPU, or the fastest device."""
    if names:
        return [choose_device(name) for name in names.split(",")]
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [gpu for gpu in gpus if not why_unusable(gpu)] or [choose_device(None)]


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the hardware computes in bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def training_precision(device: torch.device) -> str:
    """Return the name of the fastest precision for training on the device."""
    if has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" else "float32"


def half_type(device: torch.device) -> torch.dtype:
    """Return the dtype that --half means on the device. It is float32 on a CPU that has no fast 16-bit type."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def describe_device(device: torch.device, threads: int | None = None) -> str:
    """Return the device's name for the log, with the GPU's model or the CPU's thread count."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    if device.type == "cpu":
        return f"cpu ({counted(threads or torch.get_num_threads(), 'thread')})"
    return str(device)


def describe_machine(device: torch.device) -> str:
    """Return the model of the GPU or of the CPU, for a reader who is told a time."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities().get("cpu_name", "").strip() or "a CPU"
    if device.type == "cpu":
        return f"{processor} ({counted(torch.get_num_threads(), 'thread')})"
    return f"{processor} ({device.type})"


def free_memory(device: torch.device) -> int:
    """Return the bytes that a new run could use on the device."""
    if device.type != "cuda":
        return free_ram()
    release_gpu_memory()
    return int(torch.cuda.mem_get_info(device)[0])


def release_gpu_memory() -> None:
    """Free what torch's caching allocator keeps from earlier runs, because the driver counts it as used."""
    gc.collect()  # a finished run's tensors may still lie in reference cycles
    torch.cuda.empty_cache()


def memory_format(device: torch.device) -> torch.memory_format:
    """Return the layout of the network's weights and inputs on the device.

    Channels-last is faster on CPUs and CUDA. On MPS some backward passes fail with it, and with CUDA on Windows it
    has been reported to be several times slower.
    """
    is_safe = device.type == "cpu" or (device.type == "cuda" and sys.platform != "win32")
    wanted = os.getenv(CHANNELS_LAST_VARIABLE) or ("1" if is_safe else "0")
    if wanted not in ("0", "1"):
        raise IoULabError(f"{CHANNELS_LAST_VARIABLE} is {wanted!r}. Set it to 0 or 1, or remove it.")
    return torch.channels_last if wanted == "1" else torch.contiguous_format


def network_input(pixels: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Turn (batch, height, width, 3) uint8 into (batch, 3, height, width) in 0..1, in the device's layout."""
    on_device = pixels.to(device, non_blocking=device.type == "cuda")
    return on_device.permute(0, 3, 1, 2).to(dtype, memory_format=memory_format(device)).div_(255)
