"""Describing a dataset that is given as a folder, from the layouts that labelling tools and benchmarks use."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ioulab.datasets.coco import looks_like_coco
from ioulab.datasets.description import Description, Source, describe_yaml, names_problem
from ioulab.datasets.lists import KERAS_LINE
from ioulab.datasets.paths import numbered_lines, pictures_under, split_named_by, walk
from ioulab.datasets.sidecars import CLASS_LISTS, IMAGE_FOLDERS
from ioulab.errors import IoULabError
from ioulab.images import is_picture
from ioulab.yaml_files import read_yaml

log = logging.getLogger(__name__)
Splits = dict[str, list[Source]]
DEPTH = 4  # to VOCdevkit/VOC2007/ImageSets/Main


def describe_folder(root: Path) -> Description:
    folders = dict(walk(root, DEPTH))
    below = [folder for folder in folders if folder.parent == root and folder != root]
    if (
        len(below) == 1
        and not folders[root]
        and not split_named_by([below[0].name])
        and below[0].name.lower() not in IMAGE_FOLDERS
    ):
        return describe_folder(below[0])  # as an archive unpacks
    if data_yaml := _data_yaml(root, folders[root]):
        return describe_yaml(read_yaml(data_yaml))
    splits = _coco_files(root, folders) or _image_sets(folders) or _list_files(root, folders[root]) or _by_folder(root)
    return Description(root, root, class_list(folders), splits, {})


def _data_yaml(root: Path, files: list[str]) -> Path | None:
    yamls = [root / name for name in files if name.lower().endswith((".yaml", ".yml"))]
    found = [
        path
        for path in yamls
        if re.search(rb"(?m)^\W*(train|val)\W*:", path.read_bytes()[:100_000].replace(b"\0", b""))
    ]
    if len(found) > 1:
        raise IoULabError(f"{root} has several data yamls: {', '.join(path.name for path in found)}. Name one.")
    return found[0] if found else None


def _grouped(sources: Iterable[Path], root: Path, with_name: bool) -> dict[str, list[Path]]:
    """By the split that their paths name. With no split anywhere, all is train."""
    groups: defaultdict[str | None, list[Path]] = defaultdict(list)
    for path in sources:
        groups[split_named_by(path.relative_to(root).parts[: None if with_name else -1])].append(path)
    loose = groups.pop(None, [])
    if loose and "train" in groups:
        log.warning("%d files belong to no split, and were left out: %s and so on.", len(loose), loose[0])
    elif loose:
        groups["train"] = loose
    return {split: paths for split, paths in groups.items() if split}


def _coco_files(root: Path, folders: dict[Path, list[str]]) -> Splits:
    files = [folder / name for folder, names in folders.items() for name in names if name.lower().endswith(".json")]
    # COCO's own annotations folder also has captions, keypoints and more.
    files = [path for path in files if path.name.startswith("instances")] or list(filter(looks_like_coco, files))
    groups = _grouped(files, root, with_name=True)
    for split, paths in groups.items():
        if len({path.parent for path in paths}) < len(paths):
            shown = ", ".join(path.name for path in paths[:4])
            raise IoULabError(f"{root} has several COCO files for {split}: {shown}. Name those to use in a data yaml.")
    return {split: list(paths) for split, paths in groups.items()}


def _image_sets(folders: dict[Path, list[str]]) -> Splits:
    splits: Splits = defaultdict(list)
    for folder, names in folders.items():
        if [part.lower() for part in folder.parts[-2:]] == ["imagesets", "main"]:
            lists = {name.lower(): folder / name for name in names if (folder / name).stat().st_size}
            val = next((lists[name] for name in ("val.txt", "valid.txt", "validation.txt") if name in lists), None)
            train = lists.get("train.txt") if val else lists.get("trainval.txt") or lists.get("train.txt")
            for split, listing in {"train": train, "val": val, "test": lists.get("test.txt")}.items():
                if listing:
                    splits[split].append(listing)
    return dict(splits)


def _list_files(root: Path, names: list[str]) -> Splits:
    if any(is_picture(Path(name)) for name in names):  # then the text files are labels, but for Roboflow's one list
        names = ["_annotations.txt"] if "_annotations.txt" in names else []
    lists = [root / name for name in names if name.lower().endswith(".txt") and "trainval" not in name]
    lists = [path for path in lists if any(KERAS_LINE.fullmatch(line) for _, line in numbered_lines(path)[:1])]
    return {split: list(paths) for split, paths in _grouped(lists, root, with_name=True).items()}


def _by_folder(root: Path) -> Splits:
    pictures = pictures_under(root)
    # Beside a folder of images there are often masks and previews.
    proper = [path for path in pictures if any(part.lower() in IMAGE_FOLDERS for part in path.relative_to(root).parts)]
    if not pictures:
        raise IoULabError(f"no images in {root}. Give a data yaml, or the folder that holds the images and labels.")
    if 0 < len(proper) < len(pictures):
        outsider = min(set(pictures) - set(proper))
        log.warning(
            "%d pictures outside the images folder were left out: %s and so on.", len(pictures) - len(proper), outsider
        )
    return {split: [images] for split, images in _grouped(proper or pictures, root, with_name=False).items()}


def class_list(folders: dict[Path, list[str]]) -> tuple[str, ...] | None:
    """From the files that labelling tools keep the class names in, a name on each line."""
    for wanted in CLASS_LISTS:
        files = [folder / wanted for folder, names in folders.items() if wanted in names]
        lists = {tuple(line for _, line in numbered_lines(file)): file for file in files}
        if len(lists) > 1:
            first, second, *_ = lists.values()
            raise IoULabError(f"{first} and {second} list different classes. Make them agree, or write a data yaml.")
        for names, file in lists.items():
            if problem := names_problem(names):
                raise IoULabError(f"{file}: {problem}")
            return names
    return None
