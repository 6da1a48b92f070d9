"""What images' names tell: which photo a copy was made from, and which clip a frame is of."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

ROBOFLOW_MARK = re.compile(r"[.-]rf[.-]")  # as in cat_jpg.rf.<hash>.jpg; a second export turns the dots into dashes
FORMAT_ENDING = re.compile(r"([_.](jpe?g|png|bmp|webp|tiff?))+$")
AUGMENTED_ENDING = re.compile(r"[ _-]+(aug(mented)?|[hv]?flip(ped)?|rot(ated?)?|blur(red)?|noise|copy)[ _-]?\d*$")
LAST_NUMBER = re.compile(r"(?<!\d)(\d{1,30})(\D*)$")
# These are searched in the text before the last number. A number alone, as in IMG_0001, makes no clip.
CLIP_WORD = r"(?<![a-z])(clip|video|vid|seq|sequence|mvi)[ _-]?\d+"
CLIP_NAME = re.compile(rf"(?<![a-z])frames?[ _.-]*$|[_.](mp4|mov|avi|mkv|webm)[ _-]+$|{CLIP_WORD}[ _.-]+(f|img)?$")
CLIP_FOLDER = re.compile(rf"{CLIP_WORD}$|\.(mp4|mov|avi|mkv|webm)$")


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
        original = AUGMENTED_ENDING.sub("", name)
        if original != name and original in first_of_name:
            yield first_of_name[original], index


def numbered_series(images: Sequence[Path]) -> Iterator[Series]:
    """Yield the series among the images. One may be spread over folders, as it is when its frames were shuffled."""
    numbers: dict[int, int] = {}
    by_pattern: defaultdict[tuple[str, str], defaultdict[Path, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, image in enumerate(images):
        name = photo_name(image)
        if match := LAST_NUMBER.search(name):
            numbers[index] = int(match[1])
            by_pattern[name[: match.start()], match[2]][image.parent].append(index)

    for (prefix, _), by_folder in by_pattern.items():
        is_clip_name = bool(CLIP_NAME.search(prefix))
        pooled = []
        for folder, members in by_folder.items():
            if CLIP_FOLDER.search(folder.name.lower()):
                yield Series(sorted(members, key=numbers.__getitem__), is_named_as_clip=True)
            else:
                pooled.append(members)
        first_numbers = {min(numbers[index] for index in members) for members in pooled}
        if len(first_numbers) == len(pooled):  # or else each folder counts anew, and so holds a series of its own
            pooled = [[index for members in pooled for index in members]]
        for members in filter(None, pooled):
            yield Series(sorted(members, key=numbers.__getitem__), is_clip_name)


def natural_order(image: Path) -> list[str]:
    """Return a sort key that puts frame9 before frame10, in whichever folder they are."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(30), part) for part in (photo_name(image), str(image))]
