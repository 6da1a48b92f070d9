"""The blocks that a model yaml can name. Each takes its input's channel count, then the row's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

Kernel = int | Sequence[int]


class Conv(nn.Module):
    """Convolution, BatchNorm and activation. With `activation=True` it is the one that the model's yaml names."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        kernel: Kernel = 1,
        stride: int = 1,
        padding: Kernel | None = None,
        groups: int = 1,
        dilation: int = 1,
        activation: bool = True,
    ) -> None:
        super().__init__()
        kernel = _pair(kernel)
        padding = _pair([dilation * (side - 1) // 2 for side in kernel] if padding is None else padding)
        self.conv = nn.Conv2d(channels_in, channels, kernel, stride, padding, dilation, groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(channels, eps=1e-3)
        self.activation: nn.Module = nn.SiLU(inplace=True) if activation else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.activation(self.norm(self.conv(features)))
        return result

    def fuse(self) -> None:
        """Fold the BatchNorm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def _pair(kernel: Kernel) -> tuple[int, int]:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return height, width


class Bottleneck(nn.Module):
    def __init__(
        self, channels_in: int, channels: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(channels_in, hidden)
        self.leave = Conv(hidden, channels, 3, groups=groups)
        self.residual = shortcut and channels_in == channels

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.leave(self.enter(features))
        return result + features if self.residual else result


class C3(nn.Module):
    """A cross-stage block: part of the channels pass through a chain of bottlenecks, and the rest bypass it."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(channels_in, hidden)
        self.bypass = Conv(channels_in, hidden)
        self.chain = self.make_chain(hidden, repeats, shortcut, groups)
        self.leave = Conv(2 * hidden, channels)

    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(*(Bottleneck(channels, channels, shortcut, groups, 1.0) for _ in range(repeats)))

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.leave(torch.cat((self.chain(self.enter(features)), self.bypass(features)), dim=1))
        return result


class SPP(nn.Module):
    """Spatial pyramid pooling: the features beside their maxima over windows of several sizes."""

    def __init__(self, channels_in: int, channels: int, windows: Sequence[int] = (5, 9, 13)) -> None:
        super().__init__()
        self.windows = tuple(windows)
        self.enter = Conv(channels_in, channels_in // 2)
        self.leave = Conv(channels_in // 2 * (len(self.windows) + 1), channels)

    def pyramid(self, features: Tensor) -> list[Tensor]:
        return [features, *(functional.max_pool2d(features, window, 1, window // 2) for window in self.windows)]

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.leave(torch.cat(self.pyramid(self.enter(features)), dim=1))
        return result


class SPPF(SPP):
    """The same pyramid from one small window, applied three times over."""

    def __init__(self, channels_in: int, channels: int, window: int = 5) -> None:
        super().__init__(channels_in, channels, (window,) * 3)

    def pyramid(self, features: Tensor) -> list[Tensor]:
        levels = [features]
        for window in self.windows:
            levels.append(functional.max_pool2d(levels[-1], window, 1, window // 2))
        return levels


class Concat(nn.Module):
    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        self.dimension = dimension

    def forward(self, features: list[Tensor]) -> Tensor:
        return torch.cat(features, dim=self.dimension)
