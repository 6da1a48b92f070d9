"""The config of a dataset that is given as a folder, from the layouts that labelling tools and benchmarks use."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ioulab.datasets.coco import looks_like_coco
from ioulab.datasets.dataset_config import DatasetConfig, SplitSource, config_from_yaml, names_problem
from ioulab.datasets.label_finder import CLASS_LISTS, IMAGE_FOLDER
from ioulab.datasets.lists import IMAGE_LINE, listed_images
from ioulab.datasets.paths import SPLIT_WORDS, numbered_lines, read_class_list, split_named_by, walk
from ioulab.datasets.scan_report import ScanReport
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name
from ioulab.system.yaml_files import read_yaml

Splits = dict[str, list[SplitSource]]
FolderTree = dict[Path, list[str]]  # the file names in each folder
DEPTH = 4  # enough to reach VOCdevkit/VOC2007/ImageSets/Main
SPLIT_KEY = re.compile(rf"(?i)(?:^|[\r\n{{])\W*({'|'.join(SPLIT_WORDS)})\W*:".encode())  # as 'train:' in a yaml
SNIFFED_BYTES = 100_000
OTHER_COCO_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


def config_from_folder(root: Path) -> DatasetConfig:
    """Return the config of the folder's data yaml, or else of the first layout that the folder has."""
    tree = dict(walk(root, DEPTH))
    if data_yaml := _data_yaml(root, tree):
        return config_from_yaml(read_yaml(data_yaml))
    if wrapped := _wrapped_folder(root, tree):
        return config_from_folder(wrapped)
    splits = (
        _splits_from_coco_files(root, tree)
        or _splits_from_voc_image_sets(tree)
        or _splits_from_list_files(root, tree[root])
        or _splits_from_folder_names(root)
    )
    return DatasetConfig(root, root, find_class_names(tree), splits, missing={}, is_discovered=True)


def _files(tree: FolderTree, folders: Iterable[Path], *suffixes: str) -> list[Path]:
    return [folder / name for folder in folders for name in tree[folder] if name.lower().endswith(suffixes)]


def _subfolders(root: Path, tree: FolderTree) -> list[Path]:
    return [folder for folder in tree if folder.parent == root and folder != root]


def _data_yaml(root: Path, tree: FolderTree) -> Path | None:
    """Return the data yaml at the top of the folder, or else one level down."""
    for folders in ([root], _subfolders(root, tree)):
        found = [path for path in _files(tree, folders, ".yaml", ".yml") if _names_a_split(path)]
        if len(found) > 1:
            raise IoULabError(f"{root} has several data yamls: {', '.join(map(str, found))}. Name one.")
        if found:
            return found[0]
    return None


def _names_a_split(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES).replace(b"\0", b"")  # UTF-16 has zeros between its letters
    return bool(SPLIT_KEY.search(start))


def _wrapped_folder(root: Path, tree: FolderTree) -> Path | None:
    """Return the only subfolder if that is the dataset itself, as it often is in an unpacked archive."""
    subfolders = _subfolders(root, tree)
    has_own_files = not all(name.lower().startswith(("readme", "licen")) for name in tree[root])
    if len(subfolders) != 1 or has_own_files:
        return None
    (subfolder,) = subfolders
    if split_named_by([subfolder.name]) or IMAGE_FOLDER.fullmatch(subfolder.name):
        return None
    return subfolder


def _group_by_split(paths: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Group paths by the split that they name. Paths that name none are the train split, unless there is one."""
    groups: defaultdict[str | None, list[Path]] = defaultdict(list)
    for path in paths:
        groups[split_named_by(path.relative_to(root).parts)].append(path)
    if None in groups:
        groups.setdefault("train", groups[None])
    return {split: group for split, group in groups.items() if split}


def _splits_from_coco_files(root: Path, tree: FolderTree) -> Splits:
    json_files = _files(tree, tree, ".json")
    files = [path for path in json_files if not path.name.startswith(OTHER_COCO_TASKS) and looks_like_coco(path)]
    if not files:
        files = [path for path in json_files if path.name.startswith("person_keypoints")]  # these have boxes too
    without_trainval = [path for path in files if "trainval" not in path.name]
    if any(split_named_by([path.stem]) == "train" for path in without_trainval):
        files = without_trainval

    groups = _group_by_split(files, root)
    for split, paths in groups.items():
        if len({path.parent for path in paths}) < len(paths):
            shown = ", ".join(path.name for path in paths[:4])
            raise IoULabError(f"{root} has several COCO files for {split}: {shown}. Name those to use in a data yaml.")
    return {split: list(paths) for split, paths in groups.items()}


def _splits_from_voc_image_sets(tree: FolderTree) -> Splits:
    splits: Splits = defaultdict(list)
    for folder, names in tree.items():
        if [part.lower() for part in folder.parts[-2:]] == ["imagesets", "main"]:
            for split, source in _voc_image_sets(folder, names).items():
                splits[split].append(source)
    return dict(splits)


def _voc_image_sets(folder: Path, names: list[str]) -> dict[str, SplitSource]:
    """Return each split's source in one ImageSets/Main folder."""
    lists = {name.lower(): folder / name for name in names if (folder / name).stat().st_size}

    def first_of(*wanted: str) -> Path | None:
        return next((lists[name] for name in wanted if name in lists), None)

    val = first_of("val.txt", "valid.txt", "validation.txt")
    if val:
        train = first_of("train.txt", "trainval.txt", "default.txt")
    else:
        train = first_of("trainval.txt", "train.txt", "default.txt")
    sources: dict[str, SplitSource | None] = {"train": train, "val": val, "test": first_of("test.txt")}
    if train and val and train.stem.lower() == "trainval":
        sources["train"] = _images_except(train, val)
    return {split: source for split, source in sources.items() if source}


def _images_except(list_file: Path, excluded_list: Path) -> list[Path]:
    scan_report = ScanReport()
    images = listed_images(list_file, list_file.parent, scan_report)
    excluded = set(listed_images(excluded_list, excluded_list.parent, scan_report))
    scan_report.stop_at_faults()
    return [image for image in images if image not in excluded]


def _splits_from_list_files(root: Path, names: list[str]) -> Splits:
    image_stems = {Path(name).stem for name in names if is_image_name(name)}
    lists = []
    for name in names:
        is_label_file = name[: -len(".txt")] in image_stems
        if name.lower().endswith(".txt") and not is_label_file and "trainval" not in name:
            first_lines = numbered_lines(root / name, most=1)
            if any(IMAGE_LINE.fullmatch(line) for _, line in first_lines):
                lists.append(root / name)
    return {split: list(paths) for split, paths in _group_by_split(lists, root).items()}


def _splits_from_folder_names(root: Path) -> Splits:
    image_names = {}
    for folder, names in walk(root):
        if found := list(filter(is_image_name, names)):
            image_names[folder] = found
    if not image_names:
        raise IoULabError(f"no images in {root}. Give a data yaml, or the folder that holds the images and labels.")
    # Beside a folder called `images` there are often masks and previews.
    called_images = [
        folder for folder in image_names if any(map(IMAGE_FOLDER.fullmatch, folder.relative_to(root).parts))
    ]
    splits: Splits = {}
    for split, folders in _group_by_split(called_images or image_names, root).items():
        images = [folder / name for folder in folders for name in image_names[folder]]
        splits[split] = [images]
    return splits


def find_class_names(tree: FolderTree) -> tuple[str, ...] | None:
    """Return the class names from a file such as classes.txt, or None if the folders have no such file."""
    for file_name in CLASS_LISTS:
        files = [folder / file_name for folder, names in tree.items() if file_name in names]
        files_by_names = {}
        for file in files:
            names = read_class_list(file)
            if not IMAGE_LINE.fullmatch(names[0]):  # labels.txt may be a list of images
                files_by_names[names] = file
        if len(files_by_names) > 1:
            first, second, *_ = files_by_names.values()
            raise IoULabError(f"{first} and {second} list different classes. Make them agree, or write a data yaml.")
        if files_by_names:
            names, file = files_by_names.popitem()
            if problem := names_problem(names):
                raise IoULabError(f"{file}: {problem}")
            return names
    return None
