"""The processes of a run that torchrun started. With one process, each method here does nothing."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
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
LOST_PEER = re.compile("(?i)gloo|nccl|by peer")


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
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        messages = dist.new_group(backend="gloo", timeout=LONGEST_WAIT)
        ranks = Ranks(dist.get_rank(), dist.get_world_size(), own_here, count_here, str(device), messages)
        with contextlib.nullcontext() if ranks.is_first else quietly():
            yield ranks
        ranks.gather(None)  # none leaves while another still listens
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or LOST_PEER.search(str(error)):
            raise IoULabError(
                f"another process of this run has stopped, so rank {dist.get_rank()} stops too."
            ) from None
        raise
    dist.destroy_process_group()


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
