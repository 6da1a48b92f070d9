"""Task-aligned assignment (TOOD, arXiv 2108.07755): each object is trained on the points that predict it best.

Which points lie inside an object follows from the labels alone. So NumPy lists those pairs, and the device scores only
them, and not every object against every point. Every shape is known on the host, so nothing is read back.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ioulab.utils.assign import Matches, Targets
from ioulab.utils.boxes import Floats, Ints, sizes
from ioulab.utils.grid import Grid, send
from ioulab.utils.head_output import DistanceOutput

SCORE_POWER = 0.5
OVERLAP_POWER = 6
ALIGNMENT_EPSILON = 1e-9  # as large as a poor alignment at the start, so it takes the weight off such objects
Overlap = Callable[[Tensor, Tensor], Tensor]  # from (n, 4) predicted and true boxes to (n,) values in 0..1


class CandidatePairs(NamedTuple):
    """Each pair of an object and a point inside it, in the order of the objects. The tensors are on the device."""

    counts: Ints  # (objects,) the pairs of each
    objects: Tensor  # (pairs,) index into the targets
    points: Tensor  # (pairs,) index into `flat_slots`
    flat_slots: Tensor  # (points,) the slots that are in any pair, numbered through the whole batch
    boxes: Tensor  # (pairs, 4) the objects' boxes
    classes: Tensor  # (pairs,)


def candidate_pairs(targets: Targets, grid: Grid, floor: float | None) -> CandidatePairs:
    """List the points inside each object. A side is first raised to `floor` pixels, by default the second stride."""
    if floor is None:
        floor = grid.strides[:2][-1]
    growth = (floor - sizes(targets.boxes).astype(np.float64)).clip(min=0) / 2
    objects, slots = _slots_inside(targets.boxes + np.concatenate((-growth, growth), axis=1), grid)
    flat_slots = targets.images[objects] * len(grid) + slots
    is_in_a_pair = np.bincount(flat_slots) > 0
    points = (is_in_a_pair.cumsum() - 1)[flat_slots]
    objects_on_device = send(objects, grid.device)
    return CandidatePairs(
        counts=np.bincount(objects, minlength=len(targets.boxes)),
        objects=objects_on_device,
        points=send(points, grid.device),
        flat_slots=send(np.flatnonzero(is_in_a_pair), grid.device),
        boxes=send(targets.boxes, grid.device).index_select(0, objects_on_device),
        classes=send(targets.classes, grid.device).long().index_select(0, objects_on_device),
    )


def _slots_inside(boxes: Floats, grid: Grid) -> tuple[Ints, Ints]:
    """Return the index of the box and the slot, for each cell whose centre is strictly inside one of (n, 4) boxes."""
    in_cells = boxes[:, None] / grid.strides[:, None] - 0.5  # (n, levels, 4), with the centres at whole numbers
    first = (np.floor(in_cells[..., :2]).astype(np.int64) + 1).clip(0, grid.shapes).reshape(-1, 2)
    end = np.ceil(in_cells[..., 2:]).astype(np.int64).clip(0, grid.shapes).reshape(-1, 2)
    widths, heights = (end - first).clip(min=0).T
    # On each level, a box holds one run of neighbouring slots in each of its rows.
    window, row = _enumerate_runs(heights)
    box, level = np.divmod(window, len(grid.strides))
    run_starts = grid.first_slot[level] + (first[window, 1] + row) * grid.shapes[level, 0] + first[window, 0]
    run, column = _enumerate_runs(widths[window])
    return box[run], run_starts[run] + column


def _enumerate_runs(lengths: Ints) -> tuple[Ints, Ints]:
    """For runs of those lengths laid end to end, return each item's run and its position in that run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - (lengths.cumsum() - lengths)[runs]


@torch.no_grad()
def assign_task_aligned(
    output: DistanceOutput, pairs: CandidatePairs, overlap_of: Overlap, top_k: int, keep_only_best: bool = False
) -> Matches:
    """Give each object its `top_k` best-aligned points, or with `keep_only_best` the best of those that it keeps.

    There is a match for every choice. One that is lost, or that repeats another, has a weight of 0.
    """
    overlap = overlap_of(output.boxes_at(pairs.flat_slots).index_select(0, pairs.points), pairs.boxes)
    scores = output.scores_at(pairs.flat_slots[pairs.points], pairs.classes)
    alignment = scores.pow(SCORE_POWER) * overlap.pow(OVERLAP_POWER)

    chosen = _best_pairs(pairs, alignment, top_k)
    chosen, is_kept = _settle_conflicts(pairs, overlap, chosen, alignment[chosen] > 0)
    objects = pairs.objects[chosen]
    object_count = len(pairs.counts)
    if keep_only_best:
        best = _first_of_largest(alignment[chosen] * is_kept, objects, object_count)
        is_kept &= best[objects] == torch.arange(len(chosen), device=chosen.device)

    kept_alignment = alignment[chosen] * is_kept
    best_alignment = _largest(kept_alignment, objects, object_count)
    best_overlap = _largest(overlap[chosen] * is_kept, objects, object_count)
    weights = kept_alignment * (best_overlap / (best_alignment + ALIGNMENT_EPSILON))[objects]
    return Matches(objects, pairs.flat_slots[pairs.points[chosen]] % len(output.grid), weights)


def _best_pairs(pairs: CandidatePairs, alignment: Tensor, top_k: int) -> Tensor:
    """Return the indices of each object's `top_k` pairs of highest alignment, or of all that it has."""
    # Floats from 0 up are in the same order as their bits, so one sort orders by object and then by falling alignment.
    order = (pairs.objects * 2**32 - alignment.view(torch.int32)).argsort(stable=True)
    objects, ranks = _enumerate_runs(pairs.counts.clip(max=top_k))
    first_pairs = pairs.counts.cumsum() - pairs.counts
    return order[send(first_pairs[objects] + ranks, order.device)]


def _settle_conflicts(
    pairs: CandidatePairs, overlap: Tensor, chosen: Tensor, is_claim: Tensor
) -> tuple[Tensor, Tensor]:
    """Give a point that several objects claim to the object around it that it overlaps best, claimant or not.

    Return the pair that each choice has become, and whether that choice is the one that stands for its point.
    """
    point_count = len(pairs.flat_slots)
    points = pairs.points[chosen]
    claims = overlap.new_zeros(point_count).index_add_(0, points, is_claim.float())
    winners = _first_of_largest(overlap, pairs.points, point_count)
    settled = torch.where(claims[points] > 1, winners[points], chosen)
    first_claims = _first_of_largest(is_claim.float(), points, point_count)
    return settled, is_claim & (first_claims[points] == torch.arange(len(chosen), device=chosen.device))


def _largest(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the largest value in each group. No value is below 0."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")


def _first_of_largest(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the index of each group's largest value, and of equal ones the earliest."""
    last = len(values) - 1
    is_largest = values == _largest(values, groups, group_count)[groups]
    from_end = torch.arange(last, -1, -1, dtype=torch.int32, device=values.device)  # MPS reduces no int64
    return last - _largest(from_end * is_largest, groups, group_count).long()
