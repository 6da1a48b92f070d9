"""Attention blocks. All but C3TR keep their input's channels, so a layer may state that count or leave it out."""

import math

import torch
from torch import Tensor, nn

from ioulab.models.blocks import C3, NORM_EPSILON, check_keeps_channels

ATTENTION_HEADS = 4


class SE(nn.Module):
    """Squeeze-and-excitation (arXiv 1709.01507) scales each channel by a gate that is computed from the means."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 16) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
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


class ECA(nn.Module):
    """Efficient channel attention (arXiv 1910.03151) gates each channel by the means of its neighbours."""

    def __init__(self, channels_in: int, channels: int | None = None, kernel: int | None = None) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
        kernel = kernel or int((math.log2(channels_in) + 1) / 2) // 2 * 2 + 1
        self.excite = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        channel_logits = self.excite(features.mean((2, 3))[:, None])[:, 0]
        return features * torch.sigmoid(channel_logits)[..., None, None]


class CoordAtt(nn.Module):
    """Coordinate attention (arXiv 2103.02907) gates each channel's rows and its columns, from their means."""

    def __init__(self, channels_in: int, channels: int | None = None, reduction: int = 32) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
        hidden = max(channels_in // reduction, 8)
        norm = nn.BatchNorm2d(hidden, eps=NORM_EPSILON)
        self.squeeze = nn.Sequential(nn.Conv2d(channels_in, hidden, 1), norm, nn.Hardswish())
        self.excite_rows = nn.Conv2d(hidden, channels_in, 1)
        self.excite_columns = nn.Conv2d(hidden, channels_in, 1)

    def forward(self, features: Tensor) -> Tensor:
        rows, columns = _along_rows_and_columns(self.squeeze, features)
        return features * torch.sigmoid(self.excite_rows(rows)) * torch.sigmoid(self.excite_columns(columns))


def _along_rows_and_columns(layer: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
    """Apply one layer to the means of all rows and columns. Return (..., height, 1) and (..., 1, width) results."""
    height = features.shape[2]
    result = layer(torch.cat((features.mean(3), features.mean(2)), dim=2)[..., None])
    return result[:, :, :height], result[:, :, height:].transpose(2, 3)


class SimAM(nn.Module):
    """SimAM (ICML 2021) gates each value by how far it lies from its channel's mean. It has no parameters."""

    def __init__(self, channels_in: int, channels: int | None = None, regulariser: float = 1e-4) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
        self.regulariser = regulariser

    def forward(self, features: Tensor) -> Tensor:
        deviation = (features - features.mean((2, 3), keepdim=True)).square()
        variance = deviation.mean((2, 3), keepdim=True)
        return features * torch.sigmoid(deviation / (4 * (variance + self.regulariser)) + 0.5)


class EMA(nn.Module):
    """Efficient multi-scale attention (arXiv 2305.13563) gates the positions of each group of channels.

    It has a coordinate-attention branch and a 3 x 3 branch. Each branch's means weigh the other's channels.
    """

    def __init__(self, channels_in: int, channels: int | None = None, groups: int = 8) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
        if channels_in % groups:
            raise ValueError(f"its {groups} groups do not divide its input's {channels_in} channels.")
        self.width = channels_in // groups
        self.excite = nn.Conv2d(self.width, self.width, 1)
        self.norm = nn.GroupNorm(self.width, self.width)
        self.conv = nn.Conv2d(self.width, self.width, 3, padding=1)

    def forward(self, features: Tensor) -> Tensor:
        groups = features.reshape(-1, self.width, *features.shape[2:])
        rows, columns = _along_rows_and_columns(self.excite, groups)
        wide = self.norm(groups * rows.sigmoid() * columns.sigmoid())
        local = self.conv(groups)
        logits = _channel_shares(wide) * local + _channel_shares(local) * wide
        return (groups * torch.sigmoid(logits.sum(1, keepdim=True))).reshape(features.shape)


def _channel_shares(features: Tensor) -> Tensor:
    return features.mean((2, 3), keepdim=True).softmax(1)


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
