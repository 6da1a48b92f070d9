"""Painting whole batches of augmentation plans in torch, from images that stay on the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ioulab.datasets.image_cache import ImageCache
from ioulab.imaging.pixel_values import GREY
from ioulab.training.augment.plan import AugmentPlan, Scene
from ioulab.utils.boxes import Size
from ioulab.utils.grid import send

MOST_PATCHES = 4  # of one scene


class DeviceRenderer:
    """Keeps all the images on the device, end to end in one (pixels, 3) tensor, and paints batches from them."""

    def __init__(self, images: ImageCache, device: torch.device) -> None:
        self.device = device
        self.widths = [width for width, _ in images.sizes]
        pixel_counts = [width * height for width, height in images.sizes]
        self.starts = np.cumsum([0, *pixel_counts])  # the index of each image's first pixel
        self.pixels = torch.empty((self.starts[-1], 3), dtype=torch.uint8, device=device)
        for index, image in enumerate(images.read()):
            self.pixels[self.starts[index] : self.starts[index + 1]] = torch.tensor(image).view(-1, 3)
        self.compile(False)

    def compile(self, enabled: bool) -> None:
        """Paint with compiled functions from now on, or with the plain ones."""
        self.warp: Callable[..., Tensor] = torch.compile(warp, dynamic=False) if enabled else warp
        self.hsv_jitter: Callable[..., Tensor] = torch.compile(hsv_jitter, dynamic=False) if enabled else hsv_jitter

    def __call__(self, plans: Sequence[AugmentPlan]) -> Tensor:
        """Paint plans of one size as (batch, height, width, 3) uint8."""
        size = plans[0].size
        samples = self._paint([plan.scenes[0] for plan in plans], size)
        blends_and_gains = send(np.array([(plan.blend, *plan.colour_gains) for plan in plans], np.float32), self.device)
        if any(len(plan.scenes) > 1 for plan in plans):
            others = self._paint([plan.scenes[-1] for plan in plans], size)
            samples = others.lerp(samples, blends_and_gains[:, 0, None, None, None])
        return self.hsv_jitter(samples, blends_and_gains[:, 1:])

    def _paint(self, scenes: Sequence[Scene], size: Size) -> Tensor:
        """Warp one scene for each sample. A scene of fewer patches is padded with empty crops."""
        matrices = np.tile(np.eye(3), (len(scenes), MOST_PATCHES, 1, 1))
        crops = np.zeros((len(scenes), MOST_PATCHES, 4), np.float32)
        sources = np.zeros((len(scenes), MOST_PATCHES, 2), np.int64)
        for sample, scene in enumerate(scenes):
            for index, patch in enumerate(scene):
                matrices[sample, index] = patch.matrix
                crops[sample, index] = patch.crop
                sources[sample, index] = (self.starts[patch.image], self.widths[patch.image])
        inverses = np.linalg.inv(matrices).astype(np.float32)
        device = self.device
        return self.warp(self.pixels, send(inverses, device), send(crops, device), send(sources, device), size)


def warp(pixels: Tensor, inverses: Tensor, crops: Tensor, sources: Tensor, size: Size) -> Tensor:
    """Return (batch, height, width, 3) floats. Each output pixel finds its patch, and samples it bilinearly.

    For each sample and patch, `inverses` has the 3 x 3 matrix from the sample to the image, `crops` has the xyxy crop,
    and `sources` has the index in `pixels` of the image's first pixel, and the image's width.
    """
    width, height = size
    output_x = torch.arange(width, device=pixels.device) + 0.5
    output_y = torch.arange(height, device=pixels.device)[:, None] + 0.5

    def product_with(matrix_row: Tensor) -> Tensor:
        """Multiply a row of each sample's matrix by (x, y, 1) of every output pixel."""
        return matrix_row[:, 0] * output_x + (matrix_row[:, 1] * output_y + matrix_row[:, 2])

    # Where each output pixel comes from. An image width of 0 means that no patch covers it.
    x = y = crops.new_zeros(len(crops), height, width)
    image_start = image_width = torch.zeros_like(x, dtype=torch.int64)
    for patch in range(MOST_PATCHES):
        matrix = inverses[:, patch, :, :, None, None]
        depth = product_with(matrix[:, 2])
        patch_x = product_with(matrix[:, 0]) / depth
        patch_y = product_with(matrix[:, 1]) / depth
        left, top, right, bottom = crops[:, patch, :, None, None].unbind(1)
        is_inside = (patch_x >= left) & (patch_x < right) & (patch_y >= top) & (patch_y < bottom) & (depth > 0)
        x = torch.where(is_inside, (patch_x - 0.5).clamp(left, right - 1), x)
        y = torch.where(is_inside, (patch_y - 0.5).clamp(top, bottom - 1), y)
        image_start = torch.where(is_inside, sources[:, patch, 0, None, None], image_start)
        image_width = torch.where(is_inside, sources[:, patch, 1, None, None], image_width)

    def sample_row(row: Tensor) -> Tensor:
        """Interpolate between the two pixels beside x in that row of the image."""
        row_start = image_start + row.long() * image_width
        before = pixels[row_start + x.long()].float()
        after = pixels[row_start + x.ceil().long()].float()
        return before.lerp(after, x.frac()[..., None])

    colours = sample_row(y).lerp(sample_row(y.ceil()), y.frac()[..., None])
    return torch.where(image_width[..., None] > 0, colours, GREY)


def hsv_jitter(samples: Tensor, gains: Tensor) -> Tensor:
    """Multiply hue, saturation and value by the (batch, 3) gains, and round to uint8."""
    hue_gain, saturation_gain, value_gain = gains[:, :, None, None].unbind(1)
    red, green, blue = samples.unbind(3)
    value = samples.amax(3)
    chroma = value - samples.amin(3)
    # The hue counts sixths of the colour circle, from the largest channel: red is 0, green is 2 and blue is 4.
    hue = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, hue) / chroma.clamp(min=1e-6)

    hue = hue % 6 * hue_gain
    saturation = (chroma / value.clamp(min=1e-6) * saturation_gain).clamp(max=1)
    value = (value * value_gain).clamp(max=255)

    # Back to RGB. Each channel is one trapezoid over the hue, shifted by 5, 3 and 1 sixths for red, green and blue.
    phase = (hue[..., None] + torch.arange(5, 0, -2, device=samples.device)) % 6
    share_of_value = 1 - saturation[..., None] * phase.minimum(4 - phase).clamp(0, 1)
    return (value[..., None] * share_of_value).round().to(torch.uint8)
