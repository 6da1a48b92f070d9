"""A data yaml: where the splits are, and what the classes are called."""

from __future__ import annotations

import logging
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ioulab.checkpoints.metadata import numbered_names
from ioulab.datasets.named import fetch_if_missing, is_named
from ioulab.datasets.paths import absolute_path, moved_paths, read_class_list, written_path
from ioulab.datasets.records import CLASS_LIMIT
from ioulab.datasets.split_names import SPLIT_WORDS
from ioulab.errors import IoULabError, suggestion
from ioulab.schema import Rule, convert
from ioulab.system.yaml_files import NOTHING, YamlFile

log = logging.getLogger(__name__)
SplitSource = Path | list[Path]  # a folder, a list file or an annotation file; or the images themselves
OTHER_KEYS = ("path", "names", "nc", "download", "roboflow", "archives", "kpt_shape", "flip_idx")
ABSOLUTE = re.compile(r"\s*([A-Za-z]:)?[/\\]|~")  # on any system
WIDE_COMMAS = re.compile("[\uff0c\u3001]")  # as Chinese and Japanese keyboards type them


@dataclass(frozen=True)
class DatasetConfig:
    """This says where a dataset's splits are and what its classes are called. No label has been read yet."""

    source: Path  # the yaml, folder or file that it came from
    root: Path
    names: tuple[str, ...] | None  # None leaves them to the labels
    splits: dict[str, list[SplitSource]]
    missing: dict[str, IoULabError]  # splits that are named and not there: an error only if they are needed
    is_discovered: bool = False  # it was inferred from a folder's layout, so images left out must be reported
    has_keypoints: bool = False  # YOLO rows have keypoints after the box
    pooled_folders: tuple[Path, ...] = ()  # of the train split, where several are named for no split


def config_from_yaml(file: YamlFile) -> DatasetConfig:
    """Return the config that a data yaml gives. A bundled dataset is downloaded first if it is missing."""
    root = _root(file)
    # Roboflow writes '../train/images' for a folder beside the yaml, and '../valid/images' even if there is none.
    is_roboflow = file.values.get("train") == "../train/images" and (root / "train" / "images").is_dir()
    splits: dict[str, list[SplitSource]] = {}
    missing = {}
    for split, key in _split_keys(file).items():
        written_paths = _listed(file.values[key])
        try:
            splits[split] = [_split_source(file, key, written, root, is_roboflow) for written in written_paths]
        except IoULabError as error:
            if not (is_roboflow and split == "val"):
                missing[split] = error
    return DatasetConfig(file.path, root, _names(file, root), splits, missing, has_keypoints="kpt_shape" in file.values)


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _split_paths(file: YamlFile) -> list[Path]:
    """Return the paths of all splits, as they are written."""
    values = [each for key, value in file.values.items() if key.lower() in SPLIT_WORDS for each in _listed(value)]
    return [written_path(value) for value in values if isinstance(value, str) and value not in NOTHING]


def _split_keys(file: YamlFile) -> dict[str, str]:
    """Return the yaml's key for each split, such as 'valid' for val. Unknown keys are reported."""
    keys = {}
    for key, value in file.values.items():
        split = None if key == "trainval" else SPLIT_WORDS.get(key.lower())
        if split is None:
            _check_other_key(file, key)
        elif split in keys:
            raise file.error(key, f"the {split} split is given twice. Keep one.")
        elif value and value not in NOTHING:
            keys[split] = key
    if not keys:
        raise IoULabError(f"{file.path} names no split. Add lines such as 'train: images/train' and 'val: images/val'.")
    return keys


def _check_other_key(file: YamlFile, key: str) -> None:
    """Raise if an unknown key looks like a typing mistake, and otherwise warn of it."""
    if key in OTHER_KEYS:
        return
    absent_keys = {"train", "val", "test", "path", "names"} - file.values.keys()
    if advice := suggestion(key, absent_keys):
        raise file.error(key, f"unknown key.{advice}")
    log.warning("%s", file.error(key, "this key is not read."))


def _text(file: YamlFile, key: str, value: object) -> str:
    if not isinstance(value, str):
        raise file.error(key, f"expected a path or a name, not {str(value)[:60]}.")
    return value


def _root(file: YamlFile) -> Path:
    """Return the folder that the splits' paths are relative to."""
    if is_named(file):
        return fetch_if_missing(file)
    written = file.values.get("path", "")
    path = written_path("" if written in NOTHING else _text(file, "path", written))
    folder = file.path.parent
    if (folder / path).exists():
        return folder / path
    # YOLOv5 keeps its yamls in data/ and starts from the folder above. A dataset that was moved has a stale `path`.
    if (folder.parent / path).exists():
        root = folder.parent / path
    else:
        split_paths = _split_paths(file)
        candidates = (folder, *moved_paths(str(path), (folder, folder.parent)))
        root = next((each for each in candidates if any((each / split).exists() for split in split_paths)), folder)
    message = f"nothing at {os.path.normpath(folder / path)}, so looking in {os.path.normpath(root)}."
    log.info("%s", file.error("path", message))
    return root


def _split_source(file: YamlFile, key: str, written: object, root: Path, is_roboflow: bool) -> Path:
    text = _text(file, key, written)
    path = root / written_path(text.removeprefix("../") if is_roboflow else text)
    if path.exists():
        return absolute_path(path)
    if ABSOLUTE.match(text) and (moved := _moved_source(file, text, root)):
        log.info("%s", file.error(key, f"nothing at {text}, so using {moved}."))
        return moved
    message = (
        f"nothing at {absolute_path(path)}. A split is relative to 'path', and 'path' is relative to the yaml's folder."
    )
    if "download" in file.values:
        message += " The yaml's 'download' script is never run: fetch the data yourself."
    raise file.error(key, message)


def _moved_source(file: YamlFile, text: str, root: Path) -> Path | None:
    """Return what another machine's absolute path stands for here.

    Leading folders are dropped, but not those that tell the path from the yaml's other paths.
    """
    parts = written_path(text).parts
    other_paths = {path.parts for path in _split_paths(file)} - {parts}
    for candidate in moved_paths(text, [root]):
        if not candidate.is_relative_to(root) or not os.path.exists(candidate):  # noqa: PTH110, which can raise
            continue
        tail = candidate.relative_to(root).parts
        is_ambiguous = any(other[-len(tail) :] == tail for other in other_paths)
        return None if is_ambiguous else absolute_path(candidate)
    return None


def _class_count(file: YamlFile) -> int | None:
    if "nc" not in file.values:
        return None
    try:
        return int(convert(file.values["nc"], int, Rule("", least=1, most=CLASS_LIMIT)))
    except IoULabError as error:
        raise file.error("nc", str(error)) from None


def _names(file: YamlFile, root: Path) -> tuple[str, ...] | None:
    """Return the class names. The yaml gives a list, a dict by class id, the path of a class list, or only `nc`."""
    class_count = _class_count(file)
    written = file.values.get("names")
    if written is None:
        return numbered_names(class_count) if class_count else None
    if isinstance(written, str) and (root / written_path(written)).is_file():
        written = list(read_class_list(root / written_path(written)))
    if isinstance(written, dict):
        keys = [str(class_id) for class_id in range(len(written))]
        if set(written) != set(keys):
            raise file.error("names", f"the class numbers must run from 0 to {len(written) - 1}, with no gap.")
        written = [written[key] for key in keys]
    if not isinstance(written, list):
        raise file.error("names", "list the classes, as in 'names: [cat, dog]'.")
    if isinstance(file.values["names"], list) and class_count != len(written):
        written = _split_at_wide_commas(file, written, class_count)
    if class_count not in (None, len(written)):
        raise file.error("nc", f"is {class_count}, but 'names' has {len(written)} classes. Correct one, or remove nc.")
    names = tuple(_text(file, "names", name).strip() for name in written)
    if problem := names_problem(names):
        raise file.error("names", problem)
    return names


def _split_at_wide_commas(file: YamlFile, written: list[object], class_count: int | None) -> list[str]:
    """Return the names of a list that was typed with full-width commas, which yaml takes for part of a name."""
    names = [name for item in written for name in WIDE_COMMAS.split(_text(file, "names", item))]
    if len(names) > len(written) > 1 and class_count != len(names):
        raise file.error(
            "names",
            f"a name has a full-width comma. Put ',' between names. If it is one name, add 'nc: {len(written)}'.",
        )
    return names


def checked_class_list(path: Path) -> tuple[str, ...]:
    """Return the names in a file with a class on each line."""
    names = read_class_list(path)
    if problem := names_problem(names):
        raise IoULabError(f"{path}: {problem}")
    return names


def names_problem(names: tuple[str, ...]) -> str:
    """Return what is wrong with a list of class names, or '' if nothing is."""
    if not 0 < len(names) <= CLASS_LIMIT or "" in names:
        return f"there must be from 1 to {CLASS_LIMIT:,} classes, each with a name."
    name, uses = Counter(names).most_common(1)[0]
    return f"the class '{name}' is listed twice. Rename one." if uses > 1 else ""
