"""Seeding each layer by what it is, so that layers which two networks share start from the same weights."""

import hashlib
from collections import Counter

import torch


class LayerSeeds:
    """Seeds torch before each layer is built. One stream for all layers would shift with any inserted block."""

    def __init__(self, seed: int | None) -> None:
        """With no seed, torch's random numbers go on as they are."""
        self.seed = seed
        self._seen: Counter[str] = Counter()

    def start(self, *identity: object) -> None:
        """Seed torch for the layer that these plain values describe. Its repeats within a network differ."""
        if self.seed is None:
            return
        layer = repr(identity)
        self._seen[layer] += 1
        digest = hashlib.sha256(ascii((self.seed, layer, self._seen[layer])).encode()).digest()
        torch.default_generator.manual_seed(int.from_bytes(digest[:8], "big"))
