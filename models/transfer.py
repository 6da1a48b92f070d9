"""Carrying trained weights over to a network with other classes or an edited yaml."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

from ioulab.models.head import Detect
from ioulab.models.network import Network


class StaleInput(NamedTuple):
    """A 'from' that kept its number although the row that it named has moved. All three are the target's rows."""

    row: int
    written: int
    expected: int


@dataclass(frozen=True)
class Transfer:
    loaded: dict[int, int]  # tensors, by the target's row number
    totals: dict[int, int]
    head_strides: list[int]  # the levels whose box and objectness outputs were loaded
    stale_inputs: list[StaleInput]


@torch.no_grad()
def transfer_weights(source: Network, target: Network, classes: Mapping[int, int]) -> Transfer:
    """`classes` gives the source's class for each of the target's that it knows."""
    totals = {number: len(row.state_dict()) for number, row in enumerate(target.rows)}
    loaded = dict.fromkeys(totals, 0)
    pairs = _pair_rows(source, target)
    for number, origin in pairs.items():
        wanted, offered = target.rows[number].state_dict(), source.rows[origin].state_dict()
        fitting = {
            key: tensor for key, tensor in offered.items() if key in wanted and wanted[key].shape == tensor.shape
        }
        if any(tensor.ndim > 1 for tensor in fitting.values()):  # norms mean nothing without their kernels
            target.rows[number].load_state_dict(fitting, strict=False)
            loaded[number] = len(fitting)
    head_strides = _transfer_head(source.head, target.head, classes)
    return Transfer(loaded, totals, head_strides, _stale_inputs(source, target, pairs))


def _stale_inputs(source: Network, target: Network, pairs: Mapping[int, int]) -> list[StaleInput]:
    """Find the inputs that the target's yaml still numbers as the source's did, though rows have moved since."""
    if source.spec.header.width_multiple != target.spec.header.width_multiple:
        return []  # rows of one shape are then at different depths, so their pairs say nothing of the wiring
    moved_to = {origin: number for number, origin in pairs.items()}
    heads = {len(target.rows): len(source.rows)}
    stale = []
    for number, origin in sorted({**pairs, **heads}.items()):
        inputs = target.spec.rows[number].sources
        for written in source.spec.rows[origin].sources:
            expected = moved_to.get(written, written)
            is_own_choice = written == number - 1 or written == origin - 1 or target.spec.is_named(number, written)
            if written in inputs and expected not in inputs and not is_own_choice:
                stale.append(StaleInput(number, written, expected))
    return stale


def _pair_rows(source: Network, target: Network) -> dict[int, int]:
    """The source row of each target row: the one of its name, or else its match in a diff of the two networks."""
    by_name: dict[object, int] = {(row.name, row.module): row.number for row in source.spec.rows[:-1] if row.name}
    pairs = {row.number: by_name[row.name, row.module] for row in target.spec.rows if (row.name, row.module) in by_name}
    for strictness in (3, 2, 1):  # rows alike in everything, then ever looser matches in the gaps between them
        left = [number for number in range(len(source.rows)) if number not in pairs.values()]
        for start, end, rows in _gaps(pairs, len(source.rows), len(target.rows)):
            origins = [number for number in left if start < number < end]
            offered = [_signature(source, number)[:strictness] for number in origins]
            wanted = [_signature(target, number)[:strictness] for number in rows]
            for first, second, length in SequenceMatcher(None, offered, wanted, autojunk=False).get_matching_blocks():
                pairs.update(zip(rows[second : second + length], origins[first : first + length], strict=True))
    return pairs


def _gaps(pairs: dict[int, int], source_count: int, target_count: int) -> list[tuple[int, int, list[int]]]:
    """Each run of unpaired target rows, with the source rows that its paired neighbours have."""
    posts = [(-1, -1), *sorted(pairs.items()), (target_count, source_count)]
    return [(start, end, list(range(before + 1, after))) for (before, start), (after, end) in pairwise(posts)]


def _signature(network: Network, number: int) -> tuple[object, ...]:
    shapes = tuple(tensor.shape for tensor in network.rows[number].state_dict().values())
    return network.spec.rows[number].module, shapes, repr(network.spec.rows[number].args)


def _transfer_head(source: Detect, target: Detect, classes: Mapping[int, int]) -> list[int]:
    """Near the anchor both decodes give much the same box, so the outputs carry over between loss families too."""
    rows, origins = ([0, 1, 2, 3, 4, *(5 + number for number in numbers)] for numbers in (classes, classes.values()))
    offered, strides = dict(zip(source.layout.strides, source.levels, strict=True)), []
    for stride, level in zip(target.layout.strides, target.levels, strict=True):
        if stride in offered and _fan(offered[stride], source) == _fan(level, target):
            for new, old in zip(level.parameters(), offered[stride].parameters(), strict=True):
                new.unflatten(0, (-1, 5 + target.classes))[:, rows] = old.unflatten(0, (-1, 5 + source.classes))[
                    :, origins
                ]
            strides.append(stride)
    return strides


def _fan(level: nn.Module, head: Detect) -> tuple[object, int]:
    return level.in_channels, len(head.layout.anchors[0])
