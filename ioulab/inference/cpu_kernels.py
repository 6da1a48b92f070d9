"""Faster convolutions for inference on x86: the oneDNN calls that torch.compile would emit, with no compiling."""

import torch
from torch import Tensor, nn

from ioulab.models.blocks import Conv

ONEDNN_ACTIVATIONS = {nn.SiLU: "swish", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.Hardswish: "hardswish"}
ANY_INPUT_SIDE = 64  # the packed layout does not depend on it


class PackedConv(nn.Module):
    """A fused Conv whose kernel is laid out once, and whose activation is applied as each output is written."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.bias, self.geometry = conv.bias, (conv.padding, conv.stride, conv.dilation, conv.groups)
        shape = [1, conv.in_channels, ANY_INPUT_SIDE, ANY_INPUT_SIDE]
        self.kernel = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self.geometry, shape)
        slope = [activation.negative_slope] if isinstance(activation, nn.LeakyReLU) else []
        self.activation = ONEDNN_ACTIVATIONS[type(activation)], slope, ""

    def forward(self, features: Tensor) -> Tensor:
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        result: Tensor = convolve(features, self.kernel, self.bias, *self.geometry, *self.activation)
        return result


def pack_convolutions(module: nn.Module) -> None:
    """Replace the Convs of a fused network on the CPU."""
    if torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2"):
        for parent in list(module.modules()):
            for name, child in parent.named_children():
                if (
                    isinstance(child, Conv)
                    and type(child).forward is Conv.forward
                    and type(child.activation) in ONEDNN_ACTIVATIONS
                ):
                    setattr(parent, name, PackedConv(child.conv, child.activation))
