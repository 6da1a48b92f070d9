"""Running a torch network for inference."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, pairwise
from threading import Thread
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ioulab.checkpoint import Model
from ioulab.concurrency import prefetch
from ioulab.devices import choose_device, half_type, network_input
from ioulab.framing import Framing
from ioulab.images import Pixels
from ioulab.inference.cpu_kernels import pack_convolutions
from ioulab.inference.predictor import Predictor
from ioulab.models.network import Network
from ioulab.options import InferenceOptions
from ioulab.utils.boxes import Floats, Size
from ioulab.utils.grid import grid_of
from ioulab.utils.nms import Selection

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")


class TorchBackend:
    def __init__(self, network: Network, device: torch.device, half: bool = False) -> None:
        self.device, self.dtype = device, half_type(device) if half else torch.float32
        if half and self.dtype is torch.float32:
            log.warning("--half: this CPU has no fast 16-bit type, so the network runs in float32.")
        self.network = network.fused().to(device, self.dtype)
        if device.type == "cpu":
            pack_convolutions(self.network)
        self.stride = network.stride
        self.most_lanes = 4  # batches in flight on a CPU; more would queue for the interpreter

    def batch_size(self, frame: Size) -> int:
        """A CPU is fastest while a batch's features stay in its cache; a GPU wants many images at once."""
        pixels = 640 * 640 * (1 if self.device.type == "cpu" else 32)
        return max(1, min(32, pixels // (frame[0] * frame[1])))

    def map(self, run: Callable[[T], R], batches: Iterator[T]) -> Iterator[R]:
        """In order. A CPU gets more done with a batch on each core than with all its cores on one batch."""
        threads, first = torch.get_num_threads(), list(islice(batches, 2))
        lanes = min(threads, self.most_lanes) if self.device.type == "cpu" and len(first) > 1 else 1
        if lanes == 1:
            yield from map(run, chain(first, batches))
            return

        def take_share() -> None:
            torch.get_num_threads()  # a thread's first call would reset the number
            torch.set_num_threads(threads // lanes)
            # That also set the default for new threads, which only another thread can put back.
            (other := Thread(target=torch.set_num_threads, args=(threads,))).start()
            other.join()

        yield from prefetch(run, chain(first, batches), lanes, take_share)

    @torch.inference_mode()
    def forward(self, pixels: Pixels) -> Tensor:
        """(batch, height, width, 3) uint8 to (batch, slots, 5 + classes) logits."""
        raw: Tensor = self.network(network_input(torch.from_numpy(pixels), self.device, self.dtype))
        return raw

    @torch.inference_mode()
    def candidates(self, raw: Tensor, input_size: Size, confidence: float) -> list[Floats]:
        """Per image, rows of cx, cy, w, h, objectness and class probabilities, for the slots that could pass."""
        images, slots = (raw[..., 4].float().sigmoid() > confidence).nonzero(as_tuple=True)
        chosen = raw[images, slots].float()
        probabilities = chosen[:, 4:].sigmoid()
        if self.network.head.classes == 1:
            probabilities[:, 1] = 1
        centre, size = grid_of(self.network.head.layout, input_size, raw.device).decode(chosen, slots)
        rows = torch.cat((centre, size, probabilities), dim=1).cpu().numpy()
        return [rows[start:end] for start, end in pairwise(np.searchsorted(images.cpu().numpy(), range(len(raw) + 1)))]


def build_predictor(model: Model, options: InferenceOptions, sides: Sequence[int], selection: Selection) -> Predictor:
    """`sides` is what --imgsz gave."""
    framing = Framing.square(model.image_size, model.tile).changed(sides, options.tile, model.network.stride)
    if framing.tile > model.image_size and not model.tile and not sides:
        log.info(
            "Tiles run at full resolution. If the model learnt from shrunken images, add --imgsz %d.", model.image_size
        )
    backend = TorchBackend(model.network, choose_device(options.device), options.half)
    return Predictor(backend, framing, selection, options.augment, options.max_det)
