"""The blocks of YOLOv8, YOLO11 and YOLO26. Each splits its channels in two, and works further on one half.

The names of a block's attributes are keys in checkpoints, so they cannot change.
"""

from collections.abc import Callable

from torch import Tensor, nn

from ioulab.models.blocks import C3, Bottleneck, Conv, DWConv, join

CHANNELS_PER_HEAD = 64
C3K_REPEATS = 2


class SplitBlock(nn.Module):
    """Passes half of its hidden channels through a chain, and joins both halves with the output of every member."""

    def __init__(
        self, channels_in: int, channels: int, repeats: int, expansion: float, make_member: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.hidden = int(channels * expansion)
        self.enter = Conv(channels_in, 2 * self.hidden)
        self.chain = nn.ModuleList(make_member(self.hidden) for _ in range(repeats))
        self.leave = Conv((2 + repeats) * self.hidden, channels)

    def forward(self, features: Tensor) -> Tensor:
        parts = [self.enter(features)]
        latest = parts[0][:, self.hidden :]
        for member in self.chain:
            latest = member(latest)
            parts.append(latest)
        result: Tensor = self.leave(join(parts))
        return result


class Bottleneck3x3(Bottleneck):
    """A bottleneck of two 3 x 3 Convs, which is what Ultralytics means by Bottleneck."""

    FIRST_KERNEL = 3


class C2f(SplitBlock):
    """YOLOv8's block. Its members are bottlenecks of two 3 x 3 Convs."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        repeats: int = 1,
        shortcut: bool = False,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        def make_member(hidden: int) -> nn.Module:
            return Bottleneck3x3(hidden, hidden, shortcut, groups, expansion=1.0)

        super().__init__(channels_in, channels, repeats, expansion, make_member)


class C3k(C3):
    """A C3 block whose bottlenecks have two 3 x 3 Convs."""

    def make_chain(self, channels: int, repeats: int, shortcut: bool, groups: int) -> nn.Module:
        return nn.Sequential(*(Bottleneck3x3(channels, channels, shortcut, groups, 1.0) for _ in range(repeats)))


class C3k2(SplitBlock):
    """YOLO11's block. A member is a narrow bottleneck, or with `c3k` a C3k. With `attention`, a PSABlock follows."""

    def __init__(
        self,
        channels_in: int,
        channels: int,
        repeats: int = 1,
        c3k: bool = False,
        expansion: float = 0.5,
        attention: bool = False,
        groups: int = 1,
        shortcut: bool = True,
    ) -> None:
        def make_member(hidden: int) -> nn.Module:
            if c3k and not attention:
                return C3k(hidden, hidden, C3K_REPEATS, shortcut, groups)
            bottleneck = Bottleneck3x3(hidden, hidden, shortcut, groups)
            return nn.Sequential(bottleneck, PSABlock(hidden)) if attention else bottleneck

        super().__init__(channels_in, channels, repeats, expansion, make_member)


class SelfAttention(nn.Module):
    """Lets each position attend to all others. A depthwise Conv of the values tells the positions apart."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(channels // CHANNELS_PER_HEAD, 1)
        self.value_size = channels // self.heads
        self.key_size = self.value_size // 2
        self.qkv = Conv(channels, channels + 2 * self.heads * self.key_size, activation=False)
        self.position = DWConv(channels, channels, 3, activation=False)
        self.leave = Conv(channels, channels, activation=False)

    def forward(self, features: Tensor) -> Tensor:
        sizes = (self.key_size, self.key_size, self.value_size)
        by_head = self.qkv(features).reshape(features.shape[0], self.heads, sum(sizes), -1)
        queries, keys, values = by_head.split(sizes, dim=2)  # each is (batch, heads, size, positions)
        # Plain products, as torch's fused attention takes no values of another size than the keys on a CPU.
        weights = ((queries * self.key_size**-0.5).transpose(2, 3) @ keys).softmax(3)
        attended = (values @ weights.transpose(2, 3)).reshape(features.shape)
        result: Tensor = self.leave(self.position(values.reshape(features.shape)) + attended)
        return result


class PSABlock(nn.Module):
    """Applies self-attention and then two 1 x 1 Convs, each with a residual connection."""

    residual = True

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = SelfAttention(channels)
        self.mix = nn.Sequential(Conv(channels, 2 * channels), Conv(2 * channels, channels, activation=False))

    def forward(self, features: Tensor) -> Tensor:
        features = features + self.attention(features)
        result: Tensor = features + self.mix(features)
        return result


class C2PSA(nn.Module):
    """Passes half of its hidden channels through PSABlocks, and the other half around them."""

    def __init__(self, channels_in: int, channels: int, repeats: int = 1, expansion: float = 0.5) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(channels_in, 2 * hidden)
        self.chain = nn.Sequential(*(PSABlock(hidden) for _ in range(repeats)))
        self.leave = Conv(2 * hidden, channels)

    def forward(self, features: Tensor) -> Tensor:
        bypassing, attending = self.enter(features).chunk(2, dim=1)
        result: Tensor = self.leave(join((bypassing, self.chain(attending))))
        return result
