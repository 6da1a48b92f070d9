"""Describing a dataset that is given as a folder, from the layouts that labelling tools and benchmarks use."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ioulab.datasets.coco import looks_like_coco
from ioulab.datasets.dataset_config import DatasetConfig, Source, describe_yaml, names_problem
from ioulab.datasets.label_finder import CLASS_LISTS, IMAGE_FOLDER
from ioulab.datasets.lists import KERAS_LINE, listed_images
from ioulab.datasets.paths import SPLIT_WORDS, name_list, numbered_lines, split_named_by, walk
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_picture
from ioulab.system.yaml_files import read_yaml

Splits = dict[str, list[Source]]
DEPTH = 4  # to VOCdevkit/VOC2007/ImageSets/Main
SPLIT_KEY = re.compile(rf"(?i)(?:^|[\r\n{{])\W*({'|'.join(SPLIT_WORDS)})\W*:".encode())
OTHER_COCO_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


def describe_folder(root: Path) -> DatasetConfig:
    folders = dict(walk(root, DEPTH))
    if data_yaml := _data_yaml(root, folders):
        return describe_yaml(read_yaml(data_yaml))
    below = [folder for folder in folders if folder.parent == root and folder != root]
    is_wrapper = len(below) == 1 and all(name.lower().startswith(("readme", "licen")) for name in folders[root])
    if is_wrapper and not split_named_by([below[0].name]) and not IMAGE_FOLDER.fullmatch(below[0].name):
        return describe_folder(below[0])  # as an archive unpacks
    splits = _coco_files(root, folders) or _image_sets(folders) or _list_files(root, folders[root]) or _by_folder(root)
    return DatasetConfig(root, root, class_list(folders), splits, {}, is_discovered=True)


def _data_yaml(root: Path, folders: dict[Path, list[str]]) -> Path | None:
    """At the top, or else one folder down."""
    for level in ([root], [folder for folder in folders if folder.parent == root]):
        yamls = [
            folder / name for folder in level for name in folders[folder] if name.lower().endswith((".yaml", ".yml"))
        ]
        found = [path for path in yamls if _names_a_split(path)]
        if len(found) > 1:
            raise IoULabError(f"{root} has several data yamls: {', '.join(map(str, found))}. Name one.")
        if found:
            return found[0]
    return None


def _names_a_split(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(SPLIT_KEY.search(file.read(100_000).replace(b"\0", b"")))


def _grouped(sources: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """By the split that their paths name. With no split anywhere, all is train."""
    groups: defaultdict[str | None, list[Path]] = defaultdict(list)
    for path in sources:
        groups[split_named_by(path.relative_to(root).parts)].append(path)
    if None in groups:
        groups.setdefault("train", groups[None])
    return {split: paths for split, paths in groups.items() if split}


def _coco_files(root: Path, folders: dict[Path, list[str]]) -> Splits:
    files = [folder / name for folder, names in folders.items() for name in names if name.lower().endswith(".json")]
    files = [path for path in files if not path.name.startswith(OTHER_COCO_TASKS) and looks_like_coco(path)] or [
        path for path in files if path.name.startswith("person_keypoints")
    ]
    if any(split_named_by([path.stem]) == "train" and "trainval" not in path.name for path in files):
        files = [path for path in files if "trainval" not in path.name]
    groups = _grouped(files, root)
    for split, paths in groups.items():
        if len({path.parent for path in paths}) < len(paths):
            shown = ", ".join(path.name for path in paths[:4])
            raise IoULabError(f"{root} has several COCO files for {split}: {shown}. Name those to use in a data yaml.")
    return {split: list(paths) for split, paths in groups.items()}


def _image_sets(folders: dict[Path, list[str]]) -> Splits:
    splits: Splits = defaultdict(list)
    for folder, files in folders.items():
        if [part.lower() for part in folder.parts[-2:]] == ["imagesets", "main"]:
            lists = {name.lower(): folder / name for name in files if (folder / name).stat().st_size}
            val = next((lists[name] for name in ("val.txt", "valid.txt", "validation.txt") if name in lists), None)
            names = ("train.txt", "trainval.txt") if val else ("trainval.txt", "train.txt")
            train = next((lists[name] for name in (*names, "default.txt") if name in lists), None)
            sources: dict[str, Source | None] = {"train": train, "val": val, "test": lists.get("test.txt")}
            if train and val and train.stem.lower() == "trainval":
                sources["train"] = _listed_but_not(train, val)
            for split, source in sources.items():
                if source:
                    splits[split].append(source)
    return dict(splits)


def _listed_but_not(listing: Path, others: Path) -> list[Path]:
    scan_report = ScanReport()
    images, taken = (
        listed_images(listing, listing.parent, scan_report),
        set(listed_images(others, others.parent, scan_report)),
    )
    scan_report.stop_at_faults()
    return [image for image in images if image not in taken]


def _list_files(root: Path, names: list[str]) -> Splits:
    labels = {Path(name).stem for name in names if is_picture(Path(name))}
    lists = [
        root / name
        for name in names
        if name.lower().endswith(".txt") and name[:-4] not in labels and "trainval" not in name
    ]
    lists = [path for path in lists if any(KERAS_LINE.fullmatch(line) for _, line in numbered_lines(path, most=1))]
    return {split: list(paths) for split, paths in _grouped(lists, root).items()}


def _by_folder(root: Path) -> Splits:
    pictures = {folder: found for folder, names in walk(root) if (found := list(filter(is_picture, names)))}
    # Beside a folder of images there are often masks and previews.
    proper = [folder for folder in pictures if any(map(IMAGE_FOLDER.fullmatch, folder.relative_to(root).parts))]
    if not pictures:
        raise IoULabError(f"no images in {root}. Give a data yaml, or the folder that holds the images and labels.")
    groups = _grouped(proper or pictures, root)
    return {
        split: [[folder / name for folder in folders for name in pictures[folder]]] for split, folders in groups.items()
    }


def class_list(folders: dict[Path, list[str]]) -> tuple[str, ...] | None:
    """From the files that labelling tools keep the class names in, a name on each line."""
    for wanted in CLASS_LISTS:
        files = [folder / wanted for folder, names in folders.items() if wanted in names]
        lists = {name_list(file): file for file in files}
        lists = {names: file for names, file in lists.items() if not KERAS_LINE.fullmatch(names[0])}
        if len(lists) > 1:
            first, second, *_ = lists.values()
            raise IoULabError(f"{first} and {second} list different classes. Make them agree, or write a data yaml.")
        for names, file in lists.items():
            if problem := names_problem(names):
                raise IoULabError(f"{file}: {problem}")
            return names
    return None
