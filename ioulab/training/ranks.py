"""The processes of a run that torchrun started. With one process, each method here does nothing."""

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
import torch.distributed as dist
from torch import Tensor

from ioulab.concurrency import quietly
from ioulab.devices import several_devices
from ioulab.errors import IoULabError

T = TypeVar("T")
LONGEST_WAIT = timedelta(hours=6)  # for the first rank, which may be downloading a dataset
LOST_PEER = re.compile("(?i)(closed|reset) by (remote )?peer|remote process exited|broken pipe")


@dataclass(frozen=True)
class Ranks:
    own: int = 0
    count: int = 1
    own_here: int = 0  # among those on this machine
    count_here: int = 1
    device: str | None = None  # of this rank, where there are several
    messages: Any = None  # the group that carries Python objects, on the CPU

    @property
    def is_first(self) -> bool:
        """The one that writes and speaks."""
        return self.own == 0

    def share(self, count: int) -> range:
        """This rank's places among that many."""
        return range(self.own, count, self.count)

    def gather(self, value: T) -> list[T]:
        """Every rank's, in the ranks' order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.messages)
        return values

    def from_first(self, make: Callable[[], T]) -> T:
        """Only the first rank makes it, so the others need not see its files."""
        carrier: list[Any] = [make() if self.is_first else None]
        if self.count > 1:
            dist.broadcast_object_list(carrier, 0, self.messages)
        value: T = carrier[0]
        return value

    @contextlib.contextmanager
    def one_per_machine_first(self) -> Iterator[None]:
        """The others then find what it has downloaded and cached, and never repeat its errors."""
        if self.own_here:
            self.gather(None)
        yield
        if not self.own_here:
            self.gather(None)

    def check_alike(self, read: Callable[[], Mapping[str, object]]) -> None:
        """Each machine reads its own copies of the files. Ranks that disagreed would hang, or score nonsense."""
        first, *others = self.gather(read() if self.count > 1 else {})
        for rank, other in enumerate(others, 1):
            for key in (key for key in first if first[key] != other[key]):
                raise IoULabError(f"rank {rank} has read another {key} than rank 0. Give every machine the same files.")

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place."""
        if self.count > 1 and tensors:
            joined = torch.cat([tensor.flatten().float() for tensor in tensors])
            dist.all_reduce(joined)
            for tensor, part in zip(
                tensors, (joined / self.count).split([one.numel() for one in tensors]), strict=True
            ):
                tensor.copy_(part.view_as(tensor))


ALONE = Ranks()


def is_launched() -> bool:
    return int(os.getenv("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def needs_launching(devices: str | None) -> bool:
    return "," in (devices or "") and not is_launched()


@contextlib.contextmanager
def joined(devices: str | None) -> Iterator[Ranks]:
    """`devices` is what --device gave."""
    if not is_launched():
        yield ALONE
        return
    own_here, count_here = int(os.environ["LOCAL_RANK"]), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    device = _own_device(devices, own_here, count_here)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        messages = _open_groups(backend_for(device))
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), own_here, count_here, str(device), messages)
        with contextlib.nullcontext() if ranks.is_first else quietly():
            yield ranks
        ranks.gather(None)  # none leaves while another still listens
    except RuntimeError as error:
        rank = os.environ["RANK"]
        if LOST_PEER.search(str(error)):
            raise IoULabError(f"another process of this run has stopped, so rank {rank} stops too.") from None
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            raise IoULabError(f"rank {rank} cannot exchange data with the others: {error}") from None
        raise


def backend_for(device: torch.device) -> str:
    """Return NCCL for GPUs where torch has it, which it does not on Windows, and Gloo otherwise."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


@functools.cache
def _open_groups(backend: str) -> Any:
    """Once in a process: a group that is made a second time finds the first one's addresses, and hangs."""
    if not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.new_group(backend="gloo", timeout=LONGEST_WAIT)


def _own_device(names: str | None, own_here: int, count_here: int) -> torch.device:
    devices = several_devices(None if names == "cuda" and torch.cuda.is_available() else names)
    if devices[0].type != "cuda":
        if names == "mps":
            raise IoULabError("--device mps trains in one process. Start it without torchrun.")
        return torch.device("cpu")
    if len(devices) < count_here:
        raise IoULabError(
            f"{count_here} processes need a GPU each, and there are {len(devices)}. See --nproc-per-node and --device."
        )
    return devices[own_here]
