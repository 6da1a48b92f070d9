"""One pass through a new network before training, for the faults that building it cannot show."""

import torch

from ioulab.errors import IoULabError, first_line
from ioulab.models.network import Network


def try_network(network: Network) -> None:
    """On a shape other than the one it was built with; and backwards too if it has a plugin's block."""
    spec, has_plugin = network.spec, bool(network.plugin_blocks())
    images = torch.rand(1, 3, 2 * network.stride, 3 * network.stride, generator=torch.Generator().manual_seed(0))
    try:
        with torch.set_grad_enabled(has_plugin):
            raw = network.eval()(images)
            if has_plugin:
                raw.sum().backward()
    except Exception as error:  # noqa: BLE001, a plugin can raise anything
        raise IoULabError(
            f"{spec.origin}: the model must run at any image size, and fails: {first_line(error)}"
        ) from None
    # A bad gradient spreads to every row before its own.
    for row, module in reversed(list(zip(spec.rows, network.rows, strict=False))):
        if not all(one.grad is None or one.grad.isfinite().all() for one in module.parameters()):
            raise IoULabError(
                f"{spec.origin}: gradients are not finite from {row} back. Check your blocks there and after it."
            )
    network.train().zero_grad()
