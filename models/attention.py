"""Attention blocks. SE and CBAM keep their input's channels, so a layer may state that count or leave it out."""

import torch
from torch import Tensor, nn

from ioulab.models.blocks import C3

HEADS = 4


class SE(nn.Module):
    """Squeeze-and-excitation (arXiv 1709.01507): a gate per channel, from its mean."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 16) -> None:
        super().__init__()
        if channels not in (None, channels_in):
            raise ValueError(f"it keeps its input's {channels_in} channels, and is given {channels}. Write [] as args.")
        hidden = max(channels_in // reduction, 4)
        self.excite = nn.Sequential(nn.Linear(channels_in, hidden), nn.ReLU(), nn.Linear(hidden, channels_in))

    def forward(self, features: Tensor) -> Tensor:
        return features * torch.sigmoid(self.excite(features.mean((2, 3))))[..., None, None]


class CBAM(SE):
    """Convolutional block attention (arXiv 1807.06521): a gate per channel, then one per position."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__(channels_in, channels, reduction)
        self.locate = nn.Conv2d(2, 1, kernel, padding=kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        excitement = self.excite(features.mean((2, 3))) + self.excite(features.amax((2, 3)))
        features = features * torch.sigmoid(excitement)[..., None, None]
        return features * torch.sigmoid(self.locate(torch.stack((features.mean(1), features.amax(1)), dim=1)))


class AttentionLayer(nn.Module):
    """Self-attention and a linear pair, each residual, with no normalisation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix_in, self.mix_out = (
            nn.Linear(channels, channels, bias=False) for _ in range(5)
        )
        self.attend = nn.MultiheadAttention(channels, HEADS, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attend(self.query(tokens), self.key(tokens), self.value(tokens), need_weights=False)[0]
        result: Tensor = tokens + self.mix_out(self.mix_in(tokens))
        return result


class Transformer(nn.Module):
    def __init__(self, channels: int, repeats: int) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, channels)
        self.layers = nn.Sequential(*(AttentionLayer(channels) for _ in range(repeats)))

    def forward(self, features: Tensor) -> Tensor:
        tokens = features.flatten(2).transpose(1, 2)  # not .mT, which ONNX lacks
        result: Tensor = self.layers(tokens + self.embed(tokens))
        return result.transpose(1, 2).reshape(features.shape)


class C3TR(C3):
    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return Transformer(channels, repeats)
