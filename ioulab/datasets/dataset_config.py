"""A data yaml: where the splits are, and what the classes are called."""

from __future__ import annotations

import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ioulab.checkpoints.metadata import numbered_names
from ioulab.datasets.named import fetch_if_missing, is_named
from ioulab.datasets.paths import SPLIT_WORDS, name_list, written_path
from ioulab.datasets.records import CLASS_LIMIT
from ioulab.errors import IoULabError, suggestion
from ioulab.schema import Rule, convert
from ioulab.system.yaml_files import NOTHING, YamlFile

log = logging.getLogger(__name__)
Source = Path | list[Path]  # a folder, a list file or a COCO file; or the images themselves
OTHER_KEYS = ("path", "names", "nc", "download", "roboflow", "archives", "kpt_shape", "flip_idx")


@dataclass(frozen=True)
class DatasetConfig:
    source: Path
    root: Path
    names: tuple[str, ...] | None  # None leaves them to the labels
    splits: dict[str, list[Source]]
    missing: dict[str, IoULabError]  # splits that are named and not there: an error only if they are needed
    is_discovered: bool = False  # from a folder's layout, so that what it passes over must be reported
    has_keypoints: bool = False  # YOLO rows go on after the box


def describe_yaml(file: YamlFile) -> DatasetConfig:
    root, keys, splits, missing = _root(file), _split_keys(file), {}, {}
    # Roboflow writes '../train/images' for a folder beside the yaml, and '../valid/images' even if there is none.
    is_roboflows = file.values.get("train") == "../train/images" and (root / "train" / "images").is_dir()
    for split, key in keys.items():
        try:
            splits[split] = [_source(file, key, one, root, is_roboflows) for one in _listed(file.values[key])]
        except IoULabError as error:
            if not (is_roboflows and split == "val"):
                missing[split] = error
    return DatasetConfig(file.path, root, _names(file, root), splits, missing, has_keypoints="kpt_shape" in file.values)


def _split_keys(file: YamlFile) -> dict[str, str]:
    keys = {}
    for key, written in file.values.items():
        split = SPLIT_WORDS.get(key.lower()) if key != "trainval" else None
        if split in keys:
            raise file.error(key, f"the {split} split is given twice. Keep one.")
        if split and written and written not in NOTHING:
            keys[split] = key
        elif not split and key not in OTHER_KEYS:
            if near := suggestion(key, {"train", "val", "test", "path", "names"} - file.values.keys()):
                raise file.error(key, f"unknown key.{near}")
            log.warning("%s", file.error(key, "this key is not read."))
    if not keys:
        raise IoULabError(f"{file.path} names no split. Add lines such as 'train: images/train' and 'val: images/val'.")
    return keys


def _listed(written: object) -> list[object]:
    return written if isinstance(written, list) else [written]


def _text(file: YamlFile, key: str, value: object) -> str:
    if not isinstance(value, str):
        raise file.error(key, f"expected a path or a name, not {str(value)[:60]}.")
    return value


def _root(file: YamlFile) -> Path:
    if is_named(file):
        return fetch_if_missing(file)
    written = file.values.get("path", "")
    path, folder = written_path("" if written in NOTHING else _text(file, "path", written)), file.path.parent
    if (folder / path).exists():
        return folder / path
    # YOLOv5 keeps its yamls in data/ and counts from the folder above; a moved dataset keeps its old `path`.
    root = folder.parent / path if (folder.parent / path).exists() else folder
    log.info(
        "%s",
        file.error("path", f"nothing at {os.path.normpath(folder / path)}, so looking in {os.path.normpath(root)}."),
    )
    return root


def _source(file: YamlFile, key: str, written: object, root: Path, is_roboflows: bool) -> Source:
    text = _text(file, key, written)
    path = written_path(text.removeprefix("../") if is_roboflows else text)
    if (root / path).exists():
        return tidy(root / path)
    script = " Its 'download' script is never run: fetch the data yourself." if "download" in file.values else ""
    raise file.error(
        key, f"nothing at {tidy(root / path)}. Paths count from 'path', and that from the yaml's folder.{script}"
    )


def tidy(path: Path) -> Path:
    """Absolute and without '..', unless a link makes that another place."""
    short = Path(os.path.abspath(path))  # noqa: PTH100, as resolve() would follow a link away from its labels
    return short if os.path.realpath(short) == os.path.realpath(path) else path.absolute()


def _names(file: YamlFile, root: Path) -> tuple[str, ...] | None:
    written, count = file.values.get("names"), None
    if "nc" in file.values:
        try:
            count = convert(file.values["nc"], int, Rule("", least=1, most=CLASS_LIMIT))
        except IoULabError as error:
            raise file.error("nc", str(error)) from None
    if written is None:
        return numbered_names(count) if count else None
    if isinstance(written, str) and (root / written_path(written)).is_file():
        written = list(name_list(root / written_path(written)))
    if isinstance(written, dict):
        if set(written) != set(map(str, range(len(written)))):
            raise file.error("names", f"the class numbers must run from 0 to {len(written) - 1}, with no gap.")
        written = [written[str(number)] for number in range(len(written))]
    if not isinstance(written, list):
        raise file.error("names", "list the classes, as in 'names: [cat, dog]'.")
    if count not in (None, len(written)):
        raise file.error("nc", f"is {count}, but 'names' has {len(written)} classes. Correct one, or remove nc.")
    names = tuple(_text(file, "names", name).strip() for name in written)
    if problem := names_problem(names):
        raise file.error("names", problem)
    return names


def names_problem(names: tuple[str, ...]) -> str:
    if not 0 < len(names) <= CLASS_LIMIT or "" in names:
        return f"there must be from 1 to {CLASS_LIMIT:,} classes, each with a name."
    name, uses = Counter(names).most_common(1)[0]
    return f"the class '{name}' is listed twice. Rename one." if uses > 1 else ""
