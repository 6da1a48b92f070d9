"""The config of a dataset that is given as a folder, from the layouts that labelling tools and benchmarks use."""

import dataclasses
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations
from pathlib import Path

from ioulab.datasets.coco import looks_like_coco
from ioulab.datasets.cvat import images_by_subset, is_cvat
from ioulab.datasets.darknet import config_from_darknet, names_training_list, split_lists
from ioulab.datasets.dataset_config import DatasetConfig, SplitSource, checked_class_list, config_from_yaml
from ioulab.datasets.documents import NUMBER, file_start, first_rows
from ioulab.datasets.label_finder import CLASS_LISTS, IMAGE_FOLDER
from ioulab.datasets.label_formats import new_label_finder
from ioulab.datasets.label_search import DEPTH, annotation_files, possible_label_files
from ioulab.datasets.lists import IMAGE_LINE, is_keras_list, listed_images, starts_with_image
from ioulab.datasets.paths import FolderTree, images_under, moved_paths, numbered_lines, walk
from ioulab.datasets.per_image import choose_labels
from ioulab.datasets.scan_report import ScanReport
from ioulab.datasets.split_names import SPLIT_WORDS, group_by_split, split_mentioned_by, split_named_by, splits_of
from ioulab.datasets.unread_formats import (
    LABEL_SUFFIXES,
    OPAQUE_SUFFIXES,
    may_hold_boxes,
    not_read_message,
    unread_format,
)
from ioulab.errors import IoULabError
from ioulab.imaging.images import is_image_name
from ioulab.schema import TRUTH
from ioulab.system.yaml_files import NOTHING, read_yaml

log = logging.getLogger(__name__)
Splits = dict[str, list[SplitSource]]
SPLIT_KEY = re.compile(rf"(?i)(?:^|[\r\n{{])\W*({'|'.join(SPLIT_WORDS)})\W*:")  # as 'train:' in a yaml
FOLD = re.compile(r"(?i)(.*[_ -])?(k?fold|cv)[_ -]?\d+")
OTHER_COCO_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")


def config_from_folder(root: Path) -> DatasetConfig:
    """Return the config of the folder's data yaml, or else of the first layout that the folder has."""
    tree = dict(walk(root, DEPTH))
    if data_yaml := _data_yaml(root, tree):
        return config_from_yaml(read_yaml(data_yaml))
    if wrapped := _wrapped_folder(root, tree):
        return config_from_folder(wrapped)
    config = DatasetConfig(root, root, names=None, splits={}, missing={}, is_discovered=True)
    if splits := _splits_from_coco_files(root, tree) or _splits_from_voc_image_sets(tree):
        config = dataclasses.replace(config, splits=splits)
    elif data_file := _darknet_file(root, tree):
        config = _with_darknet_file(config, data_file, tree)
    elif splits := _splits_from_list_files(root, tree[root]):
        config = dataclasses.replace(config, splits=splits)
    else:
        config = _with_image_folders(config, tree)
    return dataclasses.replace(config, names=config.names or find_class_names(tree))


def _files(tree: FolderTree, folders: Iterable[Path], *suffixes: str) -> list[Path]:
    return [folder / name for folder in folders for name in tree[folder] if name.lower().endswith(suffixes)]


def _subfolders(root: Path, tree: FolderTree) -> list[Path]:
    return [folder for folder in tree if folder.parent == root and folder != root]


def _top_files(root: Path, tree: FolderTree, is_wanted: Callable[[Path], bool], *suffixes: str) -> list[Path]:
    """Return the wanted files at the top of the folder, or else those one level down."""
    at_top = list(filter(is_wanted, _files(tree, [root], *suffixes)))
    return at_top or list(filter(is_wanted, _files(tree, _subfolders(root, tree), *suffixes)))


def _data_yaml(root: Path, tree: FolderTree) -> Path | None:
    files = _top_files(root, tree, _is_data_yaml, ".yaml", ".yml")
    if len(files) > 1:
        raise IoULabError(f"{root} has several data yamls: {', '.join(map(str, files))}. Name one.")
    return next(iter(files), None)


def _darknet_file(root: Path, tree: FolderTree) -> Path | None:
    """Return the folder's `.data` file. There may be one for each machine, as long as all name the same lists."""
    files = _top_files(root, tree, names_training_list, ".data")
    if any(split_lists(file) != split_lists(files[0]) for file in files[1:]):
        raise IoULabError(f"{root} has several darknet data files: {', '.join(map(str, files))}. Name one.")
    return next(iter(files), None)


def _is_data_yaml(path: Path) -> bool:
    """Tell a data yaml from another program's settings, where 'train' or 'val' is a switch or a section."""
    start = file_start(path)
    if not SPLIT_KEY.search(start):
        return False
    if "data" in path.stem.lower() or re.search(r"(?m)^\W*(names|nc)\W*:", start):
        return True  # if it is faulty, reading it says how
    try:
        values = read_yaml(path).values
    except IoULabError:
        return False
    splits = [value for key, value in values.items() if key.lower() in SPLIT_WORDS]
    texts = [value.lower() for value in splits if isinstance(value, str) and value not in NOTHING]
    paths = [text for text in texts if text not in TRUTH and not re.fullmatch(NUMBER, text)]
    return bool(paths) or any(isinstance(value, list) for value in splits)


def _wrapped_folder(root: Path, tree: FolderTree) -> Path | None:
    """Return the only subfolder if that is the dataset itself, as it often is in an unpacked archive."""
    subfolders = _subfolders(root, tree)
    if len(subfolders) != 1 or not all(_is_note(root / name) for name in tree[root]):
        return None
    (subfolder,) = subfolders
    if split_named_by([subfolder.name]) or IMAGE_FOLDER.fullmatch(subfolder.name):
        return None
    return subfolder


def _is_note(path: Path) -> bool:
    """Tell whether a file is no part of a dataset."""
    if path.name.lower().startswith(("readme", "licen")):
        return True
    if is_image_name(path) or path.name in CLASS_LISTS or path.suffix.lower() in (".data", ".names", ".json", ".xml"):
        return False
    return not starts_with_image(path) and not (path.suffix.lower() in LABEL_SUFFIXES and may_hold_boxes(path))


def _splits_from_coco_files(root: Path, tree: FolderTree) -> Splits:
    json_files = [path for path in possible_label_files(tree) if path.suffix.lower() == ".json"]
    files = [path for path in json_files if not path.name.startswith(OTHER_COCO_TASKS) and looks_like_coco(path)]
    if not files:
        files = [path for path in json_files if path.name.startswith("person_keypoints")]  # these have boxes too
    without_trainval = [path for path in files if "trainval" not in path.name]
    if any(split_mentioned_by([path.stem]) == "train" for path in without_trainval):
        files = without_trainval

    groups = group_by_split(files, root)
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


def _with_darknet_file(config: DatasetConfig, data_file: Path, tree: FolderTree) -> DatasetConfig:
    """Return the config with the splits and names of a `.data` file. Lists beside it add the splits that it lacks."""
    darknet = config_from_darknet(data_file, config.root)
    used = [source for sources in darknet.splits.values() for source in sources]
    unused = [path for path in _list_files(config.root, tree[config.root]) if path not in used]
    other_splits: Splits = {split: list(paths) for split, paths in group_by_split(unused, config.root).items()}
    return dataclasses.replace(config, names=darknet.names, splits=other_splits | darknet.splits)


def _splits_from_list_files(root: Path, names: list[str]) -> Splits:
    lists = _list_files(root, names)
    if lists and _are_notes(lists, root):
        log.warning("%s: most labelled images are not on it, so it is taken for a note.", lists[0])
        return {}
    groups = group_by_split(lists, root)
    if any(len(paths) > 1 and _are_alternatives(paths, groups) for paths in groups.values()):
        shown = "; ".join(
            f"for {split}, {', '.join(path.name for path in paths[:5])}" for split, paths in groups.items()
        )
        raise IoULabError(f"{root} has lists that overlap: {shown}. Which should be used? Name them in a data yaml.")
    return {split: list(paths) for split, paths in groups.items()}


def _list_files(root: Path, names: list[str]) -> list[Path]:
    image_stems = {Path(name).stem for name in names if is_image_name(name)}
    texts = [name for name in names if name.lower().endswith(".txt") and name[: -len(".txt")] not in image_stems]
    return [root / name for name in texts if "trainval" not in name and _is_list(root / name)]


def _is_list(path: Path) -> bool:
    """Tell a list of images from a note, whose first line may end in an image's name too."""
    if not starts_with_image(path) or unread_format(path):
        return False
    matches = filter(None, map(IMAGE_LINE.fullmatch, first_rows(file_start(path))))
    images = (image for match in matches for image in moved_paths(match["path"], [path.parent]))
    return bool(split_mentioned_by([path.stem])) or any(map(os.path.isfile, images))


def _are_notes(lists: list[Path], root: Path) -> bool:
    """Tell whether lists like `blurry.txt` only remark on a few of the labelled images."""
    if any(split_mentioned_by([path.stem]) or is_keras_list(path) for path in lists):
        return False
    found = new_label_finder().find(images_under(root))
    labelled_count = max((sum(map(bool, files)) for files in found.values()), default=0)
    return 2 * sum(len(numbered_lines(path)) for path in lists) < labelled_count


def _are_alternatives(paths: list[Path], groups: dict[str, list[Path]]) -> bool:
    """Tell whether one split's lists are choices, such as folds. Parts of one split share no image with any list."""
    lines = {path: {line for _, line in numbered_lines(path)} for group in groups.values() for path in group}
    pairs = (pair for pair in combinations(lines, 2) if any(path in paths for path in pair))
    return any(not lines[first].isdisjoint(lines[second]) for first, second in pairs)


def _with_image_folders(config: DatasetConfig, tree: FolderTree) -> DatasetConfig:
    """Return the config with the splits that the image folders are named for, or else the annotation files."""
    root = config.root
    images = _images_by_folder(root)
    if not images:
        raise IoULabError(_why_no_images(root, tree))
    folder_splits = splits_of(images, root)
    _check_not_folds(root, [folder for folder, split in folder_splits.items() if split == "train"])
    if not any(folder_splits.values()):
        all_images = [image for own in images.values() for image in own]
        if file_splits := _splits_from_annotation_files(root, annotation_files(tree), all_images):
            return dataclasses.replace(config, splits=file_splits)

    groups = group_by_split(images, root)
    splits: Splits = {
        split: [[image for folder in folders for image in images[folder]]] for split, folders in groups.items()
    }
    pooled = tuple(folder for folder in groups.get("train", ()) if not folder_splits[folder])
    return dataclasses.replace(config, splits=splits, pooled_folders=pooled if len(pooled) > 1 else ())


def _splits_from_annotation_files(root: Path, files: list[Path], images: list[Path]) -> Splits:
    """Return the splits that the files or CVAT's subsets are named for, unless the images have labels of their own."""
    labels = choose_labels(new_label_finder().find(images), needs_names=False) if files else None
    if labels and not labels.are_few():
        return {}
    if any(splits_of(files, root).values()):
        return {split: list(paths) for split, paths in group_by_split(files, root).items()}
    if len(files) != 1 or not is_cvat(files[0]):
        return {}
    subsets = {Path(name): members for name, members in images_by_subset(files[0], root).items()}
    if len(subsets) < 2:
        return {}
    return {split: [subsets[name] for name in names] for split, names in group_by_split(subsets, Path()).items()}


def _why_no_images(root: Path, tree: FolderTree) -> str:
    """Return the error message for a folder with no images. Some formats keep them inside the label file."""
    readable = annotation_files(tree)
    files = readable or list(filter(may_hold_boxes, possible_label_files(tree)))
    if not files:
        return f"no images in {root}. Give a data yaml, or the folder that holds the images and labels."
    if not readable and (unread_format(files[0]) or files[0].suffix.lower() in OPAQUE_SUFFIXES):
        return not_read_message(files[0])
    return f"{files[0]} holds labels, but there are no images in {root}. Copy the images into it."


def _images_by_folder(root: Path) -> dict[Path, list[Path]]:
    image_names = {}
    for folder, names in walk(root):
        if found := list(filter(is_image_name, names)):
            image_names[folder] = found
    # Beside a folder called `images` there are often masks and previews.
    called_images = [
        folder for folder in image_names if any(map(IMAGE_FOLDER.fullmatch, folder.relative_to(root).parts))
    ]
    return {folder: [folder / name for name in image_names[folder]] for folder in called_images or image_names}


def _check_not_folds(root: Path, train_folders: list[Path]) -> None:
    """Raise if several folds each have a train folder, as pooling them would train on every validation image."""
    tops = {part for folder in train_folders for part in folder.relative_to(root).parts[:1]}
    folds = sorted(name for name in tops if FOLD.fullmatch(name) and not split_mentioned_by([name]))
    if len(folds) > 1:
        raise IoULabError(f"{root} has several folds: {', '.join(folds[:4])}. Which should be used? Name its folder.")


def find_class_names(tree: FolderTree) -> tuple[str, ...] | None:
    """Return the class names from a file such as classes.txt, or None if the folders have no such file."""
    for file_name in CLASS_LISTS:
        files = [folder / file_name for folder, names in tree.items() if file_name in names]
        # labels.txt may be a list of images.
        class_lists = [file for file in files if file_start(file) and not starts_with_image(file)]
        files_by_names = {checked_class_list(file): file for file in class_lists}
        if len(files_by_names) > 1:
            first, second, *_ = files_by_names.values()
            raise IoULabError(f"{first} and {second} list different classes. Make them agree, or write a data yaml.")
        if files_by_names:
            return next(iter(files_by_names))
    return None
