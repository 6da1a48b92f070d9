"""Carrying trained weights over to a network with other classes or an edited yaml.

The trained network is the source, and the new one is the target.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from ioulab.models.network import Network

# How much of `_signature` must agree: first all of it, then the module and the shapes, and last the module alone.
SIGNATURE_LENGTHS = (3, 2, 1)


class StaleInput(NamedTuple):
    """A 'from' that kept its number although the layer that it meant has moved. All three index the target's layers."""

    layer: int
    written: int
    expected: int


@dataclass(frozen=True)
class Transfer:
    """Which tensors before the head a network can take from a trained one. It follows from their shapes alone.

    Each dict is keyed by the index of the target's layer.
    """

    origins: dict[int, int]  # the index of the source's layer that it is paired with
    keys: dict[int, list[str]]  # the state dict keys of the tensors that fit
    totals: dict[int, int]  # how many tensors the layer has
    stale_inputs: list[StaleInput]

    @property
    def loaded(self) -> dict[int, int]:
        """Return how many tensors each of the target's layers gets."""
        return {index: len(keys) for index, keys in self.keys.items()}


def plan_transfer(source: Network, target: Network) -> Transfer:
    """Pair the layers of two networks, and find the tensors that fit."""
    origins = _pair_layers(source, target)
    keys: dict[int, list[str]] = {index: [] for index in range(len(target.layers))}
    for index, origin in origins.items():
        wanted = target.layers[index].state_dict()
        offered = source.layers[origin].state_dict()
        fitting = [key for key, tensor in offered.items() if key in wanted and wanted[key].shape == tensor.shape]
        if any(offered[key].ndim > 1 for key in fitting):  # BatchNorm's values mean nothing without their kernels
            keys[index] = fitting
    totals = {index: len(layer.state_dict()) for index, layer in enumerate(target.layers)}
    return Transfer(origins, keys, totals, _stale_inputs(source, target, origins))


def transfer_layers(source: Network, target: Network) -> Transfer:
    """Copy the tensors that fit from the layers before the head. The head copies its own, with `load_from`."""
    transfer = plan_transfer(source, target)
    for index, origin in transfer.origins.items():
        offered = source.layers[origin].state_dict()
        if transfer.keys[index]:
            target.layers[index].load_state_dict({key: offered[key] for key in transfer.keys[index]}, strict=False)
    return transfer


def _stale_inputs(source: Network, target: Network, origins: Mapping[int, int]) -> list[StaleInput]:
    """Find the inputs that the target's yaml still numbers as the source's did, though layers have moved since."""
    if source.spec.settings.width_multiple != target.spec.settings.width_multiple:
        return []  # layers of one shape are then at different depths, so their pairs say nothing of the wiring
    moved_to = {origin: index for index, origin in origins.items()}
    heads = {len(target.layers): len(source.layers)}
    stale = []
    for index, origin in sorted({**origins, **heads}.items()):
        inputs = target.spec.layers[index].sources
        for written in source.spec.layers[origin].sources:
            expected = moved_to.get(written, written)
            is_previous_layer = written in (index - 1, origin - 1)  # -1 needs no renumbering, nor does a name
            if is_previous_layer or target.spec.refers_by_name(index, written):
                continue
            if written in inputs and expected not in inputs:
                stale.append(StaleInput(index, written, expected))
    return stale


def _pair_layers(source: Network, target: Network) -> dict[int, int]:
    """Return the source layer of each target layer: the one of its name, or else its match in a diff of the two."""
    origins = _pair_by_name(source, target)
    for length in SIGNATURE_LENGTHS:
        for source_gap, target_gap in list(_gaps(origins, len(source.layers), len(target.layers))):
            offered = [_signature(source, index)[:length] for index in source_gap]
            wanted = [_signature(target, index)[:length] for index in target_gap]
            for match in SequenceMatcher(None, offered, wanted, autojunk=False).get_matching_blocks():
                for offset in range(match.size):
                    origins[target_gap[match.b + offset]] = source_gap[match.a + offset]
    return origins


def _pair_by_name(source: Network, target: Network) -> dict[int, int]:
    named = {layer.name: layer for layer in source.spec.layers[:-1] if layer.name}
    origins = {}
    for layer in target.spec.layers:
        if layer.name in named and named[layer.name].module == layer.module:
            origins[layer.index] = named[layer.name].index
    return origins


def _gaps(origins: dict[int, int], source_count: int, target_count: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the unpaired layers of the source and of the target that lie between each two neighbouring pairs."""
    pairs = [(-1, -1), *sorted(origins.items()), (target_count, source_count)]
    for (target_before, source_before), (target_after, source_after) in pairwise(pairs):
        source_gap = [index for index in range(source_before + 1, source_after) if index not in origins.values()]
        yield source_gap, list(range(target_before + 1, target_after))


def _signature(network: Network, index: int) -> tuple[object, ...]:
    """Return a layer's module name, the shapes of its tensors and its arguments."""
    layer = network.spec.layers[index]
    shapes = tuple(tensor.shape for tensor in network.layers[index].state_dict().values())
    return layer.module, shapes, repr(layer.args)
