"""The exponential moving average of a network's weights."""

import copy
import math

import torch
from torch import Tensor

from ioulab.models.network import Network

RAMP_STEPS = 2000


class MovingAverage:
    """With a decay of 0, `network` is simply the one in training."""

    def __init__(self, source: Network, decay: float) -> None:
        self.decay, self.updates = decay, 0
        self.network = copy.deepcopy(source).eval().requires_grad_(False) if decay else source
        self._averages, self._sources = _floats(self.network), _floats(source)

    def update(self) -> None:
        if self.decay:
            self.updates += 1
            # The ramp forgets the first, untrained weights quickly.
            decay = self.decay * (1 - math.exp(-self.updates / RAMP_STEPS))
            torch._foreach_lerp_(self._averages, self._sources, 1 - decay)


def _floats(network: Network) -> list[Tensor]:
    return [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
