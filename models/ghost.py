"""GhostNet's blocks (arXiv 1911.11907): half the channels are made cheaply from the other half."""

from torch import Tensor, nn

from ioulab.models.blocks import C3, Conv, DWConv, join


class GhostConv(nn.Module):
    """Computes half its channels with a Conv, and the other half from those with a depthwise Conv."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: bool = True,
    ) -> None:
        super().__init__()
        self.enter = Conv(channels_in, channels // 2, kernel, stride, groups=groups, activation=activation)
        self.echo = DWConv(channels // 2, channels // 2, 5, activation=activation)

    def forward(self, features: Tensor) -> Tensor:
        primary = self.enter(features)
        return join((primary, self.echo(primary)))


class GhostBottleneck(nn.Module):
    """Adds two GhostConvs to a shortcut. With a stride, both paths are downsampled by a depthwise Conv."""

    def __init__(self, channels_in: int, channels: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()

        def downsample(width: int) -> nn.Module:
            return nn.Identity() if stride == 1 else DWConv(width, width, kernel, stride, activation=False)

        hidden = channels // 2
        self.chain = nn.Sequential(
            GhostConv(channels_in, hidden), downsample(hidden), GhostConv(hidden, channels, activation=False)
        )
        self.bypass: nn.Module = nn.Identity()
        if stride != 1:
            self.bypass = nn.Sequential(downsample(channels_in), Conv(channels_in, channels, activation=False))

    def forward(self, features: Tensor) -> Tensor:
        result: Tensor = self.chain(features) + self.bypass(features)
        return result


class C3Ghost(C3):
    """A C3 block whose bottlenecks are GhostBottlenecks."""

    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(*(GhostBottleneck(channels, channels) for _ in range(repeats)))
