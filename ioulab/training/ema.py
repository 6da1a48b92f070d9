"""The exponential moving average (EMA) of a network's weights."""

import copy
import math

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ioulab.models.network import Network

RAMP_STEPS = 2000


class ModelEMA:
    """Holds the network that is validated and saved. With a decay of 0, that is simply the one in training."""

    def __init__(self, source: Network, decay: float) -> None:
        self.decay = decay
        self.updates = 0
        self.network = copy.deepcopy(source).eval().requires_grad_(False) if decay else source
        self._averages = _float_tensors(self.network)
        self._sources = _float_tensors(source)

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the weights in training, after an optimizer step."""
        if not self.decay:
            return
        self.updates += 1
        decay = self.decay * (1 - math.exp(-self.updates / RAMP_STEPS))  # the ramp forgets the untrained weights soon
        get_ema_multi_avg_fn(decay)(self._averages, self._sources, self.updates)


def _float_tensors(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
