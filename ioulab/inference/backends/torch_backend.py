"""Running a torch network for inference."""

import logging
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ioulab.imaging.images import Pixels
from ioulab.inference.backends.base import Backend
from ioulab.inference.backends.cpu_kernels import pack_convolutions
from ioulab.inference.backends.torch_threads import TorchThreads, device_lock, max_parallel_batches
from ioulab.models.network import Network
from ioulab.system.devices import describe_device, half_type, memory_format, network_input
from ioulab.utils.boxes import Candidates, Size

log = logging.getLogger(__name__)


class TorchBackend(Backend):
    """Runs a fused copy of a torch network on any device."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        half: bool = False,
        nms_free: bool = False,
        threads: int | None = None,
    ) -> None:
        self.source = network
        self.is_nms_free = nms_free
        self.device = device
        self.dtype = half_type(device) if half else torch.float32
        if half and self.dtype is torch.float32:
            log.warning("--half: this CPU has no fast 16-bit type, so the network runs in float32.")
        with device_lock(device):
            fused = network.fused(nms_free)
            self.network: Network = fused.to(device, self.dtype, memory_format=memory_format(device))  # type: ignore[call-overload]
        if device.type == "cpu":
            pack_convolutions(self.network)
        self.stride = network.stride
        self.torch_threads = TorchThreads(threads)
        self.threads = self.torch_threads.count
        self.max_parallel_batches = max_parallel_batches()
        self.is_on_cpu = device.type == "cpu"
        self.description = describe_device(device)

    def without_nms(self) -> Backend:
        return TorchBackend(
            self.source, self.device, self.dtype is not torch.float32, nms_free=True, threads=self.torch_threads.asked
        )

    def share_cores(self, parallel_batches: int) -> None:
        self.torch_threads.take_share(parallel_batches)

    def forward(self, pixels: Pixels) -> Tensor:
        """Return the head's raw predictions for (batch, height, width, 3) uint8 pixels."""
        return self.torch_threads.run(lambda: self._forward(pixels))

    def candidates(self, raw: Tensor, input_size: Size, confidence: float) -> list[Candidates]:
        return self.torch_threads.run(lambda: self._candidates(raw, input_size, confidence))

    @torch.inference_mode()
    def _forward(self, pixels: Pixels) -> Tensor:
        with device_lock(self.device):
            raw: Tensor = self.network(network_input(torch.from_numpy(pixels), self.device, self.dtype))
        return raw

    @torch.inference_mode()
    def _candidates(self, raw: Tensor, input_size: Size, confidence: float) -> list[Candidates]:
        with device_lock(self.device):
            found = self.network.head.candidates(raw, input_size, confidence)
            image_indices, boxes, scores = (tensor.cpu().numpy() for tensor in found)
        starts = np.searchsorted(image_indices, range(len(raw) + 1))
        return [Candidates(boxes[start:end], scores[start:end]) for start, end in pairwise(starts)]
