"""Training on several ranks with DistributedDataParallel (DDP), in processes that torchrun or --device 0,1 started."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ioulab.errors import IoULabError
from ioulab.models.backbone import Timm
from ioulab.models.network import Network
from ioulab.system.concurrency import quietly
from ioulab.system.devices import several_devices

T = TypeVar("T")
STORE_VARIABLE = "IOULAB_RANKS_STORE"  # the file through which the ranks of --device 0,1 meet
LONGEST_WAIT = timedelta(hours=6)  # for the main rank, which may be downloading a dataset
LOST_PEER = re.compile("(?i)(closed|reset) by (remote )?peer|remote process exited|broken pipe")


@dataclass(frozen=True)
class DistContext:
    """This process's place among the ranks, and their collective operations. With one process those do nothing."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    device: str | None = None  # of this rank, where there are several
    object_group: Any = None  # the process group that carries Python objects, on the CPU

    @property
    def is_main(self) -> bool:
        """Tell whether this is the rank that writes files and logs."""
        return self.rank == 0

    def shard(self, count: int) -> range:
        """Return this rank's indices among that many items."""
        return range(self.rank, count, self.world_size)

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value, self.object_group)
        return values

    def barrier(self) -> None:
        """Wait for all the other ranks."""
        self.all_gather(None)

    def broadcast(self, make: Callable[[], T]) -> T:
        """Call `make` on the main rank alone, and return its value on all. So the others need not see its files."""
        carrier: list[Any] = [make() if self.is_main else None]
        if self.world_size > 1:
            distributed.broadcast_object_list(carrier, 0, self.object_group)
        value: T = carrier[0]
        return value

    @contextlib.contextmanager
    def local_main_first(self) -> Iterator[None]:
        """Let one rank of each machine run the block first. The others then find what it has downloaded and cached."""
        if self.local_rank > 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()

    def check_same(self, values: Mapping[str, object]) -> None:
        """Refuse ranks that have read different copies of the files. They would hang, or give nonsense."""
        main_values, *others = self.all_gather(values)
        for rank, other_values in enumerate(others, 1):
            if differing := [key for key in main_values if main_values[key] != other_values[key]]:
                raise IoULabError(
                    f"rank {rank} has read another {differing[0]} than rank 0. Give every machine the same files."
                )

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in place."""
        if self.world_size == 1:
            return
        flat = torch.cat([tensor.flatten().float() for tensor in tensors])
        distributed.all_reduce(flat)
        means = (flat / self.world_size).split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view_as(tensor))


SINGLE_PROCESS = DistContext()


def is_under_torchrun() -> bool:
    """Tell whether this process is one of several ranks."""
    return int(os.getenv("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def needs_launching(devices: str | None) -> bool:
    """Tell whether --device lists several devices whose ranks are yet to be started."""
    return "," in (devices or "") and not is_under_torchrun()


@contextlib.contextmanager
def process_group(devices: str | None) -> Iterator[DistContext]:
    """Join the other ranks, if there are any. `devices` is what --device gave."""
    if not is_under_torchrun():
        yield SINGLE_PROCESS
        return
    local_rank = int(os.environ["LOCAL_RANK"])
    local_world_size = int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    device = device_of_rank(devices, local_rank, local_world_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        object_group = _open_groups(backend_for(device))
        dist = DistContext(
            distributed.get_rank(),
            distributed.get_world_size(),
            local_rank,
            local_world_size,
            str(device),
            object_group,
        )
        with contextlib.nullcontext() if dist.is_main else quietly():
            yield dist
        dist.barrier()  # no rank leaves while another still listens
    except RuntimeError as error:
        rank = os.environ["RANK"]
        if LOST_PEER.search(str(error)):
            raise IoULabError(f"another process of this run has stopped, so rank {rank} stops too.") from None
        if isinstance(error, distributed.DistError) or "gloo/transport" in str(error):
            raise IoULabError(f"rank {rank} cannot exchange data with the others: {error}") from None
        raise


def backend_for(device: torch.device) -> str:
    """Return NCCL for GPUs where torch has it, which it does not on Windows, and Gloo otherwise."""
    return "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"


@functools.cache
def _open_groups(backend: str) -> Any:
    """Open the groups once in a process. A group that is made again finds the first one's addresses, and hangs."""
    if not distributed.is_initialized():
        if path := os.getenv(STORE_VARIABLE):
            world_size = int(os.environ["WORLD_SIZE"])
            store = distributed.FileStore(path, world_size)  # type: ignore[attr-defined]
            distributed.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=world_size)
        else:
            distributed.init_process_group(backend)
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)


def device_of_rank(names: str | None, local_rank: int, local_world_size: int) -> torch.device:
    """Give each rank of a machine a GPU of its own, or give them all the CPU."""
    means_all_gpus = names == "cuda" and torch.cuda.is_available()
    devices = several_devices(None if means_all_gpus else names)
    if names == "mps":
        raise IoULabError("--device mps trains in one process. Start it without torchrun.")
    if devices[0].type != "cuda":
        return torch.device("cpu")
    if len(devices) < local_world_size:
        raise IoULabError(
            f"{local_world_size} processes need a GPU each, and there are {len(devices)}. "
            "See --nproc-per-node and --device."
        )
    return devices[local_rank]


def wrap_in_ddp(forward: nn.Module, network: Network, device: torch.device) -> nn.Module:
    """Wrap `forward`, which is the network, compiled or not. Every rank then has the main rank's weights."""
    # Our own blocks use all their weights at every step. Of other people's, that has to be found out each time.
    has_other_blocks = bool(network.plugin_blocks()) or any(isinstance(layer, Timm) for layer in network.layers)
    return DistributedDataParallel(
        forward,
        [device] if device.type == "cuda" else None,
        find_unused_parameters=has_other_blocks,
        bucket_cap_mb=4,  # the whole of a small network would fit the usual bucket, and wait for the last gradient
    )


def convert_to_sync_batchnorm(network: Network) -> None:
    """Replace every BatchNorm, the head's too, by one that sees the whole batch."""
    for index, layer in enumerate(network.layers):
        if isinstance(layer, Timm):  # its norms may hold an activation, which torch's conversion would drop
            from timm.layers.norm_act import convert_sync_batchnorm

            layer.body = convert_sync_batchnorm(layer.body)
        else:
            network.layers[index] = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    nn.SyncBatchNorm.convert_sync_batchnorm(network.head)
