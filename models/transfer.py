"""Carrying trained weights over to a network with other classes or an edited yaml."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from ioulab.models.network import Network


class StaleInput(NamedTuple):
    """A 'from' that kept its number although the layer that it named has moved. All three are the target's layers."""

    layer: int
    written: int
    expected: int


@dataclass(frozen=True)
class Transfer:
    """Which tensors before the head a network can take from a trained one. It follows from their shapes alone."""

    origins: dict[int, int]  # the source's layer, by the target's
    keys: dict[int, list[str]]  # of the tensors that fit, for each of the target's layers
    totals: dict[int, int]  # how many tensors each of those layers has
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
        if any(offered[key].ndim > 1 for key in fitting):  # norms mean nothing without their kernels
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


def _stale_inputs(source: Network, target: Network, pairs: Mapping[int, int]) -> list[StaleInput]:
    """Find the inputs that the target's yaml still numbers as the source's did, though layers have moved since."""
    if source.spec.header.width_multiple != target.spec.header.width_multiple:
        return []  # layers of one shape are then at different depths, so their pairs say nothing of the wiring
    moved_to = {origin: number for number, origin in pairs.items()}
    heads = {len(target.layers): len(source.layers)}
    stale = []
    for number, origin in sorted({**pairs, **heads}.items()):
        inputs = target.spec.layers[number].sources
        for written in source.spec.layers[origin].sources:
            expected = moved_to.get(written, written)
            is_own_choice = written == number - 1 or written == origin - 1 or target.spec.is_named(number, written)
            if written in inputs and expected not in inputs and not is_own_choice:
                stale.append(StaleInput(number, written, expected))
    return stale


def _pair_layers(source: Network, target: Network) -> dict[int, int]:
    """The source layer of each target layer: the one of its name, or else its match in a diff of the two networks."""
    by_name: dict[object, int] = {
        (layer.name, layer.module): layer.number for layer in source.spec.layers[:-1] if layer.name
    }
    pairs = {
        layer.number: by_name[layer.name, layer.module]
        for layer in target.spec.layers
        if (layer.name, layer.module) in by_name
    }
    for strictness in (3, 2, 1):  # layers alike in everything, then ever looser matches in the gaps between them
        left = [number for number in range(len(source.layers)) if number not in pairs.values()]
        for start, end, layers in _gaps(pairs, len(source.layers), len(target.layers)):
            origins = [number for number in left if start < number < end]
            offered = [_signature(source, number)[:strictness] for number in origins]
            wanted = [_signature(target, number)[:strictness] for number in layers]
            for first, second, length in SequenceMatcher(None, offered, wanted, autojunk=False).get_matching_blocks():
                pairs.update(zip(layers[second : second + length], origins[first : first + length], strict=True))
    return pairs


def _gaps(pairs: dict[int, int], source_count: int, target_count: int) -> list[tuple[int, int, list[int]]]:
    """Each run of unpaired target layers, with the source layers that its paired neighbours have."""
    posts = [(-1, -1), *sorted(pairs.items()), (target_count, source_count)]
    return [(start, end, list(range(before + 1, after))) for (before, start), (after, end) in pairwise(posts)]


def _signature(network: Network, number: int) -> tuple[object, ...]:
    shapes = tuple(tensor.shape for tensor in network.layers[number].state_dict().values())
    return network.spec.layers[number].module, shapes, repr(network.spec.layers[number].args)
