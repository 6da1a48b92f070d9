"""Reading the yaml files that users write, with errors that name the line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ioulab.errors import IoULabError, first_line

BYTE_LIMIT = 4_000_000
DEPTH_LIMIT = 32
VALUE_LIMIT = 500_000  # with every alias written out
PASTED_SPACES = re.compile(rb"(?m)(?:^|[:,\]-])(?:\xc2\xa0| )+")  # web pages indent with non-breaking ones
NOTHING = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class YamlFile:
    """Holds a yaml file's values, and the line of each top-level key."""

    path: Path
    values: dict[str, Any]
    lines: dict[str, int]  # of the top-level keys

    def error(self, key: str, problem: str) -> IoULabError:
        """Return an error that names the file, the key and its line."""
        location = f", line {self.lines[key]}" if key in self.lines else ""
        return IoULabError(f"{self.path}{location}: {key}: {problem}")


def read_yaml(path: Path) -> YamlFile:
    """Read a yaml mapping. Every scalar stays text, so the caller can take `1e-3` as a number and `no` as a name."""
    if path.stat().st_size > BYTE_LIMIT:
        raise IoULabError(f"{path} is larger than {BYTE_LIMIT:,} bytes, the limit for a yaml file.")
    content = PASTED_SPACES.sub(lambda match: match[0].replace(b"\xc2\xa0", b" "), path.read_bytes())
    try:
        _check_limits(content, path)
        root = yaml.compose(content, yaml.CBaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        advice = "Write 'key: value' with a space after the colon, indent with spaces and close every bracket."
        raise IoULabError(f"{path}, line {line}: {error.problem}. {advice}") from None
    except yaml.YAMLError as error:
        raise IoULabError(f"{path} is not UTF-8 text ({first_line(error)}). Save it as UTF-8.") from None
    if root is None or root.value == "":
        return YamlFile(path, {}, {})
    if not isinstance(root, yaml.MappingNode):
        location = f"{path}, line {root.start_mark.line + 1}"
        raise IoULabError(f"{location}: expected lines of 'key: value', with a space after the colon.")
    values = _plain(root, path)
    return YamlFile(path, values, {key.value: key.start_mark.line + 1 for key, _ in root.value})


def _check_limits(content: bytes, path: Path) -> None:
    """Refuse a file that is nested too deeply, or that grows too large when its aliases are written out."""
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and the count of values before it
    anchor_sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(content, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            anchor_sizes[event.anchor] = VALUE_LIMIT  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchor_sizes[anchor] = values - before
        values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > DEPTH_LIMIT or values > VALUE_LIMIT:
            raise IoULabError(f"{path} is past the limits of {DEPTH_LIMIT} nested levels and {VALUE_LIMIT:,} values.")


def _plain(node: yaml.Node, path: Path, depth: int = 0) -> Any:
    location = f"{path}, line {node.start_mark.line + 1}"
    if depth > DEPTH_LIMIT:  # reached through aliases
        raise IoULabError(f"{location}: past the limit of {DEPTH_LIMIT} nested levels.")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, depth + 1) for item in node.value]
    mapping = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise IoULabError(f"{location}: a key must be a single word or number.")
        if key.value in mapping:
            raise IoULabError(f"{path}, line {key.start_mark.line + 1}: '{key.value}' is given twice. Keep one.")
        mapping[key.value] = _plain(value, path, depth + 1)
    return mapping


def yaml_text(values: dict[str, Any]) -> str:
    """Return the values as the text of a yaml file, with the keys in their order."""
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
