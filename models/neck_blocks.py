"""Blocks that replace a neck's Concat or its Upsample."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from ioulab.models.blocks import join

FUSION_EPSILON = 1e-4
OFFSET_SCOPE = 0.25  # keeps the sampling points of neighbouring pixels from crossing


class BiFPNConcat(nn.Module):
    """Concatenates several layers' outputs, each times a learned weight. The weights are at least 0 and sum to 1."""

    def __init__(self, channels_in: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(len(channels_in)))

    def weighted(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Return each input times its share of the weights."""
        weights = self.weights.relu()
        shares = weights / (weights.sum() + FUSION_EPSILON)
        return [maps * shares[index] for index, maps in enumerate(features)]

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return join(self.weighted(features))


class BiFPN(BiFPNConcat):
    """BiFPN's fast normalised fusion (arXiv 1911.09070) adds the weighted outputs up."""

    def __init__(self, channels_in: Sequence[int]) -> None:
        super().__init__(channels_in)
        if len(set(channels_in)) > 1:
            raise ValueError("its inputs need equal channels. Put a 1 x 1 Conv before it, or use BiFPNConcat.")

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        first, *others = self.weighted(features)
        return sum(others, first)


class DySample(nn.Module):
    """DySample (arXiv 2308.15085) upsamples bilinearly, at points that each group of channels learns to move."""

    def __init__(self, channels_in: int, scale: int = 2, groups: int = 4) -> None:
        super().__init__()
        if not isinstance(groups, int) or channels_in % groups:
            raise ValueError(f"its arguments are the scale, and a number of groups that divides {channels_in}.")
        self.scale = scale
        self.group_channels = channels_in // groups
        self.offsets = nn.Conv2d(channels_in, groups * 2 * scale**2, 1)
        for parameter in self.offsets.parameters():
            nn.init.normal_(parameter, std=0.001)

    def forward(self, features: Tensor) -> Tensor:
        batch_size, channels, height, width = features.shape
        offsets = functional.pixel_shuffle(self.offsets(features), self.scale).float()  # in the input's pixels
        moves = offsets.reshape(-1, 2, *offsets.shape[2:]) * (OFFSET_SCOPE * self.scale)  # in the output's
        points = torch.stack((_from_minus_one_to_one(moves[:, 0], 2), _from_minus_one_to_one(moves[:, 1], 1)), dim=3)
        groups = features.reshape(-1, self.group_channels, height, width).float()
        sampled = functional.grid_sample(groups, points, padding_mode="border", align_corners=False)
        return sampled.reshape(batch_size, channels, *offsets.shape[2:]).to(features.dtype)


def _from_minus_one_to_one(moves: Tensor, axis: int) -> Tensor:
    """Return the moved centre of each pixel along an axis, with the map's edges at -1 and 1."""
    ones = torch.ones_like(moves[:1])  # counting these leaves the size free in an export
    return 2 * (ones.cumsum(axis) - 0.5 + moves) / ones.sum(axis, keepdim=True) - 1
