"""Faster convolutions for inference on x86: the oneDNN calls that torch.compile would emit, with no compiling.

Those operators are private to torch, so a convolution stays as it is unless its packed form gives the same result.
"""

import torch
from torch import Tensor, nn

from ioulab.models.blocks import Conv

ONEDNN_ACTIVATIONS = {nn.SiLU: "swish", nn.ReLU: "relu", nn.LeakyReLU: "leaky_relu", nn.Hardswish: "hardswish"}
ANY_INPUT_SIDE = 64  # the packed layout does not depend on it
TRIAL_SIDE = 8
TRIAL_TOLERANCE = 0.05  # as a share of the largest output; bfloat16 rounds by 0.004 at each step


class PackedConv(nn.Module):
    """A fused Conv whose kernel is laid out once, and whose activation is applied as each output is written."""

    def __init__(self, conv: nn.Conv2d, activation: nn.Module) -> None:
        super().__init__()
        self.bias = conv.bias
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        shape = [1, conv.in_channels, ANY_INPUT_SIDE, ANY_INPUT_SIDE]
        self.kernel = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *self.geometry, shape)
        slope = [activation.negative_slope] if isinstance(activation, nn.LeakyReLU) else []
        self.activation = ONEDNN_ACTIVATIONS[type(activation)], slope, ""

    def forward(self, features: Tensor) -> Tensor:
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        result: Tensor = convolve(features, self.kernel, self.bias, *self.geometry, *self.activation)
        return result


def pack_convolutions(module: nn.Module) -> None:
    """Replace the Convs of a fused network on the CPU with packed ones, in place."""
    if not (torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")):
        return
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            is_plain_conv = isinstance(child, Conv) and type(child).forward is Conv.forward
            if is_plain_conv and type(child.activation) in ONEDNN_ACTIVATIONS:
                setattr(parent, name, _packed_if_it_works(child))  # type: ignore[arg-type]


@torch.no_grad()
def _packed_if_it_works(block: Conv) -> nn.Module:
    """Return the packed block if it gives the same result on a trial input, or else the block itself."""
    shape = (1, TRIAL_SIDE, TRIAL_SIDE, block.conv.in_channels)
    trial = torch.randn(shape, generator=torch.Generator()).permute(0, 3, 1, 2).to(block.conv.weight.dtype)
    try:
        packed = PackedConv(block.conv, block.activation)
        expected = block(trial)
        agrees = (packed(trial) - expected).abs().max() <= TRIAL_TOLERANCE * expected.abs().max()
    except (AttributeError, RuntimeError, TypeError):  # the operator is gone, or takes other arguments
        return block
    return packed if agrees else block
