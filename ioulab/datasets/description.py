"""A data yaml: where the splits are, and what the classes are called."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ioulab.datasets.paths import written_path
from ioulab.errors import IoULabError, suggestion
from ioulab.schema import Rule, convert
from ioulab.yaml_files import NOTHING, YamlFile

CLASS_LIMIT = 20_000


@dataclass(frozen=True)
class Description:
    source: Path
    root: Path
    names: tuple[str, ...]
    splits: dict[str, list[Path]]  # folders of images, or files that list them


def describe_yaml(file: YamlFile, splits: tuple[str, ...]) -> Description:
    root = file.path.parent / written_path(_text(file, "path", file.values.get("path", "")))
    return Description(file.path, root, _names(file), {split: _sources(file, split, root) for split in splits})


def _text(file: YamlFile, key: str, value: object) -> str:
    if not isinstance(value, str):
        raise file.error(key, f"expected a path or a name, not {value!r}.")
    return value


def _sources(file: YamlFile, split: str, root: Path) -> list[Path]:
    written = file.values.get(split, "")
    if not written or written in NOTHING:
        near = suggestion(split, [key for key in file.values if key != split]).replace("Did you mean", "It has")
        raise file.error(split, f"missing. Add a line such as '{split}: images/{split}'.{near.replace('?', '.')}")
    sources = []
    for text in written if isinstance(written, list) else [written]:
        path = written_path(_text(file, split, text))
        # Roboflow writes '../train/images' for a folder beside the yaml.
        candidates = [root.joinpath(*path.parts[1:])] if path.parts[:1] == ("..",) else []
        existing = next((one for one in (root / path, *candidates) if one.exists()), None)
        if existing is None:
            advice = "Paths count from 'path', and that from the yaml's own folder."
            raise file.error(split, f"nothing at {(root / path).absolute()}. {advice}")
        sources.append(existing)
    return sources


def _names(file: YamlFile) -> tuple[str, ...]:
    written, count = file.values.get("names"), None
    if "nc" in file.values:
        try:
            count = convert(file.values["nc"], int, Rule("", least=1, most=CLASS_LIMIT))
        except IoULabError as error:
            raise file.error("nc", str(error)) from None
    if written is None and count is not None:
        return tuple(f"class{number}" for number in range(count))
    if isinstance(written, dict):
        if set(written) != set(map(str, range(len(written)))):
            raise file.error("names", f"the class numbers must run from 0 to {len(written) - 1}, with no gap.")
        written = [written[str(number)] for number in range(len(written))]
    if not isinstance(written, list) or not 0 < len(written) <= CLASS_LIMIT:
        raise file.error("names", f"list the classes (at most {CLASS_LIMIT:,}), as in 'names: [cat, dog]'.")
    names = tuple(_text(file, "names", name).strip() for name in written)
    if count not in (None, len(names)):
        raise file.error("nc", f"is {count}, but 'names' has {len(names)} classes. Correct one, or remove nc.")
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1 or "" in names:
        raise file.error("names", f"'{name}' is listed twice. Rename one." if uses > 1 else "a class has no name.")
    return names
