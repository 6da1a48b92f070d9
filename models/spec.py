"""A model yaml, read and checked. Nothing in it is evaluated."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.errors import IoULabError, suggestion
from ioulab.files import locate
from ioulab.schema import TRUTH, Rule, Settings, convert, entries, pick, setting
from ioulab.yaml_files import read_yaml

HEAD = "Detect"
IMAGE = -1  # the first row's source
ROW_LIMIT = 1000
LEVEL_LIMIT = 5
ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Mish", "Hardswish", "GELU", "ELU")
WORDS = dict.fromkeys(("none", "null", "~")) | {word: truth for word, truth in TRUTH.items() if word.isalpha()}

PixelAnchors = tuple[tuple[tuple[float, float], ...], ...]


def parse_anchors(written: Any) -> PixelAnchors | int:
    """A count per level, or each level's flat list of widths and heights."""
    if not isinstance(written, list | tuple):
        return round(float(convert(written, float, Rule("", least=1, most=32))))
    levels = [convert(level, tuple[float, ...], Rule("", above=0)) for level in written]
    if len({len(level) for level in levels}) != 1 or len(levels[0]) % 2 or not levels[0]:
        raise IoULabError("give each level the same number of width, height pairs, as in [10,13, 16,30, 33,23].")
    return tuple(tuple(zip(level[::2], level[1::2], strict=True)) for level in levels)


def parse_activation(written: str) -> tuple[str, tuple[float, ...]]:
    """The name and arguments in text such as 'nn.LeakyReLU(0.1)'."""
    match = re.fullmatch(r"(?:nn\.)?(\w+)(?:\((?:\w+=)?(\d*\.?\d+)?\))?", re.sub(r"\s|,?\s*inplace=\w+", "", written))
    if not match or match[1] not in ACTIVATIONS or (match[2] and match[1] not in ("LeakyReLU", "ELU")):
        raise IoULabError(f"{written!r} is not known. Write nn.LeakyReLU(0.1), or one of {', '.join(ACTIVATIONS)}.")
    return match[1], (float(match[2]),) if match[2] else ()


def _checked_activation(written: object) -> str:
    parse_activation(str(written))
    return str(written)


@dataclass(frozen=True)
class Header(Settings):
    """The keys beside `backbone`, `head` and `anchors`."""

    nc: int = setting(80, "classes; training replaces it with the dataset's count", least=1)
    depth_multiple: float = setting(1.0, "scales each row's number", above=0, most=10)
    width_multiple: float = setting(1.0, "scales each row's channels", above=0, most=10)
    ch: int = setting(3, "input channels; every image is read as RGB", least=3, most=3)
    activation: str = setting("nn.SiLU()", "of every Conv", parse=_checked_activation)
    head_activation: str | None = setting(None, "of the head's rows, if another", parse=_checked_activation)


SPEC_KEYS = ("backbone", "head", "anchors", *(entry.key for entry in entries(Header)))


@dataclass(frozen=True)
class Row:
    number: int
    name: str | None
    sources: tuple[int, ...]  # row numbers
    joins: bool  # `from` is a list, and so is the module's input
    repeats: int
    module: str
    args: tuple[Any, ...]
    in_head: bool

    def __str__(self) -> str:
        return f"row {self.number} ({self.module}" + (f", '{self.name}')" if self.name else ")")


@dataclass(frozen=True)
class ModelSpec:
    origin: str  # names the yaml in messages
    document: dict[str, Any]  # as written, for checkpoints
    header: Header
    anchors: PixelAnchors | int
    rows: tuple[Row, ...]

    def is_named(self, row: int, source: int) -> bool:
        """Tell whether the row's 'from' gives that input by its name, and not by a number."""
        written = (self.document["backbone"] + self.document["head"])[row][0]
        return source < len(self.rows) and self.rows[source].name in (
            written if isinstance(written, list) else [written]
        )


def read_spec(cfg: Path) -> ModelSpec:
    return parse_spec(read_yaml(locate(cfg, "model")).values, str(cfg))


def with_anchors(spec: ModelSpec, anchors: object) -> ModelSpec:
    """Return the same model with other anchors, also where the yaml writes its anchors in the head's own row."""
    *layers, head = spec.document["head"]
    head = [*head[:3], [head[3][0], "anchors"], *head[4:]]
    return parse_spec(spec.document | {"anchors": anchors, "head": [*layers, head]}, spec.origin)


def parse_spec(document: Mapping[str, Any], origin: str) -> ModelSpec:
    try:
        _check_keys(document)
        header = pick(Header, document)
        rows = _parse_rows(document, header)
        _check_wiring(rows)
        anchors = _head_anchors(document, rows[-1])
    except IoULabError as error:
        raise IoULabError(f"{origin}: {error}") from None
    return ModelSpec(origin, dict(document), header, anchors, rows)


def _check_keys(document: Mapping[str, Any]) -> None:
    for section in ("backbone", "head"):
        if not isinstance(document.get(section), list) or not document[section]:
            raise IoULabError(f"a model yaml needs '{section}:' with rows of [from, number, module, args].")
    for key in document:
        if key not in SPEC_KEYS:
            raise IoULabError(f"unknown key '{key}'.{suggestion(key, SPEC_KEYS)} Known: {', '.join(SPEC_KEYS)}.")
    if len(document["backbone"]) + len(document["head"]) > ROW_LIMIT:
        raise IoULabError(f"a model may have at most {ROW_LIMIT} rows.")


def _parse_rows(document: Mapping[str, Any], header: Header) -> tuple[Row, ...]:
    rows: list[Row] = []
    for number, written in enumerate(document["backbone"] + document["head"]):
        try:
            rows.append(_parse_row(written, rows, header, in_head=number >= len(document["backbone"])))
        except IoULabError as error:
            raise IoULabError(f"row {number}, {_shown(written)}: {error}") from None
    return tuple(rows)


def _shown(written: Any) -> str:
    return f"[{', '.join(map(_shown, written))}]" if isinstance(written, list) else str(written)


def _parse_row(written: Any, earlier: list[Row], header: Header, in_head: bool) -> Row:
    if not isinstance(written, list) or len(written) not in (4, 5) or not isinstance(written[3], list):
        raise IoULabError("a row is [from, number, module, [args]], and may end with a name.")
    origin, count, module, args, *named = written
    name = str(named[0]) if named else None
    if name is not None and (not name.isidentifier() or any(row.name == name for row in earlier)):
        raise IoULabError(f"the name '{name}' must be one word that starts with a letter and names no other row.")
    joins = isinstance(origin, list)
    sources = tuple(_source(str(one), earlier) for one in (origin if joins else [origin]))
    if not sources:
        raise IoULabError("'from' names no row.")
    repeats = convert(count, int, Rule("", least=1, most=100))
    repeats = max(round(repeats * header.depth_multiple), 1) if repeats > 1 else 1
    return Row(len(earlier), name, sources, joins, repeats, str(module), tuple(map(_argument, args)), in_head)


def _source(written: str, earlier: list[Row]) -> int:
    names = {row.name: row.number for row in earlier if row.name}
    if written in names:
        return names[written]
    if not re.fullmatch(r"-?\d{1,9}", written):
        raise IoULabError(f"no earlier row is named '{written}'.{suggestion(written, names)}")
    number = int(written) + (len(earlier) if int(written) < 0 else 0)
    if not (0 <= number < len(earlier) or (number == IMAGE and not earlier)):
        raise IoULabError(f"'from' is {written}, which is not an earlier row.")
    return number


def _argument(written: Any) -> Any:
    if isinstance(written, list):
        return [_argument(item) for item in written]
    if not isinstance(written, str):
        return written
    try:
        return WORDS[written.lower()] if written.lower() in WORDS else ast.literal_eval(written[:200])
    except (ValueError, SyntaxError, TypeError):
        return written


def _check_wiring(rows: tuple[Row, ...]) -> None:
    if [row for row in rows if row.module == HEAD] != [rows[-1]]:
        raise IoULabError(f"the last row, and no other, must be {HEAD}.")
    used = {source for row in rows for source in row.sources}
    for row in rows[:-1]:
        if row.number not in used:
            raise IoULabError(
                f"no row takes the output of {row}. After inserting or removing a row, renumber each later 'from', "
                "or name the rows and refer to them by name."
            )


def _head_anchors(document: Mapping[str, Any], head: Row) -> PixelAnchors | int:
    written = head.args[1] if len(head.args) == 2 else None
    written = document.get("anchors") if written == "anchors" else written
    if written is None:
        raise IoULabError(f"{head} needs the arguments [nc, anchors], and the file an 'anchors:' key.")
    try:
        anchors = parse_anchors(written)
    except IoULabError as error:
        raise IoULabError(f"anchors: {error}") from None
    if len(head.sources) > LEVEL_LIMIT:
        raise IoULabError(f"{head} takes {len(head.sources)} levels; the limit is {LEVEL_LIMIT}.")
    if not isinstance(anchors, int) and len(anchors) != len(head.sources):
        raise IoULabError(f"{head} takes {len(head.sources)} rows, but 'anchors' has {len(anchors)} levels.")
    return anchors
