"""Choosing the batch size, the cache, the threads and compiling, where the user left them automatic."""

import logging

import torch
from torch import Tensor

from ioulab.config.hyp import Hyp
from ioulab.config.options.training import RunOptions
from ioulab.datasets import shapes
from ioulab.datasets.image_cache import Cache, ImageCache
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.network import PROBE_SIZE, Network
from ioulab.system.concurrency import default_workers
from ioulab.system.devices import free_memory
from ioulab.system.machine import cores, free_ram
from ioulab.training.ddp import DistContext
from ioulab.training.spec import MULTI_SCALE

log = logging.getLogger(__name__)
EPOCHS = 100
YOLOV5_BATCH = 16
SMALLEST_BATCH = 8
LARGEST_CPU_BATCH = 16
LARGEST_GPU_BATCH = 64
LARGEST_FITTED_BATCH = 256  # under --batch-size -1
LEAST_PER_RANK = 4  # images; BatchNorm's statistics are too rough on fewer
ENOUGH_STEPS = 1000  # with fewer, more steps are worth more than larger ones
RAM_CACHE_SHARE = 0.5  # of what is free
DEVICE_CACHE_SHARE = 0.3
COMPILE_FROM_PIXELS = 500_000 * 640**2


def choose_epochs(options: RunOptions) -> int:
    """Return --epochs, or the default for the user's data or for the drawn shapes."""
    return options.epochs or (EPOCHS if options.data else shapes.EPOCHS)


def choose_threads(options: RunOptions, dist: DistContext) -> int:
    """Return --threads, or this rank's share of the cores."""
    if options.threads:
        return options.threads
    if dist.world_size > 1:  # torchrun gives each rank one thread, whatever the cores
        return max(cores() // dist.local_world_size, 1)
    return min(torch.get_num_threads(), cores())


def cached_bytes(dataset: Dataset, geometry: InputGeometry) -> int:
    """Return the size of all the dataset's images once they are resized."""
    return sum(ImageCache(records, geometry).total_bytes for records in dataset.splits.values())


def ram_cache_limit(processes: int = 1) -> int:
    """Return the bytes of images that each of that many processes may keep in memory."""
    return int(RAM_CACHE_SHARE * free_ram() / processes)


def choose_cache(image_bytes: int, device: torch.device) -> Cache:
    """Keep the resized images on a GPU that has room to spare, and otherwise in memory."""
    if device.type == "cuda" and image_bytes < DEVICE_CACHE_SHARE * free_memory(device):
        return "device"
    return "ram"


def choose_workers(cache: Cache, image_bytes: int, device: torch.device, dist: DistContext) -> int:
    """Return the number of threads that prepare batches."""
    # From memory a CPU prepares a batch in a small part of a step, and threads would only fight the network for cores.
    if device.type == "cpu" and cache == "ram" and image_bytes <= ram_cache_limit(dist.local_world_size):
        return 0
    return max(min(default_workers(), cores() // dist.local_world_size), 1)


def choose_compile(flag: str | None, shapes_vary: bool, would_repay: bool) -> bool:
    """Return what --compile asks for. With no flag, compile where that repays its time."""
    if flag == "on" and shapes_vary:
        raise IoULabError("--compile needs one input shape, and --rect and --multi-scale vary it. Leave one out.")
    if flag:
        return flag == "on"
    return would_repay and not shapes_vary


def memory_beside_cache(device: torch.device, cache: Cache, image_bytes: int, dist: DistContext) -> int:
    """Return the bytes that one rank has left on its device for activations, once the images are cached."""
    free = free_memory(device)
    if device.type == "cpu":
        free //= dist.local_world_size
    if cache == "device" and image_bytes >= free:
        raise IoULabError(
            f"the resized images take {image_bytes / 1e9:.1f} GB, more than the device has free. Use --cache ram."
        )
    if cache == "device":
        return free - image_bytes
    if cache == "ram" and device.type == "cpu":
        return free - min(image_bytes, ram_cache_limit(dist.local_world_size))
    return free


def activation_bytes(network: Network, image_size: int, multi_scale: bool, precision: str) -> float:
    """Return what the backward pass keeps of one image at the run's largest size. A step needs somewhat more."""
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.eval()(torch.zeros(1, 3, PROBE_SIZE, PROBE_SIZE))
    network.train()
    values = sum(tensor.numel() for tensor in saved.values())
    side = image_size * MULTI_SCALE[1] if multi_scale else image_size
    return float(values * (side / PROBE_SIZE) ** 2 * getattr(torch, precision).itemsize)


def choose_batch_size(
    given: int | None, hyp: Hyp, images: int, epochs: int, limit: int, device: torch.device, world_size: int
) -> int:
    """Return the total batch size. `limit` is the batch whose activations alone would fill the devices."""
    comfortable = max(limit // 2, 1)
    if given == -1 and device.type == "cuda":
        return min(comfortable, LARGEST_FITTED_BATCH * world_size, max(images, world_size))
    if given == -1:
        log.info("--batch-size -1 fits the batch to a CUDA device. On %s the recipe chooses it.", device.type)
    elif given and given > limit:
        # Linux kills a process that overfills its memory, with no error to explain why.
        raise IoULabError(
            f"a batch of {given} would run out of memory. Lower --batch-size to {comfortable}, or lower --imgsz."
        )
    elif given:
        return given
    wanted = YOLOV5_BATCH if hyp.recipe.recipe == "yolov5" else _fast_batch_size(images * epochs, device, world_size)
    return min(max(wanted, LEAST_PER_RANK * world_size), comfortable)


def _fast_batch_size(samples: int, device: torch.device, world_size: int) -> int:
    """Double the smallest batch for as long as the run keeps enough steps."""
    largest = LARGEST_CPU_BATCH if device.type == "cpu" else LARGEST_GPU_BATCH * world_size
    size = SMALLEST_BATCH
    while size < largest and samples >= 2 * size * ENOUGH_STEPS:
        size *= 2
    return size


def check_ranks(batch_size: int, sync_bn: bool, device: torch.device, world_size: int) -> None:
    """Refuse settings that cannot work on that many ranks."""
    if batch_size < world_size:
        raise IoULabError(
            f"a batch of {batch_size} cannot be shared by {world_size} processes. --batch-size is the total."
        )
    if sync_bn and world_size > 1 and device.type != "cuda":
        raise IoULabError("--sync-bn works on GPUs only. Leave it out.")
