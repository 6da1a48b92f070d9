"""Darknet's `obj.data`: lines of `key = value` that name the lists of images and the list of classes."""

import logging
import os
import re
from pathlib import Path

from ioulab.datasets.dataset_config import DatasetConfig, SplitSource, checked_class_list
from ioulab.datasets.documents import file_start
from ioulab.datasets.paths import moved_paths
from ioulab.datasets.split_names import SPLIT_WORDS
from ioulab.errors import IoULabError

log = logging.getLogger(__name__)
SETTING = re.compile(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(\S[^\r\n]*)")
COMMENT = re.compile(r"\s+#.*")


def split_lists(path: Path) -> dict[str, Path]:
    """Return each split's list of images, for those that the file names and that are there."""
    found = {SPLIT_WORDS[key]: _find(value, path) for key, value in _settings(path).items() if key in SPLIT_WORDS}
    return {split: list_file for split, list_file in found.items() if list_file}


def names_training_list(path: Path) -> bool:
    """Tell whether the file is darknet's, and its list of training images is there."""
    return "train" in split_lists(path)


def config_from_darknet(path: Path, root: Path) -> DatasetConfig:
    """Return the config that a `.data` file gives."""
    if not names_training_list(path):
        raise IoULabError(f"{path} names no list of images that is there. Add a line such as 'train = train.txt'.")
    settings = _settings(path)
    splits: dict[str, list[SplitSource]] = {split: [list_file] for split, list_file in split_lists(path).items()}
    for key, value in settings.items():
        # Darknet trains without its `valid` list, so many files name one that was never made.
        if key in SPLIT_WORDS and SPLIT_WORDS[key] not in splits:
            log.warning("%s: there is no %s, so '%s' is left out.", path, value, key)
    if splits.get("val") == splits["train"]:
        log.warning("%s: 'valid' is the training list, so it is left out.", path)
        del splits["val"]
    return DatasetConfig(path, root, _names(settings, path), splits, missing={})


def _settings(path: Path) -> dict[str, str]:
    return {key.lower(): COMMENT.sub("", value).strip("\"' \t") for key, value in SETTING.findall(file_start(path))}


def _find(written: str, data_file: Path) -> Path | None:
    """Return the file that a value names. Its path starts from darknet's own folder, which may be anywhere."""
    folders = [data_file.parent]
    if data_file.parent.name.lower() in ("cfg", "config", "data"):
        folders.append(data_file.parent.parent)
    return next(filter(os.path.isfile, moved_paths(written, folders)), None)


def _names(settings: dict[str, str], path: Path) -> tuple[str, ...] | None:
    if "names" not in settings:
        return None
    class_list = _find(settings["names"], path)
    if class_list is None:
        log.warning("%s: there is no %s, so 'names' is left out.", path, settings["names"])
        return None
    names = checked_class_list(class_list)
    if settings.get("classes", str(len(names))) != str(len(names)):
        log.warning(
            "%s: 'classes' is %s, but the %d of %s are used.", path, settings["classes"], len(names), class_list
        )
    return names
