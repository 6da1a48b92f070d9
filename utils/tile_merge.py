"""Joining the detections of overlapping tiles into those of the whole image.

A seam is an edge of a tile that is not an edge of the image. An object on a seam is seen in parts by several tiles.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ioulab.utils.boxes import Detections, Flags, Floats, Ints, areas, intersection, pairwise_iou, sizes

CUT_MARGIN = 0.015  # of a tile: a box that ends this near a seam may go on beyond it
CORE_MARGIN = 0.1  # of a tile: a box centred this near a seam is left to the neighbour, which sees more around it
SAME_OBJECT_IOU = 0.5
OUTWARD = np.array([-1, -1, 1, 1])  # times xyxy, this makes "further out" mean "larger" for all four edges


def join_tiles(found: Sequence[Detections], windows: Floats) -> Detections:
    """Join the parts of each object that seams have cut. An object that two tiles see whole is left to NMS.

    Each tile's detections and the (tiles, 4) `windows` are in the image's pixels.
    """
    detections = Detections.join(found)
    boxes = detections.boxes
    starts = np.cumsum([0, *map(len, found)])  # the index of each tile's first detection

    # Each of these has a value for each of the four edges of each box.
    tile_edges = np.repeat(windows, np.diff(starts), axis=0)
    tile_sides = np.tile(sizes(tile_edges), 2)
    centres = np.tile(boxes[:, :2] + boxes[:, 2:], 2) / 2
    is_seam = tile_edges * OUTWARD < (windows * OUTWARD).max(axis=0)
    is_cut = is_seam & ((tile_edges - boxes) * OUTWARD < CUT_MARGIN * tile_sides)
    is_centred_near_seam = is_seam & ((tile_edges - centres) * OUTWARD < CORE_MARGIN * tile_sides)

    pairs = _same_objects(detections, starts, windows)
    cut_pairs = [(first, second) for first, second in pairs if is_cut[first].any() or is_cut[second].any()]
    leaders = _group_leaders(cut_pairs, detections.scores)

    # A leader's cut edges move out to the furthest in its group. It is kept if any of its group is in a tile's core.
    furthest = boxes * OUTWARD
    np.maximum.at(furthest, leaders, furthest.copy())
    is_in_core: Flags = np.asarray(~is_centred_near_seam.any(axis=1))
    np.logical_or.at(is_in_core, leaders, is_in_core.copy())
    joined = Detections(np.where(is_cut, furthest * OUTWARD, boxes), detections.scores, detections.classes)
    is_leader = leaders == np.arange(len(leaders))
    kept = np.flatnonzero(is_leader & is_in_core)
    return joined[kept[np.argsort(-joined.scores[kept], kind="stable")]]


def _group_leaders(pairs: Iterable[tuple[int, int]], scores: Floats) -> Ints:
    """Group the detections that pairs link, and return for each the index of the best in its group.

    This is union-find. SciPy has it too, but is slow to import for detection.
    """
    parents = list(range(len(scores)))

    def leader_of(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for first, second in pairs:
        worse, better = sorted((leader_of(first), leader_of(second)), key=lambda index: scores[index])
        parents[worse] = better
    return np.array([leader_of(index) for index in range(len(parents))], int)


def _same_objects(found: Detections, starts: Ints, windows: Floats) -> Iterator[tuple[int, int]]:
    """Yield the pairs of detections from two tiles that agree within the area that both tiles show."""
    for tile, window in enumerate(windows):
        overlaps_later_tile = areas(intersection(windows[tile + 1 :], window)) > 0
        for neighbour in tile + 1 + np.flatnonzero(overlaps_later_tile):
            shared = intersection(windows[neighbour], window)
            own = np.arange(starts[tile], starts[tile + 1])
            others = np.arange(starts[neighbour], starts[neighbour + 1])
            yield from _match_within(shared, found, own, others)


def _match_within(shared: Floats, found: Detections, own: Ints, others: Ints) -> Iterator[tuple[int, int]]:
    """Match two tiles' detections one to one, by their class and by their parts within the shared area."""
    own, own_parts = _parts_within(shared, found.boxes, own)
    others, other_parts = _parts_within(shared, found.boxes, others)
    has_same_class = found.classes[own, None] == found.classes[others]
    is_alike = has_same_class & (pairwise_iou(own_parts, other_parts) > SAME_OBJECT_IOU)
    matched: set[int] = set()
    for row, column in np.argwhere(is_alike):  # best first, as each tile's detections are sorted
        pair = (int(own[row]), int(others[column]))
        if matched.isdisjoint(pair):
            matched.update(pair)
            yield pair


def _parts_within(shared: Floats, boxes: Floats, indices: Ints) -> tuple[Ints, Floats]:
    """Return the indices of those boxes that reach into the shared area, and their parts within it."""
    parts = intersection(boxes[indices], shared)
    is_within = areas(parts) > 0
    return indices[is_within], parts[is_within]
