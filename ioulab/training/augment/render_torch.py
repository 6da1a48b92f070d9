"""Painting whole batches of augmentation plans in torch, from images that stay on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ioulab.datasets.image_cache import ImageCache
from ioulab.imaging.images import GREY
from ioulab.training.augment.plan import AugmentPlan, Patch
from ioulab.utils.grid import send

MOST_PATCHES = 4


class DeviceRenderer:
    def __init__(self, images: ImageCache, device: torch.device) -> None:
        self.device, self.widths = device, [width for width, _ in images.sizes]
        self.starts = np.cumsum([0, *(width * height for width, height in images.sizes)])
        self.pixels = torch.empty((self.starts[-1], 3), dtype=torch.uint8, device=device)  # all images, end to end
        for index, image in enumerate(images.read()):
            self.pixels[self.starts[index] : self.starts[index + 1]] = torch.tensor(image).view(-1, 3)
        self.compile(False)

    def compile(self, enabled: bool) -> None:
        """Paint with compiled functions from now on, or with the plain ones."""
        self.warp: Callable[..., Tensor] = torch.compile(warp, dynamic=False) if enabled else warp
        self.hsv_jitter: Callable[..., Tensor] = torch.compile(hsv_jitter, dynamic=False) if enabled else hsv_jitter

    def __call__(self, plans: Sequence[AugmentPlan]) -> Tensor:
        """(batch, height, width, 3) uint8."""
        width, height = plans[0].size
        samples = self.warp(self.pixels, *self._tables([plan.layers[0] for plan in plans]), width, height)
        numbers = send(np.array([(plan.blend, *plan.colour_gains) for plan in plans], np.float32), self.device)
        if any(len(plan.layers) > 1 for plan in plans):
            others = self.warp(self.pixels, *self._tables([plan.layers[-1] for plan in plans]), width, height)
            samples = others.lerp(samples, numbers[:, 0, None, None, None])
        return self.hsv_jitter(samples, numbers[:, 1:])

    def _tables(self, layers: Sequence[Sequence[Patch]]) -> tuple[Tensor, Tensor, Tensor]:
        """Inverse matrices, crops, and each image's start and width. A patch that is not there has an empty crop."""
        matrices = np.tile(np.eye(3), (len(layers), MOST_PATCHES, 1, 1))
        crops, places = np.zeros((*matrices.shape[:2], 4), np.float32), np.zeros((*matrices.shape[:2], 2), np.int64)
        for sample, layer in enumerate(layers):
            for number, patch in enumerate(layer):
                matrices[sample, number], crops[sample, number] = patch.matrix, patch.crop
                places[sample, number] = self.starts[patch.image], self.widths[patch.image]
        inverses = np.linalg.inv(matrices).astype(np.float32)
        return send(inverses, self.device), send(crops, self.device), send(places, self.device)


def warp(pixels: Tensor, inverses: Tensor, crops: Tensor, places: Tensor, width: int, height: int) -> Tensor:
    """(batch, height, width, 3) floats: each output pixel finds its patch, and samples it bilinearly."""
    across = torch.arange(width, device=pixels.device) + 0.5
    down = torch.arange(height, device=pixels.device)[:, None] + 0.5
    x = y = crops.new_zeros(len(crops), height, width)
    start = row_length = torch.zeros_like(x, dtype=torch.int64)
    for patch in range(MOST_PATCHES):
        matrix = inverses[:, patch, :, :, None, None]
        u, v, depth = (matrix[:, row, 0] * across + (matrix[:, row, 1] * down + matrix[:, row, 2]) for row in range(3))
        u, v = u / depth, v / depth
        left, top, right, bottom = crops[:, patch, :, None, None].unbind(1)
        inside = (u >= left) & (u < right) & (v >= top) & (v < bottom) & (depth > 0)
        x, y = (u - 0.5).clamp(left, right - 1).where(inside, x), (v - 0.5).clamp(top, bottom - 1).where(inside, y)
        start = places[:, patch, 0, None, None].where(inside, start)
        row_length = places[:, patch, 1, None, None].where(inside, row_length)

    def along(row: Tensor) -> Tensor:
        first = start + row.long() * row_length
        return pixels[first + x.long()].float().lerp(pixels[first + x.ceil().long()].float(), x.frac()[..., None])

    return along(y).lerp(along(y.ceil()), y.frac()[..., None]).where(row_length[..., None] > 0, GREY)


def hsv_jitter(samples: Tensor, gains: Tensor) -> Tensor:
    """Multiply hue, saturation and value by the (batch, 3) gains, and round to uint8."""
    hue_gain, saturation_gain, value_gain = gains[:, :, None, None].unbind(1)
    red, green, blue = samples.unbind(3)
    value = samples.amax(3)
    chroma = value - samples.amin(3)
    sixths = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = (green - blue).where(value == red, sixths) / chroma.clamp(min=1e-6)  # of the colour circle
    saturation = (chroma / value.clamp(min=1e-6) * saturation_gain).clamp(max=1)
    turn = ((sixths % 6 * hue_gain)[..., None] + torch.arange(5, 0, -2, device=samples.device)) % 6
    share = 1 - saturation[..., None] * turn.minimum(4 - turn).clamp(0, 1)
    return ((value * value_gain).clamp(max=255)[..., None] * share).round().to(torch.uint8)
