"""Attention blocks. SE and CBAM keep their input's channels, so a layer may state that count or leave it out."""

import torch
from torch import Tensor, nn

from ioulab.models.blocks import C3

ATTENTION_HEADS = 4


class SE(nn.Module):
    """Squeeze-and-excitation (arXiv 1709.01507) scales each channel by a gate that is computed from the means."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 16) -> None:
        super().__init__()
        if channels not in (None, channels_in):
            raise ValueError(
                f"this block keeps its input's {channels_in} channels, but is given {channels}. Write [] as its args."
            )
        hidden = max(channels_in // reduction, 4)
        self.excite = nn.Sequential(nn.Linear(channels_in, hidden), nn.ReLU(), nn.Linear(hidden, channels_in))

    def forward(self, features: Tensor) -> Tensor:
        channel_logits = self.excite(features.mean((2, 3)))
        return features * torch.sigmoid(channel_logits)[..., None, None]


class CBAM(SE):
    """Convolutional block attention (arXiv 1807.06521) gates each channel, and then each position."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__(channels_in, channels, reduction)
        self.locate = nn.Conv2d(2, 1, kernel, padding=kernel // 2)

    def forward(self, features: Tensor) -> Tensor:
        channel_logits = self.excite(features.mean((2, 3))) + self.excite(features.amax((2, 3)))
        features = features * torch.sigmoid(channel_logits)[..., None, None]
        spatial_logits = self.locate(torch.stack((features.mean(1), features.amax(1)), dim=1))
        return features * torch.sigmoid(spatial_logits)


class AttentionLayer(nn.Module):
    """Applies self-attention and then two linear layers, each with a residual connection and no normalisation."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.query = nn.Linear(channels, channels, bias=False)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels, bias=False)
        self.mix_in = nn.Linear(channels, channels, bias=False)
        self.mix_out = nn.Linear(channels, channels, bias=False)
        self.attend = nn.MultiheadAttention(channels, ATTENTION_HEADS, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        attended, _ = self.attend(self.query(tokens), self.key(tokens), self.value(tokens), need_weights=False)
        tokens = tokens + attended
        result: Tensor = tokens + self.mix_out(self.mix_in(tokens))
        return result


class Transformer(nn.Module):
    """Runs attention layers over a feature map, with one token per position."""

    def __init__(self, channels: int, repeats: int) -> None:
        super().__init__()
        self.embed = nn.Linear(channels, channels)
        self.layers = nn.Sequential(*(AttentionLayer(channels) for _ in range(repeats)))

    def forward(self, features: Tensor) -> Tensor:
        tokens = features.flatten(2).transpose(1, 2)  # not .mT, which ONNX lacks
        result: Tensor = self.layers(tokens + self.embed(tokens))
        return result.transpose(1, 2).reshape(features.shape)


class C3TR(C3):
    """A C3 block that has a transformer in place of its bottlenecks."""

    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return Transformer(channels, repeats)
