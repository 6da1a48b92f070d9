"""Reporting the images that a split shares with an earlier one, which flatter its scores."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from ioulab.datasets.records import SPLITS, Record
from ioulab.datasets.relatives import find_relatives
from ioulab.datasets.scan_report import ScanReport

SPLIT_ADJECTIVES = {"train": "training", "val": "validation", "test": "test"}
LEAKS = (  # in the order of the fields of `Relatives`, each with the sign between an example's two images
    ("are also {} images, or near copies of them", "="),
    ("are named after the same photos as {} images", "and"),
    ("are frames of the same clips as {} images", "and"),
)


def note_leaks(splits: Mapping[str, Sequence[Record]], scan_report: ScanReport) -> None:
    """Report each image that has a copy, or a frame of its clip, in an earlier split."""
    names = [split for split in SPLITS if splits.get(split)]
    if len(names) < 2:
        return
    relatives = np.array(find_relatives([splits[split] for split in names]))
    ends = np.cumsum([len(splits[split]) for split in names])
    by_split = dict(zip(names, np.split(relatives, ends[:-1], axis=1), strict=True))

    for earlier, later in combinations(names, 2):
        is_reported = np.zeros(len(splits[later]), bool)
        kinds = zip(LEAKS, by_split[earlier], by_split[later], strict=True)
        for (relation, sign), earlier_groups, later_groups in kinds:
            leaked = np.flatnonzero(np.isin(later_groups, earlier_groups) & ~is_reported)
            if not len(leaked):
                continue
            is_reported[leaked] = True
            subject = f"{SPLIT_ADJECTIVES[later].capitalize()} images"
            leak = f"{subject} {relation.format(SPLIT_ADJECTIVES[earlier])}, so their scores will be too high"
            member_of_group = dict(zip(earlier_groups.tolist(), splits[earlier], strict=True))
            for index in leaked.tolist():
                image = splits[later][index].path
                relative = member_of_group[later_groups[index]].path
                scan_report.note(leak, image if image == relative else f"{image} {sign} {relative}")
