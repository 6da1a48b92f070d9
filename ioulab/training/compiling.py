"""torch.compile, with a way back when it fails."""

import logging
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from ioulab.errors import first_line
from ioulab.models.network import Network

log = logging.getLogger(__name__)


def compiled(network: Network, use_graphs: bool, try_out: Callable[[nn.Module], Tensor]) -> nn.Module | None:
    """Compiling happens at the first call and the first backward pass, so `try_out` makes both. It leaves no trace."""
    log.info("Compiling the network, which takes a minute or two.")
    before = {key: tensor.clone() for key, tensor in network.state_dict().items()}
    try:
        forward = cast(nn.Module, torch.compile(network, mode="reduce-overhead" if use_graphs else None, dynamic=False))
        for _ in range(3 if use_graphs else 1):  # a graph is recorded on the second pass and replayed on the third
            network.zero_grad()
            try_out(forward).float().sum().backward()
    except Exception as error:  # noqa: BLE001, a missing compiler or an odd block can raise anything
        log.warning("Compiling failed, so training runs without it: %s", first_line(error))
        return None
    finally:
        network.load_state_dict(before)
        network.zero_grad()
    return forward
