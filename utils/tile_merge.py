"""Joining the detections of overlapping tiles into those of the whole image."""

from collections.abc import Iterator, Sequence

import numpy as np

from ioulab.utils.boxes import Detections, Flags, Floats, areas, intersection, pairwise_iou, sizes

CUT_MARGIN = 0.015  # of a tile: a box that ends this near a seam may go on beyond it
CORE_MARGIN = 0.1  # of a tile: a box centred this near a seam is left to the neighbour, which sees more around it
SAME_OBJECT_IOU = 0.5
OUTWARD = np.array([-1, -1, 1, 1])


def join_tiles(found: Sequence[Detections], windows: Floats) -> Detections:
    """`found` and the (tiles, 4) `windows` are in the image's pixels. Objects seen whole twice are left to NMS."""
    everything = Detections.join(found)
    starts = np.cumsum([0, *map(len, found)])
    own = np.repeat(windows, np.diff(starts), axis=0)
    at_seam = own * OUTWARD < (windows * OUTWARD).max(axis=0)
    side = np.tile(sizes(own), 2)
    cut = at_seam & ((own - everything.boxes) * OUTWARD < CUT_MARGIN * side)
    centres = np.tile(everything.boxes[:, :2] + everything.boxes[:, 2:], 2) / 2
    in_core = ~(at_seam & ((own - centres) * OUTWARD < CORE_MARGIN * side)).any(axis=1)

    leaders = list(range(len(everything)))  # each group of one object's views is led by its best

    def leader_of(row: int) -> int:
        while leaders[row] != row:
            row = leaders[row]
        return row

    for first, second in _same_objects(everything, cut.any(axis=1), starts, windows):
        worse, better = sorted(map(leader_of, (first, second)), key=lambda row: everything.scores[row])
        leaders[worse] = better
    groups = np.array([leader_of(row) for row in range(len(leaders))], int)

    reach = everything.boxes * OUTWARD
    np.maximum.at(reach, groups, reach.copy())
    np.logical_or.at(in_core, groups, in_core.copy())
    joined = Detections(np.where(cut, reach * OUTWARD, everything.boxes), everything.scores, everything.classes)
    kept = np.flatnonzero((groups == np.arange(len(groups))) & in_core)
    return joined[kept[np.argsort(-joined.scores[kept], kind="stable")]]


def _same_objects(found: Detections, is_cut: Flags, starts: np.ndarray, windows: Floats) -> Iterator[tuple[int, int]]:
    """Pairs of rows from two tiles, one at least cut, that agree within the area that both tiles show."""
    for tile, window in enumerate(windows):
        for other in tile + 1 + np.flatnonzero(areas(intersection(windows[tile + 1 :], window)) > 0):
            shared = intersection(windows[other], window)
            rows, columns = (np.arange(starts[one], starts[one + 1]) for one in (tile, other))
            rows, columns = (side[areas(intersection(found.boxes[side], shared)) > 0] for side in (rows, columns))
            iou = pairwise_iou(intersection(found.boxes[rows], shared), intersection(found.boxes[columns], shared))
            alike = (iou > SAME_OBJECT_IOU) & (found.classes[rows, None] == found.classes[columns])
            taken = set[int]()
            for row, column in np.argwhere(alike):  # best first, as each tile's detections are sorted
                first, second = int(rows[row]), int(columns[column])
                if not taken & {first, second}:
                    taken |= {first, second}
                    if is_cut[first] or is_cut[second]:
                        yield first, second
