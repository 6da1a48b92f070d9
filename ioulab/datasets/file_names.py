"""What images' names tell: which photo a copy was made from, and which clip a frame is of."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ioulab.datasets.split_names import split_named_by

ROBOFLOW_MARK = re.compile(r"[.-]rf[.-]")  # as in cat_jpg.rf.<hash>.jpg; a second export turns the dots into dashes
FORMAT_ENDING = re.compile(r"([_.](jpe?g|png|bmp|webp|tiff?))+$")
AUGMENTATION = (
    r"(aug(mented)?|[hv]?flip(ped)?|mirror(ed)?|rot(ated?)?|blur(red)?|nois[ey]|bright(ness)?|crop(ped)?|copy)"
    r"([ _-]?\d+)?"
)
AUGMENTED_START = re.compile(rf"^({AUGMENTATION}[ _-]+)+")
AUGMENTED_ENDING = re.compile(rf"([ _-]+{AUGMENTATION})+$")
DOTA_TILE_ENDING = re.compile(r"__[\d.]+__\d+___\d+$")  # as in P0001__1024__0___824
LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,30})\D*$")
FRAME_NUMBER = re.compile(r"(?<![a-z])frame[ _-]?(\d{3,30})(?!\d)")  # other numbers may follow it
TIME = re.compile(r"\d+\.\d+|\d{3,}")  # after a frame's number; a short number is a camera's or a clip's
BARE_FRAME = re.compile(r"frames?[ _.-]*")
# These are searched in the text before the number. A number alone, as in IMG_0001, makes no clip.
CLIP_WORD = r"(?<![a-z])(clip|video|vid|seq|sequence|mvi)[ _-]?\d+"
CLIP_NAME = re.compile(rf"(?<![a-z])frames?[ _.-]*$|[_.](mp4|mov|avi|mkv|webm)[ _-]+$|{CLIP_WORD}[ _.-]+(f|img)?$")
CLIP_FOLDER = re.compile(rf"{CLIP_WORD}$|\.(mp4|mov|avi|mkv|webm)$")
FRAMES_FOLDERS = ("images", "imgs", "img", "img1", "frames")  # within a clip's folder


class Series(NamedTuple):
    """These images have the same name, except for one number."""

    images: list[int]  # their indices, in the order of the numbers
    is_named_as_clip: bool


def photo_name(image: Path) -> str:
    """Return the image's stem in lower case, without what Roboflow adds to it."""
    name, *hashes = ROBOFLOW_MARK.split(image.stem.lower())
    return FORMAT_ENDING.sub("", name) if hashes else name


def named_copies(images: Sequence[Path]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of images that are named as copies of one photo."""
    names = list(map(photo_name, images))
    first_of_name = {name: index for index, name in reversed(list(enumerate(names)))}
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        if ROBOFLOW_MARK.search(image.stem):
            yield first_of_name[name], index
        if tile := DOTA_TILE_ENDING.search(name):
            yield first_of_name.setdefault(name[: tile.start()], index), index
        for original in (AUGMENTED_START.sub("", name), AUGMENTED_ENDING.sub("", name)):
            if original != name and original in first_of_name:
                yield first_of_name[original], index


def numbered_series(images: Sequence[Path]) -> Iterator[Series]:
    """Yield the series among the images. One may be spread over folders, as it is when its frames were shuffled."""
    numbers: dict[int, int] = {}
    by_pattern: defaultdict[tuple[str, str], defaultdict[Path, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, image in enumerate(images):
        name = photo_name(image)
        if match := FRAME_NUMBER.search(name) or LAST_NUMBER.search(name):
            numbers[index] = int(match[1])
            pattern = (name[: match.start(1)], TIME.sub("", name[match.end(1) :]))
            by_pattern[pattern][image.parent].append(index)

    is_clip_folder = functools.cache(_is_clip_folder)
    without_splits = functools.cache(_without_splits)
    for (prefix, _), by_folder in by_pattern.items():
        by_clip = defaultdict(list)
        for folder, members in by_folder.items():
            folder_tells_clip = is_clip_folder(folder) or bool(BARE_FRAME.fullmatch(prefix))
            by_clip[without_splits(folder) if folder_tells_clip else None].append(members)
        for clip_folder, folders in by_clip.items():
            is_named_as_clip = clip_folder is not None or bool(CLIP_NAME.search(prefix))
            if not _each_counts_anew([{numbers[index] for index in members} for members in folders]):
                folders = [[index for members in folders for index in members]]
            for members in folders:
                yield Series(sorted(members, key=numbers.__getitem__), is_named_as_clip)


def _is_clip_folder(folder: Path) -> bool:
    if folder.name.lower() in FRAMES_FOLDERS:
        folder = folder.parent
    return bool(CLIP_FOLDER.search(folder.name.lower()))


def _without_splits(folder: Path) -> tuple[str, ...]:
    """Return what train/video1 and val/video1 have in common."""
    return tuple(part for part in folder.parts if not split_named_by([part]))


def _each_counts_anew(numbers_by_folder: Sequence[set[int]]) -> bool:
    """Tell whether folders repeat each other's numbers. A few repeats are only frames that were filed twice."""
    counts = list(map(len, numbers_by_folder))
    repeats = sum(counts) - len(set().union(*numbers_by_folder))
    return repeats > (sum(counts) - max(counts)) / 4


def natural_order(image: Path) -> list[str]:
    """Return a sort key that puts frame9 before frame10, in whichever folder they are."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(30), part) for part in (photo_name(image), str(image))]
