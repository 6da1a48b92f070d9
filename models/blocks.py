"""The blocks that a model yaml can name. Most take their input's channel count, then the layer's arguments.

The names of a block's attributes are keys in checkpoints, so they cannot change.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

Kernel = int | Sequence[int]
NORM_EPSILON = 1e-3  # as in YOLOv5's checkpoints
POOLING_LIMIT = 16


class Conv(nn.Module):
    """Applies a convolution, BatchNorm and an activation. `Network` sets the activation that the yaml names."""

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
        if not isinstance(activation, bool):
            raise ValueError("a layer's activation is True or False. The file's 'activation:' key says which one.")
        kernel = _pair(kernel)
        if padding is None:
            padding = [dilation * (side - 1) // 2 for side in kernel]
        self.conv = nn.Conv2d(channels_in, channels, kernel, stride, _pair(padding), dilation, groups, bias=False)
        self.norm: nn.Module = nn.BatchNorm2d(channels, eps=NORM_EPSILON)
        self.activation: nn.Module = nn.SiLU() if activation else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.activation(self.norm(self.conv(features)))
        return result

    def fuse(self) -> None:
        """Fold the BatchNorm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d | nn.SyncBatchNorm):
            self.conv = fuse_conv_bn_eval(self.conv, self.norm)
            self.norm = nn.Identity()
        if hasattr(self.activation, "inplace"):  # in training this would cost a copy for the backward pass
            self.activation.inplace = True  # type: ignore[assignment]


def _pair(kernel: Kernel) -> tuple[int, int]:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return height, width


def join(features: Sequence[Tensor]) -> Tensor:
    """Concatenate feature maps along the channels."""
    for part in features:
        if part.requires_grad and part.is_cpu and not torch.compiler.is_compiling():
            # Its gradient arrives as a slice, on which the activation's backward pass is not vectorised.
            part.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
    return torch.cat(tuple(features), dim=1)


def check_keeps_channels(channels_in: int, channels: int | None) -> None:
    """Refuse a layer that gives another channel count to a block which keeps its input's."""
    if channels not in (None, channels_in):
        raise ValueError(
            f"this block keeps its input's {channels_in} channels, but is given {channels}. Write [] as its args."
        )


class Bottleneck(nn.Module):
    """Applies a 1 x 1 and a 3 x 3 Conv. With `shortcut`, it adds its input if the channel counts are equal."""

    FIRST_KERNEL = 1

    def __init__(
        self, channels_in: int, channels: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(channels_in, hidden, self.FIRST_KERNEL)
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
        self.bypass: nn.Module = Conv(channels_in, hidden)
        self.chain = self.make_chain(hidden, repeats, shortcut, groups)
        self.leave = Conv(2 * hidden, channels)

    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        """Build the path that the channels which do not bypass the block go through."""
        return nn.Sequential(*(Bottleneck(channels, channels, shortcut, groups, expansion=1.0) for _ in range(repeats)))

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.leave(join((self.chain(self.enter(features)), self.bypass(features))))
        return result


class SPP(nn.Module):
    """Spatial pyramid pooling concatenates the features with their maxima over windows of several sizes."""

    def __init__(self, channels_in: int, channels: int, windows: Sequence[int] = (5, 9, 13)) -> None:
        super().__init__()
        self.enter = Conv(channels_in, channels_in // 2)
        self.pools = nn.ModuleList(nn.MaxPool2d(window, 1, window // 2) for window in windows)
        self.leave = Conv(channels_in // 2 * (len(windows) + 1), channels)

    def pyramid(self, features: Tensor) -> list[Tensor]:
        """Return the features, and then each of their pooled forms."""
        return [features, *(pool(features) for pool in self.pools)]

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.leave(join(self.pyramid(self.enter(features))))
        return result


class SPPF(SPP):
    """Computes SPP's pyramid faster, by pooling several times in a row with one small window.

    A layer that states `poolings`, as YOLO26's does, has no activation in its first Conv unless it asks for one.
    """

    def __init__(
        self,
        channels_in: int,
        channels: int,
        window: int = 5,
        poolings: int | None = None,
        shortcut: bool = False,
        activation: bool = False,
    ) -> None:
        if poolings is not None and not 1 <= poolings <= POOLING_LIMIT:
            raise ValueError(f"the third argument is the number of poolings, from 1 to {POOLING_LIMIT}.")
        super().__init__(channels_in, channels, (window,) * (poolings or 3))
        if poolings and not activation:
            self.enter.activation = nn.Identity()
        self.residual = shortcut and channels_in == channels

    def forward(self, features: Tensor) -> Tensor:
        result = super().forward(features)
        return result + features if self.residual else result

    def pyramid(self, features: Tensor) -> list[Tensor]:
        pooled = [features]
        for pool in self.pools:
            pooled.append(pool(pooled[-1]))
        return pooled


class Concat(nn.Module):
    """Concatenates the outputs of several layers along the channels."""

    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        if dimension != 1:
            raise ValueError("only channels can be joined. Write Concat, [1].")

    def forward(self, features: list[Tensor]) -> Tensor:
        return join(features)


class Chunk(nn.Module):
    """Takes one of several equal parts of the channels, as darknet's grouped route does."""

    def __init__(self, parts: int, index: int) -> None:
        super().__init__()
        self.parts = parts
        self.index = index

    def forward(self, features: Tensor) -> Tensor:
        return features.chunk(self.parts, dim=1)[self.index]


class CSPStage(C3):
    """A stage of YOLOv4's CSPDarknet53. Only the first stage has an expansion of 1, and narrower bottlenecks."""

    def __init__(self, channels_in: int, channels: int, repeats: int = 1, expansion: float = 0.5) -> None:
        super().__init__(channels_in, channels, repeats=0, expansion=expansion)
        hidden = int(channels * expansion)
        residuals = (Bottleneck(hidden, hidden, expansion=channels / 2 / hidden) for _ in range(repeats))
        self.chain = nn.Sequential(*residuals, Conv(hidden, hidden))


class BottleneckCSP(C3):
    """The block that C3 replaced. Both paths end in a bare convolution, and share one BatchNorm."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        repeats: int = 1,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__(channels_in, channels, repeats, shortcut, groups, expansion)
        hidden = int(channels * expansion)
        self.bypass = nn.Conv2d(channels_in, hidden, 1, bias=False)
        self.project = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.norm = nn.BatchNorm2d(2 * hidden, eps=NORM_EPSILON)
        self.activation = nn.SiLU()

    def forward(self, features: Tensor) -> Tensor:
        main_path = self.project(self.chain(self.enter(features)))
        joined = join((main_path, self.bypass(features)))
        result: Tensor = self.leave(self.activation(self.norm(joined)))
        return result


class Focus(nn.Module):
    """Turns each 2 x 2 patch into one position with four times the channels, and then applies a Conv."""

    def __init__(self, channels_in: int, channels: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(4 * channels_in, channels, kernel, stride)

    def forward(self, features: Tensor) -> Tensor:
        quarters = [features[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
        result: Tensor = self.conv(join(quarters))
        return result


class DWConv(Conv):
    """A depthwise Conv: it has as many groups as both channel counts allow."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        activation: bool = True,
    ) -> None:
        groups = math.gcd(channels_in, channels)
        super().__init__(channels_in, channels, kernel, stride, groups=groups, dilation=dilation, activation=activation)


class PConv(nn.Module):
    """FasterNet's partial convolution (arXiv 2303.03667) convolves one part of the channels, and passes on the rest."""

    def __init__(self, channels_in: int, channels: int | None = None, parts: int = 4, kernel: int = 3) -> None:
        super().__init__()
        check_keeps_channels(channels_in, channels)
        self.width = channels_in // parts
        self.conv = nn.Conv2d(self.width, self.width, kernel, padding=kernel // 2, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return join((self.conv(features[:, : self.width]), features[:, self.width :]))
