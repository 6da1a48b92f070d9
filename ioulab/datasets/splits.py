"""Dividing images into splits, so that the copies of a photo and the frames of a clip stay together."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ioulab.datasets.file_names import named_copies, natural_order
from ioulab.datasets.records import Record
from ioulab.datasets.relatives import find_relatives
from ioulab.errors import IoULabError
from ioulab.system.tables import printable

log = logging.getLogger(__name__)
Group = list[Record]  # images that go to one split
HELD_OUT_SHARE = 0.2
SAMPLED_BYTES = 1 << 16
# A group is large if it has more images than both of these. Chance cannot be trusted to divide such groups evenly.
LARGE_GROUP_IMAGES = 3
LARGE_GROUP_SHARE = 0.02
IMAGES = -1  # these two are balanced as if they were class ids
LABELLED_IMAGES = -2


def hold_out(records: Sequence[Record], salt: bytes = b"") -> list[list[Record]]:
    """Divide the records into train and val. Another `salt` gives an unrelated division.

    Where all groups are small, a hash of each one's first image decides, so adding images moves few of the old ones.
    """
    groups = _groups(records)
    if any(_is_large(group, len(records)) for group in groups) or sum(map(_has_labels, groups)) < 2:
        shares = (1 - HELD_OUT_SHARE, HELD_OUT_SHARE)
        return _in_order(records, _balanced(groups, shares, seed=int.from_bytes(salt, "big")))
    return _in_order(records, _by_hash(groups, salt))


def hold_out_ungrouped(records: Sequence[Record], salt: bytes = b"") -> list[list[Record]]:
    """Divide the records as releases before 0.3.0 did. Their stored runs rely on this, so it must not change."""
    return _in_order(records, _by_hash([[record] for record in records], salt))


def split_by_shares(records: Sequence[Record], shares: Sequence[float], seed: int) -> list[list[Record]]:
    """Divide the records so that each split has about its share of the images, and of each class's objects."""
    return _in_order(records, _balanced(_groups(records), shares, seed))


def _groups(records: Sequence[Record]) -> list[Group]:
    """Return the groups of relatives, each in the order of its images' names."""
    groups = defaultdict(list)
    for record, clip in zip(records, find_relatives([records]).clips.tolist() if records else (), strict=True):
        groups[clip].append(record)
    for group in groups.values():
        if len(group) > 1:
            group.sort(key=lambda record: natural_order(record.path))
    return list(groups.values())


def _in_order(records: Sequence[Record], splits: Sequence[Sequence[Group]]) -> list[list[Record]]:
    """Return each split's records in the order that they came in."""
    members = ({id(record) for group in groups for record in group} for groups in splits)
    return [[record for record in records if id(record) in ids] for ids in members]


def _has_labels(group: Group) -> bool:
    return not all(record.ignored.all() for record in group)


def _is_large(group: Group, image_count: int) -> bool:
    return len(group) > max(LARGE_GROUP_IMAGES, LARGE_GROUP_SHARE * image_count)


def _too_few_labels(split_count: int) -> IoULabError:
    return IoULabError(
        f"the dataset has too few labelled images to make {split_count} splits, as copies count once. Add more."
    )


def _by_hash(groups: Sequence[Group], salt: bytes) -> list[list[Group]]:
    hashes = [_unit_hash(group[0].path, salt) for group in groups]
    labelled = sorted({value for value, group in zip(hashes, groups, strict=True) if _has_labels(group)})
    if len(labelled) < 2:
        raise _too_few_labels(2)
    # With a handful of images, chance could leave a split with no labels.
    threshold = min(max(HELD_OUT_SHARE, labelled[0]), labelled[-2])
    train = [group for value, group in zip(hashes, groups, strict=True) if value > threshold]
    val = [group for value, group in zip(hashes, groups, strict=True) if value <= threshold]
    return [train, val]


def _unit_hash(image: Path, salt: bytes = b"") -> float:
    """Return a number from 0 to 1, which identical files share, as do Roboflow's variants of one photo."""
    original_name, roboflow_mark, _ = image.name.partition(".rf.")
    if roboflow_mark:
        key = os.fsencode(original_name)
    else:
        with image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - SAMPLED_BYTES, 0) // 2)
            key = b"%d:" % size + file.read(SAMPLED_BYTES)
    return int.from_bytes(hashlib.sha256(salt + key).digest()[:6], "big") / 2**48


def _balanced(groups: list[Group], shares: Sequence[float], seed: int) -> list[list[Group]]:
    """Give each group in turn to the split that lacks it most: large groups first, and then rare classes."""
    groups = _with_dominant_clip_cut(groups, shares)
    if sum(map(_has_labels, groups)) < len(shares):
        raise _too_few_labels(len(shares))
    contents = list(map(_content, groups))
    balance = _Balance(contents, shares)

    def turn(index: int) -> tuple[int, int]:
        is_large = _is_large(groups[index], balance.totals[IMAGES])
        rarest = min(balance.groups_left[key] for key in contents[index])
        return -len(groups[index]) if is_large else 0, rarest

    shuffled = sorted(range(len(groups)), key=lambda index: hashlib.sha256(b"%d %d" % (seed, index)).digest())
    splits: list[list[Group]] = [[] for _ in shares]
    for index in sorted(shuffled, key=turn):
        splits[balance.place(contents[index])].append(groups[index])
    return splits


def _content(group: Group) -> Counter[int]:
    """Count the group's objects by class id, and its images."""
    content = Counter(class_id for record in group for class_id in record.classes[~record.ignored].tolist())
    if content:
        content[LABELLED_IMAGES] = sum(not record.ignored.all() for record in group)
    content[IMAGES] = len(group)
    return content


class _Balance:
    """This counts what each split holds so far, and chooses the split for the next group."""

    def __init__(self, contents: Sequence[Counter[int]], shares: Sequence[float]) -> None:
        self.totals: Counter[int] = Counter()
        self.groups_left: Counter[int] = Counter()
        for content in contents:
            self.totals.update(content)
            self.groups_left.update(content.keys())
        self._shares = shares
        self._held: list[Counter[int]] = [Counter() for _ in shares]

    def place(self, content: Counter[int]) -> int:
        """Add a group's content to the split that it suits best, and return that split's index."""
        # These are the classes that some split will lack for good, unless this group goes to a split that lacks them.
        scarce = {key for key in content if self.groups_left[key] <= sum(key not in held for held in self._held)}
        split = min(range(len(self._held)), key=lambda split: self._drawbacks(content, scarce, split))
        self._held[split].update(content)
        self.groups_left.subtract(content.keys())
        return split

    def _drawbacks(self, content: Counter[int], scarce: set[int], split: int) -> tuple[bool, int, bool, float]:
        """Return what speaks against giving the group to that split, the gravest first."""
        held = self._held[split]
        share = self._shares[split]
        wanted_images = share * self.totals[IMAGES]
        supplied = {key for key in scarce if key not in held}
        leaves_a_split_unlabelled = LABELLED_IMAGES in scarce - supplied
        supplied_classes = len(supplied) if content[IMAGES] <= max(2 * wanted_images, 1) else 0
        overflows = held[IMAGES] + content[IMAGES] > wanted_images + 0.5
        # This is the rise in the chi-square distance between the splits' shares of each class and the wanted shares.
        imbalance = sum(count * (2 * held[key] + count) / self.totals[key] ** 2 for key, count in content.items())
        return leaves_a_split_unlabelled, -supplied_classes, overflows, imbalance / share


def _with_dominant_clip_cut(groups: list[Group], shares: Sequence[float]) -> list[Group]:
    """Return the groups, with the largest cut into consecutive parts if the others cannot fill the smaller splits."""
    labelled = list(filter(_has_labels, groups))
    if not labelled:
        return groups
    clip = max(labelled, key=len)
    other_images = sum(map(len, labelled)) - len(clip)
    if len(labelled) >= len(shares) and other_images >= (1 - max(shares)) / 2 * (other_images + len(clip)):
        return groups

    frames = _frames_with_their_copies(clip)
    labelled_frames = [index for index, frame in enumerate(frames) if _has_labels(frame)]
    spare_frames = len(labelled_frames) - len(shares)
    if spare_frames < 0:
        return groups
    part_numbers = np.arange(1, len(shares))
    wanted_starts = np.rint(np.cumsum(shares)[:-1] * len(labelled_frames)).astype(int)
    starts = part_numbers + np.maximum.accumulate((wanted_starts - part_numbers).clip(0, spare_frames))
    log.warning(
        "%d images, from %s to %s, are one clip or one scene. Too few others are left, so it is cut in the order of "
        "its names. For true scores, add images of other clips.",
        len(clip),
        printable(clip[0].path.name),
        printable(clip[-1].path.name),
    )
    parts = np.split(np.arange(len(frames)), [labelled_frames[start] for start in starts])
    others = [group for group in groups if group is not clip]
    return others + [[record for index in part for record in frames[index]] for part in parts]


def _frames_with_their_copies(clip: Group) -> list[Group]:
    """Return a group for each frame, in the clip's order. A frame's copies may have names that sort far from it."""
    paths = [record.path for record in clip]
    originals = list(range(len(clip)))
    for original, copy in named_copies(paths):
        originals[copy] = original
    by_hash = defaultdict(list)
    for index in sorted(range(len(clip)), key=originals.__getitem__):
        by_hash[_unit_hash(paths[originals[index]])].append(clip[index])
    return list(by_hash.values())
